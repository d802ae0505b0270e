"""The noise model: what rounding each tensor adds to the outputs' noise-to-signal ratio, by estimate."""

from ..ir.dtypes import DType
from ..ir.graph import Node
from ..passes.optimise.algebra import has_fixed_weights
from ..tosa.operators import Kind, kind_of
from .encodings import Encodings
from .precision.assign import real_operands
from .sharing import only_picks, only_selects, positive_factor


def activation_noises(encodings: Encodings) -> dict[Node, float]:
    """For each tensor that is rounded to 8 bits with qparams of its own, the noise that this adds to the outputs."""

    reads, holds = encodings.precisions.reads, encodings.precisions.holds

    def is_rounded(node: Node) -> bool:
        if not node.dtype.is_float or node.is_constant or node in encodings.precisions.wide_range.tensors:
            return False
        if node.op == "tosa.GATHER" and node.inputs[0].is_constant:
            return reads[node] is DType.INT8
        if holds[node] is not DType.INT8:  # Its layers may still read a narrower copy.
            return any(reads[user] is DType.INT8 and has_fixed_weights(user) for user in encodings.users[node])
        if only_selects(node) or positive_factor(node) or only_picks(node):  # These round only what came in wider.
            return any(holds.get(x) is DType.INT16 for x in real_operands(node))
        return node.op == "prim.LOOKUP" or all(
            kind_of(end) is not Kind.REDUCTION for end in (node, *encodings.users[node])
        )

    rounded = filter(is_rounded, encodings.users)
    return {node: encodings.rounding_noise(node, encodings.qparams(node, DType.INT8)) for node in rounded}


def noises_at_reductions(encodings: Encodings) -> dict[Node, float]:
    """The same for what a reduction reads or gives. That is a bound, since a product or a sum may never be rounded."""
    ends = (x for node in encodings.users if kind_of(node) is Kind.REDUCTION for x in (node, *node.inputs))
    narrow = (x for x in ends if x.dtype.is_float and encodings.precisions.holds[x] is DType.INT8)
    rounded = (node for node in narrow if not node.is_constant and node not in encodings.precisions.wide_range.tensors)
    return {node: encodings.rounding_noise(node, encodings.qparams(node, DType.INT8)) for node in rounded}


def weight_noises(encodings: Encodings) -> dict[Node, float]:
    layers = (node for node in encodings.users if has_fixed_weights(node) and not only_picks(node))
    return {node: encodings.weight_noise(node, encodings.weight_scales(node)) for node in layers}

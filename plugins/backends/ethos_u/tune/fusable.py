"""Spelling a finished graph so that Vela merges its operators and copies nothing needlessly."""

from dataclasses import replace

import numpy as np

from armpipe import api

from .products import reshaped, with_cheap_operands

RESHAPE = "tosa.RESHAPE"
_AT_ANY_RANK = [
    f"tosa.{name}"
    for name in ["ABS", "BITWISE_NOT", "CAST", "CLAMP", "CLZ", "LOGICAL_NOT", "NEGATE", "RESCALE", "SLICE", "TABLE"]
]


def fusable(graph: api.Graph, target: api.Target) -> api.Graph:
    """No rewrite may follow, as it would undo this."""
    return _read_in_one_rank(
        _with_own_operands(with_cheap_operands(graph.map(_without_identity).map(_with_weight_zero_point), target))
    )


def _without_identity(node: api.Node, operands: tuple[api.Node, ...]) -> api.Node | None:
    """A rewrite puts one between steps that are not to be merged again."""
    return operands[0] if node.op == "tosa.IDENTITY" else None


def _with_weight_zero_point(node: api.Node, operands: tuple[api.Node, ...]) -> api.Node | None:
    """conv(x, v) + conv(x, w) -> conv(x, v + w), where a zero point brings those into int8, as for a uint8 file"""
    if node.op != "tosa.ADD" or operands[0].op not in ("tosa.CONV2D", "tosa.DEPTHWISE_CONV2D"):
        return None
    first, second = operands
    (x, weight, bias), window = first.inputs, {key: own for key, own in first.attrs.items() if key != "weight_zp"}
    if (second.op, second.attrs, second.inputs[:1]) != (first.op, window, (x,)) or x.dtype is not api.DType.INT8:
        return None
    _, more, other_bias = second.inputs
    if more.shape != weight.shape or weight.dtype is not api.DType.INT8 or other_bias.scalar != 0:
        return None
    total = weight.value.astype(np.int16) - first.attrs.get("weight_zp", 0) + more.value
    zero_point = -128 - int(total.min(initial=0))
    if total.max(initial=0) + zero_point > 127:
        return None
    codes = replace(weight, attrs={"value": (total + zero_point).astype(np.int8)})
    return replace(first, inputs=(x, codes, bias), attrs=window | {"weight_zp": zero_point})


def _with_own_operands(graph: api.Graph) -> api.Graph:
    """Each reader gets its own copy of what Vela merges only into a sole reader: a rescale up to int32, and a sum
    of 48 bits, which it cannot store."""

    def is_merged(node: api.Node) -> bool:
        is_widening = node.op == "tosa.RESCALE" and node.dtype is api.DType.INT32 and node.inputs[0].dtype.bits < 32
        return is_widening or (node.dtype is api.DType.INT48 and not node.is_constant)

    return graph.map(
        lambda node, operands: replace(node, inputs=tuple(replace(x) if is_merged(x) else x for x in operands))
    )


def _read_in_one_rank(graph: api.Graph) -> api.Graph:
    """Vela copies a tensor that has a reshape among several readers, even one that only drops leading ones.

    So the reshape comes first, and the other readers, if they work at any rank, read its result.
    """
    wanted: dict[api.Node, tuple[int, ...]] = {}
    for node, readers in graph.users().items():
        shapes = {reader.shape for reader in readers if reader.op == RESHAPE}
        others = [reader for reader in readers if reader.op != RESHAPE]
        if len(shapes) == 1 and others and all(other.op in _AT_ANY_RANK for other in others):
            (shape,) = shapes
            if 0 < len(shape) < node.rank and shape == node.shape[-len(shape) :]:
                wanted[node] = shape
    shared: dict[api.Node, api.Node] = {}

    def convert(node: api.Node, operands: tuple[api.Node, ...]) -> api.Node | None:
        if not node.inputs or node.inputs[0] not in wanted:
            return None
        source = node.inputs[0]
        x = shared.setdefault(source, reshaped(operands[0], wanted[source]))
        if node.op == RESHAPE:
            return x
        dropped = source.rank - x.rank
        attrs = node.attrs | {key: node.attrs[key][dropped:] for key in ("start", "size") if key in node.attrs}
        return reshaped(replace(node, inputs=(x,), shape=node.shape[dropped:], attrs=attrs), node.shape)

    return graph.map(convert)

"""From TOSA over real numbers to TOSA over integers, one operator at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from ...errors import Declined, Rejected
from ...ir.dtypes import DType
from ...ir.graph import DEQUANTISE, INPUT, QUANTISE, Graph, Node, Origin, Shape
from ...passes.lower.context import PassContext
from ...tosa.operators import Kind, kind_of
from ..encodings import Encodings
from ..precision.assign import real_operands
from ..precision.wide import is_square
from ..qparams import QParams
from ..sharing import only_picks, only_selects, positive_factor
from . import convolution, wide
from .lookups import lookup
from .operands import Operands
from .requantise import QTensor
from .wide import Wide
from .wide_operators import in_32_bits, kept_wide, quieter, stays_wide, wide_sum

INT8, INT16, INT32 = DType.INT8, DType.INT16, DType.INT32

_SUBSTEPS = 256
_FEWEST_STEPS = 32  # Between the bounds of a clamp that keeps its operand's codes.
_WORTH_WIDENING = 1e-3  # Noise that alone would hold the outputs to 30 dB.


@dataclass
class Quantised:
    """A graph over integers. Inputs and outputs that stand for real tensors have qparams."""

    graph: Graph
    input_qparams: list[QParams | None]
    output_qparams: list[QParams | None]
    # Each layer's share in the outputs' noise-to-signal ratio.
    noise: dict[Origin, float] = field(default_factory=dict)
    input_axes: Sequence[Shape | None] = ()  # Where a port's axes are in another order than the model's.
    output_axes: Sequence[Shape | None] = ()
    input_unsigned: Sequence[bool] = ()
    output_unsigned: Sequence[bool] = ()
    requantised: Sequence[Origin] = ()  # Layers whose weights came quantised, and could not keep their codes.
    ties_away: bool = False  # How the inputs are rounded.

    @classmethod
    def not_at_all(cls, graph: Graph) -> "Quantised":
        """A real port around integer arithmetic becomes that integer port."""
        coded = {node.inputs[0]: node for node in graph.nodes() if node.op == QUANTISE}
        inputs = [coded.get(node, node) for node in graph.inputs]
        outputs = [node.inputs[0] if node.op == DEQUANTISE else node for node in graph.outputs]
        if (inputs, outputs) == (graph.inputs, graph.outputs):
            return cls(graph, [None] * len(inputs), [None] * len(outputs))
        taken = [_qparams_of(coded[node]) if node in coded else None for node in graph.inputs]
        given = [_qparams_of(node) if node.op == DEQUANTISE else None for node in graph.outputs]
        return cls(Graph(inputs, outputs).map(), taken, given, ties_away=True)


def _qparams_of(node: Node) -> QParams:
    """Of a QUANTISE or a DEQUANTISE."""
    return QParams(node.attrs.get("dtype", node.inputs[0].dtype), node.attrs["scale"], node.attrs["zero_point"])


def quantise(
    part: Graph, encodings: Encodings, context: PassContext, handed: Mapping[Node, QParams | None] | None = None
) -> Quantised:
    """The integer form of the plan's graph, or of a part of it. Some of its inputs may be `handed` over quantised."""
    return _Quantiser(encodings, context).run(part, handed or {})


class _Quantiser(Operands):
    def run(self, part: Graph, handed: Mapping[Node, QParams | None]) -> Quantised:
        inputs = [self._input(node, handed.get(node)) for node in part.inputs]
        for node in part.nodes():
            self.b = self.context.builder(node.origin)
            try:
                self._lower(node)
            except Declined as reason:
                raise Rejected({node.origin: str(reason)}) from reason
        outputs = [self._output(node) for node in part.outputs]
        graph = Graph([node for node, _ in inputs], [node for node, _ in outputs])
        ports = [qparams for _, qparams in inputs], [qparams for _, qparams in outputs]
        return Quantised(graph, *ports, dict(self.noise), requantised=self.encodings.requantised(part))

    def _input(self, node: Node, handed: QParams | None) -> tuple[Node, QParams | None]:
        qparams = (handed or self.encodings.qparams(node)) if node.dtype.is_float else None
        port = Node(INPUT, (), node.shape, qparams.dtype if qparams else node.dtype, origin=node.origin)
        if qparams:
            self.results[node] = QTensor.on(port, qparams)
            if not handed:
                self.charge(node, qparams)
        else:
            self.exact[node] = port
        return port, qparams

    def _output(self, node: Node) -> tuple[Node, QParams | None]:
        if not node.dtype.is_float:
            return self.exact[node], None
        self.b = self.context.builder(node.origin)
        value = self.operand(node, self.encodings.precisions.ports.get(node, self.encodings.precisions.holds[node]))
        value = self.to(value, self.encodings.forced.get(node, value.qparams))
        return value.node, value.qparams

    def _lower(self, node: Node) -> None:
        if node.is_constant:
            self.exact[node] = node
        elif not any(end.dtype.is_float for end in (node, *node.inputs)):
            operands = tuple(self.exact[operand] for operand in node.inputs)
            is_widening = node.op == "tosa.RESCALE"  # As in `widened`.
            self.exact[node] = replace(node, inputs=operands) if is_widening else self.b.like(node, *operands)
        elif isinstance(result := self._handler(node)(node), QTensor):
            self.results[node] = result
        else:
            self.exact[node] = result

    def _handler(self, node: Node) -> Callable[[Node], QTensor | Node]:
        is_wide = node in self.encodings.precisions.wide_range.tensors
        if (is_wide and not self._is_sum_of_products(node)) or stays_wide(self, node):
            return partial(in_32_bits, self)
        if kind_of(node) is Kind.CONVOLUTION:
            return self.convolution
        if only_selects(node):
            return self.selection
        handlers: dict[str, Callable[[Node], QTensor | Node]] = {
            **dict.fromkeys(("ADD", "SUB"), self.addition),
            **dict.fromkeys(("EQUAL", "GREATER", "GREATER_EQUAL"), self.comparison),
            "MUL": self.product,
            "MATMUL": self.matmul,
            "REDUCE_SUM": self.total,
            "AVG_POOL2D": self.average_pool,
            "RESIZE": self.bilinear,
            "LOOKUP": partial(lookup, self),
            "ARGMAX": self.argmax,
            "CAST": self.cast,
            "QUANTISE": lambda node: self.to(self.stored(node.inputs[0]), _qparams_of(node)).node,
            "DEQUANTISE": lambda node: QTensor.on(self.exact[node.inputs[0]], _qparams_of(node)),
        }
        name = node.op.partition(".")[2]
        if name not in handlers:
            raise Declined(f"{name} on these operands has no integer form; a float target has it")
        return handlers[name]

    # Operators

    def convolution(self, node: Node) -> QTensor:
        x = self.operand(node.inputs[0], self.encodings.precisions.reads[node])
        if only_picks(node):
            return convolution.picked(self.b, node, x)
        scales = convolution.weight_scales(self.encodings, node, x)
        self.noise[node.origin] += self.encodings.weight_noise(node, scales)
        terms = convolution.accumulators(self.b, self.encodings, node, x, scales, node.inputs[2].value)
        if len(terms) == 1:
            return terms[0]
        wide_range = self.encodings.precisions.wide_range
        is_squared = not wide_range.tensors.isdisjoint(self.encodings.users[node])
        if (
            node in wide_range.filter_banks or is_squared or self.encodings.statistics[node].has_outliers
        ):  # Rounded once.
            return kept_wide(self, node, wide_sum(self, node, terms))
        high, low, scale = self.on_one_scale(*(self.to(term, self.encodings.qparams(node, INT16)) for term in terms))
        return QTensor(self.b.add(high, low), scale)

    def matmul(self, node: Node) -> QTensor:
        x, y = self.operands(node)
        return QTensor(self.b.like(node, x.node, y.node, a_zp=x.zero_point, b_zp=y.zero_point), x.scale * y.scale)

    def addition(self, node: Node) -> QTensor:
        x, y, scale = self.on_one_scale(*self.operands(node))
        return QTensor(self.b.like(node, x, y), scale)

    def product(self, node: Node) -> QTensor:
        source = node.inputs[0]
        if factor := positive_factor(node):
            x = self.results[source] if self.encodings.is_private(source) else self.operands(node)[0]
            return QTensor(x.node, x.scale * factor, x.zero_point)
        if source in self.wide and stays_wide(self, source) and source is not node.inputs[1]:
            y = self.operand(node.inputs[1], INT16)
            product = self.b.like(node, self.wide[source].node, self.b.rescale(y.node, INT32), shift=16)
            return QTensor(product, self.wide[source].scale * y.scale * 2**16)
        x, y = self.operands(node)
        codes = (self.widened(x), self.widened(y)) if x.node.dtype is INT8 else (x.node, y.node)
        return QTensor(self.b.like(node, *codes), x.scale * y.scale)

    def total(self, node: Node) -> QTensor:
        (source,) = node.inputs
        count = source.size // node.size
        if self._is_sum_of_products(node):
            result = self._sum_of_products(node, source, count)
            if source in self.wide:
                return kept_wide(self, node, replace(Wide.of(self.b, result), low=0))
            return result
        return self._sum(node, self.stored(source), count)

    def _is_sum_of_products(self, node: Node) -> bool:
        if node.op != "tosa.REDUCE_SUM" or (source := node.inputs[0]).op != "tosa.MUL" or source.is_constant:
            return False
        if source in self.wide:
            count, seen = source.size // node.size, self.encodings.statistics[node]
            if not is_square(source) or wide.needs_low_bits(self.wide[source].scale * count, count, seen):
                return False
        return self.encodings.is_private(source) and not positive_factor(source)

    def _sum(self, node: Node, x: QTensor, count: int) -> QTensor:
        factor = 2.0 ** -max(count.bit_length() + x.node.dtype.bits - 31, 0)  # Room for the whole sum.
        return QTensor(self.b.like(node, self.widened(x, factor)), x.scale / factor)

    def _sum_of_products(self, node: Node, source: Node, count: int) -> QTensor:
        """Squares span twice the bits of their roots. They get 16 if the smallest sum can bear that, or else 32."""
        products, sums = self.results[source], self.encodings.statistics[node]
        qparams = self.encodings.qparams(source, INT16)
        smallest = sums.low / quieter(self, node) if sums.low > 0 else max(sums.high, -sums.low) / 8
        if qparams.scale * count < 0.1 * smallest and (sums.low > 0 or source not in self.wide):
            return self._sum(node, self.to(products, qparams), count)
        bits = 2 * self.encodings.precisions.reads[source].bits
        shift = max((count - 1).bit_length() + bits - 32 + (bits == 16), 0)
        shifted = self.b.like(products.node, *map(self.widened, self.operands(source)), shift=shift)
        return QTensor(self.b.like(node, shifted), products.scale * 2.0**shift)

    def average_pool(self, node: Node) -> QTensor:
        """A pool rounds to its input's scale. Where that is too coarse for the averages, the input is widened first."""
        x = self.stored(node.inputs[0])
        noise = self.encodings.rounding_noise(node, x.qparams)
        is_coarse = noise > _WORTH_WIDENING and x.scale > 2 * self.encodings.qparams(node, INT8).scale
        if is_coarse and "int16" in self.b.target.features:
            x = self.operand(node.inputs[0], INT16)
        return QTensor.on(self.b.like(node, x.node, input_zp=x.zero_point, output_zp=x.zero_point), x.qparams)

    def bilinear(self, node: Node) -> QTensor:
        (x,) = self.operands(node)
        steps = node.attrs["scale"][0] * node.attrs["scale"][2]
        # RESIZE knows no zero point. Dividing by its weights' sum gives codes on the input's scale.
        return QTensor.on(self.b.rescale(self.b.like(node, x.node), x.node.dtype, 1 / steps), x.qparams)

    def selection(self, node: Node) -> QTensor:
        """An operator that picks among its operands' elements works on their codes, once all share qparams."""
        dtype = self.encodings.precisions.reads[node]
        given = {operand: self.operand(operand, dtype) for operand in real_operands(node)}
        qparams = self._shared_qparams(node, [value.qparams for value in given.values()], dtype)
        if any(value.qparams != qparams for value in given.values()) or not given:
            self.charge(node, qparams)
        codes = [
            (self.to(given[x], qparams) if x in given else self.constant(x, qparams)).node
            if x.dtype.is_float
            else self.exact[x]
            for x in node.inputs
        ]
        match node.op.partition(".")[2]:
            case "PRECISE":
                result = codes[0]
            case "PIN":
                ends = (np.array([node.attrs["low"], node.attrs["high"]]) - node.attrs["zero_point"]) * qparams.scale
                result = self._clamped(codes[0], qparams, *ends)
            case "CLAMP":
                result = self._clamped(codes[0], qparams, node.attrs["low"], node.attrs["high"])
            case "PAD":
                result = self.b.like(node, codes[0], value=int(qparams.encode(node.attrs["value"])))
            case "MAXIMUM" | "MINIMUM":
                result = self.b.rescale(self.b.like(node, *(self.widened(QTensor(x, 1)) for x in codes)), dtype)
            case "CONCAT" if dtype is INT16 and "int16" not in self.b.target.features:
                result = self.b.cast(self.b.like(node, *(self.b.cast(x, INT32) for x in codes)), INT16)
            case _:
                result = self.b.like(node, *codes)
        return QTensor.on(result, qparams)

    def _shared_qparams(self, node: Node, offered: list[QParams], dtype: DType) -> QParams:
        if node in self.encodings.forced and self.encodings.forced[node].dtype is dtype:
            return self.encodings.forced[node]
        if node.op == "tosa.GATHER" and not offered:
            return self.encodings.qparams(node.inputs[0], dtype)  # Any row may be asked for, not just those seen.
        if sum(operand.dtype.is_float for operand in node.inputs) == len(offered) and len(set(offered)) == 1:
            (low, high), step = offered[0].span, offered[0].scale
            floor, ceiling = node.attrs.get("low", low), node.attrs.get("high", high)
            # Most results of a narrow clamp are its bounds, so the codes must have those.
            is_coarse = node.op == "tosa.CLAMP" and ceiling - floor < _FEWEST_STEPS * step
            if low <= node.attrs.get("value", 0) <= high and floor < high and ceiling > low and not is_coarse:
                return offered[0]
        wanted = self.encodings.qparams(node, dtype)
        return (
            wanted
            if wanted in offered
            else next((each for each in offered if self.encodings.is_as_good(each, node, wanted)), wanted)
        )

    def _clamped(self, codes: Node, qparams: QParams, low: float, high: float) -> Node:
        first, last = qparams.encode([low, high]).tolist()
        if (first, last) == qparams.dtype.limits:
            return codes  # Saturation has done it.
        if qparams.dtype is INT16 and "int16" not in self.b.target.features:
            return self.b.clamp(codes, first, last)
        return self.b.op("CLAMP", codes, low=first, high=last)

    def comparison(self, node: Node) -> Node:
        x, y = node.inputs
        if not x.is_constant and not y.is_constant:
            return self.b.like(node, *self.on_one_scale(*self.operands(node))[:2])
        # Against a constant, the threshold is rounded the way that keeps the answer for every code.
        value = self.stored(y if x.is_constant else x)
        exact = np.nan_to_num((x if x.is_constant else y).value.astype(np.float64) / value.scale).clip(-(2**20), 2**20)
        upwards = (node.op == "tosa.GREATER") == x.is_constant
        rounded = np.rint(exact) if node.op == "tosa.EQUAL" else np.ceil(exact) if upwards else np.floor(exact)
        pair = [self.widened(value), self.b.const(rounded, INT32)]
        return self.b.like(node, *(pair[::-1] if x.is_constant else pair))

    def argmax(self, node: Node) -> Node:
        wide = "int16" in self.b.target.features
        return self.b.like(node, (self.stored(node.inputs[0]) if wide else self.operand(node.inputs[0], INT8)).node)

    def _whole(self, x: QTensor, towards: int) -> Node:
        """Rounded down, to the nearest or up. The code that is nearest to a whole number stands for that number."""
        if towards and x.scale < 1:
            step = max(float(x.scale), 2.0**-17)  # With a finer one too, all codes lie between -1 and 1.
            offset = towards * round((1 - step) / 2 / step * _SUBSTEPS)
            x = QTensor(self.b.add(self.widened(x, _SUBSTEPS), offset), step / _SUBSTEPS)
        return self.b.rescale(x.node, INT32, x.scale) if x.node.dtype is INT32 else self.to(x, QParams(INT32, 1.0)).node

    def cast(self, node: Node) -> QTensor | Node:
        (source,) = node.inputs
        if source.dtype.is_float:
            return self._whole(self.stored(source), node.attrs.get("towards", 0))
        value, seen, dtype = (
            QTensor(self.exact[source], 1.0),
            self.encodings.statistics[node],
            self.encodings.precisions.holds[node],
        )
        low, high = min(seen.low, 0), max(seen.high, 0)
        if source.dtype is INT8 and dtype is INT16:
            return value
        if dtype is INT8 and high - low <= 255:  # Whole numbers that fit stay exact.
            spare = (255 - high + low) // 2 if low else 0
            qparams = QParams(INT8, 1.0, int(-128 - low + spare))
        else:
            self.charge(node, qparams := self.encodings.qparams(node))
        return QTensor.on(self.b.rescale(value.node, qparams.dtype, 1 / qparams.scale, 0, qparams.zero_point), qparams)

"""The tensors of a graph that is being converted, each in the types that its readers want."""

from collections import defaultdict
from functools import cached_property

import numpy as np

from ...ir.dtypes import DType
from ...ir.graph import INPUT, Node, Origin
from ...passes.lower.context import PassContext
from ..encodings import Encodings
from ..noise import activation_noises, weight_noises
from ..qparams import QParams
from .requantise import QTensor, requantise
from .wide import Wide

INT8, INT16, INT32 = DType.INT8, DType.INT16, DType.INT32

# Both operands of a sum are multiplied by whole numbers up to this, a form that an NPU does in one pass.
_LARGEST_ADDEND_FACTOR = 1 << 14


class Operands:
    def __init__(self, encodings: Encodings, context: PassContext) -> None:
        self.encodings, self.context = encodings, context
        self.b = context.builder(Origin(""))
        self.exact: dict[Node, Node] = {}  # Tensors that were integers or truth values all along.
        self.held: dict[tuple[Node, DType], QTensor] = {}
        self.results: dict[Node, QTensor] = {}  # What each operator gave, before it was requantised.
        self.wide: dict[Node, Wide] = {}  # Those of the results that have a wide range.
        self.noise: dict[Origin, float] = defaultdict(float)

    @cached_property
    def all_noise(self) -> float:
        return sum(activation_noises(self.encodings).values()) + sum(weight_noises(self.encodings).values())

    def to(self, value: QTensor, qparams: QParams) -> QTensor:
        factor = value.scale / qparams.scale
        if value.node.dtype is qparams.dtype and np.allclose(factor, 1, rtol=1e-6):
            factor = 1.0
        return QTensor.on(requantise(self.b, value.node, factor, value.zero_point, qparams), qparams)

    def stored(self, node: Node) -> QTensor:
        """A tensor in the type that it is held in."""
        return self.operand(node, self.encodings.precisions.holds[node])

    def operand(self, node: Node, dtype: DType) -> QTensor:
        if (node, dtype) not in self.held:
            reader, self.b = self.b, self.context.builder(node.origin)
            self.held[node, dtype] = self._converted(node, dtype)
            self.b = reader
        return self.held[node, dtype]

    def _converted(self, node: Node, dtype: DType) -> QTensor:
        if node.is_constant:
            return self.constant(node, self.encodings.qparams(node, dtype))
        value = self.results[node]
        if value.node.dtype is dtype:
            return value
        if dtype is not self.encodings.precisions.holds[node]:
            value = self.stored(node)
        if value.node.dtype is INT8:
            return self.to(value, QParams(INT16, value.qparams.scale / 128))
        return self.rounded_to(node, value, self.encodings.qparams(node, dtype))

    def rounded_to(self, node: Node, value: QTensor, qparams: QParams) -> QTensor:
        self.charge(node, qparams)
        return self.to(value, qparams)

    def charge(self, node: Node, qparams: QParams) -> None:
        self.noise[node.origin] += self.encodings.rounding_noise(node, qparams)

    def constant(self, node: Node, qparams: QParams) -> QTensor:
        return QTensor.on(self.b.const(qparams.encode(node.value), qparams.dtype), qparams)

    def operands(self, node: Node) -> list[QTensor]:
        return [self.operand(operand, self.encodings.precisions.reads[node]) for operand in node.inputs]

    def widened(self, value: QTensor, factor: float = 1) -> Node:
        """The codes less their zero point, in int32. Vela merges this into the operator that reads them."""
        if value.node.is_constant:  # Left unfolded, or Vela would see operands of two types and merge neither.
            stand_in = Node(INPUT, (), value.node.shape, value.node.dtype)
            widened = self.b.rescale(stand_in, INT32, factor, value.zero_point)
            widened.inputs = (value.node,)
            return widened
        return self.b.rescale(value.node, INT32, factor, value.zero_point)

    def on_one_scale(self, x: QTensor, y: QTensor) -> tuple[Node, Node, float]:
        smaller, larger = sorted((x.qparams.scale, y.qparams.scale))
        scale = larger / _LARGEST_ADDEND_FACTOR
        is_unequal = round(smaller / scale) != _LARGEST_ADDEND_FACTOR
        if is_unequal and x.node.dtype is INT8:
            scale = larger / (1 << self.b.target.capabilities.addend_shift)
        first, second = (self.widened(value, max(round(value.qparams.scale / scale), 0)) for value in (x, y))
        return first, second, scale

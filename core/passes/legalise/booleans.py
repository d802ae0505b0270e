"""Truth values as int8 zeros and ones, for NPUs that have no bool, no comparison and no select."""

from collections.abc import Callable

import numpy as np

from ...ir.dtypes import Array, DType
from ...ir.graph import INPUT, Graph, Node
from ...tosa.builder import Builder
from ..lower.context import PassContext

BOOL, INT8, INT32 = DType.BOOL, DType.INT8, DType.INT32

_TESTS = {"GREATER": np.greater, "GREATER_EQUAL": np.greater_equal, "EQUAL": np.equal}
_LARGEST_RESCALED = 1 << 29  # TOSA leaves a RESCALE by one undefined from here on.


def booleans_as_bytes(graph: Graph, context: PassContext) -> Graph:
    """The same integer graph without a bool tensor. Bool inputs and outputs become int8."""
    graph = graph.map()
    for node in graph.inputs:
        node.dtype = INT8 if node.dtype is BOOL else node.dtype

    def convert(node: Node, operands: tuple[Node, ...]) -> Node | None:
        b = context.builder(node.origin)
        if node.op == "tosa.SELECT":
            return b.expand(_select(b, *operands), node.shape)
        if node.dtype is BOOL:
            return _truth(b, node, operands)
        return b.cast(operands[0], node.dtype) if node.op == "tosa.CAST" else None

    return graph.map(convert)


def _truth(b: Builder, node: Node, operands: tuple[Node, ...]) -> Node:
    match name := node.op.removeprefix("tosa."):
        case "CONST":
            return b.const(node.value, INT8)
        case "GREATER" | "GREATER_EQUAL" | "EQUAL":
            return _table(b, _order(b, *operands), lambda order: _TESTS[name](order, 0))
        case "CAST":
            (x,) = operands
            return _table(b, b.rescale(b.clamp(x, -1, 1) if x.dtype is INT32 else x, INT8), lambda code: code != 0)
        case "LOGICAL_NOT":
            return _table(b, operands[0], lambda code: code == 0)
        case "LOGICAL_AND" | "LOGICAL_OR":
            return _narrow(b, "MINIMUM" if name == "LOGICAL_AND" else "MAXIMUM", *operands)
        case "LOGICAL_XOR":
            return _table(b, _narrow(b, "SUB", *operands), lambda difference: difference != 0)
        case "REDUCE_ANY" | "REDUCE_ALL":
            return b.reduce("MAX" if name == "REDUCE_ANY" else "MIN", operands[0], node.attrs["axes"])
    return b.like(node, *operands)


def _table(b: Builder, x: Node, function: Callable[[Array], Array]) -> Node:
    """A function of int8 codes. The NPU applies it as it writes x, and one table takes in another."""
    codes = np.arange(-128, 128)
    if x.op == "tosa.TABLE":
        x, codes = x.inputs[0], np.array(x.attrs["table"])
    return b.op("TABLE", x, table=tuple(function(codes).astype(int).tolist()))


def _narrow(b: Builder, name: str, x: Node, y: Node) -> Node:
    """An int32 operator on narrow operands, in the form that Vela makes one pass of."""
    if x.is_constant and y.is_constant:
        return b.elementwise(name, x, y)
    return b.rescale(b.op(name, _widened(b, x), _widened(b, y)), x.dtype)


def _widened(b: Builder, x: Node) -> Node:
    """A constant is left unfolded, or Vela would see operands of two types."""
    widened = b.rescale(Node(INPUT, (), x.shape, x.dtype), INT32)
    widened.inputs = (x,)
    return widened


def _order(b: Builder, x: Node, y: Node) -> Node:
    """An int8 tensor with the sign of x - y."""
    if _bound(x) + _bound(y) >= _LARGEST_RESCALED:  # Only x's place beside y matters, and then nothing overflows.
        low, high = INT32.limits
        x = b.minimum(b.maximum(x, b.sub(b.maximum(y, low + 1), 1)), b.add(b.minimum(y, high - 1), 1))
    return b.rescale(b.sub(x, y), INT8)


def _bound(x: Node) -> float:
    """A size that no element of an int32 tensor exceeds."""
    if x.is_constant:
        return float(np.abs(x.value.astype(np.int64)).max())
    if x.op not in ("tosa.RESCALE", "tosa.CAST"):
        return 2.0**31
    factor = np.max(np.divide(x.attrs.get("multiplier", 1), np.exp2(x.attrs.get("shift", 0))))
    return float(factor * 2.0 ** x.inputs[0].dtype.bits)


def _select(b: Builder, condition: Node, x: Node, y: Node) -> Node:
    """max(min(x, open gate), min(y, shut gate)). A branch that is the lowest or highest code needs no gate."""
    if x.dtype is INT32:
        chosen = b.cast(condition, INT32)
        return b.add(b.mul(chosen, x), b.mul(b.sub(1, chosen), y))
    if x.dtype is INT8 and x.scalar is not None and y.scalar is not None:
        ends = np.array([y.scalar, x.scalar])
        return _table(b, condition, lambda code: ends[code.clip(0, 1)])

    def gate(holds: bool) -> Node:
        """The highest code where the condition is `holds`, and the lowest elsewhere."""
        extremes = _table(b, condition, lambda code: np.where((code != 0) == holds, 127, -128))
        return extremes if x.dtype is INT8 else b.rescale(extremes, x.dtype, 512)

    lowest, highest = x.dtype.limits
    for kept, other, holds in ((x, y, True), (y, x, False)):
        if other.scalar == lowest:
            return _narrow(b, "MINIMUM", kept, gate(holds))
        if other.scalar == highest:
            return _narrow(b, "MAXIMUM", kept, gate(not holds))
    return _narrow(b, "MAXIMUM", _narrow(b, "MINIMUM", x, gate(True)), _narrow(b, "MINIMUM", y, gate(False)))

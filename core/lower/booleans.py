"""Truth values as int8 zeros and ones, for NPUs that have no bool, no comparison and no select."""

from ..ir.dtypes import DType
from ..ir.graph import Graph, Node
from ..tosa.builder import Builder
from .rules import Editor

BOOL, INT8, INT32 = DType.BOOL, DType.INT8, DType.INT32


def booleans_as_bytes(graph: Graph, editor: Editor) -> Graph:
    """The same integer graph without a bool tensor. Bool inputs and outputs become int8."""
    graph = graph.map()
    for node in graph.inputs:
        node.dtype = INT8 if node.dtype is BOOL else node.dtype

    def convert(node: Node, operands: tuple[Node, ...]) -> Node | None:
        b = editor.builder(node.origin)
        if node.op == "tosa.SELECT":
            return _select(b, *operands)
        if node.dtype is BOOL:
            return _truth(b, node, operands)
        return b.cast(operands[0], node.dtype) if node.op == "tosa.CAST" else None

    return graph.map(convert)


def _truth(b: Builder, node: Node, operands: tuple[Node, ...]) -> Node:
    def is_positive(x: Node) -> Node:
        return b.op("CLAMP", b.rescale(x, INT8), low=0, high=1)

    def differs(x: Node, y: Node | int) -> Node:
        return b.sub(b.maximum(x, y), b.minimum(x, y))

    wide = [b.rescale(operand, INT32) for operand in operands]
    match node.op.removeprefix("tosa."):
        case "CONST":
            return b.const(node.value, INT8)
        case "GREATER":
            return is_positive(b.sub(*wide))
        case "GREATER_EQUAL":
            return is_positive(b.add(b.sub(*wide), 1))
        case "EQUAL":
            return is_positive(b.sub(1, differs(wide[0], wide[1])))
        case "CAST":
            return is_positive(differs(wide[0], 0))
        case "LOGICAL_NOT":
            return b.rescale(b.sub(1, wide[0]), INT8)
        case "LOGICAL_AND":
            return b.rescale(b.minimum(*wide), INT8)
        case "LOGICAL_OR":
            return b.rescale(b.maximum(*wide), INT8)
        case "LOGICAL_XOR":
            return b.rescale(differs(wide[0], wide[1]), INT8)
        case "REDUCE_ANY" | "REDUCE_ALL":
            return b.reduce("MAX" if node.op.endswith("ANY") else "MIN", operands[0], node.attrs["axes"])
    return b.like(node, *operands)


def _select(b: Builder, condition: Node, x: Node, y: Node) -> Node:
    if x.dtype is INT32:
        chosen = b.rescale(condition, INT32)
        return b.add(b.mul(chosen, x), b.mul(b.sub(1, chosen), y))

    def apply(name: str, first: Node, second: Node) -> Node:
        return b.rescale(b.elementwise(name, b.rescale(first, INT32), b.rescale(second, INT32)), x.dtype)

    def gate(sign: int) -> Node:
        """By saturation: the highest code where the condition holds and the lowest elsewhere, or the reverse."""
        doubled = b.rescale(condition, INT32, 2)
        signed = b.rescale(b.sub(doubled, 1) if sign > 0 else b.sub(1, doubled), INT8)
        return b.rescale(signed, x.dtype, 1 << x.dtype.bits)

    return apply("MAXIMUM", apply("MINIMUM", x, gate(1)), apply("MINIMUM", y, gate(-1)))

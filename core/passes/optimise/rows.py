"""Choosing one shape for tensors whose operators care only about their last axis.

A linear layer, a norm and a residual sum all treat a tensor as rows of channels. Vela copies a tensor that
is read in two shapes, and how the rows are split into height and width decides how well they fill its blocks.
"""

from collections.abc import Callable

from ...ir.dtypes import DType
from ...ir.graph import Graph, Node, Origin
from ...tosa.operators import Kind, kind_of
from ..lower.context import PassContext
from .algebra import is_reshape_of_rows
from .movement import RESHAPE, is_pointwise
from .regions import connected

Split = Callable[[int], tuple[int, int]]  # From a number of rows to a height and a width.

_FUSED = {"tosa.RESCALE", "tosa.CLAMP", "tosa.TABLE"}
_LONGEST_AXIS = 1 << 16


def one_line(rows: int) -> tuple[int, int]:
    return 1, rows


def narrow(rows: int) -> tuple[int, int]:
    """The least width that is still a whole block wide."""
    width = next((width for width in (8, 4, *range(5, 33)) if rows % width == 0), rows)
    return rows // width, width


def reshape_rows(graph: Graph, context: PassContext, split: Split | None, wanted: Callable[[Origin], bool]) -> Graph:
    """Without a `split`, images keep their shape and other regions become one line."""
    users = graph.users()
    members: dict[Node, None] = {}
    for node in filter(_treats_rows_alike, graph.nodes()):
        x = node.inputs[0]
        # Vela does a rescale, a clamp or a table in the same pass as the operator before it, if in its shape.
        follows = node.op in _FUSED and x not in members and x.inputs and x.op != RESHAPE and len(users[x]) == 1
        if not follows or (node.op == "tosa.RESCALE" and x.dtype.bits < node.dtype.bits):
            members[node] = None
    leading: dict[Node, tuple[int, ...]] = {}
    for region in connected(list(members), lambda node: [x for x in _data(node) if _rows(x) == _rows(node)]):
        rows, inside = _rows(region[0]), set(region)
        neighbours = [x for node in region for x in (*_data(node), *users[node]) if x not in inside]
        if split is None:
            if any(x.rank == 4 and x.op != RESHAPE and x.shape[1] > 1 < x.shape[2] for x in neighbours):
                continue
            shape = one_line(rows)
        elif any(wanted(node.origin) for node in region):
            shape = split(rows)
        else:
            continue
        if max(shape) <= _LONGEST_AXIS:
            leading |= dict.fromkeys(region, (1, *shape))

    moved: dict[Node, Node] = {}

    def convert(node: Node, operands: tuple[Node, ...]) -> Node | None:
        if node not in leading or node.op == RESHAPE:
            return None
        b, count = context.builder(node.origin), len(_data(node))
        shaped = [
            b.reshape(moved.get(old, new), (*(leading[node] if _rows(old) > 1 else (1, 1, 1)), old.shape[-1]))
            for old, new in zip(_data(node), operands, strict=False)
        ]
        attrs, shape = node.attrs | _on_last_of_four(node, leading[node]), (*leading[node], node.shape[-1])
        moved[node] = Node(node.op, (*shaped, *operands[count:]), shape, node.dtype, attrs, node.origin)
        # A 48-bit sum cannot be reshaped, and its only reader is a rescale in this region.
        return moved[node] if node.dtype is DType.INT48 else b.reshape(moved[node], node.shape)

    return graph.map(convert)


def _rows(node: Node) -> int:
    return node.size // node.shape[-1] if node.rank else 0


def _data(node: Node) -> tuple[Node, ...]:
    return node.inputs[:1] if kind_of(node) is Kind.CONVOLUTION else node.inputs


def _treats_rows_alike(node: Node) -> bool:
    if not node.rank or not node.inputs or not all(x.rank for x in node.inputs):
        return False
    if kind_of(node) is Kind.ELEMENTWISE or node.op == "tosa.RESCALE":
        return all(_rows(x) in (1, _rows(node)) for x in node.inputs)
    if node.op == RESHAPE:
        return is_reshape_of_rows(node)
    on_channels = kind_of(node) is Kind.REDUCTION or node.op in ("tosa.SLICE", "tosa.CONCAT") or is_pointwise(node)
    is_last = node.attrs.get("axis", node.rank - 1) == node.rank - 1
    return on_channels and is_last and all(x.shape[:-1] == node.shape[:-1] for x in _data(node))


def _on_last_of_four(node: Node, leading: tuple[int, ...]) -> dict[str, object]:
    if node.op == "tosa.SLICE":
        return {"start": (0, 0, 0, node.attrs["start"][-1]), "size": (*leading, node.shape[-1])}
    return {key: value for key, value in (("axis", 3), ("axes", (3,))) if key in node.attrs}

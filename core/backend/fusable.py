"""Spelling a finished graph so that Vela merges its operators and copies nothing needlessly."""

from dataclasses import replace

from ..ir.dtypes import DType
from ..ir.graph import Graph, Node, Shape
from ..optimise.movement import RESHAPE, moves_nothing
from ..tosa.operators import Kind, kind_of


def fusable(graph: Graph) -> Graph:
    """No rewrite may follow, as it would undo this."""
    return _read_in_one_rank(_with_own_widening(graph.map(_without_identity).map(_with_last_swap_apart)))


def _without_identity(node: Node, operands: tuple[Node, ...]) -> Node | None:
    """A rewrite puts one between steps that are not to be merged again."""
    return operands[0] if node.op == "tosa.IDENTITY" else None


def _with_last_swap_apart(node: Node, operands: tuple[Node, ...]) -> Node | None:
    """Vela transposes a product's second operand. It cancels that against a plain swap, but no other transpose."""
    if node.op != "tosa.MATMUL":
        return None
    x, y = operands
    moved = y.inputs[0] if y.op == RESHAPE else y
    if moved.op != "tosa.TRANSPOSE" or moved.rank < 3 or moved.shape[-2:] != y.shape[-2:]:
        return None
    *leading, rows, columns = moved.attrs["perms"]
    if rows != moved.rank - 1:
        return None
    source = moved.inputs[0]
    if not moves_nothing(source.shape, (*leading, columns, rows)):
        shape = (*moved.shape[:-2], y.shape[2], y.shape[1])
        source = replace(moved, shape=shape, attrs={"perms": (*leading, columns, rows)})
    keys = _reshaped(source, (y.shape[0], y.shape[2], y.shape[1]))
    return replace(node, inputs=(x, replace(moved, inputs=(keys,), shape=y.shape, attrs={"perms": (0, 2, 1)})))


def _with_own_widening(graph: Graph) -> Graph:
    """Each reader gets its own copy of a rescale up to int32, since Vela merges one only into a sole reader."""

    def is_widening(node: Node) -> bool:
        return node.op == "tosa.RESCALE" and node.dtype is DType.INT32 and node.inputs[0].dtype.bits < 32

    return graph.map(
        lambda node, operands: replace(node, inputs=tuple(replace(x) if is_widening(x) else x for x in operands))
    )


def _read_in_one_rank(graph: Graph) -> Graph:
    """Vela copies a tensor that has a reshape among several readers, even one that only drops leading ones.

    So the reshape comes first, and the other readers, if they work at any rank, read its result.
    """
    wanted: dict[Node, Shape] = {}
    for node, readers in graph.users().items():
        shapes = {reader.shape for reader in readers if reader.op == RESHAPE}
        others = [reader for reader in readers if reader.op != RESHAPE]
        if len(shapes) == 1 and others and all(map(_works_at_any_rank, others)):
            (shape,) = shapes
            if 0 < len(shape) < node.rank and shape == node.shape[-len(shape) :]:
                wanted[node] = shape
    shared: dict[Node, Node] = {}

    def convert(node: Node, operands: tuple[Node, ...]) -> Node | None:
        if not node.inputs or node.inputs[0] not in wanted:
            return None
        source = node.inputs[0]
        x = shared.setdefault(source, _reshaped(operands[0], wanted[source]))
        if node.op == RESHAPE:
            return x
        dropped = source.rank - x.rank
        attrs = node.attrs | {key: node.attrs[key][dropped:] for key in ("start", "size") if key in node.attrs}
        return _reshaped(replace(node, inputs=(x,), shape=node.shape[dropped:], attrs=attrs), node.shape)

    return graph.map(convert)


def _works_at_any_rank(node: Node) -> bool:
    return node.op in ("tosa.RESCALE", "tosa.SLICE") or (kind_of(node) is Kind.ELEMENTWISE and len(node.inputs) == 1)


def _reshaped(x: Node, shape: Shape) -> Node:
    return Node(RESHAPE, (x,), shape, x.dtype, {"shape": shape}, x.origin)

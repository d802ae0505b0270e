"""Choosing the order of axes for the whole graph.

Convolutions want channels last and their visitors transpose to get it. Most operators between them work in any
order. Each connected region of such operators takes the one order that leaves the least to transpose at its edge.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...ir.graph import Graph, Node, Shape
from ...tosa.operators import Kind, kind_of
from ..lower.context import PassContext
from .movement import RESHAPE, TRANSPOSE, moves_nothing
from .regions import connected

_PER_AXIS = {"start", "size", "padding", "multiples"}
_ALSO_IN_ANY_ORDER = {"tosa.CONCAT", "tosa.PAD", "tosa.REVERSE", "tosa.SLICE", "tosa.TILE", "prim.BELOW_PEAK"}


def choose_layout(graph: Graph, context: PassContext) -> Graph:
    """Wrap each region's nodes in transposes to and from its best order. Simplifying then cancels the pairs."""
    users, outputs = graph.users(), set(graph.outputs)
    orders: dict[Node, Shape] = {}
    for region in connected(list(filter(_in_any_order, graph.nodes())), lambda node: node.inputs):
        best = _best_order(region, users, outputs)
        orders |= dict.fromkeys(region, best)

    def convert(node: Node, operands: tuple[Node, ...]) -> Node | None:
        if node not in orders:
            return None
        b, order = context.builder(node.origin), orders[node]
        moved = b.like(node, *(b.transpose(operand, order) for operand in operands), **_reordered(node.attrs, order))
        return b.transpose(moved, np.argsort(order))

    return graph.map(convert)


def _in_any_order(node: Node) -> bool:
    return node.rank > 1 and (kind_of(node) in (Kind.ELEMENTWISE, Kind.REDUCTION) or node.op in _ALSO_IN_ANY_ORDER)


class _Edge(NamedTuple):
    """A tensor that enters or leaves a region."""

    tensor: Node
    order: Shape  # In which the far side has or wants it.
    is_layer: bool  # Whether the far side is a convolution or a pool, which can take no other order.


def _edges(region: list[Node], users: dict[Node, list[Node]], outputs: set[Node]) -> Iterator[_Edge]:
    """A reshape next to a transpose gives no edge, since that transpose takes in another for free."""
    inside, identity = set(region), tuple(range(region[0].rank))
    for node in dict.fromkeys(x for member in region for x in member.inputs if x not in inside and not x.is_constant):
        if node.op == TRANSPOSE:
            yield _Edge(node, tuple(map(int, np.argsort(node.attrs["perms"]))), _is_layer(node.inputs[0]))
        elif not (node.op == RESHAPE and node.inputs[0].op == TRANSPOSE):
            yield _Edge(node, identity, _is_layer(node))
    for node in region:
        wanted = {identity: False} if node in outputs else {}
        for user in users[node]:
            if user.op == TRANSPOSE:
                wanted[user.attrs["perms"]] = any(map(_is_layer, users[user]))
            elif user not in inside and not (user.op == RESHAPE and {u.op for u in users[user]} == {TRANSPOSE}):
                wanted[identity] = wanted.get(identity, False) or _is_layer(user)
        yield from (_Edge(node, order, is_layer) for order, is_layer in wanted.items())


def _is_layer(node: Node) -> bool:
    return kind_of(node) is Kind.CONVOLUTION or node.op in ("tosa.AVG_POOL2D", "tosa.MAX_POOL2D", "tosa.RESIZE")


def _best_order(region: list[Node], users: dict[Node, list[Node]], outputs: set[Node]) -> Shape:
    edges, identity = list(_edges(region, users, outputs)), tuple(range(region[0].rank))

    def cost(order: Shape) -> tuple[int, int, bool]:
        moved = sum(
            tensor.size
            for tensor, other, _ in edges
            if not moves_nothing(tuple(tensor.shape[axis] for axis in order), [order.index(axis) for axis in other])
        )
        # Among equals, agree with the layers: then the transpose is left where another region may cancel it.
        return moved, sum(edge.order != order for edge in edges if edge.is_layer), order != identity

    return min(sorted({identity, *(edge.order for edge in edges)}), key=cost)


def _reordered(attrs: dict[str, Any], order: Shape) -> dict[str, Any]:
    per_axis = {key: tuple(attrs[key][axis] for axis in order) for key in attrs.keys() & _PER_AXIS}
    if "axis" in attrs:
        return {"axis": order.index(attrs["axis"])}
    if "axes" in attrs:
        return {"axes": tuple(sorted(order.index(axis) for axis in attrs["axes"]))}
    return per_axis

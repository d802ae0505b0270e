"""Choosing the order of axes for the whole graph.

Convolutions want channels last and their visitors transpose to get it. Most operators between them work in any
order. Each connected region of such operators takes the one order that leaves the least to transpose at its edge.
"""

from typing import Any

import numpy as np

from ..ir.graph import Graph, Node, Shape
from ..lower.rules import Editor
from ..tosa.operators import Kind, kind_of
from .movement import RESHAPE, TRANSPOSE, moves_nothing
from .regions import connected

_PER_AXIS = {"start", "size", "padding", "multiples"}
_ALSO_IN_ANY_ORDER = {"tosa.CONCAT", "tosa.PAD", "tosa.REVERSE", "tosa.SLICE", "tosa.TILE", "prim.BELOW_PEAK"}


def choose_layout(graph: Graph, editor: Editor) -> Graph:
    """Wrap each region's nodes in transposes to and from its best order. Simplifying then cancels the pairs."""
    users, outputs = graph.users(), set(graph.outputs)
    orders: dict[Node, Shape] = {}
    for region in connected(list(filter(_in_any_order, graph.nodes())), lambda node: node.inputs):
        best = _best_order(region, users, outputs)
        orders |= dict.fromkeys(region, best)

    def convert(node: Node, operands: tuple[Node, ...]) -> Node | None:
        if node not in orders:
            return None
        b, order = editor.builder(node.origin), orders[node]
        moved = b.like(node, *(b.transpose(operand, order) for operand in operands), **_reordered(node.attrs, order))
        return b.transpose(moved, np.argsort(order))

    return graph.map(convert)


def _in_any_order(node: Node) -> bool:
    return node.rank > 1 and (kind_of(node) in (Kind.ELEMENTWISE, Kind.REDUCTION) or node.op in _ALSO_IN_ANY_ORDER)


def _best_order(region: list[Node], users: dict[Node, list[Node]], outputs: set[Node]) -> Shape:
    inside, identity = set(region), tuple(range(region[0].rank))
    edges: list[tuple[Node, Shape]] = []  # A tensor, and the order that the far side has or wants it in.
    for node in dict.fromkeys(x for member in region for x in member.inputs if x not in inside and not x.is_constant):
        if node.op == TRANSPOSE:
            edges.append((node, tuple(map(int, np.argsort(node.attrs["perms"])))))
        elif not (node.op == RESHAPE and node.inputs[0].op == TRANSPOSE):  # That one takes in another for free.
            edges.append((node, identity))
    for node in region:
        wanted = {identity} if node in outputs else set()
        for user in users[node]:
            if user.op == TRANSPOSE:
                wanted.add(user.attrs["perms"])
            elif user not in inside and not (user.op == RESHAPE and {u.op for u in users[user]} == {TRANSPOSE}):
                wanted.add(identity)
        edges += [(node, order) for order in sorted(wanted)]

    def cost(order: Shape) -> tuple[int, int, bool]:
        moved = sum(
            node.size
            for node, other in edges
            if not moves_nothing(tuple(node.shape[axis] for axis in order), [order.index(axis) for axis in other])
        )
        # Among equals, keep the layers' own order: then their neighbours can still fold into them.
        return moved, sum(other != order for _, other in edges if other != identity), order != identity

    return min(sorted({identity, *(order for _, order in edges)}), key=cost)


def _reordered(attrs: dict[str, Any], order: Shape) -> dict[str, Any]:
    per_axis = {key: tuple(attrs[key][axis] for axis in order) for key in attrs.keys() & _PER_AXIS}
    if "axis" in attrs:
        return {"axis": order.index(attrs["axis"])}
    if "axes" in attrs:
        return {"axes": tuple(sorted(order.index(axis) for axis in attrs["axes"]))}
    return per_axis

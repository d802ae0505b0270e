"""Connected sets of nodes."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from ...ir.graph import Node


def connected(members: list[Node], links: Callable[[Node], Iterable[Node]]) -> list[list[Node]]:
    """The members in sets that feed each other, or read the same tensor, through their linked operands."""
    leader: dict[Node, Node] = {}

    def find(node: Node) -> Node:
        while leader.setdefault(node, node) is not node:
            leader[node] = leader[leader[node]]
            node = leader[node]
        return node

    for node in members:
        for operand in links(node):
            if not operand.is_constant:
                leader[find(node)] = find(operand)
    regions = defaultdict(list)
    for node in members:
        regions[find(node)].append(node)
    return list(regions.values())

"""Loop tiling and fusion: work on a large tensor is done for one block of its rows after another.

Attention's scores and an MLP's hidden layer are then never whole in memory. Each row gets the same arithmetic as
before, so no bit changes. Operators that read across rows, such as a kernel, are left to the back end.
"""

import math
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, replace

from ...ir.graph import INPUT, Graph, Node
from ...tosa.operators import Kind, kind_of
from ..lower.context import PassContext
from .movement import CONCAT, RESHAPE, SLICE, TRANSPOSE, is_pointwise
from .regions import connected

_ROWS_AT_ONCE = 16  # Blocks are a multiple of this, so that they fill a small array of multipliers.
_MOST_BLOCKS = 64
_FUSED = (RESHAPE, "tosa.RESCALE", "tosa.CLAMP", "tosa.TABLE")  # Done in the same pass as the operator before.


@dataclass(eq=False)
class _Region:
    """Nodes that are repeated together, each with the axis of its rows."""

    axes: dict[Node, int]
    blocks: list[range]


def tiled(graph: Graph, context: PassContext, large: int, block: int) -> Graph:
    """With no tensor of over `large` bytes that can be avoided. The blocks of those have about `block` bytes."""
    regions = _regions(graph, large, block, context.target.capabilities.product_rows)
    if not regions:
        return graph
    result = (first := _Tiler(graph, context, regions, ())).run()
    # A block that is joined and also handed on would wait in fast memory, and break it up for all that comes between.
    joined = first.handed_on & first.wholes.keys()
    return _Tiler(graph, context, regions, joined).run() if joined else result


def _operand_axes(node: Node, axis: int) -> list[int | None] | None:
    """Where a result's axis is in each operand, or None for one that is read whole. None if its rows are not apart."""
    if node.op == "tosa.MATMUL":
        return [axis, None] if axis == 1 else None
    if not node.inputs:
        return None
    x = node.inputs[0]
    if kind_of(node) is Kind.ELEMENTWISE or (node.op == "tosa.RESCALE" and axis < node.rank - 1):
        return [axis if operand.shape[axis] > 1 else None for operand in node.inputs]
    if node.op == RESHAPE:
        place = math.prod(node.shape[:axis]), node.shape[axis]
        return [at for at in range(x.rank) if (math.prod(x.shape[:at]), x.shape[at]) == place] or None
    if node.op == TRANSPOSE:
        return [node.attrs["perms"][axis]]
    if is_pointwise(node):
        return [axis, None, None] if axis < 3 else None
    if kind_of(node) is Kind.REDUCTION or node.op in (SLICE, CONCAT):
        is_kept = x.rank == node.rank and x.shape[axis] == node.shape[axis]
        return [axis] * len(node.inputs) if is_kept else None
    return None


def _is_view(node: Node) -> bool:
    """Whether a node is part of how its readers take their operand, and is never stored."""
    if node.op == "tosa.RESCALE":
        return node.dtype.bits == 32 > node.inputs[0].dtype.bits and len(node.attrs["shift"]) == 1
    return node.op == RESHAPE and _is_view(node.inputs[0])


def _stored(node: Node) -> Node:
    return _stored(node.inputs[0]) if _is_view(node) else node


def _bytes(node: Node) -> int:
    """Wider sums are rescaled before they are stored."""
    return node.size * (2 if node.dtype.bits == 16 else 1)


def _row_axes(nodes: list[Node], users: dict[Node, list[Node]], large: int) -> dict[Node, int]:
    """The longest axis but the last of each large tensor, followed through all operators that keep its rows apart."""
    axes: dict[Node, int] = {}
    for seed in sorted((node for node in nodes if _bytes(node) > large and node.rank > 1), key=_bytes, reverse=True):
        reached = [(seed, max(range(seed.rank - 1), key=seed.shape.__getitem__))]
        while reached:
            node, axis = reached.pop()
            if node in axes or node.shape[axis] == 1:
                continue
            for user in users[node]:
                ours = [(at, (_operand_axes(user, at) or ())) for at in range(user.rank) if user not in axes]
                reached += [(user, at) for at, theirs in ours if (node, axis) in zip(user.inputs, theirs, strict=False)]
            if node.op != INPUT and (theirs := _operand_axes(node, axis)):
                axes[node] = axis
                pairs = zip(node.inputs, theirs, strict=True)
                reached += [(x, at) for x, at in pairs if at is not None and not x.is_constant]
    return axes


def _sources(nodes: list[Node], axes: dict[Node, int], stored: set[Node]) -> dict[Node, list[Node]]:
    """The operands whose blocks each node can take as they come. One that waits for all of any is a phase later."""
    phases: dict[Node, int] = defaultdict(int)
    sources: dict[Node, list[Node]] = {}
    for node in nodes:
        wanted = list(zip(node.inputs, _operand_axes(node, axes[node]) or (), strict=True)) if node in axes else []
        awaited = {x for x, at in wanted if x not in axes or axes[x] != at or x in stored}
        by_row = [x for x, _ in wanted if x not in awaited]
        phases[node] = max((phases[x] + (x not in by_row) for x in node.inputs if x.inputs), default=0)
        sources[node] = [x for x in map(_stored, by_row) if x in axes and x not in stored and phases[x] == phases[node]]
    return sources


def _regions(graph: Graph, large: int, block: int, product_rows: int) -> list[_Region]:
    nodes, users = [node for node in graph.nodes() if not node.is_constant], graph.users()
    axes = _row_axes(nodes, users, large)
    for node in nodes:
        if node.op in _FUSED and (x := node.inputs[0]) not in axes and not _is_view(node):
            is_free = not x.inputs or (len(users[x]) > 1 and x.dtype.bits <= 16)
            if node.op == RESHAPE or not is_free:
                axes.pop(node, None)  # It stays with the operator before it.
    # A large tensor that is needed whole is written so. Its blocks would wait in memory for a copy to join them.
    stored: set[Node] = set()
    while True:
        sources = _sources(nodes, axes, stored)
        read = ((node, _stored(x)) for node in nodes if not _is_view(node) for x in node.inputs)
        whole = {*graph.outputs, *(x for node, x in read if x not in sources[node])}
        if not (more := {x for x in whole - stored if _bytes(x) > large and x.dtype.bits <= 16}):
            break
        stored |= more

    def is_passed_on(x: Node, node: Node) -> bool:
        is_fused = node.op in _FUSED and len(users[x]) == 1
        # Several layers would read it one after another, each in all its blocks. Those after a join get their own size.
        is_stored = sum(map(is_pointwise, users[x])) > 1 or (x.op == CONCAT and is_pointwise(node))
        is_large = _bytes(x) > large and not is_stored
        return is_large or is_fused or x.dtype.bits > 16 or x.op == SLICE or node.op == CONCAT

    members = [node for node in nodes if node in axes and not _is_view(node)]
    links = {node: [x for x in sources[node] if is_passed_on(x, node)] for node in members}
    cores = [core for core in connected(members, links.__getitem__) if any(_is_inner(x, links, large) for x in core)]
    for core in cores:
        for node in _between(members, sources, set(core)):
            links[node] = [*links[node], core[0]]
    groups = [group for group in connected(members, links.__getitem__) if any(core[0] in group for core in cores)]
    regions = [
        _Region({node: axes[node] for node in group}, _blocks(group, axes, block, product_rows)) for group in groups
    ]
    return [region for region in regions if len(region.blocks) > 1]


def _is_inner(node: Node, links: dict[Node, list[Node]], large: int) -> bool:
    """Whether a node takes a large tensor that would otherwise be stored."""
    return node.op not in _FUSED and any(_bytes(x) > large for x in links[node])


def _between(members: list[Node], sources: dict[Node, list[Node]], core: set[Node]) -> list[Node]:
    """Small tensors on a way from the core back to it, such as each row's maximum, or on to where its results meet.

    With several results, a back end may finish all blocks of one first, and keep what the others need meanwhile.
    """
    taken = {x for node in core for x in sources[node]}
    ends = frozenset(core - taken)
    behind: dict[Node, frozenset[Node]] = {}  # For the core and all that follows it, the ends that lead there.
    for node in members:
        if node in core or not behind.keys().isdisjoint(sources[node]):
            behind[node] = (ends & {node}).union(*(behind.get(x, ()) for x in sources[node]))
    before = core | set([node for node in behind if behind[node] == ends][:1])
    for node in reversed(members):
        if node in before:
            before.update(sources[node])
    return [node for node in behind if node in before and node not in core]


def _blocks(group: list[Node], axes: dict[Node, int], block: int, product_rows: int) -> list[range]:
    """Of one size but for the last, and as even as can be."""
    rows, largest = group[0].shape[axes[group[0]]], max(map(_bytes, group))
    count = min(-(-largest // block), _MOST_BLOCKS)
    size = -(-rows // (count * _ROWS_AT_ONCE)) * _ROWS_AT_ONCE
    if 4 * size >= 3 * product_rows and any(node.op == "tosa.MATMUL" for node in group):
        size = max(size // product_rows, 1) * product_rows
    return [range(start, min(start + size, rows)) for start in range(0, rows, size)]


class _Tiler:
    def __init__(self, graph: Graph, context: PassContext, regions: list[_Region], joined: Container[Node]) -> None:
        """Other regions read what is `joined` from the whole tensor."""
        self.graph, self.context, self.users, self.joined = graph, context, graph.users(), joined
        self.handed_on: set[Node] = set()  # From one region to another, block by block.
        self.regions = {node: region for region in regions for node in region.axes}
        self.wholes: dict[Node, Node] = {}
        self.parts: dict[tuple[Node, int, range, _Region], Node] = {}

    def run(self) -> Graph:
        self.wholes = {node: replace(node) for node in self.graph.inputs}
        for node in self.graph.nodes():
            if region := self.regions.get(node):
                axis = region.axes[node]
                self.parts |= {
                    (node, axis, rows, region): self._block(node, axis, rows, region) for rows in region.blocks
                }
            else:
                self.wholes[node] = replace(node, inputs=tuple(map(self._whole, node.inputs)))
        return Graph(list(map(self._whole, self.graph.inputs)), list(map(self._whole, self.graph.outputs)))

    def _whole(self, node: Node) -> Node:
        if node not in self.wholes:
            region = self.regions[node]
            parts = [self.parts[node, region.axes[node], rows, region] for rows in region.blocks]
            self.wholes[node] = self.context.builder(node.origin).concat(parts, region.axes[node])
        return self.wholes[node]

    def _block(self, node: Node, axis: int, rows: range, reader: _Region) -> Node:
        pairs = zip(node.inputs, _operand_axes(node, axis) or (), strict=True)
        operands = tuple(self._whole(x) if at is None else self._part(x, at, rows, reader) for x, at in pairs)
        shape = (*node.shape[:axis], len(rows), *node.shape[axis + 1 :])
        attrs = node.attrs | {key: shape for key in ("shape", "size") if key in node.attrs}
        return Node(node.op, operands, shape, node.dtype, attrs, node.origin)

    def _is_own_layer(self, node: Node, axis: int) -> bool:
        """Whether a linear layer works for one region alone, as for its queries, and can do so block by block."""
        if node in self.regions or len(self.users[node]) > 1 or not (axes := _operand_axes(node, axis)):
            return False
        return is_pointwise(node) or (node.op in _FUSED and self._is_own_layer(node.inputs[0], axes[0] or 0))

    def _part(self, node: Node, axis: int, rows: range, reader: _Region) -> Node:
        if (key := (node, axis, rows, reader)) not in self.parts:
            own = self.regions.get(node, reader)
            if node not in self.joined and (node, axis, rows, own) in self.parts:
                self.handed_on.add(node)
                self.parts[key] = self.parts[node, axis, rows, own]
            elif (_is_view(node) and _operand_axes(node, axis)) or self._is_own_layer(node, axis):
                self.parts[key] = self._block(node, axis, rows, reader)
            else:
                self.parts[key] = self.context.builder(node.origin).slice(
                    self._whole(node), axis, rows.start, rows.stop
                )
        return self.parts[key]

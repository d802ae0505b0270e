"""Channel shuffles for nothing.

Between the layers of a ShuffleNet lie joins, transposes and splits that only deal channels out. Each element is traced
through them. A layer then writes the channels that each reader wants, straight into that reader's input, and the
reader's weights take them in the order that they come.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from ...ir.dtypes import Array, DType
from ...ir.graph import Graph, Node
from ...tosa.builder import Builder
from ...tosa.evaluate import evaluate, to_numpy, to_torch
from ...tosa.operators import Kind, kind_of
from ..lower.context import PassContext
from .channels import CONV, DEPTHWISE, RESCALE, carried, is_dense, reading, writing
from .movement import CONCAT, RESHAPE, SLICE, TRANSPOSE
from .regions import connected

_MOST_TRACED = 1 << 26  # Elements, over a region.
_MOST_CHANNELS = 2048  # The weights that pick among them grow with their square.


class _Dealt(NamedTuple):
    """A tensor whose channels are those of some sources, with the pixels in their order."""

    axis: int
    sources: Array  # For each channel, an index among the region's.
    channels: Array


def without_shuffles(graph: Graph, context: PassContext) -> Graph:
    users, outputs = graph.users(), set(graph.outputs)
    plans: dict[Node, tuple[list[Node], _Dealt]] = {}
    moves = list(filter(_only_moves, graph.nodes()))
    for region in connected(moves, lambda node: node.inputs):
        ends = [node for node in region if node in outputs or not all(map(_only_moves, users[node]))]
        sources = list(dict.fromkeys(x for node in region for x in node.inputs if not _only_moves(x)))
        if _may_shuffle(region, sources) and (dealt := _traced(region, sources, ends)):
            plans |= {end: (sources, dealt[end]) for end in ends}
    if not plans:
        return graph
    # A layer is cut up only if no channel of it is then computed twice.
    parts = {
        (sources[at], *dealt.channels[dealt.sources == at])
        for sources, dealt in plans.values()
        for at in set(dealt.sources)
    }
    counts = Counter(source for source, *channels in parts for _ in channels)
    is_cut = {
        x: count <= x.shape[-1] and x not in outputs and all(map(_only_moves, users[x])) for x, count in counts.items()
    }
    return _Unshuffler(graph, context, plans, is_cut).run()


def _only_moves(node: Node) -> bool:
    is_fixed_lookup = node.op == "tosa.GATHER" and node.inputs[1].is_constant and not node.inputs[0].is_constant
    return node.op in (RESHAPE, TRANSPOSE, SLICE, CONCAT) or is_fixed_lookup


def _may_shuffle(region: list[Node], sources: list[Node]) -> bool:
    images = [x for x in sources if not x.is_constant]
    if not images or not all(x.rank == 4 and x.dtype is region[0].dtype for x in images):
        return False
    is_regrouped = any(node.op == RESHAPE for node in region) and sum(node.size for node in region) < _MOST_TRACED
    has_pixels = all(x.size > x.shape[-1] <= _MOST_CHANNELS for x in images)
    return is_regrouped and has_pixels and region[0].dtype in (DType.FP32, DType.INT8) and any(map(_layer_of, images))


def _layer_of(node: Node) -> Node | None:
    """The convolution that a tensor is, but for its activation."""
    while (
        not is_dense(node)
        and len(own := carried(node)) == 1
        and (node.op == RESCALE or kind_of(node) is Kind.ELEMENTWISE)
    ):
        node = own[0]
    return node if node.op in (CONV, DEPTHWISE) else None


def _traced(region: list[Node], sources: list[Node], ends: list[Node]) -> dict[Node, _Dealt] | None:
    """None unless every end is channels that are dealt out, and some are interleaved."""
    firsts = np.cumsum([0, *(x.size for x in sources)])
    places = {
        x: np.arange(first, first + x.size, dtype=np.int32).reshape(x.shape)
        for x, first in zip(sources, firsts, strict=False)
    }
    for node in region:
        operands = (
            [places[node.inputs[0]], node.inputs[1].value] if node.op == "tosa.GATHER" else map(places.get, node.inputs)
        )
        as_places = Node(node.op, node.inputs, node.shape, DType.INT32, node.attrs)
        places[node] = to_numpy(evaluate(as_places, *(to_torch(np.asarray(x))[None] for x in operands))[0])
    depths, sizes = np.array([x.shape[-1] if x.rank else 1 for x in sources]), np.diff(firsts)
    found = {}
    for end in ends:
        for axis in dict.fromkeys((end.rank - 1, 1) if end.rank > 1 else ()):
            rows = np.moveaxis(places[end], axis, -1).reshape(-1, end.shape[axis])
            which = np.searchsorted(firsts, rows[0], "right") - 1
            is_whole = (sizes[which] == len(rows) * depths[which]).all() and not any(
                sources[at].is_constant for at in which
            )
            if is_whole and (rows == rows[0] + np.arange(len(rows))[:, None] * depths[which]).all():
                found[end] = _Dealt(axis, which, rows[0] - firsts[which])
                break
        else:
            return None
    runs = (
        (np.count_nonzero(np.diff(each.channels + each.sources * 2 * _MOST_CHANNELS) != 1), each)
        for each in found.values()
    )
    return found if any(count >= 3 * len(set(each.sources)) for count, each in runs) else None


class _Unshuffler:
    def __init__(
        self, graph: Graph, context: PassContext, plans: dict[Node, tuple[list[Node], _Dealt]], is_cut: dict[Node, bool]
    ) -> None:
        self.graph, self.context, self.plans, self.is_cut = graph, context, plans, is_cut
        self.users, self.outputs = graph.users(), set(graph.outputs)
        self.new: dict[Node, Node] = {node: node for node in graph.inputs}
        self.orders: dict[Node, Array] = {}  # For a tensor whose channels are in another order: which lies where.

    def run(self) -> Graph:
        for node in self.graph.nodes():
            b, operands = self.context.builder(node.origin), [self.new[x] for x in node.inputs]
            order = self.orders.get(node.inputs[0]) if node.inputs else None
            if node in self.plans:
                self.new[node] = self._gathered(b, node, *self.plans[node])
            elif order is None or _only_moves(node):
                self.new[node] = Node(node.op, tuple(operands), node.shape, node.dtype, node.attrs, node.origin)
            elif is_dense(node):
                self.new[node] = reading(b, node, operands[0], order)
            else:
                self.new[node], self.orders[node] = writing(b, node, operands, order), order
        return Graph(self.graph.inputs, [self.new[node] for node in self.graph.outputs])

    def _gathered(self, b: Builder, end: Node, sources: list[Node], dealt: _Dealt) -> Node:
        order = np.lexsort((dealt.channels, dealt.sources))
        shape = (*end.shape[: dealt.axis], *end.shape[dealt.axis + 1 :], -1)
        pieces = [
            self._piece(sources[at], np.sort(dealt.channels[dealt.sources == at])) for at in np.unique(dealt.sources)
        ]
        joined = b.concat([b.reshape(piece, (*pieces[0].shape[:3], -1)) for piece in pieces], -1)
        if dealt.axis == end.rank - 1 and self._takes_any_order(end):
            self.orders[end] = order
        else:
            joined = _picked(b, joined, np.argsort(order))
        return b.move_axis(b.reshape(joined, shape), -1, dealt.axis)

    def _takes_any_order(self, node: Node) -> bool:
        readers = [user for user in self.users[node] if node not in self.plans or not _only_moves(user)]
        return node not in self.outputs and all(
            is_dense(user)
            or (not _only_moves(user) and carried(user) == (node,) == user.inputs[:1] and self._takes_any_order(user))
            for user in readers
        )

    def _piece(self, source: Node, channels: Array) -> Node:
        layer, chain = _layer_of(source), [source]
        while layer and chain[0] is not layer:
            chain.insert(0, carried(chain[0])[0])
        is_private = all(len(self.users[node]) == 1 and node not in self.outputs for node in chain[:-1])
        if not (layer and is_dense(layer) and is_private and self.is_cut[source]):
            return _picked(self.context.builder(source.origin), self.new[source], channels)
        x = self.new[layer].inputs[0]
        for before, node in zip([layer.inputs[0], *chain], chain, strict=False):
            operands = [
                x if old is before else new for old, new in zip(node.inputs, self.new[node].inputs, strict=True)
            ]
            x = writing(self.context.builder(node.origin), node, operands, channels)
        return x


def _picked(b: Builder, x: Node, channels: Array) -> Node:
    """A convolution whose weights only pick is faster than a copy of each run."""
    if (np.diff(channels) == 1).all():
        return b.slice(x, -1, int(channels[0]), int(channels[-1]) + 1)
    weight = b.const(np.eye(x.shape[-1])[channels, None, None], x.dtype)
    if x.dtype.is_float:
        return b.conv(x, weight)
    return b.rescale(b.conv(x, weight, b.full([len(channels)], 0, DType.INT32)), x.dtype)

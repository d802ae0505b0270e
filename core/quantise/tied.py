"""Tensors that play one part in several methods. They pool their statistics, so that their layers quantise alike."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import reduce
from typing import TypeVar

import numpy as np

from ..ir.graph import Graph, Node
from ..passes.optimise.algebra import has_fixed_weights
from .calibrate.channels import ChannelStatistics, RowMaxObserver
from .calibrate.observers import HistogramObserver, Statistics

T = TypeVar("T", bound=Hashable)

_VIEWS = ("tosa.RESHAPE", "tosa.TRANSPOSE", "tosa.TILE")


class TiedLayers:
    """Layers with equal weights are `copies`. From each, the graphs are walked back for as long as they agree."""

    def __init__(self, graphs: Sequence[Graph]) -> None:
        layers: dict[Hashable, list[Node]] = defaultdict(list)
        for graph in graphs if len(graphs) > 1 else ():
            uses: Counter[Hashable] = Counter()
            for conv in filter(has_fixed_weights, graph.nodes()):
                weight = conv.inputs[1]
                key = conv.op, weight.shape, hashlib.sha256(np.ascontiguousarray(weight.value).data).digest()
                layers[key, uses[key]].append(conv)
                uses[key] += 1
        self.copies = [convs for convs in layers.values() if len(convs) > 1]
        self._pairs: dict[tuple[Node, Node], None] = {}
        waiting = [(convs[0], conv) for convs in self.copies for conv in convs[1:]]
        self._pairs |= dict.fromkeys(waiting)
        while waiting:
            first, second = waiting.pop()
            for x, y in zip(first.inputs, second.inputs, strict=True):
                if (pair := _alike(x, y)) and pair not in self._pairs:
                    self._pairs[pair] = None
                    waiting.append(pair)
        # What a layer reads has the same channels, however it was made.
        self._pairs |= {(convs[0].inputs[0], conv.inputs[0]): None for convs in self.copies for conv in convs[1:]}

    def pool_channels(self, observed: Sequence[ChannelStatistics]) -> None:
        owners = {node: each for each in observed for node in (*each.lows, *each.row_maxima)}
        for group in groups((x, y) for x, y in self._pairs if x in owners and y in owners):
            if maxima := [owners[x].row_maxima[x] for x in group if x in owners[x].row_maxima]:
                pooled = reduce(_merged, maxima)
                for node in group:
                    owners[node].row_maxima[node] = pooled
            elif len({node.shape[-1] for node in group}) == 1:
                _pool_ranges([(node, owners[node]) for node in group])

    def pool_statistics(self, seen: Sequence[Statistics]) -> None:
        observers = {node: observer for each in seen for node, observer in each.tensors.items()}
        by_identity = {id(observer): observer for observer in observers.values()}  # Views share their source's.
        pairs = ((id(observers[x]), id(observers[y])) for x, y in self._pairs if x in observers and y in observers)
        for group in groups(pairs):
            by_identity |= dict.fromkeys(group, reduce(HistogramObserver.merged, map(by_identity.__getitem__, group)))
        for each in seen:
            each.tensors = {node: by_identity[id(observer)] for node, observer in each.tensors.items()}
        hessians = {weight: hessian for each in seen for weight, hessian in each.hessians.items()}
        for first, *others in self.weights():
            for other in others if first in hessians else ():
                hessians[first].absorb(hessians[other])

    def weights(self) -> list[list[Node]]:
        """Each weight's node in every graph that has it."""
        return groups((convs[0].inputs[1], conv.inputs[1]) for convs in self.copies for conv in convs[1:])


def _alike(x: Node, y: Node) -> tuple[Node, Node] | None:
    """What two operands were before they were rearranged or cut, if the same call made both, and no layer."""
    while True:
        if x.op in _VIEWS or (x.op == "tosa.SLICE" != y.op and y.op not in _VIEWS):
            x = x.inputs[0]
        elif y.op in _VIEWS or y.op == "tosa.SLICE" != x.op:
            y = y.inputs[0]
        else:
            break
    calls = {(node.op, node.origin.op, node.origin.module, len(node.inputs), node.dtype) for node in (x, y)}
    return (x, y) if len(calls) == 1 and x.dtype.is_float and x.inputs and not has_fixed_weights(x) else None


def groups(pairs: Iterable[tuple[T, T]]) -> list[list[T]]:
    """What the pairs join, at first or second hand."""
    found: dict[T, list[T]] = {}
    for pair in pairs:
        first, second = (found.setdefault(each, [each]) for each in pair)
        if first is not second:
            first += second
            found |= dict.fromkeys(second, first)
    return list({id(group): group for group in found.values()}.values())


def _merged(x: RowMaxObserver, y: RowMaxObserver) -> RowMaxObserver:
    ends = min(x.lowest, y.lowest), max(x.highest, y.highest), min(x.bottom, y.bottom)
    return RowMaxObserver(x.rows + y.rows, x.total + y.total, *ends)


def _pool_ranges(members: Sequence[tuple[Node, ChannelStatistics]]) -> None:
    lows = np.min([own.lows[node] for node, own in members], 0)
    highs = np.max([own.highs[node] for node, own in members], 0)
    rows = {node: own.samples * node.size // node.shape[-1] for node, own in members if node in own.energies}
    energy = sum(own.energies[node] for node, own in members if node in rows)
    for node, own in members:
        own.lows[node], own.highs[node] = lows, highs
        if node in rows:
            own.energies[node] = np.asarray(energy * rows[node] / sum(rows.values()))

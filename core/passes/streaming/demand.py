"""Which columns a call computes, and which it takes from the calls before."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from ...ir.dtypes import Array, DType
from ...ir.graph import Graph, Node
from ...tosa.operators import Kind, kind_of
from .timing import Timing

_VIEWS = ("tosa.RESHAPE", "tosa.SLICE", "tosa.PAD")
_FUSED = ("tosa.RESCALE", "tosa.CLAMP", "tosa.TABLE", *_VIEWS)
_COPIES = 2  # Of a history in each call: into its reader's input, and into the next state.
_MOST_CUTS = 32


@dataclass
class Demand:
    timings: Mapping[Node, Timing]
    histories: dict[Node, range] = field(default_factory=dict)  # The columns that are state.
    computed: dict[Node, list[range]] = field(default_factory=dict)
    macs: float = 0
    elements: float = 0  # That are written or copied.


def is_stored(node: Node) -> bool:
    """Whether a tensor can be state. Views and wide sums are made again from what is."""
    is_narrow = node.dtype.is_float or node.dtype in (DType.INT8, DType.INT16)
    return not node.inputs or (is_narrow and node.op not in _VIEWS)


def macs_of(node: Node) -> int:
    if kind_of(node) is Kind.CONVOLUTION:
        return node.size * node.inputs[1].size // node.shape[-1]
    return node.size * node.inputs[0].shape[-1] if node.op == "tosa.MATMUL" else 0


def cheapest(graph: Graph, timings: Mapping[Node, Timing], hop: int, macs_an_element: float) -> Demand:
    """Padding makes the edges of a window grow from layer to layer. Where computing those and moving the history
    between them costs more than it saves, the later layers take their whole input."""
    order = list(timings)
    ends = [at + 1 for at, node in enumerate(order) if is_stored(node)]
    cuts = {1, len(order), *ends[:: math.ceil(len(ends) / _MOST_CUTS)]}
    options = (demand(graph, {node: timings[node] for node in order[:cut]}, hop) for cut in sorted(cuts))
    return min(options, key=lambda each: each.macs / macs_an_element + each.elements)


def demand(graph: Graph, timings: Mapping[Node, Timing], hop: int) -> Demand:
    result = Demand(timings)
    needed = {node: np.full(node.shape[each.axis], node in graph.outputs) for node, each in timings.items()}
    for node in reversed([*graph.inputs, *graph.nodes()]):
        share = 1.0
        if node in timings:
            timing, wanted = timings[node], needed[node]
            shift, steady = int(timing.shift * hop), timing.steady
            old = np.flatnonzero(wanted[steady.start : max(steady.stop - shift, 0)]) + steady.start
            if is_stored(node) and old.size:
                history = result.histories[node] = range(int(old[0]), steady.stop - shift)
                wanted[max(history.start + shift, history.stop) : steady.stop] = True
                wanted[history.start : history.stop] = False
                result.elements += _COPIES * len(history) * node.size / len(wanted)
            result.computed[node], share = _runs(wanted), float(wanted.mean())
        for x in filter(needed.__contains__, node.inputs):
            for read in map(timing.reach.of, result.computed[node]) if node in timings else [range(len(needed[x]))]:
                needed[x][max(read.start, 0) : max(read.stop, 0)] = True
        result.macs += share * macs_of(node)
        result.elements += share * node.size * bool(node.inputs and node.op not in _FUSED and not macs_of(node))
    return result


def _runs(flags: Array) -> list[range]:
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return [range(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)]

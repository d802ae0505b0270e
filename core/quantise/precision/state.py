"""State that changes slowly. Its rounding errors pile up from call to call, and a small update may round to nothing."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...ir.dtypes import Array
from ...ir.graph import Graph, Node, walk
from ...passes.interpret import evaluate_arrays

# A leaky sum that moves by this share of its size in a call gathers the inverse times a call's rounding error.
_SLOW = 0.3
_MOST_SAMPLES, _USUAL = 64, 0.9
_ROUNDING = ("tosa.ADD", "tosa.SUB", "tosa.MUL", "tosa.CONV2D", "prim.LOOKUP")


def slow_loops(graph: Graph, samples: Sequence[Array], state_count: int) -> tuple[Graph, frozenset[Node]]:
    """The nodes from each slow state to its next value. An output that is one of them gets a node of its own."""
    if not state_count:
        return graph, frozenset()
    some = [column[:: max(len(column) // _MOST_SAMPLES, 1)] for column in samples]
    before, after = graph.inputs[-state_count:], graph.outputs[-state_count:]
    slow: set[Node] = set()
    for first, last, old, new in zip(
        before, after, some[-state_count:], evaluate_arrays(Graph(graph.inputs, after), some), strict=True
    ):
        change = (new.astype(np.float64) - old)[new != old]  # A cache copies most of its cells, which adds no error.
        usual = np.sort(np.square(change))[: math.ceil(_USUAL * change.size)]  # A phase wraps, and a held peak jumps.
        if (
            first.dtype.is_float
            and usual.size
            and usual.mean() < _SLOW**2 * np.square(new[new != old], dtype=float).mean()
        ):
            loop = {first}
            for node in walk([last]):
                if node.dtype.is_float and not loop.isdisjoint(node.inputs):
                    loop.add(node)
            if any(node.op in _ROUNDING for node in loop):
                slow |= loop
    results = graph.outputs[:-state_count]
    results = [replace(x, op="tosa.IDENTITY", inputs=(x,), attrs={}) if x in slow else x for x in results]
    return Graph(graph.inputs, [*results, *after]), frozenset(slow)

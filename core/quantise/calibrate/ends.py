"""What is known of a model's inputs and outputs beyond their histograms."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...data.signals import grid_of, is_waveform
from ...ir.dtypes import Array
from ...ir.graph import Graph, Node
from ...passes.optimise.algebra import has_fixed_weights
from ...tosa.operators import Kind, kind_of
from ..precision.wide import is_square
from .observers import Statistics

_BELOW_SCORES = 8.0  # A masked logit lies so far below the others, which leaves it no probability.
_FEW_SCORES = 16
_ROOM_FOR_SCORES, _ROOM_FOR_DIFFERENCES = 3.0, 1.75


def mark_ends(
    graph: Graph, samples: Sequence[Array], state_count: int, fillers: Mapping[int, float], statistics: Statistics
) -> None:
    """`fillers` has, for outputs with a mask, the value beyond which they hold only that."""
    tensors = statistics.tensors
    for node, column in zip(graph.inputs[: len(graph.inputs) - state_count], samples, strict=False):
        if node in tensors:
            tensors[node].grid, tensors[node].is_sound = grid_of(column), is_waveform(column)
    for index, node in enumerate(graph.outputs[: len(graph.outputs) - state_count]):
        if node not in tensors:
            continue
        if filler := fillers.get(index):
            values = tensors[node].values * -np.sign(filler)  # So that the filler is the lowest.
            if (rest := values[values > -abs(filler)]).size:
                bound = float(min(rest.min(), 0) - max(_BELOW_SCORES, np.ptp(rest) / 4))
                tensors[node] = replace(tensors[node], limits=(bound, np.inf) if filler < 0 else (-np.inf, -bound))
        elif node.size <= _FEW_SCORES and tensors[node].low >= 0:
            for each, room in _distance(node).items():
                tensors[each] = replace(statistics[each], room=room)


def _distance(output: Node) -> dict[Node, float]:
    """Room above for a sum of squares or of magnitudes. It is calibrated on normal data, yet is to show faults."""
    after, waiting = [output], [output]
    while (
        len(operands := _computed(waiting[0])) == 1 and not has_fixed_weights(waiting[0]) and not _is_even(waiting[0])
    ):
        after += (waiting := operands)
    if not _is_even(last := after[-1]) or not any(kind_of(x) is Kind.REDUCTION or "POOL" in x.op for x in after):
        return {}
    before = _computed(last)
    for node in before:
        before += _computed(node) if kind_of(node) in (Kind.ELEMENTWISE, Kind.MOVEMENT) and len(before) < 8 else ()
    return dict.fromkeys(before, _ROOM_FOR_DIFFERENCES) | dict.fromkeys(after, _ROOM_FOR_SCORES)


def _computed(node: Node) -> list[Node]:
    return list(dict.fromkeys(x for x in node.inputs if x.dtype.is_float and not x.is_constant))


def _is_even(node: Node) -> bool:
    if node.op != "prim.LOOKUP":
        return is_square(node)
    with np.errstate(all="ignore"):
        values = node.attrs["function"](np.array([-4.0, -1, 1, 4]))
    return bool(np.allclose(values, values[::-1]) and values[0] > 2 * values[1] > 0)

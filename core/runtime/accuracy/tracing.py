"""Reading the parts of an output from the graph: where the model joins or scales them, and what gives each."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from ...ir.dtypes import Array, DType
from ...ir.graph import Graph, Node, computed_from, walk
from ...tosa.evaluate import evaluate, to_numpy, to_torch
from ...tosa.operators import Kind, kind_of
from .parts import OutputPart, Purpose, runs_of

FEW_CHANNELS = 16  # So few may each be a quantity of its own.
_UNLIKE = 8.0  # In amplitude, which is three bits.
_DEEPEST, _MOST_PARTS = 48, 32
_NEAREST_CALLS = 16
_SMALLEST_FILLER = 50.0
_KEEP_VALUES = ("tosa.IDENTITY", "prim.PRECISE", "prim.PIN", "prim.BELOW_PEAK", "tosa.CAST")
_KEEP_CHANNELS = ("tosa.RESIZE", "tosa.AVG_POOL2D", "tosa.MAX_POOL2D")
_SATURATING = ("tosa.SIGMOID", "tosa.TANH", "tosa.ERF", "tosa.SIN", "tosa.COS", "tosa.MINIMUM", "tosa.SELECT")
_ENDS = {"tosa.SIGMOID": Purpose.PROBABILITIES, "tosa.RECIPROCAL": Purpose.RELATIVE}


class _Label(NamedTuple):
    """Elements with one label are one part. A loop's steps have the same, as they come from one line of source."""

    purpose: Purpose
    layer: tuple[str, str, str]
    gain: int = 0  # The logarithm of the constant that it was scaled by.
    filler: float | None = None
    is_bounded: bool = False


def tails(graph: Graph, count: int) -> Graph:
    """The last calls before so many outputs, which are all that need be lowered to read them."""
    near = dict.fromkeys(graph.outputs[:count])
    for _ in range(_NEAREST_CALLS):
        near |= {x: None for node in near for x in node.inputs}
    # A call of several results, and whatever is made of constants alone, cannot stand as an input.
    computed = computed_from(graph.inputs, graph.nodes())
    cuts = [x for x in near if x in computed and "results" not in x.attrs and not near.keys() >= set(x.inputs)]
    return Graph([*graph.inputs, *cuts], graph.outputs[:count])


def traced_parts(index: int, output: Node) -> list[OutputPart]:
    """Of one output of a graph that was lowered, and not yet optimised."""
    whole = (None,) * output.rank
    if not output.dtype.is_float:
        return [OutputPart(index, Purpose.CLASSES, whole)]
    tracer = _Tracer()
    numbers, channels = tracer.traced(output, 0)
    if len(found := np.unique(numbers)) > _MOST_PARTS:
        return [OutputPart(index, Purpose.VALUES, whole)]
    parts = []
    for number in found:
        label, own = tracer.labels[int(number)], numbers == number
        spans = [np.flatnonzero(np.moveaxis(own, axis, 0).reshape(size, -1).any(1)) for axis, size in _axes(output)]
        inside = channels[np.ix_(*spans)]
        varying = [axis for axis, _ in _axes(output) if np.diff(inside, axis=axis).any()]
        axis = varying[0] if len(varying) == 1 and inside.shape[varying[0]] == len(np.unique(inside)) else None
        # Rows that were flattened together are no longer one decision each.
        purpose = Purpose.VALUES if varying and axis is None else label.purpose
        runs = tuple(map(runs_of, spans, output.shape))
        parts.append(OutputPart(index, purpose, runs, axis, filler=label.filler, is_bounded=label.is_bounded))
    return parts


def _axes(node: Node) -> list[tuple[int, int]]:
    return list(enumerate(node.shape))


class _Tracer:
    """It gives each element the number of its label and its channel, and moves both as the graph moves the element."""

    def __init__(self) -> None:
        self.labels: list[_Label] = []
        self._known: dict[Node, Array] = {}

    def traced(self, node: Node, depth: int) -> Array:
        """[2, *shape]"""
        if node not in self._known:
            found = self._through(node, depth + 1) if depth < _DEEPEST and node.inputs else None
            self._known[node] = np.broadcast_to(self._source(node) if found is None else found, (2, *node.shape))
        return self._known[node]

    def _number(self, label: _Label) -> int:
        self.labels += [label] * (label not in self.labels)
        return self.labels.index(label)

    def _source(self, node: Node) -> Array:
        is_linear = kind_of(node) is Kind.CONVOLUTION or node.op == "tosa.MATMUL"
        purpose, axis = (Purpose.LOGITS, node.rank - 1) if is_linear else (Purpose.VALUES, None)
        if (along := _softmax_axis(node)) is not None:
            purpose, axis = Purpose.PROBABILITIES, along
        elif axis is None and 1 < node.size <= FEW_CHANNELS:
            axis = int(np.argmax(node.shape))
        number = self._number(
            _Label(purpose, (node.origin.op, node.origin.module, node.origin.source), is_bounded=along is not None)
        )
        channels = np.zeros((1,) * node.rank) if axis is None else np.indices(node.shape, sparse=True)[axis]
        return np.array([np.full(channels.shape, number), channels], np.float32)

    def _changed(self, marks: Array, change: Callable[[_Label], _Label]) -> Array:
        numbers = np.array([self._number(change(label)) for label in list(self.labels)], np.float32)
        return np.array([numbers[marks[0].astype(int)], marks[1]], np.float32)

    def _through(self, node: Node, depth: int) -> Array | None:
        computed = list(dict.fromkeys(x for x in node.inputs if x.dtype.is_float and not x.is_constant))
        if not computed or _softmax_axis(node) is not None:
            return None
        if kind_of(node) is Kind.MOVEMENT or node.op == "tosa.CONCAT":
            operands = (
                to_torch(self.traced(x, depth).copy()) if x.dtype.is_float else torch.zeros(2, *x.shape).int()
                for x in node.inputs
            )
            return to_numpy(evaluate(replace(node, dtype=DType.FP32), *operands))
        if node.op in _KEEP_VALUES:
            return self.traced(computed[0], depth)
        if node.op in _KEEP_CHANNELS or kind_of(node) is Kind.REDUCTION:
            marks = self.traced(computed[0], depth)
            axes = node.attrs["axes"] if kind_of(node) is Kind.REDUCTION else (1, 2)
            first = marks[(slice(None), *(slice(1 if axis in axes else None) for axis, _ in _axes(node)))]
            return first if (marks == first).all() else None
        return self._elementwise(node, computed, depth) if kind_of(node) is Kind.ELEMENTWISE else None

    def _elementwise(self, node: Node, computed: Sequence[Node], depth: int) -> Array | None:
        main = max(computed, key=lambda x: (x.size, _filler(x) is None))
        others = [x for x in node.inputs if x is not main and x.dtype.is_float]
        marks = np.broadcast_to(self.traced(main, depth), (2, *node.shape))
        is_sum = node.op == "tosa.ADD" or (node.op == "tosa.SUB" and main is node.inputs[0])
        if others and (is_sum or node.op == "tosa.SELECT") and (filler := _filler(others[0], not is_sum)):
            return self._changed(marks, lambda label: label._replace(filler=filler))
        if is_sum and others and (others[0].is_constant or others[0].size < main.size):  # A bias, or a row's offset.
            return self._changed(marks, lambda label: _only(label, Purpose.LOGITS))
        if node.op == "tosa.MUL" and others and others[0].is_constant:
            return self._scaled(marks, others[0])
        if node.op == "tosa.MUL" and any(x.op == "tosa.RECIPROCAL" for x in computed):
            return None  # A quotient of two tensors may well be near zero.
        purpose = _ENDS.get(node.op, Purpose.VALUES)
        is_bounded = node.op in _SATURATING or (node.op == "tosa.CLAMP" and node.attrs["high"] < 1e30)
        marks = self._changed(
            marks, lambda x: x._replace(purpose=purpose, filler=None, is_bounded=x.is_bounded or is_bounded)
        )
        return np.array([marks[0], marks[1] * (purpose is not Purpose.PROBABILITIES)], np.float32)

    def _scaled(self, marks: Array, factor: Node) -> Array:
        sizes = np.abs(factor.value.astype(np.float64))
        distinct = np.unique(sizes[(sizes > 0) & np.isfinite(sizes)])
        kept = (Purpose.RELATIVE, Purpose.LOGITS) if (factor.scalar or 0) > 0 else (Purpose.RELATIVE,)
        result = self._changed(marks, lambda label: _only(label, *kept))
        unscaled = result.copy()
        for group in like_sizes(distinct, _UNLIKE) if 0 < len(distinct) <= FEW_CHANNELS else ():
            gain = round(math.log(distinct[group].max(), 2))
            scaled = self._changed(unscaled, lambda label, gain=gain: label._replace(gain=label.gain + gain))  # type: ignore[misc]
            result = np.where(np.isin(sizes, distinct[group]), scaled, result)
        return result


def _only(label: _Label, *purposes: Purpose) -> _Label:
    return label if label.purpose in purposes else label._replace(purpose=Purpose.VALUES)


def _softmax_axis(node: Node) -> int | None:
    """If the node is x / sum(x)."""
    if node.op == "tosa.MUL" and (inverse := node.inputs[1]).op == "tosa.RECIPROCAL":
        total = inverse.inputs[0]
        if total.op == "tosa.REDUCE_SUM" and total.inputs[0] is node.inputs[0]:
            return int(total.attrs["axes"][0])
    return None


def _filler(mask: Node, is_chosen: bool = False) -> float | None:
    """The large constant that a mask is made of, if it is one. An offset is the same everywhere, and a mask is not."""
    if mask.is_constant:
        is_mask = mask.scalar is not None if is_chosen else (mask.value == 0).any()
        values = mask.value.ravel() if is_mask else np.zeros(1)
    else:
        near = [mask]
        for _ in range(4):
            near += [x for node in near if kind_of(node) in (Kind.ELEMENTWISE, Kind.MOVEMENT) for x in node.inputs]
        has_layer = any(kind_of(node) is Kind.CONVOLUTION for node in walk([mask]))
        values = np.array([0, *(min(node.scalar or 0, 0) for node in near if not has_layer)])
    largest = float(values[np.abs(values).argmax()])
    return math.copysign(min(abs(largest) / 2, 1e29), largest) if abs(largest) >= _SMALLEST_FILLER else None


def like_sizes(sizes: Array, ratio: float) -> list[Array]:
    """The indices of positive sizes, in groups within which none is `ratio` times another."""
    order = np.argsort(sizes)
    if len(order) < 2 or sizes[order[-1]] < ratio * sizes[order[0]]:
        return [order]
    halves = np.split(order, [int(np.diff(np.log(sizes[order])).argmax()) + 1])
    return [half[group] for half in halves for group in like_sizes(sizes[half], ratio)]

"""Observers: what calibration records of each tensor. Nothing here grows with the number of samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...ir.dtypes import Array
from ...ir.graph import Graph, Node
from .branches import observe_taken
from .hessian import Hessian, has_hessian

_MOST_COUNTED = 1 << 17  # Of one tensor in one chunk; a larger one is sampled.
_HUGE = 1e30  # Stands for infinity, so that arithmetic on ranges stays finite.
_OUTLYING = 128.0  # Below this share of the peak, a value has under 8 of 16 bits.
_FEWEST_TAIL, _TAIL = 4, 16  # Samples, whose extremes give the shape of a tail.
_SAME_ELEMENTS = {"tosa.RESHAPE", "tosa.TRANSPOSE", "tosa.REVERSE", "tosa.TILE", "prim.PRECISE"}


@dataclass
class HistogramObserver:
    """A histogram whose bins are the top 16 bits of a float, so it needs no range in advance."""

    bins: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    counts: Array = field(default_factory=lambda: np.zeros(0))
    low: float = math.inf
    high: float = -math.inf
    # The count, sum and sum of squares of each sample's absmax.
    absmax_sums: Array = field(default_factory=lambda: np.zeros(3))
    extremes: Array = field(default_factory=lambda: np.zeros((2, 0)))  # The few largest -minima and maxima of samples.
    grid: float | None = None  # The step of an input whose values are all multiples of one,
    is_sound: bool = False  # and whether that is the whole range of 16-bit sound.
    room: float = 1.0  # How much larger it is expected to get in use.
    limits: tuple[float, float] = (-math.inf, math.inf)  # Past these an output holds only a mask's filler.

    def add(self, value: Tensor) -> None:
        rows = value.detach().reshape(len(value), -1)
        lows, highs = rows.amin(1), rows.amax(1)
        if not torch.isfinite(highs - lows).all():
            rows = rows.nan_to_num(0).clamp(-_HUGE, _HUGE)
            lows, highs = rows.amin(1), rows.amax(1)
        self.low, self.high = min(self.low, float(lows.min())), max(self.high, float(highs.max()))
        absmax = torch.maximum(highs, -lows).double().numpy()
        self.absmax_sums += (len(absmax), absmax.sum(), absmax @ absmax)
        self.extremes = _largest(self.extremes, torch.stack([-lows, highs]).double().numpy())
        step = _coprime(rows.numel() // _MOST_COUNTED + 1, rows.shape[1])
        keys = rows.numpy().reshape(-1)[::step].view(np.uint32) >> 16
        counts = np.bincount(keys, minlength=1 << 16) * float(step)
        counts[self.bins] += self.counts
        self.bins = np.flatnonzero(counts)
        self.counts = counts[self.bins]

    @property
    def values(self) -> Array:
        """The middle of each bin."""
        middles = ((self.bins << 16) | 0x8000).astype(np.uint32).view(np.float32).astype(np.float64)
        values: Array = np.where(self.bins & 0x7FFF, middles, 0).clip(self.low, self.high)
        return values

    @property
    def variation(self) -> float:
        """How much the largest value differs from sample to sample, as a share of the largest of all."""
        count, total, squares = self.absmax_sums
        spread = math.sqrt(max(squares / count - (total / count) ** 2, 0))
        return spread / max(self.high, -self.low, 1e-30)

    @property
    def tails(self) -> Array:
        """Below and above: the mean excess of an unseen sample that passes all those seen (peaks over a threshold)."""
        if (count := int(self.absmax_sums[0])) < _FEWEST_TAIL:  # Only the size of the tensor says anything.
            return np.full(2, max(self.high, -self.low, 0) / math.log(2 + self.counts.sum()) * 2)
        top = self.extremes[:, : max(min(count // 4, _TAIL), _FEWEST_TAIL)]
        excess: Array = top[:, :-1].mean(1) - top[:, -1]
        return excess

    @property
    def has_outliers(self) -> bool:
        """Whether most values are so far below the peak that even 16 bits leave them few codes."""
        sizes = np.abs(self.values)
        is_small = (sizes > 0) & (sizes * _OUTLYING < max(self.high, -self.low))
        return bool(self.counts[is_small].sum() > self.counts.sum() / 2)

    def merged(self, other: "HistogramObserver") -> "HistogramObserver":
        bins, counts = np.concatenate([self.bins, other.bins]), np.concatenate([self.counts, other.counts])
        unique, position = np.unique(bins, return_inverse=True)
        low, high = min(self.low, other.low), max(self.high, other.high)
        sums, extremes = self.absmax_sums + other.absmax_sums, _largest(self.extremes, other.extremes)
        return HistogramObserver(unique, np.bincount(position, counts), low, high, sums, extremes)

    @classmethod
    def of(cls, values: Array) -> "HistogramObserver":
        observer = cls()
        observer.add(torch.from_numpy(np.array(values, np.float32, order="C"))[None])
        return observer


def _largest(*extremes: Array) -> Array:
    ordered: Array = -np.sort(-np.concatenate(extremes, 1))
    return ordered[:, :_TAIL]


def _coprime(step: int, size: int) -> int:
    """A stride that visits every channel alike."""
    while math.gcd(step, size) > 1:
        step += 1
    return step


@dataclass
class Statistics:
    tensors: dict[Node, HistogramObserver]
    hessians: dict[Node, Hessian]  # By weight, so that a layer used twice pools its inputs.

    def __getitem__(self, node: Node) -> HistogramObserver:
        if node not in self.tensors:
            self.tensors[node] = HistogramObserver.of(node.value)
        return self.tensors[node]


@torch.no_grad()
def collect_statistics(graph: Graph, samples: Sequence[Array]) -> Statistics:
    statistics = Statistics({}, {})
    count = len(samples[0]) if samples else 1

    def observe(node: Node, value: Tensor, operands: Sequence[Any]) -> None:
        if node.op in _SAME_ELEMENTS and node.inputs[0] in statistics.tensors:
            statistics.tensors[node] = statistics.tensors[node.inputs[0]]
        elif node.dtype.is_float and node.size:
            statistics.tensors.setdefault(node, HistogramObserver()).add(value)
        if has_hessian(node):
            statistics.hessians.setdefault(node.inputs[1], Hessian(node)).add(node, operands[0], count)

    observe_taken(graph, samples, observe)
    return statistics

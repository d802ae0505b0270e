"""Per-channel and per-row observers: a first pass over the data, for the transforms that depend on it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...ir.dtypes import Array
from ...ir.graph import Graph, Node
from .branches import observe_taken

MASKED = -1e4  # A logit below this is a mask's.


@dataclass
class RowMaxObserver:
    """The maxima of a softmax's rows, and the lowest value in any row."""

    rows: int = 0
    total: float = 0.0
    lowest: float = np.inf
    highest: float = -np.inf
    bottom: float = np.inf

    def add(self, x: Tensor, axis: int) -> None:
        maxima = x.amax(axis + 1)
        maxima = maxima[maxima > MASKED]
        self.bottom = min(self.bottom, float(x.min()))
        if maxima.numel():
            self.rows += maxima.numel()
            self.total += float(maxima.sum())
            self.lowest, self.highest = min(self.lowest, float(maxima.min())), max(self.highest, float(maxima.max()))


@dataclass
class ChannelStatistics:
    lows: dict[Node, Array] = field(default_factory=dict)  # The range of each channel of the last axis.
    highs: dict[Node, Array] = field(default_factory=dict)
    energies: dict[Node, Array] = field(default_factory=dict)  # The sum of squares, likewise.
    row_maxima: dict[Node, RowMaxObserver] = field(default_factory=dict)
    samples: int = 1

    def absmax(self, node: Node) -> Array:
        sizes: Array = np.maximum(self.highs[node], -self.lows[node])
        return sizes


@torch.no_grad()
def observe_channels(
    graph: Graph, samples: Sequence[Array], wanted: set[Node], weighed: Collection[Node]
) -> ChannelStatistics:
    """The ranges of the `wanted` tensors, and the energies of those `weighed` too."""
    observed = ChannelStatistics(samples=len(samples[0]) if samples else 1)

    def observe(node: Node, value: Tensor, operands: Sequence[Any]) -> None:
        if node.op == "prim.BELOW_PEAK":
            observed.row_maxima.setdefault(node, RowMaxObserver()).add(operands[0], node.attrs["axis"])
        if node in wanted:
            rows = value.reshape(-1, node.shape[-1])
            observed.lows[node] = np.minimum(observed.lows.get(node, np.inf), rows.amin(0).nan_to_num(0).numpy())
            observed.highs[node] = np.maximum(observed.highs.get(node, -np.inf), rows.amax(0).nan_to_num(0).numpy())
            if node in weighed:
                observed.energies[node] = observed.energies.get(node, 0) + rows.square().sum(0).double().numpy()

    if wanted or any(node.op == "prim.BELOW_PEAK" for node in graph.nodes()):
        observe_taken(graph, samples, observe)
    return observed

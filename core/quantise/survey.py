"""A first look at the data, for the rewrites that depend on it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..ir.dtypes import Array
from ..ir.graph import Graph, Node
from ..tosa.interpret import chunks, interpret

MASKED = -1e4  # A logit below this is a mask's.
_MOST_PAIRED = 1 << 18  # Elements of a chunk.


@dataclass
class Peaks:
    """The maxima of a softmax's rows, and the lowest value in any row."""

    rows: int = 0
    total: float = 0.0
    lowest: float = np.inf
    highest: float = -np.inf
    bottom: float = np.inf

    def add(self, x: Tensor, axis: int) -> None:
        peaks = x.amax(axis + 1)
        peaks = peaks[peaks > MASKED]
        self.bottom = min(self.bottom, float(x.min()))
        if peaks.numel():
            self.rows += peaks.numel()
            self.total += float(peaks.sum())
            self.lowest, self.highest = min(self.lowest, float(peaks.min())), max(self.highest, float(peaks.max()))


@dataclass
class Survey:
    magnitudes: dict[Node, Array] = field(default_factory=dict)  # The largest size on each channel of the last axis.
    energies: dict[Node, Array] = field(default_factory=dict)  # The sum of squares, likewise.
    products: dict[Node, Array] = field(default_factory=dict)  # The sum of products of each pair of channels.
    peaks: dict[Node, Peaks] = field(default_factory=dict)
    samples: int = 1


@torch.no_grad()
def take_survey(
    graph: Graph, samples: Sequence[Array], wanted: set[Node], weighed: Collection[Node], paired: set[Node]
) -> Survey:
    """Magnitudes of the `wanted` tensors, energies of those `weighed` too, and products of those `paired`."""
    survey = Survey(samples=len(samples[0]) if samples else 1)

    def observe(node: Node, value: Tensor, operands: Sequence[Any]) -> None:
        if node.op == "prim.BELOW_PEAK":
            survey.peaks.setdefault(node, Peaks()).add(operands[0], node.attrs["axis"])
        if node in paired:
            some = value.reshape(-1, node.shape[-1])[:: value.numel() // _MOST_PAIRED | 1]
            survey.products[node] = survey.products.get(node, 0) + (some.T @ some).double().numpy()
        if node in wanted:
            rows = value.reshape(-1, node.shape[-1])
            sizes = torch.maximum(rows.amax(0), -rows.amin(0)).nan_to_num(0).numpy()
            survey.magnitudes[node] = np.maximum(survey.magnitudes.get(node, 0), sizes)
            if node in weighed:
                survey.energies[node] = survey.energies.get(node, 0) + rows.square().sum(0).double().numpy()

    if wanted or paired or any(node.op == "prim.BELOW_PEAK" for node in graph.nodes()):
        for chunk in chunks(graph, samples):
            interpret(graph, chunk, observe)
    return survey

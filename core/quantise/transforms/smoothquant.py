"""SmoothQuant: moving the range of a few outlier channels, as trained transformers have, into the weights.

A norm or a table cannot scale its channels one by one. So where a large layer reads one with outliers, the
tensor is computed in 16 bits and narrowed by a multiplication for each channel, which the weights undo.
"""

from collections.abc import Collection

import numpy as np

from ...ir.dtypes import Array, DType
from ...ir.graph import Graph, Node
from ...passes.lower.context import PassContext
from ...passes.optimise.algebra import unshaped
from ..calibrate.channels import ChannelStatistics
from ..precision.assign import Precisions
from .equalisation import ChannelLabels, enlargement, is_rescalable

_OUTLYING = 3.0  # The largest channel, over the typical one.
_WORTH_A_PASS = 256  # Products for each element read, beside which one more elementwise pass is small.
_STRENGTHS = (0, 0.25, 0.4, 0.55, 0.7, 0.85)
_WORTH_HAVING = 0.5  # Of the noise without it.


def candidates(graph: Graph, channels: ChannelLabels, precisions: Precisions) -> dict[Node, list[Node]]:
    """Tensors that equalisation cannot reach, with the convolutions that read them in 8 bits."""
    readers: dict[Node, list[Node]] = {}
    for node in graph.nodes():
        if node.op == "tosa.CONV2D" and is_rescalable(node) and precisions.reads[node] is DType.INT8:
            x = unshaped(node.inputs[0])
            if x.op in ("tosa.MUL", "tosa.ADD", "prim.LOOKUP") and node.inputs[0] not in channels.labels:
                readers.setdefault(x, []).append(node)
    return {
        x: convs
        for x, convs in readers.items()
        if precisions.holds[x] is DType.INT16
        or sum(conv.inputs[1].size for conv in convs) >= _WORTH_A_PASS * x.shape[-1]
    }


class Smoothing:
    """The factors for each convolution, at the migration strength with the least estimated noise."""

    def __init__(self, smoothable: dict[Node, list[Node]], observed: ChannelStatistics) -> None:
        self._factors: dict[Node, Array] = {}
        for x, convs in smoothable.items():
            sizes = observed.absmax(x).astype(np.float64)
            if not sizes.max() > _OUTLYING * np.median(sizes) > 0:
                continue
            powers = observed.energies[x] / (observed.samples * x.size // x.shape[-1])
            weights = np.concatenate([np.abs(conv.inputs[1].value).max((1, 2)) for conv in convs])
            # A channel that was small so far may not stay so, and is not enlarged past the typical one.
            room = sizes.max() / np.maximum(sizes, np.median(sizes))
            choices = [enlargement(room, strength) for strength in _STRENGTHS]
            noises = [_noise(sizes.max(), powers, weights, factors) for factors in choices]
            if min(noises) < _WORTH_HAVING * noises[0]:
                self._factors |= dict.fromkeys(convs, choices[np.argmin(noises)])

    @property
    def layers(self) -> Collection[Node]:
        return self._factors.keys()

    def smoothed(self, context: PassContext, conv: Node, x: Node) -> tuple[Node, Array] | None:
        """What a convolution reads in place of x, and the factors that its weights must undo."""
        if conv not in self._factors:
            return None
        source = unshaped(x)
        b = context.builder(source.origin)
        return b.reshape(b.mul(b.precise(source), b.const(self._factors[conv])), x.shape), self._factors[conv]


def _noise(largest: float, powers: Array, weights: Array, factors: Array) -> float:
    """What rounding the tensor and the weights adds to the layers' outputs, up to a constant."""
    shrunk = weights / factors.astype(np.float32)
    from_tensor = largest**2 * np.square(shrunk).sum()
    from_weights = np.square(shrunk.max(1)).sum() * (powers * factors**2).sum()
    return float(from_tensor + from_weights)

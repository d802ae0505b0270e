"""Standardisation of channels in unlike units: shifting and scaling each, as in Outlier Suppression+.

A model that divides its features by their spreads has that division folded into its next layer. The large channels
then have weights too small for 8 bits, and the small channels have no codes. Where that would ruin a layer, its input
is held in 16 bits and each channel is brought to one range, which the weights and the bias undo.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...ir.dtypes import Array, DType
from ...ir.graph import Graph, Node
from ...passes.optimise.algebra import scale_inputs
from ...tosa.builder import Builder
from ..calibrate.channels import ChannelStatistics
from ..precision.assign import Precisions
from .equalisation import is_rescalable

_RUINED = 10**-2.4  # A layer's estimated noise-to-signal ratio. None of the benchmark models' layers passes both tests.
_WORTH_A_PASS = 16.0  # The factor by which a step must lower it: two bits.
_DEVIATIONS = 6.0  # Standard deviations in a channel's range.
_LARGEST_CODE = DType.INT16.limits[1]


@dataclass(frozen=True)
class Standard:
    """The layer reads (x - centres) * factors."""

    centres: Array
    factors: Array


def candidates(graph: Graph, precisions: Precisions) -> list[Node]:
    dense = (node for node in graph.nodes() if node.op == "tosa.CONV2D" and is_rescalable(node))
    return [conv for conv in dense if conv.inputs[0].shape[-1] > 1 and conv not in precisions.wide_range.filter_banks]


def choose(
    convs: Sequence[Node], observed: ChannelStatistics, equalised: Mapping[Node, Array], smoothed: Collection[Node]
) -> dict[Node, Standard]:
    """For the layers that need it, given what equalisation has already multiplied their inputs by."""
    chosen = {}
    for conv in convs:
        (x, weight, _), before = conv.inputs, equalised.get(conv.inputs[0], 1.0)
        lows, highs = (ends[x].astype(np.float64) * before for ends in (observed.lows, observed.highs))
        if conv in smoothed or not (highs > lows).any() or not np.isfinite(highs - lows).all():
            continue
        weights = np.sqrt(np.square(weight.value).mean((1, 2))) / before
        plain = Standard(np.zeros_like(lows), np.ones_like(lows))
        best, noise = plain, _noise(plain, lows, highs, weights)
        # Padding is added after the shift, and so would not be shifted.
        for centres in [plain.centres, *([] if any(conv.attrs["pad"]) else [(lows + highs) / 2])] * (noise > _RUINED):
            standard = Standard(centres, _factors(np.maximum(highs - centres, centres - lows)))
            if (lower := _noise(standard, lows, highs, weights)) * (_WORTH_A_PASS if best is plain else 4) < noise:
                best, noise = standard, lower
        if best is not plain:
            chosen[conv] = best
    return chosen


def standardised(b: Builder, conv: Node, standard: Standard) -> Node:
    x, weight, bias = conv.inputs
    offsets = bias.value + weight.value.sum((1, 2), np.float64) @ standard.centres
    weights = b.const(scale_inputs(conv, 1 / standard.factors))
    return b.like(conv, _applied(b, x, x.rank - 1, standard), weights, b.const(offsets))


def _applied(b: Builder, x: Node, axis: int, standard: Standard) -> Node:
    """Where the channels were joined from parts, each part is standardised before it has to share a scale."""
    if _is_joined(x, axis):
        if x.op != "tosa.CONCAT":
            return b.like(x, _applied(b, x.inputs[0], _earlier_axis(x, axis) or 0, standard))
        cuts = np.cumsum([part.shape[axis] for part in x.inputs])[:-1]
        standards = map(Standard, np.split(standard.centres, cuts), np.split(standard.factors, cuts))
        return b.like(x, *(_applied(b, part, axis, own) for part, own in zip(x.inputs, standards, strict=True)))
    shape, x = (-1, *(1,) * (x.rank - 1 - axis)), x if x.is_constant else b.precise(x)
    if standard.centres.any():
        x = b.add(x, b.const(-standard.centres.reshape(shape)))
    return b.mul(x, b.const(standard.factors.reshape(shape)))


def _is_joined(x: Node, axis: int) -> bool:
    if (earlier := _earlier_axis(x, axis)) is not None:
        return _is_joined(x.inputs[0], earlier)
    return x.op == "tosa.CONCAT" and x.attrs["axis"] == axis


def _earlier_axis(x: Node, axis: int) -> int | None:
    """Where an axis was before a transpose, or a reshape that keeps it whole."""
    if x.op == "tosa.TRANSPOSE":
        return int(x.attrs["perms"][axis])
    before = x.inputs[0].shape if x.op == "tosa.RESHAPE" else ()
    own = x.shape[axis], math.prod(x.shape[axis:])
    return next((at for at, size in enumerate(before) if (size, math.prod(before[at:])) == own), None)


def _factors(sizes: Array) -> Array:
    """Whole multiples of one step, so that they are exact in 16 bits. A channel that never varied stays as it is."""
    room = np.where(sizes > sizes.max() / _LARGEST_CODE, sizes.max() / np.maximum(sizes, 1e-30), 1)
    step = room.max() / _LARGEST_CODE
    factors: Array = np.rint(room / step) * step
    return factors


def _noise(standard: Standard, lows: Array, highs: Array, weights: Array) -> float:
    """The layer's noise-to-signal ratio from rounding its input and its weights to 8 bits."""
    lows, highs = ((ends - standard.centres) * standard.factors for ends in (lows, highs))
    squares, variances = np.square(weights / standard.factors), np.square((highs - lows) / _DEVIATIONS)
    step = (max(highs.max(), 0) - min(lows.min(), 0)) / 255
    from_input = squares.sum(0) @ np.minimum(step**2 / 12, variances)
    from_weights = np.minimum(squares.max(1, keepdims=True) / 127**2 / 12, squares).sum(0) @ variances
    return float((from_input + from_weights) / (squares.sum(0) @ variances + 1e-300))

"""Deciding what each softmax subtracts before its exponential."""

from ..ir.dtypes import DType
from ..ir.graph import Node
from ..tosa.builder import Builder
from .survey import Peaks

# How far below its row's peak a logit's exponential rounds to zero.
_DEPTH = {DType.INT8: 7.0, DType.INT16: 13.0}
# How far the rows' peaks may lie apart for one constant to stand in for all, as that costs the lower rows bits.
_SPREAD = {DType.INT8: 1.5, DType.INT16: 4.0}
_UNSEEN_SHARE = 0.25  # Of that spread, by which a new row may peak below all that were seen.
_ROWS_TO_TRUST = 2000
_WORTH_SAVING = 4096  # Elements; the maximum of fewer is cheap.
_RANGE_OF_8_BITS = 14.0


def resolve_peak(b: Builder, node: Node, x: Node, peaks: Peaks, dtype: DType) -> Node:
    """What replaces a BELOW_PEAK on x, whose exponential is held in `dtype`."""
    if not peaks.rows:
        return b.sub(x, b.reduce("MAX", x, node.attrs["axis"]))
    # Saturating what cannot matter keeps a mask's huge values from setting any scale.
    floor = peaks.lowest - _DEPTH[dtype] - _UNSEEN_SHARE * (peaks.highest - peaks.lowest)
    if peaks.bottom < floor:
        x = b.clamp(x, low=floor)
    typical = peaks.total / peaks.rows
    alike = peaks.highest - typical < _SPREAD[dtype] and peaks.highest - peaks.lowest < 2 * _SPREAD[dtype]
    if alike and peaks.rows >= _ROWS_TO_TRUST and node.size >= _WORTH_SAVING:
        return b.sub(x, peaks.highest)
    if peaks.highest - max(peaks.bottom, floor) > _RANGE_OF_8_BITS and "int16" in b.target.features:
        x = b.precise(x)
    return b.sub(x, b.reduce("MAX", x, node.attrs["axis"]))

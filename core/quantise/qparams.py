"""Quantisation parameters (qparams), and choosing them from a histogram by least mean square error."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ..data.signals import PIXELS
from ..ir.dtypes import Array, DType
from .calibrate.observers import HistogramObserver

Range = tuple[float, float]  # Values past either end are all the same to whatever reads the tensor.
UNBOUNDED: Range = (-math.inf, math.inf)

_HEADROOM_16 = 1.5  # In 16 bits rounding is so fine that only clipping matters.
_SAMPLES_TO_TRUST = 8
_STRETCH = 0.7  # Unseen samples may exceed the calibration data by this share of its variation.
_CLIPPING_WEIGHT = 3.0  # A large value usually matters more than a small one.
_SATURATED_SHARE = 1e-3
_TAILS_16, _TAIL_STEPS = 4, np.arange(0.5, 8, 0.5)  # Room past the largest value seen, in mean excesses.
_SHRINKAGES = np.geomspace(1, 0.25, 29)


@dataclass(frozen=True)
class QParams:
    """value = (code - zero_point) * scale"""

    dtype: DType
    scale: float
    zero_point: int = 0

    @property
    def span(self) -> Range:
        low, high = self.dtype.limits
        return (low - self.zero_point) * self.scale, (high - self.zero_point) * self.scale

    def encode(self, values: ArrayLike) -> Array:
        codes: Array = np.rint(np.nan_to_num(np.asarray(values, np.float64), posinf=1e100, neginf=-1e100) / self.scale)
        return (codes + self.zero_point).clip(*self.dtype.limits).astype(self.dtype.numpy)

    def covers(self, other: "QParams") -> bool:
        """Whether these codes reach as far as the other's, to within one step."""
        return self.span[0] <= other.span[0] + self.scale and self.span[1] >= other.span[1] - self.scale

    @classmethod
    def spanning(cls, low: float, high: float, dtype: DType) -> "QParams":
        """The finest qparams that hold both values and zero. Only int8 may have a zero point in TOSA."""
        low, high = min(low, 0.0), max(high, 0.0)
        if high - low < 1e-30:
            high = 1.0
        if dtype is not DType.INT8:
            return cls(dtype, max(-low, high) / dtype.limits[1])
        below = min(max(round(255 * -low / (high - low)), int(low < 0)), 255 - int(high > 0))
        scale = max(-low / max(below, 1), high / max(255 - below, 1))
        return cls(dtype, float(np.float32(scale)), below - 128)


def choose_qparams(data: HistogramObserver, clip_range: Range, dtype: DType) -> QParams:
    stretch = data.room * (1 + _STRETCH * data.variation if dtype is DType.INT8 else _headroom(data))
    seen = np.array([-min(data.low, 0), max(data.high, 0)])
    tails = np.where(seen > 0, data.tails, 0)
    if dtype is not DType.INT8:
        reach = seen * stretch if data.has_outliers else np.maximum(seen * stretch, seen + _TAILS_16 * tails)
        # Powers of two, so that alike tensors share a scale, and with it their tables and multipliers.
        low, high = np.clip(reach * [-1, 1], *clip_range)
        scale = 2.0 ** math.ceil(math.log2(QParams.spanning(low, high, dtype).scale))
        is_whole = data.grid == 1 and seen.max() <= -dtype.limits[0]
        return QParams(dtype, data.grid if data.grid and data.is_sound else min(scale, 1) if is_whole else scale)
    if exact := _on_its_grid(data.grid, *seen):
        return exact
    values, counts = (data.values * stretch).clip(*clip_range), data.counts

    def ends(side: int) -> tuple[Array, Array]:
        """Candidates for one end of the range, and the error of clipping there."""
        sign, bound, tail = (-1, 1)[side], abs(clip_range[side]), max(tails[side], 1e-30)
        bound = bound if sign * clip_range[side] > 0 else 0
        end = min(seen[side] * stretch, bound)
        # An end where values pile up, as masked ones do, must stay exactly where it is.
        if counts[values == clip_range[side]].sum() > _SATURATED_SHARE * counts.sum():
            return np.array([end]), np.zeros(1)
        candidates = np.concatenate([end * _SHRINKAGES, (end + tail * _TAIL_STEPS).clip(0, bound)])
        outer = sign * values > end / 4
        errors = (np.abs(values[outer]) - candidates[:, None]).clip(0) ** 2 @ counts[outer] * _CLIPPING_WEIGHT
        # Of as many unseen samples, one is expected past all those seen, by an exponential excess.
        return candidates, errors + 2 * tail**2 * np.exp(-(candidates - seen[side]).clip(0) / tail) * (
            candidates < bound
        )

    (lows, low_errors), (highs, high_errors) = ends(0), ends(1)
    rounding = ((lows[:, None] + highs) / 255) ** 2 / 12 * counts[values != 0].sum()
    best = np.unravel_index(np.argmin(rounding + low_errors[:, None] + high_errors), rounding.shape)
    return QParams.spanning(-float(lows[best[0]]), float(highs[best[1]]), dtype)


def _on_its_grid(grid: float | None, below: float, above: float) -> QParams | None:
    """Pixels keep their 1/255, and whole numbers that fit stay exact, with what room there is."""
    if grid == PIXELS and not below:
        return QParams(DType.INT8, PIXELS, -128)
    if grid != 1 or below + above > 255:
        return None
    scale = min(2.0 ** math.ceil(math.log2(_HEADROOM_16 * (below + above) / 255)), 1)
    spare = (255 - (below + above) / scale) // 2 if below else 0
    return QParams(DType.INT8, scale, int(-128 + below / scale + spare))


def _headroom(data: HistogramObserver) -> float:
    """The massive activations of a trained transformer hardly vary, and leave its other values no bit to spare."""
    if data.absmax_sums[0] < _SAMPLES_TO_TRUST or not data.has_outliers:
        return _HEADROOM_16
    return min(1.05 + 4 * data.variation, _HEADROOM_16)


def mean_square_error(data: HistogramObserver, clip_range: Range, qparams: QParams) -> float:
    values = data.values.clip(*clip_range)
    clipped = values - values.clip(*qparams.span)
    is_rounded = (values != 0) & (values > clip_range[0]) & (values < clip_range[1])
    return float((clipped**2 + is_rounded * qparams.scale**2 / 12) @ data.counts / data.counts.sum())

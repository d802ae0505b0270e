"""Functions of one element as integer tables."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ...ir.dtypes import Array, DType
from ...ir.graph import Node
from ...tosa.builder import Builder
from ..calibrate.observers import HistogramObserver
from ..qparams import QParams
from .wide import Wide, clamped

Function = Callable[[Array], Array]
INT8, INT16, INT32 = DType.INT8, DType.INT16, DType.INT32

_KNOTS = np.arange(-256, 257) * 128.0
_NEAR_ZERO = 2048  # Codes; the first sixteen knots.
_TOLERANCE = 2e-3
_FEWEST_KNOTS = 8  # In an octave of a normalised table.
_ROUGH = 256  # Codes of error, which is all that 8 bits would give.
QUIETER = 64.0  # For squares, so an input may be eight times quieter than all calibration data.
_FEWEST_CODES = 512  # That the smallest result keeps when room is made for that: 65 dB.


def table_8(b: Builder, x: Node, function: Function, source: QParams, result: QParams) -> Node:
    points = (np.arange(-128, 128) - source.zero_point) * source.scale
    return b.op("TABLE", x, table=tuple(result.encode(_defined(function, points)).tolist()))


def entries_16(function: Function, scale: float, seen: HistogramObserver, result: QParams) -> Array:
    # The data never came near a pole at zero, so the function may level off before it.
    points = np.maximum(_KNOTS * scale, seen.low / QUIETER) if seen.low > 0 else _KNOTS * scale
    return np.rint(_codes(function, points, result))


def is_too_coarse(
    entries: Array, function: Function, scale: float, seen: HistogramObserver, result: QParams, quieter: float
) -> bool:
    """Whether 513 even knots are too few, as they are near the pole of a reciprocal, a root or a logarithm."""
    points = np.concatenate([seen.values, seen.values / quieter])
    points = points[np.abs(points) < _NEAR_ZERO * scale]
    if not points.size:
        return False
    wanted = _codes(function, points, result)
    errors = np.interp(points, _KNOTS * scale, entries) - wanted
    return bool((np.abs(errors) > _TOLERANCE * np.abs(wanted) + 2).any())


def turn_entries(function: Function, period: float, seen: HistogramObserver, result: QParams) -> Array | None:
    """For one period about zero, if the function has that period."""
    points = np.linspace(seen.low, seen.high, len(_KNOTS))
    reduced = (points + period / 2) % period - period / 2
    if np.abs(_codes(function, points, result) - _codes(function, reduced, result)).max() > _ROUGH / 2:
        return None
    return np.rint(_codes(function, _KNOTS * period / 65536, result))


def error(tables: Sequence[tuple[float, Array]], function: Function, seen: HistogramObserver, result: QParams) -> float:
    """The mean square error, in codes, of tables that are added up. Each comes with the scale of its input."""
    total = sum(np.interp(seen.values, _KNOTS * scale, entries) for scale, entries in tables)
    return float(np.square(total - _codes(function, seen.values, result)) @ seen.counts / seen.counts.sum())


def zoomed(
    entries: Array, function: Function, scale: float, result: QParams, zoom: int
) -> tuple[tuple[float, Array], tuple[float, Array]]:
    """Two tables. Outliers stretch the first, so near zero it runs straight, and a finer one adds the curve."""
    coarse, first, last = entries.copy(), 256 - 256 // zoom, 256 + 256 // zoom
    coarse[first : last + 1] = np.rint(np.linspace(entries[first], entries[last], last - first + 1))
    knots = _KNOTS * scale / zoom
    missing = np.rint(_codes(function, knots, result) - np.interp(knots, _KNOTS * scale, coarse)).clip(*INT16.limits)
    # Larger values saturate and need no help, so both end codes give 0. The highest lies just short of the last knot.
    missing[[0, -1]] = 0, np.rint(-missing[-2] / 127)
    return (scale, coarse), (scale / zoom, missing)


def of_one_turn(b: Builder, x: Node, turns: float, entries: Array) -> Node:
    """A periodic function by range reduction. A code of x is so many `turns`, and the entries span one."""
    phase = b.rescale(x, INT32, turns * 65536)
    whole = b.mul(b.elementwise("ARITHMETIC_RIGHT_SHIFT", phase, 16, round=True), 65536)
    return table_16(b, b.rescale(b.sub(phase, whole), INT16), entries)


def with_room_for_quiet_inputs(
    function: Function, operand: HistogramObserver, results: HistogramObserver, qparams: QParams
) -> QParams:
    """A norm's reciprocal grows as its input gets quieter, so its scale leaves as much room as it can spare."""
    if operand.low <= 0 or results.low <= 0:
        return qparams
    wanted = abs(float(_defined(function, np.array([operand.low / QUIETER]))[0])) / qparams.span[1]
    stretch = min(2 * wanted, results.low / (_FEWEST_CODES * qparams.scale))
    return QParams(INT16, qparams.scale * 2.0 ** math.floor(math.log2(max(stretch, 1))))


def suits_octaves(entries: Array, function: Function, scale: float, seen: HistogramObserver, result: QParams) -> bool:
    """Not so for a function that keeps turning far from zero, such as log|sin x|: even knots serve that better."""
    step = np.exp2(np.frexp(seen.values)[1] - 1.0) / _FEWEST_KNOTS
    below, share = np.divmod(seen.values, step)
    low, high = (_codes(function, knots * step, result) for knots in (below, below + 1))
    wanted = _codes(function, seen.values, result)
    mean_square = np.square(low + (high - low) * share / step - wanted) @ seen.counts / seen.counts.sum()
    return bool(mean_square <= max(error([(scale, entries)], function, seen, result), _ROUGH**2))


def normalised_table(b: Builder, x: Wide, function: Function, seen: HistogramObserver, result: QParams) -> Node:
    """A function of 32 bits, by normalisation: the table is indexed by an exponent and a mantissa, as of a float.

    Counting leading zeros gives the exponent, and a shift by it the mantissa. Each octave then has as many knots.
    """
    is_signed = seen.low < 0
    count = 15 if max(-x.low, x.high) <= 2**15 else 31  # Of octaves.
    octave = (32768 if is_signed else 65536) // (count + 1)  # Codes. With a sign, each half must hold them all.
    x = clamped(b, x, 1 - 2**31 if is_signed else 0, math.inf)
    size = b.op("ABS", x.node) if is_signed else x.node
    shift = b.sub(b.op("CLZ", size), 1)
    top = b.elementwise("LOGICAL_LEFT_SHIFT", size, shift)  # From 2^30 to 2^31, or 0.
    mantissa = b.elementwise("ARITHMETIC_RIGHT_SHIFT", top, 31 - octave.bit_length(), round=True)
    of_one = 32768 - count * octave  # The index for the code 1. That for 0 lies two octaves lower.
    index = b.add(mantissa, b.mul(b.sub(shift, 31 - count + (32768 - 2 * octave) // octave), -octave))
    if is_signed:
        index = b.mul(index, b.clamp(x.node, -1, 1))
    exponents, steps = np.divmod((np.abs(_KNOTS) if is_signed else _KNOTS) - of_one, octave)
    points = np.where(exponents < 0, steps / octave, np.exp2(exponents) * (1 + steps / octave)) * x.scale
    points = points * np.sign(_KNOTS) if is_signed else np.where(points > 0, points, _below_one(seen, x.scale))
    return table_16(b, b.rescale(index, INT16), np.rint(_codes(function, points, result)))


def _below_one(seen: HistogramObserver, scale: float) -> float:
    """What the code 0 stands for: the median of the values that round to it, which for silence is zero itself."""
    counts = seen.counts * (seen.values < scale / 2)
    return float(seen.values[np.searchsorted(counts.cumsum(), counts.sum() / 2)]) if counts.any() else scale / 4


def _codes(function: Function, points: Array, result: QParams) -> Array:
    return (_defined(function, points) / result.scale).clip(*INT16.limits)


def table_16(b: Builder, x: Node, entries: Array) -> Node:
    """An int16 table lookup, with an int16 result."""
    codes = entries.astype(np.int64)
    if np.abs(np.diff(codes)).max() > 32767:  # TOSA keeps each slope in 16 bits.
        for index in range(1, len(codes)):
            codes[index] = np.clip(codes[index], codes[index - 1] - 32767, codes[index - 1] + 32767)
    if "int16" in b.target.features:
        return b.rescale(b.op("TABLE", x, table=tuple(codes.tolist())), INT16, 1 / 128)
    offset = b.add(b.cast(x, INT32), 32768)
    knot, part = b.elementwise("LOGICAL_RIGHT_SHIFT", offset, 7), b.elementwise("BITWISE_AND", offset, 127)
    base, slope = (b.take(b.const(values, INT32), 0, knot) for values in (codes << 7, np.diff(codes)))
    return b.rescale(b.add(base, b.mul(slope, part)), INT16, 1 / 128)


def _defined(function: Function, points: Array) -> Array:
    """The function's values. Outside its domain it keeps the nearest value that it has."""
    with np.errstate(all="ignore"):
        values = np.nan_to_num(np.asarray(function(points), np.float64), nan=np.nan, posinf=1e100, neginf=-1e100)
    known = ~np.isnan(values)
    if known.all() or not known.any():
        return np.nan_to_num(values)
    order = np.argsort(points[known])
    return np.where(known, values, np.interp(points, points[known][order], values[known][order]))

"""TFLite's softmax, step for step, in the integer operators that every Ethos-U has."""

from functools import reduce

import numpy as np

from armpipe import api

from . import fixed_point as fixed
from . import tables
from .model import Codes
from .scaling import combined, rescaled, widened

INT8, INT16, INT32 = api.DType.INT8, api.DType.INT16, api.DType.INT32

LONGEST_MICRO_ROW = 511  # TensorFlow Lite Micro stops the program if a longer row is flat.
_LONGEST_ROW = {INT8: 4095, INT16: 65535}  # Whose sum fits 32 bits.


def softmax(b: api.Builder, y: Codes, x: Codes, *, beta: float = 1.0) -> api.Node | None:
    count = x.node.shape[-1]
    if count > _LONGEST_ROW[x.dtype]:
        return None
    rows = b.reshape(x.node, (1, 1, -1, count))
    peaks, step = b.reduce("MAX", rows, 3), float(x.scale) * beta
    result = _of_int8(b, y, rows, peaks, step) if x.dtype is INT8 else _of_int16(b, rows, peaks, step)
    return b.reshape(result, x.node.shape)


def _product(b: api.Builder, x: api.Node, y: api.Operand, shift: int = 31) -> api.Node:
    return b.op("MUL", *b.broadcast(x, y), shift=shift)


def _shifted_down(b: api.Builder, x: api.Node, bits: api.Operand) -> api.Node:
    return b.elementwise("ARITHMETIC_RIGHT_SHIFT", x, bits, round=True)


def _of_int8(b: api.Builder, y: Codes, rows: api.Node, peaks: api.Node, step: float) -> api.Node:
    factor = min(step * 2**26, fixed.ONE)
    differences = tables.CODES - 127
    counts = differences >= -fixed.radius(5, int(fixed.multiplier_of(factor)[1][0]))
    entries = fixed.exp_of_negative(fixed.scaled(differences * counts, factor), 5) * counts
    weights = _wide_table(b, b.rescale(combined(b, "SUB", rows, peaks), INT8, output_zp=127), entries)
    total = b.reduce("SUM", _shifted_down(b, weights, 12), 3)
    headroom = b.op("CLZ", total)
    half = b.elementwise("LOGICAL_LEFT_SHIFT", total, b.sub(headroom, 1))  # The sum, scaled to lie from 0.5 to 1.
    guess = b.add(_product(b, half, fixed.GUESS_SLOPE), fixed.GUESS_OFFSET)
    for _ in range(fixed.NEWTON_STEPS):
        guess = b.add(guess, b.mul(_product(b, guess, b.sub(2**29, _product(b, half, guess))), 4))
    reciprocal = b.add(b.minimum(guess, 2**30), b.minimum(guess, 2**30 - 1))  # Twice the guess, saturated.
    bits = b.sub(43 - y.dtype.bits, headroom)
    if rows.shape[3] > LONGEST_MICRO_ROW:  # Past the longest shift, every share rounds to nothing.
        reciprocal, bits = b.mul(reciprocal, b.clamp(b.sub(32, bits), 0, 1)), b.minimum(bits, 31)
    shares = _shifted_down(b, _product(b, weights, reciprocal), bits)
    return b.rescale(shares, INT8, output_zp=-128) if y.dtype is INT8 else b.rescale(b.sub(shares, 2**15), INT16)


def _wide_table(b: api.Builder, x: api.Node, entries: api.Array) -> api.Node:
    """TOSA has no table of int32, so each byte has its own."""
    high, rest = entries >> 24, entries & 0xFFFFFF
    lower = [
        b.rescale(tables.looked_up(b, x, (rest >> shift & 0xFF) - 128), INT32, 1 << shift, -128) for shift in (0, 8, 16)
    ]
    return reduce(b.add, lower, b.mul(widened(b, tables.looked_up(b, x, high)), 1 << 24))


def _interpolating(values: api.Array) -> api.Array:
    """513 entries from the values at the knots and between them. Each takes half the error at its interval's middle."""

    def rounded(x: api.Array) -> api.Array:
        return np.asarray(np.trunc(x + np.copysign(np.float32(0.5), x)))

    scaled = values * np.float32(65536 / (np.float32(2 / 65535) * 65535))
    knots, middles = scaled[::2], scaled[1::2]
    errors = rounded((knots[1:] + rounded(knots[:-1])) / 2) - rounded(middles)
    return np.append(rounded(knots[:-1]) - rounded(errors / 2), rounded(knots[-1:]))


def _of_int16(b: api.Builder, rows: api.Node, peaks: api.Node, step: float) -> api.Node:
    places = np.arange(1025, dtype=np.float32) / 1024
    exponentials, reciprocals = _interpolating(np.exp(10 * places - 10)), _interpolating(1 / (1 + places))
    differences = rescaled(b, combined(b, "SUB", rows, peaks), INT32, step / (10 / 65535))
    weights = widened(b, tables.looked_up(b, b.rescale(b.add(differences, 32767), INT16), exponentials))
    total = b.reduce("SUM", weights, 3)
    headroom = b.op("CLZ", total)
    mantissa = _shifted_down(b, b.elementwise("LOGICAL_LEFT_SHIFT", total, b.sub(headroom, 1)), 14)
    reciprocal = widened(b, tables.looked_up(b, b.rescale(b.sub(mantissa, 3 << 15), INT16), reciprocals))
    return b.rescale(_shifted_down(b, b.mul(weights, reciprocal), b.sub(31, headroom)), INT16)

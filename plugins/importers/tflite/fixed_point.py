"""TFLite's fixed-point arithmetic, on arrays of int64. A Qn value has n integer bits, in 32."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from armpipe import api

ONE = 2**31 - 1  # As near as Q0 comes.
# A line through 1 / d on [0.5, 1] from which three of Newton's steps reach 31 bits, in Q2.
GUESS_OFFSET, GUESS_SLOPE, NEWTON_STEPS = round(48 / 17 * 2**29), round(-32 / 17 * 2**29), 3


def multiplier_of(factor: ArrayLike) -> tuple[api.Array, api.Array]:
    """factor = multiplier * 2^(exponent - 31). What is too small for a shift is zero."""
    factors = np.atleast_1d(np.asarray(factor, np.float64))
    if not np.isfinite(factors).all():
        raise api.ArmpipeError("its scales are zero or out of range")
    mantissas, exponents = np.frexp(factors)
    multipliers = np.trunc(mantissas * 2**31 + np.copysign(0.5, mantissas)).astype(np.int64)
    carries = multipliers == 2**31
    multipliers, exponents = multipliers >> carries, exponents + carries
    return multipliers * (exponents >= -31), (exponents * (exponents >= -31)).astype(np.int64)


def high_product(x: Any, y: Any, bits: int = 31) -> Any:
    return (x * y + (1 << bits - 1)) >> bits


def shifted_down(x: Any, bits: Any) -> Any:
    """With halves away from zero."""
    return np.sign(x) * ((np.abs(x) + (1 << bits >> 1)) >> bits)


def scaled(x: Any, factor: ArrayLike) -> Any:
    multiplier, exponent = multiplier_of(factor)
    return shifted_down(high_product(x << exponent.clip(0), multiplier), (-exponent).clip(0))


def radius(integer_bits: int, exponent: int) -> int:
    """The largest difference of codes that still fits Qn once it is scaled."""
    return math.floor(((1 << integer_bits) - 1) * 2.0 ** (31 - integer_bits - exponent))


def exp_of_negative(x: api.Array, integer_bits: int) -> api.Array:
    """From Qn to Q0: a Taylor series about -1/8 for the last quarter, times a constant for each higher bit."""
    fraction = 31 - integer_bits
    quarter = 1 << fraction - 2
    last = (x & quarter - 1) - quarter
    t = (last << integer_bits) + (1 << 28)
    square = high_product(t, t)
    cubic = shifted_down(high_product(square, square), 2) + high_product(square, t)
    series = t + shifted_down(high_product(cubic, round(2**31 / 3)) + square, 1)
    centre = round(math.exp(-1 / 8) * 2**31)
    result = centre + high_product(centre, series)
    for power in range(-2, min(integer_bits, 5)):
        factor = round(math.exp(-(2.0**power)) * 2**31)
        result = np.where((last - x) >> fraction + power & 1, high_product(result, factor), result)
    return np.where(x == 0, ONE, result)


def reciprocal_of_half(x: api.Array) -> Any:
    """2 / (1 + x) in Q2, for x from 0 to 1 in Q0."""
    half = (x + 2**31) >> 1
    guess = GUESS_OFFSET + high_product(half, GUESS_SLOPE)
    for _ in range(NEWTON_STEPS):
        guess = guess + 4 * high_product(guess, 2**29 - high_product(half, guess))
    return guess

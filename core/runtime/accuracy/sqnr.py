"""Signal to quantisation noise."""

import math

import numpy as np

from ...ir.dtypes import Array

EXACT_DB = 150.0
AIM_DB = 25.0  # What a build aims at by default.


def powers(expected: Array, actual: Array) -> tuple[float, float]:
    """Of the signal and the noise. Values that are equally infinite or undefined on both sides agree."""
    want, got = expected.astype(np.float64), actual.astype(np.float64)
    agree = (want == got) | (np.isnan(want) & np.isnan(got))
    with np.errstate(all="ignore"):
        return float(np.square(want[np.isfinite(want)]).sum()), float(np.square(want - got)[~agree].sum())


def decibels(signal: float, noise: float) -> float:
    if not noise:
        return EXACT_DB
    return min(10 * math.log10(signal / noise), EXACT_DB) if signal and math.isfinite(noise) else -EXACT_DB


def sqnr(expected: Array, actual: Array) -> float:
    return decibels(*powers(expected, actual))

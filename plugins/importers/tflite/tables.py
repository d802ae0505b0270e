"""Functions of one element as tables, whose int8 entries are what TensorFlow Lite Micro's kernels compute."""

import numpy as np

from armpipe import api

from . import fixed_point as fixed
from .model import Codes

INT8, INT16 = api.DType.INT8, api.DType.INT16

CODES = np.arange(-128, 128)
_KNOTS = np.arange(-256, 257) * 128


def looked_up(b: api.Builder, x: api.Node, entries: api.Array) -> api.Node:
    """One int8 table takes in another."""
    entries = entries.clip(*x.dtype.limits).astype(np.int64)
    if x.dtype is INT16:
        return b.rescale(b.op("TABLE", x, table=tuple(entries.tolist())), INT16, 1 / 128)
    if x.op == "tosa.TABLE":
        x, entries = x.inputs[0], entries[np.array(x.attrs["table"]) + 128]
    return x if np.array_equal(entries, CODES) else b.op("TABLE", x, table=tuple(entries.tolist()))


def points(x: Codes) -> api.Array:
    """Where a table has its entries."""
    return ((CODES if x.dtype is INT8 else _KNOTS) - x.zero_point).astype(np.float32) * x.scale


def of_values(b: api.Builder, y: Codes, x: Codes, values: api.Array) -> api.Node:
    steps = np.nan_to_num(values.astype(np.float64), posinf=1e30, neginf=-1e30) / float(y.scale)
    return looked_up(b, x.node, np.trunc(steps + np.copysign(0.5, steps)) + y.zero_point)


def _in_q4(x: Codes) -> tuple[api.Array, api.Array]:
    """The values, and their sign where they are too large for that."""
    centred, factor = CODES - x.zero_point, float(x.scale) * 2**27
    is_far = np.abs(centred) >= fixed.radius(4, int(fixed.multiplier_of(factor)[1][0]))
    return fixed.scaled(centred * ~is_far, factor), np.where(centred > 0, 1, -1) * is_far


def logistic(b: api.Builder, x: Codes) -> api.Node:
    values, far = _in_q4(x)
    upper = np.minimum(2 * fixed.reciprocal_of_half(fixed.exp_of_negative(-np.abs(values), 4)), fixed.ONE)
    results = np.select([values > 0, values < 0], [upper, fixed.ONE - upper], 1 << 30)
    return looked_up(b, x.node, np.where(far, far * 128, fixed.shifted_down(results, 23) - 128))


def tanh(b: api.Builder, x: Codes) -> api.Node:
    values, far = _in_q4(x)
    sizes = np.minimum(4 * (fixed.reciprocal_of_half(fixed.exp_of_negative(-np.abs(values), 5)) - 2**29), fixed.ONE)
    return looked_up(b, x.node, np.where(far, far * 128, fixed.shifted_down(np.sign(values) * sizes, 24)))


def hard_swish(b: api.Builder, y: Codes, x: Codes) -> api.Node | None:
    """x times a ramp from 0 to 1, all in 16 bits."""
    if x.dtype is not INT8:
        return None

    def narrow(factor: np.float32) -> tuple[int, int]:
        multiplier, exponent = fixed.multiplier_of(factor)
        return min(int(multiplier[0] + 2**15) >> 16, 2**15 - 1), int(exponent[0])

    fine, step = (CODES - x.zero_point) << 7, x.scale / np.float32(128)
    (gain, gain_exponent), (slope, exponent) = narrow(step / y.scale), narrow(step / np.float32(3 / 32768))
    ramp = fixed.high_product((fine << max(exponent - 1, 0)).clip(*INT16.limits), slope, 15)
    ramp = (2 * ramp).clip(*INT16.limits) if exponent > 0 else fixed.shifted_down(ramp, -exponent)
    product = np.trunc((ramp + 2**15 >> 1) * fixed.high_product(fine, gain, 15) / 2**15).astype(np.int64)
    return (
        looked_up(b, x.node, fixed.shifted_down(product, -gain_exponent) + y.zero_point) if gain_exponent <= 0 else None
    )

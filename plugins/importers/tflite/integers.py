"""Quantised operators with TensorFlow Lite Micro's bits, as TOSA over integers.

Each takes the form of its result, `y`, and then its inputs. One that gives None has no exact form for these.
Scales are float32, and factors are computed from them in float64, as the kernels do.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from armpipe import api
from armpipe.api import Builder, Node

from . import additions, gates, products, resizes, softmax, tables
from . import fixed_point as fixed
from .layers import padding_of
from .model import Codes
from .operators import BOUNDS, axes_of
from .scaling import combined, of_one_rank, rescaled, widened

INT8, INT16, INT32 = api.DType.INT8, api.DType.INT16, api.DType.INT32

_LARGEST_SUMMING_KERNEL = 64  # Cells a side. Up to here a convolution sums in one pass on every NPU.


def clamped(b: Builder, y: Codes, low: float, high: float) -> Node:
    first, last = y.code_of(low), y.code_of(high)
    return y.node if (first, last) == y.dtype.limits else b.op("CLAMP", y.node, low=first, high=last)


def activated(b: Builder, y: Codes, fused: int) -> Node:
    if fused not in BOUNDS:
        raise api.ArmpipeError("its fused activation is none that a quantised kernel has")
    return clamped(b, y, *BOUNDS[fused])


def requantised(b: Builder, y: Codes, x: Codes) -> Node:
    factor = float(x.scale) / float(y.scale)
    if x.dtype is y.dtype is INT8 and (x.node.op == "tosa.TABLE" or (factor, x.zero_point) == (1, y.zero_point)):
        return tables.looked_up(b, x.node, fixed.scaled(tables.CODES - x.zero_point, factor) + y.zero_point)
    if x.dtype is y.dtype and (factor, x.zero_point) == (1, y.zero_point):
        return x.node
    if any(each.dtype is not INT8 and each.zero_point for each in (x, y)):  # TOSA has zero points for int8 alone.
        scaled = rescaled(b, b.sub(b.cast(x.node, INT32), x.zero_point), INT32, factor)
        return b.rescale(b.add(scaled, y.zero_point), y.dtype)
    return b.like(rescaled(b, x.node, y.dtype, factor, x.zero_point, y.zero_point))


def rectified(low: float, high: float, b: Builder, y: Codes, x: Codes) -> Node:
    return clamped(b, replace(y, node=requantised(b, y, x)), low, high)


def leaky_relu(b: Builder, y: Codes, x: Codes, *, alpha: float = 0.0) -> Node | None:
    above, below = float(x.scale) / float(y.scale), float(x.scale) * alpha / float(y.scale)
    if x.dtype is INT8:
        centred = tables.CODES - x.zero_point
        entries = np.where(centred >= 0, fixed.scaled(centred, above), fixed.scaled(centred, below))
        return tables.looked_up(b, x.node, entries + y.zero_point)
    if alpha < 0:
        return None
    upper, lower = (rescaled(b, x.node, y.dtype, factor) for factor in (above, below))
    return b.rescale(combined(b, "MAXIMUM" if alpha <= 1 else "MINIMUM", upper, lower), y.dtype)


def prelu(b: Builder, y: Codes, x: Codes, slope: Codes) -> Node | None:
    """Each side is zero where the other applies, so the two are added."""
    if x.dtype is not INT8 or slope.dtype is not INT8:
        return None
    above = rescaled(b, clamped(b, x, 0, math.inf), INT8, float(x.scale) / float(y.scale), x.zero_point, y.zero_point)
    product = combined(b, "MUL", clamped(b, x, -math.inf, 0), slope.node, x.zero_point, slope.zero_point)
    below = rescaled(b, product, INT8, float(x.scale) * float(slope.scale) / float(y.scale), 0, y.zero_point)
    return b.rescale(combined(b, "ADD", above, below, y.zero_point, y.zero_point), INT8, output_zp=y.zero_point)


def product(b: Builder, y: Codes, first: Codes, second: Codes) -> Node:
    if first.dtype is INT16:
        products = b.op("MUL", *of_one_rank(b, first.node, second.node))
    else:
        products = combined(b, "MUL", first.node, second.node, first.zero_point, second.zero_point)
    return rescaled(b, products, y.dtype, float(first.scale) * float(second.scale) / float(y.scale), 0, y.zero_point)


def extreme(name: str, b: Builder, y: Codes, first: Codes, second: Codes) -> Node:
    """The kernel compares codes, whatever their scales."""
    for x, other in ((first.node, second.node), (second.node, first.node)):
        if other.scalar is not None and np.broadcast_shapes(x.shape, other.shape) == x.shape:
            low, high = (other.scalar, x.dtype.limits[1]) if name == "MAXIMUM" else (x.dtype.limits[0], other.scalar)
            return b.op("CLAMP", x, low=int(low), high=int(high))
    return b.rescale(combined(b, name, first.node, second.node), y.dtype)


def pool(
    how: str,
    b: Builder,
    y: Codes,
    x: Codes,
    *,
    padding: int,
    stride_h: int,
    stride_w: int,
    filter_height: int,
    filter_width: int,
) -> Node:
    """An average rounds the codes themselves away from zero, so it is given no zero point."""
    kernel, stride = (filter_height, filter_width), (stride_h, stride_w)
    return b.pool(how, x.node, kernel, stride, padding_of(padding, x.node.shape[1:3], kernel, stride))


def _reduced_shape(x: Node, axes: list[int], keep_dims: bool) -> list[int]:
    return [1 if axis in axes else size for axis, size in enumerate(x.shape) if keep_dims or axis not in axes]


def reduced_extreme(how: str, b: Builder, y: Codes, x: Codes, axes: Node, *, keep_dims: bool = False) -> Node | None:
    if not axes.is_constant:
        return None
    chosen = axes_of(axes.value, x.node.rank)
    return b.reduce(how, x.node, chosen, keep_dims) if chosen else x.node


def total(is_mean: bool, b: Builder, y: Codes, x: Codes, axes: Node, *, keep_dims: bool = False) -> Node | None:
    """A mean's division is folded into the multiplier, and truncated there."""
    if not axes.is_constant or not (chosen := axes_of(axes.value, x.node.rank)):
        return None
    count = math.prod(x.node.shape[axis] for axis in chosen)
    (multiplier,), (exponent,) = (each.tolist() for each in fixed.multiplier_of(float(x.scale) / float(y.scale)))
    if is_mean:
        bits = min(count.bit_length() - 1, 32, 31 + exponent)
        multiplier, exponent = (multiplier << bits) // count, exponent - bits
    scaling = {"multiplier": (multiplier,), "shift": (31 - exponent,), "double_round": True}
    result = b.op("RESCALE", _sums(b, x, chosen), dtype=y.dtype, input_zp=0, output_zp=y.zero_point, **scaling)
    return b.reshape(result, _reduced_shape(x.node, chosen, keep_dims))


def _sums(b: Builder, x: Codes, axes: list[int]) -> Node:
    shape, first, last = x.node.shape, axes[0], axes[-1]
    count, rows, channels = (
        math.prod(shape[axis] for axis in axes),
        math.prod(shape[:first]),
        math.prod(shape[last + 1 :]),
    )
    if x.dtype is INT8 and rows * count * channels == x.node.size:
        zeros = b.full((channels,), 0, INT32)
        if channels == 1:
            ones = b.full((1, 1, 1, count), 1, INT8)
            return b.like(b.conv(b.reshape(x.node, (1, 1, rows, count)), ones, zeros), input_zp=x.zero_point)
        height = shape[first] if len(axes) > 1 and rows == 1 else 1
        if height <= _LARGEST_SUMMING_KERNEL and count <= _LARGEST_SUMMING_KERNEL**2:
            cells = b.reshape(x.node, (1, rows * height, -1, channels))
            ones = b.full((height, count // height, channels, 1), 1, INT8)
            return b.like(b.conv(cells, ones, zeros, depthwise=True), input_zp=x.zero_point)
    return b.reduce("SUM", widened(b, x.node, x.zero_point), axes)


TABLE: dict[str, Callable[..., Node | list[Node] | None]] = {
    **products.TABLE,
    **resizes.TABLE,
    "ADD": partial(additions.addition, "ADD"),
    "AVERAGE_POOL_2D": partial(pool, "AVG"),
    "HARD_SWISH": tables.hard_swish,
    "LEAKY_RELU": leaky_relu,
    "LOGISTIC": partial(gates.squashing, False),
    "MAXIMUM": partial(extreme, "MAXIMUM"),
    "MAX_POOL_2D": partial(pool, "MAX"),
    "MEAN": partial(total, True),
    "MINIMUM": partial(extreme, "MINIMUM"),
    "MUL": product,
    "PRELU": prelu,
    "QUANTIZE": requantised,
    "REDUCE_MAX": partial(reduced_extreme, "MAX"),
    "REDUCE_MIN": partial(reduced_extreme, "MIN"),
    "RELU": partial(rectified, 0.0, math.inf),
    "RELU6": partial(rectified, 0.0, 6.0),
    "RELU_0_TO_1": partial(rectified, 0.0, 1.0),
    "RELU_N1_TO_1": partial(rectified, -1.0, 1.0),
    "SOFTMAX": softmax.softmax,
    "SQUARED_DIFFERENCE": additions.squared_difference,
    "SUB": partial(additions.addition, "SUB"),
    "SUM": partial(total, False),
    "TANH": partial(gates.squashing, True),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": gates.lstm,
}

"""Sums, averages and maxima in the forms that the NPUs do fast."""

import math

import numpy as np

from armpipe import api

from ..hardware import BRICK, TALLEST_POOL

FEW_CELLS = 100
MOST_HALVINGS = 4  # More save few cycles, and are most of the operations of attention in blocks.


def sum_as_pool(b: api.Builder, node: api.Node) -> api.Node | None:
    """sum(x, inner axes) -> average_pool(x) * count. Vela sums only along the last axis, and would transpose."""
    (x,), axes = node.inputs, node.attrs["axes"]
    first, last = min(axes), max(axes)
    count, channels = x.size // node.size, math.prod(x.shape[last + 1 :])
    if not x.dtype.is_float or math.prod(x.shape[first : last + 1]) != count:
        return None
    rows = x.size // (count * channels)
    if channels == 1:
        is_simple = len(axes) == 1 and last == x.rank - 1
        return None if is_simple else b.reshape(b.reduce("SUM", b.reshape(x, (rows, count)), 1), node.shape)
    if x.op == "tosa.MUL" and b.used_once(x) and x.inputs[0] is x.inputs[1]:
        return None  # Squares need more bits than a pool reads.
    height, width = x.shape[first : last + 1] if len(axes) == last - first + 1 == 2 and rows == 1 else (1, count)
    if max(height, width) > TALLEST_POOL:
        return None
    # A pool rounds to its input's scale, which is too coarse for an average. So the last pool has 16 bits:
    # written so by the layer before if that is cheap, or else after a first pool has made the tensor small.
    cells = b.reshape(x, (1, rows * height, width, channels))
    if min(height, width) > 1 and not (b.used_once(x) and count <= FEW_CELLS):
        kernel = (height, 1) if height <= width else (1, width)  # Rounding errors average out over the longer axis.
        cells, height, width = b.pool("AVG", cells, kernel, (1, 1)), height // kernel[0], width // kernel[1]
    return b.reshape(b.mul(b.pool("AVG", b.precise(cells), (height, width), (1, 1)), float(count)), node.shape)


def maximum_by_halves(b: api.Builder, node: api.Node) -> api.Node | None:
    """max(x, last axis) -> max(maximum(front of x, back of x)). The NPUs reduce channels one at a time."""
    (x,) = node.inputs
    (axis, *others), channels = node.attrs["axes"], x.shape[-1]
    if not others and axis < x.rank - 1 and math.prod(x.shape[axis + 1 :]) == 1 and x.size > BRICK * x.shape[axis]:
        return b.reshape(b.reduce("MAX", b.reshape(x, x.shape[: axis + 1]), axis), node.shape)
    if node.attrs["axes"] != (x.rank - 1,) or not 4 < channels < x.size // 16 or x.dtype.bits not in (8, 16):
        return None
    if channels < 2 * BRICK or (channels < 16 * BRICK and _halvings(x) >= MOST_HALVINGS):
        rows = b.transpose(b.reshape(x, (1, -1, channels)), (0, 2, 1))
        return b.reshape(b.reduce("MAX", rows, 1), node.shape) if x.size // channels <= 1 << 16 else None
    shift = channels // (2 * BRICK) * BRICK  # The halves may overlap, but must start on a brick.
    halves = (b.rescale(b.slice(x, -1, start, start + channels - shift), api.DType.INT32) for start in (0, shift))
    return b.like(node, b.rescale(b.maximum(*halves), x.dtype))


def minimum_of_a_layer(b: api.Builder, node: api.Node) -> api.Node | None:
    """min(conv(x)) -> -max(-conv(x)), where the weights take the sign. A maximum has faster forms."""
    (x,) = node.inputs
    layer = x.inputs[0] if x.op == "tosa.RESHAPE" else x
    if layer.op != "tosa.CONV2D" or not layer.dtype.is_float or not (b.used_once(x) and b.used_once(layer)):
        return None
    if "steps" in layer.inputs[1].attrs:
        return None  # The code -128 has no negative.
    negated = b.like(layer, layer.inputs[0], *(b.mul(each, -1.0) for each in layer.inputs[1:]))
    return b.mul(b.reduce("MAX", b.reshape(negated, x.shape), node.attrs["axes"]), -1.0)


def _halvings(x: api.Node) -> int:
    if x.op != "tosa.RESCALE" or x.inputs[0].op != "tosa.MAXIMUM":
        return 0
    half = x.inputs[0].inputs[0]
    while half.op in ("tosa.RESCALE", "tosa.SLICE") and half.inputs[0].op != "tosa.MAXIMUM":
        half = half.inputs[0]
    return 1 + _halvings(half)


def padded_average_as_convolution(b: api.Builder, node: api.Node) -> api.Node | None:
    """average_pool(pad(x, zeros)) -> depthwise_conv(pad(x, zeros)), which then takes in the padding"""
    (x,), kernel = node.inputs, node.attrs["kernel"]
    if x.op != "tosa.PAD" or any(node.attrs["pad"]) or not x.dtype.is_float:
        return None
    weight = b.const(np.full((*kernel, x.shape[-1], 1), 1 / math.prod(kernel)))
    return b.conv(x, weight, stride=node.attrs["stride"], depthwise=True)


REWRITES = [
    api.Rewrite("tosa.REDUCE_SUM", sum_as_pool, targets=(api.ETHOS_U,)),
    api.Rewrite("tosa.REDUCE_MIN", minimum_of_a_layer, targets=(api.ETHOS_U,)),
    api.Rewrite("tosa.REDUCE_MAX", maximum_by_halves, targets=(api.ETHOS_U,), final=True),
    api.Rewrite("tosa.AVG_POOL2D", padded_average_as_convolution, targets=(api.ETHOS_U,)),
]

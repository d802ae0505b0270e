"""Sums and averages as convolutions, whose 32-bit totals can be rescaled in the same pass."""

import math

import numpy as np

from armpipe import api

LONGEST_KERNEL = 64


def sum_as_convolution(b: api.Builder, node: api.Node) -> api.Node | None:
    """sum(x, inner axes) -> depthwise_conv(x, ones). Vela sums only along the last axis, and would transpose."""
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
        return None  # Squares need more bits than a convolution reads.
    window = x.shape[first : last + 1] if len(axes) == last - first + 1 == 2 and rows == 1 else (1, count)
    if max(window) > LONGEST_KERNEL and (rows > 1 or count > LONGEST_KERNEL**2 * 16):
        return None
    cells = b.reshape(x, (1, rows * window[0], window[1], channels))
    return b.reshape(b.conv(cells, b.const(np.ones((*window, channels, 1))), depthwise=True), node.shape)


def padded_average_as_convolution(b: api.Builder, node: api.Node) -> api.Node | None:
    """average_pool(pad(x, zeros)) -> depthwise_conv(pad(x, zeros)), which then takes in the padding"""
    (x,), kernel = node.inputs, node.attrs["kernel"]
    if x.op != "tosa.PAD" or any(node.attrs["pad"]) or not x.dtype.is_float:
        return None
    weight = b.const(np.full((*kernel, x.shape[-1], 1), 1 / math.prod(kernel)))
    return b.conv(x, weight, stride=node.attrs["stride"], depthwise=True)


REWRITES = [
    api.Rewrite("tosa.REDUCE_SUM", sum_as_convolution, targets=(api.ETHOS_U,)),
    api.Rewrite("tosa.AVG_POOL2D", padded_average_as_convolution, targets=(api.ETHOS_U,)),
]

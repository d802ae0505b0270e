"""Pools and convolutions whose windows the NPUs lack, or which Vela would run as a great many small operations."""

import math

import numpy as np

from armpipe import api

from ..hardware import (
    EVERY_NPU,
    LONGEST_DILATION,
    LONGEST_PADDED_AVERAGE,
    LONGEST_PADDING,
    LONGEST_STRIDE,
    SMALL_NPUS,
    TALLEST_KERNEL,
)
from .kernels import height_axis
from .shared import around, on_axis, with_steps_of

FEW_CELLS = 4  # For so few outputs, one operation each is as cheap as any.
DENSE_GAIN = 8  # A dense convolution does about this many more products a cycle than a depthwise one.
FEW_PHASES = 64
CONVOLUTIONS = ("tosa.CONV2D", "tosa.DEPTHWISE_CONV2D")


def native_stride(stride: int) -> int:
    """The longest stride that the NPUs have and that divides this one."""
    return max(step for step in range(1, LONGEST_STRIDE + 1) if stride % step == 0)


def pool_by_axis(b: api.Builder, node: api.Node) -> api.Node | None:
    """pool(x, long stride) -> on each axis, a pool of one window a row, or a denser pool that is thinned out"""
    (x,), how = node.inputs, node.op[5:8]
    is_few = math.prod(node.shape[:3]) <= FEW_CELLS and not any(node.attrs["pad"])
    if max(node.attrs["stride"]) <= LONGEST_STRIDE or is_few:
        return None
    if how == "AVG" and not x.dtype.is_float:
        return None  # It would round twice.
    for axis in (1, 2):
        size, stride, count = node.attrs["kernel"][axis - 1], node.attrs["stride"][axis - 1], node.shape[axis]
        pad, shape = api.pairs(node.attrs["pad"])[axis - 1], (*x.shape[:axis], count, *x.shape[axis + 1 :])
        if size <= stride and not any(pad):
            rows = b.pad(x, on_axis(axis, 0, stride - size))
            rows = b.slice(b.reshape(rows, (1, -1, stride, around(x, axis)[2])), 2, 0, size)
            x = b.reshape(b.pool(how, rows, (1, size), (1, 1)) if size > 1 else rows, shape)
        elif size > 1:
            step, order = native_stride(stride), 1 if axis == 1 else -1
            dense = b.pool(how, x, [size, 1][::order], [step, 1][::order], [pad, (0, 0)][::order])
            x = b.slice(dense, axis, step=stride // step)
    return x


def wide_average_padded_first(b: api.Builder, node: api.Node) -> api.Node | None:
    """average_pool(x, padding) -> average_pool(pad(x, zeros)) * (cells of a window / those that are no padding)"""
    (x,), kernel, stride, pad = node.inputs, node.attrs["kernel"], node.attrs["stride"], api.pairs(node.attrs["pad"])
    if max(kernel) <= LONGEST_PADDED_AVERAGE or not np.any(pad) or not x.dtype.is_float:
        return None
    starts = [np.arange(node.shape[i + 1]) * stride[i] - pad[i][0] for i in (0, 1)]
    counts = [np.minimum(starts[i] + kernel[i], x.shape[i + 1]) - starts[i].clip(0) for i in (0, 1)]
    diluted = b.pool("AVG", b.pad(x, [(0, 0), *pad, (0, 0)]), kernel, stride)
    return b.mul(diluted, b.const(math.prod(kernel) / np.outer(*counts)[..., None]))


def depthwise_as_dense(b: api.Builder, conv: api.Node) -> api.Node | None:
    """depthwise_conv(x of few channels, long stride) -> conv(x), with zeros between the channels"""
    x, weight, bias = conv.inputs
    height, width, channels, _ = weight.shape
    waste = math.prod(stride // native_stride(stride) for stride in conv.attrs["stride"])
    if not x.dtype.is_float or waste == 1 or channels > DENSE_GAIN * waste:
        return None
    dense = np.einsum("hwcm,ci->cmhwi", weight.value, np.eye(channels)).reshape(-1, height, width, channels)
    return b.op("CONV2D", x, with_steps_of(b, weight, dense, depthwise=True), bias, **conv.attrs)


def volume_as_planes(b: api.Builder, conv: api.Node) -> api.Node | None:
    """conv3d(x) -> conv2d(the planes that each output plane sees, side by side in the channels)"""
    x, weight, bias = conv.inputs
    (step, *stride), (gap, *dilation) = conv.attrs["stride"], conv.attrs["dilation"]
    ends, *pad = api.pairs(conv.attrs["pad"])
    if not x.dtype.is_float:
        return None
    outputs, taps, height, width, _ = weight.shape
    x, reach = b.pad(x, on_axis(1, *ends, rank=5)), (conv.shape[1] - 1) * step + 1
    planes = [b.slice(x, 1, tap * gap, tap * gap + reach, step) for tap in range(taps)]
    stacked = b.concat([b.reshape(plane, (-1, *x.shape[2:])) for plane in planes], 3)
    kernel = b.reshape(b.move_axis(weight, 1, 3), (outputs, height, width, -1))
    return b.reshape(b.conv(stacked, kernel, bias, stride=stride, pad=pad, dilation=dilation), conv.shape)


def native_window(b: api.Builder, rescale: api.Node) -> api.Node | None:
    """rescale(conv(x)) -> the same codes from a convolution whose dilation and padding the NPUs have"""
    (conv,) = rescale.inputs
    if conv.op not in CONVOLUTIONS:
        return None
    (x, *parameters), stride, dilation = conv.inputs, conv.attrs["stride"], conv.attrs["dilation"]
    padding = [(0, 0), *api.pairs(conv.attrs["pad"]), (0, 0)]
    if max(dilation) > LONGEST_DILATION and stride == (1, 1) and not _may_stay_dilated(b, conv):
        return regrouped_cells(b, rescale)
    # Vela takes a dilated axis apart, and where that has one window, a transpose of the result goes wrong.
    if any(gap > LONGEST_DILATION and size == 1 for gap, size in zip(dilation, conv.shape[1:3], strict=True)):
        return thinned_out(b, rescale, (1, 1))
    if max(conv.attrs["pad"]) > LONGEST_PADDING:
        padded = b.pad(x, padding, conv.attrs.get("input_zp", 0))
        return b.like(rescale, b.like(conv, padded, *parameters, pad=(0,) * 4))
    return None


def _may_stay_dilated(b: api.Builder, conv: api.Node) -> bool:
    """Vela makes an operation of each phase. In a U85's SRAM a few of those can cost less than two transposes."""
    gaps = conv.attrs["dilation"]
    is_plain = min(conv.shape[1:3]) > max(gaps) and max(conv.attrs["pad"]) <= LONGEST_PADDING and conv.shape[0] == 1
    return b.target.matches((api.U85,)) and is_plain and gaps[1] > LONGEST_DILATION and math.prod(gaps) <= FEW_PHASES


def regrouped_cells(b: api.Builder, rescale: api.Node) -> api.Node | None:
    """rescale(conv(x, long dilation)) -> the same codes from a plain convolution"""
    (conv,) = rescale.inputs
    if conv.op not in CONVOLUTIONS or max(conv.attrs["dilation"]) <= LONGEST_DILATION or max(conv.attrs["stride"]) > 1:
        return None
    padding = [(0, 0), *api.pairs(conv.attrs["pad"]), (0, 0)]
    return undilated(b, rescale, b.pad(conv.inputs[0], padding, conv.attrs.get("input_zp", 0)))


def depthwise_thinned_out(b: api.Builder, rescale: api.Node) -> api.Node | None:
    """rescale(depthwise_conv(x, long stride)) -> every few cells of the same with a short stride"""
    (conv,) = rescale.inputs
    if conv.op != "tosa.DEPTHWISE_CONV2D" or max(stride := conv.attrs["stride"]) <= LONGEST_STRIDE:
        return None
    return thinned_out(b, rescale, tuple(map(native_stride, stride)))


def thinned_out(b: api.Builder, rescale: api.Node, steps: tuple[int, ...]) -> api.Node:
    """The same result from a convolution with the stride `steps`, which must divide its own."""
    (conv,) = rescale.inputs
    stride = conv.attrs["stride"]
    dense = b.like(rescale, b.like(conv, stride=steps))
    return b.slice(b.slice(dense, 1, step=stride[0] // steps[0]), 2, step=stride[1] // steps[1])


def undilated(b: api.Builder, rescale: api.Node, x: api.Node) -> api.Node:
    """The cells that one window reads become neighbours: rows by a reshape alone, columns by a transpose.

    Windows that straddle two of the sequences so made give values that lie outside the result, and are cut away.
    """
    (conv,), shape = rescale.inputs, rescale.shape
    (_, weight, bias), gaps = conv.inputs, conv.attrs["dilation"]
    tall = height_axis(conv)
    if x.shape[1] == 1 and weight.shape[tall + 1] <= TALLEST_KERNEL:  # A 1-D convolution, stood on end.
        swap = [*range(tall), tall + 1, tall, *range(tall + 2, 4)]
        x, weight, gaps = b.reshape(x, (x.shape[0], -1, 1, x.shape[3])), b.transpose(weight, swap), gaps[::-1]
        shape = (shape[0], shape[2], 1, shape[3])
    down, across = (gap if gap > LONGEST_DILATION else 1 for gap in gaps)
    x = b.pad(x, [(0, 0), (0, -x.shape[1] % down), (0, -x.shape[2] % across), (0, 0)])
    batch, height, width, channels = x.shape

    def regrouped(cells: api.Node, groups: int) -> api.Node:
        if across == 1:
            return cells
        return b.transpose(b.reshape(cells, (1, -1, width // groups, groups, cells.shape[3])), (0, 1, 3, 2, 4))

    x = b.reshape(regrouped(x, across), (batch, height // down, down * width, channels))
    dilation = (gaps[0] // down, gaps[1] // across)
    pad = (0, 0, 0, (weight.shape[tall + 1] - 1) * dilation[1])
    codes = b.like(rescale, b.like(conv, x, weight, bias, pad=pad, dilation=dilation))
    codes = b.reshape(regrouped(codes, width // across), (batch, -1, width, shape[3]))
    return b.reshape(b.crop(codes, (0,) * 4, shape), rescale.shape)


REWRITES = [
    api.Rewrite(("tosa.AVG_POOL2D", "tosa.MAX_POOL2D"), pool_by_axis, targets=EVERY_NPU),
    api.Rewrite("tosa.AVG_POOL2D", wide_average_padded_first, targets=EVERY_NPU),
    api.Rewrite("tosa.DEPTHWISE_CONV2D", depthwise_as_dense, targets=SMALL_NPUS),
    api.Rewrite("tosa.CONV3D", volume_as_planes, targets=EVERY_NPU),
    api.Rewrite("tosa.RESCALE", depthwise_thinned_out, targets=SMALL_NPUS, final=True),
    api.Rewrite("tosa.RESCALE", native_window, targets=EVERY_NPU, final=True),
    api.Rewrite("tosa.RESCALE", regrouped_cells, targets=(api.U85,), final=True, optional=True),
]

"""Other forms of the same integer arithmetic, each kept only where Vela finds it faster.

An NPU works on 16 channels at a time, so a tensor with few, such as an image, leaves most of it idle. These
rewrites view several neighbouring pixels as one pixel with more channels, which moves no data.
"""

import math
from functools import partial

import numpy as np

from armpipe import api

BRICK = 16
LONGEST_AXIS = 1 << 16
MOST_SHUFFLED = 256  # Channels. The weights grow with their square.


def convolve_to_interleave(b: api.Builder, node: api.Node) -> api.Node | None:
    """transpose(planes to pixels) -> a convolution down the planes, whose weights only pick"""
    (x,), perms = node.inputs, node.attrs["perms"]
    order = [axis for axis in perms if x.shape[axis] > 1]
    if x.dtype is not api.DType.INT8 or not order or order != [*sorted(order)[1:], min(order)]:
        return None
    planes = x.shape[min(order)]
    run = next((run for run in range(BRICK, 3, -1) if x.size // planes % run == 0), None)
    if planes > BRICK // 2 or not run or x.size // planes // run > LONGEST_AXIS:
        return None
    picks = np.eye(run * planes).reshape(run * planes, 1, run, planes).transpose(0, 3, 1, 2)
    return b.reshape(picking(b, b.reshape(x, (1, planes, -1, run)), picks), node.shape)


def fold_width(b: api.Builder, rescale: api.Node, *, outputs: int) -> api.Node | None:
    """rescale(conv(x)) -> the same for `outputs` neighbouring pixels at once, by a wider and sparser kernel"""
    (conv,) = rescale.inputs
    if conv.op != "tosa.CONV2D" or conv.attrs["dilation"] != (1, 1) or not b.used_once(conv):
        return None
    x, weight, bias = conv.inputs
    (top, bottom, left, _), (down, across) = conv.attrs["pad"], conv.attrs["stride"]
    inputs = outputs * across
    if inputs == 1 or x.shape[3] > BRICK // 2 or inputs * x.shape[3] > 2 * BRICK:
        return None
    if (
        x.shape[2] % inputs
        or conv.shape[2] % outputs
        or (x.op == "tosa.RESHAPE" and x.inputs[0].shape[-1] < x.shape[3])
    ):
        return None
    channels, height, width, depth = weight.shape
    lead = -left % inputs
    taps = -(-(lead + (outputs - 1) * across + width) // inputs)
    kernel = np.zeros((outputs, channels, height, taps * inputs, depth))
    for pixel in range(outputs):
        kernel[pixel, :, :, lead + pixel * across :][:, :, :width] = weight.value
    before = (left + lead) // inputs
    after = conv.shape[2] // outputs + taps - 1 - before - x.shape[2] // inputs
    if after < 0:
        return None
    folded = b.like(
        conv,
        b.reshape(x, (*x.shape[:2], -1, inputs * depth)),
        b.const(kernel.reshape(outputs * channels, height, taps, -1), weight.dtype),
        b.const(np.tile(bias.value, outputs), bias.dtype),
        pad=(top, bottom, before, after),
        stride=(down, 1),
    )
    repeats = outputs if len(rescale.attrs["shift"]) > 1 else 1
    result = b.like(rescale, folded, **{key: rescale.attrs[key] * repeats for key in ("multiplier", "shift")})
    return b.reshape(result, rescale.shape)


def cover_trimmed_edge(b: api.Builder, conv: api.Node) -> api.Node | None:
    """conv(x without its last rows) -> conv'(x), with zeros ending the kernel

    TOSA's windows must fit exactly, hence the slice. Reading through one keeps x out of the NPU's fast format.
    """
    trimmed, weight, bias = conv.inputs
    if trimmed.op != "tosa.SLICE" or any(trimmed.attrs["start"]) or conv.attrs["dilation"] != (1, 1):
        return None
    (x,) = trimmed.inputs
    batch, down, across, channels = np.subtract(x.shape, trimmed.shape)
    (_, bottom, _, right), stride = conv.attrs["pad"], conv.attrs["stride"]
    if batch or channels or (down and bottom) or (across and right) or down >= stride[0] or across >= stride[1]:
        return None
    kernel = np.pad(weight.value, [(0, 0), (0, down), (0, across), (0, 0)])
    return b.like(conv, x, b.const(kernel, weight.dtype), bias)


def convolve_to_shuffle(b: api.Builder, node: api.Node) -> api.Node | None:
    """transpose(x within its last few axes) -> a 1x1 convolution whose weights only pick"""
    (x,), perms = node.inputs, node.attrs["perms"]
    first = next((axis for axis in range(x.rank) if perms[axis] != axis), 0)
    channels = int(np.prod(x.shape[first:]))
    if x.dtype is not api.DType.INT8 or channels > MOST_SHUFFLED or not 1 < x.size // channels <= LONGEST_AXIS:
        return None
    order = np.arange(channels).reshape(x.shape[first:]).transpose(np.subtract(perms[first:], first)).ravel()
    return b.reshape(picking(b, b.reshape(x, (1, 1, -1, channels)), np.eye(channels)[order, None, None]), node.shape)


def transpose_in_steps(b: api.Builder, node: api.Node) -> api.Node | None:
    """transpose(x) -> swaps of two blocks of axes. Each is one operation, where Vela may loop over an axis."""
    (x,), perms = node.inputs, node.attrs["perms"]
    wanted = [axis for axis in perms if x.shape[axis] > 1]
    order, steps = sorted(wanted), []

    def size(axes: list[int]) -> int:
        return math.prod(x.shape[axis] for axis in axes)

    for placed in reversed(range(len(wanted))):  # Rotate the axes before those in place, until one more is.
        cut = order.index(wanted[placed]) + 1
        if cut <= placed:
            steps.append((size(order[:cut]), size(order[cut : placed + 1]), size(order[placed + 1 :])))
            order[: placed + 1] = order[cut : placed + 1] + order[:cut]
    if len(wanted) < 4 or len(steps) < 2 or np.max(steps) > LONGEST_AXIS:
        return None
    moved = x
    for step in steps:
        moved = b.op("IDENTITY", b.transpose(b.reshape(moved, step), (1, 0, 2)))
    return b.reshape(moved, node.shape)


def picking(b: api.Builder, x: api.Node, picks: api.Array) -> api.Node:
    """A convolution with weights of 0 and 1, which keeps the codes."""
    return b.rescale(b.conv(x, b.const(picks, x.dtype), b.const(np.zeros(len(picks)), api.DType.INT32)), x.dtype)


def slice_after_transpose(b: api.Builder, node: api.Node) -> api.Node | None:
    """transpose(most of x) -> most of transpose(x). A transpose cannot read a slice without a copy; others can."""
    (part,), perms = node.inputs, node.attrs["perms"]
    if part.op != "tosa.SLICE" or part.size < 0.8 * part.inputs[0].size or not b.used_once(part):
        return None
    if max(part.inputs[0].shape) > LONGEST_AXIS // 4:
        return None  # The small NPUs transpose so long an axis only in slices.
    return b.crop(b.like(node, part.inputs[0]), np.take(part.attrs["start"], perms), node.shape)


def slice_channels(b: api.Builder, node: api.Node) -> api.Node | None:
    """x[..., i, :] -> a slice of the last two axes as one, which its reader can take without a copy"""
    (x,), index = node.inputs, (0, *node.attrs["start"])[-2]
    if x.rank < 3 or node.shape != (*x.shape[:-2], 1, x.shape[-1]) or node.size == x.shape[-1]:
        return None
    channels = b.slice(b.reshape(x, (*x.shape[:-2], -1)), -1, index * x.shape[-1], (index + 1) * x.shape[-1])
    return b.reshape(channels, node.shape)


def rescale_as_product(b: api.Builder, node: api.Node) -> api.Node | None:
    """rescale(x) -> rescale(x * 1). A rescale on its own runs as a pool, which is slower than elementwise work."""
    (x,) = node.inputs
    if x.dtype is not api.DType.INT16 or node.dtype.bits > 16 or len(node.attrs["shift"]) > 1:
        return None
    return b.like(node, b.op("MUL", x, b.const(np.ones((1,) * x.rank), x.dtype)))


@api.hookimpl
def armpipe_rewrites() -> list[api.Rewrite]:
    option = partial(api.Rewrite, targets=(api.ETHOS_U,), final=True, optional=True)
    return [
        option("tosa.TRANSPOSE", convolve_to_interleave),
        option("tosa.TRANSPOSE", convolve_to_shuffle),
        api.Rewrite("tosa.TRANSPOSE", slice_after_transpose, targets=(api.ETHOS_U,), final=True),
        option("tosa.TRANSPOSE", transpose_in_steps),
        option("tosa.CONV2D", cover_trimmed_edge),
        option("tosa.RESCALE", rescale_as_product),
        api.Rewrite("tosa.SLICE", slice_channels, targets=(api.ETHOS_U,), final=True),
        *(option("tosa.RESCALE", partial(fold_width, outputs=outputs)) for outputs in (1, 2, 4)),
    ]

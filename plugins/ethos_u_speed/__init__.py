"""Other forms of the same integer arithmetic, each kept only where Vela finds it faster.

An NPU works on 16 channels at a time, so a tensor with few, such as an image, leaves most of it idle. These
rewrites view several neighbouring pixels as one pixel with more channels, which moves no data.
"""

from functools import partial

import numpy as np

from armpipe import api

BRICK = 16


def convolve_to_interleave(b: api.Builder, node: api.Node) -> api.Node | None:
    """transpose(planes to pixels) -> a convolution down the planes, whose weights only pick"""
    (x,), perms = node.inputs, node.attrs["perms"]
    order = [axis for axis in perms if x.shape[axis] > 1]
    if x.dtype is not api.DType.INT8 or not order or order != [*sorted(order)[1:], min(order)]:
        return None
    planes = x.shape[min(order)]
    run = next((run for run in range(BRICK, 3, -1) if x.size // planes % run == 0), None)
    if planes > BRICK // 2 or not run or x.size // planes // run > 1 << 16:
        return None
    picks = np.eye(run * planes).reshape(run * planes, 1, run, planes).transpose(0, 3, 1, 2)
    weight, bias = b.const(picks, x.dtype), b.const(np.zeros(run * planes), api.DType.INT32)
    pixels = b.conv(b.reshape(x, (1, planes, -1, run)), weight, bias)
    return b.reshape(b.rescale(pixels, x.dtype), node.shape)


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
        option("tosa.RESCALE", rescale_as_product),
        api.Rewrite("tosa.SLICE", slice_channels, targets=(api.ETHOS_U,), final=True),
        *(option("tosa.RESCALE", partial(fold_width, outputs=outputs)) for outputs in (1, 2, 4)),
    ]

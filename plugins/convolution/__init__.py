"""Convolutions of one to three dimensions: plain, depthwise, grouped, dilated and transposed"""

from functools import partial

import numpy as np

from armpipe import api

from .phases import by_phases

FULL_BLOCK = 16  # An NPU reads this many channels at a time, so narrower groups are joined with zeros between.


def lower_convolution(
    b: api.Builder,
    x: api.Node,
    weight: api.Node,
    bias: api.Node | None,
    stride: list[int],
    padding: list[int] | str,
    dilation: list[int],
    groups: int,
    transposed: bool = False,
    output_padding: list[int] | int = 0,
) -> api.Node:
    axes = weight.rank - 2
    if x.rank < weight.rank:
        batched = b.reshape(x, (1, *x.shape))
        y = lower_convolution(b, batched, weight, bias, stride, padding, dilation, groups, transposed, output_padding)
        return b.reshape(y, y.shape[1:])
    stride, dilation = api.per_axis(stride, axes), api.per_axis(dilation, axes)
    if isinstance(padding, str):
        spare = [(size - 1) * gap * (padding == "same") for size, gap in zip(weight.shape[2:], dilation, strict=True)]
        pad = [(cells // 2, cells - cells // 2) for cells in spare]
    else:
        pad = [(cells, cells) for cells in api.per_axis(padding, axes)]
    if transposed:
        extra = api.per_axis(output_padding, axes)
        pad = [(-before, more - after) for (before, after), more in zip(pad, extra, strict=True)]

    x, weight = b.move_axis(x, 1, -1), b.move_axis(weight, 1, -1)
    if axes == 1:
        x, weight = (b.reshape(node, (node.shape[0], 1, *node.shape[1:])) for node in (x, weight))
        stride, dilation, pad = [1, *stride], [1, *dilation], [(0, 0), *pad]
    y = (transposed_groups if transposed else plain_groups)(b, x, weight, bias, groups, stride, pad, dilation)
    return b.move_axis(b.reshape(y, (y.shape[0], *y.shape[-1 - axes :])), -1, 1)


def plain_groups(
    b: api.Builder,
    x: api.Node,
    weight: api.Node,
    bias: api.Node | None,
    groups: int,
    stride: list[int],
    pad: list[tuple[int, int]],
    dilation: list[int],
) -> api.Node:
    """Weights are [O,*kernel,I/groups]."""
    conv = partial(b.conv, stride=stride, pad=pad, dilation=dilation)
    outputs, *kernel, inputs = weight.shape
    if groups > 1 and inputs == 1 and x.rank == 4 and (outputs == groups or not b.target.is_npu):
        return conv(x, b.reshape(b.move_axis(weight, 0, -1), (*kernel, groups, -1)), bias, depthwise=True)
    if groups > 1 and b.target.is_npu and weight.is_constant:
        joined = max(count for count in range(1, max(FULL_BLOCK // inputs, 1) + 1) if groups % count == 0)
        own = np.arange(outputs) // (outputs // groups) % joined == np.arange(joined)[:, None]
        blocks = [b.mul(weight, b.const(mask.reshape(-1, *(1,) * (weight.rank - 1)))) for mask in own]
        weight, groups = b.concat(blocks, -1), groups // joined
    pieces = zip(split(b, x, -1, groups), split(b, weight, 0, groups), biases(b, bias, groups), strict=True)
    return b.concat([conv(*piece) for piece in pieces], -1)


def transposed_groups(
    b: api.Builder,
    x: api.Node,
    weight: api.Node,
    bias: api.Node | None,
    groups: int,
    stride: list[int],
    pad: list[tuple[int, int]],
    dilation: list[int],
) -> api.Node:
    """Weights are [I,*kernel,O/groups]. Here padding grows the output, and negative padding crops it."""
    for axis, gap in enumerate(dilation, start=1):
        weight = spread(b, weight, axis, gap)
    kernels = [b.transpose(piece, (-1, *range(1, weight.rank - 1), 0)) for piece in split(b, weight, 0, groups)]
    sizes = weight.shape[1:-1]
    fits = all(min(pair) > -size for pair, size in zip(pad, sizes, strict=True))
    if groups == 1 and x.rank == 4 and fits and all(node.is_constant for node in (weight, bias) if node):
        bias = bias or b.const(np.zeros(weight.shape[-1]), x.dtype)
        out_pad = tuple(side for pair in pad for side in pair)
        return b.op("TRANSPOSE_CONV2D", x, kernels[0], bias, out_pad=out_pad, stride=tuple(stride))
    weight = b.concat(kernels, 0)
    ones = [1] * len(stride)

    def convolve(kernel: api.Node, offsets: api.Node | None, edges: list[tuple[int, int]]) -> api.Node:
        cropped = b.pad(x, [(0, 0), *((min(before, 0), min(after, 0)) for before, after in edges), (0, 0)])
        added = [(max(before, 0), max(after, 0)) for before, after in edges]
        return plain_groups(b, cropped, kernel, offsets, groups, ones, added, ones)

    if weight.is_constant and max(stride) > 1 and fits:
        return by_phases(b, convolve, x.shape[1:-1], weight, bias, stride, pad, may_join=groups == 1)
    # By its definition: a plain convolution, with the kernel turned round, of the input with zeros between.
    for axis, step in enumerate(stride, start=1):
        x, weight = spread(b, x, axis, step), b.reverse(weight, axis)
    edges = [(size - 1 + before, size - 1 + after) for size, (before, after) in zip(sizes, pad, strict=True)]
    return plain_groups(b, b.pad(x, [(0, 0), *edges, (0, 0)]), weight, bias, groups, ones, [(0, 0)] * len(ones), ones)


def spread(b: api.Builder, x: api.Node, axis: int, step: int) -> api.Node:
    """x with step - 1 zeros between neighbours along an axis."""
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    cells = b.pad(b.reshape(x, (int(np.prod(before)) * size, 1, -1)), [(0, 0), (0, step - 1), (0, 0)])
    return b.slice(b.reshape(cells, (*before, size * step, *after)), axis, 0, (size - 1) * step + 1) if step > 1 else x


def split(b: api.Builder, x: api.Node, axis: int, count: int) -> list[api.Node]:
    size = x.shape[axis] // count
    return [b.slice(x, axis, i * size, (i + 1) * size) for i in range(count)]


def biases(b: api.Builder, bias: api.Node | None, count: int) -> list[api.Node | None]:
    return [*split(b, bias, 0, count)] if bias else [None] * count


@api.hookimpl
def armpipe_visitors() -> list[api.Visitor]:
    transposed = api.aten("conv_transpose1d conv_transpose2d conv_transpose3d")
    return [
        api.Visitor(api.aten("conv1d conv2d conv3d convolution"), lower_convolution, types=api.FLOATS),
        api.Visitor(transposed, partial(lower_convolution, transposed=True), types=api.FLOATS),
    ]

"""Convolutions, pools, products and resizes over real numbers. TFLite has channels last, and PyTorch first."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from armpipe import api
from armpipe.api import Aten, Node

from .movement import numbers, padded

Pairs = list[tuple[int, int]]

_SAME = 0  # The other padding is VALID.


def padding_of(
    padding: int, sizes: Sequence[int], kernel: Sequence[int], stride: Sequence[int], gaps: Any = 1
) -> Pairs:
    spans = (np.array(kernel) - 1) * gaps + 1
    totals = [
        max((size - 1) // step * step + int(span) - size, 0)
        for size, span, step in zip(sizes, spans, stride, strict=True)
    ]
    return [(total // 2, total - total // 2) if padding == _SAME else (0, 0) for total in totals]


def _convolved(
    g: Aten, x: Node, weight: Node, bias: Node | None, padding: int, stride: list[int], gaps: list[int]
) -> Node:
    """The weights are [O,I,*kernel]."""
    pairs = padding_of(padding, x.shape[1:-1], weight.shape[2:], stride, gaps)
    groups, none = x.shape[-1] // weight.shape[1], [0] * len(stride)
    is_even = all(before == after for before, after in pairs)
    x = g.movedim(x if is_even else padded(g, x, [(0, 0), *pairs, (0, 0)]), -1, 1)
    sides = [before for before, _ in pairs] if is_even else none
    return g.movedim(g.convolution(x, weight, bias, stride, sides, gaps, False, none, groups), 1, -1)


def convolution(
    order: list[int],
    g: Aten,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    *,
    padding: int,
    stride_h: int,
    stride_w: int,
    stride_d: int = 1,
    dilation_h_factor: int = 1,
    dilation_w_factor: int = 1,
    dilation_d_factor: int = 1,
) -> Node:
    stride, gaps = [stride_d, stride_h, stride_w], [dilation_d_factor, dilation_h_factor, dilation_w_factor]
    return _convolved(g, x, g.permute(weight, order), bias, padding, stride[5 - x.rank :], gaps[5 - x.rank :])


def transposed_margins(
    padding: int, x: Node, kernel: Sequence[int], stride: Sequence[int], wanted: Sequence[int]
) -> Pairs:
    """What is added on each side of the full result. As a rule it is negative."""
    befores = [before for before, _ in padding_of(padding, wanted, kernel, stride)]
    fulls = [(size - 1) * step + taps for size, step, taps in zip(x.shape[1:3], stride, kernel, strict=True)]
    return [(-before, size + before - full) for before, size, full in zip(befores, wanted, fulls, strict=True)]


def transposed(
    g: Aten, shape: Node, weight: Node, x: Node, bias: Node | None = None, *, padding: int, stride_h: int, stride_w: int
) -> Node:
    stride = [stride_h, stride_w]
    margins = transposed_margins(padding, x, weight.shape[1:3], stride, numbers(g, shape)[1:3])
    cropped, extra = [-before for before, _ in margins], [max(after - before, 0) for before, after in margins]
    kernel = g.permute(weight, [3, 0, 1, 2])
    y = g.movedim(g.convolution(g.movedim(x, -1, 1), kernel, bias, stride, cropped, [1, 1], True, extra, 1), 1, -1)
    return padded(g, y, [(0, 0), *((0, min(after - before, 0)) for before, after in margins), (0, 0)])


def pool(
    how: str, g: Aten, x: Node, *, padding: int, stride_h: int, stride_w: int, filter_height: int, filter_width: int
) -> Node:
    kernel, stride = [filter_height, filter_width], [stride_h, stride_w]
    pairs = padding_of(padding, x.shape[1:3], kernel, stride)
    sides, is_uneven = [before for before, _ in pairs], any(before != after for before, after in pairs)
    planes = g.movedim(x, -1, 1)
    if how == "max":
        return g.movedim(g.max_pool2d(padded(g, planes, pairs, -math.inf), kernel, stride), 1, -1)
    if not is_uneven:
        return g.movedim(g.avg_pool2d(planes, kernel, stride, sides, False, False), 1, -1)
    ones = g.const(np.ones((1, 1, *x.shape[1:3]), np.float32))
    means, shares = (g.avg_pool2d(padded(g, each, pairs), kernel, stride) for each in (planes, ones))
    return g.movedim(g.div(means, shares), 1, -1)


def l2_pool(
    g: Aten, x: Node, *, padding: int, stride_h: int, stride_w: int, filter_height: int, filter_width: int
) -> Node:
    window = {"stride_h": stride_h, "stride_w": stride_w, "filter_height": filter_height, "filter_width": filter_width}
    return g.sqrt(pool("mean", g, g.mul(x, x), padding=padding, **window))


def fully_connected(
    g: Aten, x: Node, weight: Node, bias: Node | None = None, *, keep_num_dims: bool = False, weights_format: int = 0
) -> Node:
    if weights_format:
        raise api.ArmpipeError("its weights are shuffled for one CPU; convert the model without that")
    return g.linear(x if keep_num_dims else g.reshape(x, [-1, weight.shape[1]]), weight, bias)


def batch_matmul(g: Aten, x: Node, y: Node, *, adj_x: bool = False, adj_y: bool = False) -> Node:
    return g.matmul(g.transpose(x, -1, -2) if adj_x else x, g.transpose(y, -1, -2) if adj_y else y)


def nearest_cells(size: int, count: int, align_corners: bool, half_pixel_centers: bool) -> api.Array:
    step = (
        np.float32(size - 1) / np.float32(count - 1)
        if align_corners and count > 1
        else np.float32(size) / np.float32(count)
    )
    places = (np.arange(count, dtype=np.float32) + np.float32(half_pixel_centers / 2)) * step
    cells: api.Array = np.floor(places + np.float32(align_corners / 2)).clip(0, size - 1).astype(np.int64)
    return cells


def wanted_size(x: Node, size: api.Array) -> list[int]:
    api.limits.TENSOR.check("it", x.shape[0] * math.prod(size.tolist()) * x.shape[3])
    return [int(count) for count in size]


def resize_nearest(
    g: Aten, x: Node, size: Node, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Node:
    counts = wanted_size(x, g.value(size))
    cells = [nearest_cells(*pair, align_corners, half_pixel_centers) for pair in zip(x.shape[1:3], counts, strict=True)]
    if all(np.array_equal(own, np.arange(n).repeat(len(own) // n)) for own, n in zip(cells, x.shape[1:3], strict=True)):
        return g.movedim(g.call("aten.upsample_nearest2d.default", g.movedim(x, -1, 1), counts), 1, -1)
    return g.index_select(g.index_select(x, 1, g.const(cells[0])), 2, g.const(cells[1]))


def resize_bilinear(
    g: Aten, x: Node, size: Node, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Node:
    counts = wanted_size(x, g.value(size))
    if align_corners or half_pixel_centers:
        planes = g.call("aten.upsample_bilinear2d.default", g.movedim(x, -1, 1), counts, bool(align_corners))
        return g.movedim(planes, 1, -1)
    for axis, count in enumerate(counts, 1):
        places = (np.arange(count) * x.shape[axis] / count).clip(0, x.shape[axis] - 1)
        shares = (1 - np.abs(places[:, None] - np.arange(x.shape[axis]))).clip(0)
        x = g.movedim(g.linear(g.movedim(x, axis, -1), g.const(shares, x.dtype)), -1, axis)
    return x


TABLE: dict[str, Callable[..., Any]] = {
    "AVERAGE_POOL_2D": partial(pool, "mean"),
    "BATCH_MATMUL": batch_matmul,
    "CONV_2D": partial(convolution, [0, 3, 1, 2]),
    "CONV_3D": partial(convolution, [4, 3, 0, 1, 2]),
    "DEPTHWISE_CONV_2D": partial(convolution, [3, 0, 1, 2]),
    "FULLY_CONNECTED": fully_connected,
    "L2_POOL_2D": l2_pool,
    "MAX_POOL_2D": partial(pool, "max"),
    "RESIZE_BILINEAR": resize_bilinear,
    "RESIZE_NEAREST_NEIGHBOR": resize_nearest,
    "TRANSPOSE_CONV": transposed,
}

"""Flips, rolls, shuffles, triangles and sliding windows"""

from functools import partial

import numpy as np

from armpipe import api

WIDEST_PICKING = 256  # The weights of a convolution that only picks grow with the square of its channels.


def lower_flip(b: api.Builder, x: api.Node, dims: list[int]) -> api.Node:
    for axis in dims:
        x = b.reverse(x, axis)
    return x


def lower_roll(b: api.Builder, x: api.Node, shifts: list[int], dims: list[int] | None) -> api.Node:
    if not dims:
        return b.reshape(lower_roll(b, b.reshape(x, [x.size]), shifts, [0]), x.shape)
    for shift, axis in zip(api.per_axis(shifts, 1), api.per_axis(dims, 1), strict=True):
        cut = -shift % max(x.shape[axis], 1)
        x = b.concat([b.slice(x, axis, cut), b.slice(x, axis, 0, cut)], axis)
    return x


def lower_pixel_shuffle(b: api.Builder, x: api.Node, upscale_factor: int) -> api.Node:
    (*batch, channels, height, width), n = x.shape, upscale_factor
    cells = b.transpose(b.reshape(x, (-1, n, n, height, width)), (0, 3, 1, 4, 2))
    return b.reshape(cells, (*batch, channels // n**2, height * n, width * n))


def lower_pixel_unshuffle(b: api.Builder, x: api.Node, downscale_factor: int) -> api.Node:
    (*batch, channels, height, width), n = x.shape, downscale_factor
    cells = b.transpose(b.reshape(x, (-1, height // n, n, width // n, n)), (0, 2, 4, 1, 3))
    return b.reshape(cells, (*batch, channels * n**2, height // n, width // n))


def shuffle_by_convolution(b: api.Builder, x: api.Node, upscale_factor: int) -> api.Node | None:
    """pixel_shuffle(x) -> conv_transpose(x, ones and zeros), which an NPU runs several times as fast as a transpose"""
    if not suits_convolution(x, x.shape[-3]):
        return None
    n = upscale_factor
    y: api.Node = b.aten("conv_transpose2d", x, picking_weights(b, x.shape[-3], n), None, [n, n])
    return y


def unshuffle_by_convolution(b: api.Builder, x: api.Node, downscale_factor: int) -> api.Node | None:
    """pixel_unshuffle(x) -> conv(x, ones and zeros)"""
    n = downscale_factor
    if not suits_convolution(x, x.shape[-3] * n * n):
        return None
    y: api.Node = b.aten("conv2d", x, picking_weights(b, x.shape[-3] * n * n, n), None, [n, n])
    return y


def suits_convolution(x: api.Node, channels: int) -> bool:
    return x.dtype.is_float and x.rank <= 4 and channels <= WIDEST_PICKING


def picking_weights(b: api.Builder, channels: int, n: int) -> api.Node:
    return b.const(np.eye(channels).reshape(channels, -1, n, n))


def lower_channel_shuffle(b: api.Builder, x: api.Node, groups: int) -> api.Node:
    return b.reshape(b.move_axis(b.reshape(x, (x.shape[0], groups, -1, *x.shape[2:])), 1, 2), x.shape)


def lower_triangle(b: api.Builder, x: api.Node, diagonal: int, *, upper: bool) -> api.Node:
    below = b.const(np.tri(x.shape[-2], x.shape[-1], diagonal - upper), api.DType.BOOL)
    zero = b.const(0, x.dtype)
    return b.select(below, zero, x) if upper else b.select(below, x, zero)


def lower_diagonal(b: api.Builder, x: api.Node, offset: int, dim1: int, dim2: int) -> api.Node:
    rest = [axis for axis in range(x.rank) if axis not in (dim1 % x.rank, dim2 % x.rank)]
    rows, columns = x.shape[dim1], x.shape[dim2]
    flat = b.reshape(b.transpose(x, [*rest, dim1, dim2]), [*(x.shape[axis] for axis in rest), rows * columns])
    return b.take(flat, -1, np.arange(rows * columns).reshape(rows, columns).diagonal(offset))


def lower_unfold(b: api.Builder, x: api.Node, dimension: int, size: int, step: int) -> api.Node:
    if not x.rank:
        return b.slice(b.reshape(x, [1]), 0, 0, size)
    axis = dimension % x.rank
    starts = np.arange(0, x.shape[axis] - size + 1, step)
    return b.move_axis(b.take(x, axis, starts[:, None] + np.arange(size)), axis + 1, -1)


def lower_as_strided(
    b: api.Builder, x: api.Node, size: list[int], stride: list[int], storage_offset: int | None
) -> api.Node:
    """x is its whole storage, in order: the front end has seen to that."""
    places = np.tensordot(np.array(stride, int), np.indices(size), 1) + (storage_offset or 0)
    return b.take(b.reshape(x, [x.size]), 0, places)


def lower_write_to_view(b: api.Builder, x: api.Node, src: api.Node, *, op: str, **view: object) -> api.Node:
    """Folding the operator on the elements' own numbers shows where each element of the result comes from."""
    old = b.const(np.arange(x.size).reshape(x.shape), api.DType.INT32)
    new = b.const(np.arange(src.size).reshape(src.shape) + x.size, api.DType.INT32)
    both = b.concat([b.reshape(x, [x.size]), b.reshape(b.cast(src, x.dtype), [src.size])], 0)
    return b.take(both, 0, b.aten(op, old, new, **view))


def lower_repeat_interleave(
    b: api.Builder, x: api.Node, repeats: int, dim: int | None, output_size: int | None
) -> api.Node:
    x, axis = (b.reshape(x, [x.size]), 0) if dim is None else (x, dim % x.rank)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    copies = b.expand(b.reshape(x, (*before, size, 1, *after)), (*before, size, repeats, *after))
    return b.reshape(copies, (*before, size * repeats, *after))


@api.hookimpl
def armpipe_rewrites() -> list[api.Rewrite]:
    return [
        api.Rewrite("aten.pixel_shuffle", shuffle_by_convolution, targets=(api.ETHOS_U,)),
        api.Rewrite("aten.pixel_unshuffle", unshuffle_by_convolution, targets=(api.ETHOS_U,)),
    ]


@api.hookimpl
def armpipe_visitors() -> list[api.Visitor]:
    writes = api.aten("as_strided_scatter diagonal_scatter")
    return [
        api.Visitor("aten.flip", lower_flip),
        api.Visitor("aten.roll", lower_roll),
        api.Visitor("aten.pixel_shuffle", lower_pixel_shuffle),
        api.Visitor("aten.pixel_unshuffle", lower_pixel_unshuffle),
        api.Visitor("aten.channel_shuffle", lower_channel_shuffle),
        api.Visitor("aten.tril", partial(lower_triangle, upper=False)),
        api.Visitor("aten.triu", partial(lower_triangle, upper=True)),
        api.Visitor(api.aten("diagonal diagonal_copy"), lower_diagonal),
        api.Visitor(api.aten("unfold unfold_copy"), lower_unfold),
        api.Visitor(api.aten("as_strided as_strided_copy"), lower_as_strided),
        *(api.Visitor(op, partial(lower_write_to_view, op=op)) for op in writes),
        api.Visitor("aten.repeat_interleave.self_int", lower_repeat_interleave),
    ]

"""Resizes of codes."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from armpipe import api
from armpipe.api import Builder, Node

from .layers import nearest_cells, wanted_size
from .model import Codes
from .scaling import widened

INT8, INT32 = api.DType.INT8, api.DType.INT32

_BITS = 10  # Of a position's fraction, in the bilinear kernel.


def _picked(b: Builder, x: Node, cells: list[api.Array]) -> Node:
    factors = [len(own) // size for own, size in zip(cells, x.shape[1:3], strict=True)]
    repeats = (np.arange(size).repeat(factor) for size, factor in zip(x.shape[1:3], factors, strict=True))
    if not all(map(np.array_equal, cells, repeats)):
        return b.take(b.take(x, 1, cells[0]), 2, cells[1])
    scale, offset = (2 * factors[0], 2, 2 * factors[1], 2), tuple(1 - factor for factor in factors)
    return b.op("RESIZE", x, scale=scale, offset=offset, border=(-offset[0], -offset[1]), mode="NEAREST")


def nearest(
    b: Builder, y: Codes, x: Codes, size: Node, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Node | None:
    if not size.is_constant:
        return None
    pairs = zip(x.node.shape[1:3], wanted_size(x.node, size.value), strict=True)
    return _picked(b, x.node, [nearest_cells(*pair, align_corners, half_pixel_centers) for pair in pairs])


def _away_from_zero(b: Builder, sums: Node, dtype: api.DType, bits: int) -> Node:
    """sums / 2^bits. A multiplier one unit too large tips the halves, and nothing else."""
    return b.op("RESCALE", sums, dtype=dtype, multiplier=(2**30 + 1,), shift=(30 + bits,), input_zp=0, output_zp=0)


def bilinear(
    b: Builder, y: Codes, x: Codes, size: Node, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Node | None:
    if not size.is_constant or x.dtype is not INT8:
        return None
    sizes, counts = x.node.shape[1:3], wanted_size(x.node, size.value)
    if sizes == (1, 1) or list(sizes) == counts:
        return b.expand(x.node, (-1, *counts, -1))
    factor = counts[0] // sizes[0]
    if not align_corners and factor in (2, 4, 8) and counts == [size * factor for size in sizes]:
        return _smoothed(b, x.node, factor, half_pixel_centers)
    sums = widened(b, x.node)
    for axis, (cells, count) in enumerate(zip(sizes, counts, strict=True), 1):
        ends = int(align_corners and count > 1)
        step = ((cells - ends << _BITS) + (count - ends) // 2) // (count - ends)
        places = np.arange(count) * step + (step // 2 - (1 << _BITS - 1)) * half_pixel_centers
        below = (places >> _BITS).clip(0, cells - 1)
        above, share = (-(-places >> _BITS)).clip(0, cells - 1), places - (below << _BITS)
        shares = (b.const(each.reshape(-1, *(1,) * (3 - axis)), INT32) for each in ((1 << _BITS) - share, share))
        sums = reduce(b.add, map(b.mul, (b.take(sums, axis, below), b.take(sums, axis, above)), shares))
    return _away_from_zero(b, sums, INT8, 2 * _BITS)


def _smoothed(b: Builder, x: Node, factor: int, is_centred: bool) -> Node:
    """Repeating each cell and then averaging over one cell's width interpolates linearly."""
    taps = np.convolve(np.ones(factor, int), [1, 1] if is_centred else [1])
    for axis in (1, 2):  # The edges are repeated while the tensor is smallest.
        x = b.concat([b.slice(x, axis, 0, 1)] * is_centred + [x, b.slice(x, axis, -1)], axis)
    counts = [(size - 1 - is_centred) * factor + len(taps) - 1 for size in x.shape[1:3]]
    x = _picked(b, x, [np.arange(size).repeat(factor) for size in x.shape[1:3]])
    x = b.crop(x, (0, *[factor // 2 * is_centred] * 2, 0), (x.shape[0], *counts, x.shape[3]))
    weight = b.const(np.outer(taps, taps)[..., None, None].repeat(x.shape[3], 2), INT8)
    sums = b.conv(x, weight, b.full(x.shape[3:], 0, INT32), depthwise=True)
    return _away_from_zero(b, sums, INT8, 2 * (int(taps.sum()).bit_length() - 1))


TABLE: dict[str, Callable[..., Node | None]] = {"RESIZE_BILINEAR": bilinear, "RESIZE_NEAREST_NEIGHBOR": nearest}

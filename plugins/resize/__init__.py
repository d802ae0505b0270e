"""Nearest and linear interpolation"""

from fractions import Fraction
from functools import partial

import numpy as np

from armpipe import api

Grid = tuple[int, int, int, int]  # TOSA's numerator, denominator, offset and border for one axis.


def positions(size: int, count: int, factor: float | None, mode: str, align_corners: bool) -> api.Array:
    """Where in the input PyTorch reads each output cell. It follows a stated factor, not the rounded sizes."""
    cells = np.arange(count, dtype=np.float32)
    step = np.float32(1 / factor if factor else size / count)
    read: api.Array
    if mode == "nearest":
        read = cells * (size / count if count in (size, 2 * size) else step) // 1
    elif mode == "nearest-exact":
        read = (cells + 0.5) * step // 1
    elif align_corners:
        read = cells * (size - 1) / max(count - 1, 1)
    else:
        read = cells if count == size else (cells + 0.5) * step - 0.5
    clipped: api.Array = read.astype(np.float64).clip(0, size - 1)
    return clipped


def grid_for(wanted: api.Array, size: int, factor: float | None, nearest: bool) -> Grid | None:
    """A RESIZE that reads at the wanted positions, if one of the usual forms does."""
    count = len(wanted)
    ratio = Fraction(factor).limit_denominator(1024) if factor else Fraction(count, size)
    up, down = ratio.numerator, ratio.denominator
    corners = Fraction(max(count - 1, 1), max(size - 1, 1))
    forms = [(2 * up, 2 * down, down - up), (2 * up, 2 * down, -up), (corners.numerator, corners.denominator, 0)]
    for numerator, denominator, offset in [(1, 1, 0), *forms]:
        read = (np.arange(count) * denominator + offset) / numerator
        if np.allclose((np.floor(read + 0.5) if nearest else read).clip(0, size - 1), wanted, rtol=1e-6, atol=1e-5):
            return numerator, denominator, offset, denominator * (count - 1) - numerator * (size - 1) + offset
    return None


def lower_resize(
    b: api.Builder,
    x: api.Node,
    output_size: list[int] | None,
    align_corners: bool = False,
    scale_factors: list[float] | None = None,
    *,
    mode: str,
    **scales: float | None,
) -> api.Node:
    sizes, nearest = x.shape[2:], mode != "linear"
    if not nearest and not x.dtype.is_float:
        raise api.Declined("it interpolates integers; cast them to float first")
    factors = [*(scale_factors or scales.values())] or [None] * len(sizes)
    counts = output_size or [int(size * (factor or 1)) for size, factor in zip(sizes, factors, strict=True)]
    reads = list(map(partial(positions, mode=mode, align_corners=align_corners), sizes, counts, factors))
    if all(np.array_equal(read, np.arange(size)) for read, size in zip(reads, sizes, strict=True)):
        return x
    grids = list(map(partial(grid_for, nearest=nearest), reads, sizes, factors))
    if len(grids) == 2 and grids[0] and grids[1] and x.dtype.is_float:
        (up_y, down_y, offset_y, border_y), (up_x, down_x, offset_x, border_x) = grids[0], grids[1]
        attrs = {"scale": (up_y, down_y, up_x, down_x), "offset": (offset_y, offset_x), "border": (border_y, border_x)}
        try:
            return b.move_axis(
                b.op("RESIZE", b.move_axis(x, 1, -1), mode="NEAREST" if nearest else "BILINEAR", **attrs), -1, 1
            )
        except api.Declined:
            pass  # The ratio is past TOSA's limits.
    for axis, read in enumerate(reads, start=2):
        x = along_axis(b, x, axis, read, nearest)
    return x


def along_axis(b: api.Builder, x: api.Node, axis: int, read: api.Array, nearest: bool) -> api.Node:
    """Any resize of one axis, as a lookup or as a product with the matrix of weights."""
    if nearest:
        return b.take(x, axis, read.astype(int))
    weights = (1 - np.abs(read[:, None] - np.arange(x.shape[axis]))).clip(0)
    return b.move_axis(b.linear(b.move_axis(x, axis, -1), b.const(weights, x.dtype)), -1, axis)


def lower_filtered(
    b: api.Builder,
    x: api.Node,
    output_size: list[int] | None,
    align_corners: bool,
    scale_factors: list[float] | None = None,
    *,
    op: str,
    **scales: float | None,
) -> api.Node:
    """Bicubic and antialiased resizes are linear on each axis, so resizing an identity matrix gives the weights."""
    for axis, factor in enumerate(scale_factors or scales.values() or (None, None), start=2):
        size = x.shape[axis]
        count = output_size[axis - 2] if output_size else int(size * (factor or 1))
        identity = b.const(np.eye(size).reshape(1, size, 1, size))
        weights = b.aten(f"{op}.default", identity, [1, count], align_corners, None, factor).value.reshape(size, count)
        x = b.move_axis(b.matmul(b.move_axis(x, axis, -1), b.const(weights, x.dtype)), -1, axis)
    return x


@api.hookimpl
def armpipe_visitors() -> list[api.Visitor]:
    names = {
        "nearest": "upsample_nearest1d upsample_nearest2d upsample_nearest3d",
        "nearest-exact": "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d",
        "linear": "upsample_linear1d upsample_bilinear2d upsample_trilinear3d",
    }
    filtered = api.aten("upsample_bicubic2d _upsample_bicubic2d_aa _upsample_bilinear2d_aa")
    return [
        *(api.Visitor(api.aten(ops), partial(lower_resize, mode=mode)) for mode, ops in names.items()),
        *(api.Visitor(op, partial(lower_filtered, op=op), types=api.FLOATS) for op in filtered),
    ]

"""Max, average and adaptive pooling"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from armpipe import api


def channels_last(b: api.Builder, x: api.Node, axes: int, pool: Callable[[api.Node], api.Node]) -> api.Node:
    """Run a 2-D pool on x [N?,C,L] or [N?,C,H,W]."""
    cells = b.move_axis(x, -1 - axes, -1)
    batch, sizes = cells.shape[: -1 - axes], cells.shape[-1 - axes :]
    pooled = pool(b.reshape(cells, (math.prod(batch), *(1,) * (2 - axes), *sizes)))
    return b.move_axis(b.reshape(pooled, (*batch, *pooled.shape[-1 - axes :])), -1, -1 - axes)


def in_two_axes(sizes: list[int], axes: int, neutral: int) -> list[int]:
    return [neutral] * (2 - axes) + api.per_axis(sizes, axes)


def edges(size: int, span: int, stride: int, padding: int, ceil_mode: bool) -> tuple[int, int]:
    """Padding before and after. Ceil mode adds a last window, unless that would start past the input."""
    room = size + 2 * padding - span
    extra = -room % stride if ceil_mode else 0
    return padding, padding + (extra if room + extra < size + padding else 0)


def window_cells(size: int, count: int, kernel: int, step: int, padding: int, gap: int) -> api.Array:
    """The cells of each window along one axis. In place of padding a cell repeats, which changes no maximum."""
    cells = np.arange(count)[:, None] * step - padding + np.arange(kernel) * gap
    inside = (cells >= 0) & (cells < size)
    if not inside.any(1).all():
        raise api.Declined("one of its windows sees padding alone")
    return np.where(inside, cells, np.take_along_axis(cells, inside.argmax(1)[:, None], 1))


def lower_max_pool(
    b: api.Builder,
    x: api.Node,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
    *,
    axes: int,
) -> api.Node:
    kernel, steps, gaps = (in_two_axes(sizes, axes, 1) for sizes in (kernel_size, stride or kernel_size, dilation))
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, gaps, strict=True)]

    def pool(cells: api.Node) -> api.Node:
        pad = list(
            map(partial(edges, ceil_mode=ceil_mode), cells.shape[1:3], spans, steps, in_two_axes(padding, axes, 0))
        )
        if spans == kernel:
            return b.pool("MAX", cells, kernel, steps, pad)
        for axis, (size, step, gap) in enumerate(zip(kernel, steps, gaps, strict=True), start=1):
            count = (cells.shape[axis] + sum(pad[axis - 1]) - spans[axis - 1]) // step + 1
            taps = window_cells(cells.shape[axis], count, size, step, pad[axis - 1][0], gap)
            cells = reduce(b.maximum, [b.take(cells, axis, tap) for tap in taps.T])  # TOSA has no dilated pool.
        return cells

    return channels_last(b, x, axes, pool)


def lower_max_pool_with_indices(b: api.Builder, x: api.Node, *, axes: int, **window: Any) -> list[api.Node]:
    """The index is that of the first largest cell among a window's, which are gathered side by side."""
    peaks = lower_max_pool(b, x, axes=axes, **window)
    sizes = x.shape[-axes:]
    spelt = (window["kernel_size"], window["stride"] or window["kernel_size"], window["padding"], window["dilation"])
    lines = list(map(window_cells, sizes, peaks.shape[-axes:], *(api.per_axis(entry, axes) for entry in spelt)))
    places = lines[0] if axes == 1 else lines[0][:, None, :, None] * sizes[1] + lines[1][None, :, None, :]
    places = places.reshape(*peaks.shape[-axes:], -1)
    taps = [x]
    for axis, cells in enumerate(lines, start=-axes):
        taps = [strided(b, tap, axis, line) for tap in taps for line in cells.T]
    winner = b.aten("argmax", b.aten("stack", taps, -1), -1, True)
    is_winner = b.equal(winner, b.const(np.arange(places.shape[-1]), api.DType.INT32))
    return [peaks, b.reduce("MAX", b.select(is_winner, b.const(places, api.DType.INT32), 0), -1, keepdim=False)]


def strided(b: api.Builder, x: api.Node, axis: int, cells: api.Array) -> api.Node:
    steps = set(np.diff(cells).tolist())
    if len(steps) == 1 and (step := steps.pop()) > 0:
        return b.slice(x, axis, cells[0], cells[-1] + 1, step)
    return b.take(x, axis, cells)


def lower_pool_3d(b: api.Builder, x: api.Node, *, pool: Callable[..., api.Node], **window: Any) -> api.Node:
    """A pool over height and width, and then one over depth."""
    window["stride"] = window["stride"] or window["kernel_size"]
    spelt = {key: api.per_axis(sizes, 3) for key, sizes in window.items() if isinstance(sizes, list)}
    planes = pool(b, x, axes=2, **window | {key: sizes[1:] for key, sizes in spelt.items()})
    if window.get("divisor_override"):
        window["divisor_override"] = 1
    lines = pool(b, b.move_axis(planes, -3, -1), axes=1, **window | {key: sizes[:1] for key, sizes in spelt.items()})
    return b.move_axis(lines, -1, -3)


def lower_avg_pool(
    b: api.Builder,
    x: api.Node,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None = None,
    *,
    axes: int,
) -> api.Node:
    kernel, steps = (in_two_axes(sizes, axes, 1) for sizes in (kernel_size, stride or kernel_size))

    def pool(cells: api.Node) -> api.Node:
        pad = list(
            map(partial(edges, ceil_mode=ceil_mode), cells.shape[1:3], kernel, steps, in_two_axes(padding, axes, 0))
        )
        if count_include_pad:  # TOSA never counts padding, so what is to count becomes zeros.
            cells = b.pad(cells, [(0, 0), *((before, before) for before, _ in pad), (0, 0)])
            pad = [(0, after - before) for before, after in pad]
        means = b.pool("AVG", cells, kernel, steps, pad)
        if not divisor_override:
            return means
        starts = [np.arange(means.shape[1 + i]) * steps[i] - pad[i][0] for i in (0, 1)]
        counts = [np.minimum(starts[i] + kernel[i], cells.shape[1 + i]) - starts[i].clip(0) for i in (0, 1)]
        return b.mul(means, b.const(np.outer(counts[0], counts[1])[..., None] / divisor_override, x.dtype))

    return channels_last(b, x, axes, pool)


def lower_adaptive_avg_pool(b: api.Builder, x: api.Node, output_size: list[int]) -> api.Node:
    first = x.rank - len(output_size)
    if set(output_size) == {1}:
        return b.mean(x, range(first, x.rank))
    if len(output_size) <= 2 and not any(np.remainder(x.shape[first:], output_size)):
        kernel = np.floor_divide(x.shape[first:], output_size).tolist()
        return lower_avg_pool(b, x, kernel, kernel, [0], False, False, axes=len(kernel))
    for axis, count in enumerate(output_size, start=first):  # The windows are uneven, and overlap.
        size = x.shape[axis]
        cell, window = np.arange(size), np.arange(count)[:, None]
        inside = (cell >= window * size // count) & (cell < -(-(window + 1) * size // count))
        weights = b.const(inside / inside.sum(1, keepdims=True), x.dtype)
        x = b.move_axis(b.linear(b.move_axis(x, axis, -1), weights), -1, axis) if count != size else x
    return x


def lower_adaptive_max_pool(b: api.Builder, x: api.Node, output_size: list[int]) -> list[api.Node | None]:
    for axis, count in enumerate(output_size, start=x.rank - len(output_size)):
        size = x.shape[axis]
        windows = (b.slice(x, axis, i * size // count, -(-(i + 1) * size // count)) for i in range(count))
        x = x if count == size else b.concat([b.reduce("MAX", window, axis) for window in windows], axis)
    return [x, None]


def absorb_padding(b: api.Builder, pool: api.Node) -> api.Node | None:
    """max_pool(pad(x, -inf)) -> max_pool(x) with padding of its own, and likewise for zeros around a ReLU"""
    (cells,) = pool.inputs
    padded = cells.inputs[0] if cells.op == "tosa.SLICE" and not any(cells.attrs["start"]) else cells
    if padded.op != "tosa.PAD" or (cells is not padded and any(pool.attrs["pad"][1::2])):
        return None
    (x,), (batch, *spatial, channels) = padded.inputs, padded.attrs["padding"]
    lowest = max(x.attrs["low"] if x.op == "tosa.CLAMP" else -math.inf, x.dtype.limits[0])
    if padded.attrs["value"] > lowest or any(batch + channels) or cells.shape[::3] != x.shape[::3]:
        return None
    pad = [(before, cells.shape[axis] - before - x.shape[axis]) for axis, (before, _) in enumerate(spatial, start=1)]
    pad = api.pairs(np.add(np.ravel(pad), pool.attrs["pad"]).tolist())
    if any(max(pair) >= size for pair, size in zip(pad, pool.attrs["kernel"], strict=True)):
        return None  # A window would see padding alone.
    return b.pool("MAX", x, pool.attrs["kernel"], pool.attrs["stride"], pad)


@api.hookimpl
def armpipe_rewrites() -> list[api.Rewrite]:
    return [api.Rewrite("tosa.MAX_POOL2D", absorb_padding, priority=400)]


@api.hookimpl
def armpipe_visitors() -> list[api.Visitor]:
    adaptive = api.aten("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d")
    adaptive.append("aten._adaptive_avg_pool3d")
    return [
        *(api.Visitor(f"aten.max_pool{n}d", partial(lower_max_pool, axes=n)) for n in (1, 2)),
        *(api.Visitor(f"aten.max_pool{n}d_with_indices", partial(lower_max_pool_with_indices, axes=n)) for n in (1, 2)),
        api.Visitor("aten.max_pool3d", partial(lower_pool_3d, pool=lower_max_pool)),
        api.Visitor("aten.avg_pool3d", partial(lower_pool_3d, pool=lower_avg_pool), types=api.FLOATS),
        *(api.Visitor(f"aten.adaptive_max_pool{n}d", lower_adaptive_max_pool) for n in (1, 2, 3)),
        *(api.Visitor(f"aten.avg_pool{n}d", partial(lower_avg_pool, axes=n), types=api.FLOATS) for n in (1, 2)),
        api.Visitor(adaptive, lower_adaptive_avg_pool, types=api.FLOATS),
    ]

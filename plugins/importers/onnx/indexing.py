"""Reading and writing by index."""

import math
from typing import Any

import numpy as np

from armpipe import api
from armpipe.api import Aten, Node

from .shared import INT64, Table, along, numbers


def from_start(g: Aten, indices: Node, size: int) -> Node:
    """A negative index counts from the end."""
    indices = g.cast(indices, INT64)
    return g.sub(indices, g.mul(g.clamp(indices, -1, 0), size))


def gather(g: Aten, x: Node, indices: Node, *, axis: int = 0) -> Node:
    axis, indices = axis % x.rank, from_start(g, indices, x.shape[axis])
    if indices.is_constant and not indices.rank:
        return g.select(x, axis, int(indices.value))
    if not axis and x.rank == 2 and x.dtype.is_float and not indices.is_constant:
        return g.embedding(x, indices)
    shape = [*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]]
    return g.reshape(g.index_select(x, axis, g.reshape(indices, [-1])), shape)


def _by_axis(g: Aten, x: Node, indices: Node, first: int = 0) -> list[Node]:
    return [from_start(g, each, x.shape[axis]) for axis, each in enumerate(g.call("unbind", indices, -1), first)]


def gather_nd(g: Aten, x: Node, indices: Node, *, batch_dims: int = 0) -> Node:
    batches = [along(g, g.const(np.arange(x.shape[axis])), axis, indices.rank - 1) for axis in range(batch_dims)]
    return g.index(x, [*batches, *_by_axis(g, x, indices, batch_dims)])


def scatter(g: Aten, x: Node, indices: Node, updates: Node, *, axis: int = 0, reduction: str = "none") -> Node:
    indices = from_start(g, indices, x.shape[axis])
    if reduction == "none":
        return g.scatter(x, axis, indices, updates)
    how = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}[reduction]
    return g.scatter_reduce(x, axis, indices, updates, how)


def scatter_nd(g: Aten, x: Node, indices: Node, updates: Node, *, reduction: str = "none") -> Node:
    """Exporters write an assignment to a slice so, with an index for each element."""
    count = indices.shape[-1]
    if reduction == "none" and indices.is_constant and indices.size:
        places = indices.value.reshape(-1, count) % x.shape[:count]
        corner, sizes = places.min(0), np.ptp(places, axis=0) + 1
        if math.prod(sizes) == len(places) and np.array_equal(places - corner, np.argwhere(np.ones(sizes))):
            return _with_block(g, x, g.reshape(updates, [*sizes.tolist(), *x.shape[count:]]), corner.tolist())
    rows = g.reshape(x, [math.prod(x.shape[:count]), -1])
    flat = g.const(0)
    for size, index in zip(x.shape, _by_axis(g, x, indices), strict=False):
        flat = g.add(g.mul(flat, size), g.reshape(index, [-1]))
    updates = g.reshape(updates, [-1, rows.shape[1]])
    if reduction == "none":
        return g.reshape(g.index_copy(rows, 0, flat, updates), x.shape)
    return g.reshape(
        scatter(g, rows, g.expand(g.unsqueeze(flat, 1), updates.shape), updates, reduction=reduction), x.shape
    )


def _with_block(g: Aten, x: Node, block: Node, corner: list[int], axis: int = 0) -> Node:
    if x.shape == block.shape:
        return block
    start, count = corner[axis], block.shape[axis]
    inner = _with_block(g, g.narrow(x, axis, start, count), block, corner, axis + 1)
    parts = g.slice(x, axis, 0, start), inner, g.slice(x, axis, start + count)
    return g.cat([part for part in parts if part.size], axis)


def tensor_scatter(
    g: Aten, cache: Node, update: Node, starts: Node | None = None, *, axis: int = -2, mode: str = "linear"
) -> Node:
    places = g.add(g.const(np.arange(update.shape[axis])), g.reshape(starts or g.const([0] * cache.shape[0]), [-1, 1]))
    places = g.remainder(places, cache.shape[axis]) if mode == "circular" else places
    rows = zip(g.call("split", cache, 1), g.call("unbind", places), g.call("split", update, 1), strict=True)
    return g.cat([g.index_copy(row, axis, own, new) for row, own, new in rows], 0)


def one_hot(g: Aten, x: Node, depth: Node, values: Node, *, axis: int = -1) -> Node:
    (count,) = numbers(g, depth)
    api.limits.TENSOR.check("it", count)
    hits = g.eq(g.unsqueeze(from_start(g, x, count), -1), g.const(np.arange(count)))
    return g.movedim(g.where(hits, g.select(values, 0, 1), g.select(values, 0, 0)), -1, axis)


def compress(g: Aten, x: Node, condition: Node, *, axis: int | None = None) -> Node:
    return g.index_select(
        g.reshape(x, [-1]) if axis is None else x, axis or 0, g.const(np.flatnonzero(g.value(condition)))
    )


def grid_sample(
    g: Aten, x: Node, grid: Node, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Node:
    how = ["linear", "nearest", "cubic"].index(mode.removeprefix("bi"))
    return g.grid_sampler(x, grid, how, ["zeros", "border", "reflection"].index(padding_mode), bool(align_corners))


def column_to_image(
    g: Aten, x: Node, image: Node, block: Node, *, dilations: Any = (1, 1), pads: Any = (0,) * 4, strides: Any = (1, 1)
) -> Node:
    sizes = numbers(g, image)
    if len(sizes) != 2:
        raise api.ArmpipeError("it is imported for two axes only")
    whole = [size + pads[axis] + pads[axis + 2] for axis, size in enumerate(sizes)]
    y = g.col2im(x, whole, numbers(g, block), dilations, [0, 0], strides)
    return g.narrow(g.narrow(y, 2, pads[0], sizes[0]), 3, pads[1], sizes[1])


TABLE: Table = {
    "Col2Im": column_to_image,
    "Compress": compress,
    "Gather": gather,
    "GatherElements": lambda g, x, indices, *, axis=0: g.gather(x, axis, from_start(g, indices, x.shape[axis])),
    "GatherND": gather_nd,
    "GridSample": grid_sample,
    "NonZero": lambda g, x: g.const(np.argwhere(g.value(x)).T, INT64),
    "OneHot": one_hot,
    "Scatter": scatter,
    "ScatterElements": scatter,
    "ScatterND": scatter_nd,
    "TensorScatter": tensor_scatter,
}

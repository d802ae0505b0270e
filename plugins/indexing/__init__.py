"""Reading and writing at tensors of indices: x[i, j], index_put and the scatters"""

import functools
import math
from functools import partial

import numpy as np

from armpipe import api

Indices = list[api.Node | None]
INT32 = api.DType.INT32
FEW_ROWS = 8  # So many rows are written by one select each, which every NPU can do.
MOST_PAIRS = 1 << 24  # Otherwise each place is compared with each index.
LARGEST_MATRIX = 1 << 20  # Of zeros and ones, which sums the rows that go to each place in one pass.


def counted_from_start(b: api.Builder, index: api.Node, size: int) -> api.Node:
    index = b.cast(index, INT32)
    if index.is_constant and index.size and not -size <= index.value.min() <= index.value.max() < size:
        raise api.Declined(f"a constant index lies outside an axis of {size}")
    return b.select(b.greater(0, index), b.add(index, size), index)


def flattened(b: api.Builder, x: api.Node, indices: Indices) -> tuple[api.Node, api.Node, int, list[int]]:
    """x with its indexed axes as one, the index into that axis, its position, and the order that x's axes took."""
    spelt: Indices = []
    for index in indices:
        if index is None or index.dtype is not api.DType.BOOL:
            spelt.append(index)
        elif index.is_constant:
            spelt += [b.const(places, INT32) for places in index.value.nonzero()]
        else:
            raise api.Declined("the number of elements that its mask picks depends on the data; use torch.where")
    given = {axis: index for axis, index in enumerate(spelt) if index}
    axes, rest = list(given), [axis for axis in range(x.rank) if axis not in given]
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0  # Axes that are apart go to the front.
    flat, *others = (counted_from_start(b, index, x.shape[axis]) for axis, index in given.items())
    for axis, index in zip(axes[1:], others, strict=True):
        flat = b.add(b.mul(flat, x.shape[axis]), index)
    order, sizes = [*rest[:first], *axes, *rest[first:]], [x.shape[axis] for axis in rest]
    sizes.insert(first, math.prod(x.shape[axis] for axis in axes))
    return b.reshape(b.transpose(x, order), sizes), flat, first, order


def lower_index(b: api.Builder, x: api.Node, indices: Indices) -> api.Node:
    rows, index, axis, _ = flattened(b, x, indices)
    return b.take(rows, axis, index)


def lower_index_select(b: api.Builder, x: api.Node, dim: int, index: api.Node) -> api.Node:
    return b.take(x, dim, b.reshape(index, [index.size])) if x.rank else x


def lower_take(b: api.Builder, x: api.Node, index: api.Node) -> api.Node:
    return lower_index(b, b.reshape(x, [x.size]), [index])


def written(b: api.Builder, x: api.Node, index: api.Node, new: api.Node, accumulate: bool) -> api.Node:
    """x [N,K,C] with the rows of new [N,W,C] put at, or added to, the rows index [N,W].

    TOSA's SCATTER forbids an index to repeat and PyTorch does not, so each place looks up its last writer instead.
    """
    (count, places, _), writes = x.shape, index.shape[1]
    if not new.size:
        return x
    if index.is_constant:
        if accumulate and (index.value == index.value[0]).all():
            return added(b, x, index.value[0], new)
        if accumulate and count > 1:
            flat = (index.value + places * np.arange(count)[:, None]).ravel()
            x_rows, new_rows = (b.reshape(rows, (1, -1, x.shape[2])) for rows in (x, new))
            return b.reshape(added(b, x_rows, flat, new_rows), x.shape)
        batch, last = np.arange(count)[:, None], np.full((count, places), -1)
        np.maximum.at(last, (batch, index.value), np.arange(writes))
        both = b.reshape(b.concat([x, new], 1), (-1, x.shape[2]))
        return b.take(both, 0, np.where(last < 0, np.arange(places), places + last) + batch * (places + writes))
    if index.size * places * (x.shape[2] if accumulate else 1) > MOST_PAIRS:
        raise api.Declined(f"it writes {index.size} rows among {places}, and TOSA cannot if an index may repeat")
    hits = b.equal(b.reshape(index, (count, 1, writes)), b.const(np.arange(places)[:, None], INT32))
    if accumulate:
        shares = b.select(b.reshape(hits, (*hits.shape, 1)), b.reshape(new, (count, 1, writes, -1)), 0)
        return b.add(x, b.reduce("SUM", shares, 2, keepdim=False))
    if new.scalar is not None:
        return b.select(b.reduce("ANY", hits, 2), b.crop(new, (0, 0, 0), (1, 1, 1)), x)
    if writes <= FEW_ROWS:
        for row in range(writes):
            x = b.select(b.slice(hits, 2, row, row + 1), b.slice(new, 1, row, row + 1), x)
        return x
    writer = b.reduce("MAX", b.select(hits, b.const(np.arange(writes), INT32), 0), 2, keepdim=False)
    return b.select(b.reduce("ANY", hits, 2), b.gather(new, writer), x)


def added(b: api.Builder, x: api.Node, index: api.Array, new: api.Node) -> api.Node:
    """x [N,K,C] with the rows of new [N,W,C] added to the rows `index` [W], which is known."""
    places, order = x.shape[1], np.argsort(index, kind="stable")
    turns = np.empty_like(index)  # How many earlier rows go to the same place.
    turns[order] = np.arange(len(index)) - np.searchsorted(index[order], index[order])
    if x.dtype.is_float and (frames := as_frames(b, index, new)):
        sums = [b.pad(frames, [(0, 0), (index[0], places - index[0] - frames.shape[1]), (0, 0)])]
    elif x.dtype.is_float and turns.any() and places * len(index) <= LARGEST_MATRIX:
        sums = [b.matmul(b.const(np.arange(places)[:, None] == index, x.dtype), new)]
    else:
        rows, sources = b.pad(new, [(0, 0), (0, places), (0, 0)]), np.arange(places) + len(index)
        sums = []
        for turn in range(turns.max() + 1):
            taken = sources.copy()
            taken[index[turns == turn]] = np.flatnonzero(turns == turn)
            sums.append(b.take(rows, 1, taken))
    return functools.reduce(b.add, sums if x.scalar == 0 else [x, *sums])


def as_frames(b: api.Builder, index: api.Array, new: api.Node) -> api.Node | None:
    """The sums from the first place on, if the indices are a grid of frames and offsets, as in an overlap-add."""
    steps = np.diff(index)
    if len(index) < 4 or not (breaks := np.flatnonzero(steps != steps[0])).size or len(index) % (breaks[0] + 1):
        return None
    grid = (index - index[0]).reshape(-1, breaks[0] + 1)
    (rows, columns), down, across = grid.shape, int(grid[1, 0]), int(grid[0, 1])
    if min(down, across) != 1 or (grid != np.add.outer(np.arange(rows) * down, np.arange(columns) * across)).any():
        return None
    frames = b.reshape(b.move_axis(new, 2, 1), (-1, rows, columns))
    frames = b.transpose(frames, (0, 2, 1)) if across == 1 else frames
    sums = b.aten("col2im", frames, [1, int(grid.max()) + 1], [1, frames.shape[1]], [1, 1], [0, 0], [1, down * across])
    return b.move_axis(b.reshape(sums, (new.shape[0], new.shape[2], -1)), 1, 2)


def is_written_in_place(b: api.Builder, x: api.Node, rows: api.Node, index: api.Node, new: api.Node) -> bool:
    """A U85 writes only the new rows of a cache. PyTorch defines no result either if different rows share an index."""
    is_cache = (
        x.op == "prim.INPUT" and x.attrs.get("is_shared_state", False) and x.dtype.is_float and not index.is_constant
    )
    return is_cache and b.target.matches((api.U85,)) and not new.is_constant and index.shape[1] <= rows.shape[1]


def masked(b: api.Builder, x: api.Node, indices: Indices, values: api.Node) -> tuple[api.Node, api.Node] | None:
    """The mask and the values of x[:, mask] = values, to broadcast with x, if each place picked gets the same."""
    given = [(axis, index) for axis, index in enumerate(indices) if index]
    masks = [(axis, index) for axis, index in given if index.dtype is api.DType.BOOL]
    if len(masks) != 1 or any(index.size != 1 for axis, index in given if axis != masks[0][0]):
        return None
    ((first, mask),) = masks
    after = x.rank - first - mask.rank
    picked = b.reshape(mask, mask.shape + (1,) * after)
    for place, index in given:
        if index is not mask:
            axis = place + (mask.rank - 1) * (place > first)
            counts = b.const(np.arange(x.shape[axis]).reshape(-1, *(1,) * (x.rank - axis - 1)), INT32)
            is_there = b.equal(counts, counted_from_start(b, b.reshape(index, ()), x.shape[axis]))
            picked = b.elementwise("LOGICAL_AND", picked, is_there)
    if values.size == 1:
        return picked, b.reshape(values, ())
    shape = ((1,) * x.rank + values.shape)[-(first + 1 + after) :]
    if len(given) > 1 or shape[first] != 1:
        return None
    return picked, b.reshape(values, shape[:first] + (1,) * mask.rank + shape[first + 1 :])


def lower_index_put(b: api.Builder, x: api.Node, indices: Indices, values: api.Node, accumulate: bool) -> api.Node:
    values = b.cast(values, x.dtype)
    if where := masked(b, x, indices, values):
        mask, value = where
        return b.select(mask, b.add(x, value) if accumulate else value, x)
    rows, index, axis, order = flattened(b, x, indices)
    before, after = rows.shape[:axis], rows.shape[axis + 1 :]
    shape = (*before, *index.shape, *after)
    values = b.expand(b.reshape(values, values.shape[max(values.rank - len(shape), 0) :]), shape)
    count, width = math.prod(before), math.prod(after)
    rows, values = b.reshape(rows, (count, rows.shape[axis], width)), b.reshape(values, (count, index.size, width))
    index = b.expand(b.reshape(index, [index.size]), (count, index.size))
    if not accumulate and is_written_in_place(b, x, rows, index, values):
        rows = b.op("SCATTER", rows, index, values)
    else:
        rows = written(b, rows, index, values, accumulate)
    return b.transpose(b.reshape(rows, [x.shape[axis] for axis in order]), np.argsort(order))


def lower_index_copy(
    b: api.Builder, x: api.Node, dim: int, index: api.Node, source: api.Node, alpha: float = 1, *, add: bool = False
) -> api.Node:
    rows = b.reshape(x, x.shape or [1])
    indices = [*[None] * (dim % rows.rank), b.reshape(index, [index.size])]
    return b.reshape(lower_index_put(b, rows, indices, source if alpha == 1 else b.mul(source, alpha), add), x.shape)


def lower_index_fill(b: api.Builder, x: api.Node, dim: int, index: api.Node, value: api.Operand) -> api.Node:
    return lower_index_copy(b, x, dim, index, b.cast(value, x.dtype))


def lower_scatter(
    b: api.Builder,
    x: api.Node,
    dim: int,
    index: api.Node,
    src: api.Node | None = None,
    value: float = 0,
    reduce: str | None = None,
    include_self: bool = True,
) -> api.Node:
    """Each line along `dim` is one batch. The index may cover only a corner of x and of src."""
    if not index.size:
        return x
    whole, index = b.reshape(x, x.shape or [1]), b.reshape(index, index.shape or [1])
    dim, corner = dim % whole.rank, [0] * whole.rank
    new = b.crop(b.reshape(src, src.shape or [1]), corner, index.shape) if src else b.full(index.shape, value, x.dtype)
    part = b.crop(whole, corner, [whole.shape[dim] if axis == dim else size for axis, size in enumerate(index.shape)])
    lines, new, index = (b.reshape(b.move_axis(y, dim, -1), (-1, y.shape[dim], 1)) for y in (part, new, index))
    index = b.reshape(index, index.shape[:2])
    if not include_self:
        lines = written(b, lines, index, b.full(new.shape, 0, x.dtype), accumulate=False)
    lines = written(b, lines, index, new, accumulate=reduce is not None)
    part = b.move_axis(b.reshape(lines, (*part.shape[:dim], *part.shape[dim + 1 :], -1)), -1, dim)
    for axis in range(whole.rank):
        rest = b.crop(whole, corner, (*part.shape[:axis], whole.shape[axis], *part.shape[axis + 1 :]))
        part = b.concat([part, b.slice(rest, axis, part.shape[axis])], axis)
    return b.reshape(part, x.shape)


def other_reduction(reduce: str | None = None) -> str | None:
    return None if reduce in (None, "add", "sum") else f"a scatter can replace or add, but not reduce by {reduce!r}"


@api.hookimpl
def armpipe_visitors() -> list[api.Visitor]:
    return [
        api.Visitor(api.aten("index _unsafe_index"), lower_index),
        api.Visitor("aten.index_select", lower_index_select),
        api.Visitor("aten.take", lower_take),
        api.Visitor(api.aten("index_put _unsafe_index_put"), lower_index_put),
        api.Visitor("aten.index_copy", lower_index_copy),
        api.Visitor("aten.index_add", partial(lower_index_copy, add=True)),
        api.Visitor("aten.index_fill", lower_index_fill),
        api.Visitor(api.aten("scatter scatter_reduce"), lower_scatter),
        api.Visitor("aten.scatter_add", partial(lower_scatter, reduce="add")),
    ]


@api.hookimpl
def armpipe_support_checks() -> list[api.SupportCheck]:
    return [api.SupportCheck(api.aten("scatter scatter_reduce"), other_reduction, limit="It may replace or add.")]

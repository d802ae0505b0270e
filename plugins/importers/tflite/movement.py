"""Operators that only move elements, and so work on codes as they do on real numbers. `zero` is the code for 0."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from armpipe import api
from armpipe.api import Aten, Node

from .operators import choose

INT64 = api.DType.INT64


def numbers(g: Aten, x: Node) -> list[int]:
    return [int(each) for each in g.value(x).ravel()]


def reshape(
    g: Aten, x: Node, shape: Node | None = None, *, new_shape: Any = None, shapes: Sequence[tuple[int, ...]]
) -> Node:
    if shape is not None and shape.rank == 1:
        return g.reshape(x, numbers(g, shape))
    return g.reshape(x, [int(size) for size in (shapes[0] if new_shape is None or not shapes[0] else new_shape)])


def squeeze(g: Aten, x: Node, *, squeeze_dims: Any = None) -> Node:
    axes = [int(axis) % x.rank for axis in (() if squeeze_dims is None else squeeze_dims)] or range(x.rank)
    return g.reshape(x, [size for axis, size in enumerate(x.shape) if size != 1 or axis not in axes])


def sliced(g: Aten, x: Node, axis: int, taken: range) -> Node:
    if taken.step < 0 and len(taken) > 1:
        return g.flip(sliced(g, x, axis, taken[::-1]), [axis])
    if len(taken) == x.shape[axis]:
        return x
    return g.slice(x, axis, taken[0], taken[-1] + 1, abs(taken.step)) if taken else g.slice(x, axis, 0, 0)


def strided_slice(
    g: Aten,
    x: Node,
    *bounds: Node,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    offset: bool = False,
) -> Node:
    entries = list(zip(*(numbers(g, each) for each in bounds), strict=True))
    axis, shape = 0, list[int]()
    for at, (start, stop, step) in enumerate(entries):
        if ellipsis_mask >> at & 1:
            last = x.rank - sum(not new_axis_mask >> later & 1 for later in range(at + 1, len(entries)))
            shape, axis = [*shape, *x.shape[axis:last]], last
        elif new_axis_mask >> at & 1:
            shape.append(1)
        else:
            whole = range(x.shape[axis])
            first, end = None if begin_mask >> at & 1 else start, None if end_mask >> at & 1 else stop + start * offset
            is_index = shrink_axis_mask >> at & 1
            taken = range(whole[first or 0], whole[first or 0] + 1) if is_index else whole[first:end:step]
            x, shape, axis = sliced(g, x, axis, taken), shape + [len(taken)] * (not is_index), axis + 1
    return g.reshape(x, [*shape, *x.shape[axis:]])


def block(g: Aten, x: Node, begin: Node, size: Node) -> Node:
    for axis, (start, count) in enumerate(zip(numbers(g, begin), numbers(g, size), strict=True)):
        x = sliced(g, x, axis, range(x.shape[axis])[start : None if count < 0 else start + count])
    return x


def split(g: Aten, axis: Node, x: Node, *, num_splits: int) -> Any:
    return g.call("chunk", x, num_splits, numbers(g, axis)[0])


def split_by_sizes(g: Aten, x: Node, sizes: Node, axis: Node) -> Any:
    (along,), given = numbers(g, axis), numbers(g, sizes)
    return g.call("split_with_sizes", x, [x.shape[along] - sum(given) - 1 if n < 0 else n for n in given], along)


def padded(g: Aten, x: Node, pairs: Sequence[Sequence[int]], value: float = 0) -> Node:
    return g.constant_pad_nd(x, [int(side) for pair in reversed(pairs) for side in pair], value) if np.any(pairs) else x


def pad(g: Aten, x: Node, pairs: Node, value: Node | None = None, *, zero: int = 0) -> Node:
    return padded(g, x, g.value(pairs).tolist(), zero if value is None else g.value(value).item())


def mirror_pad(g: Aten, x: Node, pairs: Node, *, mode: int = 0) -> Node:
    """Mode 0 reflects about the last element, and mode 1 repeats it."""
    for axis, (before, after) in enumerate(g.value(pairs).tolist()):
        size, skip = x.shape[axis], 1 - mode
        runs = range(size)[skip : skip + before][::-1], range(size), range(size)[::-1][skip : skip + after]
        x = g.cat([sliced(g, x, axis, run) for run in runs if run], axis) if before or after else x
    return x


def gather(g: Aten, x: Node, indices: Node, *, axis: int = 0, batch_dims: int = 0) -> Node:
    axis, batch = axis % x.rank, batch_dims % (indices.rank or 1) if batch_dims < 0 else batch_dims
    shape = [*x.shape[:axis], *indices.shape[batch:], *x.shape[axis + 1 :]]
    if not batch:
        return g.reshape(g.index_select(x, axis, g.reshape(indices, [-1])), shape)
    rows = g.reshape(x, [math.prod(x.shape[:batch]), math.prod(x.shape[batch:axis]), x.shape[axis], -1])
    index = g.reshape(g.cast(indices, INT64), [rows.shape[0], 1, -1, 1])
    return g.reshape(g.gather(rows, 2, g.expand(index, [-1, rows.shape[1], -1, rows.shape[3]])), shape)


def gather_nd(g: Aten, x: Node, indices: Node) -> Node:
    return g.index(x, g.call("unbind", g.cast(indices, INT64), -1))


def scatter_nd(g: Aten, indices: Node, updates: Node, shape: Node) -> Node:
    zeros = g.expand(g.const(0, updates.dtype), numbers(g, shape))
    return g.index_put(zeros, g.call("unbind", g.cast(indices, INT64), -1), updates, True)


def update_slice(g: Aten, x: Node, update: Node, start: Node, axis: int = 0) -> Node:
    if x.shape == update.shape:
        return update
    size, count = x.shape[axis], update.shape[axis]
    if size == count:
        return update_slice(g, x, update, start, axis + 1)
    first = g.clamp(g.cast(g.select(start, 0, axis), INT64), 0, size - count)
    if not first.is_constant:
        places = g.add(g.const(np.arange(count)), first)
        return g.index_copy(x, axis, places, update_slice(g, g.index_select(x, axis, places), update, start, axis + 1))
    before, own, after = g.call("split_with_sizes", x, [at := int(first.value), count, size - at - count], axis)
    return g.cat([part for part in (before, update_slice(g, own, update, start, axis + 1), after) if part.size], axis)


def space_to_depth(g: Aten, x: Node, *, block_size: int) -> Node:
    batch, height, width, _ = x.shape
    rows = g.reshape(x, [batch * height // block_size, block_size, width // block_size, -1])
    return g.reshape(g.permute(rows, [0, 2, 1, 3]), [batch, height // block_size, width // block_size, -1])


def depth_to_space(g: Aten, x: Node, *, block_size: int) -> Node:
    batch, height, width, _ = x.shape
    rows = g.permute(g.reshape(x, [batch * height, width, block_size, -1]), [0, 2, 1, 3])
    return g.reshape(rows, [batch, height * block_size, width * block_size, -1])


def space_to_batch(g: Aten, x: Node, blocks: Node, pairs: Node, *, zero: int = 0) -> Node:
    steps = numbers(g, blocks)
    count, rest = len(steps), x.shape[1 + len(steps) :]
    x = padded(g, x, [(0, 0), *g.value(pairs).tolist(), *[(0, 0)] * len(rest)], zero)
    cells = [size // step for size, step in zip(x.shape[1:], steps, strict=False)]
    x = g.reshape(x, [x.shape[0], *(size for pair in zip(cells, steps, strict=True) for size in pair), -1])
    order = [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), 2 * count + 1]
    return g.reshape(g.permute(x, order), [-1, *cells, *rest])


def batch_to_space(g: Aten, x: Node, blocks: Node, crops: Node) -> Node:
    steps = numbers(g, blocks)
    count, cells, rest = len(steps), x.shape[1 : 1 + len(steps)], x.shape[1 + len(steps) :]
    x = g.reshape(x, [*steps, -1, *cells, math.prod(rest)])
    x = g.permute(x, [count, *(axis for at in range(count) for axis in (count + 1 + at, at)), 2 * count + 1])
    x = g.reshape(x, [-1, *(size * step for size, step in zip(cells, steps, strict=True)), *rest])
    for axis, (before, after) in enumerate(g.value(crops).tolist(), 1):
        x = sliced(g, x, axis, range(before, x.shape[axis] - after))
    return x


def concatenate(g: Aten, *parts: Node, axis: int = 0) -> Node:
    return g.cat([part for part in parts if part.size] or parts, axis)


TABLE: dict[str, Callable[..., Any]] = {
    "BATCH_TO_SPACE_ND": batch_to_space,
    "BROADCAST_ARGS": lambda g, x, y: g.const(np.broadcast_shapes(numbers(g, x), numbers(g, y)), x.dtype),
    "BROADCAST_TO": lambda g, x, shape: g.expand(x, numbers(g, shape)),
    "CONCATENATION": concatenate,
    "DEPTH_TO_SPACE": depth_to_space,
    "DYNAMIC_UPDATE_SLICE": update_slice,
    "EMBEDDING_LOOKUP": lambda g, indices, table: gather(g, table, indices),
    "EXPAND_DIMS": lambda g, x, axis: g.unsqueeze(x, numbers(g, axis)[0]),
    "FILL": lambda g, shape, value: g.expand(value, numbers(g, shape)),
    "GATHER": gather,
    "GATHER_ND": gather_nd,
    "MIRROR_PAD": mirror_pad,
    "PACK": lambda g, *parts, axis=0: g.stack(parts, axis),
    "PAD": pad,
    "PADV2": pad,
    "RESHAPE": reshape,
    "REVERSE_V2": lambda g, x, axes: g.flip(x, numbers(g, axes)),
    "SCATTER_ND": scatter_nd,
    "SELECT": choose,
    "SELECT_V2": lambda g, condition, x, y: g.where(condition, x, y),
    "SLICE": block,
    "SPACE_TO_BATCH_ND": space_to_batch,
    "SPACE_TO_DEPTH": space_to_depth,
    "SPLIT": split,
    "SPLIT_V": split_by_sizes,
    "SQUEEZE": squeeze,
    "STRIDED_SLICE": strided_slice,
    "TILE": lambda g, x, counts: g.repeat(x, numbers(g, counts)),
    "TRANSPOSE": lambda g, x, order: g.permute(x, numbers(g, order)),
    "UNPACK": lambda g, x, axis=0: g.call("unbind", x, axis),
    "ZEROS_LIKE": lambda g, x, zero=0: g.expand(g.const(zero, x.dtype), x.shape),
}

"""Lookups for the U55 and U65, which have no GATHER and no SCATTER. All are exact."""

import numpy as np

from armpipe import api

from ..hardware import BRICK, SMALL_NPUS
from .shared import INT8, INT16, INT32, INT48, around

FEW_COPIES = 8
MOST_COPIES = 4096  # Each is a command of its own.
LONG_ROW = 256  # A copy of this many elements outweighs the command's own cost.
LARGEST_SELECTOR = 1 << 22  # Weights, nearly all of them zeros, which take little flash.
DEEPEST_SELECTOR = 1 << 14
# A one-hot product reads every row for every index. Past these sizes it needs more SRAM than most boards can spare.
MOST_CHOICES = 1024
LARGEST_ONE_HOT = 1 << 18
MOST_GRID_INDICES = 4  # For each table, which every index reads in full. For more, a lookup on the CPU is far cheaper.
MOST_SUMMED = 64  # Rows, by one convolution in one pass.
GRID_WIDTHS = (4, 8, 16, 32, 64, 128, 256)  # These NPUs divide only by shifting.
SMALL = (
    f"A computed index may choose among {MOST_CHOICES:,} rows, if rows times indices, or for a computed table rows "
    f"times the result's elements, come to at most {LARGEST_ONE_HOT:,}. A computed table may have more rows, "
    f"if they are a multiple of 4 and it has at most {MOST_GRID_INDICES} indices."
)


def gather_as_copies(b: api.Builder, node: api.Node) -> api.Node | None:
    """gather(x, constant) -> concat(slices of x), or a convolution whose weights are zeros and ones"""
    values, indices = node.inputs
    if not indices.is_constant:
        return None
    index, (batches, count, channels) = indices.value, values.shape
    if not 0 <= index.min() <= index.max() < count:
        raise api.Declined(f"a constant index lies outside an axis of {count}")
    if (index == index[0]).all():
        return rows_at(b, values, index[0])
    flat = (index + count * np.arange(batches)[:, None]).ravel()
    if flat.size * batches * count <= LARGEST_SELECTOR // 16 or node.dtype is INT32:
        rows = rows_at(b, b.reshape(values, (1, -1, channels)), flat)
        return rows and b.reshape(rows, node.shape)
    halves = [(0, batches // 2), (batches // 2, batches)]
    return b.concat([b.gather(b.slice(values, 0, *half), b.slice(indices, 0, *half)) for half in halves], 0)


def rows_at(b: api.Builder, x: api.Node, index: api.Array) -> api.Node | None:
    """x[:, index], for x of rank 3."""
    (batches, count, channels), steps = x.shape, np.diff(index)
    shape = (batches, len(index), channels)
    runs = np.split(index, np.flatnonzero(steps != 1) + 1)
    if len(runs) > FEW_COPIES:
        if (steps == steps[0]).all() and steps[0] > 0:
            return b.slice(x, 1, index[0], index[-1] + 1, int(steps[0]))
        if np.array_equal(index, np.arange(count).repeat(len(index) // count)):
            return b.reshape(b.tile(x, (1, 1, len(index) // count)), shape)
        fits = x.dtype is not INT32 and count <= DEEPEST_SELECTOR and count * len(index) <= LARGEST_SELECTOR
        if fits and (channels == 1 or batches * channels < LONG_ROW or len(runs) > MOST_COPIES):
            return selected(b, x, index)
    return b.concat([b.slice(x, 1, run[0], run[-1] + 1) for run in runs], 1) if len(runs) <= MOST_COPIES else None


def selected(b: api.Builder, x: api.Node, index: api.Array) -> api.Node:
    batches, count, channels = x.shape
    weight = b.const((index[:, None] == np.arange(count)).reshape(-1, 1, 1, count), INT8)
    bias = b.const(np.zeros(len(index)), INT32 if x.dtype is INT8 else INT48)
    picked = b.rescale(b.conv(b.reshape(b.transpose(x, (0, 2, 1)), (1, 1, -1, count)), weight, bias), x.dtype)
    return b.transpose(b.reshape(picked, (batches, channels, -1)), (0, 2, 1))


def is_small(gather: api.Node) -> bool:
    values, indices = gather.inputs
    count = values.shape[1]
    return count <= MOST_CHOICES and count * (indices if is_one_table(values) else gather).size <= LARGEST_ONE_HOT


def is_one_table(values: api.Node) -> bool:
    return values.is_constant and values.shape[0] == 1 and values.dtype is not INT32


def decline_large_lookup(b: api.Builder, node: api.Node) -> None:
    """Before calibration, which would have to be done again."""
    if not node.inputs[1].is_constant and not is_small(node) and not grid_width(node):
        raise api.Declined(cannot_look_up(node))


def grid_width(gather: api.Node) -> int | None:
    """For a computed table of too many rows: a width that makes it a grid, if the lookup of a grid's row is small."""
    values, indices = gather.inputs
    count = values.shape[1]
    if indices.shape[1] > MOST_GRID_INDICES:
        return None
    widths = [width for width in GRID_WIDTHS if count % width == 0 and count // width <= MOST_CHOICES]
    fits = widths and count > MOST_CHOICES and not values.is_constant and count * gather.size <= LARGEST_ONE_HOT
    return min(widths, key=lambda width: width + count // width) if fits else None


def gather_by_rows_and_columns(b: api.Builder, node: api.Node) -> api.Node | None:
    """gather(x, index) -> gather(gather(x as a grid, index >> k), the rest), as for a peak's place in a heat map"""
    values, indices = node.inputs
    if indices.is_constant or not (width := grid_width(node)):
        return None
    batches, count, channels = values.shape
    rows = b.elementwise("ARITHMETIC_RIGHT_SHIFT", indices, width.bit_length() - 1, round=False)
    lines = b.gather(b.reshape(values, (batches, count // width, width * channels)), rows)
    columns = b.reshape(b.sub(indices, b.mul(rows, width)), (-1, 1))
    return b.reshape(b.gather(b.reshape(lines, (-1, width, channels)), columns), node.shape)


def gather_as_product(b: api.Builder, node: api.Node) -> api.Node | None:
    """gather(x, index) -> one_hot(index) @ x"""
    values, indices = node.inputs
    if indices.is_constant or not is_small(node):
        return None
    batches, count, channels = values.shape
    hits = one_hot(b, indices, count)
    if is_one_table(values):
        return b.reshape(rows_of_table(b, hits, values), node.shape)
    if node.dtype is INT8 and indices.shape[1] == 1 and channels >= BRICK and count <= MOST_SUMMED:
        # Long rows stay in bytes: all but one become zeros, and a convolution adds them up.
        both = b.reshape(values, (1, *values.shape)), b.reshape(hits, (1, batches, count, 1))
        kept = b.rescale(b.op("MUL", *(b.rescale(each, INT32) for each in both)), INT8)
        ones, bias = b.full((1, count, channels, 1), 1, INT8), b.full([channels], 0, INT32)
        return b.reshape(b.rescale(b.conv(kept, ones, bias, depthwise=True), INT8), node.shape)
    columns = b.cast(b.reshape(b.transpose(values, (0, 2, 1)), (batches, 1, channels, count)), INT32)
    picked = b.reduce("SUM", b.mul(b.cast(b.reshape(hits, (batches, -1, 1, count)), INT32), columns), 3)
    return b.reshape(b.rescale(picked, node.dtype), node.shape)


def one_hot(b: api.Builder, indices: api.Node, count: int) -> api.Node:
    """int8 [1,1,indices,count]. An index out of range picks nothing."""
    column = b.clamp(b.reshape(indices, (1, 1, -1, 1)), -1, count)
    distance = b.rescale(b.sub(column, b.const(np.arange(count), INT32)), INT8)
    return b.op("TABLE", distance, table=tuple(int(code == 0) for code in range(-128, 128)))


def rows_of_table(b: api.Builder, hits: api.Node, table: api.Node) -> api.Node:
    """The table is a convolution's weights. One of 16 bits gives its high bytes and its low ones as two halves."""
    codes = table.value[0].T[:, None, None].astype(np.int32)
    bias = b.full([len(codes)], 0, INT32)
    if table.dtype is INT16:
        hits = b.concat([b.rescale(hits, INT16, 256), b.rescale(hits, INT16)], -1)
        codes, bias = np.concatenate([codes >> 8, (codes & 255) - 128], -1), b.full([len(codes)], 128, INT48)
    return b.rescale(b.conv(hits, b.const(codes, INT8), bias), table.dtype)


def scatter_as_gather(b: api.Builder, node: api.Node) -> api.Node | None:
    """scatter(x, constant, updates) -> gather(concat(x, updates), constant')"""
    values, indices, updates = node.inputs
    if not indices.is_constant:
        return None
    batches, count, _ = values.shape
    sources = np.tile(np.arange(count), (batches, 1))
    np.put_along_axis(sources, indices.value, count + np.arange(updates.shape[1]), 1)
    return b.gather(b.concat([values, updates], 1), b.const(sources, INT32))


def reverse_off_the_channels(b: api.Builder, node: api.Node) -> api.Node | None:
    """reverse(x, any axis) -> reverse(x as three axes, the middle one). These NPUs cannot reverse channels."""
    (x,), axis = node.inputs, node.attrs["axis"]
    if axis in (x.rank - 3, x.rank - 2):
        return None
    return b.reshape(b.reverse(b.reshape(x, around(x, axis)), 1), node.shape)


def cannot_look_up(node: api.Node) -> str:
    if node.inputs[1].is_constant:
        return f"its constant index needs over {MOST_COPIES} separate copies on this NPU; the U85 looks them up"
    if node.op == "tosa.SCATTER":
        return "this NPU cannot look up an index to write at if it is computed at run time; the U85 can"
    return f"its index is computed at run time, and the lookup is too large for this NPU; the U85 has no limit. {SMALL}"


REWRITES = [
    api.Rewrite("tosa.GATHER", decline_large_lookup, targets=SMALL_NPUS),
    api.Rewrite("tosa.GATHER", gather_by_rows_and_columns, targets=SMALL_NPUS, final=True),
    api.Rewrite("tosa.GATHER", gather_as_product, targets=SMALL_NPUS, final=True),
    api.Rewrite("tosa.GATHER", gather_as_copies, targets=SMALL_NPUS, final=True),
    api.Rewrite("tosa.SCATTER", scatter_as_gather, targets=SMALL_NPUS, final=True),
    api.Rewrite("tosa.REVERSE", reverse_off_the_channels, targets=SMALL_NPUS, final=True),
]
CHECKS = [
    api.SupportCheck(
        ("tosa.GATHER", "tosa.SCATTER"),
        cannot_look_up,
        targets=SMALL_NPUS,
        limit=f"{SMALL} Constant indices into int32 values may form {MOST_COPIES} runs of neighbours.",
    )
]

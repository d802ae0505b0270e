"""Constants, shapes, sequences, and operators that move elements to fixed places."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from armpipe import api
from armpipe.api import Aten, Node

from .shared import INT64, Table, dtype_of, numbers, padded

# For each mode of padding, the cell that stands for one outside an axis, given the axis's last.
_BORDERS: dict[str, Callable[[int, int], int]] = {
    "edge": lambda cell, last: min(max(cell, 0), last),
    "reflect": lambda cell, last: last - abs(cell % (2 * last or 1) - last),
    "wrap": lambda cell, last: cell % (last + 1),
}


def constant(g: Aten, **attributes: Any) -> Node:
    ((kind, value),) = attributes.items()
    return g.const(value, INT64 if "int" in kind else None)


def filled(g: Aten, shape: Node, *, value: api.Array | None = None) -> Node:
    return g.expand(g.const(0.0 if value is None else value.reshape(())), numbers(g, shape))


def count_up(g: Aten, start: Node, limit: Node, step: Node) -> Node:
    first, last, delta = (g.value(x).item() for x in (start, limit, step))
    api.limits.TENSOR.check("it", count := max(math.ceil((last - first) / delta), 0))
    return g.const(first + np.arange(count) * delta, start.dtype)


def eye(g: Aten, x: Node, *, dtype: int = 0, k: int = 0) -> Node:
    return g.const(np.eye(x.shape[0], x.shape[1], k), dtype_of(dtype) if dtype else x.dtype)


def reshape(g: Aten, x: Node, shape: Node, *, allowzero: int = 0) -> Node:
    return g.reshape(x, [size if size or allowzero else x.shape[axis] for axis, size in enumerate(numbers(g, shape))])


def squeeze(g: Aten, x: Node, given: Node | None = None, *, axes: Any = None) -> Node:
    chosen = [axis % x.rank for axis in numbers(g, given, axes)] or [at for at, size in enumerate(x.shape) if size == 1]
    return g.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in chosen])


def unsqueeze(g: Aten, x: Node, given: Node | None = None, *, axes: Any = None) -> Node:
    shape, added = list(x.shape), numbers(g, given, axes)
    for axis in sorted(axis % (x.rank + len(added)) for axis in added):
        shape.insert(axis, 1)
    return g.reshape(x, shape)


def sliced(g: Aten, x: Node, axis: int, taken: range) -> Node:
    if taken.step < 0 and len(taken) > 1:
        return g.flip(sliced(g, x, axis, taken[::-1]), [axis])
    if len(taken) == x.shape[axis]:
        return x
    step = taken.step if len(taken) > 1 else 1
    return g.slice(x, axis, taken[0], taken[-1] + 1, step) if taken else g.slice(x, axis, 0, 0)


def strided(g: Aten, x: Node, *given: Node | None, starts: Any = None, ends: Any = None, axes: Any = None) -> Node:
    firsts, lasts, chosen, steps = map(numbers, [g] * 4, (*given, *[None] * 4), (starts, ends, axes, None))
    chosen, steps = chosen or list(range(len(firsts))), steps or [1] * len(firsts)
    for first, last, axis, step in zip(firsts, lasts, chosen, steps, strict=True):
        size = x.shape[axis]
        x = sliced(g, x, axis % x.rank, range(size)[max(first, -size) : last : step])
    return x


def split(
    g: Aten,
    x: Node,
    given: Node | None = None,
    *,
    outputs: list[bool],
    axis: int = 0,
    split: Any = None,
    num_outputs: int = 0,
) -> Any:
    size, each = x.shape[axis], -(-x.shape[axis] // len(outputs))
    sizes = numbers(g, given, split) or np.diff(np.minimum(np.arange(len(outputs) + 1) * each, size)).tolist()
    return g.call("split_with_sizes", x, sizes, axis)


def concatenate(g: Aten, *parts: Node, axis: int) -> Node:
    return g.cat([part for part in parts if part.size] or parts, axis)


def pad(
    g: Aten,
    x: Node,
    given: Node | None = None,
    fill: Node | None = None,
    axes: Node | None = None,
    *,
    mode: str = "constant",
    pads: Any = None,
    value: float = 0,
) -> Node:
    sides, pairs = numbers(g, given, pads), [(0, 0)] * x.rank
    for at, axis in enumerate(numbers(g, axes) or range(x.rank)):
        pairs[axis] = sides[at], sides[len(sides) // 2 + at]
    if mode == "constant":
        return padded(g, x, pairs, g.value(fill).item() if fill and fill.size else value)
    for axis, (before, after) in ((axis, pair) for axis, pair in enumerate(pairs) if any(pair)):
        api.limits.CALLS.check("its padding", abs(before) + abs(after))  # Each cell may be a slice.
        kept = range(max(-before, 0), x.shape[axis] + min(after, 0))
        margins = range(-before, 0), range(len(kept), len(kept) + after)
        first, last = (_runs([kept[_BORDERS[mode](cell, len(kept) - 1)] for cell in each]) for each in margins)
        x = g.cat([sliced(g, x, axis, run) for run in (*first, kept, *last)], axis)
    return x


def _runs(cells: list[int]) -> list[range]:
    """The cells as runs of neighbours, up or down."""
    runs: list[range] = []
    for cell in cells:
        step = cell - runs[-1][-1] if runs else 0
        if abs(step) == 1 and (len(runs[-1]) == 1 or step == runs[-1].step):
            runs[-1] = range(runs[-1].start, cell + step, step)
        else:
            runs.append(range(cell, cell + 1))
    return runs


def depth_to_space(g: Aten, x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    if mode == "DCR":
        x = g.reshape(g.transpose(g.reshape(x, [x.shape[0], blocksize**2, -1, *x.shape[2:]]), 1, 2), x.shape)
    return g.pixel_shuffle(x, blocksize)


def space_to_depth(g: Aten, x: Node, *, blocksize: int) -> Node:
    y = g.pixel_unshuffle(x, blocksize)
    return g.reshape(g.transpose(g.reshape(y, [*x.shape[:2], -1, *y.shape[2:]]), 1, 2), y.shape)


def triangle(g: Aten, x: Node, k: Node | None = None, *, upper: int = 1) -> Node:
    return (g.triu if upper else g.tril)(x, sum(numbers(g, k)))


def reverse_sequence(g: Aten, x: Node, lengths: Node, *, batch_axis: int = 1, time_axis: int = 0) -> Node:
    rows = []
    for row, count in zip(g.call("split", x, 1, batch_axis), numbers(g, lengths), strict=True):
        whole = range(x.shape[time_axis])
        rows.append(
            concatenate(
                g, *(sliced(g, row, time_axis, x) for x in (whole[:count][::-1], whole[count:])), axis=time_axis
            )
        )
    return g.cat(rows, batch_axis)


def split_to_sequence(g: Aten, x: Node, sizes: Node | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Any]:
    if sizes and sizes.rank:
        return [g.call("split_with_sizes", x, numbers(g, sizes), axis)]
    return [g.call("split", x, sum(numbers(g, sizes)) or 1, axis) if sizes or keepdims else g.call("unbind", x, axis)]


def insert(g: Aten, sequence: list[Node], x: Node, position: Node | None = None) -> list[Any]:
    (at,) = numbers(g, position, [len(sequence)])
    return [[*sequence[:at], x, *sequence[at:]]]


TABLE: Table = {
    "Concat": concatenate,
    "ConcatFromSequence": lambda g, parts, *, axis, new_axis=0: (g.stack if new_axis else g.cat)(parts, axis),
    "Constant": constant,
    "ConstantOfShape": filled,
    "DepthToSpace": depth_to_space,
    "Expand": lambda g, x, shape: g.expand(x, np.broadcast_shapes(x.shape, numbers(g, shape))),
    "EyeLike": eye,
    "Flatten": lambda g, x, *, axis=1: g.reshape(x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])]),
    "Pad": pad,
    "Range": count_up,
    "Reshape": reshape,
    "ReverseSequence": reverse_sequence,
    "SequenceAt": lambda g, sequence, position: sequence[numbers(g, position)[0]],
    "SequenceConstruct": lambda g, *parts: [list(parts)],
    "SequenceEmpty": lambda g, **_: [[]],
    "SequenceInsert": insert,
    "SequenceLength": lambda g, sequence: g.const(len(sequence), INT64),
    "Shape": lambda g, x, *, start=0, end=None: g.const(x.shape[start:end], INT64),
    "Size": lambda g, x: g.const(x.size, INT64),
    "Slice": strided,
    "SpaceToDepth": space_to_depth,
    "Split": split,
    "SplitToSequence": split_to_sequence,
    "Squeeze": squeeze,
    "Tile": lambda g, x, counts: g.repeat(x, numbers(g, counts)),
    "Transpose": lambda g, x, *, perm=None: g.permute(x, perm or list(range(x.rank))[::-1]),
    "Trilu": triangle,
    "Unsqueeze": unsqueeze,
}

"""Rules that merge, drop and reorder reshapes, transposes and slices.

They keep one order: slices come as early as they can, and reshapes and transposes as late, so that the
arithmetic on a layer's output meets that layer.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from ...extension.records.operators import Rewrite
from ...ir.graph import Node, Shape
from ...tosa.builder import Builder
from ...tosa.operators import MAX_RANK, OPERATORS, Kind, kind_of

RESHAPE, TRANSPOSE, SLICE, CONCAT = "tosa.RESHAPE", "tosa.TRANSPOSE", "tosa.SLICE", "tosa.CONCAT"
ELEMENTWISE = [op for op, operator in OPERATORS.items() if operator.kind is Kind.ELEMENTWISE]

_MOST_MOVED_PIECES = 32
_MOST_PIECES = 4  # Doing an operator once for each slice of its result pays only for a few slices.


def moves_nothing(shape: Shape, perms: Sequence[int]) -> bool:
    """Whether a transpose leaves the elements in their order."""
    longer = [axis for axis in perms if shape[axis] != 1]
    return longer == sorted(longer)


def is_pointwise(node: Node) -> bool:
    """Whether a node is a convolution that treats each position alone, as a linear layer does."""
    if node.op != "tosa.CONV2D" or not node.inputs[1].is_constant:
        return False
    return node.inputs[1].shape[1:3] == node.attrs["stride"] == (1, 1) and not any(node.attrs["pad"])


def _merged(shape: Sequence[int], perms: Sequence[int]) -> tuple[Shape, Shape]:
    """The same transpose on the fewest axes."""
    longer = [axis for axis in range(len(shape)) if shape[axis] != 1]
    runs: list[list[int]] = []
    for axis in (longer.index(axis) for axis in perms if axis in longer):
        if runs and runs[-1][-1] + 1 == axis:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    ordered = sorted(runs)
    return tuple(math.prod(shape[longer[axis]] for axis in run) for run in ordered), tuple(map(ordered.index, runs))


def _strides(shape: Sequence[int]) -> list[int]:
    """The number of elements before each boundary between axes."""
    return [1, *itertools.accumulate(shape, lambda total, size: total * size)]


def merge_reshapes(b: Builder, node: Node) -> Node | None:
    """reshape(reshape(x)) -> reshape(x)"""
    (x,) = node.inputs
    return b.reshape(x.inputs[0], node.shape) if x.op == RESHAPE else None


def merge_transposes(b: Builder, node: Node) -> Node | None:
    """transpose(transpose(x)) -> transpose(x)"""
    (x,) = node.inputs
    return b.transpose(x.inputs[0], [x.attrs["perms"][i] for i in node.attrs["perms"]]) if x.op == TRANSPOSE else None


def merge_transposes_over_reshape(b: Builder, node: Node) -> Node | None:
    """transpose(reshape(transpose(x))) -> reshape(transpose(reshape(x))), where the reshape splits and joins axes"""
    (middle,) = node.inputs
    if middle.op != RESHAPE or (first := middle.inputs[0]).op != TRANSPOSE:
        return None
    cuts = sorted({*_strides(first.shape), *_strides(middle.shape)})
    if any(later % earlier for earlier, later in itertools.pairwise(cuts)):
        return None

    def factors_by_axis(shape: Shape) -> list[range]:
        return [range(cuts.index(start), cuts.index(stop)) for start, stop in itertools.pairwise(_strides(shape))]

    of_first, of_middle = factors_by_axis(first.shape), factors_by_axis(middle.shape)
    before = [factor for axis in np.argsort(first.attrs["perms"]) for factor in of_first[axis]]
    after = [factor for axis in node.attrs["perms"] for factor in of_middle[axis]]
    shape, perms = _merged([cuts[factor + 1] // cuts[factor] for factor in before], list(map(before.index, after)))
    if len(shape) > MAX_RANK or not (len(shape) <= 1 or (b.used_once(first) and b.used_once(middle))):
        return None
    return b.reshape(b.transpose(b.reshape(first.inputs[0], shape), perms), node.shape)


def simplify_transpose(b: Builder, node: Node) -> Node | None:
    """transpose(x) -> reshape(x) where no element moves, and a transpose of fewer axes where it has over four"""
    (x,) = node.inputs
    shape, perms = _merged(x.shape, node.attrs["perms"])
    if len(shape) <= 1 or len(shape) < x.rank > 4:
        return b.reshape(b.transpose(b.reshape(x, shape), perms), node.shape)
    return None


def sink_below_elementwise(b: Builder, node: Node) -> Node | None:
    """f(move(x), move(y), constant) -> move(f(x, y, constant')), for one reshape or transpose `move`"""
    moves = [operand for operand in node.inputs if not operand.is_constant]
    move = moves[0]
    if move.op not in (RESHAPE, TRANSPOSE) or move.shape != node.shape:
        return None
    source = move.inputs[0]
    if any(
        (other.op, other.attrs) != (move.op, move.attrs) or other.inputs[0].shape != source.shape for other in moves
    ):
        return None
    if not all(kind_of(user) is Kind.ELEMENTWISE for other in moves for user in b.users(other)):
        return None
    operands = []
    for operand in node.inputs:
        if not operand.is_constant:
            operands.append(operand.inputs[0])
        elif move.op == TRANSPOSE:
            operands.append(b.transpose(operand, np.argsort(move.attrs["perms"])))
        elif operand.size == 1 or operand.size == operand.shape[-1] == source.shape[-1:][0]:
            operands.append(b.reshape(operand, (*(1,) * source.rank, operand.size)[1:] if source.rank else ()))
        else:
            return None
    return b.like(move, b.like(node, *operands))


def merge_slices(b: Builder, node: Node) -> Node | None:
    """slice(slice(x)) -> slice(x), and slice(concat(x, y)) -> slice(y) where y holds all of it"""
    (x,), start = node.inputs, list(node.attrs["start"])
    if x.op == SLICE:
        return b.crop(x.inputs[0], np.add(x.attrs["start"], start), node.shape)
    if x.op == CONCAT:
        axis = x.attrs["axis"]
        for part in x.inputs:
            if 0 <= start[axis] <= part.shape[axis] - node.shape[axis]:
                return b.crop(part, start, node.shape)
            start[axis] -= part.shape[axis]
        if all(user.op == SLICE for user in b.users(x)) and sum(user.size for user in b.users(x)) <= x.size:
            return _of_parts(b, node)
    return None


def _of_parts(b: Builder, node: Node) -> Node | None:
    """slice(concat(x, y, z)) -> concat(x, y), as when one slice of a tensor is written after another"""
    (x,), parts, offset = node.inputs, [], 0
    axis, start = x.attrs["axis"], node.attrs["start"]
    for part in x.inputs:
        first, last = max(start[axis] - offset, 0), min(start[axis] + node.shape[axis] - offset, part.shape[axis])
        if first < last:
            size = (*node.shape[:axis], last - first, *node.shape[axis + 1 :])
            parts.append(b.crop(part, (*start[:axis], first, *start[axis + 1 :]), size))
            if not part.is_constant and size != part.shape:
                return None
        offset += part.shape[axis]
    return b.concat(parts, axis)


def merge_concats(b: Builder, node: Node) -> Node | None:
    """concat(concat(x, y), z) -> concat(x, y, z)"""

    def pieces(part: Node) -> tuple[Node, ...]:
        return part.inputs if (part.op, part.attrs) == (CONCAT, node.attrs) and b.used_once(part) else (part,)

    parts = [piece for part in node.inputs for piece in pieces(part)]
    return b.concat(parts, node.attrs["axis"]) if len(node.inputs) < len(parts) <= 16 else None


def hoist_slice(b: Builder, node: Node) -> Node | None:
    """slice(f(x)) -> f(slice(x)), so that what is cut away is never computed or moved"""
    (x,), start = node.inputs, node.attrs["start"]
    cut = [axis for axis in range(x.rank) if node.shape[axis] != x.shape[axis]]

    def cropped(operand: Node) -> Node:
        inside = [axis in cut and operand.shape[axis] > 1 for axis in range(x.rank)]
        return b.crop(operand, np.where(inside, start, 0), np.where(inside, node.shape, operand.shape))

    if x.op == "tosa.TILE" and all(size in (1, whole) for size, whole in zip(x.inputs[0].shape, x.shape, strict=True)):
        return b.expand(cropped(x.inputs[0]), node.shape)
    pieces = b.users(x)
    if len(pieces) > _MOST_MOVED_PIECES or any(user.op != SLICE for user in pieces):
        return None
    if x.op == RESHAPE and len(cut) == 1:
        return _slice_before_reshape(b, node, cut[0])
    if sum(piece.size for piece in pieces) > x.size:
        return None
    if x.op == TRANSPOSE:
        inverse = np.argsort(x.attrs["perms"])
        piece = b.crop(x.inputs[0], np.take(start, inverse), np.take(node.shape, inverse))
        return b.like(x, piece) if len(pieces) <= _MOST_PIECES or moves_nothing(piece.shape, x.attrs["perms"]) else None
    if x.op == "tosa.CONV2D" and 3 in cut and x.inputs[1].is_constant and (cut == [3] or len(pieces) > 1):
        rows = [b.slice(operand, 0, start[3], start[3] + node.shape[3]) for operand in x.inputs[1:]]
        is_whole_blocks = len(pieces) == 1 or all(piece.shape[3] % 32 == 0 or piece.shape[3] > 64 for piece in pieces)
        return b.crop(b.like(x, x.inputs[0], *rows), (*start[:3], 0), node.shape) if is_whole_blocks else None
    if len(pieces) > 1:
        return None
    if kind_of(x) in (Kind.ELEMENTWISE, Kind.REDUCTION):
        return b.like(x, *map(cropped, x.inputs))
    if is_pointwise(x) and 3 not in cut:
        return b.like(x, cropped(x.inputs[0]), *x.inputs[1:])
    return None


def _slice_before_reshape(b: Builder, node: Node, axis: int) -> Node | None:
    (x,) = node.inputs
    (source,) = x.inputs
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    if outer not in _strides(source.shape):
        return None
    first, count = node.attrs["start"][axis] * inner, node.shape[axis] * inner
    start, size = [0] * source.rank, list(source.shape)
    for candidate in range(_strides(source.shape).index(outer), source.rank):
        unit = math.prod(source.shape[candidate + 1 :])
        start[candidate], first = divmod(first, unit)
        size[candidate] = max(count // unit, 1)
        if first == count % unit == 0:
            return b.reshape(b.crop(source, start, size), node.shape)
        if first + count > unit:
            break
    return None


def reshape_before_concat(b: Builder, node: Node) -> Node | None:
    """reshape(concat(heads, axis -2)) -> concat(heads, axis -1), where the reshape joins those two axes"""
    (x,) = node.inputs
    if x.op != CONCAT or not node.rank or not b.used_once(x):
        return None
    axis = x.attrs["axis"]
    if axis == x.rank - 1 or math.prod(x.shape[axis:]) != node.shape[-1]:
        return None
    return b.concat([b.reshape(part, (*node.shape[:-1], -1)) for part in x.inputs], -1)


def transpose_before_concat(b: Builder, node: Node) -> Node | None:
    """transpose(concat(parts)) -> concat(reshaped parts), where no part's elements change their order"""
    (x,), perms = node.inputs, node.attrs["perms"]
    if x.op != CONCAT or not b.used_once(x) or not all(moves_nothing(part.shape, perms) for part in x.inputs):
        return None
    if perms[-1] != x.rank - 1:
        return None  # Narrow pieces of the last axis are slower to write than a transpose.
    return b.concat([b.transpose(part, perms) for part in x.inputs], perms.index(x.attrs["axis"]))


def broadcast_for_tile(b: Builder, node: Node) -> Node | None:
    """f(x, tile(y)) -> f(x, y), where broadcasting repeats y anyway; a constant that repeats itself likewise"""
    for index, operand in enumerate(node.inputs):
        smaller = operand
        if operand.op == "tosa.TILE":
            source = operand.inputs[0]
            if all(size in (1, whole) for size, whole in zip(source.shape, operand.shape, strict=True)):
                smaller = source
        elif operand.is_constant:
            for axis, size in enumerate(operand.shape):
                if size > 1 and (smaller.value == smaller.value.take([0], axis)).all():
                    smaller = b.slice(smaller, axis, 0, 1)
        if smaller is not operand:
            return b.expand(b.like(node, *node.inputs[:index], smaller, *node.inputs[index + 1 :]), node.shape)
    return None


def is_2_of_4(weight: Node) -> bool:
    return weight.shape[-1] % 4 == 0 and bool(np.count_nonzero(weight.value.reshape(-1, 4), 1).max() <= 2)


def absorb_input_order(b: Builder, node: Node) -> Node | None:
    """linear(flatten(transpose(x))): the weights are reordered, so that the flattened axes can stay in theirs"""
    x, weight, bias = node.inputs
    moved = x.inputs[0] if x.op == RESHAPE else x
    if not is_pointwise(node) or moved.op != TRANSPOSE or x.size // x.shape[-1] not in _strides(moved.shape):
        return None
    rows = _strides(moved.shape).index(x.size // x.shape[-1])
    perms = moved.attrs["perms"]
    order = (*perms[:rows], *sorted(perms[rows:]))
    if order == perms or not (b.used_once(x) and b.used_once(moved)):
        return None
    columns = b.transpose(b.reshape(weight, (-1, *moved.shape[rows:])), (0, *(1 + np.argsort(perms[rows:]))))
    if b.target.capabilities.skips_zeros and is_2_of_4(weight) and not is_2_of_4(b.reshape(columns, weight.shape)):
        return None
    return b.like(node, b.reshape(b.transpose(moved.inputs[0], order), x.shape), b.reshape(columns, weight.shape), bias)


MERGING = [
    Rewrite(RESHAPE, merge_reshapes),
    Rewrite(TRANSPOSE, merge_transposes),
    Rewrite(TRANSPOSE, merge_transposes_over_reshape),
    Rewrite(SLICE, merge_slices),
    Rewrite(CONCAT, merge_concats),
]
# Simplified transposes hide the permutations that layout is chosen from, so this runs after it.
TIDYING = [*MERGING, Rewrite(TRANSPOSE, simplify_transpose)]


def rules(merging: list[Rewrite]) -> list[Rewrite]:
    """All of this module's rules, with `MERGING` or `TIDYING` among them."""
    return [
        Rewrite(ELEMENTWISE, broadcast_for_tile),
        Rewrite(ELEMENTWISE, sink_below_elementwise),
        Rewrite(SLICE, hoist_slice),
        *merging,
        Rewrite(RESHAPE, reshape_before_concat),
        Rewrite(TRANSPOSE, transpose_before_concat),
        Rewrite("tosa.CONV2D", absorb_input_order),
    ]

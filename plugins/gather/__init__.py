"""torch.gather"""

import math

import numpy as np

from armpipe import api

LIMIT = "At most 6 axes, and values and index each under 2 GiB."
MOST_CHOICES = 1024
U55_LIMIT = (
    f"A computed index makes it a one-hot product, which must be small: at most {MOST_CHOICES:,} choices, "
    "or a grid of them."
)
U85_LIMIT = (
    "It is a DMA of whole int8, int16 or int32 elements, by int32 indices within the axis. "
    "One transfer takes 65,535 lines of 65,535 indices, and more take several."
)


def lower_gather(b: api.Builder, x: api.Node, dim: int, index: api.Node) -> api.Node:
    """Each line along `dim` is one batch of a GATHER: [N,K] is gathered as [N,K,1], and [N,K,C] as [N*C,K,1].

    Axes over which the index only repeats are GATHER's channels, so that whole rows move at once.
    """
    shape = index.shape
    x, index = b.reshape(x, x.shape or [1]), b.reshape(index, shape or [1])
    dim %= x.rank
    x = b.crop(x, [0] * x.rank, [x.shape[dim] if axis == dim else size for axis, size in enumerate(index.shape)])
    repeated = [axis for axis in range(x.rank) if axis != dim and repeats_along(index, axis)]
    batch = [axis for axis in range(x.rank) if axis != dim and axis not in repeated]
    order = [*batch, dim, *repeated]
    count = math.prod(x.shape[axis] for axis in batch)

    values = b.reshape(b.transpose(x, order), (count, x.shape[dim], -1))
    rows = b.reshape(b.transpose(without_repeats(b, index, repeated), order), (count, -1))
    gathered = b.reshape(b.gather(values, rows), [index.shape[axis] for axis in order])
    return b.reshape(b.transpose(gathered, np.argsort(order)), shape)


def repeats_along(index: api.Node, axis: int) -> bool:
    if index.is_constant:
        return bool((index.value == index.value.take([0], axis)).all())
    return (index.inputs[0] if index.op == "tosa.TILE" else index).shape[axis] == 1


def without_repeats(b: api.Builder, index: api.Node, axes: list[int]) -> api.Node:
    shape = [1 if axis in axes else size for axis, size in enumerate(index.shape)]
    if index.op == "tosa.TILE":
        return b.tile(index.inputs[0], np.floor_divide(shape, index.inputs[0].shape))
    return b.crop(index, [0] * index.rank, shape)


def too_large(x: api.Node, index: api.Node) -> str | None:
    fits = x.rank <= 6 and all(operand.size * operand.dtype.bits // 8 < 2**31 for operand in (x, index))
    return None if fits else f"{list(x.shape)} at {list(index.shape)} is too large for an NPU. {LIMIT}"


def too_many_choices(x: api.Node, dim: int, index: api.Node) -> str | None:
    fits = (
        index.is_constant or not x.rank or x.shape[dim] <= MOST_CHOICES or (x.shape[dim] % 4 == 0 and not x.is_constant)
    )
    return None if fits else f"its index is computed at run time, among {x.shape[dim]} choices; the U85 can look it up"


def index_outside(x: api.Node, dim: int, index: api.Node) -> str | None:
    """The U85 stops with a fault at an index past DMA0_IDX_MAX."""
    size = x.shape[dim] if x.rank else 1
    is_outside = index.is_constant and index.size and not 0 <= index.value.min() <= index.value.max() < size
    return f"a constant index lies outside an axis of {size}" if is_outside else None


@api.hookimpl
def armpipe_visitors() -> list[api.Visitor]:
    return [api.Visitor("aten.gather", lower_gather)]


@api.hookimpl
def armpipe_support_checks() -> list[api.SupportCheck]:
    return [
        api.SupportCheck("aten.gather", too_large, targets=(api.ETHOS_U,), limit=LIMIT),
        api.SupportCheck("aten.gather", index_outside, targets=(api.U85,), limit=U85_LIMIT),
        api.SupportCheck("aten.gather", too_many_choices, targets=(api.U55, api.U65), limit=U55_LIMIT),
    ]

"""Operators that give a tensor another shape or order of axes"""

import math
from functools import partial

from armpipe import api


def lower_view(b: api.Builder, x: api.Node, size: list[int]) -> api.Node:
    return b.reshape(x, size)


def lower_reshape(b: api.Builder, x: api.Node, shape: list[int]) -> api.Node:
    return b.reshape(x, shape)


def lower_reshape_as(b: api.Builder, x: api.Node, other: api.Node) -> api.Node:
    return b.reshape(x, other.shape)


def lower_flatten(b: api.Builder, x: api.Node, start_dim: int, end_dim: int) -> api.Node:
    shape = x.shape or (1,)
    first, stop = start_dim % len(shape), end_dim % len(shape) + 1
    return b.reshape(x, (*shape[:first], math.prod(shape[first:stop]), *shape[stop:]))


def lower_unflatten(b: api.Builder, x: api.Node, dim: int, sizes: list[int]) -> api.Node:
    dim %= x.rank
    return b.reshape(x, (*x.shape[:dim], *sizes, *x.shape[dim + 1 :]))


def lower_squeeze(b: api.Builder, x: api.Node, dim: int | list[int] | None = None) -> api.Node:
    named = range(x.rank) if dim is None else api.per_axis(dim, 1)
    axes = {axis % max(x.rank, 1) for axis in named}
    return b.reshape(x, [size for axis, size in enumerate(x.shape) if size != 1 or axis not in axes])


def lower_unsqueeze(b: api.Builder, x: api.Node, dim: int) -> api.Node:
    dim %= x.rank + 1
    return b.reshape(x, (*x.shape[:dim], 1, *x.shape[dim:]))


def lower_permute(b: api.Builder, x: api.Node, dims: list[int]) -> api.Node:
    return b.transpose(x, dims)


def lower_transpose(b: api.Builder, x: api.Node, dim0: int = 0, dim1: int = -1) -> api.Node:
    order = list(range(x.rank))
    if order:
        order[dim0], order[dim1] = order[dim1], order[dim0]
    return b.transpose(x, order)


def lower_swapaxes(b: api.Builder, x: api.Node, axis0: int, axis1: int) -> api.Node:
    return lower_transpose(b, x, axis0, axis1)


def lower_reversed_axes(b: api.Builder, x: api.Node) -> api.Node:
    return b.transpose(x, reversed(range(x.rank)))


def lower_movedim(b: api.Builder, x: api.Node, source: int | list[int], destination: int | list[int]) -> api.Node:
    if not x.rank:
        return x
    pairs = zip(api.per_axis(destination, 1), api.per_axis(source, 1), strict=True)
    moved = {place % x.rank: axis % x.rank for place, axis in pairs}
    others = (axis for axis in range(x.rank) if axis not in moved.values())
    return b.transpose(x, [moved[place] if place in moved else next(others) for place in range(x.rank)])


def lower_expand_as(b: api.Builder, x: api.Node, other: api.Node) -> api.Node:
    return b.expand(x, other.shape)


def lower_expand(b: api.Builder, x: api.Node, size: list[int]) -> api.Node:
    return b.expand(x, size)


def lower_repeat(b: api.Builder, x: api.Node, repeats: list[int]) -> api.Node:
    return b.tile(x, repeats)


@api.hookimpl
def armpipe_visitors() -> list[api.Visitor]:
    return [
        api.Visitor(api.aten("view.default view_copy.default _unsafe_view"), lower_view),
        api.Visitor("aten.reshape", lower_reshape),
        api.Visitor(api.aten("reshape_as view_as"), lower_reshape_as),
        api.Visitor("aten.flatten", lower_flatten),
        api.Visitor("aten.unflatten", lower_unflatten),
        api.Visitor(api.aten("squeeze squeeze_copy"), lower_squeeze),
        api.Visitor(api.aten("unsqueeze unsqueeze_copy"), lower_unsqueeze),
        api.Visitor(api.aten("permute permute_copy"), lower_permute),
        api.Visitor(api.aten("transpose transpose_copy t t_copy swapdims"), lower_transpose),
        api.Visitor("aten.swapaxes", lower_swapaxes),
        api.Visitor("aten.mT", partial(lower_transpose, dim0=-2)),
        api.Visitor("aten.numpy_T", lower_reversed_axes),
        api.Visitor(api.aten("movedim moveaxis"), lower_movedim),
        api.Visitor(api.aten("expand expand_copy broadcast_to"), lower_expand),
        api.Visitor("aten.expand_as", lower_expand_as),
        api.Visitor("aten.repeat", lower_repeat),
    ]

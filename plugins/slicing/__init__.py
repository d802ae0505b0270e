"""Cutting tensors apart and joining them"""

import itertools

from armpipe import api


def lower_slice(b: api.Builder, x: api.Node, dim: int, start: int | None, end: int | None, step: int) -> api.Node:
    return b.slice(x, dim, start, end, step)


def lower_select(b: api.Builder, x: api.Node, dim: int, index: int) -> api.Node:
    return b.take(x, dim, index)


def lower_unbind(b: api.Builder, x: api.Node, dim: int) -> list[api.Node]:
    return [b.take(x, dim, index) for index in range(x.shape[dim])]


def lower_split_with_sizes(b: api.Builder, x: api.Node, split_sizes: list[int], dim: int) -> list[api.Node]:
    return [b.slice(x, dim, *ends) for ends in itertools.pairwise([0, *itertools.accumulate(split_sizes)])]


def lower_split(b: api.Builder, x: api.Node, split_size: int | list[int], dim: int) -> list[api.Node]:
    sizes = split_size if isinstance(split_size, list) else [split_size] * -(-x.shape[dim] // split_size)
    return lower_split_with_sizes(b, x, sizes, dim)


def lower_chunk(b: api.Builder, x: api.Node, chunks: int, dim: int) -> list[api.Node]:
    return lower_split(b, x, -(-x.shape[dim] // chunks), dim)


def lower_cat(b: api.Builder, tensors: list[api.Node], dim: int) -> api.Node:
    return b.concat(tensors, dim)


def lower_stack(b: api.Builder, tensors: list[api.Node], dim: int) -> api.Node:
    return b.concat([b.aten("unsqueeze", tensor, dim) for tensor in tensors], dim)


@api.hookimpl
def armpipe_visitors() -> list[api.Visitor]:
    return [
        api.Visitor(api.aten("slice slice_copy"), lower_slice),
        api.Visitor(api.aten("select select_copy"), lower_select),
        api.Visitor(api.aten("unbind unbind_copy"), lower_unbind),
        api.Visitor(api.aten("split_with_sizes split_with_sizes_copy"), lower_split_with_sizes),
        api.Visitor(api.aten("split split_copy"), lower_split),
        api.Visitor("aten.chunk", lower_chunk),
        api.Visitor(api.aten("cat concat concatenate"), lower_cat),
        api.Visitor("aten.stack", lower_stack),
    ]

"""Cutting tensors apart and joining them"""

import itertools

import numpy as np

from armpipe import api


def lower_slice(b: api.Builder, x: api.Node, dim: int, start: int | None, end: int | None, step: int) -> api.Node:
    return b.slice(x, dim, start, end, step)


def lower_narrow(b: api.Builder, x: api.Node, dim: int, start: int, length: int) -> api.Node:
    return b.slice(b.slice(x, dim, start), dim, 0, length)


def lower_slice_scatter(
    b: api.Builder, x: api.Node, src: api.Node, dim: int, start: int | None, end: int | None, step: int
) -> api.Node:
    src, size = b.cast(src, x.dtype), x.shape[dim]
    taken = range(size)[start:end:step]
    if step == 1:
        return b.concat([b.slice(x, dim, 0, taken.start), src, b.slice(x, dim, taken.start + len(taken))], dim)
    sources = np.arange(size)
    sources[start:end:step] = size + np.arange(len(taken))
    return b.take(b.concat([x, src], dim), dim, sources)


def lower_select_scatter(b: api.Builder, x: api.Node, src: api.Node, dim: int, index: int) -> api.Node:
    index %= x.shape[dim]
    return lower_slice_scatter(b, x, b.aten("unsqueeze", src, dim), dim, index, index + 1, 1)


def lower_select(b: api.Builder, x: api.Node, dim: int, index: int) -> api.Node:
    return b.take(x, dim, index)


def lower_unbind(b: api.Builder, x: api.Node, dim: int) -> list[api.Node]:
    return [b.take(x, dim, index) for index in range(x.shape[dim])]


def lower_split_with_sizes(b: api.Builder, x: api.Node, split_sizes: list[int], dim: int) -> list[api.Node]:
    return [b.slice(x, dim, *ends) for ends in itertools.pairwise([0, *itertools.accumulate(split_sizes)])]


def lower_split(b: api.Builder, x: api.Node, split_size: int | list[int], dim: int) -> list[api.Node]:
    sizes = split_size if isinstance(split_size, list) else [split_size] * -(-x.shape[dim] // max(split_size, 1))
    return lower_split_with_sizes(b, x, sizes or [0], dim)


def lower_chunk(b: api.Builder, x: api.Node, chunks: int, dim: int) -> list[api.Node]:
    return lower_split(b, x, -(-x.shape[dim] // chunks), dim) if x.shape[dim] else [x] * chunks


def lower_cat(b: api.Builder, tensors: list[api.Node], dim: int) -> api.Node:
    return b.concat(tensors, dim)


def lower_stack(b: api.Builder, tensors: list[api.Node], dim: int) -> api.Node:
    return b.concat([b.aten("unsqueeze", tensor, dim) for tensor in tensors], dim)


@api.hookimpl
def armpipe_visitors() -> list[api.Visitor]:
    return [
        api.Visitor(api.aten("slice slice_copy"), lower_slice),
        api.Visitor(api.aten("narrow.default narrow_copy"), lower_narrow),
        api.Visitor("aten.slice_scatter", lower_slice_scatter),
        api.Visitor("aten.select_scatter", lower_select_scatter),
        api.Visitor(api.aten("select select_copy"), lower_select),
        api.Visitor(api.aten("unbind unbind_copy"), lower_unbind),
        api.Visitor(api.aten("split_with_sizes split_with_sizes_copy"), lower_split_with_sizes),
        api.Visitor(api.aten("split split_copy"), lower_split),
        api.Visitor("aten.chunk", lower_chunk),
        api.Visitor(api.aten("cat concat concatenate"), lower_cat),
        api.Visitor("aten.stack", lower_stack),
    ]

"""Sums and means"""

from armpipe import api


def lower_sum(
    b: api.Builder, x: api.Node, dim: list[int] | None = None, keepdim: bool = False, dtype: api.DType | None = None
) -> api.Node:
    return b.reduce("SUM", b.cast(x, dtype or x.dtype), dim, keepdim)


def lower_mean(
    b: api.Builder, x: api.Node, dim: list[int] | None = None, keepdim: bool = False, dtype: api.DType | None = None
) -> api.Node:
    return b.mean(b.cast(x, dtype or x.dtype), dim, keepdim)


@api.hookimpl
def armpipe_visitors() -> list[api.Visitor]:
    return [api.Visitor("aten.sum", lower_sum), api.Visitor("aten.mean", lower_mean)]

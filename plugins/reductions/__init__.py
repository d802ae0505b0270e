"""Sums, products, means, variances and norms"""

import math
from functools import partial

from armpipe import api

from .products import sum_of_products

Axes = int | list[int] | None
FP32 = api.DType.FP32


def lower_sum(
    b: api.Builder, x: api.Node, dim: Axes = None, keepdim: bool = False, dtype: api.DType | None = None
) -> api.Node:
    x = b.cast(x, dtype or x.dtype)
    return b.reduce("SUM", b.cast(x, FP32) if x.dtype.is_float else x, dim, keepdim)


def lower_mean(
    b: api.Builder, x: api.Node, dim: Axes = None, keepdim: bool = False, dtype: api.DType | None = None
) -> api.Node:
    return b.mean(b.cast(x, dtype or x.dtype), dim, keepdim)


def lower_prod(
    b: api.Builder, x: api.Node, dim: int | None = None, keepdim: bool = False, dtype: api.DType | None = None
) -> api.Node:
    x = b.cast(x, dtype or (x.dtype if x.dtype.is_float else api.DType.INT32))
    if x.dtype.is_float and not b.target.quantised:
        return b.reduce("PRODUCT", x, dim, keepdim)
    for axis in range(x.rank) if dim is None or not x.rank else [dim]:
        while half := x.shape[axis] // 2:  # Integers have no such reduction, so halves are multiplied.
            product = b.mul(b.slice(x, axis, 0, half), b.slice(x, axis, half, 2 * half))
            x = b.concat([b.precise(product), b.slice(x, axis, 2 * half)], axis)
    return b.reduce("MAX", x, dim, keepdim) if x.size else b.add(b.reduce("SUM", x, dim, keepdim), 1)


def lower_truth(b: api.Builder, x: api.Node, dim: Axes = None, keepdim: bool = False, *, how: str) -> api.Node:
    truth = b.cast(x, api.DType.BOOL)
    return truth if dim == [] else b.reduce(how, truth, dim, keepdim)


def lower_variance(
    b: api.Builder,
    x: api.Node,
    dim: Axes = None,
    unbiased: bool = True,
    correction: float | None = None,
    keepdim: bool = False,
    *,
    root: bool,
    with_mean: bool,
) -> api.Node | list[api.Node]:
    x = b.cast(x, FP32)
    mean = b.mean(x, dim)
    centred = b.sub(x, mean)
    squares = b.reduce("SUM", b.mul(centred, centred), dim, keepdim)
    freedom = x.size // max(mean.size, 1) - (unbiased if correction is None else correction)
    variance = b.mul(squares, 1 / freedom if freedom > 0 else math.inf)
    spread = b.aten("sqrt", variance) if root else variance
    return [spread, b.reshape(mean, spread.shape)] if with_mean else spread


def lower_vector_norm(
    b: api.Builder, x: api.Node, ord: float, dim: Axes, keepdim: bool, dtype: api.DType | None
) -> api.Node:
    x = b.cast(x, FP32)
    if ord == 0:
        return b.reduce("SUM", b.cast(x, api.DType.BOOL), dim, keepdim)
    if math.isinf(ord):
        return b.reduce("MAX" if ord > 0 else "MIN", b.op("ABS", x), dim, keepdim)
    powers = b.aten("pow", x if ord == 2 else b.op("ABS", x), ord)
    norm: api.Node = b.aten("pow", b.reduce("SUM", powers, dim, keepdim), 1 / ord)
    return norm


def lower_cdist(b: api.Builder, x1: api.Node, x2: api.Node, p: float, compute_mode: int | None) -> api.Node:
    gaps = b.sub(b.aten("unsqueeze", x1, -2), b.aten("unsqueeze", x2, -3))
    return lower_vector_norm(b, gaps, p, -1, keepdim=False, dtype=None)


def lower_logsumexp(b: api.Builder, x: api.Node, dim: Axes, keepdim: bool) -> api.Node:
    x = b.cast(x, FP32)
    peak = b.reduce("MAX", x, dim)
    peak = peak if b.target.quantised else b.clamp(peak, *FP32.limits)
    total = b.reduce("SUM", b.precise(b.op("EXP", b.sub(x, peak))), dim, keepdim)
    return b.add(b.op("LOG", total), b.reshape(peak, total.shape))


@api.hookimpl
def armpipe_rewrites() -> list[api.Rewrite]:
    return [api.Rewrite("tosa.REDUCE_SUM", sum_of_products, targets=(api.QUANTISED,), priority=400)]


@api.hookimpl
def armpipe_visitors() -> list[api.Visitor]:
    return [
        api.Visitor("aten.sum", lower_sum),
        api.Visitor("aten.mean", lower_mean),
        api.Visitor("aten.prod", lower_prod),
        *(api.Visitor(f"aten.{name}", partial(lower_truth, how=name.upper())) for name in ("any", "all")),
        *(
            api.Visitor(
                f"aten.{name}", partial(lower_variance, root="std" in name, with_mean="mean" in name), types=api.FLOATS
            )
            for name in ("var", "std", "var_mean", "std_mean")
        ),
        api.Visitor("aten.linalg_vector_norm", lower_vector_norm, types=api.FLOATS),
        api.Visitor(api.aten("cdist _cdist_forward"), lower_cdist, types=api.FLOATS),
        api.Visitor("aten.logsumexp", lower_logsumexp),
    ]

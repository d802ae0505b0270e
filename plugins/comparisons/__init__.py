"""Comparisons, and choosing elements by them"""

import math
from functools import partial

from armpipe import api

from .masks import masked_rows
from .thresholds import compare_integers


def lower_compare(b: api.Builder, x: api.Node, other: api.Operand, *, name: str, swap: bool = False) -> api.Node:
    first, second = (other, x) if swap else (x, other)
    return compare_integers(b, name, first, second) or b.elementwise(name, first, second)


def lower_extreme(b: api.Builder, x: api.Node, other: api.Operand, *, name: str) -> api.Node:
    return b.elementwise(name, x, other)


def lower_ne(b: api.Builder, x: api.Node, other: api.Operand) -> api.Node:
    return b.logical_not(lower_compare(b, x, other, name="EQUAL"))


def can_be_special(b: api.Builder, x: api.Node) -> bool:
    """Integers hold no NaN and no infinity, whether or not they stand for real numbers."""
    return x.dtype.is_float and not b.target.quantised


def lower_isnan(b: api.Builder, x: api.Node) -> api.Node:
    if can_be_special(b, x):
        return lower_ne(b, x, x)
    return b.expand(rows, x.shape) if (rows := masked_rows(b, x)) else b.full(x.shape, False, api.DType.BOOL)


def lower_isinf(b: api.Builder, x: api.Node) -> api.Node:
    return b.equal(b.op("ABS", x), math.inf) if can_be_special(b, x) else b.full(x.shape, False, api.DType.BOOL)


def lower_isfinite(b: api.Builder, x: api.Node) -> api.Node:
    return b.greater(math.inf, b.op("ABS", x)) if can_be_special(b, x) else b.full(x.shape, True, api.DType.BOOL)


def lower_nan_to_num(
    b: api.Builder, x: api.Node, nan: float | None, posinf: float | None, neginf: float | None
) -> api.Node:
    if not can_be_special(b, x):
        return b.select(rows, nan or 0.0, x) if (rows := masked_rows(b, x)) else x
    lowest, highest = x.dtype.limits
    x = b.select(b.equal(x, x), x, nan or 0)
    x = b.select(b.equal(x, math.inf), highest if posinf is None else posinf, x)
    return b.select(b.equal(x, -math.inf), lowest if neginf is None else neginf, x)


def lower_ignoring_nan(b: api.Builder, x: api.Node, other: api.Node, *, name: str) -> api.Node:
    result = b.elementwise(name, x, other)
    return b.select(lower_isnan(b, x), other, b.select(lower_isnan(b, other), x, result))


def lower_where(b: api.Builder, condition: api.Node, x: api.Operand, other: api.Operand) -> api.Node:
    return b.select(condition, x, other)


def lower_masked_fill(b: api.Builder, x: api.Node, mask: api.Node, value: api.Operand) -> api.Node:
    return b.select(mask, b.cast(value, x.dtype), x)


@api.hookimpl
def armpipe_visitors() -> list[api.Visitor]:
    return [
        api.Visitor("aten.eq", partial(lower_compare, name="EQUAL")),
        api.Visitor(api.aten("ne not_equal"), lower_ne),
        api.Visitor(api.aten("gt greater"), partial(lower_compare, name="GREATER")),
        api.Visitor(api.aten("ge greater_equal"), partial(lower_compare, name="GREATER_EQUAL")),
        api.Visitor(api.aten("lt less"), partial(lower_compare, name="GREATER", swap=True)),
        api.Visitor(api.aten("le less_equal"), partial(lower_compare, name="GREATER_EQUAL", swap=True)),
        api.Visitor(api.aten("maximum max.other"), partial(lower_extreme, name="MAXIMUM")),
        api.Visitor(api.aten("minimum min.other"), partial(lower_extreme, name="MINIMUM")),
        api.Visitor("aten.fmax", partial(lower_ignoring_nan, name="MAXIMUM")),
        api.Visitor("aten.fmin", partial(lower_ignoring_nan, name="MINIMUM")),
        api.Visitor("aten.isnan", lower_isnan),
        api.Visitor("aten.isinf", lower_isinf),
        api.Visitor("aten.isfinite", lower_isfinite),
        api.Visitor("aten.nan_to_num", lower_nan_to_num),
        api.Visitor("aten.where", lower_where),
        api.Visitor("aten.masked_fill", lower_masked_fill),
    ]

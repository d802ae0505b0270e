"""Scaled dot-product attention, with masks and grouped queries"""

import math

import numpy as np

from armpipe import api

LOWEST = -3e4  # Finite, so that a row with every key masked gives no NaN, and within the range of float16.


def lower_attention(
    b: api.Builder,
    query: api.Node,
    key: api.Node,
    value: api.Node,
    attn_mask: api.Node | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> api.Node:
    """The weights are divided by their sum after they meet the values: fewer elements, and more bits for each."""
    if dropout_p:
        raise api.ArmpipeError("attention has dropout switched on; call model.eval() before torch.export.export")
    if is_causal:
        attn_mask = b.const(np.tri(query.shape[-2], key.shape[-2]), api.DType.BOOL)
    scores = grouped_product(b, query, b.move_axis(key, -1, -2), enable_gqa)
    scores = b.mul(scores, query.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask is None:
        sees_any: api.Operand = 1.0
    elif attn_mask.dtype is api.DType.BOOL:
        scores = b.add(scores, b.select(attn_mask, b.const(0, scores.dtype), LOWEST))
        sees_any = b.cast(b.reduce("ANY", attn_mask, -1), scores.dtype)
    else:
        scores = b.add(scores, b.clamp(attn_mask, scores.dtype.limits[0]))
        sees_any = (
            1.0 if b.target.quantised else b.cast(b.greater(b.reduce("MAX", attn_mask, -1), -math.inf), scores.dtype)
        )
    weights = b.op("EXP", b.below_peak(scores, -1))
    shares = b.div(sees_any, b.reduce("SUM", weights, -1))
    return b.mul(grouped_product(b, weights, value, enable_gqa), shares)


def grouped_product(b: api.Builder, x: api.Node, y: api.Node, grouped: bool) -> api.Node:
    """x @ y, where several heads of x may share one of y. They are then more rows for that head."""
    if not grouped:
        return b.matmul(x, y)
    product = b.matmul(b.reshape(x, (*x.shape[:-3], y.shape[-3], -1, x.shape[-1])), y)
    return b.reshape(product, (*product.shape[:-3], *x.shape[-3:-1], -1))


@api.hookimpl
def armpipe_visitors() -> list[api.Visitor]:
    return [api.Visitor("aten.scaled_dot_product_attention", lower_attention, types=api.FLOATS)]

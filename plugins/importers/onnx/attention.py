"""Attention. Its rarer forms are left to the standard's definition of it."""

from typing import Any

import numpy as np

from armpipe.api import Aten, Node

from .shared import BOOL, Table


def attention(
    g: Aten,
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None = None,
    past_key: Node | None = None,
    past_value: Node | None = None,
    lengths: Node | None = None,
    *,
    outputs: list[bool],
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0,
    qk_matmul_output_mode: int = 0,
    softmax_precision: int = 0,
) -> Any:
    def heads(x: Node, count: int) -> Node:
        return g.transpose(g.reshape(x, [*x.shape[:2], count, -1]), 1, 2) if x.rank == 3 else x

    queries, keys, values = heads(query, q_num_heads), heads(key, kv_num_heads), heads(value, kv_num_heads)
    if past_key and past_value:
        keys, values = g.cat([past_key, keys], 2), g.cat([past_value, values], 2)
    if softcap or lengths or any(outputs[3:]) or (mask and mask.shape[-1] != keys.shape[2]):
        return NotImplemented
    if is_causal:
        earlier = g.const(np.tri(queries.shape[2], keys.shape[2], past_key.shape[2] if past_key else 0, dtype=bool))
        if mask and mask.dtype is not BOOL:
            mask = g.where(earlier, mask, g.const(-np.inf, mask.dtype))
        else:
            mask = g.logical_and(earlier, mask) if mask else earlier
    is_grouped = queries.shape[1] != keys.shape[1]
    y = g.scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=is_grouped)
    return [g.reshape(g.transpose(y, 1, 2), [*query.shape[:2], -1]) if query.rank == 3 else y, keys, values]


TABLE: Table = {"Attention": attention}

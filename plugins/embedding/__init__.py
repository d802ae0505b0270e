"""Embedding tables"""

import numpy as np

from armpipe import api


def lower_embedding(b: api.Builder, weight: api.Node, indices: api.Node, **_: object) -> api.Node:
    """A quantised table gets a scale for each row, since one large row would otherwise coarsen them all."""
    if not (b.target.quantised and weight.is_constant and weight.dtype.is_float):
        return b.take(weight, 0, indices)
    sizes = np.abs(weight.value).max(1, keepdims=True)
    if sizes.max() <= 2 * np.median(sizes):
        return b.take(weight, 0, indices)
    sizes = np.ceil(sizes / sizes.max() * 255).clip(1) / 255 * sizes.max()  # Exact in 8 bits.
    return b.mul(b.take(b.const(weight.value / sizes), 0, indices), b.take(b.const(sizes), 0, indices))


def index_is_computed(indices: api.Node) -> str | None:
    return None if indices.is_constant else "this NPU cannot look up an index that is computed at run time; the U85 can"


@api.hookimpl
def armpipe_visitors() -> list[api.Visitor]:
    return [api.Visitor("aten.embedding", lower_embedding)]


@api.hookimpl
def armpipe_support_checks() -> list[api.SupportCheck]:
    limit = "The indices must be constants."
    return [api.SupportCheck("aten.embedding", index_is_computed, targets=(api.U55, api.U65), limit=limit)]

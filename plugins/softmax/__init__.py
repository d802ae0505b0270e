"""Softmax and its logarithm"""

from armpipe import api


def lower_softmax(b: api.Builder, x: api.Node, dim: int, dtype: api.DType | None = None, **_: object) -> api.Node:
    rows = b.reshape(b.cast(x, dtype or x.dtype), x.shape or [1])
    weights = b.op("EXP", b.below_peak(rows, dim))
    return b.reshape(b.div(weights, b.reduce("SUM", weights, dim)), x.shape)


def lower_log_softmax(b: api.Builder, x: api.Node, dim: int, dtype: api.DType | None = None, **_: object) -> api.Node:
    x = b.cast(x, dtype or x.dtype)
    shifted = b.sub(x, b.reduce("MAX", x, dim))
    return b.sub(shifted, b.op("LOG", b.reduce("SUM", b.precise(b.op("EXP", shifted)), dim)))


@api.hookimpl
def armpipe_visitors() -> list[api.Visitor]:
    return [
        api.Visitor(api.aten("softmax _softmax"), lower_softmax),
        api.Visitor(api.aten("log_softmax _log_softmax"), lower_log_softmax),
    ]

"""Batch, layer, RMS, group and instance norm"""

import math
from collections.abc import Iterable

import numpy as np

from armpipe import api

Optional = api.Node | None


def normalised(b: api.Builder, x: api.Node, axes: Iterable[int], eps: float, *, centre: bool = True) -> api.Node:
    """The core keeps the sums, and the arithmetic around them, in 16 or 32 bits."""
    axes, dtype = list(axes), x.dtype
    x = b.cast(x, api.DType.FP32)
    if centre:
        x = b.sub(x, b.mean(x, axes))
    return b.cast(b.mul(x, b.op("RSQRT", b.add(b.mean(b.mul(x, x), axes), eps))), dtype)


def affine(b: api.Builder, x: api.Node, weight: Optional, bias: Optional) -> api.Node:
    x = b.mul(x, weight) if weight else x
    return b.add(x, bias) if bias else x


def on_channels(b: api.Builder, x: api.Node, *vectors: Optional) -> list[Optional]:
    return [vector and b.reshape(vector, (-1, *(1,) * (x.rank - 2))) for vector in vectors]


def lower_batch_norm(
    b: api.Builder,
    x: api.Node,
    weight: Optional,
    bias: Optional,
    running_mean: Optional,
    running_var: Optional,
    eps: float,
    training: bool = False,
    **_: object,
) -> api.Node:
    mean, variance, weight, bias = on_channels(b, x, running_mean, running_var, weight, bias)
    if mean is None or variance is None:
        return affine(b, normalised(b, x, [0, *range(2, x.rank)], eps), weight, bias)
    if training:
        raise api.ArmpipeError("a batch norm is in training mode; call model.eval() before torch.export.export")
    factor = affine(b, b.op("RSQRT", b.add(b.cast(variance, api.DType.FP32), eps)), weight, None)
    return affine(b, x, factor, b.sub(bias or 0.0, b.mul(mean, factor)))


def lower_layer_norm(
    b: api.Builder, x: api.Node, normalized_shape: list[int], weight: Optional, bias: Optional, eps: float
) -> api.Node:
    return affine(b, normalised(b, x, range(-len(normalized_shape), 0), eps), weight, bias)


def lower_rms_norm(
    b: api.Builder, x: api.Node, normalized_shape: list[int], weight: Optional, eps: float | None
) -> api.Node:
    eps = float(np.finfo(np.float32).eps) if eps is None else eps
    return affine(b, normalised(b, x, range(-len(normalized_shape), 0), eps, centre=False), weight, None)


def lower_group_norm(
    b: api.Builder, x: api.Node, num_groups: int, weight: Optional, bias: Optional, eps: float
) -> api.Node:
    groups = b.reshape(x, (x.shape[0], num_groups, math.prod(x.shape[1:]) // num_groups))
    return affine(b, b.reshape(normalised(b, groups, [2], eps), x.shape), *on_channels(b, x, weight, bias))


def lower_instance_norm(
    b: api.Builder,
    x: api.Node,
    weight: Optional,
    bias: Optional,
    running_mean: Optional,
    running_var: Optional,
    use_input_stats: bool,
    eps: float,
    **_: object,
) -> api.Node:
    if not use_input_stats:
        return lower_batch_norm(b, x, weight, bias, running_mean, running_var, eps)
    return affine(b, normalised(b, x, range(2, x.rank), eps), *on_channels(b, x, weight, bias))


@api.hookimpl
def armpipe_visitors() -> list[api.Visitor]:
    return [
        api.Visitor("aten.batch_norm", lower_batch_norm, types=api.FLOATS),
        api.Visitor("aten.layer_norm", lower_layer_norm, types=api.FLOATS),
        api.Visitor("aten.rms_norm", lower_rms_norm, types=api.FLOATS),
        api.Visitor("aten.group_norm", lower_group_norm, types=api.FLOATS),
        api.Visitor("aten.instance_norm", lower_instance_norm, types=api.FLOATS),
    ]

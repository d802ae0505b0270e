"""Normalisations."""

from functools import reduce
from typing import Any

from armpipe import api
from armpipe.api import Aten, Node

from .shared import Table, along, padded


def batch_norm(
    g: Aten,
    x: Node,
    *parameters: Node,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Node:
    if training_mode or not spatial:
        raise api.ArmpipeError(
            "it is in training mode, or has statistics for each cell; export the model for inference"
        )
    scale, bias, mean, variance = (along(g, g.cast(each, x.dtype), 1, max(x.rank, 2)) for each in parameters)
    gain = g.div(scale, g.sqrt(g.add(variance, epsilon)))
    return g.reshape(g.add(g.mul(x, gain), g.sub(bias, g.mul(mean, gain))), x.shape)


def layer_norm(
    g: Aten,
    x: Node,
    scale: Node,
    bias: Node | None = None,
    *,
    outputs: list[bool],
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Node]:
    shape, axes = x.shape[axis:], list(range(axis % x.rank, x.rank))
    if all(each is None or each.shape == shape for each in (scale, bias)):
        y = g.layer_norm(x, shape, scale, bias, epsilon)
    else:
        y = g.add(g.mul(g.layer_norm(x, shape, None, None, epsilon), scale), bias or 0)
    if not any(outputs[1:]):
        return [y]
    mean = g.mean(x, axes, True)
    return [y, mean, g.rsqrt(g.add(g.mean(g.square(g.sub(x, mean)), axes, True), epsilon))]


def rms_norm(g: Aten, x: Node, scale: Node, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Node:
    if scale.shape == x.shape[axis:]:
        return g.rms_norm(x, scale.shape, scale, epsilon)
    return g.mul(g.rms_norm(x, x.shape[axis:], None, epsilon), scale)


def skip_layer_norm(
    g: Aten, x: Node, skip: Node, scale: Node, shift: Any = None, bias: Any = None, *, epsilon: float = 1e-12
) -> list[Node | None]:
    total = reduce(g.add, filter(None, (bias, skip)), x)
    return [g.layer_norm(total, x.shape[-1:], scale, shift, epsilon), None, None, total]


def group_norm(
    g: Aten, x: Node, scale: Node, bias: Node, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Node:
    """Opset 18 has a scale and a bias for each group, and later ones for each channel."""
    scale, bias = (g.reshape(g.expand(g.unsqueeze(y, 1), [-1, x.shape[1] // y.size]), [-1]) for y in (scale, bias))
    return g.group_norm(x, num_groups, scale, bias, epsilon)


def lp_normalise(g: Aten, x: Node, *, axis: int = -1, p: int = 2) -> Node:
    return g.div(x, g.clamp_min(g.linalg_vector_norm(x, p, [axis], True), 1e-30))  # Zeros stay zeros.


def local_response(g: Aten, x: Node, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1) -> Node:
    squares = padded(g, g.mul(x, x), [((size - 1) // 2, size // 2), *[(0, 0)] * (x.rank - 2)])
    total = reduce(g.add, (g.narrow(squares, 1, start, x.shape[1]) for start in range(size)))
    return g.mul(x, g.pow(g.add(g.mul(total, alpha / size), bias), -beta))


TABLE: Table = {
    "BatchNormalization": batch_norm,
    "GroupNormalization": group_norm,
    "InstanceNormalization": lambda g, x, scale, bias, *, epsilon=1e-5: g.group_norm(
        x, x.shape[1], scale, bias, epsilon
    ),
    "LRN": local_response,
    "LayerNormalization": layer_norm,
    "LpNormalization": lp_normalise,
    "RMSNormalization": rms_norm,
    "SimplifiedLayerNormalization": rms_norm,
    "com.microsoft.SkipLayerNormalization": skip_layer_norm,
}

"""Elementwise operators and reductions."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from armpipe import api
from armpipe.api import Aten, Node

BOUNDS = {0: (-math.inf, math.inf), 1: (0.0, math.inf), 2: (-1.0, 1.0), 3: (0.0, 6.0)}  # Of each fused activation.
_TANH = 4


def activated(g: Aten, x: Node, fused: int) -> Node:
    if fused == _TANH:
        return g.tanh(x)
    low, high = BOUNDS[fused]
    return g.relu(x) if (low, high) == (0, math.inf) else g.hardtanh(x, low, high) if fused else x


def _same(name: str, g: Aten, *inputs: Node) -> Any:
    return g.call(name, *inputs)


def divide(g: Aten, x: Node, y: Node) -> Node:
    return g.div(x, y) if x.dtype.is_float else g.div(x, y, rounding_mode="trunc")


def power(g: Aten, x: Node, y: Node) -> Node:
    return g.pow(x, y.scalar if y.scalar is not None and y.rank <= x.rank and y.size == 1 else y)


def prelu(g: Aten, x: Node, slope: Node) -> Node:
    if slope.size == slope.shape[-1] == x.shape[-1] and x.rank > 1:
        return g.movedim(g.prelu(g.movedim(x, -1, 1), g.reshape(slope, [-1])), 1, -1)
    return g.add(g.relu(x), g.mul(g.clamp_max(x, 0), slope))


def choose(g: Aten, condition: Node, x: Node, y: Node) -> Node:
    """The older form takes a condition for each index of the first axis."""
    return g.where(g.reshape(condition, [*condition.shape, *[1] * (x.rank - condition.rank)]), x, y)


def axes_of(axes: api.Array, rank: int) -> list[int]:
    return sorted({int(axis) % rank for axis in axes.ravel()}) if rank else []


def reduction(name: str, g: Aten, x: Node, axes: Node, *, keep_dims: bool = False) -> Node:
    chosen = axes_of(g.value(axes), x.rank)
    result = x
    for some in [chosen] * bool(chosen) if name != "prod" else chosen:
        result = g.call(name, result, some, True)
    kept = [size for axis, size in enumerate(result.shape) if keep_dims or axis not in chosen]
    return g.cast(g.reshape(result, kept), x.dtype)


def extreme_index(name: str, g: Aten, x: Node, axis: Node, *, dtype: api.DType) -> Node:
    return g.cast(g.call(name, x, int(g.value(axis).item())), dtype)


def top_k(g: Aten, x: Node, count: Node) -> list[Node]:
    values, places = g.call("topk", x, int(g.value(count).item()))
    return [values, g.cast(places, api.DType.INT32)]


def cumsum(g: Aten, x: Node, axis: Node, *, exclusive: bool = False, reverse: bool = False) -> Node:
    along = int(g.value(axis).item())
    ordered = g.flip(x, [along]) if reverse else x
    sums = g.cast(g.cumsum(ordered, along), x.dtype)
    sums = g.sub(sums, ordered) if exclusive else sums
    return g.flip(sums, [along]) if reverse else sums


def l2_normalise(g: Aten, x: Node) -> Node:
    return g.div(x, g.clamp_min(g.linalg_vector_norm(x, 2, [-1], True), 1e-6))


def local_response(g: Aten, x: Node, *, radius: int, bias: float, alpha: float, beta: float) -> Node:
    squares = g.constant_pad_nd(g.mul(x, x), [radius, radius])
    total = reduce(g.add, (g.narrow(squares, -1, start, x.shape[-1]) for start in range(2 * radius + 1)))
    return g.mul(x, g.pow(g.add(g.mul(total, alpha), bias), -beta))


def fake_quantise(g: Aten, x: Node, *, min: float, max: float, num_bits: int, narrow_range: bool = False) -> Node:
    low, high = int(narrow_range), (1 << num_bits) - 1
    scale = (max - min) / (high - low)
    return g.fake_quantize_per_tensor_affine(x, scale, int(np.clip(round(low - min / scale), low, high)), low, high)


def count_up(g: Aten, start: Node, limit: Node, step: Node) -> Node:
    first, last, delta = (g.value(x).item() for x in (start, limit, step))
    api.limits.TENSOR.check("it", math.ceil((last - first) / delta))
    return g.const(np.arange(first, last, delta), start.dtype)


def one_hot(g: Aten, x: Node, depth: Node, on: Node, off: Node, *, axis: int = -1) -> Node:
    classes = count_up(g, g.const(0, x.dtype), depth, g.const(1))
    return g.movedim(g.where(g.eq(g.unsqueeze(x, -1), classes), on, off), -1, axis)


_UNARY = {"LOGISTIC": "sigmoid", "HARD_SWISH": "hardswish"}
_UNARY |= {
    x: x.lower()
    for x in [
        "ABS",
        "CEIL",
        "COS",
        "ELU",
        "EXP",
        "FLOOR",
        "LOG",
        "NEG",
        "RELU",
        "RELU6",
        "ROUND",
        "RSQRT",
        "SIGN",
        "SIN",
        "SQRT",
        "SQUARE",
        "TANH",
    ]
}
_OTHERS = {
    x: x.lower()
    for x in [
        "ADD",
        "ATAN2",
        "BITWISE_XOR",
        "LOGICAL_AND",
        "LOGICAL_NOT",
        "LOGICAL_OR",
        "MAXIMUM",
        "MINIMUM",
        "MUL",
        "SUB",
    ]
}
_OTHERS |= {"EQUAL": "eq", "NOT_EQUAL": "ne", "LESS": "lt", "LESS_EQUAL": "le", "GREATER": "gt", "GREATER_EQUAL": "ge"}
_OTHERS |= {"FLOOR_DIV": "floor_divide", "FLOOR_MOD": "remainder", "RIGHT_SHIFT": "bitwise_right_shift"}
_REDUCTIONS = {"MEAN": "mean", "SUM": "sum", "REDUCE_MAX": "amax", "REDUCE_MIN": "amin", "REDUCE_PROD": "prod"}
_REDUCTIONS |= {"REDUCE_ANY": "any", "REDUCE_ALL": "all"}

OF_ONE_ELEMENT: dict[str, Callable[..., Any]] = {
    **{op: partial(_same, name) for op, name in _UNARY.items()},
    "GELU": lambda g, x, approximate=False: g.gelu(x, approximate="tanh" if approximate else "none"),
    "LEAKY_RELU": lambda g, x, alpha=0.0: g.leaky_relu(x, alpha),
    "RELU_0_TO_1": lambda g, x: g.hardtanh(x, 0.0, 1.0),
    "RELU_N1_TO_1": lambda g, x: g.hardtanh(x, -1.0, 1.0),
}
# Codes do as well for these as the values that they stand for.
ORDER_ALONE: dict[str, Callable[..., Any]] = {
    "ARG_MAX": partial(extreme_index, "argmax"),
    "ARG_MIN": partial(extreme_index, "argmin"),
    "RANK": lambda g, x: g.const(x.rank, api.DType.INT32),
    "SHAPE": lambda g, x, dtype: g.const(x.shape, dtype),
    "TOPK_V2": top_k,
}
TABLE: dict[str, Callable[..., Any]] = {
    **OF_ONE_ELEMENT,
    **ORDER_ALONE,
    **{op: partial(_same, name) for op, name in _OTHERS.items()},
    **{op: partial(reduction, name) for op, name in _REDUCTIONS.items()},
    "ADD_N": lambda g, *inputs: reduce(g.add, inputs),
    "CAST": lambda g, x, dtype: g.cast(x, dtype),
    "CUMSUM": cumsum,
    "DIV": divide,
    "FAKE_QUANT": fake_quantise,
    "L2_NORMALIZATION": l2_normalise,
    "LOCAL_RESPONSE_NORMALIZATION": local_response,
    "LOG_SOFTMAX": lambda g, x: g.log_softmax(x, -1),
    "ONE_HOT": one_hot,
    "POW": power,
    "PRELU": prelu,
    "RANGE": count_up,
    "SOFTMAX": lambda g, x, beta=1.0: g.softmax(x if beta == 1 else g.mul(x, beta), -1),
    "SQUARED_DIFFERENCE": lambda g, x, y: g.square(g.sub(x, y)),
}

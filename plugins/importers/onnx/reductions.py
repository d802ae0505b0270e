"""Operators along axes."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from armpipe.api import Aten, Node

from .shared import Table, along, numbers

_REDUCTIONS: dict[str, Callable[[Aten, Node, list[int]], Node]] = {
    "L1": lambda g, x, axes: g.sum(g.abs(x), axes, True),
    "L2": lambda g, x, axes: g.linalg_vector_norm(x, 2, axes, True),
    "LogSum": lambda g, x, axes: g.log(g.sum(x, axes, True)),
    "LogSumExp": lambda g, x, axes: g.logsumexp(x, axes, True),
    "Max": lambda g, x, axes: g.amax(x, axes, True),
    "Mean": lambda g, x, axes: g.mean(x, axes, True),
    "Min": lambda g, x, axes: g.amin(x, axes, True),
    "Prod": lambda g, x, axes: reduce(lambda y, axis: g.prod(y, axis, True), axes, x),
    "Sum": lambda g, x, axes: g.sum(x, axes, True),
    "SumSquare": lambda g, x, axes: g.sum(g.mul(x, x), axes, True),
}


def reduction(
    how: str,
    g: Aten,
    x: Node,
    given: Node | None = None,
    *,
    axes: Any = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Node:
    chosen = sorted({axis % (x.rank or 1) for axis in numbers(g, given, axes)})
    if not x.rank or (not chosen and noop_with_empty_axes):
        return g.cast(g.reshape(_REDUCTIONS[how](g, g.unsqueeze(x, 0), [0]), x.shape), x.dtype)
    chosen = chosen or list(range(x.rank))
    y = g.cast(_REDUCTIONS[how](g, x, chosen), x.dtype)
    return y if keepdims else g.reshape(y, [size for axis, size in enumerate(x.shape) if axis not in chosen])


def extreme_index(name: str, g: Aten, x: Node, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Node:
    found: Node = g.call(name, g.flip(x, [axis]) if select_last_index else x, axis, bool(keepdims))
    return g.rsub(found, x.shape[axis] - 1) if select_last_index else found


def hardmax(g: Aten, x: Node, axis: int) -> Node:
    return g.cast(g.eq(g.argmax(x, axis, True), along(g, g.const(np.arange(x.shape[axis])), axis, x.rank)), x.dtype)


def normalised(
    function: Callable[[Aten, Node, int], Node], g: Aten, x: Node, *, opset: int, axis: int | None = None
) -> Node:
    """Before opset 13 these take all axes from the given one on as one."""
    axis = (-1 if opset >= 13 else 1) if axis is None else axis
    if opset >= 13 or math.prod(x.shape[axis:]) == x.shape[axis]:
        return function(g, x, axis)
    return g.reshape(function(g, g.flatten(x, axis), -1), x.shape)


def top_k(
    g: Aten, x: Node, given: Node | None = None, *, axis: int = -1, largest: int = 1, sorted: int = 1, k: int = 0
) -> Any:
    return g.call("topk", x, numbers(g, given, [k])[0], axis, bool(largest))


def cumulative(name: str, g: Aten, x: Node, axis: Node, *, exclusive: int = 0, reverse: int = 0) -> Node:
    (at,) = numbers(g, axis)
    x = g.flip(x, [at]) if reverse else x
    if exclusive:
        first = g.expand(g.const(name == "cumprod", x.dtype), g.narrow(x, at, 0, 1).shape)
        x = g.cat([first, g.slice(x, at, 0, -1)], at)
    y = g.cast(g.call(name, x, at), x.dtype)
    return g.flip(y, [at]) if reverse else y


TABLE: Table = {
    **{f"Reduce{how}": partial(reduction, how) for how in _REDUCTIONS},
    "ArgMax": partial(extreme_index, "argmax"),
    "ArgMin": partial(extreme_index, "argmin"),
    "CumProd": partial(cumulative, "cumprod"),
    "CumSum": partial(cumulative, "cumsum"),
    "Hardmax": partial(normalised, hardmax),
    "LogSoftmax": partial(normalised, lambda g, x, axis: g.log_softmax(x, axis)),
    "Softmax": partial(normalised, lambda g, x, axis: g.softmax(x, axis)),
    "TopK": top_k,
}

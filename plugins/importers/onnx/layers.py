"""Convolutions, pools and matrix products."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from armpipe import api
from armpipe.api import Aten, Node

from . import elementwise
from .shared import Pairs, Table, padded


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    less, more = total // 2, total - total // 2
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


@dataclass(frozen=True)
class Window:
    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    pads: Pairs
    overhang: list[int]  # How far past the padding `ceil_mode` lets the last window reach.

    @classmethod
    def over(
        cls,
        x: Node,
        kernel_shape: Sequence[int],
        *,
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
        dilations: Any = None,
        pads: Any = None,
        strides: Any = None,
    ) -> "Window":
        count = len(kernel_shape)
        strides, dilations, sides = strides or [1] * count, dilations or [1] * count, pads or [0] * 2 * count
        pairs, overhang = [], []
        for axis, (size, step) in enumerate(zip(x.shape[2:], strides, strict=True)):
            span, pair = (kernel_shape[axis] - 1) * dilations[axis] + 1, (sides[axis], sides[count + axis])
            if auto_pad.startswith("SAME"):
                pair = _halves(max((size - 1) // step * step + span - size, 0), auto_pad)
            room = size + sum(pair) - span
            starts_inside = room + -room % step < size + pair[0]
            pairs.append(pair)
            overhang.append(-room % step if ceil_mode and starts_inside else 0)
        return cls(list(kernel_shape), strides, dilations, pairs, overhang)

    @property
    def reach(self) -> Pairs:
        return [(before, after + more) for (before, after), more in zip(self.pads, self.overhang, strict=True)]

    @property
    def even_pads(self) -> list[int] | None:
        return [before for before, _ in self.pads] if all(before == after for before, after in self.reach) else None


def convolution(
    g: Aten, x: Node, weight: Node, bias: Node | None = None, *, group: int = 1, kernel_shape: Any = None, **given: Any
) -> Node:
    window, none = Window.over(x, weight.shape[2:], **given), [0] * (x.rank - 2)
    x = x if window.even_pads else padded(g, x, window.pads)
    return g.convolution(
        x, weight, bias, window.strides, window.even_pads or none, window.dilations, False, none, group
    )


def transposed(
    g: Aten,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    kernel_shape: Any = None,
    output_padding: Any = None,
    output_shape: Any = None,
    **given: Any,
) -> Node:
    window, count = Window.over(x, weight.shape[2:], **given), x.rank - 2
    pairs, extra = list(window.pads), output_padding or [0] * count
    for axis, (size, step) in enumerate(zip(x.shape[2:], window.strides, strict=True)):
        full = (size - 1) * step + extra[axis] + (window.kernel[axis] - 1) * window.dilations[axis] + 1
        if output_shape or auto_pad.startswith("SAME"):
            total = full - (output_shape[axis - count] if output_shape else size * step)
            pairs[axis] = _halves(total, auto_pad) if total > 0 else (0, total)
    ends = [more + before - after for (before, after), more in zip(pairs, extra, strict=True)]
    within = [end if 0 <= end < step else 0 for end, step in zip(ends, window.strides, strict=True)]
    if any(end != own and end > 0 for end, own in zip(ends, within, strict=True)):
        y = g.convolution(x, weight, None, window.strides, [0] * count, window.dilations, True, [0] * count, group)
        y = padded(g, y, [(-before, more - after) for (before, after), more in zip(pairs, extra, strict=True)])
        return g.add(y, g.reshape(bias, [-1, *[1] * count])) if bias else y
    y = g.convolution(
        x, weight, bias, window.strides, [each for each, _ in pairs], window.dilations, True, within, group
    )
    return padded(g, y, [(0, min(end, 0)) for end in ends])


def max_pool(g: Aten, x: Node, *, storage_order: int = 0, **given: Any) -> Node:
    window, lowest = Window.over(x, **given), -math.inf if x.dtype.is_float else x.dtype.limits[0]
    pool = getattr(g, f"max_pool{x.rank - 2}d")
    result: Node = pool(
        padded(g, x, window.reach, lowest), window.kernel, window.strides, [0] * (x.rank - 2), window.dilations
    )
    return result


def _window_means(g: Aten, x: Node, window: Window) -> Node:
    """Of a tensor that is padded already."""
    none = [0] * (x.rank - 2)
    if max(window.dilations) == 1:
        result: Node = getattr(g, f"avg_pool{x.rank - 2}d")(x, window.kernel, window.strides)
        return result
    weight = g.expand(g.const(1 / math.prod(window.kernel), x.dtype), [x.shape[1], 1, *window.kernel])
    return g.convolution(x, weight, None, window.strides, none, window.dilations, False, none, x.shape[1])


def average_pool(g: Aten, x: Node, *, count_include_pad: int = 0, **given: Any) -> Node:
    window = Window.over(x, **given)
    pads, is_plain = window.even_pads, max(window.dilations) == 1 and not any(window.overhang)
    if pads and is_plain and all(2 * pad <= size for pad, size in zip(pads, window.kernel, strict=True)):
        pool = getattr(g, f"avg_pool{x.rank - 2}d")
        result: Node = pool(x, window.kernel, window.strides, pads, False, bool(count_include_pad))
        return result
    counted = padded(g, g.const(np.ones((1, 1, *x.shape[2:])), x.dtype), window.pads, count_include_pad)
    shares = _window_means(g, padded(g, counted, [(0, more) for more in window.overhang]), window)
    return g.div(_window_means(g, padded(g, x, window.reach), window), shares)


def lp_pool(g: Aten, x: Node, *, p: int = 2, **given: Any) -> Node:
    window = Window.over(x, **given)
    means = _window_means(g, padded(g, g.pow(g.abs(x), p), window.reach), window)
    return g.pow(g.mul(means, math.prod(window.kernel)), 1 / p)


def gemm(
    g: Aten,
    x: Node,
    y: Node,
    bias: Node | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    x, y = g.t(x) if transA else x, y if transB else g.t(y)
    bias = g.mul(bias, beta) if bias and beta != 1 else bias
    if alpha == 1 and (bias is None or bias.shape == y.shape[:1]):
        return g.linear(x, y, bias)
    product = g.mul(g.linear(x, y), alpha) if alpha != 1 else g.linear(x, y)
    return g.add(product, bias) if bias else product


def fused_convolution(
    g: Aten,
    x: Node,
    weight: Node,
    bias: Any = None,
    addend: Any = None,
    *,
    activation: str,
    activation_params: Any = (),
    **given: Any,
) -> Any:
    y = convolution(g, x, weight, bias, **given)
    names = ("min", "max") if activation == "Clip" else ("alpha", "beta")
    return elementwise.TABLE[activation](
        g, g.add(y, addend) if addend else y, **dict(zip(names, activation_params, strict=False))
    )


def fused_gemm(g: Aten, *inputs: Any, activation: str, **given: Any) -> Any:
    own = {key.removeprefix("activation_"): given.pop(key) for key in list(given) if key.startswith("activation_")}
    return elementwise.TABLE[activation](g, gemm(g, *inputs, **given), **own)


def _spatial(x: Node) -> list[int]:
    if x.rank < 3:
        raise api.ArmpipeError(f"it needs a batch, channels and more axes, not {list(x.shape)}")
    return list(range(2, x.rank))


TABLE: Table = {
    "AveragePool": average_pool,
    "Conv": convolution,
    "ConvTranspose": transposed,
    "Einsum": lambda g, *inputs, equation: g.einsum(equation, inputs),
    "Gemm": gemm,
    "GlobalAveragePool": lambda g, x: g.mean(x, _spatial(x), True),
    "GlobalLpPool": lambda g, x, *, p=2: g.linalg_vector_norm(x, p, _spatial(x), True),
    "GlobalMaxPool": lambda g, x: g.amax(x, _spatial(x), True),
    "LpPool": lp_pool,
    "MatMul": lambda g, x, y: g.matmul(x, y),
    "MaxPool": max_pool,
    "com.microsoft.FusedConv": fused_convolution,
    "com.microsoft.FusedGemm": fused_gemm,
}

"""Quantised convolutions and matrix products."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from armpipe import api
from armpipe.api import Builder, Node

from .layers import padding_of, transposed_margins
from .model import Codes
from .scaling import of_one_rank, rescaled

INT8, INT32, INT48 = api.DType.INT8, api.DType.INT32, api.DType.INT48
Convolve = Callable[[Node, Node], Node]  # The sums for some weights and a bias.


def _factors(y: Codes, x: Codes, weight: Codes, count: int) -> api.Array:
    return np.broadcast_to(float(x.scale) * weight.scales.astype(np.float64) / float(y.scale), count)


def _layer(
    b: Builder, y: Codes, x: Codes, convolve: Convolve, weights: api.Array, bias: Node | None, factors: api.Array
) -> Node:
    """`weights` are less their zero point. Those of a uint8 file may need nine bits, and are then several terms."""
    summed = INT32 if x.dtype is INT8 else INT48
    offsets, terms = bias.value if bias else np.zeros(len(factors)), list[Node]()
    while not terms or weights.any():
        term = weights.clip(*INT8.limits)
        terms.append(b.like(convolve(b.const(term, INT8), b.const(offsets, summed)), input_zp=x.zero_point))
        weights, offsets = weights - term, np.zeros(len(factors))
    sums = reduce(b.add, terms)
    if summed is INT48 and bias and bias.dtype is INT32:  # That kernel sums in 32 bits, and rounds as for int8.
        sums = b.rescale(sums, INT32)
    return rescaled(b, sums, y.dtype, factors, 0, y.zero_point)


def _are_fixed(x: Any, weight: Any, bias: Any) -> bool:
    is_coded = isinstance(x, Codes) and isinstance(weight, Codes) and weight.dtype is INT8
    return is_coded and weight.node.is_constant and (bias is None or (isinstance(bias, Node) and bias.is_constant))


def _centred(weight: Codes) -> api.Array:
    return weight.node.value.astype(np.int16) - np.int16(weight.zero_point)


def convolution(
    is_depthwise: bool,
    b: Builder,
    y: Codes,
    x: Codes,
    weight: Codes,
    bias: Node | None = None,
    *,
    padding: int,
    stride_h: int,
    stride_w: int,
    dilation_h_factor: int = 1,
    dilation_w_factor: int = 1,
) -> Node | None:
    if not _are_fixed(x, weight, bias):
        return None
    weights, channels = _centred(weight), x.node.shape[3]
    stride, gaps = (stride_h, stride_w), (dilation_h_factor, dilation_w_factor)
    window: dict[str, Any] = {
        "stride": stride,
        "dilation": gaps,
        "pad": padding_of(padding, x.node.shape[1:3], weights.shape[1:3], stride, gaps),
    }
    factors = _factors(y, x, weight, weights.shape[3 if is_depthwise else 0])
    if is_depthwise and channels > 1:
        weights = weights.reshape(*weights.shape[1:3], channels, -1)
        return _layer(b, y, x, partial(b.conv, x.node, depthwise=True, **window), weights, bias, factors)
    weights = weights.transpose(3, 1, 2, 0) if is_depthwise else weights
    inputs, parts = weights.shape[3], []
    for group, own in enumerate(np.split(np.arange(len(weights)), channels // inputs)):
        convolve = partial(b.conv, b.slice(x.node, 3, group * inputs, (group + 1) * inputs), **window)
        offsets = bias and Node(bias.op, (), own.shape, bias.dtype, {"value": bias.value[own]})
        parts.append(_layer(b, y, x, convolve, weights[own], offsets, factors[own]))
    return b.concat(parts, 3)


def transposed(
    b: Builder,
    y: Codes,
    shape: Node,
    weight: Codes,
    x: Codes,
    bias: Node | None = None,
    *,
    padding: int,
    stride_h: int,
    stride_w: int,
) -> Node | None:
    """As one plain convolution for each row of a stride, so that no product with an inserted zero is computed."""
    if not _are_fixed(x, weight, bias) or not shape.is_constant:
        return None
    weights, stride, wanted = _centred(weight), (stride_h, stride_w), shape.value[1:3].tolist()
    margins = transposed_margins(padding, x.node, weights.shape[1:3], stride, wanted)
    api.limits.TENSOR.check("it", weights.size * stride_h * stride_w)
    taps = [-(-size // step) for size, step in zip(weights.shape[1:3], stride, strict=True)]
    weights = np.pad(weights, [(0, 0), (0, -weights.shape[1] % stride_h), (0, -weights.shape[2] % stride_w), (0, 0)])
    outputs, inputs = len(weights), weights.shape[3]
    phases = weights.reshape(outputs, taps[0], stride_h, taps[1], stride_w, inputs)[:, ::-1, :, ::-1]
    phases = phases.transpose(2, 4, 0, 1, 3, 5).reshape(stride_h, stride_w * outputs, *taps, inputs)
    pad, starts = [], []
    for axis, ((margin, _), step) in enumerate(zip(margins, stride, strict=True)):
        first, last = -margin // step, (wanted[axis] - margin - 1) // step
        pad.append((taps[axis] - 1 - first, last + 1 - x.node.shape[axis + 1]))
        starts.append(-margin - first * step)
    convolve = partial(b.conv, b.pad(x.node, [(0, 0), *pad, (0, 0)], x.zero_point))
    offsets = bias and Node(bias.op, (), (stride_w * outputs,), bias.dtype, {"value": np.tile(bias.value, stride_w)})
    factors = np.tile(_factors(y, x, weight, outputs), stride_w)
    rows = b.concat([_layer(b, y, x, convolve, phase, offsets, factors) for phase in phases], 2)
    whole = b.reshape(rows, (rows.shape[0], rows.shape[1] * stride_h, -1, outputs))
    return b.crop(whole, (0, *starts, 0), (rows.shape[0], *wanted, outputs))


def fully_connected(
    b: Builder,
    y: Codes,
    x: Codes,
    weight: Codes,
    bias: Node | None = None,
    *,
    keep_num_dims: bool = False,
    weights_format: int = 0,
) -> Node | None:
    if weights_format or not isinstance(x, Codes) or not isinstance(weight, Codes):
        return None
    outputs, inputs = weight.node.shape
    shape = (*x.node.shape[:-1], outputs) if keep_num_dims else (-1, outputs)
    factors = _factors(y, x, weight, outputs)
    if _are_fixed(x, weight, bias):
        convolve = partial(b.conv, b.reshape(x.node, (1, 1, -1, inputs)))
        return b.reshape(_layer(b, y, x, convolve, _centred(weight)[:, None, None], bias, factors), shape)
    if x.dtype is not INT8 or weight.dtype is not INT8:
        return None
    rows, columns = b.reshape(x.node, (1, -1, inputs)), b.reshape(b.transpose(weight.node, (1, 0)), (1, inputs, -1))
    sums = b.op("MATMUL", rows, columns, a_zp=x.zero_point, b_zp=weight.zero_point)
    return b.reshape(rescaled(b, b.add(sums, bias) if bias else sums, y.dtype, factors, 0, y.zero_point), shape)


def batch_matmul(
    b: Builder, y: Codes, x: Codes, other: Codes, *, adj_x: bool = False, adj_y: bool = False
) -> Node | None:
    if x.dtype is not other.dtype or other.scales.size > 1:
        return None
    left, right = of_one_rank(b, x.node, other.node)
    left, right = b.move_axis(left, -1, -1 - adj_x), b.move_axis(right, -1, -1 - adj_y)
    if x.dtype is INT8 and right.is_constant and right.size == right.shape[-2] * right.shape[-1]:
        weight = Codes(b.transpose(b.reshape(right, right.shape[-2:]), (1, 0)), other.scales, other.zero_points)
        return fully_connected(b, y, Codes(left, x.scales, x.zero_points), weight, keep_num_dims=True)
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    stacks = (b.reshape(b.expand(z, (*batch, *z.shape[-2:])), (-1, *z.shape[-2:])) for z in (left, right))
    sums = b.op("MATMUL", *stacks, a_zp=x.zero_point, b_zp=other.zero_point)
    result = rescaled(b, sums, y.dtype, float(x.scale) * float(other.scale) / float(y.scale), 0, y.zero_point)
    return b.reshape(result, (*batch, *result.shape[1:]))


TABLE: dict[str, Callable[..., Node | None]] = {
    "BATCH_MATMUL": batch_matmul,
    "CONV_2D": partial(convolution, False),
    "DEPTHWISE_CONV_2D": partial(convolution, True),
    "FULLY_CONNECTED": fully_connected,
    "TRANSPOSE_CONV": transposed,
}

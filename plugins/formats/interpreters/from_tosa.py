"""TOSA as an interpreter's primitives. Integer arithmetic is exact where the runtime's wide type is an integer."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from armpipe import api

from .listing import BOOL, INT32, Listing, NoKernel, Tensor

_COMPARISONS = ("EQUAL", "GREATER", "GREATER_EQUAL")
_MOST_JOINED = 10  # kMaxInputNum, in TensorFlow Lite Micro's concatenation.cc.


def translate(out: Listing, graph: api.Graph, inputs: Sequence[Tensor | None]) -> list[Tensor]:
    tensors = {node: x for node, x in zip(graph.inputs, inputs, strict=True) if x}
    for node in graph.nodes():
        if node.is_constant:
            tensors[node] = out.const(node.value, _held(out, node))
        else:
            name = node.op.removeprefix("tosa.")
            result = _FORMS.get(name, _elementwise)(out, node, *(tensors[x] for x in node.inputs))
            tensors[node] = out.reshape(out.cast(result, _held(out, node)), node.shape)
    return [tensors[node] for node in graph.outputs]


def _held(out: Listing, node: api.Node) -> api.DType:
    return {api.DType.INT4: api.DType.INT8, api.DType.INT48: out.runtime.wide}.get(node.dtype, node.dtype)


def _elementwise(out: Listing, node: api.Node, *operands: Tensor) -> Tensor:
    name = node.op.removeprefix("tosa.")
    return out.call(name, operands, node.shape, BOOL if name in _COMPARISONS else operands[-1].dtype)


def _shifted(out: Listing, x: Tensor, shift: api.Array | int) -> Tensor:
    """floor(x / 2 ** shift)"""
    if x.dtype.is_float:
        return out.each("FLOOR", out.each("MUL", x, np.exp2(-np.asarray(shift, float))))
    return out.each("RIGHT_SHIFT", x, shift)


def _scaled(out: Listing, x: Tensor, multiplier: Tensor | api.Array | int, shift: api.Array | int) -> Tensor:
    product = out.each("MUL", out.cast(x, out.runtime.wide), multiplier)
    return _shifted(out, out.each("ADD", product, np.left_shift(np.int64(1), shift) >> 1), shift)


def _centred(out: Listing, x: Tensor, dtype: api.DType, zero_point: int) -> Tensor:
    return out.each("SUB", out.cast(x, dtype), zero_point) if zero_point else out.cast(x, dtype)


def _clamped(out: Listing, x: Tensor, low: float, high: float) -> Tensor:
    return out.each("MINIMUM", out.each("MAXIMUM", x, low), high)


def _saturated(out: Listing, x: Tensor, dtype: api.DType, zero_point: int = 0) -> Tensor:
    low, high = dtype.limits
    high = min(high, 2**31 - 128) if x.dtype.is_float else high  # The last int32 that a float holds.
    return _clamped(out, out.each("ADD", x, zero_point) if zero_point else x, low, high)


def _summed_in(out: Listing, node: api.Node) -> api.DType:
    return out.runtime.wide if out.runtime.wide.is_float else _held(out, node)


def _rescale(out: Listing, node: api.Node, x: Tensor) -> Tensor:
    x = _centred(out, x, out.runtime.wide, node.attrs.get("input_zp", 0))
    multiplier, shift = np.array(node.attrs["multiplier"]), np.array(node.attrs["shift"])
    if node.attrs.get("double_round"):
        nudge = out.each("MUL", _clamped(out, x, -1, 1), (shift > 31).astype(np.int64) << 30)
        x, multiplier = out.each("ADD", out.each("MUL", x, multiplier), nudge), np.array(1)
    scaled = _scaled(out, x, multiplier, shift)
    return _saturated(out, scaled, node.dtype, node.attrs.get("output_zp", 0))


def _multiply(out: Listing, node: api.Node, x: Tensor, y: Tensor) -> Tensor:
    if shift := node.attrs.get("shift"):
        return _scaled(out, x, out.cast(y, out.runtime.wide), shift)
    return out.each("MUL", out.cast(x, node.dtype), out.cast(y, node.dtype))


def _shift_right(out: Listing, node: api.Node, x: Tensor, amount: Tensor) -> Tensor:
    if amount.constant is not None and (out.may_round or not out.runtime.wide.is_float):
        shift = amount.constant.astype(np.int64)
        return _scaled(out, x, 1, shift) if node.attrs["round"] else _shifted(out, out.cast(x, out.runtime.wide), shift)
    if node.attrs["round"]:
        raise NoKernel("a shift that rounds")
    return out.each("RIGHT_SHIFT", x, amount)


def _negate(out: Listing, node: api.Node, x: Tensor) -> Tensor:
    if x.dtype.is_float or x.dtype is INT32:
        return out.each("MUL", x, -1)
    return _saturated(out, out.each("MUL", out.cast(x, INT32), -1), node.dtype)


def _cast(out: Listing, node: api.Node, x: Tensor) -> Tensor:
    return _saturated(out, out.each("ROUND", x), node.dtype) if x.dtype.is_float and node.dtype.is_integer else x


def _table(out: Listing, node: api.Node, x: Tensor) -> Tensor:
    entries, wide = np.array(node.attrs["table"]), out.runtime.wide
    place = out.each("SUB", out.cast(x, wide), x.dtype.limits[0])
    if x.dtype is api.DType.INT8:
        return out.rows(out.const(entries, x.dtype), 0, place)
    knot = _shifted(out, place, 7)
    base, slope = (
        out.reshape(out.rows(out.const(y, wide), 0, knot), x.shape) for y in (entries << 7, np.diff(entries))
    )
    return out.each("ADD", base, out.each("MUL", slope, out.each("SUB", place, out.each("MUL", knot, 128))))


def _gather(out: Listing, node: api.Node, values: Tensor, indices: Tensor) -> Tensor:
    batch, count, depth = values.shape
    indices = out.each("ADD", indices, np.arange(batch)[:, None] * count) if batch > 1 else indices
    return out.rows(out.reshape(values, (batch * count, depth)), 0, indices)


def _picked(out: Listing, x: Tensor, axis: int, indices: api.Array) -> Tensor:
    return out.rows(x, axis, out.const(indices, INT32))


def _tile(out: Listing, node: api.Node, x: Tensor) -> Tensor:
    for axis, (size, count) in enumerate(zip(x.shape, node.attrs["multiples"], strict=True)):
        x = _picked(out, x, axis, np.tile(np.arange(size), count)) if count > 1 else x
    return x


def _concat(out: Listing, node: api.Node, *parts: Tensor) -> Tensor:
    axis = node.attrs["axis"]
    while len(parts) > 1:
        some = parts[:_MOST_JOINED]
        shape = (*node.shape[:axis], sum(x.shape[axis] for x in some), *node.shape[axis + 1 :])
        parts = out.call("CONCAT", some, shape, some[0].dtype, axis=axis), *parts[_MOST_JOINED:]
    return parts[0]


def _padded(out: Listing, x: Tensor, padding: Sequence[Sequence[int]], value: float) -> Tensor:
    shape = tuple(size + sum(sides) for size, sides in zip(x.shape, padding, strict=True))
    return x if shape == x.shape else out.call("PAD", [x], shape, x.dtype, padding=padding, value=value)


def _around_image(node: api.Node) -> list[Sequence[int]]:
    return [(0, 0), node.attrs["pad"][:2], node.attrs["pad"][2:], (0, 0)]


def _reduced(out: Listing, name: str, x: Tensor, axis: int) -> Tensor:
    if name == "REDUCE_MIN" and not out.runtime.takes(name, [x]):
        x = x if x.dtype is INT32 else out.cast(x, api.DType.FP32)
        return out.each("MUL", _reduced(out, "REDUCE_MAX", out.each("MUL", x, -1), axis), -1)
    return out.call(name, [x], (*x.shape[:axis], 1, *x.shape[axis + 1 :]), x.dtype, axis=axis)


def _reduce(out: Listing, node: api.Node, x: Tensor) -> Tensor:
    name = {"tosa.REDUCE_ALL": "REDUCE_MIN", "tosa.REDUCE_ANY": "REDUCE_MAX"}.get(node.op, node.op[len("tosa.") :])
    return _reduced(out, name, out.cast(x, api.DType.FP32) if x.dtype is BOOL else x, *node.attrs["axes"])


def _matmul(out: Listing, node: api.Node, x: Tensor, y: Tensor) -> Tensor:
    dtype = _summed_in(out, node)
    operands = [_centred(out, z, dtype, node.attrs.get(key, 0)) for z, key in ((x, "a_zp"), (y, "b_zp"))]
    return out.call("MATMUL", operands, node.shape, dtype)


def _convolution(out: Listing, node: api.Node, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    dtype = _summed_in(out, node)
    x = _padded(out, _centred(out, x, dtype, node.attrs.get("input_zp", 0)), _around_image(node), 0)
    if is_depthwise := node.op == "tosa.DEPTHWISE_CONV2D":
        weight = out.reshape(weight, (1, *weight.shape[:2], node.shape[-1]))
    bias = bias if bias.shape == node.shape[-1:] else _picked(out, bias, 0, np.zeros(node.shape[-1]))
    steps = {key: node.attrs[key] for key in ("stride", "dilation")}
    if out.runtime.takes("CONV", [x]):
        operands = [x, out.cast(weight, dtype), out.cast(bias, dtype)]
        return out.call("CONV", operands, node.shape, dtype, is_depthwise=is_depthwise, **steps)
    first = 0, 3, 1, 2
    weight = out.transpose(weight, (3, 0, 1, 2) if is_depthwise else first)
    operands = [out.transpose(x, first), out.cast(weight, dtype), out.cast(bias, dtype)]
    shape, groups = tuple(node.shape[axis] for axis in first), x.shape[-1] if is_depthwise else 1
    return out.transpose(out.call("CHANNELS_FIRST_CONV", operands, shape, dtype, groups=groups, **steps), (0, 2, 3, 1))


def _windows(node: api.Node, axis: int) -> api.Array:
    return np.add.outer(
        np.arange(node.shape[axis]) * node.attrs["stride"][axis - 1], range(node.attrs["kernel"][axis - 1])
    )


def _pooled(out: Listing, node: api.Node, name: str, x: Tensor, fill: float) -> Tensor:
    x = _padded(out, x, _around_image(node), fill)
    for axis in (1, 2):
        windows, before, after = _windows(node, axis), x.shape[:axis], x.shape[axis + 1 :]
        cells = out.reshape(_picked(out, x, axis, windows), (math.prod(before), *windows.shape, math.prod(after)))
        x = out.reshape(_reduced(out, name, cells, 2), (*before, len(windows), *after))
    return x


def _max_pool(out: Listing, node: api.Node, x: Tensor) -> Tensor:
    return _pooled(out, node, "REDUCE_MAX", x, -math.inf if x.dtype.is_float else x.dtype.limits[0])


def _average_pool(out: Listing, node: api.Node, x: Tensor) -> Tensor:
    real = [np.pad(np.ones(x.shape[axis], int), _around_image(node)[axis])[_windows(node, axis)] for axis in (1, 2)]
    counts = np.outer(*(cells.sum(1) for cells in real))[..., None]
    if x.dtype.is_float:
        return out.each("MUL", _pooled(out, node, "REDUCE_SUM", x, 0), 1 / counts)
    sums = _pooled(out, node, "REDUCE_SUM", _centred(out, x, out.runtime.wide, node.attrs.get("input_zp", 0)), 0)
    bits = np.frexp(counts - 1)[1].astype(np.int64)  # TOSA divides by multiplying with this reciprocal.
    means = _scaled(out, sums, ((1 << 30) + 1 << bits) // counts, 30 + bits)
    return _saturated(out, means, node.dtype, node.attrs.get("output_zp", 0))


_FORMS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("IDENTITY", "RESHAPE"), lambda out, node, x: x),
    **dict.fromkeys(("CONV2D", "DEPTHWISE_CONV2D"), _convolution),
    **dict.fromkeys((f"REDUCE_{how}" for how in ("ALL", "ANY", "MAX", "MIN", "PRODUCT", "SUM")), _reduce),
    "ARGMAX": lambda out, node, x: out.call("ARGMAX", [x], node.shape, INT32, axis=node.attrs["axis"]),
    "ARITHMETIC_RIGHT_SHIFT": _shift_right,
    "AVG_POOL2D": _average_pool,
    "CAST": _cast,
    "CLAMP": lambda out, node, x: _clamped(out, x, node.attrs["low"], node.attrs["high"]),
    "CONCAT": _concat,
    "GATHER": _gather,
    "LOGICAL_XOR": lambda out, node, x, y: out.each("NOT_EQUAL", x, y),
    "MATMUL": _matmul,
    "MAX_POOL2D": _max_pool,
    "MUL": _multiply,
    "NEGATE": _negate,
    "PAD": lambda out, node, x: _padded(out, x, node.attrs["padding"], node.attrs["value"]),
    "RESCALE": _rescale,
    "REVERSE": lambda out, node, x: _picked(out, x, at := node.attrs["axis"], np.arange(x.shape[at])[::-1]),
    "SLICE": lambda out, node, x: out.call("SLICE", [x], node.shape, x.dtype, start=node.attrs["start"]),
    "TABLE": _table,
    "TILE": _tile,
    "TRANSPOSE": lambda out, node, x: out.transpose(x, node.attrs["perms"]),
}

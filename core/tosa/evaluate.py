"""TOSA's operators in torch, for folding, calibration and the self-check.

On integers the results are bit-exact with the reference model; on floats they can be differentiated.
Every tensor has one more axis in front, over samples. For a constant it has size 1.
"""

import math
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..ir.dtypes import Array, DType
from ..ir.graph import Node, Shape

Evaluator = Callable[..., Tensor]
EVALUATORS: dict[str, Evaluator] = {}

_TORCH_TYPES = {DType.INT4: torch.int8, DType.INT48: torch.int64}
_EXACT_IN_FLOAT32 = 1 << 24
_KEPT_ATTRIBUTES = 1 << 13


@cache
def torch_type(dtype: DType) -> torch.dtype:
    return _TORCH_TYPES.get(dtype) or getattr(torch, dtype.value)


def to_torch(values: Array) -> Tensor:
    values = np.require(values, requirements=["C", "W"])
    if values.dtype == DType.BF16.numpy:
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)


def to_numpy(tensor: Tensor) -> Array:
    if tensor.dtype is torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(DType.BF16.numpy)
    return tensor.detach().numpy()


def evaluate(node: Node, *operands: Tensor) -> Tensor:
    """The value of a TOSA node or a primitive, for all samples."""
    if node.is_constant:
        return to_torch(node.value)[None]
    return EVALUATORS[node.op.partition(".")[2]](*operands, **node.attrs).to(torch_type(node.dtype))


def fold(node: Node) -> Array:
    """The value of a node whose operands are constants."""
    if node.op == "tosa.RESHAPE":
        return node.inputs[0].value.reshape(node.shape)
    return to_numpy(evaluate(node, *(evaluate(operand) for operand in node.inputs))[0])


def _evaluates(*names: str) -> Callable[[Evaluator], Evaluator]:
    def register(function: Evaluator) -> Evaluator:
        EVALUATORS.update(dict.fromkeys(names, function))
        return function

    return register


def _over_axes(function: Callable[..., Tensor]) -> Evaluator:
    return lambda x, axes: function(x, [axis + 1 for axis in axes], keepdim=True)


_SAME_NAME = "ABS ADD CEIL COS ERF EXP FLOOR LOG MAXIMUM MINIMUM POW RECIPROCAL RSQRT SIGMOID SIN SUB TANH"
_SAME_NAME += " BITWISE_AND BITWISE_NOT BITWISE_OR BITWISE_XOR LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOGICAL_XOR"
EVALUATORS |= {name: getattr(torch, name.lower()) for name in _SAME_NAME.split()}
EVALUATORS |= {
    "EQUAL": torch.eq,
    "GREATER": torch.gt,
    "GREATER_EQUAL": torch.ge,
    "NEGATE": lambda x: -x if x.is_floating_point() else (-x.long()).clamp(max=torch.iinfo(x.dtype).max),
    "SELECT": torch.where,
    "IDENTITY": lambda x: x,
    "PRECISE": lambda x: x,
    "QUANTISE": lambda x, scale, zero_point, dtype: ((x.detach() / scale).round() + zero_point).clamp(*dtype.limits),
    "DEQUANTISE": lambda x, scale, zero_point: (x.float() - zero_point) * scale,
    "INTDIV": lambda x, y: torch.div(x, torch.where(y == 0, 1, y), rounding_mode="trunc"),
    "LOGICAL_LEFT_SHIFT": torch.bitwise_left_shift,
    "LOGICAL_RIGHT_SHIFT": lambda x, y: (x.long() & ((1 << 8 * x.element_size()) - 1)) >> y,
    "CLZ": lambda x: torch.where(x < 0, 0, 32 - torch.frexp(x.double()).exponent),
    "CLAMP": lambda x, low, high, **_: x.clamp(low, high),
    "REDUCE_ALL": _over_axes(torch.all),
    "REDUCE_ANY": _over_axes(torch.any),
    "REDUCE_MAX": _over_axes(torch.amax),
    "REDUCE_MIN": _over_axes(torch.amin),
    "REDUCE_SUM": _over_axes(torch.sum),
    "ARGMAX": lambda x, axis: x.argmax(axis + 1),
    "BELOW_PEAK": lambda x, axis: x - x.detach().amax(axis + 1, keepdim=True),
    "RESHAPE": lambda x, shape: x.reshape(len(x), *shape),
    "TRANSPOSE": lambda x, perms: x.permute(0, *(axis + 1 for axis in perms)).contiguous(),
    "REVERSE": lambda x, axis: x.flip(axis + 1),
    "TILE": lambda x, multiples: x.repeat(1, *multiples),
    "PAD": lambda x, padding, value: F.pad(x, [side for pair in reversed(padding) for side in pair], value=value),
    "CONCAT": lambda *parts, axis: torch.cat(_for_each_sample(*parts), axis + 1),
}


def _for_each_sample(*tensors: Tensor) -> list[Tensor]:
    count = max(map(len, tensors))
    return [tensor.expand(count, *tensor.shape[1:]) for tensor in tensors]


@_evaluates("REDUCE_PRODUCT")
def _product(x: Tensor, axes: Shape) -> Tensor:
    for axis in axes:
        x = x.prod(axis + 1, keepdim=True)
    return x


@_evaluates("SLICE")
def _slice(x: Tensor, start: Shape, size: Shape) -> Tensor:
    return x[(slice(None), *(slice(first, first + count) for first, count in zip(start, size, strict=True)))]


@_evaluates("MUL")
def _multiply(x: Tensor, y: Tensor, shift: int = 0) -> Tensor:
    return x * y if x.is_floating_point() else (x.long() * y + (1 << shift >> 1)) >> shift


@_evaluates("ARITHMETIC_RIGHT_SHIFT")
def _shift_right(x: Tensor, amount: Tensor, round: bool) -> Tensor:
    return (x.long() + (1 << amount.long() >> 1 if round else 0)) >> amount


@_evaluates("CAST")
def _cast(x: Tensor, dtype: DType, towards: int = 0) -> Tensor:
    rounded = {-1: torch.floor, 0: torch.round, 1: torch.ceil}[towards]
    return rounded(x.double()).clamp(*dtype.limits) if x.is_floating_point() and dtype.is_integer else x


@_evaluates("RESCALE")
def _rescale(
    x: Tensor,
    dtype: DType,
    multiplier: Shape,
    shift: Shape,
    input_zp: int = 0,
    output_zp: int = 0,
    input_unsigned: bool = False,
    double_round: bool = False,
) -> Tensor:
    factors, shifts, half, nudge = _scaling(tuple(multiplier), tuple(shift))
    wide = x.numpy().astype(np.int64)
    if input_unsigned:
        wide &= (1 << 8 * x.element_size()) - 1
    if input_zp:
        wide -= input_zp
    wide *= factors
    if double_round:
        wide += np.sign(wide) * nudge
    wide += half
    wide >>= shifts
    low, high = dtype.limits
    np.minimum(np.maximum(wide, low - output_zp, out=wide), high - output_zp, out=wide)
    wide += output_zp
    return torch.from_numpy(wide.astype(dtype.numpy))


# A recurrent model has thousands of small nodes. For those a call costs more than its work, and less in NumPy.
@lru_cache(_KEPT_ATTRIBUTES)
def _scaling(multiplier: Shape, shift: Shape) -> tuple[Array, Array, Array, Array]:
    shifts = np.array(shift, np.int64)
    return np.array(multiplier, np.int64), shifts, 1 << shifts - 1, (shifts > 31).astype(np.int64) << 30


@lru_cache(_KEPT_ATTRIBUTES)
def _entries(table: Shape) -> tuple[Array, Array]:
    entries = np.array(table, np.int32)
    return entries, np.diff(entries)


@_evaluates("TABLE")
def _table(x: Tensor, table: Shape) -> Tensor:
    (entries, slopes), codes = _entries(tuple(table)), x.numpy().astype(np.int32)
    if x.dtype is torch.int8:
        return torch.from_numpy(entries.take(codes + 128))
    index = (codes + 32768) >> 7
    return torch.from_numpy((entries.take(index) << 7) + slopes.take(index) * (codes & 127))


@_evaluates("LOOKUP")
def _lookup(x: Tensor, function: Any) -> Tensor:
    if hasattr(function, "in_torch"):
        result: Tensor = function.in_torch(x)
        return result
    points = to_numpy(x).astype(np.float64)
    with np.errstate(all="ignore"):
        values = torch.as_tensor(function(points)).to(x.dtype)
        if not x.requires_grad:
            return values
        slope = torch.as_tensor((function(points + 1e-4) - function(points - 1e-4)) / 2e-4).to(x.dtype)
    return values + (x - x.detach()) * slope.nan_to_num(0, 0, 0)


@_evaluates("PIN")
def _pin(x: Tensor, scale: float, zero_point: int, low: int, high: int) -> Tensor:
    return torch.fake_quantize_per_tensor_affine(x, scale, zero_point, low, high)


def _row_index(values: Tensor, indices: Tensor) -> Tensor:
    return indices.long()[..., None].expand(*indices.shape, values.shape[-1])


@_evaluates("GATHER")
def _gather(values: Tensor, indices: Tensor) -> Tensor:
    values, indices = _for_each_sample(values, indices)
    return values.gather(2, _row_index(values, indices))


@_evaluates("SCATTER")
def _scatter(values: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    values, indices, updates = _for_each_sample(values, indices, updates)
    return values.scatter(2, _row_index(values, indices), updates)


@_evaluates("MATMUL")
def _matmul(x: Tensor, y: Tensor, a_zp: int = 0, b_zp: int = 0) -> Tensor:
    return x @ y if x.is_floating_point() else (x.double() - a_zp) @ (y.double() - b_zp)


def _channels_first(x: Tensor) -> Tensor:
    """[S,N,...,C] as [S*N,C,...], without a copy."""
    return x.flatten(0, 1).movedim(-1, 1)


def _channels_last(y: Tensor, samples: int) -> Tensor:
    return torch.unflatten(y.movedim(1, -1), 0, (samples, -1))


def _torch_padding(pad: Shape) -> list[int]:
    return [side for axis in reversed(range(len(pad) // 2)) for side in pad[2 * axis : 2 * axis + 2]]


def _convolution(apply: Callable[..., Tensor], summed_axes: Callable[[Tensor], list[int]]) -> Evaluator:
    """Wrap a float convolution of one weight tensor, so that it is exact on integers and takes samples."""

    def convolve(
        x: Tensor, weight: Tensor, bias: Tensor, input_zp: int = 0, weight_zp: int = 0, **attrs: Any
    ) -> Tensor:
        weight = weight.short() - weight_zp if weight_zp else weight
        if max(len(weight), len(bias)) > 1:
            samples = zip(*(tensor.split(1) for tensor in _for_each_sample(x, weight, bias)), strict=True)
            return torch.cat([convolve(x, weight, bias, input_zp, **attrs) for x, weight, bias in samples])
        if x.is_floating_point():
            return _channels_last(
                apply(_channels_first(x).float(), weight[0].float(), bias[0].float(), **attrs), len(x)
            )
        reach = int(weight[0].short().abs().sum(summed_axes(weight[0])).max()) << 8 * x.element_size()
        exact = torch.float32 if reach < _EXACT_IN_FLOAT32 else torch.float64
        sums = apply(_channels_first(x).to(exact) - input_zp, weight[0].to(exact), None, **attrs)
        return _channels_last(sums, len(x)).to(bias.dtype) + bias[0]

    return convolve


def _dense(x: Tensor, weight: Tensor, bias: Tensor | None, pad: Shape, groups: int = 1, **steps: Shape) -> Tensor:
    convolve = F.conv2d if x.ndim == 4 else F.conv3d
    if pad[::2] != pad[1::2]:
        x, pad = F.pad(x, _torch_padding(pad)), (0,) * len(pad)
    elif math.prod(weight.shape[1:-1]) == groups == max(steps["stride"]) == 1 and not any(pad):
        return F.linear(x.movedim(1, -1), weight.flatten(1), bias).movedim(-1, 1)
    return convolve(x, weight.movedim(-1, 1), bias, steps["stride"], pad[::2], steps["dilation"], groups)


def _depthwise(x: Tensor, weight: Tensor, bias: Tensor | None, **attrs: Any) -> Tensor:
    return _dense(x, weight.flatten(2).permute(2, 0, 1)[..., None].contiguous(), bias, groups=x.shape[1], **attrs)


def _transposed(x: Tensor, weight: Tensor, bias: Tensor | None, out_pad: Shape, stride: Shape) -> Tensor:
    y = F.pad(F.conv_transpose2d(x, weight.permute(3, 0, 1, 2), stride=stride), _torch_padding(out_pad))
    return y if bias is None else y + bias[:, None, None]


EVALUATORS |= dict.fromkeys(("CONV2D", "CONV3D"), _convolution(_dense, lambda weight: list(range(1, weight.ndim))))
EVALUATORS["DEPTHWISE_CONV2D"] = _convolution(_depthwise, lambda _: [0, 1])
EVALUATORS["TRANSPOSE_CONV2D"] = _convolution(_transposed, lambda _: [1, 2, 3])


@_evaluates("MAX_POOL2D")
def _max_pool(x: Tensor, kernel: Shape, stride: Shape, pad: Shape) -> Tensor:
    padded = F.pad(_channels_first(x).float(), _torch_padding(pad), value=-math.inf)
    return _channels_last(F.max_pool2d(padded, kernel, stride), len(x))


@_evaluates("AVG_POOL2D")
def _average_pool(x: Tensor, kernel: Shape, stride: Shape, pad: Shape, input_zp: int = 0, output_zp: int = 0) -> Tensor:
    def window_sums(cells: Tensor) -> Tensor:
        return F.avg_pool2d(F.pad(cells, _torch_padding(pad)), kernel, stride, divisor_override=1)

    cells = _channels_first(x.float() if x.is_floating_point() else x.double() - input_zp)
    sums, counts = window_sums(cells), window_sums(torch.ones_like(cells[:1, :1]))
    if x.is_floating_point():
        return _channels_last(sums / counts, len(x))
    bits = torch.frexp(counts - 1).exponent.long()  # TOSA divides by multiplying with this reciprocal.
    multiplier = (((1 << 30) + 1) << bits) // counts.long()
    means = ((sums.long() * multiplier + (1 << (29 + bits))) >> (30 + bits)) + output_zp
    return _channels_last(means.clamp(torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max), len(x))


@_evaluates("RESIZE")
def _resize(x: Tensor, scale: Shape, offset: Shape, border: Shape, mode: str) -> Tensor:
    for i, axis in enumerate((2, 3)):
        up, down = scale[2 * i : 2 * i + 2]
        last = x.shape[axis] - 1
        positions = torch.arange(offset[i], last * up + border[i] + 1, down)
        below, part = positions // up, positions % up
        if mode == "NEAREST":
            x = x.index_select(axis, (below + (2 * part >= up)).clamp(0, last))
            continue
        low, high = (x.index_select(axis, (below + step).clamp(0, last)) for step in (0, 1))
        part = part.reshape(-1, *(1,) * (4 - axis))
        x = low * (1 - part / up) + high * (part / up) if x.is_floating_point() else low * (up - part) + high * part
    return x

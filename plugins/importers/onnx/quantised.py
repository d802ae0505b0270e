"""QDQ and QLinear models. Each operator becomes its float one, between PyTorch's quantize and dequantize."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from armpipe import api
from armpipe.api import Aten, Node

from . import elementwise, layers, movement, recurrent, reductions
from .shared import Table, along, dtype_of

FP32, UINT8 = api.DType.FP32, api.DType.UINT8

_QUANTIZE = "quantized_decomposed.quantize_per_tensor.default"
_DEQUANTIZE = "quantized_decomposed.dequantize_per_tensor.default"
_MOVES = {*movement.TABLE, "Gather", "MaxPool", "Resize"} - {"Concat", "Pad", "Shape", "Size", "SequenceConstruct"}
_MOVES -= {"SequenceInsert", "SplitToSequence"}


def _spread(g: Aten, given: Node | None, x: Node, axis: int, block_size: int) -> api.Array:
    values = g.value(given) if given else np.zeros(())
    if block_size:
        return values.take(np.arange(x.shape[axis]) // block_size, axis)
    return values.reshape(()) if values.size == 1 else along(g, g.const(values), axis, x.rank).value


def quantise(
    g: Aten,
    x: Node,
    scale: Node,
    zero: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    **_: Any,
) -> Node:
    dtype = zero.dtype if zero else dtype_of(output_dtype) if output_dtype else UINT8
    if dtype.bits > 16:
        raise api.ArmpipeError("its codes are uint16, and TOSA has 16 bits only with a sign; quantise to int16")
    steps, offsets = (_spread(g, each, x, axis, block_size) for each in (scale, zero))
    if x.is_constant:
        return g.const((np.rint(x.value / steps) + offsets).clip(*dtype.limits), dtype)
    if steps.size > 1:
        raise api.ArmpipeError(
            "it gives a computed tensor a scale for each channel, and in TOSA only weights have those"
        )
    codes: Node = g.call(_QUANTIZE, g.cast(x, FP32), float(steps), int(offsets), *dtype.limits, dtype)
    return codes


def dequantise(
    g: Aten,
    x: Node,
    scale: Node,
    zero: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Node:
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype
    if x.dtype.is_float:  # From DynamicQuantizeLinear.
        return x
    steps, offsets = (_spread(g, each, x, axis, block_size) for each in (scale, zero))
    if x.dtype.bits > 16 or block_size:
        return g.mul(g.sub(g.cast(x, dtype), g.const(offsets, dtype)), g.const(steps, dtype))
    if steps.size == 1:
        return g.cast(g.call(_DEQUANTIZE, x, float(steps), int(offsets), *x.dtype.limits, x.dtype), dtype)
    scales, zeros = (
        g.const(steps.ravel(), FP32),
        g.const(np.broadcast_to(offsets, steps.shape).ravel(), api.DType.INT64),
    )
    op = "quantized_decomposed.dequantize_per_channel.default"
    return g.cast(g.call(op, x, scales, zeros, axis % x.rank, *x.dtype.limits, x.dtype), dtype)


def on_values(g: Aten, op: str, function: Callable[..., Any], inputs: Sequence[Any], attributes: dict[str, Any]) -> Any:
    """An operator that only moves codes is given their values, so that the scale stays known."""
    if op not in _MOVES or not isinstance(codes := next(iter(inputs), None), Node) or codes.op != _QUANTIZE:
        return function(g, *inputs, **attributes)
    grid = [codes.attrs["arguments"][key] for key in ("scale", "zero_point", "quant_min", "quant_max", "dtype")]
    moved = function(g, g.call(_DEQUANTIZE, codes, *grid), *inputs[1:], **attributes)
    return [g.call(_QUANTIZE, each, *grid) for each in ([moved] if isinstance(moved, Node) else moved)]


def _reals(g: Aten, triples: Sequence[Any], axes: Sequence[int] = ()) -> list[Node]:
    """Each input comes with its scale and its zero point."""
    starts = range(0, len(triples), 3)
    return [dequantise(g, *triples[at : at + 3], axis=axis) for at, axis in zip(starts, [*axes, *starts], strict=False)]


def _bias(g: Aten, codes: Node | None, inputs: Sequence[Any]) -> Node | None:
    return codes and g.mul(g.cast(codes, FP32), g.mul(inputs[1], inputs[4]))


def convolution(g: Aten, *inputs: Any, **given: Any) -> Node:
    x, weight = _reals(g, inputs[:6], (1, 0))
    bias = _bias(g, inputs[8] if len(inputs) > 8 else None, inputs)
    return quantise(g, layers.convolution(g, x, weight, bias, **given), *inputs[6:8])


def gemm(g: Aten, *inputs: Any, transB: int = 0, alpha: float = 1, **given: Any) -> Node:
    x, weight = _reals(g, inputs[:6], (0, 1 - transB))
    bias, *result = inputs[6:] or [None]
    y = layers.gemm(g, x, weight, _bias(g, bias, inputs), alpha=alpha, beta=alpha, transB=transB, **given)
    return quantise(g, y, *result) if any(result) else y


def between_scales(
    function: Callable[..., Any], count: int, g: Aten, *inputs: Any, channels_last: int = 0, **given: Any
) -> Node:
    reals = _reals(g, inputs[: 3 * count], (0, -1))
    y = function(g, *(g.movedim(x, -1, 1) if channels_last else x for x in reals), **given)
    return quantise(g, g.movedim(y, 1, -1) if channels_last else y, *inputs[3 * count :])


def softmax(g: Aten, *inputs: Any, axis: int = -1, **given: Any) -> Node:
    """Its attribute `opset` is that of the Softmax that it stands for."""
    return between_scales(reductions.TABLE["Softmax"], 1, g, *inputs, axis=axis, **given)


def _centred(g: Aten, x: Node, zero: Node | None, axis: int) -> Node:
    """Codes less their zero point, as real numbers. Constant ones keep their steps."""
    return dequantise(g, x, g.const(np.ones(zero.size if zero and x.is_constant else 1, np.float32)), zero, axis=axis)


def of_integers(
    function: Callable[..., Any],
    axis: int,
    g: Aten,
    x: Node,
    y: Node,
    x_zero: Any = None,
    y_zero: Any = None,
    **given: Any,
) -> Node:
    """The sums are left as floats, which exporters cast them to next."""
    if not x.dtype.is_float and not y.dtype.is_float:
        raise api.ArmpipeError("it is imported only after DynamicQuantizeLinear; quantise the model to QDQ")
    result: Node = function(g, _centred(g, x, x_zero, 0), _centred(g, y, y_zero, axis), **given)
    return result


def dynamic_matmul(g: Aten, x: Node, weight: Node, scale: Node, zero: Any = None, bias: Any = None) -> Node:
    return g.add(g.matmul(x, dequantise(g, weight, scale, zero, axis=-1)), bias or 0)


def dynamic_lstm(g: Aten, x: Node, *inputs: Any, **given: Any) -> list[Node]:
    weights = []
    for codes, scale, zero in ((inputs[0], *inputs[7:9]), (inputs[1], *inputs[9:11])):
        offsets, steps = (g.reshape(g.cast(each, FP32), [codes.shape[0], -1, 1]) for each in (zero, scale))
        weights.append(g.mul(g.sub(g.cast(g.transpose(codes, 1, 2), FP32), offsets), steps))
    return recurrent.layer("lstm", g, x, *weights, *inputs[2:7], **given)


DYNAMIC: Table = {
    "DynamicQuantizeLinear": lambda g, x: [x, g.const(1.0), g.const(0, UINT8)],
    "com.microsoft.DynamicQuantizeLSTM": dynamic_lstm,
    "com.microsoft.DynamicQuantizeMatMul": dynamic_matmul,
}
_BETWEEN_SCALES = {"Add": 2, "Mul": 2, "AveragePool": 1, "GlobalAveragePool": 1, "LeakyRelu": 1, "Sigmoid": 1}
TABLE: Table = {
    **DYNAMIC,
    **{
        f"com.microsoft.QLinear{op}": partial(between_scales, (elementwise.TABLE | layers.TABLE)[op], count)
        for op, count in _BETWEEN_SCALES.items()
    },
    "ConvInteger": partial(of_integers, layers.convolution, 0),
    "DequantizeLinear": dequantise,
    "MatMulInteger": partial(of_integers, layers.TABLE["MatMul"], -1),
    "QLinearConv": convolution,
    "QLinearMatMul": partial(between_scales, layers.TABLE["MatMul"], 2),
    "QuantizeLinear": quantise,
    "com.microsoft.DequantizeLinear": dequantise,
    "com.microsoft.QGemm": gemm,
    "com.microsoft.QLinearConcat": lambda g, scale, zero, *parts, axis: quantise(
        g, g.cat(_reals(g, parts), axis), scale, zero
    ),
    "com.microsoft.QLinearSoftmax": softmax,
    "com.microsoft.QuantizeLinear": quantise,
}

"""TensorFlow Lite Micro's operators for the primitives, with the types and ranks that its own kernels take."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from armpipe import api

from .listing import BOOL, COPY, FP32, INT32, VIEW, KernelCall, Runtime, Table, Tensor

INT8, INT16 = api.DType.INT8, api.DType.INT16
_HIGHEST_RANK = 4
_ANY_RANK = ("CAST", "DEQUANTISE", "QUANTISE", "ROWS")
_VALID = np.int8(1)


@dataclass(frozen=True)
class Builtin:
    code: int  # In the schema's BuiltinOperator.
    method: str  # Of MicroMutableOpResolver, after "Add".
    types: tuple[api.DType, ...] = (FP32,)  # Integers only where it leaves their scales alone.
    options: int = 0  # In the schema's BuiltinOptions.


@dataclass(frozen=True)
class BuiltinCall:
    operator: Builtin
    inputs: Sequence[Tensor]
    options: Table = field(default_factory=dict)


_RESHAPE, _DEPTHWISE = Builtin(22, "Reshape"), Builtin(4, "DepthwiseConv2D", options=2)
_OPERATORS = {
    "ABS": Builtin(101, "Abs"),
    "ADD": Builtin(0, "Add", (FP32, INT32), 11),
    "ARGMAX": Builtin(56, "ArgMax", (FP32, INT8), 40),
    "CAST": Builtin(53, "Cast", (FP32, INT8, INT16, INT32)),
    "CEIL": Builtin(104, "Ceil"),
    "CONCAT": Builtin(2, "Concatenation", (FP32, INT32, BOOL), 10),
    "CONV": Builtin(3, "Conv2D", options=1),
    "COS": Builtin(108, "Cos"),
    "CUMSUM": Builtin(128, "CumSum", options=102),
    "DEQUANTISE": Builtin(6, "Dequantize", (INT8, INT16)),
    "EQUAL": Builtin(71, "Equal", (FP32, INT32, BOOL)),
    "EXP": Builtin(47, "Exp"),
    "FLOOR": Builtin(8, "Floor"),
    "GREATER": Builtin(61, "Greater", (FP32, INT32)),
    "GREATER_EQUAL": Builtin(62, "GreaterEqual", (FP32, INT32)),
    "LOG": Builtin(73, "Log"),
    "LOGICAL_AND": Builtin(86, "LogicalAnd", (BOOL,)),
    "LOGICAL_NOT": Builtin(87, "LogicalNot", (BOOL,)),
    "LOGICAL_OR": Builtin(84, "LogicalOr", (BOOL,)),
    "MATMUL": Builtin(126, "BatchMatMul", options=101),
    "MAXIMUM": Builtin(55, "Maximum", (FP32, INT32)),
    "MINIMUM": Builtin(57, "Minimum", (FP32, INT32)),
    "MUL": Builtin(18, "Mul", (FP32, INT32), 21),
    "NOT_EQUAL": Builtin(72, "NotEqual", (FP32, INT32, BOOL)),
    "PAD": Builtin(60, "PadV2", (FP32, INT32)),
    "QUANTISE": Builtin(114, "Quantize"),
    "RECIPROCAL": Builtin(42, "Div", options=29),
    "REDUCE_MAX": Builtin(82, "ReduceMax", options=27),
    "REDUCE_SUM": Builtin(74, "Sum", options=27),
    "ROUND": Builtin(116, "Round"),
    "ROWS": Builtin(36, "Gather", (FP32, INT8), 23),
    "RSQRT": Builtin(76, "Rsqrt"),
    "SELECT": Builtin(123, "SelectV2"),
    "SIGMOID": Builtin(14, "Logistic"),
    "SIN": Builtin(66, "Sin"),
    "SLICE": Builtin(45, "StridedSlice", (FP32, INT8, INT16, INT32, BOOL), 32),
    "SOFTMAX": Builtin(25, "Softmax", options=9),
    "SUB": Builtin(41, "Sub", (FP32, INT32), 28),
    "TANH": Builtin(28, "Tanh"),
    "TRANSPOSE": Builtin(39, "Transpose", (FP32, INT8)),
}


def _takes(name: str, operands: Sequence[Tensor]) -> bool:
    typed = operands[name == "SELECT"]
    fits = name in _ANY_RANK or all(len(x.shape) <= _HIGHEST_RANK for x in operands)
    return name in _OPERATORS and typed.dtype in _OPERATORS[name].types and fits


RUNTIME = Runtime("TensorFlow Lite Micro", _takes, wide=FP32, checks_indices=False)


def use(call: KernelCall) -> BuiltinCall:
    def const(values: object, dtype: api.DType = INT32) -> Tensor:
        array = np.array(values, dtype.numpy)
        return Tensor(array.shape, dtype, array)

    (x, *_), (y,), attrs = call.inputs, call.outputs, call.attrs
    if call.name in (VIEW, COPY):
        return BuiltinCall(_RESHAPE, [x, const(y.shape)])
    operator = _OPERATORS[call.name]
    match call.name:
        case "ARGMAX":
            return BuiltinCall(operator, [x, const([attrs["axis"]])], {0: np.int8(2)})  # The index is an int32.
        case "CONCAT" | "ROWS":
            return BuiltinCall(operator, call.inputs, {0: np.int32(attrs["axis"])})
        case "CONV":
            stride, dilation = ([np.int32(step) for step in attrs[key][::-1]] for key in ("stride", "dilation"))
            multiplier = [np.int32(y.shape[-1] // x.shape[-1])] * attrs["is_depthwise"]
            fields = _VALID, *stride, *multiplier, np.int8(0), *dilation
            return BuiltinCall(_DEPTHWISE if attrs["is_depthwise"] else operator, call.inputs, dict(enumerate(fields)))
        case "CUMSUM":
            return BuiltinCall(operator, [x, const([len(x.shape) - 1])])
        case "PAD":
            return BuiltinCall(operator, [x, const(attrs["padding"]), const([attrs["value"]], x.dtype)])
        case "RECIPROCAL":
            return BuiltinCall(operator, [const([1], x.dtype), x])
        case "REDUCE_MAX" | "REDUCE_SUM":
            return BuiltinCall(operator, [x, const([attrs["axis"]])], {0: np.bool_(True)})
        case "SLICE":
            return BuiltinCall(
                operator, [x, *map(const, (attrs["start"], np.add(attrs["start"], y.shape), [1] * len(x.shape)))]
            )
        case "SOFTMAX":
            return BuiltinCall(operator, [x], {0: np.float32(1)})
        case "TRANSPOSE":
            return BuiltinCall(operator, [x, const(attrs["perms"])])
    return BuiltinCall(operator, call.inputs)

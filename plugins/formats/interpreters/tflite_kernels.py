"""TensorFlow Lite Micro's operators for the primitives, with the types and ranks that its own kernels take."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from armpipe import api

from .listing import BOOL, COPY, FP32, INT32, VIEW, Call, Runtime, Table, Tensor

INT8, INT16 = api.DType.INT8, api.DType.INT16
_HIGHEST_RANK = 4
_ANY_RANK = ("CAST", "DEQUANTISE", "QUANTISE", "ROWS")
_VALID = np.int8(1)


@dataclass(frozen=True)
class Operator:
    code: int  # In the schema's BuiltinOperator.
    method: str  # Of MicroMutableOpResolver, after "Add".
    types: tuple[api.DType, ...] = (FP32,)  # Integers only where it leaves their scales alone.
    options: int = 0  # In the schema's BuiltinOptions.


@dataclass(frozen=True)
class Use:
    operator: Operator
    inputs: Sequence[Tensor]
    options: Table = field(default_factory=dict)


_RESHAPE, _DEPTHWISE = Operator(22, "Reshape"), Operator(4, "DepthwiseConv2D", options=2)
_OPERATORS = {
    "ABS": Operator(101, "Abs"),
    "ADD": Operator(0, "Add", (FP32, INT32), 11),
    "ARGMAX": Operator(56, "ArgMax", (FP32, INT8), 40),
    "CAST": Operator(53, "Cast", (FP32, INT8, INT16, INT32)),
    "CEIL": Operator(104, "Ceil"),
    "CONCAT": Operator(2, "Concatenation", (FP32, INT32, BOOL), 10),
    "CONV": Operator(3, "Conv2D", options=1),
    "COS": Operator(108, "Cos"),
    "CUMSUM": Operator(128, "CumSum", options=102),
    "DEQUANTISE": Operator(6, "Dequantize", (INT8, INT16)),
    "EQUAL": Operator(71, "Equal", (FP32, INT32, BOOL)),
    "EXP": Operator(47, "Exp"),
    "FLOOR": Operator(8, "Floor"),
    "GREATER": Operator(61, "Greater", (FP32, INT32)),
    "GREATER_EQUAL": Operator(62, "GreaterEqual", (FP32, INT32)),
    "LOG": Operator(73, "Log"),
    "LOGICAL_AND": Operator(86, "LogicalAnd", (BOOL,)),
    "LOGICAL_NOT": Operator(87, "LogicalNot", (BOOL,)),
    "LOGICAL_OR": Operator(84, "LogicalOr", (BOOL,)),
    "MATMUL": Operator(126, "BatchMatMul", options=101),
    "MAXIMUM": Operator(55, "Maximum", (FP32, INT32)),
    "MINIMUM": Operator(57, "Minimum", (FP32, INT32)),
    "MUL": Operator(18, "Mul", (FP32, INT32), 21),
    "NOT_EQUAL": Operator(72, "NotEqual", (FP32, INT32, BOOL)),
    "PAD": Operator(60, "PadV2", (FP32, INT32)),
    "QUANTISE": Operator(114, "Quantize"),
    "RECIPROCAL": Operator(42, "Div", options=29),
    "REDUCE_MAX": Operator(82, "ReduceMax", options=27),
    "REDUCE_SUM": Operator(74, "Sum", options=27),
    "ROUND": Operator(116, "Round"),
    "ROWS": Operator(36, "Gather", (FP32, INT8), 23),
    "RSQRT": Operator(76, "Rsqrt"),
    "SELECT": Operator(123, "SelectV2"),
    "SIGMOID": Operator(14, "Logistic"),
    "SIN": Operator(66, "Sin"),
    "SLICE": Operator(45, "StridedSlice", (FP32, INT8, INT16, INT32, BOOL), 32),
    "SOFTMAX": Operator(25, "Softmax", options=9),
    "SUB": Operator(41, "Sub", (FP32, INT32), 28),
    "TANH": Operator(28, "Tanh"),
    "TRANSPOSE": Operator(39, "Transpose", (FP32, INT8)),
}


def _takes(name: str, operands: Sequence[Tensor]) -> bool:
    typed = operands[name == "SELECT"]
    fits = name in _ANY_RANK or all(len(x.shape) <= _HIGHEST_RANK for x in operands)
    return name in _OPERATORS and typed.dtype in _OPERATORS[name].types and fits


RUNTIME = Runtime("TensorFlow Lite Micro", _takes, wide=FP32, checks_indices=False)


def use(call: Call) -> Use:
    def const(values: object, dtype: api.DType = INT32) -> Tensor:
        array = np.array(values, dtype.numpy)
        return Tensor(array.shape, dtype, array)

    (x, *_), (y,), attrs = call.inputs, call.outputs, call.attrs
    if call.name in (VIEW, COPY):
        return Use(_RESHAPE, [x, const(y.shape)])
    operator = _OPERATORS[call.name]
    match call.name:
        case "ARGMAX":
            return Use(operator, [x, const([attrs["axis"]])], {0: np.int8(2)})  # The index is an int32.
        case "CONCAT" | "ROWS":
            return Use(operator, call.inputs, {0: np.int32(attrs["axis"])})
        case "CONV":
            stride, dilation = ([np.int32(step) for step in attrs[key][::-1]] for key in ("stride", "dilation"))
            multiplier = [np.int32(y.shape[-1] // x.shape[-1])] * attrs["is_depthwise"]
            fields = _VALID, *stride, *multiplier, np.int8(0), *dilation
            return Use(_DEPTHWISE if attrs["is_depthwise"] else operator, call.inputs, dict(enumerate(fields)))
        case "CUMSUM":
            return Use(operator, [x, const([len(x.shape) - 1])])
        case "PAD":
            return Use(operator, [x, const(attrs["padding"]), const([attrs["value"]], x.dtype)])
        case "RECIPROCAL":
            return Use(operator, [const([1], x.dtype), x])
        case "REDUCE_MAX" | "REDUCE_SUM":
            return Use(operator, [x, const([attrs["axis"]])], {0: np.bool_(True)})
        case "SLICE":
            return Use(
                operator, [x, *map(const, (attrs["start"], np.add(attrs["start"], y.shape), [1] * len(x.shape)))]
            )
        case "SOFTMAX":
            return Use(operator, [x], {0: np.float32(1)})
        case "TRANSPOSE":
            return Use(operator, [x, const(attrs["perms"])])
    return Use(operator, call.inputs)

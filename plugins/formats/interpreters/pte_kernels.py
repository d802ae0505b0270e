"""ExecuTorch's kernels for the primitives: the out variants in its portable and quantized libraries."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from armpipe import api

from .listing import COPY, KernelCall, Runtime, Tensor

INT64 = api.DType.INT64
TYPES = {
    api.DType.UINT8: 0,
    api.DType.INT8: 1,
    api.DType.INT16: 2,
    api.DType.INT32: 3,
    INT64: 4,
    api.DType.FP16: 5,
    api.DType.FP32: 6,
    api.DType.FP64: 7,
    api.DType.BOOL: 11,
    api.DType.BF16: 15,
}

_SAME_NAME = "ABS CEIL COS ERF EXP FLOOR LOG MAXIMUM MINIMUM MUL RECIPROCAL ROUND RSQRT SIGMOID SIN TANH"
_SAME_NAME += " BITWISE_NOT LOGICAL_AND LOGICAL_NOT LOGICAL_OR"
# These take their operands and nothing else.
_PLAIN = {
    **{name: f"{name.lower()}.out" for name in _SAME_NAME.split()},
    **{f"BITWISE_{name}": f"bitwise_{name.lower()}.Tensor_out" for name in ("AND", "OR", "XOR")},
    "EQUAL": "eq.Tensor_out",
    "GREATER": "gt.Tensor_out",
    "GREATER_EQUAL": "ge.Tensor_out",
    "LOGICAL_LEFT_SHIFT": "bitwise_left_shift.Tensor_out",
    "MATMUL": "bmm.out",
    "NOT_EQUAL": "ne.Tensor_out",
    "POW": "pow.Tensor_Tensor_out",
    "RIGHT_SHIFT": "bitwise_right_shift.Tensor_out",
    "SELECT": "where.self_out",
}
_OTHERS = """
    ADD ARGMAX CAST CHANNELS_FIRST_CONV CONCAT CUMSUM DEQUANTISE INTDIV LAYER_NORM PAD QUANTISE REDUCE_MAX REDUCE_MIN
    REDUCE_PRODUCT REDUCE_SUM ROWS SLICE SOFTMAX SUB TOP_K TRANSPOSE
"""

RUNTIME = Runtime("ExecuTorch", lambda name, _: name in _PLAIN or name in _OTHERS.split(), wide=INT64)


@dataclass(frozen=True)
class PteCall:
    """A kernel, its arguments as its schema has them, and the tensors that it fills."""

    kernel: str
    arguments: Sequence[Any]
    outputs: Sequence[Tensor]


def uses(call: KernelCall) -> Iterator[PteCall]:
    def aten(kernel: str, *arguments: Any, into: Tensor | None = None) -> PteCall:
        return PteCall(f"aten::{kernel}", arguments, [into] if into else call.outputs)

    (x, *others), y, attrs = call.inputs, call.outputs[0], call.attrs
    match call.name:
        case "ADD" | "SUB":
            yield aten(f"{call.name.lower()}.out", x, *others, 1)
        case "ARGMAX":
            yield aten("argmax.out", x, attrs["axis"], False, into=(index := Tensor(y.shape, INT64)))
            yield aten("_to_copy.out", index, False, None)
        case name if name in ("CAST", COPY):
            yield aten("_to_copy.out", x, False, None)
        case "CHANNELS_FIRST_CONV":
            steps = [*attrs["stride"]], [0, 0], [*attrs["dilation"]]
            yield aten("convolution.out", x, *others, *steps, False, [0, 0], attrs["groups"])
        case "CONCAT":
            yield aten("cat.out", [*call.inputs], attrs["axis"])
        case "CUMSUM":
            yield aten("cumsum.out", x, -1, None)
        case "DEQUANTISE" | "QUANTISE":
            port, kernel = attrs["port"], call.name.lower().replace("ise", "ize")
            grid = float(port.scale), port.zero_point or 0, *map(int, port.dtype.limits), TYPES[port.dtype]
            out_dtype = [None] * (call.name == "DEQUANTISE")
            yield PteCall(f"quantized_decomposed::{kernel}_per_tensor.out", [x, *grid, *out_dtype], [y])
        case "INTDIV":
            yield aten("div.out_mode", x, *others, "trunc")
        case "LAYER_NORM":
            yield aten("native_layer_norm.out", x, [*attrs["sizes"]], *others, float(attrs["eps"]))
        case "PAD":
            sides = [side for pair in attrs["padding"][::-1] for side in pair]
            yield aten("constant_pad_nd.out", x, sides, (float if x.dtype.is_float else int)(attrs["value"]))
        case "REDUCE_MAX" | "REDUCE_MIN":
            yield aten(f"a{call.name[-3:].lower()}.out", x, [attrs["axis"]], True)
        case "REDUCE_PRODUCT":
            yield aten("prod.int_out", x, attrs["axis"], True, TYPES[x.dtype])
        case "REDUCE_SUM":
            yield aten("sum.IntList_out", x, [attrs["axis"]], True, TYPES[x.dtype])
        case "ROWS":
            yield aten("index_select.out", x, attrs["axis"], *others)
        case "SLICE":
            for axis in [axis for axis, size in enumerate(y.shape) if size != x.shape[axis]] or [0]:
                shape, start = y.shape[: axis + 1] + x.shape[axis + 1 :], attrs["start"][axis]
                part = y if shape == y.shape else Tensor(shape, x.dtype)
                yield aten("slice_copy.Tensor_out", x, axis, start, start + shape[axis], 1, into=part)
                x = part
        case "SOFTMAX":
            yield aten("_softmax.out", x, -1, False)
        case "TOP_K":
            yield aten("topk.values", x, *(attrs[key] for key in ("k", "dim", "largest", "sorted")))
        case "TRANSPOSE":
            yield aten("permute_copy.out", x, [*attrs["perms"]])
        case _:
            yield aten(_PLAIN[call.name], x, *others)

"""What several of this plugin's modules need."""

from collections.abc import Callable, Sequence
from typing import Any

from armpipe import api
from armpipe.api import Aten, Node

Table = dict[str, Callable[..., Any]]
Pairs = list[tuple[int, int]]

INT64, BOOL = api.DType.INT64, api.DType.BOOL

# By their numbers in TensorProto.DataType. Unsigned and 4-bit integers are held in a type that has all their values.
_TYPES = {1: "float32", 2: "uint8", 3: "int8", 4: "int32", 5: "int16", 6: "int32", 7: "int64", 9: "bool", 10: "float16"}
_TYPES |= {11: "float64", 12: "int64", 13: "int64", 16: "bfloat16", 21: "uint8", 22: "int8"}
NOT_AT_PORTS = (4, 12, 13, 21, 22)


def dtype_of(number: int) -> api.DType:
    if number not in _TYPES:
        raise api.ArmpipeError(f"it has ONNX's element type {number}, and TOSA has no text, complex or 8-bit floats")
    return api.DType(_TYPES[number])


def numbers(g: Aten, given: Node | None, attribute: Sequence[int] | None = None) -> list[int]:
    """Later opsets give as an input what earlier ones gave as an attribute."""
    return [int(each) for each in (g.value(given).ravel() if given else attribute or ())]


def padded(g: Aten, x: Node, pairs: Sequence[Sequence[int]], value: float = 0) -> Node:
    """The pairs are for the last axes."""
    sides = [int(side) for pair in reversed(pairs) for side in pair]
    return g.constant_pad_nd(x, sides, value) if any(sides) else x


def along(g: Aten, values: Node, axis: int, rank: int) -> Node:
    """A vector, shaped to broadcast along one axis."""
    return g.reshape(values, [-1 if at == axis % rank else 1 for at in range(rank)])

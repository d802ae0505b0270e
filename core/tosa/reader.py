"""A TOSA 1.0 file of integer operators, as `writer` makes them, as a graph again."""

import math
import struct
from typing import Any

import numpy as np
from flatbuffers.table import Table
from tosa_tools import tosa_serializer as ts

from ..errors import TosaError
from ..ir.dtypes import Array, DType
from ..ir.graph import CONST, INPUT, Graph, Node
from .operators import infer, require

_TYPES = {int(getattr(ts.DType, name)): DType[name] for name in ("BOOL", "INT4", "INT8", "INT16", "INT32", "INT48")}
_OPS = {int(code): name for name, code in ts.Op.__members__.items()}
# The attributes that come as constant operands, after an operator's own.
_PARAMETERS = {
    **dict.fromkeys(("CONV2D", "CONV3D", "DEPTHWISE_CONV2D", "TRANSPOSE_CONV2D"), "input_zp weight_zp"),
    **dict.fromkeys(("AVG_POOL2D", "NEGATE"), "input_zp output_zp"),
    "MATMUL": "a_zp b_zp",
    "RESCALE": "multiplier shift input_zp output_zp",
    "MUL": "shift",
    "TABLE": "table",
    "PAD": "padding value",
    "RESHAPE": "shape",
    "SLICE": "start size",
    "TILE": "multiples",
    "RESIZE": "scale offset border",
}
# The lists of numbers with which an operator's attribute begins, in the schema's order.
_VECTORS = {
    **dict.fromkeys(("CONV2D", "CONV3D", "DEPTHWISE_CONV2D"), "pad stride dilation"),
    **dict.fromkeys(("AVG_POOL2D", "MAX_POOL2D"), "kernel stride pad"),
    "TRANSPOSE_CONV2D": "out_pad stride",
    "TRANSPOSE": "perms",
}


class _Object:
    """A table of the file, with its fields by number."""

    def __init__(self, data: bytes, pointer: int) -> None:
        self._data, self._table = data, Table(data, pointer + struct.unpack_from("<I", data, pointer)[0])

    def number(self, field: int, code: str = "i") -> int:
        offset = self._table.Offset(4 + 2 * field)
        return struct.unpack_from(f"<{code}", self._data, self._table.Pos + offset)[0] if offset else 0

    def numbers(self, field: int, code: str = "i4") -> Array:
        start, count = self._vector(field)
        return np.frombuffer(self._data, f"<{code}", count, start)

    def text(self, field: int) -> bytes:
        return self.numbers(field, "u1").tobytes()

    def texts(self, field: int) -> list[bytes]:
        start, count = self._vector(field)
        return [self._table.String(start + 4 * index) for index in range(count)]

    def object(self, field: int) -> "_Object":
        return _Object(self._data, self._table.Pos + self._table.Offset(4 + 2 * field))

    def objects(self, field: int) -> list["_Object"]:
        start, count = self._vector(field)
        return [_Object(self._data, start + 4 * index) for index in range(count)]

    def _vector(self, field: int) -> tuple[int, int]:
        offset = self._table.Offset(4 + 2 * field)
        start, count = (self._table.Vector(offset), self._table.VectorLen(offset)) if offset else (0, 0)
        require(count <= len(self._data), "a list is longer than the file")
        return start, count


def read(tosa: bytes) -> Graph:
    """Raises `TosaError` for any other file, be it valid or not."""
    try:
        root = _Object(tosa, 0)
        require(tosa[4:8] == b"TOSA" and root.object(0).number(0) == 1, "it is no TOSA 1.0")
        ((block,),) = (region.objects(1) for region in root.objects(1))
        return _graph(block)
    except (struct.error, ValueError, LookupError, TypeError, ArithmeticError) as error:
        raise TosaError(f"the file cannot be read: {error!r}") from None


def _graph(block: _Object) -> Graph:
    nodes = {tensor.text(0): _tensor(tensor) for tensor in block.objects(2)}
    shapes = {shape.text(0): shape.numbers(2, "u1").view("<i8") for shape in block.objects(5)}
    inputs, outputs = ([nodes[name] for name in block.texts(field)] for field in (3, 4))
    made = set(inputs)
    for operator in block.objects(1):
        if (name := _OPS[operator.number(0, "I")]) == "CONST_SHAPE":
            continue
        (node,), operands = (nodes[result] for result in operator.texts(4)), operator.texts(3)
        require(node not in made and (name == "CONST") == node.is_constant, "a tensor is made twice")
        if name != "CONST":
            keys = _PARAMETERS.get(name, "").split()
            own, given = operands[: len(operands) - len(keys)], operands[len(operands) - len(keys) :]
            values = [tuple((shapes[x] if x in shapes else nodes[x].value).ravel().tolist()) for x in given]
            node.op, node.inputs = f"tosa.{name}", tuple(nodes[x] for x in own)
            node.attrs = _attributes(node, dict(zip(keys, values, strict=True)), operator.object(2))
            require(made.issuperset(node.inputs), "a tensor is read before it is made")
            require(infer(node.op, node.inputs, node.attrs) == (node.shape, node.dtype), "a shape is wrong")
        made.add(node)
    require(made.issuperset(outputs), "an output is never made")
    return Graph(inputs, outputs)


def _tensor(tensor: _Object) -> Node:
    shape, dtype, data = tuple(tensor.numbers(1).tolist()), _TYPES[tensor.number(2, "I")], tensor.numbers(3, "u1")
    if not data.size:
        return Node(INPUT, (), shape, dtype)
    if dtype is DType.INT4:
        values = np.stack([data << 4, data], 1).view(np.int8).ravel() >> 4
    elif dtype is DType.INT48:
        values = np.pad(data.reshape(-1, 6), [(0, 0), (2, 0)]).view("<i8").ravel() >> 16
    else:
        values = data.view(dtype.numpy)
    return Node(CONST, (), shape, dtype, {"value": values[: math.prod(shape)].reshape(shape).copy()})


def _attributes(node: Node, attrs: dict[str, Any], fields: _Object) -> dict[str, Any]:
    name = node.op.removeprefix("tosa.")
    attrs |= {key: tuple(fields.numbers(field).tolist()) for field, key in enumerate(_VECTORS.get(name, "").split())}
    attrs |= {key: value[0] for key, value in attrs.items() if key.endswith("_zp") or key == "value" or name == "MUL"}
    if not attrs.get("weight_zp", 1):
        del attrs["weight_zp"]
    require(name != "TRANSPOSE_CONV2D" or "weight_zp" not in attrs, "its weights have a zero point")
    match name:
        case "RESCALE":
            rounding = ts.RoundingMode(fields.number(1, "I")).name
            require(rounding in ("SINGLE_ROUND", "DOUBLE_ROUND"), "it rounds inexactly")
            require(not fields.number(4, "?"), "its result is unsigned")
            attrs |= {"double_round": True} if rounding == "DOUBLE_ROUND" else {}
            return attrs | {"dtype": node.dtype, "input_unsigned": fields.number(3, "?")}
        case "NEGATE":
            require(not any(attrs.values()), "it has zero points")
            return {}
        case "CAST":
            return {"dtype": node.dtype}
        case "CLAMP":
            return {
                key: int(fields.numbers(field, "u1").view(node.dtype.numpy)[0])
                for field, key in enumerate(("low", "high"))
            }
        case "PAD":
            return attrs | {"padding": tuple(zip(attrs["padding"][::2], attrs["padding"][1::2], strict=True))}
        case "ARITHMETIC_RIGHT_SHIFT":
            return {"round": fields.number(0, "?")}
        case "RESIZE":
            return attrs | {"mode": ts.ResizeMode(fields.number(0, "I")).name}
        case "ARGMAX" | "CONCAT" | "REVERSE":
            return {"axis": fields.number(0)}
    return {"axes": (fields.number(0),)} if name.startswith("REDUCE") else attrs

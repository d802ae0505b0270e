"""TOSA 0.80 files: writing a graph as one, and reading one back, since no 0.80 reference model can be installed.

What 1.0 passes as constant operands, 0.80 holds in attributes, as armpipe's nodes do.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ethosu.vela.tosa.Attribute import Attribute
from ethosu.vela.tosa.DType import DType as FileType
from ethosu.vela.tosa.Op import Op
from ethosu.vela.tosa.ResizeMode import ResizeMode
from ethosu.vela.tosa.TosaGraph import TosaGraph

from armpipe.api import Array, DType, Graph, Node, Rejected, write_flatbuffer

# Each attribute's fields in the schema's order, as name:type; [] marks a vector.
_SCHEMA = {
    "Pool": "pad:i4[] kernel:i4[] stride:i4[] input_zp:i4 output_zp:i4 accumulator:u4",
    "Conv": "pad:i4[] stride:i4[] dilation:i4[] input_zp:i4 weight_zp:i4",
    "TransposeConv": "out_pad:i4[] stride:i4[] output_shape:i4[] input_zp:i4 weight_zp:i4",
    "Pad": "padding:i4[] value:i4 value_float:u1[]",
    "Axis": "axis:i4",
    "Reshape": "shape:i4[]",
    "Slice": "start:i4[] size:i4[]",
    "Tile": "multiples:i4[]",
    "Resize": "scale:i2[] offset:i2[] border:i2[] mode:u4",
    "Clamp": "low:i4 high:i4 low_float:u1[] high_float:u1[]",
    "Rescale": "input_zp:i4 output_zp:i4 multiplier:i4[] shift:i4[] scale32:u1 double_round:u1 per_channel:u1 "
    "input_unsigned:u1",
    "Mul": "shift:i4",
    "ArithmeticRightShift": "round:u1",
    "Transpose": "perms:i4[]",
    "Table": "table:i2[]",
    "MatMul": "a_zp:i4 b_zp:i4",
    "Negate": "input_zp:i4 output_zp:i4",
}
_FIELDS = {name: [field.split(":") for field in fields.split()] for name, fields in _SCHEMA.items()}
_ATTRIBUTE_OF = {
    **{op: name for op in vars(Op) for name in _SCHEMA if op.replace("_", "") == name.upper()},
    **dict.fromkeys(("AVG_POOL2D", "MAX_POOL2D"), "Pool"),
    **dict.fromkeys(("CONV2D", "CONV3D", "DEPTHWISE_CONV2D"), "Conv"),
    **dict.fromkeys(("ARGMAX", "CONCAT", "REVERSE", *(op for op in vars(Op) if op.startswith("REDUCE"))), "Axis"),
    "TRANSPOSE_CONV2D": "TransposeConv",
}
_MAY_BE_FLOAT = ("value", "low", "high")


def write(graph: Graph, names: Mapping[Node, str]) -> bytes:
    """Serialise a graph. Raises `Rejected` for layers that need an operator which came after 0.80."""
    nodes = graph.nodes()
    if newer := [node for node in nodes if not hasattr(Op, _name(node))]:
        raise Rejected({node.origin: f"{_name(node)} is not in TOSA 0.80; TOSA-1.0+FP has it" for node in newer})

    def names_of(some: Sequence[Node]) -> list[str]:
        return [names[node] for node in some]

    operators = [_operator(node) | {3: names_of(node.inputs), 4: [names[node]]} for node in nodes]
    tensors = [{0: names[node], **_tensor(node)} for node in (*graph.inputs, *nodes)]
    block = {0: "main", 1: operators, 2: tensors, 3: names_of(graph.inputs), 4: names_of(graph.outputs)}
    version = {0: np.int32(0), 1: np.int32(80), 2: np.int32(0), 3: np.bool_(False)}
    return write_flatbuffer({0: version, 1: [{0: "main", 1: [block]}]}, b"TOSA")


def _name(node: Node) -> str:
    return node.op.removeprefix("tosa.")


def _tensor(node: Node) -> dict[int, Any]:
    fields = {1: np.array(node.shape, np.int32), 2: np.uint32(getattr(FileType, node.dtype.name))}
    return fields | ({3: _packed(node.value, node.dtype).tobytes()} if node.is_constant else {})


def _operator(node: Node) -> dict[int, Any]:
    fields: dict[int, Any] = {0: np.uint32(getattr(Op, _name(node)))}
    if name := _ATTRIBUTE_OF.get(_name(node)):
        values = _as_fields(node)
        attribute = [
            np.asarray(values[key], f"<{code[:2]}").ravel() if "[" in code else np.dtype(code).type(values.get(key, 0))
            for key, code in _FIELDS[name]
        ]
        fields |= {1: np.uint8(getattr(Attribute, f"{name}Attribute")), 2: dict(enumerate(attribute))}
    return fields


def _as_fields(node: Node) -> dict[str, Any]:
    values, source = dict(node.attrs), node.inputs[0].dtype
    for key in set(_MAY_BE_FLOAT) & values.keys():
        with np.errstate(over="ignore"):
            values[f"{key}_float"] = np.array([values.pop(key) if source.is_float else 0], "<f4").view(np.uint8)
    if "axes" in values:
        (values["axis"],) = values["axes"]
    if "mode" in values:
        values["mode"] = getattr(ResizeMode, values["mode"])
    return values | {
        "accumulator": FileType.FP32 if source.is_float else FileType.INT32,
        "output_shape": node.shape,
        "scale32": source is not DType.INT48,
        "per_channel": len(values.get("multiplier", ())) > 1,
    }


def _packed(values: Array, dtype: DType) -> Array:
    flat = values.ravel()
    if dtype is DType.INT4:
        nibbles = np.pad(flat, (0, flat.size % 2)).astype(np.uint8) & 0xF
        return np.asarray(nibbles[::2] | nibbles[1::2] << 4)
    if dtype is DType.INT48:
        return flat.astype("<i8").view(np.uint8).reshape(-1, 8)[:, :6]
    return flat.astype(np.float32 if dtype is DType.BF16 else dtype.numpy).view(np.uint8)


def _unpacked(data: Array, dtype: DType) -> Array:
    if dtype is DType.INT4:
        return np.asarray(np.stack([data << 4, data], 1).view(np.int8).ravel() >> 4)
    if dtype is DType.INT48:
        return np.asarray(np.pad(data.reshape(-1, 6), [(0, 0), (2, 0)]).view("<i8").ravel() >> 16)
    return data.view(np.float32 if dtype is DType.BF16 else dtype.numpy).astype(dtype.numpy)


def read(tosa: bytes) -> tuple[Graph, dict[Node, str]]:
    """The graph in a file that `write` made, and the names of its tensors."""
    block = TosaGraph.GetRootAs(tosa).Regions(0).Blocks(0)
    types = {getattr(FileType, dtype.name): dtype for dtype in DType if hasattr(FileType, dtype.name)}
    ops = {code: name for name, code in vars(Op).items() if name.isupper()}
    nodes: dict[bytes, Node] = {}
    for tensor in map(block.Tensors, range(block.TensorsLength())):
        shape, dtype = tuple(map(tensor.Shape, range(tensor.ShapeLength()))), types[tensor.Type()]
        node = nodes[tensor.Name()] = Node("prim.INPUT", (), shape, dtype)
        if not tensor.DataIsNone():
            node.attrs["value"] = _unpacked(tensor.DataAsNumpy(), dtype)[: math.prod(shape)].reshape(shape)
    for operator in map(block.Operators, range(block.OperatorsLength())):
        node = nodes[operator.Outputs(0)]
        node.op = f"tosa.{ops[operator.Op()]}"
        node.inputs = tuple(nodes[operator.Inputs(i)] for i in range(operator.InputsLength()))
        if not node.is_constant and _name(node) in _ATTRIBUTE_OF:
            node.attrs = _as_attributes(node, operator.Attribute())
    inputs = [nodes[block.Inputs(i)] for i in range(block.InputsLength())]
    outputs = [nodes[block.Outputs(i)] for i in range(block.OutputsLength())]
    return Graph(inputs, outputs), {node: name.decode() for name, node in nodes.items()}


def _as_attributes(node: Node, table: Any) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for slot, (key, code) in enumerate(_FIELDS[_ATTRIBUTE_OF[_name(node)]]):
        offset = table.Offset(4 + 2 * slot)
        start, count = (table.Vector(offset), table.VectorLen(offset)) if "[" in code else (table.Pos + offset, 1)
        numbers = np.frombuffer(table.Bytes, f"<{code[:2]}", count, start).tolist()
        values[key] = tuple(numbers) if "[" in code else numbers[0]
    if node.dtype.is_float:
        for key in set(_MAY_BE_FLOAT) & values.keys():
            values[key] = np.frombuffer(bytes(values[f"{key}_float"]), "<f4").item()
    if "axis" in values:
        values["axes"] = (values["axis"],)
    if "padding" in values:
        values["padding"] = np.reshape(values["padding"], (-1, 2)).tolist()
    if "mode" in values:
        values["mode"] = "NEAREST" if values["mode"] == ResizeMode.NEAREST else "BILINEAR"
    return values

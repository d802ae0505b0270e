"""A graph as a TOSA 1.0 file."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from tosa_tools import tosa_serializer as ts

from ..ir.dtypes import DType
from ..ir.graph import Graph, Node
from .joining import joined

_NODES_IN_A_PIECE = 2000
_MOST_READERS = 256  # Of one constant. Vela's time and memory grow with the square of a tensor's readers.
_PROPAGATE = ts.NanPropagationMode.PROPAGATE
_ATTRIBUTE_SETTERS = {name.lower(): name for name in dir(ts.TosaSerializerAttribute) if name.endswith("Attribute")}


def tensor_names(graph: Graph, inputs: Sequence[str], outputs: Sequence[str]) -> dict[Node, str]:
    """A name for every node. Those within the graph are numbered, so no user's text reaches Vela's tables."""
    ports = dict(zip((*graph.inputs, *graph.outputs), (*inputs, *outputs), strict=True))
    return {node: f"t.{index}" for index, node in enumerate(graph.nodes())} | ports


def write(graph: Graph, names: dict[Node, str]) -> bytes:
    """Serialise a graph whose outputs are distinct operators and whose reductions have one axis each."""
    writer = _Writer(names)
    for node in graph.inputs:
        writer.declare(node)
        writer.block.addInput(names[node])
    pieces = []
    for count, node in enumerate(graph.nodes(), 1):
        writer.add(node)
        if count % _NODES_IN_A_PIECE == 0:
            pieces.append(writer.piece())
    for node in graph.outputs:
        writer.block.addOutput(names[node])
    return joined([*pieces, writer.piece()]) if pieces else writer.piece()


def _type(dtype: DType) -> Any:
    return getattr(ts.DType, dtype.name)


def _accumulator_type(node: Node) -> Any:
    if node.dtype.is_float:
        return ts.DType.FP32
    return ts.DType.INT32 if node.op == "tosa.AVG_POOL2D" else _type(node.dtype)


def _bytes(value: float, dtype: DType) -> list[int]:
    with np.errstate(over="ignore"):
        return list(np.array(value).astype(dtype.numpy).tobytes())


class _Writer:
    def __init__(self, names: dict[Node, str]) -> None:
        self._begin()
        self.names = names
        self.parameters: dict[tuple[object, ...], str] = {}
        self.uses: Counter[tuple[object, ...]] = Counter()

    def _begin(self) -> None:
        self.serializer = ts.TosaSerializer(targetMajor=1, targetMinor=0, targetDraft=False)
        self.block = self.serializer.currRegion.currBasicBlock

    def piece(self) -> bytes:
        """What was added since the last."""
        written = bytes(self.serializer.serialize())
        self._begin()
        return written

    def declare(self, node: Node) -> None:
        self.block.addTensor(self.names[node], node.shape, _type(node.dtype))

    def add(self, node: Node) -> None:
        if node.is_constant:
            self._constant(self.names[node], node.value, node.dtype)
            return
        parameters, attributes = self._format(node)
        self.declare(node)
        operands = [self.names[operand] for operand in node.inputs]
        self._operator(node.op.removeprefix("tosa."), [*operands, *parameters], self.names[node], *attributes)

    def _operator(self, name: str, operands: list[str], result: str, *attributes: Any) -> None:
        attribute = ts.TosaSerializerAttribute()
        getattr(attribute, _ATTRIBUTE_SETTERS[f"{name.replace('_', '').lower()}attribute"])(*attributes)
        self.block.addOperator(getattr(ts.Op, name), operands, [result], attribute)

    def _constant(self, name: str, values: ArrayLike, dtype: DType) -> None:
        array = np.asarray(values)
        self.block.addTensor(name, array.shape, _type(dtype), array.astype(dtype.numpy, copy=False).reshape(-1))
        self._operator("CONST", [], name)

    def _parameter(self, values: Sequence[float], dtype: DType | None = None) -> str:
        """A small constant operand, written once for many uses. Without a type it is a shape."""
        self.uses[dtype, *values] += 1
        key = (self.uses[dtype, *values] // _MOST_READERS, dtype, *values)
        if key not in self.parameters:
            name = self.parameters[key] = f"p.{len(self.parameters)}"
            if dtype:
                with np.errstate(over="ignore"):
                    self._constant(name, values, dtype)
            else:
                self.block.addShape(name, len(values), np.array(values, np.int64))
                self._operator("CONST_SHAPE", [], name)
        return self.parameters[key]

    def _format(self, node: Node) -> tuple[list[str], list[Any]]:
        """The operands that follow a node's own, and the fields of its attribute, in the schema's order."""
        attrs, parameter = node.attrs, self._parameter
        dtype = node.inputs[0].dtype

        def zero_points(*keys: str, types: Sequence[DType] = (dtype, dtype)) -> list[str]:
            return [parameter([attrs.get(key, 0)], of) for key, of in zip(keys, types, strict=True)]

        match node.op.removeprefix("tosa."):
            case "CONV2D" | "CONV3D" | "DEPTHWISE_CONV2D" | "TRANSPOSE_CONV2D":
                window = [attrs[key] for key in ("out_pad", "pad", "stride", "dilation") if key in attrs]
                points = zero_points("input_zp", "weight_zp", types=(dtype, node.inputs[1].dtype))
                return points, [*window, False, _accumulator_type(node)]
            case "AVG_POOL2D":
                window = [attrs["kernel"], attrs["stride"], attrs["pad"]]
                return zero_points("input_zp", "output_zp"), [*window, _accumulator_type(node)]
            case "MAX_POOL2D":
                return [], [attrs["kernel"], attrs["stride"], attrs["pad"], _PROPAGATE]
            case "MATMUL":
                return zero_points("a_zp", "b_zp"), []
            case "NEGATE":
                return zero_points("input_zp", "output_zp"), []
            case "RESCALE":
                scale32 = dtype is not DType.INT48
                multiplier = parameter(attrs["multiplier"], DType.INT32 if scale32 else DType.INT16)
                points = zero_points("input_zp", "output_zp", types=(dtype, node.dtype))
                flags = [len(attrs["shift"]) > 1, attrs.get("input_unsigned", False), False]
                scaling = [multiplier, parameter(attrs["shift"], DType.INT8), *points]
                rounding = ts.RoundingMode.DOUBLE_ROUND if attrs.get("double_round") else ts.RoundingMode.SINGLE_ROUND
                return scaling, [scale32, rounding, *flags]
            case "MUL":
                return [parameter([attrs.get("shift", 0)], DType.INT8)], []
            case "TABLE":
                return [parameter(attrs["table"], dtype)], []
            case "CLAMP":
                return [], [_bytes(attrs["low"], dtype), _bytes(attrs["high"], dtype), _PROPAGATE]
            case "MAXIMUM" | "MINIMUM":
                return [], [_PROPAGATE]
            case "ARITHMETIC_RIGHT_SHIFT":
                return [], [attrs["round"]]
            case "ARGMAX":
                return [], [attrs["axis"], _PROPAGATE]
            case "REDUCE_MAX" | "REDUCE_MIN":
                return [], [*attrs["axes"], _PROPAGATE]
            case "REDUCE_ALL" | "REDUCE_ANY" | "REDUCE_PRODUCT" | "REDUCE_SUM":
                return [], [*attrs["axes"]]
            case "CONCAT" | "REVERSE":
                return [], [attrs["axis"]]
            case "TRANSPOSE":
                return [], [attrs["perms"]]
            case "PAD":
                sides = [side for pair in attrs["padding"] for side in pair]
                return [parameter(sides), parameter([attrs["value"]], dtype)], []
            case "RESHAPE" | "SLICE" | "TILE":
                return [parameter(attrs[key]) for key in ("shape", "start", "size", "multiples") if key in attrs], []
            case "RESIZE":
                grid = [parameter(attrs[key]) for key in ("scale", "offset", "border")]
                return grid, [getattr(ts.ResizeMode, attrs["mode"])]
        return [], []

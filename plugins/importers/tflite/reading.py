"""From the flatbuffer, as LiteRT's schema unpacks it, to records."""

import math
import re
from contextlib import suppress
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from armpipe import api

from .model import FileOperator, FileTensor, Subgraph

_BUILTINS = {code: name for name, code in vars(schema.BuiltinOperator).items() if isinstance(code, int)}
_TYPES = {code: name.lower() for name, code in vars(schema.TensorType).items() if isinstance(code, int)}


def unpacked(content: bytes) -> Any:
    if content[4:8] != b"TFL3":
        raise api.ArmpipeError("it does not begin as one; it may be of another format, or compressed")
    try:
        root = schema.Model.GetRootAs(content, 0)
        graphs = map(root.Subgraphs, range(root.SubgraphsLength()))
        api.limits.CALLS.check("it", sum(graph.OperatorsLength() for graph in graphs))
        model = schema.ModelT.InitFromObj(root)
    except (api.ArmpipeError, MemoryError):
        raise
    except Exception as error:
        raise api.ArmpipeError("it is cut short or damaged; copy or convert it again") from error
    for buffer in model.buffers:
        if buffer.offset > 1:  # A large file keeps its weights after the flatbuffer.
            if buffer.offset + buffer.size > len(content):
                raise api.ArmpipeError("it is cut short: some weights lie past its end; copy or convert it again")
            buffer.data, buffer.offset = np.frombuffer(content, np.uint8, buffer.size, buffer.offset), 0
            buffer.size = 0
    if any(name_of(code) == "ethos-u" for code in model.operatorCodes or ()):
        raise api.ArmpipeError(
            "Vela has already compiled it, and its layers are gone; give the file that Vela was given"
        )
    return model


def packed(model: Any) -> bytes:
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def mend_axes(model: Any) -> bool:
    """Early converters gave a depthwise bias its weights' axis, which LiteRT now refuses. Whether there was any."""
    vectors = (x for graph in model.subgraphs for x in graph.tensors or () if len(indices(x.shape)) == 1)
    wrong = [x.quantization for x in vectors if x.quantization and x.quantization.quantizedDimension]
    for quantisation in wrong:
        quantisation.quantizedDimension = 0
    return bool(wrong)


def name_of(code: Any) -> str:
    number = max(code.builtinCode, code.deprecatedBuiltinCode)
    return text(code.customCode) if number == schema.BuiltinOperator.CUSTOM else _BUILTINS.get(number, f"#{number}")


def text(name: bytes | None) -> str:
    return (name or b"").decode(errors="replace")


def indices(values: Any) -> tuple[int, ...]:
    return () if values is None else tuple(map(int, values))


def subgraphs(model: Any) -> list[Subgraph]:
    return [
        Subgraph(
            [_tensor(tensor, model.buffers[tensor.buffer].data, at) for at, tensor in enumerate(graph.tensors or ())],
            [_operation(each, name_of(model.operatorCodes[each.opcodeIndex])) for each in graph.operators or ()],
            indices(graph.inputs),
            indices(graph.outputs),
        )
        for graph in model.subgraphs
    ]


def _operation(operator: Any, op: str) -> FileOperator:
    given = operator.builtinOptions or operator.builtinOptions2
    options = {re.sub("(?=[A-Z])", "_", key).lower(): value for key, value in (vars(given) if given else {}).items()}
    if operator.customOptions is not None:
        options["custom_options"] = bytes(operator.customOptions)
    return FileOperator(op, indices(operator.inputs), indices(operator.outputs), options, op not in _BUILTINS.values())


def _tensor(tensor: Any, data: api.Array | None, index: int) -> FileTensor:
    name, shape, kind = text(tensor.name) or f"tensor_{index}", indices(tensor.shape), _TYPES[tensor.type]
    api.limits.TENSOR.check(name, math.prod(shape))
    dtype = value = None
    with suppress(ValueError):
        dtype = api.DType("int8" if kind == "int4" else kind)
    if dtype and ((data is not None and len(data)) or 0 in shape):
        raw = np.asarray(data if data is not None else (), np.uint8)
        if kind == "int4":
            raw = (np.stack([raw << 4, raw], 1).view(np.int8).ravel() >> 4)[: math.prod(shape)]
        value = raw.view(dtype.numpy)
        value = _densified(value, tensor.sparsity, shape) if tensor.sparsity else value.reshape(shape)
        if dtype.is_float and np.isnan(value).any():
            raise api.ArmpipeError(f"the weights {name} hold NaN; training may have diverged")
    given, scale, zero_point = tensor.quantization, None, np.zeros(1, np.int64)
    if given and given.details:
        raise api.ArmpipeError(f"{name} is quantised in blocks or by a scheme of its own; quantise by channel")
    if given and given.scale is not None and np.any(given.scale) and dtype and dtype.is_integer:
        scale = np.asarray(given.scale, np.float32)
        zero_point = np.asarray(given.zeroPoint if len(indices(given.zeroPoint)) else zero_point, np.int64)
        if not (np.isfinite(scale).all() and scale.min() >= 0):
            raise api.ArmpipeError(f"the tensor {name} has a scale that is no positive number")
        if dtype.bits <= 16 and not dtype.limits[0] <= zero_point.min() <= zero_point.max() <= dtype.limits[1]:
            raise api.ArmpipeError(f"the tensor {name} has a zero point that is no {dtype}")
    dynamic = tuple(size < 0 for size in indices(tensor.shapeSignature) or shape)
    axis = given.quantizedDimension if given else 0
    return FileTensor(name, shape, dynamic, dtype, value, scale, zero_point, axis, bool(tensor.isVariable))


def _densified(values: api.Array, sparsity: Any, shape: tuple[int, ...]) -> api.Array:
    """Each level of a sparse tensor is dense, or compressed as the rows of a CSR matrix. The last are blocks."""
    places = np.zeros((1, 0), np.int64)
    for level in sparsity.dimMetadata:
        if level.format == schema.DimensionType.DENSE:
            api.limits.TENSOR.check("a sparse tensor", len(places) * level.denseSize)
            counts, own = np.full(len(places), level.denseSize), np.tile(np.arange(level.denseSize), len(places))
        else:
            counts, own = np.diff(np.asarray(level.arraySegments.values, np.int64)), level.arrayIndices.values
        if counts.sum() != len(own):
            raise api.ArmpipeError("a sparse tensor is damaged")
        places = np.column_stack([places.repeat(counts, 0), own])
    order = indices(sparsity.traversalOrder)
    by_axis = list(places[:, np.argsort(order)].T)
    for block, axis in enumerate(indices(sparsity.blockMap), len(shape)):
        by_axis[axis] = by_axis[axis] * sparsity.dimMetadata[order.index(block)].denseSize + by_axis[block]
    dense = np.zeros(shape, values.dtype)
    dense[tuple(by_axis[: len(shape)])] = values
    return dense

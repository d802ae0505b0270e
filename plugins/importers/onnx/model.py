"""Reading a file."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from armpipe import api

from . import BUILT_IN
from .runtime import runner
from .shared import NOT_AT_PORTS, dtype_of
from .walking import OnnxTranslator, name_of, opsets_of, schema_of

_OLDEST_OPSET = 7  # Before it, broadcasting was by attributes.


@dataclass
class OnnxModel:
    path: Path
    proto: onnx.ModelProto
    _walk: OnnxTranslator | None = None

    @classmethod
    def read(cls, path: Path) -> "OnnxModel":
        proto = onnx.ModelProto()
        try:
            proto.ParseFromString(path.read_bytes())
        except DecodeError as error:
            raise api.ArmpipeError("it is cut short, damaged or of another format; copy or export it again") from error
        if not proto.graph.output or not proto.opset_import:
            raise api.ArmpipeError("it is cut short or of another format: it names no outputs or no opset")
        newest = onnx.defs.onnx_opset_version()
        if not _OLDEST_OPSET <= (opset := opsets_of(proto).get("", newest)) <= newest:
            raise api.ArmpipeError(f"it has opset {opset}; export it with one from {_OLDEST_OPSET} to {newest}")
        model = cls(path, proto)
        api.limits.CALLS.check("it", sum(1 for _ in model._nodes()))
        model._load_external_data()
        return model

    def _nodes(self) -> Iterator[onnx.NodeProto]:
        waiting = [*self.proto.graph.node, *(node for function in self.proto.functions for node in function.node)]
        while waiting:
            yield (node := waiting.pop())
            waiting += [inner for attribute in node.attribute for inner in attribute.g.node]

    def _load_external_data(self) -> None:
        attributes = [attribute for node in self._nodes() for attribute in node.attribute]
        graphs = [self.proto.graph, *(attribute.g for attribute in attributes)]
        tensors = [*(x for graph in graphs for x in graph.initializer), *(attribute.t for attribute in attributes)]
        for tensor in tensors:
            api.limits.TENSOR.check(tensor.name, math.prod(tensor.dims))
        api.limits.CONSTANTS.check("it", sum(abs(math.prod(tensor.dims)) for tensor in tensors))
        folder = self.path.parent.resolve()
        for tensor in (tensor for tensor in tensors if tensor.data_location == onnx.TensorProto.EXTERNAL):
            entries = {entry.key: entry.value for entry in tensor.external_data}
            location = entries["location"]
            if not (file := (folder / location).resolve()).is_relative_to(folder):
                raise api.ArmpipeError(f"its weights are in {location}, outside its folder; copy them into it")
            if not file.is_file():
                raise api.ArmpipeError(f"its weights are in {location}, which is missing; copy that beside it")
            most = math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
            offset, length = int(entries.get("offset", 0)), min(int(entries.get("length", most)), most)
            if not 0 <= offset <= offset + length <= file.stat().st_size:
                raise api.ArmpipeError(f"{location} is cut short, and lacks some of {tensor.name}; copy it again")
            with file.open("rb") as data:
                data.seek(offset)
                tensor.raw_data, tensor.data_location = data.read(length), onnx.TensorProto.DEFAULT
            del tensor.external_data[:]

    @property
    def inputs(self) -> list[api.FileInput]:
        """Older exporters list the weights as inputs too."""
        weights = {tensor.name for tensor in self.proto.graph.initializer}
        return [_input(port) for port in self.proto.graph.input if port.name not in weights]

    def operators(self) -> set[str]:
        """The file, or the standard, defines some by others."""
        opsets, local = opsets_of(self.proto), {(each.domain, each.name) for each in self.proto.functions}
        needed = set()
        for node in (node for node in self._nodes() if (node.domain, node.op_type) not in local):
            schema = schema_of(node, opsets)
            if not (schema and (schema.has_function or schema.has_context_dependent_function)):
                needed.add(name_of(node))
        return needed - set(BUILT_IN)

    def translate(
        self, g: api.Aten, inputs: Sequence[api.Node], table: Mapping[str, Callable[..., Any]]
    ) -> api.Translated:
        walk = self._walk = OnnxTranslator(g, self.proto, table)
        graph = self.proto.graph
        results = walk.graph(graph, dict(zip((port.name for port in self.inputs), inputs, strict=True)))
        for port, result in zip(graph.output, results, strict=True):
            if not isinstance(result, api.Node) or port.type.tensor_type.elem_type in NOT_AT_PORTS:
                raise api.ArmpipeError(f"the output {port.name} is no tensor of a type that TOSA has")
        names = [port.name for port in graph.output]  # One that is listed twice keeps both its places.
        outputs = {f"{name}_{at}" if name in names[:at] else name: results[at] for at, name in enumerate(names)}
        return api.Translated(outputs, notices=list(walk.notices))

    def start(self) -> api.Runner:
        assert self._walk
        return runner(self.proto, [port.name for port in self.inputs], self._walk)


def _input(port: onnx.ValueInfoProto) -> api.FileInput:
    tensor = port.type.tensor_type
    if not port.type.HasField("tensor_type") or tensor.elem_type in NOT_AT_PORTS:
        raise api.ArmpipeError(f"the input {port.name} is no tensor of a type that TOSA has")
    shape = tuple(
        size.dim_value
        if size.HasField("dim_value") and size.dim_value >= 0
        else (size.dim_param.strip("?") or f"{port.name}[{axis}]")
        for axis, size in enumerate(tensor.shape.dim)
    )
    return api.FileInput(port.name, shape if tensor.HasField("shape") else None, dtype_of(tensor.elem_type))

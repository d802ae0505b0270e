"""Going through a graph: its scopes, its control flow, and operators that are defined by others."""

import inspect
import itertools
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from armpipe import api

from . import quantised
from .shared import dtype_of

_RUNTIME_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")

Scope = MutableMapping[str, Any]  # A value is a node, a list of them, or a weight that nothing has read yet.


def opsets_of(proto: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in proto.opset_import}


def name_of(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def schema_of(node: onnx.NodeProto, opsets: Mapping[str, int]) -> Any:
    with suppress(onnx.defs.SchemaError):
        return onnx.defs.get_schema(name_of(node), opsets.get("", 1))
    return None


def _array(tensor: onnx.TensorProto) -> api.Array:
    values: api.Array = numpy_helper.to_array(tensor).astype(dtype_of(tensor.data_type).numpy, copy=False)
    return values


def _attribute(attribute: AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    match attribute.type:
        case AttributeProto.TENSOR:
            return _array(value)
        case AttributeProto.STRING:
            return value.decode()
        case AttributeProto.STRINGS:
            return [each.decode() for each in value]
    return value


@cache
def _parameters(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def _needed(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes that the outputs depend on, and all names that they read."""
    read, needed = set(outputs), []
    for node in reversed(nodes):
        if not read.isdisjoint(filter(None, node.output)):
            needed.append(node)
            read.update(node.input)
            for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
                read |= _needed(graph.node, (port.name for port in graph.output))[1]
    return needed[::-1], read


class OnnxTranslator:
    def __init__(self, g: api.Aten, model: onnx.ModelProto, table: Mapping[str, Callable[..., Any]]) -> None:
        self.g, self.table = g, table
        self.notices: dict[str, None] = {}
        # For each custom operator, by its first output: its translation with its attributes, and what that gave.
        self.custom: dict[str, tuple[Callable[..., Any], list[api.Node]]] = {}
        self._functions = {(function.domain, function.name): function for function in model.functions}
        self._opsets = opsets_of(model)
        self._attributes: dict[str, AttributeProto] = {}  # Those of the function that is being expanded.
        self._layer: tuple[str, str] | None = None  # Its layer, if it is one of the standard's.

    def graph(self, graph: onnx.GraphProto, given: Mapping[str, Any], outer: Scope | None = None) -> list[Any]:
        own = {tensor.name: tensor for tensor in graph.initializer} | dict(given)
        return self._nodes(graph.node, [port.name for port in graph.output], ChainMap(own, outer or {}))

    def _subgraph(self, graph: onnx.GraphProto, inputs: Sequence[Any], outer: Scope) -> list[Any]:
        return self.graph(graph, dict(zip((port.name for port in graph.input), inputs, strict=True)), outer)

    def _value(self, name: str, scope: Scope) -> Any:
        if name not in scope:
            raise api.ArmpipeError(f"it reads {name}, which nothing has written")
        if isinstance(value := scope[name], onnx.TensorProto):
            scope[name] = self.g.const(values := _array(value))
            if scope[name].dtype.is_float and values.size > 1 and np.isnan(values).any():
                raise api.ArmpipeError(f"the weights {name} hold NaN; training may have diverged")
        return scope[name]

    def _nodes(self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], scope: Scope) -> list[Any]:
        needed, read = _needed(nodes, outputs)
        for node in needed:
            layer = self._layer or (node.name or node.output[0], f"onnx.{name_of(node)}")
            self.g.enter(*layer)
            inputs = [self._value(name, scope) if name else None for name in node.input]
            wanted = [bool(name) and name in read for name in node.output]
            results = self._node(node, inputs, scope, layer, wanted)
            for at in itertools.compress(itertools.count(), wanted):
                if at >= len(results):
                    raise api.ArmpipeError(f"its output {node.output[at]} is used, and cannot be imported")
                scope[node.output[at]] = results[at]
        return [self._value(name, scope) for name in outputs]

    def _node(
        self, node: onnx.NodeProto, inputs: list[Any], scope: Scope, layer: tuple[str, str], wanted: list[bool]
    ) -> Sequence[Any]:
        op, given = name_of(node), {}
        for attribute in node.attribute:
            if not attribute.ref_attr_name or attribute.ref_attr_name in self._attributes:
                given[attribute.name] = self._attributes.get(attribute.ref_attr_name, attribute)
        attributes = {name: _attribute(attribute) for name, attribute in given.items()}
        controls: dict[str, Callable[..., list[Any]]] = {"If": self._if, "Loop": self._loop, "Scan": self._scan}
        if op in controls:
            return controls[op](scope, layer, *inputs, **attributes)
        if op in quantised.DYNAMIC:
            self.notices["the file chooses scales at run time, and an NPU cannot; they are calibrated here"] = None
        if function := self.table.get(op):
            context = {"opset": self._opsets.get("", 0), "outputs": wanted}
            attributes |= {key: value for key, value in context.items() if key in _parameters(function)}
            result = quantised.on_values(self.g, op, function, inputs, attributes)
            if result is not NotImplemented:
                results = [result] if isinstance(result, api.Node) else list(result)
                if node.domain not in _RUNTIME_DOMAINS:
                    self.custom[node.output[0]] = partial(function, **attributes), results
                return results
        if local := self._functions.get((node.domain, node.op_type)):
            defaults = {attribute.name: attribute for attribute in local.attribute_proto}
            return self._expanded(local, inputs, defaults | given, self._layer, wanted)
        return self._by_definition(node, inputs, given, layer, wanted)

    def _by_definition(
        self, node: onnx.NodeProto, inputs: list[Any], given: dict[str, AttributeProto], layer: Any, wanted: list[bool]
    ) -> list[Any]:
        schema, body, opset = schema_of(node, self._opsets), onnx.FunctionProto(), self._opsets.get("", 0)
        if not schema or not (schema.has_function or schema.has_context_dependent_function):
            raise api.ArmpipeError(f"no plugin imports {name_of(node)} in this form")
        versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
        version = max((each for each in versions if each <= opset), default=min(versions))
        if schema.has_function:
            body.ParseFromString(schema.get_function_with_opset_version(version))
        else:
            call = helper.make_node(node.op_type, node.input, node.output)
            for name, attribute in given.items():
                call.attribute.append(attribute)
                call.attribute[-1].name = name
            types = [
                helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype.numpy), x.shape)
                if x
                else onnx.TypeProto()
                for x in inputs
            ]
            typed = call.SerializeToString(), [each.SerializeToString() for each in types]
            body.ParseFromString(schema.get_context_dependent_function_with_opset_version(version, *typed))
        defaults = {name: each.default_value for name, each in schema.attributes.items() if each.default_value.type}
        return self._expanded(body, inputs, defaults | given, layer, wanted)

    def _expanded(
        self,
        body: onnx.FunctionProto,
        inputs: list[Any],
        attributes: dict[str, AttributeProto],
        layer: Any,
        wanted: list[bool],
    ) -> list[Any]:
        outer = self._opsets, self._attributes, self._layer
        self._opsets, self._attributes, self._layer = self._opsets | opsets_of(body), attributes, layer
        try:
            names = list(itertools.compress(body.output, wanted))
            results = self._nodes(body.node, names, dict(itertools.zip_longest(body.input, inputs)))
        finally:
            self._opsets, self._attributes, self._layer = outer
        return list(map(dict(zip(names, results, strict=True)).get, body.output))

    def _if(self, scope: Scope, layer: Any, condition: api.Node, *, then_branch: Any, else_branch: Any) -> list[Any]:
        """An NPU cannot jump. Where the condition varies, both branches are computed and it picks the results."""
        if not condition.is_constant:
            with suppress(api.ArmpipeError, RuntimeError):
                pairs = list(zip(*(self.graph(each, {}, scope) for each in (then_branch, else_branch)), strict=True))
                self.g.enter(*layer)
                if all(x.shape == y.shape for x, y in pairs):
                    notice = f"both branches of {layer[0]} are computed; if an input chooses one, give it --fix-input"
                    self.notices[notice] = None
                    return [self.g.where(self.g.reshape(condition, []), x, y) for x, y in pairs]
            self.g.enter(*layer)
        return self.graph(then_branch if self.g.value(condition).all() else else_branch, {}, scope)

    def _loop(self, scope: Scope, layer: Any, count: Any, condition: Any, *first: Any, body: Any) -> list[Any]:
        g, carried, rows = self.g, list(first), []
        goes_on = condition or g.const(True)
        for step in range(int(g.value(count).item())) if count else itertools.count():
            if condition and not g.value(goes_on).all():
                break
            goes_on, *results = self._subgraph(body, [g.const(step), goes_on, *carried], scope)
            carried = results[: len(first)]
            rows.append(results[len(first) :])
            g.enter(*layer)
        return [*carried, *(g.stack(column, 0) for column in zip(*rows, strict=True))]

    def _scan(
        self, scope: Scope, layer: Any, *inputs: Any, body: Any, num_scan_inputs: int, **settings: Any
    ) -> list[Any]:
        def axes(side: str) -> Iterable[tuple[int, int]]:
            given = (settings.get(f"scan_{side}_{key}") or itertools.repeat(0) for key in ("axes", "directions"))
            return zip(*given, strict=False)

        if self._opsets[""] < 9:
            raise api.ArmpipeError("opset 8 has another Scan; export the model with a later one")
        g, carried, rows = self.g, list(inputs[:-num_scan_inputs]), []
        scanned = zip(inputs[-num_scan_inputs:], axes("input"), strict=False)
        for step in zip(*(g.call("unbind", x, axis)[:: -1 if back else 1] for x, (axis, back) in scanned), strict=True):
            results = self._subgraph(body, [*carried, *step], scope)
            rows.append(results[len(carried) :])
            carried = results[: len(carried)]
        g.enter(*layer)
        columns = zip(zip(*rows, strict=True), axes("output"), strict=False)
        return [*carried, *(g.stack(column[:: -1 if back else 1], axis) for column, (axis, back) in columns)]

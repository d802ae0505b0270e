"""Going through a subgraph: variables, control flow, and whether an operator works on codes or on real numbers."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from armpipe import api

from . import integers, movement, operators, tables
from .model import Codes, FileOperator, FileTensor, Subgraph
from .softmax import LONGEST_MICRO_ROW

INT8, INT16, INT32, FP32 = api.DType.INT8, api.DType.INT16, api.DType.INT32, api.DType.FP32

BUILT_IN = (
    *("ASSIGN_VARIABLE", "CALL_ONCE", "DENSIFY", "DEQUANTIZE", "IF", "QUANTIZE", "READ_VARIABLE"),
    *("STABLEHLO_COMPOSITE", "VAR_HANDLE", "WHILE"),
)
_NAMED_LAYERS = 4


def variable_name(handle: FileOperator) -> str:
    parts = (handle.options.get(key) or b"" for key in ("container", "shared_name"))
    return "/".join(part.decode(errors="replace") for part in parts if part)


@cache
def _parameters(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def called(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """A function is given the options that it names."""
    return function(*arguments, **{key: value for key, value in options.items() if key in _parameters(function)})


class TfliteTranslator:
    """A quantised tensor's node holds its codes."""

    def __init__(self, g: api.Aten, graphs: Sequence[Subgraph], table: Mapping[str, Callable[..., Any]]) -> None:
        self.g, self.graphs, self.table = g, graphs, table
        self.suits_micro = any(x.scale is not None and x.value is None for x in graphs[0].tensors)
        self._inexact: dict[str, dict[str, None]] = {}
        self._current: dict[str, api.Node] = {}
        self._started: dict[str, tuple[api.Node, api.Array]] = {}
        self._is_starting = False
        self._written = self._written_variables()

    def method(self, index: int, inputs: Sequence[api.Node]) -> list[api.Node]:
        graph, g = self.graphs[index], self.g
        held = []
        for x, tensor in zip(inputs, (graph.tensors[at] for at in graph.inputs), strict=True):
            if tensor.is_unsigned:
                g.enter(tensor.name, "tflite.QUANTIZE")
                x = g.tosa.rescale(g.cast(x, INT16), INT8, output_zp=-128)
            held.append(x)
            self.suits_micro &= x.shape == tensor.shape  # It cannot resize.
        outputs = self._subgraph(index, held)
        for at, tensor in enumerate(graph.tensors[at] for at in graph.outputs):
            if tensor.is_unsigned:
                g.enter(tensor.name, "tflite.QUANTIZE")
                as_bytes = tables.looked_up(g.tosa, outputs[at], np.arange(256).astype(np.int8))
                outputs[at] = g.cast(as_bytes, api.DType.UINT8)
        return outputs

    def variables(self) -> dict[str, api.Variable]:
        return {name: api.Variable(x, self._current[name], first) for name, (x, first) in self._started.items()}

    def notices(self) -> list[str]:
        notices = []
        for op, layers in self._inexact.items():
            more = f" and {len(layers) - _NAMED_LAYERS} more" * (len(layers) > _NAMED_LAYERS)
            notices.append(
                f"{op} has no exact integer form here, so codes may differ from TensorFlow Lite Micro's from these "
                f"layers on: {', '.join(list(layers)[:_NAMED_LAYERS])}{more}"
            )
        return notices

    def _written_variables(self) -> set[str] | None:
        """Those that change after the start, or None if a handle is passed around, so that any may."""
        operations = (each for graph in self.graphs for each in graph.operations)
        starting = {each.options["init_subgraph_index"] for each in operations if each.op == "CALL_ONCE"}
        written = set()
        for graph in (graph for index, graph in enumerate(self.graphs) if index not in starting):
            names = {each.outputs[0]: variable_name(each) for each in graph.operations if each.op == "VAR_HANDLE"}
            for each in (each for each in graph.operations if each.op == "ASSIGN_VARIABLE"):
                if each.inputs[0] not in names:
                    return None
                written.add(names[each.inputs[0]])
        return written

    def _subgraph(self, index: int, inputs: Sequence[Any]) -> list[Any]:
        graph = self.graphs[index]
        values: dict[int, Any] = dict(zip(graph.inputs, inputs, strict=True))

        def value(at: int) -> Any:
            tensor = graph.tensors[at]
            if at not in values and tensor.is_variable:
                return self._read(tensor.name, tensor)
            if at not in values:
                if tensor.value is None:
                    raise api.ArmpipeError(f"it reads {tensor.name}, which nothing has written")
                codes = (tensor.value ^ np.uint8(128)).view(np.int8) if tensor.is_unsigned else tensor.value
                values[at] = self.g.const(codes)
            return values[at]

        for each in graph.operations:
            outputs = [graph.tensors[at] for at in each.outputs]
            layer = outputs[0].name.partition(";")[0] if outputs else each.op  # The rest names what was fused into it.
            self.g.enter(layer, f"tflite.{each.op}")
            operands = [(value(at), graph.tensors[at]) if at >= 0 else None for at in each.inputs]
            results = self._operation(each, operands, outputs, layer)
            values |= zip(each.outputs, results, strict=True)
        return list(map(value, graph.outputs))

    def _read(self, name: str, like: FileTensor) -> api.Node:
        current = self._current.get(name)
        is_state = like.is_variable or self._written is None or name in self._written
        if current is None or (is_state and name not in self._started and not self._is_starting):
            zeros = np.full(like.shape, like.held_zero_point[0], like.held_as.numpy)
            first = self.g.value(current) if current else zeros
            self._current[name] = api.graph_input(name, first.shape, current.dtype if current else like.held_as)
            self._started[name] = self._current[name], first
        return self._current[name]

    def _operation(
        self, each: FileOperator, operands: list[tuple[Any, FileTensor] | None], outputs: list[FileTensor], layer: str
    ) -> list[Any]:
        given, options = [operand[0] if operand else None for operand in operands], each.options
        match each.op:
            case "VAR_HANDLE":
                return [variable_name(each)]
            case "READ_VARIABLE":
                return [self._read(str(given[0]), outputs[0])]
            case "ASSIGN_VARIABLE":
                assert operands[1]
                if not self._is_starting:
                    self._read(str(given[0]), operands[1][1])
                self._current[str(given[0])] = operands[1][0]
                return []
            case "CALL_ONCE":
                self._is_starting = True
                self._subgraph(options["init_subgraph_index"], [])
                self._is_starting = False
                return []
            case "WHILE":
                while self.g.value(self._subgraph(options["cond_subgraph_index"], given)[0]).all():
                    given = self._subgraph(options["body_subgraph_index"], given)
                    self.g.enter(layer, "tflite.WHILE")
                return given
            case "IF":
                assert given[0]
                branch = "then" if self.g.value(given[0]).all() else "else"
                return self._subgraph(options[f"{branch}_subgraph_index"], given[1:])
            case "STABLEHLO_COMPOSITE":
                return self._subgraph(options["decomposition_subgraph_index"], given)
            case "DENSIFY":
                return given
        options = options | {"shapes": [x.shape for x in outputs], "dtype": outputs[0].held_as}
        kept = [operand[1] for operand in operands if operand and operand[1].is_variable]
        if (results := self._on_codes(replace(each, options=options), operands, outputs, layer)) is None:
            reals = self._on_reals(each.op, [operand and self._real(*operand) for operand in operands], options)
            results = [self._coded(x, tensor) for x, tensor in zip(reals, (*outputs, *kept), strict=False)]
            self.suits_micro &= each.op in BUILT_IN
            if each.op not in BUILT_IN and any(tensor.scale is not None for tensor in outputs):
                self._note(each.op, layer)
        self._current |= zip((tensor.name for tensor in kept), results[len(outputs) :], strict=True)
        return results[: len(outputs)]

    def _note(self, op: str, layer: str) -> None:
        self._inexact.setdefault(op, {})[layer] = None

    def _on_reals(self, op: str, inputs: Sequence[api.Node | None], options: dict[str, Any]) -> list[api.Node]:
        if op in ("QUANTIZE", "DEQUANTIZE"):
            assert inputs[0]
            return [self.g.cast(inputs[0], FP32)]
        function = self.table[op]
        result = called(function, self.g, *inputs, **options)
        if "fused_activation_function" in options.keys() - _parameters(function):
            result = operators.activated(self.g, result, options["fused_activation_function"])
        return [result] if isinstance(result, api.Node) else list(result)

    def _on_codes(
        self, each: FileOperator, operands: list[tuple[Any, FileTensor] | None], outputs: list[FileTensor], layer: str
    ) -> list[api.Node] | None:
        """The operator in integers, if it has such a form."""
        b, op, options = self.g.tosa, each.op, each.options
        inputs = [operand and _as_codes(*operand, op == "QUANTIZE") for operand in operands]
        coded = [x for x in inputs if isinstance(x, Codes)]
        if not coded or any(isinstance(x, api.Node) and x.dtype.is_float for x in inputs):
            return None
        bare = [x.node if isinstance(x, Codes) else x for x in inputs]
        if op in operators.ORDER_ALONE:
            return self._on_reals(op, bare, options)
        wanted = _as_codes(b.full((1,), 0, outputs[0].held_as), outputs[0], op == "QUANTIZE")
        if not isinstance(wanted, Codes):
            return None
        self.suits_micro &= op == "QUANTIZE" or not outputs[0].is_unsigned
        self.suits_micro &= op != "SOFTMAX" or coded[0].node.shape[-1] <= LONGEST_MICRO_ROW
        self.suits_micro &= op != "SPACE_TO_BATCH_ND"  # Its kernel there pads with a code that nothing has set.
        if op in integers.TABLE and (result := called(integers.TABLE[op], b, wanted, *inputs, **options)):
            if isinstance(result, list):
                return result
            return [integers.activated(b, replace(wanted, node=result), options.get("fused_activation_function", 0))]
        if op in movement.TABLE and all(x.scales.size == 1 for x in coded):
            if op == "CONCATENATION" and any(
                (x.scale, x.zero_point) != (wanted.scale, wanted.zero_point) for x in coded
            ):
                bare = [integers.requantised(b, wanted, x) for x in coded]
                self._note(op, layer)
            return self._on_reals(op, bare, options | {"zero": wanted.zero_point})
        if op in operators.OF_ONE_ELEMENT and coded[0].dtype is wanted.dtype:
            self._note(op, layer)
            points = self.g.const(tables.points(coded[0]), FP32)
            return [tables.of_values(b, wanted, coded[0], self._on_reals(op, [points], options)[0].value)]
        return None

    def _real(self, x: api.Node, tensor: FileTensor) -> api.Node:
        g, zero_point = self.g, tensor.held_zero_point
        if tensor.scale is None:
            return x
        if not x.is_constant:
            return g.tosa.op(api.DEQUANTISE, x, scale=tensor.scale.item(), zero_point=int(zero_point[0]))
        if x.dtype is not INT8 or not x.rank:
            shape = [-1 if axis == tensor.axis else 1 for axis in range(x.rank)]
            return g.const((x.value - zero_point.reshape(shape)) * tensor.scale.reshape(shape), FP32)
        scale, zero = (g.const(np.broadcast_to(y, x.shape[tensor.axis])) for y in (tensor.scale, zero_point))
        weights: api.Node = g.call(
            "quantized_decomposed.dequantize_per_channel.default", x, scale, zero, tensor.axis, -128, 127, INT8
        )
        return weights

    def _coded(self, x: api.Node, tensor: FileTensor) -> api.Node:
        if tensor.scale is None or not x.dtype.is_float:
            return x
        attrs = {"scale": tensor.scale.item(), "zero_point": int(tensor.held_zero_point[0]), "dtype": tensor.held_as}
        return self.g.tosa.op(api.QUANTISE, x, **attrs)


def _as_codes(x: api.Node, tensor: FileTensor, may_be_wide: bool) -> Codes | api.Node:
    """A bias or an index is no more than its integers."""
    is_coded = may_be_wide or x.dtype in (INT8, INT16)
    return Codes(x, tensor.scale, tensor.held_zero_point) if is_coded and tensor.scale is not None else x

"""From PyTorch's operators to TOSA over real numbers, one call at a time, through the plugins."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import torch

from ...config import limits
from ...config.targets import Target
from ...errors import ArmpipeError, Declined, PluginError, Rejected, blamed_on
from ...extension.records.operators import Record, Rewrite, SupportCheck, Visitor
from ...extension.registry import Registry, packet
from ...frontend import calls
from ...frontend.decompose import decompose
from ...frontend.importer import constant
from ...ir.dtypes import Array, DType
from ...ir.graph import INPUT, PICK, Graph, Node, Origin, runs_on_cpu, walk
from ...tosa import evaluate
from ...tosa.builder import Builder
from ...tosa.operators import Kind, kind_of
from .codes import lower_integers

_DEEPEST_NESTING = 40
_BYTES_AND_INDICES = (DType.UINT8, DType.BOOL, DType.INT64)
_HINTS = {"copy", "cudnn_enable", "cudnn_enabled", "implicit", "non_blocking", "sparse_grad"}  # They change no value.


Fallback = Callable[[Node], Target | None]  # For a declined call, the target to lower it for instead.


def lower(
    source: Graph, target: Target, registry: Registry, on_cpu: Mapping[Origin, str], fallback: Fallback = lambda _: None
) -> tuple[Graph, dict[Origin, str]]:
    """The TOSA graph, and why the target declined calls. One that the fallback declines too stays as it was."""
    lowering = Lowering(target, registry, source.is_integer)
    reasons: dict[Origin, str] = {}
    values: dict[Node, Any] = {
        node: Node(
            INPUT, (), node.shape, lowering.b.held_as(node.dtype), node.attrs if node.op == INPUT else {}, node.origin
        )
        for node in source.inputs
    }
    for node in source.nodes():
        operands = tuple(values[operand] for operand in node.inputs)
        lowering.enter(node.origin)
        try:
            if node.origin in on_cpu:
                raise Declined(on_cpu[node.origin])
            values[node] = lowering.node(node, operands)
        except Declined as reason:
            reasons.setdefault(node.origin, str(reason))
            values[node] = Node(node.op, operands, node.shape, lowering.b.held_as(node.dtype), node.attrs, node.origin)
            if other := fallback(node):
                (instead := Lowering(other, registry, lowering.is_all_integer)).enter(node.origin)
                with suppress(Declined):
                    values[node] = instead.node(node, operands)
    outputs = [lowering.narrowed(values[node]) for node in source.outputs]
    graph = Graph([values[node] for node in source.inputs], outputs)
    _check_lowered(graph, target)
    return graph, reasons


def _check_lowered(graph: Graph, target: Target) -> None:
    """Lowering can make tensors, and weights, that the model did not have."""
    checked: set[Node] = set()
    for node in graph.nodes():
        limits.TENSOR.check(node.origin, node.size)
        if target.quantised and kind_of(node) is Kind.CONVOLUTION and (weight := node.inputs[1]) not in checked:
            checked.add(weight)
            if not np.isfinite(weight.value).all():
                raise ArmpipeError(f"the weights of {node.origin} hold NaN or infinity, which no scale can cover")


class Lowering:
    """Lowers calls. It is also the context of the builders that visitors get, so they can call other operators."""

    def __init__(self, target: Target, registry: Registry, is_all_integer: bool = False) -> None:
        self.target, self.registry, self.is_all_integer = target, registry, is_all_integer
        self.active: list[str] = []
        self.enter(Origin(""))

    def enter(self, origin: Origin) -> None:
        self.origin, self.b = origin, Builder(self.target, self, origin)

    def fold(self, node: Node) -> Array:
        limits.TENSOR.check(node.origin, node.size)
        return evaluate.fold(node)

    def users(self, node: Node) -> list[Node]:
        raise PluginError("only a rewrite of TOSA can ask for a node's users")

    def call(self, op: str, /, *args: Any, **kwargs: Any) -> Any:
        name = op if op.count(".") == 2 else calls.choose_overload(op if "." in op else f"aten.{op}", args, kwargs)
        operands, arguments = calls.with_slots(calls.normalise(name, args, kwargs))
        return self.narrowed(self._lower_call(name, arguments, operands))

    def narrowed(self, value: Any) -> Any:
        """Constants keep PyTorch's types while torch folds them, and get TOSA's when a plugin sees them."""

        def narrow(node: Node) -> Node:
            return node if self.b.held_as(node.dtype) is node.dtype else self.b.const(node.value, node.dtype)

        return calls.convert(value, Node, narrow)

    def node(self, node: Node, operands: tuple[Any, ...]) -> Any:
        """The TOSA for one node of a PyTorch graph: a node, or a list if the operator has several results."""
        if node.is_constant:
            return node
        if not runs_on_cpu(node):
            return lower_integers(self.b, node, operands, self.is_all_integer)
        if node.op == PICK:
            if isinstance(operands[0], Node):
                raise Declined("")  # Its call is on the CPU, and has given the reason.
            if (result := operands[0][node.attrs["index"]]) is None:
                raise Rejected({node.origin: f"its result {node.attrs['index']} is used, and is not lowered"})
            return self._conformed(result, node)
        result = self._lower_call(node.op, node.attrs["arguments"], operands)
        return list(result) if "results" in node.attrs else self._conformed(result, node)

    def _conformed(self, result: Any, source: Node) -> Node:
        """A plugin's result, in the type that PyTorch gives."""
        if not isinstance(result, Node) or result.shape != source.shape:
            raise PluginError(f"lowering {self.origin} gave {result}, where PyTorch gives {list(source.shape)}")
        if result.is_constant and result.dtype is source.dtype:
            return result
        is_moved = kind_of(result) is not Kind.ELEMENTWISE and all(x.dtype in _BYTES_AND_INDICES for x in source.inputs)
        if source.dtype is DType.UINT8 and result.dtype is DType.INT16 and is_moved:
            return result  # Bytes that were only moved need no wrapping.
        return self.b.cast(self.narrowed(result), source.dtype)

    def _lower_call(self, op: str, template: calls.Arguments, operands: tuple[Node, ...]) -> Any:
        visitor = self.registry.visitor(op, self.target)
        if visitor and visitor.overrides and visitor.name in self.active:  # It calls the operator that it overrides.
            beneath = Lowering(self.target, self.registry.without(self.registry.owner(visitor)))
            beneath.enter(self.origin)
            return beneath._lower_call(op, template, operands)
        is_random = torch.Tag.nondeterministic_seeded in calls.overload(op).tags
        # The builder folds weights that came quantised, and keeps their steps.
        folds = not visitor or (visitor.folds and not any("steps" in operand.attrs for operand in operands))
        if all(operand.is_constant for operand in operands) and not is_random and folds:
            with blamed_on("core", self.origin):
                result = calls.execute(op, template, [evaluate.to_torch(operand.value) for operand in operands])
            result = calls.convert(result, torch.Tensor, lambda tensor: constant(tensor, self.origin))
            return self.b.const(result.value, result.dtype, steps=1) if _are_codes(operands, result) else result
        nodes = self.narrowed(operands)
        arguments = calls.convert(template, calls.Placeholder, lambda slot: nodes[slot.index])
        for rewrite in self.registry.find(Rewrite, op, self.target):
            if not _unhandled(rewrite, op, arguments) and (result := self._apply(rewrite, arguments)) is not None:
                return result
        for check in self.registry.find(SupportCheck, op, self.target):
            if reason := self._apply(check, arguments):
                raise Declined(reason)
        if visitor is None:
            return self._decomposed(op, template, operands)
        if unhandled := _unhandled(visitor, op, arguments):
            raise Declined(f"the plugin {self.registry.owner(visitor)} does not handle its argument {unhandled}")
        if nodes and nodes[0].dtype not in visitor.types:
            raise Declined(f"it takes {', '.join(map(str, visitor.types))}, not {nodes[0].dtype}")
        return self._apply(visitor, arguments)

    def _apply(self, record: Record, arguments: calls.Arguments) -> Any:
        names, takes_all = _wanted(record.function)
        chosen = {name: value for name, value in arguments.items() if takes_all or name in names}
        if len(self.active) > _DEEPEST_NESTING:
            raise PluginError(f"these rewrites of {self.origin} never end: {', '.join(sorted(set(self.active)))}")
        self.active.append(record.name)
        try:
            with blamed_on(self.registry.owner(record), self.origin):
                return (
                    record.function(**chosen) if isinstance(record, SupportCheck) else record.function(self.b, **chosen)
                )
        finally:
            self.active.pop()

    def _decomposed(self, op: str, template: calls.Arguments, operands: tuple[Node, ...]) -> Any:
        def is_claimed(name: str) -> bool:
            return bool(self.registry.find(Visitor, name, self.target))

        if op in self.active or torch.Tag.nondeterministic_seeded in calls.overload(op).tags:
            raise Declined(f"no plugin lowers {packet(op)}")
        inputs, results = decompose(op, template, operands, is_claimed, self.origin)
        values: dict[Node, Any] = dict(zip(inputs, operands, strict=True))
        self.active.append(op)
        try:
            for node in walk(filter(None, results), set(inputs)):
                if node.op.startswith("prims."):  # The level below ATen, where no plugin works.
                    raise Declined(f"no plugin lowers {packet(op)}")
                values[node] = self.node(node, tuple(values[operand] for operand in node.inputs))
        finally:
            self.active.pop()
        lowered = [values.get(result) for result in results]
        returns = calls.overload(op)._schema.returns
        return lowered[0] if len(returns) == 1 and str(returns[0].type) == "Tensor" else lowered


def _are_codes(operands: tuple[Node, ...], result: Any) -> bool:
    """Whether a call only made floats of a matrix of int8, as a model does that scales the product afterwards."""
    if not isinstance(result, Node) or not result.dtype.is_float or result.rank < 2 or len(operands) != 1:
        return False
    return operands[0].dtype is DType.INT8 and np.array_equal(operands[0].value, result.value)


@cache
def _wanted(function: Callable[..., Any]) -> tuple[frozenset[str], bool]:
    parameters = inspect.signature(function).parameters
    return frozenset(parameters), any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


def _unhandled(record: Record, op: str, arguments: calls.Arguments) -> str | None:
    """An argument that the call sets and the plugin would overlook."""
    names, takes_all = _wanted(record.function)
    for parameter in calls.parameters(op):
        if takes_all or parameter.name in names | _HINTS or parameter.name not in arguments:
            continue
        if not parameter.has_default or arguments[parameter.name] != parameter.default:
            return parameter.name
    return None

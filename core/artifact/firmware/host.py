"""The CPU beside a target, and the C that does a step's work on it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ...config.targets import Target
from ...errors import Declined, PluginError, Rejected, blamed_on
from ...extension.records.formats import CpuStep, Routine
from ...extension.registry import Registry
from ...ir.dtypes import Array, DType
from ...ir.graph import CONST, INPUT, PICK, Graph, Node, Origin
from ...ir.ports import Port
from ...tosa.operators import Kind, kind_of
from ..manifest import restored

_CORRECTLY_ROUNDED = {"ABS", "ADD", "CAST", "CLAMP", "CONCAT", "MAXIMUM", "MINIMUM", "MUL", "NEGATE", "SELECT", "SUB"}

# Given the form in which one of a step's tensors is stored or awaited, if that is a quantised one.
Codes = Callable[[Port], Port | None]


@dataclass(frozen=True)
class CpuWork:
    """A routine, and the forms of its arrays. None is for one that it leaves alone."""

    routine: Routine | None  # None if there is no C for the step.
    inputs: tuple[Port | None, ...]
    outputs: tuple[Port | None, ...]


@dataclass(frozen=True)
class Host:
    target: Target | None  # None if no back end for a CPU is installed.
    plugins: Registry

    def work(self, step: CpuStep, codes: Codes) -> CpuWork:
        """By a plugin's kernel, or else from the step's TOSA."""
        for kernel in self.plugins.kernels(step.op, self.target) if self.target else ():
            given = _on_codes(step, codes) if kernel.selects else step
            with blamed_on(self.plugins.owner(kernel), Origin(step.layer, step.op)):
                routine = kernel.function(given)
            if isinstance(routine, Routine):
                return CpuWork(routine, given.inputs, given.outputs)
            if routine is not None:
                raise PluginError(f"the kernel {kernel.name} must give a Routine or None, not {routine!r}")
        with suppress(Declined, Rejected):
            return self._from_tosa(step)
        return CpuWork(None, step.inputs, step.outputs)

    def _from_tosa(self, step: CpuStep) -> CpuWork:
        graph, target = step.tosa(), self._required()
        make = self.plugins.backend(target).routine
        assert make
        read = {*graph.outputs, *(operand for node in graph.nodes() for operand in node.inputs)}
        routine = make(graph, target)
        if step.op == CpuStep.TOSA:
            inputs, outputs = step.inputs, step.outputs
        else:
            inputs = tuple(map(_held, step.inputs, graph.inputs))
            outputs = tuple(map(_held, filter(None, step.outputs), graph.outputs))
            routine = replace(routine, exact=all(map(_is_exact, graph.nodes())))
        return CpuWork(
            routine, tuple(x if at in read else None for x, at in zip(inputs, graph.inputs, strict=True)), outputs
        )

    def lowered(self, stored: Mapping[str, Any], step: CpuStep, constants: Mapping[str, Array]) -> Graph:
        """A stored PyTorch call as TOSA in float32."""
        from ...frontend.calls import Placeholder  # These import torch.
        from ...passes.legalise.finishing import finish
        from ...passes.lower.context import PassContext
        from ...passes.lower.visiting import lower
        from ...passes.optimise.stage import optimise

        origin, target = Origin(step.layer, step.op.rpartition(".")[0]), self._required()
        context = PassContext(replace(target, features=target.features | {"FP"}), self.plugins)
        self.plugins.register_custom_operators()
        inputs = [Node(INPUT, (), port.shape, port.model_dtype, origin=origin) for port in step.inputs]
        operands = tuple(
            _constant(constants[port.name], port, origin) if port.name in constants else node
            for port, node in zip(step.inputs, inputs, strict=True)
        )
        arguments = {name: restored(value, Placeholder) for name, value in stored["arguments"].items()}
        source = Graph(inputs, _results(step, operands, {"arguments": arguments}, origin))
        graph, reasons = lower(source, context.target, self.plugins, {})
        if reasons:
            raise Rejected(reasons)
        return finish(optimise(graph, context), context)

    def _required(self) -> Target:
        if not self.target:
            raise Declined("no plugin has a back end for the CPU")
        return self.target


def _constant(values: Array, port: Port, origin: Origin) -> Node:
    return Node(CONST, (), port.shape, port.model_dtype, {"value": values.astype(port.model_dtype.numpy)}, origin)


def _results(step: CpuStep, operands: tuple[Node, ...], attrs: dict[str, Any], origin: Origin) -> list[Node]:
    from ...frontend.calls import overload

    if [str(result.type) for result in overload(step.op)._schema.returns] == ["Tensor"]:
        return [Node(step.op, operands, port.shape, port.model_dtype, attrs, origin) for port in step.outputs if port]
    call = Node(step.op, operands, (), DType.BOOL, attrs | {"results": len(step.outputs)}, origin)
    picked = ((index, port) for index, port in enumerate(step.outputs) if port)
    return [Node(PICK, (call,), port.shape, port.model_dtype, {"index": index}, origin) for index, port in picked]


def _is_exact(node: Node) -> bool:
    is_moved = node.is_constant or kind_of(node) is Kind.MOVEMENT
    return is_moved or not node.dtype.is_float or node.op.removeprefix("tosa.") in _CORRECTLY_ROUNDED


def _held(port: Port, node: Node) -> Port:
    return replace(port, dtype=node.dtype)


def _on_codes(step: CpuStep, codes: Codes) -> CpuStep:
    """A selection from real numbers as one from their codes, if they have codes or are about to get some."""
    sources, results = _reals(step.inputs), _reals(step.outputs)
    like = next(filter(None, map(codes, sources + results[:1])), None) if len(sources) == 1 else None
    if not like:
        return step

    def coded(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(coded, value))
        if not isinstance(value, Port) or not value.dtype.is_float:
            return value
        return replace(value, dtype=like.dtype, scale=like.scale, zero_point=like.zero_point)

    return replace(
        step,
        arguments={name: coded(value) for name, value in step.arguments.items()},
        inputs=tuple(map(coded, step.inputs)),
        outputs=tuple(map(coded, step.outputs)),
    )


def _reals(ports: Sequence[Port | None]) -> list[Port]:
    return [port for port in ports if port and port.dtype.is_float]

"""An exported program as a graph with named inputs, outputs and state."""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from ..config import limits
from ..data.samples import Samples, Signature
from ..errors import ArmpipeError
from ..ir.dtypes import Array
from ..ir.graph import INPUT, Graph, Node, Origin, computed_from
from ..ir.ports import Channels
from . import aliasing, calls, checkpoints
from .files import Imported
from .importer import constant, import_graph, static, static_shape, stored_value
from .loading import Loaded, example_tensors

_STATE = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


@dataclass
class Program:
    """A model in PyTorch's operators. State follows the model's own tensors in the graph's inputs and outputs."""

    graph: Graph
    input_names: list[str]
    output_names: list[str]
    state: dict[str, Array] = field(default_factory=dict)  # The first value of each that is changed in place.
    notices: list[str] = field(default_factory=list)
    channels: dict[str, Channels] = field(default_factory=dict)  # For the ports that have a scale for each.
    pieces: dict[str, tuple[str, int]] = field(default_factory=dict)  # The output and axis that a port is a part of.
    examples: Samples | None = None  # The one sample that it was exported with, if that is known.
    codings: dict[str, tuple[float, int]] = field(default_factory=dict)  # Scales and zero points of integer ports.
    layer_count: int = 0  # Of an imported file, each of whose layers may have become several calls.

    @property
    def is_integer(self) -> bool:
        """Whether it came fully quantised, so that there is nothing to calibrate or to choose."""
        return self.graph.is_integer

    @property
    def signature(self) -> Signature:
        return {name: (node.shape, node.dtype) for name, node in zip(self.input_names, self.graph.inputs, strict=False)}


def import_program(exported: Loaded, shared: Container[str] = ()) -> Program:
    """The buffers that are `shared` are written by other methods, so they are state even if this one only reads."""
    if isinstance(exported, Imported):
        return _of_file(exported)
    limits.CALLS.check("the model", sum(node.op == "call_function" for node in exported.graph.nodes))
    examples = example_tensors(exported)
    _require_apart(exported, examples)
    exported = aliasing.functional(exported)
    signature = exported.graph_signature
    mutated = [spec.target for spec in signature.output_specs if spec.kind in _STATE]
    stored = {**exported.state_dict, **exported.constants}
    inputs: dict[str, Node] = {}
    state: dict[str, Node] = {}
    values: list[Any] = []
    notices = checkpoints.notices(exported.graph)
    placeholders = exported.graph.find_nodes(op="placeholder")
    used = [spec.target for spec, node in zip(signature.input_specs, placeholders, strict=True) if node.users]
    mutated += [name for name in used if name and name in shared]
    for spec, placeholder in zip(signature.input_specs, placeholders, strict=True):
        example = placeholder.meta.get("val")
        origin = Origin(spec.target or placeholder.meta.get(aliasing.INPUT_NAME, placeholder.name))
        if not isinstance(example, Tensor):
            values.append(static(getattr(spec.arg, "value", example), origin))
        elif spec.kind is InputKind.USER_INPUT or spec.target in mutated:
            node = Node(INPUT, (), static_shape(example, origin), calls.dtype_of(example.dtype, origin), origin=origin)
            (inputs if spec.kind is InputKind.USER_INPUT else state)[origin.name] = node
            values.append(node)
            if not all(isinstance(size, int) for size in example.shape):
                notices.append(f"input {origin.name} has a dynamic shape, fixed here at {list(node.shape)}")
        else:
            values.append(stored_value(stored[origin.name], origin))
            if placeholder.users and spec.kind is not InputKind.CONSTANT_TENSOR and isinstance(values[-1], Node):
                _require_numbers(values[-1], is_learnt=stored[origin.name].requires_grad)

    results = list(zip(signature.output_specs, import_graph(exported.graph_module, values), strict=True))
    returned = [value for spec, value in results if spec.kind is OutputKind.USER_OUTPUT]
    names = _output_names(exported, len(returned), taken={*inputs, *state})
    outputs = {name: value for name, value in zip(names, returned, strict=True) if isinstance(value, Node)}
    updates = state | {spec.target: value for spec, value in results if spec.kind in _STATE}
    changed = [spec.target for spec, _ in results if spec.kind is OutputKind.USER_INPUT_MUTATION]
    notices += [f"the model changes its input {name} in place; the build gives only its outputs" for name in changed]
    _require_ports(inputs, outputs)
    graph = Graph([*inputs.values(), *state.values()], [*outputs.values(), *(updates[name] for name in state)])
    _check_size(graph)
    aliasing.require_own_memory(list(state), {name: stored[name] for name in (*used, *state) if name in stored})
    first_values = {name: constant(stored[name], node.origin).value for name, node in state.items()}
    return Program(graph, list(inputs), list(outputs), first_values, notices, examples=_sample(examples, inputs))


def _of_file(model: Imported) -> Program:
    inputs, state = model.inputs, model.state
    outputs = {f"{name}_out" if name in inputs else name: node for name, node in model.outputs.items()}
    _require_ports(inputs, outputs)
    graph = Graph(
        [*inputs.values(), *(each.before for each in state.values())],
        [*outputs.values(), *(each.after for each in state.values())],
    )
    _check_size(graph)
    first_values = {name: variable.first for name, variable in state.items()}
    layers = {node.origin for node in graph.nodes() if node.inputs}
    ports = list(inputs), list(outputs)
    return Program(graph, *ports, first_values, model.notices, codings=model.codings, layer_count=len(layers))


def _require_ports(inputs: dict[str, Node], outputs: dict[str, Node]) -> None:
    if not outputs:
        raise ArmpipeError("the model returns no tensor")
    if empty := [name for name, node in (inputs | outputs).items() if not node.size]:
        raise ArmpipeError(f"{empty[0]} has no elements, and TOSA has no such tensors; export the model without it")


def _sample(examples: list[Tensor], inputs: dict[str, Node]) -> Samples | None:
    if len(examples) != len(inputs) or any(x.is_meta or type(x) is not Tensor for x in examples):
        return None
    return [constant(x, node.origin).value[None] for x, node in zip(examples, inputs.values(), strict=True)]


def _require_numbers(weight: Node, is_learnt: bool) -> None:
    """Infinity is a mask in a buffer, but in what training sets it is a fault."""
    if weight.dtype.is_float and not np.isfinite(weight.value).all():
        has_nan = np.isnan(weight.value).any()
        if has_nan or is_learnt:
            raise ArmpipeError(
                f"the weights {weight.origin} hold {'NaN' if has_nan else 'infinity'}; "
                "training may have diverged, so export an earlier checkpoint"
            )


def _require_apart(exported: ExportedProgram, examples: list[Tensor]) -> None:
    """Of two inputs that were one tensor, export makes the model read only one."""
    names = exported.graph_signature.user_inputs
    nodes = [node for node in exported.graph.find_nodes(op="placeholder") if node.name in names]
    nodes = [node for node in nodes if isinstance(node.meta.get("val"), Tensor)]
    first: dict[int, fx.Node] = {}
    for node, example in zip(nodes, examples, strict=False):
        if (twin := first.setdefault(id(example), node)) is not node and bool(twin.users) != bool(node.users):
            raise ArmpipeError(
                f"the model was exported with one tensor as the example for both {twin.name} and {node.name}, so it "
                "reads one in place of the other; export it again with a tensor for each, as in (x, x.clone())"
            )


def _check_size(graph: Graph) -> None:
    """Shapes alone say what folding and calibration would have to hold."""
    computed = computed_from(graph.inputs, nodes := graph.nodes())
    limits.CONSTANTS.check("the model", sum(node.size for node in nodes if node not in computed))
    limits.ACTIVATIONS.check("the model", sum(node.size for node in computed))


def _output_names(exported: ExportedProgram, count: int, taken: set[str]) -> list[str]:
    """Keys and field names where the model returns a dict or a dataclass, and positions otherwise."""
    numbered = ["output"] if count == 1 else [f"output_{index}" for index in range(count)]
    spec = exported.call_spec.out_spec
    keys = spec.context if spec is not None and spec.num_children == count else None
    keys = keys[0] if isinstance(keys, list) and keys and isinstance(keys[0], list) else getattr(keys, "_fields", keys)
    named = isinstance(keys, list | tuple) and len(keys) == count and all(isinstance(key, str) and key for key in keys)
    names = list(keys) if named and keys else numbered
    return [f"{name}_out" if name in taken else name for name in names]

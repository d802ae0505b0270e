"""Putting compiled partitions and CPU work together as a program."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, zip_longest
from typing import Any, cast

from ..config.targets import Target
from ..data.samples import npz_bytes, stored_as
from ..extension.records.backends import Compiled, Operation, Partition
from ..extension.records.formats import CpuStep, Schedule
from ..frontend.guarding import guard_of
from ..frontend.program import Program
from ..ir.dtypes import Array, DType
from ..ir.graph import PICK, Graph, Node, Shape
from ..ir.ports import Port
from ..passes.partition import CpuGraph
from ..quantise.convert.operators import Quantised
from ..quantise.qparams import QParams
from ..runtime import cpu
from ..runtime.execution import stored_partitions
from .manifest import CONSTANTS, Manifest, PartitionEntry
from .schema import Costs

_NAMED_LAYERS = 3


@dataclass(frozen=True)
class Part:
    """A partition, as each stage left it."""

    source: Graph  # Its place in the model's graph.
    quantised: Quantised
    finished: Graph
    compiled: Compiled


@dataclass(frozen=True)
class Assembly:
    """All of a build that can be run."""

    graph: Graph
    names: "Names"
    steps: Sequence[Part | Node]
    manifest: Manifest
    constants: dict[str, Array]
    partition_files: dict[str, bytes]
    costs: Costs = field(default_factory=Costs)
    schedule: Schedule | None = None

    @property
    def parts(self) -> list[Part]:
        """The target's."""
        return [step for step in self.steps if isinstance(step, Part) and not isinstance(step.source, CpuGraph)]

    @property
    def cpu_parts(self) -> list[Part]:
        return [step for step in self.steps if isinstance(step, Part) and isinstance(step.source, CpuGraph)]

    @property
    def all_cycles(self) -> int:
        return self.costs.get("cycles", 0) + self.costs.get("cpu_cycles", 0)

    @staticmethod
    def operations(parts: Iterable[Part]) -> list[Operation]:
        return [each for part in parts if part.compiled.estimate for each in part.compiled.estimate.operations]

    def partitions(self) -> list[Partition]:
        return stored_partitions(self.manifest, self.partition_files)

    def files(self) -> dict[str, bytes]:
        return self.partition_files | ({CONSTANTS: npz_bytes(self.constants)} if self.constants else {})


class Names:
    """One name for each tensor that enters or leaves a step, and its type in PyTorch."""

    def __init__(self, program: Program, graph: Graph) -> None:
        self._taken: set[str] = set()
        self.inputs = [self.fresh(name) for name in (*program.input_names, *program.state)]
        self.outputs = [
            self.fresh(name) for name in (*program.output_names, *(f"{name}_next" for name in program.state))
        ]
        ends = list(zip((*graph.outputs[::-1], *graph.inputs), (*self.outputs[::-1], *self.inputs), strict=True))
        self._names = dict(ends)
        self._graph = graph
        sources = (*program.graph.inputs, *program.graph.outputs)
        self.model_types = {name: node.dtype for name, node in zip((*self.inputs, *self.outputs), sources, strict=True)}

    def fresh(self, wish: str) -> str:
        """An identifier, since the name goes into a back end's tables and into source code."""
        name = base = re.sub(r"\W", "_", wish, flags=re.ASCII)
        count = 1
        while name in self._taken:
            count += 1
            name = f"{base}_{count}"
        self._taken.add(name)
        return name

    def __getitem__(self, node: Node) -> str:
        if node not in self._names:
            self._names[node] = self.fresh(node.origin.name)
        return self._names[node]

    def of_ports(self, part: Graph) -> tuple[list[str], list[str]]:
        if part is self._graph:
            return self.inputs, self.outputs
        return [self[node] for node in part.inputs], [self[node] for node in part.outputs]


def plain_port(name: str, shape: Shape, dtype: DType) -> Port:
    """A tensor as a PyTorch call on the CPU holds it."""
    return Port(name, shape, DType.INT32 if dtype is DType.INT64 else dtype, None, None, dtype)


@dataclass
class _Contents:
    names: Names
    suffixes: Mapping[str, str]
    files: dict[str, bytes] = field(default_factory=dict)
    constants: dict[str, Array] = field(default_factory=dict)
    # The forms in which each value is written and then read.
    forms: dict[str, list[Port]] = field(default_factory=lambda: defaultdict(list))
    on_cpu: dict[str, Port] = field(default_factory=dict)
    steps: list[dict[str, Any]] = field(default_factory=list)
    partitions: list[PartitionEntry] = field(default_factory=list)
    cpu_partitions: list[PartitionEntry] = field(default_factory=list)

    def value(self, node: Node) -> str:
        if node.is_constant:
            self.constants[self.names[node]] = node.value.astype(stored_as(node.dtype))
        return self.names[node]

    def plain(self, name: str, node: Node) -> Port:
        return plain_port(name, node.shape, self.names.model_types.get(name, node.dtype))

    def cpu_value(self, node: Node) -> str:
        name = self.value(node)
        self.on_cpu[name] = self.plain(name, node)
        self.forms[name].append(self.on_cpu[name])
        return name

    def add_cpu_call(self, node: Node, users: Sequence[Node]) -> None:
        picked = {user.attrs["index"]: self.cpu_value(user) for user in users if user.op == PICK}
        outputs = (
            [picked.get(i) for i in range(node.attrs["results"])] if "results" in node.attrs else [self.cpu_value(node)]
        )
        self.steps.append(cpu.describe(node) | {"inputs": list(map(self.cpu_value, node.inputs)), "outputs": outputs})

    def add_partition(self, partition: Part) -> None:
        compiled, part = partition.compiled, partition.source
        stem, entries = (
            ("cpu_partition", self.cpu_partitions) if isinstance(part, CpuGraph) else ("partition", self.partitions)
        )
        names = self.names.of_ports(part)
        quantised, written = partition.quantised, compiled.graph
        inputs = self._ports(names[0], part.inputs, written.inputs, quantised.input_qparams, quantised.input_axes)
        outputs = self._ports(names[1], part.outputs, written.outputs, quantised.output_qparams, quantised.output_axes)
        inputs = [replace(port, ties_away=quantised.ties_away and port.scale is not None) for port in inputs]
        for ports, unsigned in ((inputs, quantised.input_unsigned), (outputs, quantised.output_unsigned)):
            for at in compress(range(len(ports)), unsigned):
                ports[at] = replace(ports[at], dtype=DType.UINT8, model_dtype=DType.UINT8, scale=None, zero_point=None)
        for port in (*inputs, *outputs):
            self.forms[port.name].append(port)
        read = {operand for node in written.nodes() for operand in node.inputs}
        entry: dict[str, Any] = {
            "vela_flags": list(compiled.flags),
            "inputs": [port.to_json() for port in inputs],
            "outputs": [port.to_json() for port in outputs],
            "unread": [name for name, node in zip(names[0], written.inputs, strict=True) if node not in read],
        }
        for kind, content in compiled.files.items():
            entry[kind] = f"{stem}{len(entries)}.{self.suffixes.get(kind, kind)}"
            self.files[entry[kind]] = content
        if compiled.estimate:
            entry |= {key: getattr(compiled.estimate, key) for key in ("cycles", "ram_bytes", "flash_bytes")}
        about = {"op": CpuStep.TOSA, "layer": _layers(part), "arguments": {}} if isinstance(part, CpuGraph) else {}
        self.steps.append({stem: len(entries), **about, "inputs": names[0], "outputs": names[1]})
        entries.append(cast(PartitionEntry, entry))

    def _ports(
        self,
        names: list[str],
        real: list[Node],
        written: list[Node],
        all_qparams: list[QParams | None],
        axes: Sequence[tuple[int, ...] | None],
    ) -> list[Port]:
        ports = []
        for name, before, after, qparams, order in zip_longest(names, real, written, all_qparams, axes):
            scale, zero_point = (qparams.scale, qparams.zero_point) if qparams else (None, None)
            model_dtype = self.names.model_types.get(name, before.dtype)
            ports.append(Port(name, after.shape, after.dtype, scale, zero_point, model_dtype, order))
        return ports

    def input_port(self, name: str, node: Node, results: Sequence[str]) -> Port:
        """The form in which the model takes a tensor: its readers' if they agree, or else PyTorch's own."""
        agreed = len(set(self.forms[name])) == 1 and name not in results
        self.forms[name] = [self.forms[name][0] if agreed else self.plain(name, node)]
        return self.forms[name][0]

    def output_port(self, name: str, node: Node, value: str) -> Port:
        """The form in which the model gives a tensor: that in which it was written."""
        port = self.forms[value][0] if self.forms[value] else self.plain(name, node)
        return replace(port, name=name, model_dtype=self.names.model_types[name])


def _layers(part: Graph) -> str:
    layers = list(dict.fromkeys(node.origin.layer for node in part.nodes() if not node.is_constant))
    return ", ".join(layers[:_NAMED_LAYERS]) + f" and {len(layers) - _NAMED_LAYERS} more" * (
        len(layers) > _NAMED_LAYERS
    )


def _entries(ports: Sequence[Port], model_names: Iterable[str], program: Program) -> list[dict[str, Any]]:
    entries = []
    for port, name in zip(ports, model_names, strict=False):
        port = replace(port, channels=program.channels.get(name), coding=program.codings.get(name))
        entries.append(port.to_json() | {"model_name": name})
        if name in program.pieces:
            entries[-1]["model_name"], entries[-1]["part_along"] = program.pieces[name]
    return entries


def assemble(
    program: Program,
    graph: Graph,
    names: Names,
    steps: Sequence[Part | Node],
    target: Target,
    suffixes: Mapping[str, str],
    given: Mapping[str, Any] | None = None,
) -> Assembly:
    """`given` has entries of the manifest that are decided already."""
    contents, users = _Contents(names, suffixes), graph.users()
    for step in steps:
        if isinstance(step, Part):
            contents.add_partition(step)
        elif step.op != PICK:
            contents.add_cpu_call(step, users[step])
    is_whole = any(isinstance(step, Part) and step.source is graph for step in steps)
    results = names.outputs if is_whole else list(map(contents.value, graph.outputs))
    inputs = [contents.input_port(*end, results) for end in zip(names.inputs, graph.inputs, strict=True)]
    outputs = list(map(contents.output_port, names.outputs, graph.outputs, results))
    state = inputs[len(program.input_names) :]
    for port, first in zip(state, program.state.values(), strict=True):
        contents.constants[port.name] = first.astype(stored_as(port.model_dtype))
    manifest: Manifest = {
        "target": target.name,
        "quantised": target.quantised,
        "inputs": _entries(inputs, program.input_names, program),
        "outputs": _entries(outputs, program.output_names, program),
        "state": _entries(state, program.state, program),
        "partitions": contents.partitions,
        "steps": contents.steps,
        "results": results,
        "values": {name: port.to_json() for name, port in contents.on_cpu.items()},
    }
    if guard := guard_of(program.graph, names.inputs):
        manifest["guard"] = [vars(x) | {"operands": list(x.operands), "data": list(x.data)} for x in guard]
    if contents.cpu_partitions:
        manifest["cpu_partitions"] = contents.cpu_partitions
    return Assembly(
        graph, names, steps, cast(Manifest, {**manifest, **(given or {})}), contents.constants, contents.files
    )

"""A file's signatures as methods."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from armpipe import api

from . import reading, runtimes
from .model import Subgraph
from .walking import BUILT_IN, Walk


@dataclass
class Signature:
    content: bytes
    graphs: list[Subgraph]
    index: int  # Of its subgraph.
    key: str | None  # Among several.
    input_names: list[str]
    output_names: list[str]
    _variables: dict[str, api.Variable] = field(default_factory=dict)
    _suits_micro: bool = False

    @property
    def inputs(self) -> list[api.FileInput]:
        graph, ports = self.graphs[self.index], []
        for name, tensor in zip(self.input_names, (graph.tensors[at] for at in graph.inputs), strict=True):
            sizes = enumerate(zip(tensor.shape, tensor.dynamic, strict=True))
            # The converter writes 1 for an axis that it knows nothing of.
            shape = tuple(f"{name}[{axis}]" if is_open and size <= 1 else size for axis, (size, is_open) in sizes)
            ports.append(api.FileInput(name, shape, tensor.dtype or tensor.held_as))
        return ports

    def operators(self) -> set[str]:
        return {each.op for graph in self.graphs for each in graph.operations} - set(BUILT_IN)

    def translate(
        self, g: api.Aten, inputs: Sequence[api.Node], table: Mapping[str, Callable[..., Any]]
    ) -> api.Translated:
        walk = Walk(g, self.graphs, table)
        outputs = walk.method(self.index, inputs)
        self._variables, self._suits_micro = walk.variables(), walk.suits_micro
        return api.Translated(dict(zip(self.output_names, outputs, strict=True)), self._variables, walk.notices())

    def start(self) -> api.Runner:
        graph = self.graphs[self.index]
        if self.key is not None and self._variables:
            return runtimes.with_shared_variables(self.content, self.index, self._variables)
        micro = runtimes.micro(self.content, graph) if self._suits_micro and self.key is None else None
        is_quantised = any(tensor.scale is not None and tensor.value is None for tensor in graph.tensors)
        return micro or runtimes.litert(self.content, graph, self.index, is_quantised)


def methods_of(path: Path) -> dict[str, Signature]:
    """A port has its name in the signature, which its author gave it, or else that of its tensor."""
    content = path.read_bytes()
    model = reading.unpacked(content)
    graphs, signatures = reading.subgraphs(model), model.signatureDefs or [None]
    methods = {}
    for signature in signatures:
        index, key = signature.subgraphIndex if signature else 0, None
        if len(signatures) > 1:
            key = reading.text(signature.signatureKey)
        graph = graphs[index]
        inputs = _names(graph, graph.inputs, signature and signature.inputs)
        outputs = _names(graph, graph.outputs, signature and signature.outputs)
        methods[key or "model"] = Signature(content, graphs, index, key, inputs, outputs)
    return methods


def _names(graph: Subgraph, ports: Sequence[int], entries: Any) -> list[str]:
    given = {entry.tensorIndex: reading.text(entry.name) for entry in entries or ()}
    names = [given.get(index) or graph.tensors[index].name for index in ports]
    return [f"{name}_{at}" if name in names[:at] else name for at, name in enumerate(names)]

"""A file's signatures as methods."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from armpipe import api

from . import reading, runtimes
from .model import Subgraph
from .walking import BUILT_IN, TfliteTranslator


@dataclass
class Signature:
    content: bytes
    graphs: list[Subgraph]
    index: int  # Of its subgraph.
    is_alone: bool
    input_names: list[str]
    output_names: list[str]
    _walk: TfliteTranslator | None = None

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
        walk = self._walk = TfliteTranslator(g, self.graphs, table)
        outputs = walk.method(self.index, inputs)
        graph, named = self.graphs[self.index], dict(zip(self.output_names, outputs, strict=True))
        tensors = (graph.tensors[at] for at in (*graph.inputs, *graph.outputs))
        codings = {
            name: (tensor.scale.item(), int(tensor.zero_point[0]))
            for name, tensor in zip((*self.input_names, *self.output_names), tensors, strict=True)
            if tensor.scale is not None
        }
        return api.Translated(named, walk.variables(), walk.notices(), codings)

    def start(self) -> api.Runner:
        graph, walk = self.graphs[self.index], self._walk
        assert walk
        micro = runtimes.micro(self.content, graph, walk.variables()) if walk.suits_micro and self.is_alone else None
        return micro or runtimes.litert(self.content, graph, self.index, walk)


def methods_of(path: Path) -> dict[str, Signature]:
    """A port has its name in the signature, which its author gave it, or else that of its tensor."""
    content = path.read_bytes()
    model = reading.unpacked(content)
    if reading.mend_axes(model):
        content = reading.packed(model)
    graphs, signatures = reading.subgraphs(model), model.signatureDefs or [None]
    methods = {}
    for signature in signatures:
        index, key = signature.subgraphIndex if signature else 0, "model"
        if signature and len(signatures) > 1:
            key = reading.text(signature.signatureKey)
        graph = graphs[index]
        inputs = _names(graph, graph.inputs, signature and signature.inputs)
        outputs = _names(graph, graph.outputs, signature and signature.outputs)
        methods[key] = Signature(content, graphs, index, len(signatures) == 1, inputs, outputs)
    return methods


def _names(graph: Subgraph, ports: Sequence[int], entries: Any) -> list[str]:
    given = {entry.tensorIndex: reading.text(entry.name) for entry in entries or ()}
    names = [given.get(index) or graph.tensors[index].name for index in ports]
    return [f"{name}_{at}" if name in names[:at] else name for at, name in enumerate(names)]

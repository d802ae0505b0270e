"""One partition in the forms that its target takes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..ir.graph import Graph, Node
from ..lower.finishing import with_distinct_outputs
from ..targets import Target
from ..tosa import writer
from .vela import Stream

PortNames = tuple[Sequence[str], Sequence[str]]


@dataclass
class Artefact:
    graph: Graph
    names: dict[Node, str]
    files: dict[str, tuple[str, bytes]] = field(default_factory=dict)  # By report key: a suffix, and the content.
    stream: Stream | None = None

    @property
    def tosa(self) -> bytes:
        return self.files["tosa"][1]

    def with_stream(self, stream: Stream) -> "Artefact":
        return Artefact(self.graph, self.names, self.files | {"stream": (".vela.npz", stream.archive)}, stream)


def emit(graph: Graph, ports: PortNames, target: Target) -> Artefact:
    graph = with_distinct_outputs(graph)
    names = writer.tensor_names(graph, *ports)
    return Artefact(graph, names, {"tosa": (".tosa", writer.write(graph, names))})

"""One partition in the forms that its target takes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ..ir.dtypes import DType
from ..ir.graph import Graph, Node
from ..lower.finishing import with_distinct_outputs
from ..targets import TOSA_0_80, TOSA_1_0, VGF, Target
from ..tosa import legacy, writer
from . import vgf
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
    if target.family in (TOSA_1_0, VGF):
        graph = graph.map(_int16_joined_as_int32)
    graph = with_distinct_outputs(graph)
    names = writer.tensor_names(graph, *ports)
    tosa = (legacy if target.family == TOSA_0_80 else writer).write(graph, names)
    converted = {"vgf": (".vgf", vgf.convert(tosa))} if target.family == VGF else {}
    return Artefact(graph, names, {"tosa": (".tosa", tosa), **converted})


def _int16_joined_as_int32(node: Node, operands: tuple[Node, ...]) -> Node | None:
    """Arm's MLIR tools refuse a CONCAT of int16 in TOSA 1.0."""
    if node.op != "tosa.CONCAT" or node.dtype is not DType.INT16:
        return None

    def cast(x: Node, dtype: DType) -> Node:
        return Node("tosa.CAST", (x,), x.shape, dtype, {"dtype": dtype}, node.origin)

    return cast(replace(node, inputs=tuple(cast(x, DType.INT32) for x in operands), dtype=DType.INT32), DType.INT16)

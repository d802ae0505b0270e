"""A graph as Vela is given it."""

from dataclasses import dataclass

from armpipe import api

from ..link import flags_for_linking


@dataclass(frozen=True)
class Source:
    graph: api.Graph
    names: dict[api.Node, str]
    tosa: bytes
    flags: tuple[str, ...]  # Without which Vela would get it wrong, or the stream could not be linked.

    @classmethod
    def of(cls, graph: api.Graph, job: api.Job, flags: tuple[str, ...] = ()) -> "Source":
        graph, names = job.named(graph)
        return cls(graph, names, api.write_tosa(graph, names), (*flags, *flags_for_linking(job)))

"""Finding another form for a graph whose stream is wrong in a way that no rule knows."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

from armpipe import api

from ..board import VelaBoard
from ..executor import StreamError, run_archive
from ..resident import IN_SRAM
from ..tune.search import compiled, fitted, lay_out
from ..vela.compiler import VelaResult
from ..vela.process import VelaError
from ..vela.source import Source
from .fences import Alike, with_fences
from .reduction import places_for_fences, reduced, stored_tensors

_FLAGS = [f"--disable-{feature}" for feature in ("chaining", "fwd", "ifm-reuse", "cascading", "buffering")]
_MOST_FENCES = 24  # Tried one at a time.

Flags = tuple[str, ...]


def repair(job: api.Job, wrong: api.Compiled, inputs: Sequence[api.Array]) -> api.Repair:
    """Each remedy is tried on the reduced graph, and only then on the whole, which may have further faults."""
    graph, flags = wrong.graph, tuple(flag for flag in wrong.flags if flag != IN_SRAM)  # No repair copies weights.
    bench = _Bench(job, graph, inputs)
    small, first = reduced(graph, partial(bench.is_wrong, flags=flags))
    done = partial(api.Repair, first.origin, Source.of(small, job).tosa)
    partial_cures = []
    for remedy, alike, more in _remedies(small, flags):
        if not bench.is_right(small, with_fences(small, alike.holds), more):
            continue
        with suppress(VelaError):
            source, stream = bench.compile(with_fences(graph, alike.holds), more)
            if bench.agrees(graph, source, stream):
                return done(remedy, compiled(source, stream))
            partial_cures.append(done(remedy, compiled(source, stream)))
    with suppress(VelaError):
        plain = lay_out(job.graph, job)
        source, stream = bench.compile(plain.graph, plain.flags)
        if bench.agrees(graph, source, stream):
            return done("the model's untuned form was taken", compiled(source, stream))
    return next(iter(partial_cures), done("it was moved to the CPU", None))


def _remedies(small: api.Graph, flags: Flags) -> Iterator[tuple[str, Alike, Flags]]:
    edges = places_for_fences(small)
    for edge in edges[:_MOST_FENCES]:
        yield f"a fence was put before its {edge[1].op.removeprefix('tosa.')}", Alike(edge), flags
    if len(edges) > 1:
        yield "fences were put between its operators", Alike(*edges), flags
    for flag in _FLAGS:
        if flag not in flags:
            yield f"Vela was given {flag}", Alike(), (*flags, flag)


class _Bench:
    """Compiles and executes parts of one graph, on the values that one sample gives its tensors."""

    def __init__(self, job: api.Job, graph: api.Graph, inputs: Sequence[api.Array]) -> None:
        self._job, self._board = job, VelaBoard.choose(job.target, job.options)
        stored, given = stored_tensors(graph), [x[None] for x in inputs]
        values = job.evaluate(api.Graph(graph.inputs, stored), given)
        self._values = dict(zip((*graph.inputs, *stored), (*given, *values), strict=True))

    def compile(self, graph: api.Graph, flags: Flags) -> tuple[Source, VelaResult]:
        source = Source.of(graph, self._job)
        return source, fitted(source, self._board, flags)

    def agrees(self, part: api.Graph, source: Source, stream: VelaResult) -> bool:
        read = {x for node in source.graph.nodes() for x in node.inputs}
        inputs = [self._values[x] for x, port in zip(part.inputs, source.graph.inputs, strict=True) if port in read]
        try:
            outputs = run_archive(stream.archive, inputs)
        except StreamError:
            return False
        return [x.tobytes() for x in outputs] == [self._values[x].tobytes() for x in part.outputs]

    def is_wrong(self, part: api.Graph, flags: Flags) -> bool:
        try:
            return not self.agrees(part, *self.compile(part, flags))
        except VelaError:
            return False

    def is_right(self, part: api.Graph, form: api.Graph, flags: Flags) -> bool:
        try:
            return self.agrees(part, *self.compile(form, flags))
        except VelaError:
            return False

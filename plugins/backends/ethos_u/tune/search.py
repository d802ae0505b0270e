"""Asking Vela which form of a partition, and which schedule, is cheapest.

The search is greedy. Its length depends on the graph's size and never on the clock, so that builds repeat.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from operator import le

from armpipe import api

from ..board import VelaBoard
from ..board.named import SRAM_ONLY
from ..executor.contents import read
from ..executor.errors import StreamError
from ..faults.reduction import separated
from ..faults.rules import without_faults
from ..resident import IN_SRAM, all_resident, partly_resident
from ..vela.blame import blame
from ..vela.charging import charged
from ..vela.compiler import VelaResult, compile_tosa
from ..vela.fragmentation import overshoots
from ..vela.process import AT_ONCE, CacheOverflow, VelaError
from ..vela.source import Source
from ..vela.sparsity import sparse_layers
from .fusable import fusable

Flags = tuple[str, ...]

_CACHE, _UNBUFFERED, _SMALLEST = "--arena-cache-size", "--disable-buffering", "--optimise=Size"
_RARELY_BETTER = [f"--disable-{feature}" for feature in ("fwd", "cascading", "chaining", "ifm-reuse")]
_LARGE_WEIGHTS, _LARGE_NODES = 5e6, 4000
_MANY_NODES, _QUICKEST = 8000, (_UNBUFFERED, "--disable-cascading")  # A graph of so many gets one run, with these.
# Of 32 of the cache, for a block's largest tensor. A softmax needs as much again, and Vela needs room to spare.
_BLOCK_SHARES = (13, 10, 6)
_SMALLEST_GAIN, _CLEARLY_FASTER, _CLEARLY_SLOWER = 0.002, 0.75, 1.02
# How much memory weighs against cycles. For speed, twice the memory must save 3% of the cycles.
_RAM_EXPONENT = {"speed": 0.04, "size": 20.0}


@dataclass
class Candidate:
    graph: api.Graph
    source: Source
    stream: VelaResult


def tune(job: api.Job) -> api.Compiled:
    tuner = Tuner(job)
    best, board = tuner.tune(job.graph), job.options.board_spec
    spend = partial(tuner.with_spare_ram, best) if board and not board.cache else None
    return replace(compiled(best.source, best.stream), with_spare_ram=spend)


def lay_out(graph: api.Graph, job: api.Job) -> Source:
    graph, flags = without_faults(fusable(graph, job.target), job.target)
    return Source.of(graph, job, flags)


def compiled(source: Source, stream: VelaResult) -> api.Compiled:
    operations = tuple(charged(source, stream, sparse_layers(source.graph, stream)))
    estimate = api.Estimate(stream.cycles, stream.ram_bytes, stream.flash_bytes, operations)
    files = {"tosa": source.tosa, "stream": stream.archive}
    return api.Compiled(source.graph, files, estimate=estimate, flags=stream.flags)


def fitted(source: Source, board: VelaBoard, flags: Flags) -> VelaResult:
    """Vela can overshoot the cache that it is given. Then it is told of smaller ones."""
    flags = tuple(dict.fromkeys((*source.flags, *flags)))
    given = next((int(flag.partition("=")[2]) for flag in flags if flag.startswith(_CACHE)), board.cache_bytes)
    others = [flag for flag in flags if not flag.startswith(_CACHE)]
    smaller = [(*others, f"{_CACHE}={given * share // 16}") for share in (15, 14, 12, 8, 4) if given]
    *attempts, last = [flags, *smaller]
    for attempt in attempts:
        try:
            return _whole(source, compile_tosa(source.tosa, board, attempt))
        except CacheOverflow:
            continue
    return _whole(source, compile_tosa(source.tosa, board, last))


def _whole(source: Source, stream: VelaResult) -> VelaResult:
    with suppress(StreamError):  # An output that it gave no address.
        if len(read(stream.archive).outputs) == len(source.graph.outputs):
            return stream
    raise VelaError("Vela has lost one of the graph's outputs")


class Tuner:
    def __init__(self, job: api.Job) -> None:
        self.job, self.options, self.board = job, job.options, VelaBoard.choose(job.target, job.options)
        self.ram, self.flash = job.options.budgets()
        self._tried_forms: set[Hashable] = set()
        self._aim, self._seen = "speed", list[Candidate]()

    def tune(self, graph: api.Graph) -> Candidate:
        """No budget steers the search. It only says how far to go on, and picks among all that was seen.

        So the default is kept wherever it fits, and a tighter budget never gives a larger schedule.
        """
        first = self._first(graph, (_UNBUFFERED,) if self._is_large(graph) else ())
        default, is_small = self._fastest(first, graph), self.options.optimise == "size"
        if not self._excess(default) and not is_small:
            return default
        self._aim = "size"
        self._remember([first, default])
        self._tried_forms.clear()
        for _ in self._smaller(default, first, graph):
            if not is_small and not all(map(self._excess, self._seen)):
                break
        seen = [each for each in self._seen if not is_small or each.stream.ram_bytes <= default.stream.ram_bytes]
        return min(seen, key=lambda each: (self._excess(each), self._cost(each) if is_small else each.stream.cycles))

    def _fastest(self, first: Candidate, graph: api.Graph) -> Candidate:
        if self.options.effort == 1 and len(graph.nodes()) >= _MANY_NODES:  # Vela's allocator can take a minute a run.
            return self._best_schedule(first, [()])
        cache = self.board.cache_bytes if self.options.effort else 0
        tiled = self._best_tiling(first, graph, [(cache, cache * share // 32) for share in _BLOCK_SHARES if cache])
        if tiled.stream.cycles < _CLEARLY_FASTER * first.stream.cycles:
            # Its blocks were cut for the whole cache. In a smaller one Vela searches long, and gains nothing.
            if len(tiled.graph.nodes()) >= _MANY_NODES:
                return tiled
            return self._best_schedule(self._in_best_forms(tiled), [(), (_UNBUFFERED,)])
        return self._cheapest(self._tuned(first), [tiled])

    def _smaller(self, default: Candidate, first: Candidate, graph: api.Graph) -> Iterator[None]:
        """Rounds of ever smaller schedules, which all go into `_seen`."""

        def shrunk(best: Candidate) -> Candidate:
            return self._best_flag(
                self._best_flag(best, [*self._sizes(best.stream, (16, 12, 8)), _SMALLEST]), [_UNBUFFERED]
            )

        self._best_flag(default, self._sizes(default.stream, (29, 26, 23, 20)))
        yield
        best = shrunk(default)
        yield
        best = shrunk(self._in_best_forms(best))
        yield
        for parts in (8, 32):
            block = best.stream.ram_bytes // parts
            if (tiled := self._best_tiling(first, graph, [(block, block)])) is not first:
                best = self._cheapest(best, [shrunk(self._in_best_forms(tiled))])
            yield
        for flag in _RARELY_BETTER:
            best = self._best_flag(best, [flag])
        yield

    def with_spare_ram(self, best: Candidate, spare: int, quickly: bool) -> api.Compiled | None:
        """Where not all the weights fit, a smaller arena leaves room for more of them, so some are tried."""
        room, weights = best.stream.ram_bytes + spare, len(read(best.stream.archive).weights)

        def tuned(board: VelaBoard, ram: int) -> Candidate:
            tuner = Tuner(self.job)
            tuner.board, tuner.ram = board, ram
            return tuner.tune(self.job.graph)

        found: list[tuple[Source, VelaResult, bytes]] = []
        if weights <= spare and not quickly:
            own = tuned(replace(self.board, memory_mode=SRAM_ONLY.name), room - weights)
            found.append((own.source, *all_resident(replace(own.stream, flags=(*own.stream.flags, IN_SRAM)))))
        if not any(stream.ram_bytes <= room for _, stream, _ in found):
            shares = () if quickly or not self.options.effort else (3, 2)
            for own in (best, *(tuned(self.board, best.stream.ram_bytes * share // 4) for share in shares)):
                if edited := partly_resident(own.source.tosa, self.board, own.stream, room - own.stream.ram_bytes):
                    found.append((own.source, *edited))
        found = [each for each in found if each[1].ram_bytes <= room and each[1].cycles < best.stream.cycles]
        if not found:
            return None
        source, stream, archive = min(found, key=lambda each: each[1].cycles)
        result = compiled(source, stream)
        return replace(result, files={**result.files, "resident": archive})

    def _is_large(self, graph: api.Graph) -> bool:
        """Vela takes seconds on a large model, most of them to plan the buffering of weights. So its forms are
        compared without that, and it gets the likelier schedules only."""
        nodes = graph.nodes()
        weights = sum(node.size for node in nodes if node.is_constant)
        return self.options.effort == 1 and weights / _LARGE_WEIGHTS + len(nodes) / _LARGE_NODES > 1

    def _excess(self, trial: Candidate) -> float:
        return max(trial.stream.ram_bytes - self.ram, 0) + max(trial.stream.flash_bytes - self.flash, 0)

    def _best_tiling(self, base: Candidate, graph: api.Graph, sizes: Sequence[tuple[int, int]]) -> Candidate:
        best = base
        for large, block in sizes:
            tiled = self.job.tiled(graph, large, block)
            is_long = len(tiled.nodes()) >= _MANY_NODES
            best = self._cheapest(best, self._forms([tiled], base, _QUICKEST if is_long else None))
            if is_long and best is not base:
                break
        return best

    def _in_best_forms(self, best: Candidate) -> Candidate:
        mix = not self._is_large(best.graph)
        for forms in self.job.forms() if self.options.effort else ():
            best = self._best_form(best, forms, mix)
        return best

    def _tuned(self, best: Candidate) -> Candidate:
        effort, is_large = self.options.effort, self._is_large(best.graph)
        best = self._in_best_forms(best)
        if is_large:
            best = self._until_slower(best, [(), *((size,) for size in self._sizes(best.stream, (26, 20)))])
            if self.board.cache_bytes and _UNBUFFERED in best.stream.flags:
                best = self._best_flag(best, self._sizes(best.stream, (27, 22)))
        elif effort:
            sizes = self._sizes(best.stream, range(30, 13, -2 if effort == 1 else -1))
            schedules = _with_each(best, sizes if self.board.cache_bytes or effort > 1 else sizes[1::3])
            best = (self._best_schedule if effort > 1 else self._until_slower)(best, schedules)
            best = self._best_flag(best, [_UNBUFFERED, _SMALLEST])
        if effort > 1:
            for flag in _RARELY_BETTER:
                best = self._best_flag(best, [flag])
        return best

    def _sizes(self, stream: VelaResult, shares: Iterable[int]) -> list[str]:
        """Vela plans greedily for the SRAM that it is told of, and often does better with less. Shares are of 32."""
        used = stream.cache_bytes if self.board.cache_bytes else stream.ram_bytes
        return [f"{_CACHE}={used * share // 32}" for share in shares]

    def _best_flag(self, base: Candidate, flags: Sequence[str]) -> Candidate:
        """The best of adding one of the flags, or none."""
        return self._best_schedule(base, _with_each(base, flags))

    def _until_slower(self, base: Candidate, schedules: Sequence[Flags]) -> Candidate:
        """Ever smaller caches, two at a time. Once one is clearly too small, the rest are too."""
        seen: list[Candidate] = []
        for start in range(0, len(schedules), 2):
            jobs = [(base.graph, base.source, flags) for flags in schedules[start : start + 2]]
            seen += filter(None, self._run([job for job in jobs if job[2] != base.stream.flags]))
            if seen and seen[-1].stream.cycles > _CLEARLY_SLOWER * min(each.stream.cycles for each in (base, *seen)):
                break
        return self._cheapest(base, seen)

    def _best_schedule(self, base: Candidate, schedules: Sequence[Flags]) -> Candidate:
        jobs = [(base.graph, base.source, flags) for flags in schedules if flags != base.stream.flags]
        return self._cheapest(base, self._run(jobs))

    def _best_form(self, base: Candidate, forms: Sequence[api.Form], mix: bool) -> Candidate:
        trials = self._forms([form(base.graph, None) for form in forms], base)
        if not mix or not any(trials):
            return self._cheapest(base, trials)
        # Vela's figures by layer say where each form wins, so one more trial can combine the winners.
        costs = {index: _by_layer(trial) for index, trial in enumerate([base, *trials]) if trial}
        winners = {origin: min((cost[origin], index) for index, cost in costs.items())[1] for origin in costs[0]}
        mixed = base.graph
        for index in sorted(set(winners.values()) - {0}):
            mixed = forms[index - 1](mixed, {origin for origin in winners if winners[origin] == index})
        return self._cheapest(base, [*trials, *self._forms([mixed], base)])

    def _cheapest(self, base: Candidate, others: Iterable[Candidate | None]) -> Candidate:
        best = min(filter(None, others), key=self._cost, default=base)
        return best if self._cost(best) + _SMALLEST_GAIN < self._cost(base) else base

    def _cost(self, trial: Candidate) -> float:
        return math.log(trial.stream.cycles + 1) + _RAM_EXPONENT[self._aim] * math.log(trial.stream.ram_bytes + 1)

    def _remember(self, trials: Iterable[Candidate | None]) -> None:
        """Those that no other beats in cycles, RAM and flash at once."""
        seen = [*self._seen, *filter(None, trials)]
        costs = [(each.stream.cycles, each.stream.ram_bytes, each.stream.flash_bytes) for each in seen]
        best = {
            own: each
            for own, each in zip(costs, seen, strict=True)
            if not any(x != own and all(map(le, x, own)) for x in costs)
        }
        self._seen = list(best.values())

    def _emit(self, graph: api.Graph) -> Source:
        self._tried_forms.add(_outline(graph))
        self.job.check(graph)
        return lay_out(graph, self.job)

    def _first(self, graph: api.Graph, flags: Flags) -> Candidate:
        source = self._emit(graph)
        with self.job.stage("scheduling with Vela"):
            try:
                return Candidate(graph, source, fitted(source, self.board, flags))
            except VelaError as error:
                if reasons := blame(source.graph, self.job, self.board):
                    raise api.Rejected(reasons) from error
                if not isinstance(error, CacheOverflow) and (apart := separated(source.graph, self._is_refused)):
                    source = Source.of(apart, self.job, source.flags)
                    return Candidate(apart, source, fitted(source, self.board, flags))
                raise VelaError(f"Vela cannot compile the model, though it takes each layer alone: {error}") from error

    def _is_refused(self, graph: api.Graph) -> bool:
        return not self._run([(graph, Source.of(graph, self.job), ())])[0]

    def _forms(
        self, graphs: Sequence[api.Graph], base: Candidate, flags: Flags | None = None
    ) -> list[Candidate | None]:
        """A trial of each graph that is new, and that the target takes."""
        jobs = {}
        for index, graph in enumerate(graphs):
            try:
                if graph is not base.graph and _outline(graph) not in self._tried_forms:
                    jobs[index] = graph, self._emit(graph), flags or base.stream.flags
            except api.Rejected:
                continue
        trials = dict(zip(jobs, self._run(list(jobs.values())), strict=True))
        return [trials.get(index) for index in range(len(graphs))]

    def _run(self, jobs: Sequence[tuple[api.Graph, Source, Flags]]) -> list[Candidate | None]:
        def attempt(graph: api.Graph, source: Source, flags: Flags) -> Candidate | None:
            if flags == _QUICKEST and overshoots(source.tosa, self.board, (*source.flags, *flags)):
                return None
            try:
                return Candidate(graph, source, fitted(source, self.board, flags))
            except VelaError:
                return None

        with self.job.stage("tuning with Vela"), ThreadPoolExecutor(AT_ONCE) as pool:
            trials = list(pool.map(lambda job: attempt(*job), jobs))
        self._remember(trials)
        return trials


def _with_each(base: Candidate, flags: Sequence[str]) -> list[Flags]:
    """Its schedule with each of the flags, in place of any of the same name."""
    return [tuple({each.partition("=")[0]: each for each in (*base.stream.flags, flag)}.values()) for flag in flags]


def _outline(graph: api.Graph) -> Hashable:
    return tuple((node.op, node.shape, node.dtype) for node in graph.nodes())


def _by_layer(trial: Candidate) -> Counter[api.Origin]:
    cycles: Counter[api.Origin] = Counter()
    for operation in charged(trial.source, trial.stream):
        cycles[operation.origin] += operation.cycles
    return cycles

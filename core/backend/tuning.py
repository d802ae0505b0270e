"""Asking Vela which form of a partition, and which schedule, is cheapest.

The search is greedy. Its length depends on the graph's size and never on the clock, so that builds repeat.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from ..errors import Rejected
from ..ir.graph import Graph, Origin
from ..lower.finishing import check
from ..lower.rules import Editor
from ..options import Options
from ..progress import Progress
from .artefact import Artefact, PortNames, emit
from .blame import blame
from .board import Board
from .budget import require_fit
from .charging import charged
from .fusable import fusable
from .variants import Variant, everywhere, first_form, variant_groups
from .vela import CacheOverflow, Stream, VelaError, compile_tosa

Flags = tuple[str, ...]

_CACHE = "--arena-cache-size"
_SMALLEST_GAIN = 0.002
# How much memory weighs against cycles. For speed, twice the memory must save 3% of the cycles.
_RAM_EXPONENT = {"speed": 0.04, "size": 20.0}
_WORKERS = 2


@dataclass
class Trial:
    graph: Graph
    artefact: Artefact
    stream: Stream


class Tuner:
    def __init__(self, ports: PortNames, editor: Editor, board: Board, options: Options, progress: Progress) -> None:
        self.ports, self.editor, self.board, self.options, self.progress = ports, editor, board, options, progress
        self.ram, self.flash = options.budgets()
        self._tried_forms: set[Hashable] = set()

    def tune(self, graph: Graph) -> Artefact:
        best = self._first(first_form(graph, self.editor))
        # A rough count of the seconds that Vela takes. A large model gets the likelier trials only.
        is_large = best.stream.flash_bytes / 4e6 + len(best.stream.operations) / 1500 > 1.5
        thoroughness = 0 if not self.options.effort else self.options.effort + (not is_large)
        if thoroughness:
            for variants in variant_groups(self.editor):
                best = self._best_form(best, variants, mix=thoroughness > 1)
        for choices in self._schedules(best.stream, thoroughness):
            best = self._cheapest(best, self._run([(best.graph, best.artefact, _with(best, flag)) for flag in choices]))
        require_fit(best.graph, best.stream, self.ram, self.flash)
        return best.artefact.with_stream(best.stream)

    def _schedules(self, stream: Stream, thoroughness: int) -> Iterator[list[str]]:
        """Groups of Vela's flags, of which at most one each is kept."""
        cache = min(self.board.cache_bytes, stream.ram_bytes)
        is_tight = stream.ram_bytes > self.ram or self.options.optimise == "size"
        if thoroughness or is_tight:
            # Vela plans greedily for the memory that it is told of, and often does better with less.
            shares = [*range(30, 13, {2: -2, 3: -1}.get(thoroughness, -4))]
            shares = [*shares, 10, 6] if is_tight else shares if cache else shares[1::2]
            sizes = [(cache or stream.ram_bytes) * share // 32 for share in shares]
            sizes += [int(self.ram)] if stream.ram_bytes > self.ram and not cache else []
            yield [f"{_CACHE}={size}" for size in sizes if size < (stream.cache_bytes if cache else math.inf)]
        if thoroughness > 1 or is_tight:
            yield ["--disable-buffering", "--optimise=Size"]
        if thoroughness > 2 or is_tight or stream.flash_bytes > self.flash:
            yield from ([f"--disable-{feature}"] for feature in ("fwd", "cascading", "chaining", "ifm-reuse"))
            yield ["--tensor-allocator=Greedy"]

    def _best_form(self, base: Trial, variants: Sequence[Variant], mix: bool) -> Trial:
        trials = self._forms([variant(base.graph, everywhere) for variant in variants], base)
        if not mix or not any(trials):
            return self._cheapest(base, trials)
        # Vela's figures by layer say where each form wins, so one more trial can combine the winners.
        costs = {index: _by_layer(trial) for index, trial in enumerate([base, *trials]) if trial}
        winners = {origin: min((cost[origin], index) for index, cost in costs.items())[1] for origin in costs[0]}
        mixed = base.graph
        for index in sorted(set(winners.values()) - {0}):
            mixed = variants[index - 1](mixed, {origin for origin in winners if winners[origin] == index}.__contains__)
        return self._cheapest(base, [*trials, *self._forms([mixed], base)])

    def _cheapest(self, base: Trial, others: Iterable[Trial | None]) -> Trial:
        best = min(filter(None, others), key=self._cost, default=base)
        (excess, cost), (base_excess, base_cost) = self._cost(best), self._cost(base)
        return best if (excess, cost + _SMALLEST_GAIN) < (base_excess, base_cost) else base

    def _cost(self, trial: Trial) -> tuple[float, float]:
        """The bytes over budget, then the logarithm of cycles and memory."""
        stream = trial.stream
        excess = max(stream.ram_bytes - self.ram, 0) + max(stream.flash_bytes - self.flash, 0)
        weight = _RAM_EXPONENT[self.options.optimise] if self.ram == math.inf or self.options.optimise == "size" else 0
        return excess, math.log(stream.cycles + 1) + weight * math.log(stream.ram_bytes + 1)

    def _emit(self, graph: Graph) -> Artefact:
        self._tried_forms.add(_outline(graph))
        return emit(fusable(check(graph, self.editor)), self.ports, self.editor.target)

    def _first(self, graph: Graph) -> Trial:
        artefact = self._emit(graph)
        with self.progress.stage("scheduling with Vela", lowering=False):
            try:
                return Trial(graph, artefact, self._fitted(artefact, ()))
            except VelaError as error:
                if reasons := blame(artefact.graph, self.editor.target, self.board):
                    raise Rejected(reasons) from error
                raise VelaError(f"Vela cannot compile the model, though it takes each layer alone: {error}") from error

    def _forms(self, graphs: Sequence[Graph], base: Trial) -> list[Trial | None]:
        """A trial of each graph that is new, and that the target takes."""
        jobs = {}
        for index, graph in enumerate(graphs):
            try:
                if _outline(graph) not in self._tried_forms:
                    jobs[index] = graph, self._emit(graph), base.stream.flags
            except Rejected:
                continue
        trials = dict(zip(jobs, self._run(list(jobs.values())), strict=True))
        return [trials.get(index) for index in range(len(graphs))]

    def _run(self, jobs: Sequence[tuple[Graph, Artefact, Flags]]) -> list[Trial | None]:
        def attempt(graph: Graph, artefact: Artefact, flags: Flags) -> Trial | None:
            try:
                return Trial(graph, artefact, self._fitted(artefact, flags))
            except VelaError:
                return None

        with self.progress.stage("tuning with Vela", lowering=False), ThreadPoolExecutor(_WORKERS) as pool:
            return list(pool.map(lambda job: attempt(*job), jobs))

    def _fitted(self, artefact: Artefact, flags: Flags) -> Stream:
        """Vela can overshoot the cache that it is given. Then it is told of smaller ones."""
        given = next((int(flag.partition("=")[2]) for flag in flags if flag.startswith(_CACHE)), self.board.cache_bytes)
        others = [flag for flag in flags if not flag.startswith(_CACHE)]
        smaller = [(*others, f"{_CACHE}={given * share // 16}") for share in (15, 14, 12, 8, 4) if given]
        *attempts, last = [flags, *smaller]
        for attempt in attempts:
            try:
                return compile_tosa(artefact.tosa, self.board, attempt)
            except CacheOverflow:
                continue
        return compile_tosa(artefact.tosa, self.board, last)


def _with(trial: Trial, flag: str) -> Flags:
    return tuple({each.partition("=")[0]: each for each in (*trial.stream.flags, flag)}.values())


def _outline(graph: Graph) -> Hashable:
    return tuple((node.op, node.shape, node.dtype) for node in graph.nodes())


def _by_layer(trial: Trial) -> Counter[Origin]:
    cycles: Counter[Origin] = Counter()
    for origin, operation in charged(trial.artefact.with_stream(trial.stream)):
        cycles[origin] += operation.cycles
    return cycles

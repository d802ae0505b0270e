"""The one search. Generators propose moves in order, and a bisection finds how many of them to make."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import ge

from ..artifact.repairs import Repaired, kept_for_a_report
from ..artifact.schema import Accuracy
from ..config.plan import Plan
from ..errors import ArmpipeError, Rejected
from ..pipeline import Fidelity, Trial, prepare, with_weights_in_sram
from ..quantise.config import Schemes
from ..runtime.module import Module
from ..runtime.preparing import Prepared
from ..runtime.selfcheck import Probes
from . import compression, offload, ports, widening
from .goal import USABLE_DB, Goal, Judgement, Unit
from .moves import Move, Path
from .prices import FLASH_EXPONENT
from .trials import Trials
from .verifying import Executed, verified

DRAFT, QUICK, TUNED = Fidelity

_NEGLIGIBLE, _FEW = 0.02, 16  # A share of the cycles that is not worth a trial, unless there are so few moves.
_STEPS = {0: 3, 1: 6, 2: 9}  # Of a bisection that runs the back end, by effort.
_TUNING_GAINS = 1.1  # At most, from a longer search of schedules.
_PATIENCE = 8  # The report's figure is measured once, so state may run this many times longer for it.
_WORTH_DB = 1.0  # For a larger set of moves, or another start.
_PORT_NOISE = 0.25  # Of all that the goal allows. A port that adds less works as it is.
_RIVALS_INT16 = 0.25  # With fewer cycles added, mixed precision is surely cheaper than 16 bits throughout.


def bisect(low: int, high: int, holds: Callable[[int], bool], goes_on: Callable[[int, int], bool]) -> int:
    """The least count above `low` for which something holds, given that it does for `high`."""
    while high - low > 1 and goes_on(low, high):
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high


@dataclass(frozen=True)
class Compressed:
    """A build that was tried on the way to a cheaper one. The first is the model as it was."""

    plan: Plan
    cycles: int
    flash_bytes: int
    judgement: Judgement
    is_kept: bool


@dataclass(frozen=True)
class Solution:
    goal: Goal
    trial: Trial  # The best of all that were tuned.
    plain: Trial  # The model as its recipe has it.
    rival: Trial | None  # The cheapest with the accuracy that is wanted, if the budgets do not allow that.
    compressed: Sequence[Compressed]
    floors: Mapping[str, float]  # What compression had to keep.
    usable: Trial | None = None  # If a latency cannot be met, the fastest that is not ruined.
    int16_helps: bool = False  # Whether a ruined build would be mended by --activations int16.
    accuracy: Mapping[str, Accuracy] | None = None  # From here on, only for a trial that can ship.
    executed: Executed | None = None
    repairs: Mapping[str, list[Repaired]] | None = None


def solve(module: Module) -> Solution:
    """If a stream cannot be repaired, its layer goes to the CPU and the search runs again."""
    trials, repairs = Trials(module), {name: list[Repaired]() for name in module.programs}
    while True:
        try:
            solution = _Search(module, trials).run()
            if solution.rival or solution.goal.excess(solution.trial) or solution.goal.is_ruined(solution.trial):
                return solution
            accuracy, seen = _measured(module, solution.trial)
            try:
                trial, executed = verified(module, solution.trial, seen, repairs)
                return replace(solution, trial=trial, accuracy=accuracy, executed=executed, repairs=repairs)
            except Rejected as rejected:
                trials.learn(solution.trial.plan, rejected)
                repairs = {name: [each for each in own if not each.repair.compiled] for name, own in repairs.items()}
        except ArmpipeError as error:
            for own in filter(None, repairs.values()):
                error.add_note(kept_for_a_report(own[-1].repair))
            raise


def _measured(module: Module, trial: Trial) -> tuple[dict[str, Accuracy], Mapping[str, Probes]]:
    """The figure for the report, and what each partition met on the way."""
    check, seen = module.check, defaultdict[str, Probes](dict)
    if not check:
        return {}, seen
    is_fitted = any(method.calibrated for method in trial.methods.values())
    wanted = {}
    for name, calls in check.methods.items():
        indices = calls.held if calls.held and is_fitted else calls.distinct
        wanted[name] = check.some(name, indices, min(max(calls.affordable, 4), 32))
    with module.progress.stage("checking against the float model", lowering=False):
        actual = check.actual(trial.assemblies, wanted, seen, _PATIENCE)
        methods = check.methods.items()
        return {
            name: x.accuracy(wanted[name], actual[name], bool(x.held) or not is_fitted) for name, x in methods
        }, seen


class _Search:
    def __init__(self, module: Module, trials: Trials) -> None:
        self.module, self.trials, self.goal = module, trials, Goal(module)
        self.options = module.request.recipe.options
        self.may_offload = bool(module.cpu) and not self.options.strict
        self._known: dict[str, list[float]] = {}  # Scores, by recipe.
        self.compressed: list[Compressed] = []
        self.floors: Mapping[str, float] = {}
        self.usable: Trial | None = None

    def run(self) -> Solution:
        goal = self.goal
        if self.options.compress:
            goal.require_compressible("--compress")
        self._offload_calls()
        plain = self._built(self.trials.start)
        widened, best = Path(plain.plan), plain
        with suppress(Rejected):  # The target refuses a tensor in 16 bits that no setting narrows.
            widened = self._accurate(plain) if goal.may_widen else widened
            widened, best = self._affordable(widened, plain)
        if self.options.compress:
            best = self._cheapest(best.plan)
        accurate = best = self._fastest(best)
        if goal.excess(best):
            best = self._within_budgets(widened, best)
        is_lost = goal.is_judged and best is not accurate and not goal.excess(best) and self._is_lost(best, accurate)
        solution = Solution(goal, best, plain, accurate if is_lost else None, self.compressed, self.floors, self.usable)
        if not goal.may_widen and goal.is_ruined(best) and "int16" in self.module.request.target.features:
            wide = self.trials(best.plan.with_options(activations="int16"), DRAFT)
            return replace(solution, int16_helps=not goal.is_ruined(wide))
        return solution

    def _is_lost(self, fitting: Trial, accurate: Trial) -> bool:
        goal = self.goal
        is_missed = goal.is_stated and goal.judge(fitting).lowest < goal.stated <= goal.judge(accurate).lowest
        return is_missed or (goal.is_ruined(fitting) and not goal.is_ruined(accurate))

    # Placement and schedules, which change no bit

    def _offload_calls(self) -> None:
        if self.may_offload and (move := offload.moved_calls(self.module, self.trials)):
            self.trials.start = move.applied(self.trials.start)

    def _built(self, plan: Plan) -> Trial:
        """Tuned, and again where that can be faster or must be smaller."""
        goal, seen = self.goal, [self.trials(plan, TUNED)]
        ram, _ = self.options.budgets()

        def best() -> Trial:
            size = self.options.optimise == "size"
            return min(seen, key=lambda each: (goal.excess(each), size * each.costs.get("ram_bytes", 0), each.cycles))

        def over() -> float:
            return best().costs.get("ram_bytes", 0) - ram

        if (
            self.may_offload
            and (self.options.cpu or over() > 0)
            and (move := offload.moved_nodes(self.module, seen[0]))
        ):
            with suppress(Rejected):
                seen.append(self.trials.once(move.applied(seen[0].plan)))
        entries = [entry for assembly in best().assemblies.values() for entry in assembly.manifest["partitions"]]
        if 0 < over() < (largest := max((entry.get("ram_bytes", 0) for entry in entries), default=0)) <= ram:
            seen.append(self.trials(replace(best().plan, schedule={"ram": int(largest - over())}), TUNED))
        # The back end sees one partition at a time, so its smallest may not make the smallest whole.
        is_whole = len(entries) == 1 and all(len(assembly.steps) == 1 for assembly in best().assemblies.values())
        if not is_whole and (over() > 0 or self.options.optimise == "size") and entries:
            seen.append(self.trials(replace(plan, schedule={"ram": None, "optimise": "speed"}), TUNED))
        return best()

    def _fastest(self, trial: Trial) -> Trial:
        """With weights in spare SRAM. For a latency, all of that SRAM is spent, and the back end searches longer."""
        options, board = self.options, self.options.board_spec
        if options.optimise == "size" and options.sram_weights is None and options.latency is None:
            return trial
        best = with_weights_in_sram(self.module, trial, options.ram)
        ram = board.ram_bytes if board and options.ram is None else options.ram
        if "latency" in self.goal.over(best) and ram != options.ram:
            best = with_weights_in_sram(self.module, trial, ram)
        needed, budget = self.goal.needs(best)["latency"]
        if budget < needed < _TUNING_GAINS * budget and options.effort < 2:
            longer = self.trials(replace(trial.plan, schedule={**trial.plan.schedule, "effort": 2}), TUNED)
            best = min(best, with_weights_in_sram(self.module, longer, ram), key=self.goal.excess)
        return best

    # Accuracy

    def _scores(self, plan: Plan) -> list[float]:
        if (key := repr(plan.recipe)) not in self._known:
            self._known[key] = self.goal.judge(self.trials(plan, DRAFT)).scores
        return self._known[key]

    def _accurate(self, plain: Trial) -> Path:
        """Mixed precision from the recipe, and if that falls short or is dear, from other starts."""
        module, goal, start = self.module, self.goal, self.trials.start
        if "int16" not in module.request.target.features:
            return Path(start)
        careful = [] if goal.is_stated else list(filter(self._is_open, ports.precautions(module, self._methods(start))))
        best, reach = self._widened(Path(start, careful), plain)

        def challenge(move: Move) -> None:
            nonlocal best, reach
            path, its_reach = self._widened(Path(start, [*careful, move]), plain)
            ours, theirs = (min(*self._scores(each.end), goal.stated) for each in (best, path))
            more = self._cycles(path) - self._cycles(best)
            is_better = theirs - ours > _WORTH_DB * (goal.unit is Unit.DECIBELS)
            is_worth = ours < USABLE_DB or not goal.is_dear(more + best.cost() * plain.cycles, plain, 0, math.inf)
            if (is_better and is_worth) or (theirs >= ours and more < 0):
                best, reach = path, its_reach

        for move in ports.channel_scales(module, start) if reach < goal.stated else ():
            challenge(move)
            careful += [move] * (move in best.moves)
        is_narrow = best.end.recipe.options.activations == "int8" and start.recipe.leaves_precision_open
        if is_narrow and (reach < goal.stated or best.cost() > _RIVALS_INT16):
            challenge(widening.throughout(best.end, self._methods(best.end)))
        return best

    def _methods(self, plan: Plan) -> Mapping[str, Prepared]:
        return self.trials(plan, DRAFT).methods

    def _cycles(self, path: Path) -> int:
        return self.trials(path.end, QUICK).cycles

    def _is_open(self, move: Move) -> bool:
        """By default, what a recipe sets stays as it is."""
        recipe = self.trials.start.recipe
        schemes = [Schemes(recipe, program) for program in self.module.programs.values()]
        return self.goal.is_stated or not any(
            any(name in own.calls_that_set(key) for own in schemes)
            if section == "calls"
            else recipe.sections[section].get(name)
            for (section, name), settings in move.settings.items()
            for key in settings
        )

    def _widened(self, given: Path, plain: Trial) -> tuple[Path, float]:
        """A path that goes on until the goal is met or gets dear, and the score that 16 bits can reach."""
        goal, start = self.goal, given.end
        before = self._scores(start)
        if min(before) >= goal.aim():
            return given, min(before)
        with self.module.progress.stage("choosing what to widen"):
            found, after = list[Move](), before
            for is_thorough in (
                False,
                True,
            ):  # The noise at reductions is overrated, so they come in only if they must.
                methods = prepare(self.module, widening.EXACT_WEIGHTS.applied(self.trials(start, DRAFT).plan))
                more = list(filter(self._is_open, widening.moves(self.module, methods, is_thorough)))
                more = [move for move in more if is_thorough or not self._is_needless_port(move)]
                better = self._scores(Path(start, [widening.EXACT_WEIGHTS, *more]).end)
                gain = min(better) - min(after)
                if not is_thorough or gain > _WORTH_DB * (goal.unit is Unit.DECIBELS) or min(better) >= goal.aim():
                    found, after = more, better
                if min(after) >= goal.aim():
                    break
            wanted = list(map(goal.settled, after))
            if all(map(ge, before, wanted)) or min(after) < min(before):
                return given, min(before)
            path = widening.ranked(start, found, methods, lambda plan: self.trials(plan, QUICK).by_call)
            usable = 0
            if not goal.is_stated and min(before) < USABLE_DB:
                usable = self._fewest(path, [min(score, USABLE_DB) for score in wanted])
            count = self._fewest(path, wanted, max(usable - 1, 0), lambda at: self._is_dear(path, at, usable, plain))
            while count > usable and self._is_dear(path, count, usable, plain):
                count -= 1
        return Path(given.start, [*given.moves, *path.moves[:count]]), min(after)

    def _is_dear(self, path: Path, count: int, usable: int, plain: Trial) -> bool:
        cycles = path.cost(0, count) * plain.cycles, plain, path.cost(0, usable) * plain.cycles
        # The gain is measured only if the answer depends on it.
        return self.goal.is_dear(*cycles, math.inf) or (
            self.goal.is_dear(*cycles, 0)
            and self.goal.is_dear(*cycles, min(self._scores(path.at(count))) - min(self._scores(path.at(usable))))
        )

    def _is_needless_port(self, move: Move) -> bool:
        is_port = any(section != "calls" for section, _ in move.settings)
        return is_port and self.goal.unit is Unit.DECIBELS and -move.noise < _PORT_NOISE * 10 ** (-self.goal.aim() / 10)

    def _fewest(
        self, path: Path, wanted: Sequence[float], low: int = 0, is_dear: Callable[[int], bool] = lambda _: False
    ) -> int:
        """The moves that it takes to reach some scores, unless fewer are dear already."""

        def is_enough(count: int) -> bool:
            return is_dear(count) or all(map(ge, self._scores(path.at(count)), wanted))

        return bisect(low, len(path), is_enough, lambda low, high: high < _FEW or path.cost(low, high) > _NEGLIGIBLE)

    def _affordable(self, path: Path, plain: Trial) -> tuple[Path, Trial]:
        """As much of the path as the estimate of its cost turns out to be right for."""
        built = {0: plain}

        def is_bloated(count: int) -> bool:
            built[count] = self._built(path.at(count))
            return self.goal.is_bloated(built[count], plain)

        count = len(path)
        if count and is_bloated(count):
            # Moves that cost nothing by estimate are precautions.
            needed = next((at for at, move in enumerate(path.moves) if move.cost), count)
            usable = [min(score, USABLE_DB) for score in self._scores(path.end)]
            least = self._fewest(path, usable, needed - 1)
            bisect(least, count, is_bloated, self._steps(-3))
            cheap = (at for at, trial in built.items() if not self.goal.is_bloated(trial, plain))
            count = max(least, *cheap)
        return path.cut(count), built.get(count) or self._built(path.at(count))

    # Cost

    def _quick(self, plan: Plan) -> Trial:
        trial = self.trials(plan, QUICK)
        judgement = self.goal.judge(trial, is_compressing=True)
        self.floors = self.floors or self.goal.floors(judgement)
        kept = 1 if judgement.kept is None else judgement.kept
        is_kept = judgement.lowest >= self.floors["score"] and kept >= self.floors["decisions"]
        self.compressed.append(Compressed(trial.plan, trial.cycles, trial.costs["flash_bytes"], judgement, is_kept))
        return trial

    def _compression(self, start: Plan) -> Path:
        with self.module.progress.stage("choosing how to compress"):
            return compression.path(self.module, self._quick(start), self._quick)

    def _steps(self, more: int = 0) -> Callable[[int, int], bool]:
        steps = iter(range(_STEPS[self.options.effort] + more))
        return lambda *_: next(steps, None) is not None

    def _cheapest(self, start: Plan) -> Trial:
        """Compressed as far as the goal allows."""
        path = self._compression(start)

        def is_lost(count: int) -> bool:
            self._quick(path.at(count))
            return not self.compressed[-1].is_kept

        bisect(0, len(path) + 1, is_lost, self._steps())
        flash = self.options.budgets()[1]
        best = min(
            (each for each in self.compressed if each.is_kept),
            key=lambda each: (max(each.flash_bytes - flash, 0), each.cycles * each.flash_bytes**FLASH_EXPONENT),
            default=self.compressed[0],
        )
        return self._built(best.plan)

    def _within_budgets(self, widened: Path, accurate: Trial) -> Trial:
        """The most accurate build that fits: back along the widening, and then on through compression."""
        goal, seen = self.goal, [accurate]

        def fits(plan: Plan) -> bool:
            seen.append(self._fastest(self._built(plan)))
            return not goal.excess(seen[-1])

        if widened.moves and fits(widened.start):
            bisect(0, len(widened), lambda count: not fits(widened.at(count)), self._steps())
        elif self.options.compress or (goal.over(seen[-1]) == {"latency"} and goal.may_compress):
            del self.compressed[:]
            path = self._compression(widened.start)

            def is_ruined(count: int) -> bool:
                return goal.is_ruined(self.trials(path.at(count), DRAFT))

            if fits(path.end):
                bisect(0, len(path), lambda count: fits(path.at(count)), self._steps(2))
            if self.options.latency is not None and all(goal.excess(x) or goal.is_ruined(x) for x in seen):
                fits(path.at(bisect(0, len(path) + 1, is_ruined, lambda *_: True) - 1))
                self.usable = min((x for x in seen if not goal.is_ruined(x)), key=goal.excess, default=None)

        def rank(trial: Trial) -> tuple[float, float, int]:
            excess = goal.excess(trial)
            return excess, 0 if excess or not goal.is_judged else -round(goal.judge(trial).lowest, 1), trial.cycles

        best = min(seen, key=rank)
        if best.plan.recipe.is_compressed and self.compressed:
            self._quick(best.plan)
        return best

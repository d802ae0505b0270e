"""What a build must hold: an accuracy, and budgets of time and memory. The rule stands in docs/accuracy.md."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from ..data.holdout import spread
from ..errors import ArmpipeError
from ..pipeline import Trial
from ..quantise.compress.settings import FEWEST_SAMPLES, judged
from ..runtime.accuracy.errors import PartErrors, is_right
from ..runtime.accuracy.parts import Purpose
from ..runtime.accuracy.sqnr import AIM_DB, EXACT_DB
from ..runtime.evaluation import measured, stacked
from ..runtime.module import Module
from ..runtime.selfcheck import Calls, Rows

USABLE_DB, RUINED_DB = 15.0, 10.0
_AIM_KEPT, RUINED_KEPT = 0.98, 0.8  # The shares of decisions that count as much.
_EXCUSED_DB = 10.0  # How far below its level a classifier's SQNR may lie, if it keeps its decisions.
_COMPRESSED_KEPT, _STATED_KEPT = 0.97, 0.95  # What compression must keep: by default, and beside --min-sqnr.
_CHANGED_PER_POINT = 4.0  # Most changed decisions were close, and many of them wrong before.
_SPARE_DB, _SPARE_KEPT = 1.0, 0.01  # What compression may cost a model that is below those, or only just above.
_STRETCH_DB = 3.0  # What GTCRN loses on its own state, beyond stretches that start from the float model's.
_NEARLY_DB, _SPARED_DB = 0.3, 1.5  # Short of the best that 16 bits give. The last little would cost the most.
# Past a usable accuracy, the default spends what is free, or else these shares of the plain build.
_FREE_CYCLES, _CYCLES_A_DECIBEL, _MOST_CYCLES, _FREE_RAM, _MOST_RAM = 1_000_000, 0.03, 0.35, 256 << 10, 0.35
_BOARD_SHARE = 0.5  # Of a named board's SRAM, which accuracy may always use.
_FEWEST_JUDGED, _MOST_JUDGED, _METRIC_SAMPLES, _LABELLED_SAMPLES = 6, 96, 256, 1024


class Unit(StrEnum):
    DECIBELS = "dB"
    TOP1 = "% top-1"
    METRIC = "by the metric"
    DECISIONS = "% of decisions"


@dataclass(frozen=True)
class Judgement:
    """How accurate a trial is."""

    scores: list[float]  # In the goal's unit: of each part, or of each method.
    parts: list[tuple[str, PartErrors]]  # With each one's name.
    samples: int

    @property
    def lowest(self) -> float:
        return min(self.scores)

    @property
    def worst(self) -> tuple[str, PartErrors]:
        return min(self.parts, key=lambda each: level(each[1]))

    @property
    def is_classifier(self) -> bool:
        return self.kept is not None and all(each.part.is_decisive for _, each in self.parts)

    @property
    def kept(self) -> float | None:
        """The lowest share of decisions, if any part ranks classes."""
        ranking = (each for _, each in self.parts if each.part.decides and (each.part.axis is not None))
        return min((each.expected_agreement for each in ranking), default=None)


def level(errors: PartErrors) -> float:
    """A part's SQNR, or what its decisions are worth in decibels."""
    part, decibels = errors.part, errors.sqnr_db
    if not part.decides or (decibels >= AIM_DB and part.purpose is not Purpose.CLASSES) or decibels == EXACT_DB:
        return decibels

    def worth(changed: float) -> float:
        decades = math.log((1 - RUINED_KEPT) / max(changed, 1e-6), (1 - RUINED_KEPT) / (1 - _AIM_KEPT))
        return RUINED_DB + (AIM_DB - RUINED_DB) * decades

    changed = 1 - errors.expected_agreement
    if part.purpose is Purpose.CLASSES:  # An integer may as well be a quantity.
        return max(worth(changed), decibels if decibels >= AIM_DB else -EXACT_DB)
    if changed > 1 - RUINED_KEPT and (part.is_decisive or decibels < USABLE_DB):
        return min(decibels, worth(changed))
    if not part.is_decisive or decibels < RUINED_DB:
        return decibels
    return max(decibels, min(worth(max(changed, 0 if errors.gaps else 1 / errors.decisions)), decibels + _EXCUSED_DB))


class Goal:
    def __init__(self, module: Module) -> None:
        self._module, options = module, module.request.recipe.options
        self._options, self.is_stated = options, options.has_goal
        self.unit = Unit.TOP1 if options.max_top1_drop is not None else Unit.METRIC if options.metric else Unit.DECIBELS
        self.accepts_anything = options.min_sqnr is not None and not self.is_stated
        is_noise = module.check is not None and module.check.is_random  # Only a goal that is given is sought on that.
        self.is_judged = module.is_quantised_here and module.has_data and not self.accepts_anything
        self.is_judged &= self.is_stated or not is_noise
        self.may_widen = self.is_judged and (self.is_stated or module.request.recipe.leaves_precision_open)
        self.stated = {Unit.DECIBELS: options.min_sqnr, Unit.METRIC: options.min_metric}.get(self.unit) or 0.0
        self.stated = self.stated if self.is_stated else AIM_DB
        self._judgements: dict[tuple[Trial, bool], Judgement] = {}

    # Price

    def is_dear(self, cycles: float, plain: Trial, usable: float, gain_db: float) -> bool:
        """Whether so many more cycles are too many for the default. `usable` of them make the build usable."""
        worth = min(usable + _CYCLES_A_DECIBEL * gain_db * plain.cycles, _MOST_CYCLES * plain.cycles)
        return not self.is_stated and cycles > max(worth, usable, _FREE_CYCLES)

    def is_bloated(self, trial: Trial, plain: Trial) -> bool:
        """As built, where `is_dear` goes by estimate."""
        ram, before = (each.costs.get("ram_bytes", 0) for each in (trial, plain))
        spare = _BOARD_SHARE * board.sram.size if (board := self._options.board_spec) else 0
        is_large = ram - before > max(_MOST_RAM * before, _FREE_RAM) and ram > spare
        return not self.is_stated and (is_large or self.is_dear(trial.cycles - plain.cycles, plain, 0, math.inf))

    # Budgets

    def needs(self, trial: Trial) -> dict[str, tuple[float, float]]:
        """What a trial takes, and its budget, by the option's name."""
        costs, (ram, flash) = trial.costs, self._options.budgets()
        latency = max(assembly.costs.get("latency_ms", 0) for assembly in trial.linked.values())
        return {
            "ram": (costs.get("ram_bytes", 0), ram),
            "flash": (costs.get("flash_bytes", 0), flash),
            "latency": (latency, self._options.milliseconds()),
        }

    def over(self, trial: Trial) -> set[str]:
        return {name for name, (needed, budget) in self.needs(trial).items() if needed > budget}

    def excess(self, trial: Trial) -> float:
        return sum(max(needed / max(budget, 1e-9) - 1, 0) for needed, budget in self.needs(trial).values())

    # Accuracy

    def aim(self) -> float:
        """What to search for. Calibration data flatters a build that was fitted to it, the more the less there is."""
        if self.unit is not Unit.DECIBELS:
            return self.stated - 1e-9
        check = self._module.check
        assert check
        fewest = min(len(calls.distinct) for calls in check.methods.values())
        return self.stated + 0.5 + min(32 / fewest, 1.5) + _STRETCH_DB * check.is_in_stretches

    def settled(self, best: float) -> float:
        """What to search for in one score, given its value with everything widened."""
        if best >= self.aim() or self.unit is not Unit.DECIBELS:
            return min(self.aim(), best)
        if best >= self.stated:
            return max(best - _NEARLY_DB, self.stated)
        return best - (_NEARLY_DB if self.is_stated or best - _SPARED_DB < RUINED_DB + _SPARE_DB else _SPARED_DB)

    def is_low(self, trial: Trial) -> bool:
        is_real = self.is_judged and self._module.check is not None and not self._module.check.is_random
        return is_real and level(self.judge(trial).worst[1]) < RUINED_DB

    def is_ruined(self, trial: Trial) -> bool:
        """A goal of the user's own that is met, however low, is theirs to answer for."""
        return self.is_low(trial) and not (self.is_stated and self.judge(trial).lowest >= self.stated)

    def judge(self, trial: Trial, is_compressing: bool = False) -> Judgement:
        """On held-out samples, and on some that were calibrated on, or that compression's refits do not see."""
        is_compressing = is_compressing or trial.plan.recipe.is_compressed
        if (trial, is_compressing) not in self._judgements:
            self._judgements[trial, is_compressing] = self._judged(trial, is_compressing)
        return self._judgements[trial, is_compressing]

    def _judged(self, trial: Trial, is_compressing: bool) -> Judgement:
        check = self._module.check
        assert check
        sets = {name: self._samples(name, calls, is_compressing) for name, calls in check.methods.items()}
        wanted = {name: sorted({index for each in own for index in each}) for name, own in sets.items()}
        with self._module.progress.stage("checking against the float model", lowering=False):
            actual = check.actual(trial.assemblies, wanted)
        scores, parts = list[float](), list[tuple[str, PartErrors]]()
        for name, calls in check.methods.items():
            rows = dict(zip(wanted[name], actual[name], strict=True))
            by_set = [calls.errors(each, [rows[index] for index in each]).parts for each in sets[name]]
            worse = [min(both, key=level) for both in zip(*by_set, strict=True)]
            method = f" of {name}" * (len(check.methods) > 1)
            parts += [(each.part.name(calls.program.output_names) + method, each) for each in worse]
            if self.unit is not Unit.DECIBELS:
                scores.append(self._score(calls, wanted[name], actual[name]))
            else:
                scores += [
                    x.sqnr_db if self.is_stated and x.part.purpose is not Purpose.CLASSES else level(x) for x in worse
                ]
        return Judgement(scores, parts, min(map(len, wanted.values())))

    def _samples(self, name: str, calls: Calls, is_compressing: bool) -> list[list[int]]:
        check, fitted = self._module.check, calls.fitted
        assert check
        count = {Unit.TOP1: _LABELLED_SAMPLES, Unit.METRIC: _METRIC_SAMPLES}.get(self.unit, 0)
        count = count or min(max(calls.affordable // 2, _FEWEST_JUDGED), _MOST_JUDGED)
        held = check.some(name, calls.held, count)
        if is_compressing:  # Both kinds are unseen.
            return [[*held, *spread([fitted[at] for at in judged(len(fitted))], _LABELLED_SAMPLES)] or fitted]
        return [check.some(name, fitted, count), *([held] if held else [])]

    def _score(self, calls: Calls, indices: list[int], actual: Rows) -> float:
        expected, labels = calls.expected(indices), calls.data.labels and [calls.data.labels[at] for at in indices]
        if self._options.metric:
            return measured(self._options.metric, stacked(expected), stacked(actual), labels)
        if not labels:
            raise ArmpipeError("--max-top1-drop needs labels: give --labels, or images in a subfolder for each class")
        shares = []
        for rows in (actual, expected):
            given = zip(rows, labels, indices, strict=True)
            shares.append(
                100 * float(np.mean([is_right(calls.parts[0], y[0], label, str(at)) for y, label, at in given]))
            )
        top1, in_float = shares
        self.stated = in_float - (self._options.max_top1_drop or 0)
        return top1

    # Compression

    def require_compressible(self, flag: str) -> None:
        check, target = self._module.check, self._module.request.target
        if not target.is_npu:
            raise ArmpipeError(f"{flag} needs an NPU, such as ethos-u85-256, to price layers for; not {target.name}")
        if not self.may_compress or not check:
            raise ArmpipeError(
                f"{flag} needs a float model, and real data to refit and judge its layers on: give --calibration "
                f"{FEWEST_SAMPLES} samples at least, and better some hundreds"
            )

    @property
    def may_compress(self) -> bool:
        check = self._module.check
        is_free = self._module.request.target.is_npu and self._module.is_quantised_here
        return is_free and bool(
            check and not check.is_random and all(len(x.distinct) >= FEWEST_SAMPLES for x in check.methods.values())
        )

    def floors(self, before: Judgement) -> Mapping[str, float]:
        """What compression must keep: the lowest "score", and the share of "decisions"."""
        if self.accepts_anything:
            return {"score": -math.inf, "decisions": 0.0}
        kept = before.kept or 0
        if self.unit is Unit.TOP1:
            return {
                "score": self.aim(),
                "decisions": kept - _CHANGED_PER_POINT * (self._options.max_top1_drop or 0) / 100,
            }
        if self.unit is Unit.METRIC:
            return {"score": self.aim(), "decisions": 0.0}
        if self.is_stated:
            return {"score": self.stated + 0.5, "decisions": min(_STATED_KEPT, kept - _SPARE_KEPT)}
        # Few samples tell a share less surely.
        decisions = min(_COMPRESSED_KEPT + 0.03 / math.sqrt(before.samples), kept - _SPARE_KEPT)
        lowest = (
            AIM_DB - 2.5 if before.is_classifier else AIM_DB + 0.5
        )  # The former is what 97% of decisions are worth.
        return {"score": min(lowest, before.lowest - _SPARE_DB), "decisions": decisions}

"""An accuracy goal: how a build is scored against it, and the record of the search for it."""

import hashlib
import math
from dataclasses import dataclass, replace
from operator import ge
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ..artifact.assemble import Assembly
from ..artifact.schema import Accuracy, Search
from ..config.options import Options
from ..config.recipe import Recipe
from ..data.holdout import spread
from ..errors import ArmpipeError
from ..quantise.config import Schemes
from ..quantise.precision.candidates import Candidate
from ..runtime.accuracy.errors import is_right
from ..runtime.accuracy.order import AS_SQNR_DB, gaps
from ..runtime.evaluation import measured, stacked
from ..runtime.selfcheck import Rows, SelfCheck
from ..tosa.evaluate import to_numpy

NOT_BUILT = ""  # The digest in the record of a search whose result is yet to be built.
_JUDGED_SAMPLES, _MOST_JUDGED = 8, 96  # Small models get more.
_METRIC_SAMPLES, _LABELLED_SAMPLES = 256, 1024
_NEARLY_DB = 0.2
# Whisper-tiny's encoder keeps its words at 20 dB. A few held-out samples measure that only to a decibel or two.
RUINED_DB, _USABLE_DB = 18.0, 22.0
_WORTH_RESCUING_DB = 3.0  # Half the noise.
_CHEAP_RESCUE = 0.15  # Of the model's estimated cost.
_SPARED_DB = 1.5  # Below the best that the ports allow. It lets the layers add two fifths of the ports' noise.


@dataclass(frozen=True)
class Outcome:
    """What a search found."""

    recipe: Recipe
    before: float
    after: float


class Goal:
    """It is judged on calibration samples, so that those held out stay unseen."""

    def __init__(self, options: Options, check: SelfCheck, count: int = 0) -> None:
        """Without a `count` of samples, it takes as many as its kind of figure needs."""
        self._check, self._metric, self._by_top1 = check, options.metric, options.max_top1_drop is not None
        for_sqnr = min(max(check.within_reach // 2, _JUDGED_SAMPLES), _MOST_JUDGED)
        count = count or (_LABELLED_SAMPLES if self._by_top1 else _METRIC_SAMPLES if options.metric else for_sqnr)
        self._indices = spread(check.fitted, count)
        self._labels = check.data.labels and [check.data.labels[index] for index in self._indices]
        self._expected = check.expected(self._indices)
        if options.max_top1_drop is not None:
            self.unit, self.stated = "% top-1", self._top1(self._expected) - options.max_top1_drop
            self.wanted = self.stated - 1e-9
        elif options.metric:
            self.unit, self.stated = "by the metric", float(options.min_metric or 0)
            self.wanted = self.stated
        else:
            self.unit, self.stated = "dB", float(options.min_sqnr or 0)
            # Calibration data flatters a model that was fitted to it, the more so the less there is. With
            # 16 samples, minilm's 8-bit weights give 2 to 3 dB less on others.
            self.wanted = self.stated + 0.5 + min(32 / len(check.data), 2)

    @classmethod
    def of(cls, options: Options, check: SelfCheck | None) -> "Goal | None":
        return cls(options, check) if check and options.has_goal else None

    def scores(self, assembly: Assembly) -> list[float]:
        """Of each output and part, or just one. The lowest counts."""
        actual = self._check.actual(assembly, self._indices)
        if self._metric:
            return [measured(self._metric, stacked(self._expected), stacked(actual), self._labels)]
        return [self._top1(actual)] if self._by_top1 else self._check.errors(self._expected, actual).totals()

    def views(self, index: int, output: Tensor) -> list[Tensor]:
        """What is judged on its own in an output, stacked over samples."""
        parts = (part for part in self._check.parts if part.output == index and self._is_whole(index, output))
        return [output.index_select(part.axis + 1, torch.tensor(part.indices)) for part in parts]

    def _is_whole(self, index: int, output: Tensor) -> bool:
        """Not so once the model's outputs are split."""
        return output.shape[1:] == self._check.program.graph.outputs[index].shape

    def allows(self, candidate: Candidate) -> bool:
        return True

    def settled(self, before: float, best: float) -> float:
        """What to search for in one score, given its value with all widened. The last little would cost the most."""
        if best >= self.wanted or self.unit != "dB":
            return min(self.wanted, best)
        return max(best - _NEARLY_DB, self.stated if best >= self.stated else -math.inf)

    def is_met(self, scores: list[float], wanted: list[float], widened: list[Candidate]) -> bool:
        return all(map(ge, scores, wanted))

    def record(self, start: Recipe, outcome: Outcome, result: Assembly, before: Assembly) -> Search:
        digits = 4 if self._metric else 1
        search: Search = {
            "goal": round(self.stated, 4),
            "unit": self.unit,
            "before": round(outcome.before, digits),
            "after": round(outcome.after, digits),
            "reached": outcome.after >= min(self.stated, self.wanted),
            "widened": sum(
                settings != start.sections[section].get(name)
                for section, table in outcome.recipe.sections.items()
                for name, settings in table.items()
            ),
            "digest": _digest(result),
        }
        if "cycles" in before.costs:
            search["cycles_before"] = before.all_cycles
        return search

    def _top1(self, rows: Rows) -> float:
        if not self._labels:
            raise ArmpipeError("--max-top1-drop needs labels: give --labels, or images in a subfolder for each class")
        judged = zip(rows, self._labels, self._indices, strict=True)
        return 100 * float(np.mean([is_right(row[0], label, str(index)) for row, label, index in judged]))


class Rescue(Goal):
    """The goal of a default build that is ruined: to be usable, with its ports as they are."""

    def __init__(self, check: SelfCheck, schemes: Schemes) -> None:
        super().__init__(Options(min_sqnr=_USABLE_DB), check, max(check.affordable // 2, 2))
        self._schemes, self.wanted = schemes, self.stated

    @classmethod
    def needed(cls, check: SelfCheck | None, schemes: Schemes, accuracy: Accuracy | None) -> "Rescue | None":
        if not check or not accuracy or check.data.is_random or not schemes.recipe.leaves_precision_open:
            return None
        return cls(check, schemes) if _usability(accuracy["by_output"], accuracy.get("order_db")) < RUINED_DB else None

    def scores(self, assembly: Assembly) -> list[float]:
        errors = self._check.errors(self._expected, self._check.actual(assembly, self._indices))
        return [_usability(errors.totals()[: len(self._check.program.output_names)], errors.order())]

    def views(self, index: int, output: Tensor) -> list[Tensor]:
        is_judged = index in self._check.logits and self._is_whole(index, output)
        return [gaps(output, to_numpy(output.detach()))] if is_judged else []

    def allows(self, candidate: Candidate) -> bool:
        """Neither a port, nor what the recipe sets."""
        fixed = self._schemes.calls_that_set(candidate.setting)
        return all(section == "calls" and name not in fixed for section, name in candidate.places)

    def settled(self, before: float, best: float) -> float:
        return max(min(self.wanted, best - _SPARED_DB), before + _WORTH_RESCUING_DB)

    def is_met(self, scores: list[float], wanted: list[float], widened: list[Candidate]) -> bool:
        """The decibels from not being ruined to being usable are bought only if they are cheap."""
        is_dear = sum(candidate.cost for candidate in widened) > _CHEAP_RESCUE
        return super().is_met(scores, wanted, widened) or (is_dear and min(scores) >= RUINED_DB)

    def record(self, start: Recipe, outcome: Outcome, result: Assembly, before: Assembly) -> Search:
        return {**super().record(start, outcome, result, before), "reached": True, "rescue": True}


def _usability(by_output: list[float], order: float | None) -> float:
    return min(*by_output, math.inf if order is None else order + AS_SQNR_DB)


def stored_search(recipe: Recipe, assembly: Assembly) -> Search | None:
    """A recipe's record of a search counts only for the graph that it was about."""
    search, digest = dict(recipe.search), _digest(assembly)
    if search.get("digest") not in (digest, NOT_BUILT):
        return None
    if search.pop("cycles_after", assembly.all_cycles) != assembly.all_cycles or not assembly.costs:
        search.pop("cycles_before", None)  # They are another target's, or another board's.
    return cast(Search, search | {"digest": digest})


def with_search(recipe: Recipe, search: Search | None, assembly: Assembly) -> Recipe:
    """The recipe as a build stores it."""
    cycles = {"cycles_after": assembly.all_cycles} if search and "cycles_before" in search else {}
    return replace(recipe, search={**(search or {}), **cycles})


def _digest(assembly: Assembly) -> str:
    return hashlib.sha256(b"".join(part.compiled.files["tosa"] for part in assembly.parts)).hexdigest()[:16]

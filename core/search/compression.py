"""The goal of --compress, the builds that are judged by it, and the record of those."""

from collections import Counter
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np

from ..artifact.assemble import Assembly
from ..artifact.schema import Search
from ..config.options import Options
from ..config.recipe import Recipe
from ..config.targets import Target
from ..data.holdout import spread
from ..errors import ArmpipeError
from ..ir.dtypes import Array
from ..passes.lower.editor import Editor
from ..quantise.compress.fitting import Choices, Compressor
from ..quantise.compress.settings import FEWEST_SAMPLES, judged
from ..quantise.config import Schemes
from ..quantise.prepare import Calibrated, Subject, calibrate
from ..runtime.accuracy.decisions import expected_agreement
from ..runtime.accuracy.heads import Head
from ..runtime.evaluation import stacked
from ..runtime.selfcheck import SelfCheck
from .compressing import CompressionSearch, Trial
from .goal import NOT_BUILT, Goal

AGREEMENT = "% of decisions"
_KEPT_DECISIONS, _CLASSIFIER_DB, _OTHER_DB = 96.5, 15.0, 25.0  # The default goals.
_SPARE = 1.0  # Points or decibels that the default may cost a model which is below those, or only just above.
_CHANGED_PER_POINT = 4.0  # Most changed decisions were close, and many of them wrong before.
_MOST_GAPS = 1024  # Samples.


class CompressionGoal(Goal):
    """It is judged on calibration samples that neither the refits nor the quantiser see."""

    def __init__(self, options: Options, whole: SelfCheck) -> None:
        self.whole, check = whole, copy(whole)
        check.fitted = [whole.fitted[at] for at in judged(len(whole.fitted))]
        super().__init__(options, check)
        outputs = check.program.graph.outputs[: len(check.program.output_names)]
        self._options, self._first = options, dict[str, float]()
        self._is_classifier = len(outputs) == 1 and outputs[0].shape[-1:] >= (2,) and check.head(0) is not Head.OTHER
        if not options.has_goal:
            self.unit, self.stated = (AGREEMENT, _KEPT_DECISIONS) if self._is_classifier else ("dB", _OTHER_DB)
        self.wanted = self.stated + 0.5 if options.min_sqnr is not None else self.stated - 1e-9

    @classmethod
    def needed(cls, options: Options, check: SelfCheck | None, target: Target) -> "CompressionGoal":
        if not target.is_npu:
            raise ArmpipeError(
                f"--compress needs an NPU, such as ethos-u85-256, to price layers for; not {target.name}"
            )
        if not check or check.data.is_random or len(check.data) < FEWEST_SAMPLES:
            raise ArmpipeError(
                f"--compress needs real data to refit and judge layers on: give --calibration {FEWEST_SAMPLES} "
                "samples at least, and better some hundreds"
            )
        return cls(options, check)

    @cached_property
    def _others(self) -> Array:
        return stacked(self._check.expected(spread(self.whole.fitted, _MOST_GAPS)))[0]

    def trial(self, recipe: Recipe, assembly: Assembly) -> Trial:
        """The first must be of the model as it is."""
        actual = self._check.actual(assembly, self._indices)
        figures = {"dB": min(self._check.errors(self._expected, actual).totals())}
        if self._is_classifier:
            figures[AGREEMENT] = 100 * expected_agreement(stacked(self._expected)[0], stacked(actual)[0], self._others)
        score = min(self.scores(assembly)) if self._options.has_goal else figures[self.unit]
        if not self._first and not self._options.has_goal:
            self.stated = self.wanted = min(self.stated, float(np.floor(10 * (score - _SPARE)) / 10))
        self._first = self._first or figures
        cycles: Counter[str] = Counter()
        for operation in assembly.operations(assembly.parts):
            cycles[operation.origin.name] += operation.cycles
        is_kept = score >= self.wanted and self._is_sound(figures)
        return Trial(recipe, score, is_kept, assembly.all_cycles, assembly.costs.get("flash_bytes", 0), cycles)

    def _is_sound(self, figures: dict[str, float]) -> bool:
        """What passes for scores may be quantities, and a top-1 on few samples may hold by chance."""
        if self.unit == AGREEMENT:
            return figures["dB"] >= min(_CLASSIFIER_DB, self._first["dB"] - _SPARE)
        if (drop := self._options.max_top1_drop) is not None and self._is_classifier:
            return figures[AGREEMENT] >= self._first[AGREEMENT] - _CHANGED_PER_POINT * drop
        return True

    def recorded(self, trials: Sequence[Trial], best: Trial) -> Recipe:
        """The recipe to build. If even the first trial missed the goal, it has the goal still, to widen layers for."""
        options = replace(best.recipe.options, compress=False)
        if not best.is_kept:
            return replace(best.recipe, options=options)
        digits, first = 4 if self._metric else 1, trials[0]
        search: Search = {
            "goal": round(self.stated, 4),
            "unit": self.unit,
            "before": round(first.score, digits),
            "after": round(best.score, digits),
            "reached": True,
            "widened": 0,
            "samples": len(self._indices),
            "trials": [
                {
                    "cycles": each.cycles,
                    "flash_bytes": each.flash_bytes,
                    "score": round(each.score, digits),
                    "kept": each.is_kept,
                    "chosen": each is best,
                }
                for each in trials
            ],
            "digest": NOT_BUILT,
        }
        options = replace(options, min_sqnr=None, max_top1_drop=None, metric=None, min_metric=None)
        return Recipe(options, best.recipe.sections, dict(search))


def compressed_recipe(
    subject: Subject, editor: Editor, goal: CompressionGoal, build: Callable[[Calibrated, Recipe], Assembly]
) -> Recipe:
    """Each recipe that the search proposes is built, and judged."""
    compressor, schemes = Compressor(subject.graph, subject.samples, editor), subject.schemes

    @lru_cache(maxsize=2)
    def calibrated(choices: Choices) -> Calibrated:
        return calibrate(compressor.compressed(choices), subject.samples, editor, schemes, subject.state_count)

    def trial(recipe: Recipe) -> Trial:
        return goal.trial(recipe, build(calibrated(compressor.choices(Schemes(recipe, schemes.program))), recipe))

    search = CompressionSearch(compressor, calibrated(compressor.choices(schemes)), schemes, trial(schemes.recipe))
    for recipe in search.recipes():
        search.trials.append(trial(recipe))
    return goal.recorded(search.trials, search.best())

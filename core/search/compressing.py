"""The search of --compress: which recipe to build next, given what the builds so far cost and scored."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..config.recipe import Recipe
from ..quantise.compress.fitting import Compressor
from ..quantise.config import Schemes
from ..quantise.plan import Plan
from ..quantise.prepare import Calibrated
from . import allocation, candidates
from .allocation import FLASH_EXPONENT, Choices

_TRIALS = {0: 3, 1: 6, 2: 9}  # Of the bisection, by effort.


@dataclass(frozen=True)
class Trial:
    recipe: Recipe
    score: float
    is_kept: bool  # Whether it keeps the goal.
    cycles: int
    flash_bytes: int
    by_call: dict[str, int]  # Cycles.


class CompressionSearch:
    """One build without compression, one for each technique to learn its price, then a bisection along the path."""

    def __init__(self, compressor: Compressor, calibrated: Calibrated, schemes: Schemes, first: Trial) -> None:
        self.trials = [first]
        self._start, target = schemes.recipe, compressor.editor.target
        in_8_bits = replace(self._start, options=replace(self._start.options, activations="int8"))
        self._plan, self._has_int4 = (
            Plan(calibrated, Schemes(in_8_bits, schemes.program), target),
            "int4" in target.features,
        )
        self._ladders = candidates.ladders(compressor, self._plan, schemes) if first.is_kept else []

    def recipes(self) -> Iterator[Recipe]:
        """The trial of each must be added to `trials` before the next is asked for."""
        first, probed = self.trials[0], {}
        for technique, choices in allocation.probes(self._ladders).items():
            yield self._recipe(choices)
            probed[technique] = self.trials[-1].by_call
        path = allocation.Prices(self._plan, self._ladders, first.by_call, probed, first.flash_bytes).path()
        kept, lost = 0, len(path)
        for _ in range(_TRIALS[self._start.options.effort]):
            if lost - kept > 1:
                yield self._recipe(path[middle := (kept + lost) // 2])
                kept, lost = (middle, lost) if self.trials[-1].is_kept else (kept, middle)

    def best(self) -> Trial:
        _, flash = self._start.options.budgets()

        def cost(trial: Trial) -> tuple[float, float]:
            return max(trial.flash_bytes - flash, 0), trial.cycles * trial.flash_bytes**FLASH_EXPONENT

        return min((trial for trial in self.trials if trial.is_kept), key=cost, default=self.trials[0])

    def _recipe(self, choices: Choices) -> Recipe:
        return allocation.recipe_of(self._start, self._ladders, choices, self._has_int4)

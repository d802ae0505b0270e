"""Mixed precision: the search for the fewest layers that must get 16 bits for a build to reach its goal."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from operator import ge

from ..artifact.assemble import Assembly
from ..config.progress import Progress
from ..config.recipe import Recipe
from ..config.targets import Target
from ..errors import ArmpipeError, Rejected
from ..quantise.config import Schemes
from ..quantise.plan import Plan
from ..quantise.precision import candidates
from ..quantise.precision.attribution import attribute
from ..quantise.prepare import Calibrated
from .goal import Goal, Outcome

_WORTH_MORE_DB = 1.0


@dataclass(frozen=True)
class Widening:
    calibrated: Calibrated
    schemes: Schemes  # Those of the recipe that it starts from.
    target: Target
    progress: Progress
    draft: Callable[[Recipe], Assembly]  # With the right bits and no files.
    build: Callable[[Recipe], Assembly]

    def to_goal(self, goal: Goal) -> tuple[Outcome, Assembly]:
        """A layer that the target refuses in 16 bits keeps its 8, and stays on the target."""
        start, narrow = self.schemes.recipe, set[str]()
        while True:
            try:
                outcome = self._search(goal, narrow)
                return outcome, self.build(outcome.recipe)
            except Rejected as rejected:
                plain = self.build(start)  # Raises if widening is not the cause.
                if narrow >= (refused := {origin.name for origin in rejected.reasons}):
                    return Outcome(start, score := min(goal.scores(plain)), score), plain
                narrow |= refused

    def rescue(self, goal: Goal) -> tuple[Outcome, Assembly] | None:
        """None if 16 bits hardly help, or if the target or the budgets have no room for them."""
        with suppress(ArmpipeError):
            outcome = self._search(goal, set())
            if outcome.recipe is not self.schemes.recipe:
                return outcome, self.build(outcome.recipe)
        return None

    def _search(self, goal: Goal, narrow: set[str]) -> Outcome:
        """Places are ranked by estimate; how many of them must get 16 bits is measured."""
        start = self.schemes.recipe
        with self.progress.stage("choosing layers to widen"):
            before = goal.scores(self.draft(start))
            unchanged = Outcome(start, min(before), min(before))
            if min(before) >= goal.wanted or "int16" not in self.target.features:
                return unchanged
            plan = Plan(self.calibrated, self.schemes, self.target)
            ranked, after = self._all_widened(plan, goal, narrow, with_reductions=False)
            if min(after) < goal.wanted:  # The noise at reductions is overrated, so they come in only if they must.
                more, better = self._all_widened(plan, goal, narrow, with_reductions=True)
                if min(better) > min(after) + _WORTH_MORE_DB * (goal.unit == "dB"):
                    ranked, after = more, better
            too_few, enough = -1, len(ranked)
            wanted = list(map(goal.settled, before, after))
            if not all(map(ge, after, wanted)) or all(map(ge, before, wanted)):
                return unchanged
            while (middle := candidates.between(ranked, too_few, enough)) is not None:
                scores = goal.scores(self.draft(candidates.widened(start, ranked[:middle])))
                if goal.is_met(scores, wanted, ranked[:middle]):
                    enough, after = middle, scores
                else:
                    too_few = middle
        return Outcome(candidates.widened(start, ranked[:enough]), min(before), min(after))

    def _all_widened(
        self, plan: Plan, goal: Goal, narrow: set[str], with_reductions: bool
    ) -> tuple[list[candidates.Candidate], list[float]]:
        """The candidates, best first, and the scores with them all."""
        ranked = candidates.ranked(plan, attribute(plan, goal.views, with_reductions))
        ranked = [each for each in ranked if goal.allows(each) and narrow.isdisjoint(n for _, n in each.places)]
        return ranked, goal.scores(self.draft(candidates.widened(self.schemes.recipe, ranked)))

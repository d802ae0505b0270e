"""The record of a search, as the report and the recipe keep it."""

import hashlib
from dataclasses import replace
from typing import cast

from ..artifact.schema import SearchEntry, TrialEntry
from ..config import recipe as recipes
from ..config.recipe import Recipe
from ..search.goal import Unit
from ..search.solve import Compressed, Solution


def search_entry(solution: Solution) -> SearchEntry | None:
    goal, trial, plain = solution.goal, solution.trial, solution.plain
    start, recipe = plain.plan.recipe, trial.plan.recipe
    is_changed = (start.sections, start.options.activations, start.options.io_scales) != (
        (recipe.sections, recipe.options.activations, recipe.options.io_scales)
    )
    if not (solution.compressed or (goal.is_judged and (goal.is_stated or is_changed))):
        return _stored(start, solution)
    widened = sum(
        "int16" in settings.values() and settings != start.sections[section].get(name)
        for section, table in recipe.sections.items()
        for name, settings in table.items()
    )
    if recipe.options.activations != start.options.activations:
        widened = sum(_layers(solution, name) for name in trial.methods)
    if len(solution.compressed) > 1:
        return _of_compression(solution, widened)
    before, after, digits = goal.judge(plain).lowest, goal.judge(trial).lowest, 4 if goal.unit is Unit.METRIC else 1
    entry: SearchEntry = {
        "goal": round(goal.stated, 4),
        "unit": str(goal.unit),
        "before": round(before, digits),
        "after": round(after, digits),
        "reached": after >= min(goal.stated, goal.aim()) or not goal.is_stated,
        "widened": widened,
        "digest": _digest(solution),
    }
    if not goal.is_stated and is_changed:
        entry["rescue"] = True
    if plain.costs:
        entry["cycles_before"] = plain.cycles
    if trial.cycles_saved:
        entry["cycles_in_flash"] = trial.cycles + trial.cycles_saved
    return entry


def _layers(solution: Solution, method: str) -> int:
    return len({node.origin for node in solution.trial.methods[method].graph.nodes() if node.inputs})


def _of_compression(solution: Solution, widened: int) -> SearchEntry:
    goal, first = solution.goal, solution.compressed[0].judgement
    by_decisions = not goal.is_stated and first.is_classifier

    def score(each: Compressed) -> float:
        value = 100 * (each.judgement.kept or 0) if by_decisions else each.judgement.lowest
        return round(value, 4 if goal.unit is Unit.METRIC else 1)

    recipe = solution.trial.plan.recipe
    chosen = next((each for each in solution.compressed if each.plan.recipe.sections == recipe.sections), None)
    stated = (
        100 * solution.floors["decisions"]
        if by_decisions
        else goal.stated
        if goal.is_stated
        else solution.floors["score"]
    )
    trials: list[TrialEntry] = [
        {
            "cycles": x.cycles,
            "flash_bytes": x.flash_bytes,
            "score": score(x),
            "kept": x.is_kept,
            "chosen": x is chosen,
        }
        for x in solution.compressed
    ]
    return {
        "goal": round(stated, 4 if goal.unit is Unit.METRIC else 1),
        "unit": str(Unit.DECISIONS if by_decisions else goal.unit),
        "before": score(solution.compressed[0]),
        "after": score(chosen or solution.compressed[0]),
        "reached": not goal.is_stated
        or goal.accepts_anything
        or goal.judge(solution.trial).lowest >= min(goal.stated, goal.aim()),
        "widened": widened,
        "samples": first.samples,
        "trials": trials,
        "digest": _digest(solution),
    }


def _stored(recipe: Recipe, solution: Solution) -> SearchEntry | None:
    """A recipe's record of a search counts only for the graph that it was about."""
    entry, trial = dict(recipe.search), solution.trial
    if entry.get("digest") != _digest(solution):
        return None
    if entry.pop("cycles_after", trial.cycles) != trial.cycles or not trial.costs:
        entry.pop("cycles_before", None)  # They are another target's, or another board's.
        entry.pop("cycles_in_flash", None)
    return cast(SearchEntry, entry)


def recipe_files(solution: Solution, entry: SearchEntry | None) -> dict[str, bytes]:
    """The recipe that makes this build again without a search, and that of each build which the page plots."""
    cycles = {"cycles_after": solution.trial.cycles} if entry and "cycles_before" in entry else {}
    recipe = solution.trial.plan.recipe
    # What was accepted though it is ruined must be accepted again.
    is_lenient = solution.goal.accepts_anything or (solution.goal.is_stated and solution.goal.is_low(solution.trial))
    own = replace(
        recipe, options=replace(recipe.options, min_sqnr=0 if is_lenient else None), search={**(entry or {}), **cycles}
    )
    files = {recipes.FILE: own.to_toml()}
    for index, each in enumerate(solution.compressed if len(solution.compressed) > 1 else ()):
        options = replace(each.plan.recipe.options, min_sqnr=None, latency=None)
        files[f"trials/{index}.toml"] = replace(each.plan.recipe, options=options, search={}).to_toml()
    return files


def _digest(solution: Solution) -> str:
    parts = (part for assembly in solution.trial.assemblies.values() for part in assembly.parts)
    return hashlib.sha256(b"".join(part.compiled.files["tosa"] for part in parts)).hexdigest()[:16]

"""Moves: edits to a plan, with the noise and the cost that they are expected to add."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

from ..config.plan import Plan
from ..config.recipe import Settings

Place = tuple[str, str]  # A section of the recipe, and a name in it.


@dataclass(frozen=True)
class Move:
    settings: Mapping[Place, Settings] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    placements: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # Changes, by method.
    noise: float = 0.0  # In the outputs' noise-to-signal ratio.
    cost: float = 0.0  # As a share of the model's cycles.

    def applied(self, plan: Plan) -> Plan:
        recipe = plan.with_options(**self.options).recipe
        for (section, name), settings in self.settings.items():
            recipe = recipe.with_settings(section, [name], settings)
        for method, changes in self.placements.items():
            plan = plan.with_placement(method, **changes)
        return replace(plan, recipe=recipe)


@dataclass(frozen=True)
class Path:
    """Plans in a row, each one move on from the last."""

    start: Plan
    moves: Sequence[Move] = ()

    def __len__(self) -> int:
        return len(self.moves)

    def __bool__(self) -> bool:
        return True

    def at(self, count: int) -> Plan:
        return reduce(lambda plan, move: move.applied(plan), self.moves[:count], self.start)

    @property
    def end(self) -> Plan:
        return self.at(len(self))

    def cut(self, count: int) -> "Path":
        return Path(self.start, self.moves[:count])

    def cost(self, first: int = 0, last: int | None = None) -> float:
        return sum(move.cost for move in self.moves[first:last])

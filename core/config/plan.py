"""All that a search may decide, as one frozen value."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..ir.graph import Node, Origin
from .recipe import Recipe


@dataclass(frozen=True)
class Placement:
    """What one method leaves to the CPU, beyond what the recipe puts there and what no plugin lowers."""

    refused: Mapping[Origin, str] = field(default_factory=dict)  # By a later stage, with its reason.
    in_float: frozenset[Origin] = frozenset()  # Refused by the CPU's back end too.
    cheaper: Mapping[Origin, str] = field(default_factory=dict)  # Calls whose own kernels beat the target.
    nodes: frozenset[Node] = frozenset()  # Of the calibrated graph, likewise.
    ports: Mapping[str, Any] = field(default_factory=dict)  # The model's, where moving a call would change them.


@dataclass(frozen=True)
class Plan:
    """Each layer's precision, compression and processor, and each port's form."""

    recipe: Recipe
    placements: Mapping[str, Placement] = field(default_factory=dict)  # By method.
    schedule: Mapping[str, Any] = field(default_factory=dict)  # Options that the back end gets in place of the user's.

    def placement(self, method: str) -> Placement:
        return self.placements.get(method, Placement())

    def with_placement(self, method: str, **changes: Any) -> "Plan":
        return replace(self, placements={**self.placements, method: replace(self.placement(method), **changes)})

    def with_options(self, **changes: Any) -> "Plan":
        return replace(self, recipe=replace(self.recipe, options=replace(self.recipe.options, **changes)))

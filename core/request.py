"""A compile's target and choices, checked as far as they can be without a model, and so without torch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from . import registry, targets
from .backend.board import Board, board_for
from .errors import ArmpipeError
from .firmware.formats import check_formats
from .recipe import Recipe
from .registry import Registry
from .targets import Target


@dataclass(frozen=True)
class Request:
    target: Target
    recipe: Recipe
    board: Board | None
    plugins: Registry

    @classmethod
    def of(cls, target_name: str, recipe_source: Any, given: Mapping[str, Any], model_name: str) -> "Request":
        recipe = Recipe.read(recipe_source, given)
        options = replace(recipe.options, name=recipe.options.name or model_name)
        target = targets.parse(target_name, options.quantize)
        plugins = registry.installed().changed(options.plugins, options.disable_plugins)
        check_formats(options.emit, target, plugins)
        if not target.is_npu and (options.ram, options.flash) != (None, None):
            raise ArmpipeError(f"--ram and --flash are budgets for an Ethos-U, not for {target.name}")
        if not target.quantised and (options.min_sqnr, options.metric) != (None, None):
            raise ArmpipeError(f"{target.name} leaves the model in float, so there are no layers to widen")
        return cls(target, replace(recipe, options=options), board_for(target, options), plugins)

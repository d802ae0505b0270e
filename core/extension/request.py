"""A compile's target and choices, checked as far as they can be without a model, and so without torch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..config.preprocessing import Preprocessing
from ..config.recipe import Recipe
from ..config.targets import Target
from ..errors import ArmpipeError
from . import registry
from .format_names import check_formats, require_steps
from .records.backends import Backend, Board
from .registry import Registry


@dataclass(frozen=True)
class Request:
    target: Target
    backend: Backend
    recipe: Recipe
    board: Board | None
    plugins: Registry
    host: Target | None  # The CPU that runs the firmware.

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing.among(vars(self.recipe.options))

    @classmethod
    def of(cls, target_name: str, recipe_source: Any, given: Mapping[str, Any], model_name: str) -> "Request":
        recipe = Recipe.read(recipe_source, given)
        options = replace(recipe.options, name=recipe.options.name or model_name)
        options = replace(options, **Preprocessing.among(vars(options)).to_json())
        if (options.mean or options.std) and (options.image_mean or options.image_std):
            raise ArmpipeError(
                "give --mean and --std to normalise image files for an input of floats, or --image-mean and "
                "--image-std to have the build take uint8 pixels and normalise them itself, but not both"
            )
        plugins = registry.installed().changed(options.plugins, options.disable_plugins)
        target = plugins.target(target_name, options.quantize)
        backend = plugins.backend(target)
        require_steps(check_formats(options.emit, plugins), target.name, backend)
        host = plugins.host(target, options.cpu)
        if not (target.is_npu or host) and (options.ram, options.flash) != (None, None):
            raise ArmpipeError(f"--ram and --flash are budgets for an Ethos-U or a Cortex-M, not for {target.name}")
        if not target.quantised and options.has_goal:
            raise ArmpipeError(f"{target.name} leaves the model in float, so there are no layers to widen")
        if not target.quantised and (options.split_outputs or options.io_scales == "channel"):
            raise ArmpipeError(f"{target.name} leaves the model in float, so its ports have no scales to choose")
        if not backend.board and (options.vela_config, options.system_config, options.memory_mode) != (None,) * 3:
            raise ArmpipeError(
                f"--vela-config, --system-config and --memory-mode are for an Ethos-U, not {target.name}"
            )
        board = backend.board(target, options) if backend.board else None
        return cls(target, backend, replace(recipe, options=options), board, plugins, host)

"""A compile's target and choices, checked as far as they can be without a model, and so without torch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..config import boards
from ..config.preprocessing import Preprocessing
from ..config.recipe import Recipe
from ..config.targets import Target
from ..errors import ArmpipeError
from . import registry
from .boards import on_board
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

    def milliseconds(self, cycles: int, cpu_cycles: int) -> float | None:
        """Of the target's cycles and the CPU's together. None if no clock is known."""
        if board := self.recipe.options.board_spec:
            return (cycles / board.npu_mhz + cpu_cycles / (board.cpu_mhz or board.npu_mhz)) / 1000
        return (cycles + cpu_cycles) / self.board.mhz / 1000 if self.board and self.board.mhz else None

    def board_keys(self) -> dict[str, Any]:
        """Those of the report. Where no board is named, the system stands for one."""
        if not self.board:
            return {}
        named, system = self.recipe.options.board_spec, dict(self.board.settings)
        return {"board": named.name, "system": system} if named else {"board": system}

    def start(self) -> None:
        if self.backend.start:
            self.backend.start()

    @classmethod
    def of(cls, target_name: str | None, recipe_source: Any, given: Mapping[str, Any], model_name: str) -> "Request":
        recipe = Recipe.read(recipe_source, given)
        options = replace(recipe.options, name=recipe.options.name or model_name)
        options = replace(options, **Preprocessing.among(vars(options)).to_json())
        if (options.mean or options.std) and (options.image_mean or options.image_std):
            raise ArmpipeError(
                "give --mean and --std to normalise image files for an input of floats, or --image-mean and "
                "--image-std to have the build take uint8 pixels and normalise them itself, but not both"
            )
        plugins = registry.installed().changed(options.plugins, options.disable_plugins)
        options, target_name = on_board(options, target_name, plugins)
        target = plugins.target(target_name, options.quantize)
        backend = plugins.backend(target)
        require_steps(check_formats(options.emit, plugins), target.name, backend)
        host = plugins.host(target, options.cpu or (options.board_spec.cpu if options.board_spec else None))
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
        if named := options.board_spec:
            board = board or Board({})
            files = {**board.files, boards.FILE: named.text.encode()}
            more = f"--ram is more than the {named.ram_bytes:,} bytes that {named.name} has in one piece"
            notices = (*board.notices, *[more] * (options.budgets()[0] > named.ram_bytes))
            board = replace(board, files=files, notices=notices)
        request = cls(target, backend, replace(recipe, options=options), board, plugins, host)
        if options.latency is not None and request.milliseconds(0, 0) is None:
            raise ArmpipeError(f"--latency needs a clock, and {target.name} has none; name a board with --board")
        return request

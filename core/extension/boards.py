"""Finding a board by what a user types, and what it means for a compile's options."""

import os
from dataclasses import replace
from pathlib import Path

from ..config.boards import BoardSpec
from ..config.options import Options, suggestion
from ..errors import ArmpipeError
from .registry import Registry


def find_board(given: "str | os.PathLike[str] | BoardSpec", plugins: Registry) -> BoardSpec:
    """By its name, or else as a file."""
    if isinstance(given, BoardSpec):
        return given
    name = os.fspath(given).strip().lower().replace("_", "-")
    if name in plugins.boards:
        return plugins.boards[name]
    path = Path(given).expanduser()
    if path.suffix.lower() == ".ini":
        raise ArmpipeError(f"--board takes a name or a .toml file; give {given} to --vela-config, with a --target")
    if path.is_file() or path.suffix.lower() == ".toml":
        return replace(BoardSpec.read(path), path=path.resolve())
    error = ArmpipeError(f"unknown board {name!r}; {suggestion(name, list(plugins.boards))} See `armpipe list-boards`")
    plugins.name_broken(error)
    raise error


def on_board(options: Options, target: str | None, plugins: Registry) -> tuple[Options, str]:
    """The options with their board looked up, and the target's name."""
    if options.board is None:
        if target is None:
            raise ArmpipeError("give a --board, which `armpipe list-boards` lists, or a --target")
        return options, target
    board = find_board(options.board, plugins)
    if target is not None and plugins.target(target) != plugins.target(board.target):
        raise ArmpipeError(f"the board {board.name} has {board.target}, not {target}; give only --board or --target")
    if (options.vela_config, options.system_config, options.memory_mode) != (None,) * 3:
        raise ArmpipeError(
            f"the board {board.name} has its own memories. Give a --target with --vela-config, --system-config or "
            "--memory-mode, or copy the board's file from a build and edit that"
        )
    return replace(options, board=board), board.target

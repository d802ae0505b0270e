"""The board that the options describe, as Vela is told of it."""

import atexit
import math
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from armpipe import api

from ..hardware import ACCELERATORS
from . import checks
from .driver import BOARD_FILE
from .ini import ARM_CONFIG, MODE, SYSTEM, Config, Section
from .named import SRAM_ONLY, as_ini
from .settings import AREAS, SIZE, memory_of, understood

_RENAMED = (
    "Vela prints fewer cycles for the same stream with your own .ini. That figure is too low: the names in that file "
    "make Vela double the width of the ports"
)


@dataclass(frozen=True)
class VelaBoard:
    accelerator: str
    config: str  # The Vela .ini file, as the user named it.
    system_config: str
    memory_mode: str
    cache_bytes: int  # The SRAM that is the NPU's alone; 0 where it shares SRAM with the arena.
    sections: str = ""  # The two sections with all that they inherit. Empty for the default board.
    shared_bytes: int | None = None  # The SRAM that must hold the arena, if it is there and the size is known,
    sram_only: bool = False  # and whether that holds the constants too.
    notices: tuple[str, ...] = ()
    mhz: float | None = None  # The clock of a vendor's system.

    @classmethod
    def choose(cls, target: api.Target, options: api.Options) -> "VelaBoard":
        """The board that the options describe. Every mistake in them is found here, before any layer is blamed."""
        accelerator = ACCELERATORS[target.name]
        npu = accelerator.npu
        named = options.board_spec
        if not named and (options.vela_config, options.system_config, options.memory_mode) == (None, None, None):
            shared = None if npu.cache_bytes else npu.sram_bytes
            return cls(target.name, ARM_CONFIG, npu.system_config, npu.memory_mode, npu.cache_bytes, "", shared)
        if named:
            config = Config(named.name, as_ini(named, accelerator))
        else:
            config = Config(ARM_CONFIG if options.vela_config is None else os.fspath(options.vela_config))
        written = (
            config.choose(SYSTEM, options.system_config, npu.system_config),
            config.choose(MODE, options.memory_mode, npu.memory_mode),
        )
        checks.require_same_npu(config.name, "[architecture]", config.architecture(), accelerator)
        for section in written:
            checks.require_same_npu(config.name, str(section), section.settings, accelerator)
        (system, of_system), (mode, of_mode) = (understood(config, section) for section in written)
        try:
            checks.require_possible(config.name, system, mode, accelerator)
        except api.ArmpipeError as error:  # A misspelt key may be the cause.
            raise api.ArmpipeError("\n".join([str(error), *of_system, *of_mode])) from None
        notices = (*of_system, *of_mode, *checks.doubts(config.name, system, mode, accelerator))

        sections = system.text() + mode.text()
        if named and not named.cache:
            sections += SRAM_ONLY.text()
        if (alias := _vela_name(system.name, target.name)) != system.name:
            sections += Section(SYSTEM, alias, {"inherit": f"{SYSTEM}.{system.name}"}).text()
        constants, arena, _ = (memory_of(area, system, mode) for area in AREAS)
        size = int(mode.settings.get(SIZE, npu.sram_bytes if config.name == ARM_CONFIG else 0))
        cache_bytes, shared = (0, size or None) if arena == "Sram" else (size, None)
        return cls(
            target.name,
            config.name,
            system.name,
            mode.name,
            cache_bytes,
            sections,
            shared,
            constants == "Sram",
            notices,
            float(system.settings.get("core_clock", 0)) / 1e6 if config.name != ARM_CONFIG else None,
        )

    def vela_arguments(self) -> list[str]:
        return [
            f"--accelerator-config={self.accelerator}",
            f"--config={_as_file(self.sections) if self.sections else self.config}",
            f"--system-config={_vela_name(self.system_config, self.accelerator)}",
            f"--memory-mode={self.memory_mode}",
        ]

    def vela_flags(self) -> tuple[str, ...]:
        """What a rebuild needs beyond board.ini and the report's names. Vela takes the last of a repeated flag."""
        alias = _vela_name(self.system_config, self.accelerator)
        return () if alias == self.system_config else (f"--system-config={alias}",)

    def to_json(self) -> dict[str, Any]:
        return {
            "config": Path(self.config).name if self.config != ARM_CONFIG else ARM_CONFIG,
            "system_config": self.system_config,
            "memory_mode": self.memory_mode,
            "cache_bytes": self.cache_bytes,
        }


def describe_board(target: api.Target, options: api.Options) -> api.Board:
    board = VelaBoard.choose(target, options)
    files = {BOARD_FILE: board.sections.encode()} if board.sections else {}
    settings, named = board.to_json(), options.board_spec
    if board.mhz:
        settings["margin"] = ACCELERATORS[target.name].npu.margin
    if note := named.note if named else _RENAMED * bool(target.matches((api.U55,)) and board.vela_flags()):
        settings["note"] = note
    review = None if named else partial(_overflow, board, options)  # A board's memories are budgets.
    return api.Board(settings, files, board.notices, review, board.mhz)


def _overflow(board: VelaBoard, options: api.Options, ram: int, flash: int) -> Iterator[str]:
    """In the modes that share SRAM, its size is only a goal to Vela. A budget says what the user's chip really has."""
    needed = ram + flash if board.sram_only else ram
    if board.shared_bytes is None or needed <= board.shared_bytes:
        return
    if options.budgets()[0] < math.inf and board.config == ARM_CONFIG and not board.sram_only:
        return
    source = "Arm's reference board has" if board.config == ARM_CONFIG else f"{SIZE} in {board.config} is"
    if board.sram_only:
        what, advice = "the arena and the constants need", "keep the constants in flash with --memory-mode Shared_Sram"
    else:
        what, advice = "the arena needs", f"make that a limit with --ram {board.shared_bytes}"
    has_dram = board.config == ARM_CONFIG and not board.sram_only and "DRAM" in board.system_config
    yield (
        f"{what} {needed:,} bytes of SRAM, but {source} {board.shared_bytes:,}. Either {advice}, or describe a "
        "larger board with --vela-config"
        + ", or keep the arena in DRAM with --memory-mode Dedicated_Sram_384KB"
        * has_dram
    )


def _vela_name(system: str, accelerator: str) -> str:
    """A name for the system under which Vela's figures are true.

    Vela takes the ports to be 8 bytes wide if the name starts with Ethos_U55, and otherwise 16, whatever the NPU is
    (regor_set_system_config, in regor.cpp). It also names a file after it.
    """
    architecture, plain = ACCELERATORS[accelerator].architecture.upper(), re.sub(r"[^\w.-]", "_", system, flags=re.A)
    if system == plain[:100] and system.startswith("Ethos_U55") == (architecture == "U55"):
        return system
    return f"Ethos_{architecture}_{plain[:100]}"


@cache
def _as_file(sections: str) -> str:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix="armpipe-", suffix=".ini", delete=False) as file:
        file.write(sections)
    atexit.register(Path(file.name).unlink, missing_ok=True)
    return file.name

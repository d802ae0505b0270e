"""A named board as a Vela .ini file."""

from armpipe import api

from ..hardware import Accelerator
from .ini import MODE, SYSTEM, Section
from .settings import AREAS, SIZE

SRAM_ONLY = Section(MODE, "Sram_Only", dict.fromkeys(AREAS, "Axi0"))


def as_ini(board: api.BoardSpec, accelerator: Accelerator) -> str:
    kind, other = (
        ("Dram", board.dram) if board.dram and (board.cache or not board.flash) else ("OffChipFlash", board.weights)
    )
    settings = {"core_clock": f"{board.npu_mhz:g}e6", "axi0_port": "Sram", "axi1_port": kind}
    for name, memory in (("Sram", board.sram), (kind, other)):
        settings |= {f"{name}_{key}": str(value) for key, value in memory.timing.items()}
    system = Section(SYSTEM, f"Ethos_{accelerator.architecture.upper()}_{board.name.replace('+', '_')}", settings)
    areas = dict(zip(AREAS, ("Axi1", "Axi1" if board.cache else "Axi0", "Axi0"), strict=True))
    size = {SIZE: str(board.cache or board.sram.size)}
    return system.text() + Section(MODE, "Dedicated_Sram" if board.cache else "Shared_Sram", areas | size).text()

"""The system around an NPU, as Vela is told of it."""

from dataclasses import dataclass

from ..options import Options
from ..targets import U55, U65, U85, Target

_DEFAULTS = {
    U55: ("Ethos_U55_High_End_Embedded", "Shared_Sram", 0),
    U65: ("Ethos_U65_High_End", "Dedicated_Sram_384KB", 384 * 1024),
    U85: ("Ethos_U85_SYS_DRAM_Mid", "Dedicated_Sram_384KB", 384 * 1024),
}


@dataclass(frozen=True)
class Board:
    accelerator: str
    config: str  # A Vela .ini file.
    system_config: str
    memory_mode: str
    cache_bytes: int  # The SRAM that is the NPU's alone; 0 where it shares SRAM with the arena.

    @classmethod
    def choose(cls, target: Target, options: Options) -> "Board":
        return cls(target.name, "Arm/vela.ini", *_DEFAULTS[target.family])

    def vela_arguments(self) -> list[str]:
        return [
            f"--accelerator-config={self.accelerator}",
            f"--config={self.config}",
            f"--system-config={self.system_config}",
            f"--memory-mode={self.memory_mode}",
        ]

"""What a user can choose for one compile."""

import os
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `armpipe.compile`. Each is a flag of `armpipe compile` too."""

    quantize: bool = False  # Quantise for a target that also has floats.
    strict: bool = False  # Fail where a layer would stay on the CPU.
    random_calibration: bool = False  # Calibrate on noise, which gives real cycles and no real accuracy.
    vela_config: str | os.PathLike[str] | None = None  # A vendor's Vela .ini file.
    system_config: str | None = None  # Names of sections in that file.
    memory_mode: str | None = None
    emit: Sequence[str] = ()  # Output formats to add to the build.
    name: str | None = None  # What firmware calls the model.

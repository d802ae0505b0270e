"""Cross-compiling the emitted C, a driver and a few lines of start-up code into one image."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from armpipe import api

from ..hardware import Accelerator
from .tools import GCC, NEWLIB, Deadline, output

_HERE = Path(__file__).parent
# ISO C keeps GCC from fusing a product and a sum, which would round the CPU's work otherwise than PyTorch does.
_FLAGS = ("-mcpu=cortex-m55", "-mthumb", "-mfloat-abi=hard", "-std=c11", "-O2", "-ffunction-sections")
_LINK_FLAGS = ("-nostartfiles", "--specs=nano.specs", "--specs=nosys.specs", "-Wl,--gc-sections", "-lm")
_SHOWN_LINES = 10


@dataclass(frozen=True)
class DriverSources:
    description: str
    folders: tuple[Path, ...]  # Of its headers.
    sources: tuple[Path, ...]
    macros: Mapping[str, object]


def find_driver(checkout: Path | None, accelerator: Accelerator, wiring: Mapping[str, int]) -> DriverSources:
    """Arm's core driver in that checkout, or the stand-in."""
    architecture = accelerator.architecture
    macros = {f"ETHOS{architecture.upper()}": 1, "ETHOSU_ARCH": architecture, "ETHOSU_MACS": accelerator.macs, **wiring}
    if checkout is None:
        stand_in = _HERE / "stand_in"
        return DriverSources("armpipe's stand-in for Arm's driver", (stand_in,), (stand_in / "driver.c",), macros)
    root = checkout.expanduser().absolute()
    header = root / "include/ethosu_driver.h"
    if not (header.is_file() and (root / "src/ethosu_driver.c").is_file()):
        raise api.ArmpipeError(
            f"{checkout} is no checkout of Arm's Ethos-U core driver, which has include/ethosu_driver.h and "
            "src/ethosu_driver.c. Correct --driver or ETHOSU_DRIVER, or give neither to use armpipe's stand-in"
        )
    version = re.findall(r"#define\s+ETHOSU_DRIVER_VERSION_\w+\s+(\d+)", header.read_text(errors="replace"))
    # Releases name their files differently, but a file for some NPUs only always has those in its name.
    sources = [
        path
        for path in sorted(root.glob("src/ethosu_*.c"))
        if architecture in path.name or not re.search(r"_u\d\d", path.name)
    ]
    description = " ".join(filter(None, ("Arm's core driver", ".".join(version), f"in {checkout}")))
    return DriverSources(description, (root / "include", root / "src"), tuple(sources), macros)


def build_image(files: Mapping[str, bytes], driver: DriverSources | None, folder: Path, deadline: Deadline) -> Path:
    """An ELF file in the folder that runs the self-test of `files`, which are the `c` format's."""
    name = _model_name(files)
    (folder / "model").mkdir()
    for file in (f"{name}.h", f"{name}.c", f"{name}_selftest.c"):
        (folder / "model" / file).write_bytes(files[file])
    macros = {
        "MODEL_HEADER": f'"model/{name}.h"',
        "MODEL_SELFTEST": f"{name}_selftest",
        "MODEL_ARENA": f"{name.upper()}_ARENA_SIZE",
        "MODEL_CACHE": f"{name.upper()}_CACHE_SIZE",
        **(driver.macros if driver else {}),
    }
    folders, sources = (driver.folders, driver.sources) if driver else ((), ())
    command = [GCC, *_FLAGS, *(f"-D{macro}={value}" for macro, value in macros.items())]
    command += [f"-I{path}" for path in (*folders, _HERE / "board", folder)]
    command += [f"model/{name}.c", f"model/{name}_selftest.c", *map(str, (_HERE / "board/main.c", *sources))]
    command += [*_LINK_FLAGS, "-T", str(_HERE / "board/link.ld"), "-o", "firmware.elf"]
    status, printed = output(command, folder, deadline)
    if status and re.search(r"nano\.specs|(stdint|string)\.h: No such file", printed):
        raise api.ArmpipeError(f"{GCC} has no C library. On Debian or Ubuntu: apt install {NEWLIB}")
    if status:
        lines = printed.splitlines()
        errors = [line[:300] for line in lines if re.search("error|undefined|overflow", line)] or lines
        failed = f"{GCC} cannot build the C" + (f" with {driver.description}" if driver else "")
        raise api.ArmpipeError("\n  ".join([f"{failed}:", *errors[:_SHOWN_LINES]]))
    return folder / "firmware.elf"


def _model_name(files: Mapping[str, bytes]) -> str:
    """The name that the C was emitted under. It reaches a command line, so it must be an identifier."""
    for name in (file.removesuffix(".h") for file in files):
        if re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) and {f"{name}.h", f"{name}.c", f"{name}_selftest.c"} <= {
            *files
        }:
            return name
    raise api.ArmpipeError("the build's C is incomplete; write it again with armpipe emit --format c")

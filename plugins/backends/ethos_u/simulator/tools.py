"""The outside programs that a simulation runs, under one time limit."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from armpipe import api

GCC, NM, QEMU = "arm-none-eabi-gcc", "arm-none-eabi-nm", "qemu-system-arm"
NEWLIB = "libnewlib-arm-none-eabi"
_PACKAGES = {GCC: f"gcc-arm-none-eabi {NEWLIB}", NM: "binutils-arm-none-eabi", QEMU: "qemu-system-arm"}


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._end = seconds, time.monotonic() + seconds

    def left(self) -> float:
        """The seconds that remain. Raises if none do."""
        if (left := self._end - time.monotonic()) <= 0:
            raise self.passed()
        return left

    def passed(self) -> api.ArmpipeError:
        return api.ArmpipeError(f"the simulation did not end within {self._seconds:g} s; give a longer --timeout")


def require_tools() -> None:
    if missing := [tool for tool in _PACKAGES if not shutil.which(tool)]:
        raise api.ArmpipeError(
            f"simulating needs {', '.join(missing)} on the PATH. On Debian or Ubuntu: "
            f"apt install {' '.join(_PACKAGES[tool] for tool in missing)}"
        )


@contextmanager
def started(command: Sequence[str], folder: Path, deadline: Deadline, **streams: IO[bytes]) -> Iterator[api.Process]:
    """A process that ends with the block, or at the deadline."""
    seconds, variables = deadline.left(), os.environ | {"LC_ALL": "C", "TMPDIR": str(folder)}
    try:
        with (
            api.Process(command, cwd=folder, bufsize=0, env=variables, **streams) as process,
            process.deadline(seconds),
        ):
            yield process
    except TimeoutError:
        raise deadline.passed() from None


def output(command: Sequence[str], folder: Path, deadline: Deadline) -> tuple[int, str]:
    """A program's exit code, and all that it printed."""
    with tempfile.TemporaryFile() as printed:  # Its own children would keep a pipe open past the deadline.
        with started(command, folder, deadline, stdout=printed, stderr=printed) as process:
            code = process.wait()
        printed.seek(0)
        return code, printed.read().decode(errors="replace")

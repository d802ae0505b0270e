"""Running a build's C on QEMU's Cortex-M55, with the executor as its NPU if it needs one."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from armpipe import api

from ..hardware import ACCELERATORS
from .image import build_image, find_driver
from .npu import SimulatedNpu, run_to_exit
from .qemu import booted
from .tools import Deadline, require_tools

# By the exit code of board/main.c. The negative ones are the C header's.
_FAILURES = {
    1: "the driver did not accept the NPU",
    -1: "the driver or the NPU reported an error",
    -2: "the model refused its memory",
    -3: "an index was outside its table",
    -4: "an output differs from the reference model's. The stream is wrong or the C was changed; compile again",
    -6: "an integer would have overflowed",
    -7: "the model's memory is where the NPU cannot reach it",
}


def simulate(
    firmware: api.Firmware, files: Mapping[str, bytes], checkout: Path | None, seconds: float
) -> dict[str, Any]:
    """Boot the `c` format's files and run their self-test. Says what ran, or raises if it fails."""
    accelerator, deadline = ACCELERATORS.get(firmware.target), Deadline(seconds)
    driver = find_driver(checkout, accelerator, firmware.driver) if accelerator else None
    require_tools()
    with tempfile.TemporaryDirectory(prefix="armpipe-simulate-") as scratch:
        folder = Path(scratch)
        with booted(build_image(files, driver, folder, deadline), folder, deadline) as machine:
            outcome = (
                SimulatedNpu(machine, accelerator, firmware.driver).serve() if accelerator else run_to_exit(machine)
            )
            log = machine.console().splitlines()
    if outcome.status:
        cause = _FAILURES.get(outcome.status, f"the firmware exited with {outcome.status}")
        faults = [f"NPU: {fault}" for fault in outcome.faults]
        failed = "the self-test failed" + (f" with {driver.description}" if driver else "")
        raise api.ArmpipeError("\n  ".join([f"{failed}: {cause}", *faults, *log]))
    cpu = {"cpu": "QEMU's Cortex-M55, on mps3-an547"}
    if not driver:
        return cpu
    return {
        **cpu,
        "driver": driver.description + ("" if checkout else "; --driver names a checkout of the real one"),
        "npu": "armpipe's executor, which has no timing and is not silicon",
        "jobs": outcome.jobs,
    }

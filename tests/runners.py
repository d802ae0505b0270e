"""Arm's built runners, which hold the real runtimes and the real driver, in QEMU."""

from pathlib import Path

import numpy as np

from armpipe_plugins.backends.ethos_u.executor import CommandStream
from armpipe_plugins.backends.ethos_u.hardware import ACCELERATORS
from armpipe_plugins.backends.ethos_u.simulator.npu import Exit, SimulatedNpu
from armpipe_plugins.backends.ethos_u.simulator.qemu import LR, PC, booted
from armpipe_plugins.backends.ethos_u.simulator.tools import Deadline

MODEL, INPUTS, OUTPUTS = 0x90000000, 0x92000000, 0x93000000  # Where the runners read and write, tensor after tensor.


class BorrowedRunner:
    """QEMU cannot boot the U85's runners. The runtimes' kernels do not depend on the NPU, so the U55's serve, with the
    executor in place of the driver's ethosu_invoke_v3."""

    def __init__(self, machine, accelerator, wiring):
        self._machine = machine

    def serve(self):
        machine, outcome = self._machine, Exit()
        for function in ("ethosu_init", "ethosu_invoke_v3", "_exit"):
            machine.stop_at(function)
        while (function := machine.resume()) != "_exit":
            if function == "ethosu_init":
                SimulatedNpu(machine, ACCELERATORS["ethos-u55-128"], {})._attach()
                continue
            _, payload, payload_bytes, addresses, sizes, count = machine.arguments(6)
            spans = list(zip(machine.words(addresses, 2 * count)[::2], machine.words(sizes, count), strict=True))[:3]
            blocks = [machine.read(address, size) if address else b"" for address, size in spans]
            regions = {at: np.frombuffer(bytearray(block), np.uint8)[None] for at, block in enumerate(blocks)}
            CommandStream(machine.read(payload, payload_bytes)).run(regions)
            for at in range(1, len(spans)):
                machine.write(spans[at][0], regions[at].tobytes())
            outcome.jobs += 1
            registers = machine.registers()
            machine.set_registers([0, *registers[1:PC], registers[LR] & ~1])
        return outcome


def on_runner(runners, folder, build, file, inputs, count, npu=SimulatedNpu):
    """How the runner ended, what it printed, and the first bytes of its outputs."""
    accelerator = ACCELERATORS[build.report["target"]]
    runtime, architecture = "tflm" if file.endswith(".tflite") else "executorch", accelerator.architecture.upper()
    if architecture == "U85" or (runtime, architecture) == ("executorch", "U65"):
        npu, architecture = BorrowedRunner, "U55"
    (image,) = Path(runners).glob(f"**/*-sse-300-*-{runtime}-ethos-{architecture}-*/*.axf")
    with booted(image, folder, Deadline(120)) as machine:
        machine.write(MODEL, build.files[file])
        machine.write(INPUTS, inputs)
        # A job fails unless Arm built the runner's driver for the ports that the report gives.
        outcome = npu(machine, accelerator, build.report["driver"]["definitions"]).serve()
        return outcome, machine.console(), machine.read(OUTPUTS, count)

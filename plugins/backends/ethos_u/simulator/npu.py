"""The NPU that QEMU lacks: a block of registers in spare RAM, and the executor working on the guest's memory.

It needs three breakpoints in the driver, all on functions that a compiler cannot inline:

    ethosu_init             is pointed at the registers
    ethosu_invoke_v3        shows the payload and the regions' sizes, which no register holds
    ethosu_semaphore_take   waits for the NPU, so a started job is run here and its interrupt's handler is called
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from armpipe import api

from ..executor import CommandStream, StreamError
from ..executor.memory import RESIDENT, WEIGHTS
from ..hardware import Accelerator
from ..link.accesses import extent
from .qemu import LR, PC, Qemu

_BASE = 0x9F000000  # In DDR, past the end of link.ld and of what Arm's runners use.
# Offsets and bits, the same in the driver's ethosu55_interface.h, ethosu65_interface.h and ethosu85_interface.h.
_ID, _STATUS, _CMD, _QBASE, _QCONFIG, _QSIZE, _PROT, _CONFIG, _REGIONCFG, _BASEP = (
    _BASE + offset for offset in (0x00, 0x04, 0x08, 0x10, 0x1C, 0x20, 0x24, 0x28, 0x3C, 0x80)
)
_START, _BUS_ERROR, _END_REACHED = 1, 1 << 2, 1 << 5
_CONSTANTS, _REGIONS = (WEIGHTS, RESIDENT), 4
_TCMS = [
    range(start, start + (512 << 10)) for start in (0x00000000, 0x10000000, 0x20000000, 0x30000000)
]  # And aliases.
_INIT, _INVOKE, _WAIT, _HANDLER = "ethosu_init", "ethosu_invoke_v3", "ethosu_semaphore_take", "ethosu_irq_handler"
_EXIT, _CRASH = "_exit", "HardFault_Handler"


@dataclass
class Exit:
    """How a program ended."""

    status: int = 0  # Its exit code.
    jobs: int = 0  # The command streams that it started.
    faults: list[str] = field(default_factory=list)  # Why the NPU failed any of them.


class SimulatedNpu:
    """`wiring` has the driver's values for the board. A job that chooses another port for a region fails."""

    def __init__(self, machine: Qemu, accelerator: Accelerator, wiring: Mapping[str, int]) -> None:
        self._machine, self._accelerator, self._wiring = machine, accelerator, wiring
        self._driver = 0
        self._fast_memory = (0, 0)  # Each pair is an address and a size.
        self._payload = (0, 0)
        self._sizes: tuple[int, ...] = ()

    def serve(self, until: str = _EXIT) -> Exit:
        """Run the firmware until it calls that function."""
        machine, outcome = self._machine, Exit()
        for function in (_INIT, _INVOKE, _WAIT, _CRASH, until):
            machine.stop_at(function)
        interrupted: list[int] = []  # The registers of the code that waits while the handler runs.
        while (function := machine.resume()) != until:
            if function == _INIT:
                self._attach()
            elif function == _INVOKE:
                _, payload, payload_bytes, _, sizes, count = machine.arguments(6)
                self._payload, self._sizes = (payload, payload_bytes), machine.words(sizes, min(count, _REGIONS))
            elif function == _CRASH:
                raise _crashed(machine)
            elif interrupted:
                machine.set_registers(interrupted)
                interrupted = []
            elif self._word(_CMD) & _START:
                self._serve_job(outcome)
                interrupted = self._interrupt()
        outcome.status = _exit_code(machine)
        return outcome

    def _word(self, address: int) -> int:
        return self._machine.words(address, 1)[0]

    def _attach(self) -> None:
        machine = self._machine
        self._driver, _, fast_memory, fast_bytes, secure, privileged = machine.arguments(6)
        self._fast_memory = fast_memory, fast_bytes
        machine.set_word(_ID, _id_register(self._accelerator))
        machine.set_word(_CONFIG, _config_register(self._accelerator))
        machine.set_word(_PROT, bool(privileged) | (not secure) << 1)
        registers = machine.registers()
        registers[1] = _BASE
        machine.set_registers(registers)

    def _serve_job(self, outcome: Exit) -> None:
        outcome.jobs += 1
        self._machine.set_word(_CMD, self._word(_CMD) & ~_START)
        try:
            self._check_registers()
            self._execute()
        except StreamError as error:
            outcome.faults.append(str(error))
            self._machine.set_word(_STATUS, _BUS_ERROR)
        else:
            self._machine.set_word(_STATUS, _END_REACHED)

    def _interrupt(self) -> list[int]:
        """Call the handler, to return to this same breakpoint. QEMU lets no debugger raise an interrupt."""
        waiting = self._machine.registers()
        handling = [self._driver, *waiting[1:]]
        handling[LR], handling[PC] = waiting[PC] | 1, self._machine.address_of(_HANDLER)
        self._machine.set_registers(handling)
        return waiting

    def _check_registers(self) -> None:
        if self._word(_QBASE) + self._word(_QSIZE) != sum(self._payload):
            raise StreamError("QBASE and QSIZE do not give the payload's commands")
        regions = self._word(_REGIONCFG)
        chosen = {f"NPU_REGIONCFG_{index}": regions >> 2 * index & 3 for index in range(len(self._sizes))}
        for macro, value in (chosen | {"NPU_QCONFIG": self._word(_QCONFIG)}).items():
            if value // 2 != (wanted := self._wiring.get(macro, value)) // 2:
                raise StreamError(f"the driver has {macro}={value}, which is another port than the board's {wanted}")
        if chosen.get("NPU_REGIONCFG_1", 0) // 2 and not self._accelerator.npu.writes_second_port:
            raise StreamError("the arena is on a port through which this NPU only reads; compile with Shared_Sram")

    def _execute(self) -> None:
        machine, spans, payload = self._machine, {}, self._machine.read(*self._payload)
        for region, size in enumerate(self._sizes):
            if address := self._word(_BASEP + 8 * region):
                size = extent(payload, region) if region in _CONSTANTS else size  # The driver is not told theirs.
                spans[region] = self._fast_memory if address == self._fast_memory[0] else (address, size)
        for name, (address, size) in {
            "the commands": self._payload,
            **{f"region {x}": spans[x] for x in spans},
        }.items():
            if size and any(address in tcm for tcm in _TCMS):
                raise StreamError(f"it cannot reach {name} at {address:#010x}, in a TCM")
        blocks = {start: bytearray(machine.read(start, end - start)) for start, end in _merged(spans)}
        memory = {}
        for region, (address, size) in spans.items():
            start = max(start for start in blocks if start <= address)
            memory[region] = np.frombuffer(blocks[start], np.uint8)[None, address - start :][:, :size]
        CommandStream(payload).run(memory)
        for region in memory.keys() - set(_CONSTANTS):
            machine.write(spans[region][0], memory[region].tobytes())


def run_to_exit(machine: Qemu) -> Exit:
    """For firmware that needs no NPU."""
    machine.stop_at(_EXIT)
    machine.stop_at(_CRASH)
    if machine.resume() == _CRASH:
        raise _crashed(machine)
    return Exit(_exit_code(machine))


def _exit_code(machine: Qemu) -> int:
    return int(np.uint32(machine.arguments(1)[0]).astype(np.int32))


def _crashed(machine: Qemu) -> api.ArmpipeError:
    return api.ArmpipeError(f"the firmware crashed with a HardFault\n{machine.console()}".strip())


def _id_register(accelerator: Accelerator) -> int:
    major, minor, patch = accelerator.npu.version
    return major << 28 | minor << 20 | patch << 16


def _config_register(accelerator: Accelerator) -> int:
    """The fields that the driver compares with a stream's. They come from the target, and never from the stream."""
    macs, to_sram, to_other = (count.bit_length() - 1 for count in (accelerator.macs, *accelerator.ports))
    commands_version = accelerator.family == api.U85
    return accelerator.npu.product << 28 | to_other << 10 | to_sram << 8 | commands_version << 4 | macs


def _merged(spans: Mapping[int, tuple[int, int]]) -> list[tuple[int, int]]:
    """The starts and ends of the blocks that hold the regions. Regions that overlap must spoil each other."""
    blocks: list[tuple[int, int]] = []
    for address, size in sorted(spans.values()):
        start, end = blocks.pop() if blocks and address <= blocks[-1][1] else (address, address)
        blocks.append((start, max(end, address + size)))
    return blocks

"""Races that running one operation after another would hide: a missing wait, or a block dependency that is too large.

The NPU has a queue of kernels and one of transfers. Each keeps its order, and only a wait orders one against the other.
"""

import math
from collections import deque
from contextlib import suppress

import numpy as np

from .commands import NpuOperation
from .errors import StreamError
from .machine import Machine
from .memory import Touch
from .registers import DMA_WAIT, Registers, bits

_KERNELS = 2  # Under way at once, as Vela has it.
_CHAINED = 2  # As the storage of a U85's feature map.
_MOST_WORK = 10_000  # For NumPy, to decide whether two strided views meet.


class Hazards:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._kernels: deque[list[Touch]] = deque(maxlen=_KERNELS)  # A chain counts as one.
        self._transfers: deque[list[Touch]] = deque(maxlen=machine.accelerator.transfers)
        self._last = Registers()  # Of the latest kernel.
        self._in_chain = False

    def check(self, operation: NpuOperation, touches: list[Touch]) -> None:
        """Call it after each operation, with the memory that this touched."""
        for code, count in operation.waits:
            queue = self._transfers if code == DMA_WAIT else self._kernels
            while len(queue) > count:
                queue.popleft()
        is_transfer = operation.kind == "DMA"
        for earlier in self._kernels if is_transfer else self._transfers:
            if any(_conflict(one, other) for one in touches for other in earlier):
                raise StreamError(f"it does not wait for a {'kernel' if is_transfer else 'transfer'} on the same bytes")
        if is_transfer:
            self._transfers.append(touches)
            return
        registers = self._machine.registers
        if self._in_chain:
            if registers["BLOCKDEP"] != self._last["BLOCKDEP"]:
                raise StreamError("BLOCKDEP changes in the middle of a chain")
            self._kernels.append([*(self._kernels.pop() if self._kernels else ()), *touches])
        else:
            self._check_blocks(touches)
            self._kernels.append(touches)
        self._last = Registers(registers)
        self._in_chain = self._machine.accelerator.is_u85 and bits(registers["OFM_PRECISION"], 14, 2) == _CHAINED

    def _check_blocks(self, touches: list[Touch]) -> None:
        """BLOCKDEP blocks of the kernel before may be unfinished. Its first must not be, if this one starts there."""
        now, last = self._machine.registers, self._last
        axes = ("HEIGHT", "WIDTH", "DEPTH")
        blocks = math.prod(last[f"OFM_{axis}_M1"] // (last[f"OFM_BLK_{axis}_M1"] + 1) + 1 for axis in axes)
        start = last["OFM_REGION"], last.address("OFM_BASE0")
        bases = [(now[f"{name}_REGION"], now.address(f"{name}_BASE0")) for name in ("IFM", "IFM2")]
        starts_there = start in bases and any(
            (each.region, each.address) == start and not each.writes for each in touches
        )
        is_stored = not (self._machine.accelerator.is_u85 and bits(last["OFM_PRECISION"], 14, 2))
        is_plain = (
            is_stored and not bits(last["OFM_PRECISION"], 9, 5) and not now["IFM_PAD_TOP"] and not now["IFM_PAD_LEFT"]
        )
        if self._kernels and starts_there and is_plain and now["BLOCKDEP"] >= blocks:
            raise StreamError(f"its BLOCKDEP of {now['BLOCKDEP']} lets it read what the kernel before has yet to write")


def _conflict(one: Touch, other: Touch) -> bool:
    with suppress(np.exceptions.TooHardError):
        return (one.writes or other.writes) and np.shares_memory(one.view, other.view, max_work=_MOST_WORK)
    return False

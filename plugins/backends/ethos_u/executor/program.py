"""A command stream, parsed once and run many times."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from .commands import parse
from .convolution import convolve, convolve_depthwise
from .dma import transfer
from .elementwise import elementwise
from .errors import StreamError
from .hazards import Hazards
from .machine import Machine
from .memory import Regions
from .pooling import pool
from .resize import resize
from .weights import WeightCache

_UNITS: dict[str, Callable[[Machine, int], None]] = {
    "CONV": convolve,
    "DEPTHWISE": convolve_depthwise,
    "POOL": pool,
    "ELEMENTWISE": elementwise,
    "RESIZE": resize,
    "DMA": transfer,
}


class CommandStream:
    """The driver's whole payload, from `COP1` on. `accelerator` is the name in its header, such as `ethos-u55-128`."""

    def __init__(self, commands: bytes) -> None:
        self._accelerator, self._operations = parse(bytes(commands))
        self._weights = WeightCache()
        self._is_checked = False  # For races, which no data changes.
        self.accelerator = self._accelerator.name

    def run(self, regions: Mapping[int, NDArray[np.uint8]]) -> None:
        """Execute in place. Regions are contiguous arrays of [samples, bytes]. The weights, region 0, have one row."""
        machine = Machine(self._accelerator, Regions(regions, self._accelerator.internal_bytes), self._weights)
        self._weights.start_run()
        hazards = Hazards(machine)
        for index, operation in enumerate(self._operations):
            machine.registers.update(operation.changes)
            touches = machine.memory.touches = None if self._is_checked else []
            try:
                _UNITS[operation.kind](machine, operation.parameter)
                if touches is not None:
                    hazards.check(operation, touches)
            except StreamError as error:
                raise StreamError(f"operation {index} ({operation.kind}): {error}") from None
        self._is_checked = True

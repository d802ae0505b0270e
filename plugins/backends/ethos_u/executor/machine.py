"""The state of the NPU during one run."""

from dataclasses import dataclass, field

from .accelerators import Configuration
from .memory import Integers, Regions
from .registers import Registers
from .weights import WeightCache


@dataclass
class Machine:
    accelerator: Configuration
    memory: Regions
    weights: WeightCache
    registers: Registers = field(default_factory=Registers)
    # The U85 can pass values from one operation to the next in two ways that bypass memory.
    chain_buffers: dict[int, Integers] = field(default_factory=dict)
    accumulators: Integers | None = None

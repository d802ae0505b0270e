"""A finished build as an output format sees it.

Values have names. A step reads some and writes others; the model's inputs, its state and `constants` exist from
the start. Each reader may want a value in a form of its own, which its `Port` gives.
"""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

from ...config.boards import BoardSpec
from ...errors import ArmpipeError, Declined
from ...ir.dtypes import Array
from ...ir.graph import Graph
from ...ir.guards import Term
from ...ir.ports import Port

# A model of such a name would hide a system header from whatever includes its folder.
_SYSTEM_HEADERS = """
    alloca assert complex ctype endian errno fcntl features fenv float inttypes limits locale malloc math memory newlib
    pthread reent sched setjmp signal stdalign stdarg stdatomic stdbool stddef stdint stdio stdlib string strings
    threads time unistd wchar wctype
"""


@dataclass(frozen=True)
class Slot:
    """Where a command stream reads or writes a tensor. An output may lie over an input, or over an equal output."""

    port: Port
    region: int  # The driver's base address: 0 is the weights, 1 the arena and 2 the cache.
    offset: int | None  # In bytes. None for an input that is never read.


@dataclass(frozen=True)
class Resident:
    """A job for firmware that has copied some weights into SRAM. They are the driver's region 3."""

    commands: bytes
    weights: bytes  # The rest, in region 0.
    copied: bytes


@dataclass(frozen=True)
class NpuStep:
    """One call of the Ethos-U driver."""

    commands: bytes  # The driver's whole payload, from its COP1 header on.
    weights: bytes
    arena_bytes: int
    cache_bytes: int  # 0 where the memory mode has no SRAM for the NPU alone.
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    resident: Resident | None = None  # The faster form of the same job, which the report's figures are for.
    # The same job with its cache at the end of its arena, for a runtime that may be given no fast memory.
    uncached: Callable[[], "NpuStep"] | None = field(default=None, compare=False)
    hand_over_cycles: int = 0  # What the CPU spends to start it and to take its results.


@dataclass(frozen=True)
class Routine:
    """C99 for some CPU work: the body of a function that has <math.h>, <stdbool.h>, <stdint.h> and <string.h>.

    It reads the arrays `in0`, `in1`, ... and writes `out0`, `out1`, ..., which have their tensors' C types and never
    overlap. `scratch` is a `uint8_t *`, aligned to 16. `return BAD_INDEX;` reports an index that is out of range.
    """

    body: str
    _: KW_ONLY
    definitions: Mapping[str, str] = field(default_factory=dict)  # C at file scope. A file has each name's once.
    constants: Mapping[str, Array] = field(default_factory=dict)  # The body has a pointer of each name, into flash.
    scratch_bytes: int = 0
    cycles: int = 0  # An estimate.
    exact: bool = True  # False for floats that may differ from PyTorch's in their last bits.


def _not_given() -> Any:
    raise Declined("this record does not come from a build")


@dataclass(frozen=True)
class CpuStep:
    """Work that the NPU does not take: one PyTorch call, or with the `op` "tosa" some layers in integers."""

    TOSA: ClassVar[str] = "tosa"

    op: str  # With its overload: "aten.embedding.default".
    layer: str
    arguments: Mapping[str, Any]  # By their names in the schema, with `x` for `self`. A tensor is a `Port`.
    inputs: tuple[Port, ...]  # The tensors among them.
    outputs: tuple[Port | None, ...]  # None for a result that nothing reads.
    # The work as finished TOSA, from its inputs to the results that are read. A call is in float32, or is `Rejected`.
    tosa: Callable[[], Graph] = field(default=_not_given, compare=False)


@dataclass(frozen=True)
class Output:
    """A tensor that the model returns."""

    port: Port
    value: str


@dataclass(frozen=True)
class State:
    """A buffer that is carried from call to call. Steps read it by its port's name."""

    port: Port
    first: Array  # Its elements after a reset, in the port's form.
    value: str  # What it holds for the next call.
    offset: int | None = None  # State that several methods share has this place in the arena.


@dataclass(frozen=True, eq=False)
class Buffer:
    """A value in one form. It lies in the arena, or is a constant, or else is the state of its port's name."""

    port: Port
    offset: int | None
    constant: Array | None


@dataclass(frozen=True)
class Task:
    """A step on its buffers. Without a step, the one input is copied to the one output, and converted to its form."""

    step: NpuStep | CpuStep | None
    inputs: tuple[Buffer | None, ...]  # None for one that is not read, or for an output that is not written.
    outputs: tuple[Buffer | None, ...]
    routine: Routine | None  # For CPU work, unless there is no C for it.
    scratch_offset: int
    cycles: int  # An estimate of the CPU's.


@dataclass(frozen=True)
class Schedule:
    """The memory plan of all steps. The NPU's arena starts where this one does."""

    ALIGNMENT: ClassVar[int] = 32  # A line of a data cache.

    tasks: tuple[Task, ...]
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    arena_bytes: int
    cache_bytes: int
    resident_bytes: int = 0  # Of the weights that are copied into SRAM.


@dataclass(frozen=True)
class Firmware:
    """What a `Format` is given. Without CPU work it has one step, with slots for its ports, then its state."""

    name: str  # A C identifier.
    target: str
    inputs: tuple[Port, ...]
    outputs: tuple[Output, ...]
    state: tuple[State, ...]
    steps: tuple[NpuStep | CpuStep, ...]
    constants: Mapping[str, Array]  # In PyTorch's types.
    # For so many calls in a row: seeded inputs and the reference model's outputs, stacked, in the ports' forms.
    golden: Callable[[int], tuple[list[Array], list[Array]]]
    driver: Mapping[str, int] = field(default_factory=dict)  # The macros that the driver must be compiled with.
    schedule: Callable[[], Schedule] = _not_given
    # If it has several. Then its own ports are empty, and its state, steps and schedule are those of them all.
    methods: tuple["Method", ...] = ()
    board: BoardSpec | None = None  # If it was compiled for one.
    guard: tuple[Term, ...] = ()  # What must hold of the integer inputs and state before a call.
    about: Mapping[str, str] = field(default_factory=dict)  # For people: what it was built for, and must be fed.

    @property
    def c_name(self) -> str:
        """What the `c` format calls its files and functions."""
        is_taken = self.name.lower() in _SYSTEM_HEADERS.split() or self.name.lower().startswith("ethosu")
        return f"model_{self.name}" if is_taken else self.name

    def only_step(self) -> NpuStep:
        """The one step of a model that is all on the NPU. Raises an error that names the layers if it is not."""
        if len(self.steps) == 1 and isinstance(self.steps[0], NpuStep):
            return self.steps[0]
        layers = "".join(f"\n  {step.layer} ({step.op})" for step in self.steps if isinstance(step, CpuStep))
        raise ArmpipeError(f"it cannot express CPU work. Emit c, or move these layers out of the model:{layers}")


@dataclass(frozen=True)
class Method:
    """One of several. Its `golden` is for calls of all the methods in turn, after one reset."""

    name: str
    label: str  # The name as a C identifier.
    firmware: Firmware
    family: str = ""  # The label of the method that it is one size of, if it is.
    size: tuple[int, ...] = ()


@dataclass(frozen=True)
class Format:
    """An output format: `function(firmware)` gives files by name, or raises `ArmpipeError`."""

    name: str  # What `--emit` calls it.
    function: Callable[[Firmware], Mapping[str, bytes]]
    requirements: Callable[[Firmware], str] | None = None  # What firmware must provide for these files, if anything.
    needs: tuple[str, ...] = ()  # Formats that are emitted with it.
    takes_methods: bool = False  # Otherwise it is called for each of several, as a model of its own.
    copies_weights: bool = False  # Whether it runs each job's `resident` form. One that `needs` others does as they do.
    # Given a serial port, its baud rate, a limit in seconds and a number of calls: runs these files on a board, and
    # raises unless every output is right. It gives the `cycles` and `cpu_cycles` of each method.
    measure: Callable[[Firmware, str, int, float, int], Mapping[str, Mapping[str, int]]] | None = None

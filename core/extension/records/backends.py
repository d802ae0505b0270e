"""What a back end gives the core, and what it is given."""

import os
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Protocol

from ...config.boards import BoardSpec
from ...config.targets import Target
from ...ir.dtypes import Array
from ...ir.graph import Graph, Node, Origin
from ...ir.ports import Port
from .formats import Firmware, NpuStep, Routine

# Another form of a graph, with the same results. It changes the given layers, or all for None.
Form = Callable[[Graph, Container[Origin] | None], Graph]


class Options(Protocol):
    """Those of a compile's options that concern its back end."""

    @property
    def effort(self) -> int: ...
    @property
    def optimise(self) -> str: ...
    @property
    def vela_config(self) -> str | os.PathLike[str] | None: ...
    @property
    def system_config(self) -> str | None: ...
    @property
    def memory_mode(self) -> str | None: ...

    @property
    def board_spec(self) -> BoardSpec | None: ...
    @property
    def ram(self) -> int | str | None: ...

    def budgets(self) -> tuple[float, float]:
        """The bytes of RAM and of flash that the model may take."""


class Job(Protocol):
    """One partition to compile, and what the core does for the back end on request."""

    graph: Graph  # Finished: in integers if the target is quantised, and past every rewrite and support check.
    target: Target
    options: Options

    @property
    def shares_state(self) -> bool:
        """Whether this is one of several methods, which update one state in place."""

    @property
    def shares_weights(self) -> bool:
        """Whether it has layers in common with other methods."""

    def named(self, graph: Graph) -> tuple[Graph, dict[Node, str]]:
        """A form of the partition, or a part of one, as `write_tosa` takes it."""

    def forms(self) -> list[list[Form]]:
        """The plugins' optional rewrites, in groups of alternatives."""

    def tiled(self, graph: Graph, large: int, block: int) -> Graph:
        """A form that works on tensors of over `large` bytes in blocks of rows, each of about `block` bytes."""

    def check(self, graph: Graph) -> None:
        """Raises `Rejected` if a support check refuses a node."""

    def evaluate(self, graph: Graph, inputs: Sequence[Array]) -> list[Array]:
        """What TOSA defines as the outputs. All arrays have a first axis of samples."""

    def stage(self, doing: str) -> AbstractContextManager[None]:
        """Tells the user what is going on. The time inside does not count as lowering."""


@dataclass(frozen=True)
class Operation:
    """One row of an estimate."""

    origin: Origin
    cycles: int
    macs: int
    sram_bytes: int
    _: KW_ONLY
    memory_cycles: int = 0  # What its traffic alone takes on the busiest memory.
    sparse: bool = False  # Whether the device skips the zeros of its 2:4 weights.


@dataclass(frozen=True)
class Estimate:
    """What a partition costs."""

    cycles: int
    ram_bytes: int
    flash_bytes: int
    operations: tuple[Operation, ...] = ()  # In the order in which they run.


@dataclass(frozen=True)
class Compiled:
    """What a back end made of a partition."""

    graph: Graph  # As it is written.
    files: Mapping[str, bytes]  # By kind. One kind is "tosa".
    _: KW_ONLY
    estimate: Estimate | None = None
    flags: tuple[str, ...] = ()  # With which the back end's compiler makes the other files of the TOSA again.
    # Given so many bytes of spare RAM, a faster form with weights in them, if any. True asks only for its estimate.
    with_spare_ram: Callable[[int, bool], "Compiled | None"] | None = None


@dataclass(frozen=True)
class Repair:
    """What a back end did about files that do not give the bits of their TOSA."""

    origin: Origin  # The first layer that differs.
    reduced: bytes  # The smallest TOSA found that shows the fault.
    remedy: str
    compiled: Compiled | None  # None to have that layer on the CPU.


@dataclass(frozen=True)
class Partition:
    """A compiled partition, as a build stores it."""

    target: str
    files: Mapping[str, bytes]  # By kind.
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    unread: tuple[str, ...]  # The names of the inputs that it never reads.


@dataclass(frozen=True)
class Board:
    """The system around a device."""

    settings: Mapping[str, Any]  # For the report.
    files: Mapping[str, bytes] = field(default_factory=dict)  # For the build's folder, by name.
    notices: tuple[str, ...] = ()
    review: Callable[[int, int], Iterable[str]] | None = None  # More notices, given a build's bytes of RAM and flash.
    mhz: float | None = None  # The device's clock, if the options give one.


@dataclass(frozen=True)
class Backend:
    """Some targets, and how finished TOSA becomes their files. Two back ends for one target are a conflict.

    `compile(job)` raises `Rejected` for layers that must stay on the CPU. `execute(partition, inputs)` runs the
    files and gives the outputs' elements; all its arrays have a first axis of samples.
    """

    targets: Sequence[Target]
    compile: Callable[[Job], Compiled]
    execute: Callable[[Partition, Sequence[Array]], Sequence[Array]]
    _: KW_ONLY
    output: str = "TOSA 1.0"  # What it writes, for `list-targets`.
    estimator: str = "the back end"  # Whose estimate the cycles are, for people to read.
    suffixes: Mapping[str, str] = field(default_factory=dict)  # For kinds of file whose suffix is not the kind.
    verified: bool = True  # Whether the files of a quantised build must give the bits of its TOSA 1.0.
    start: Callable[[], None] | None = None  # Called before the model is loaded, to start what takes time to.
    repair: Callable[[Job, Compiled, Sequence[Array]], Repair] | None = None  # Given one sample that differs.
    board: Callable[[Target, Options], Board] | None = None  # Checks the options that describe one.
    step: Callable[[Partition], NpuStep] | None = None  # A partition as output formats see it.
    # Of several methods: more files for each partition, with which `step` and `execute` share equal weights. It is
    # also given the ports that may lie in the state, by name with their offsets there, and the state's size. That
    # ends each step's arena.
    link: Callable[[Sequence[Partition], Sequence[Mapping[str, int]], int], Sequence[Mapping[str, bytes]]] | None = None
    driver: Callable[[Board], Mapping[str, int]] | None = None  # The macros that a board's driver needs.
    # Given the `c` format's files, a driver's folder and seconds: raises if the self-test fails, or says what ran.
    simulate: Callable[[Firmware, Mapping[str, bytes], Path | None, float], Mapping[str, Any]] | None = None
    simulates: tuple[str, ...] = ()  # The tags of other back ends' targets whose C `simulate` runs too.
    # For a CPU: a finished graph as C, in integers or in float32. It raises `Rejected` for what it has no kernel for.
    # The first target of the first such back end is the CPU beside an NPU, unless the user names another.
    routine: Callable[[Graph, Target], Routine] | None = None
    # For a graph that `compile` would take minutes over, if all that is wanted is to weigh it against the CPU.
    rough_estimate: Callable[[Graph, Target], Estimate | None] | None = None

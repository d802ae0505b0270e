"""What a plugin says of a kind of model file."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Protocol

from numpy.typing import ArrayLike

from ...ir.dtypes import Array, DType
from ...ir.graph import Node
from ...tosa.builder import Builder

# Runs a file in its own runtime: the outputs for one call's inputs. The dict holds the values of the file's variables,
# which it reads and updates. One that keeps them itself takes them out, and starts afresh when they are put back.
Runner = Callable[[Sequence[Array], dict[str, Array]], Sequence[Array]]


class Aten(Protocol):
    """Writes calls of PyTorch's operators, as in `g.add(x, 1)`. Calls on constants are computed at once."""

    @property
    def tosa(self) -> Builder:
        """For the integer arithmetic of a quantised file, which PyTorch's operators cannot say."""

    def __getattr__(self, name: str) -> Callable[..., Node]:
        """The ATen operator of that name, in the first overload that takes the arguments."""

    def call(self, op: str, /, *args: Any, **kwargs: Any) -> Any:
        """Any operator, such as "topk", "aten.max.dim" or "mylib.warp". It may give several nodes."""

    def const(self, values: ArrayLike, dtype: DType | None = None) -> Node:
        """A constant, by default in the type of its values."""

    def cast(self, x: Node, dtype: DType) -> Node:
        """x in another type."""

    def value(self, x: Node) -> Array:
        """The elements of a tensor that must be known at compile time, such as a shape."""

    def computed(self, function: Callable[..., Any], inputs: Sequence[Array | None]) -> list[Array]:
        """What a translation gives for these values. It stands in for a custom operator that a runtime lacks."""

    def enter(self, layer: str, op: str) -> None:
        """Name the file's layer and operator that the following calls belong to."""


@dataclass(frozen=True)
class FileInput:
    name: str
    shape: tuple[int | str, ...] | None  # Dynamic axes have names, alike for one size. None: the rank is unknown.
    dtype: DType


@dataclass(frozen=True)
class Variable:
    """State that a file keeps inside."""

    before: Node  # An input, from `api.graph_input`.
    after: Node
    first: Array


@dataclass(frozen=True)
class Translated:
    outputs: dict[str, Node]
    variables: dict[str, Variable] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    codings: dict[str, tuple[float, int]] = field(default_factory=dict)  # The scale and zero point of integer ports.


class FileMethod(Protocol):
    """One way to call a file."""

    @property
    def inputs(self) -> Sequence[FileInput]:
        """In the file's order."""

    def operators(self) -> Iterable[str]:
        """Those that need a `Translation`."""

    def translate(self, g: Aten, inputs: Sequence[Node], table: Mapping[str, Callable[..., Any]]) -> Translated:
        """Write the method's calls. `table` has the function for each of its operators."""

    def start(self) -> Runner:
        """The file in its own runtime, with fresh state."""


@dataclass(frozen=True)
class Importer:
    """A kind of model file. `read(path)` gives its methods by name; a file's only one is called "model"."""

    name: str
    read: Callable[[Path], Mapping[str, FileMethod]]
    _: KW_ONLY
    suffixes: tuple[str, ...]
    signature: bytes = b""  # A pattern that the start of each such file matches, whatever the file is called.
    libraries: tuple[str, ...] = ()  # The modules that `read` needs,
    requirement: str = ""  # and what pip installs to get them.
    channels_last: bool = False  # Whether its images are always NHWC.
    built_in: tuple[str, ...] = ()  # Operators that need no `Translation`, for `list-ops`.


@dataclass(frozen=True)
class Translation:
    """How operators of an importer's files become PyTorch's: `function(g, *inputs, **attributes)` gives the outputs."""

    importer: str
    op: str | Sequence[str]
    function: Callable[..., Any]

    @property
    def ops(self) -> tuple[str, ...]:
        return (self.op,) if isinstance(self.op, str) else tuple(self.op)

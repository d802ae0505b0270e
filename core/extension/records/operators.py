"""What a plugin says of an operator."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ...ir.dtypes import DType

FLOATS = (DType.FP32, DType.FP16, DType.BF16)
INTEGERS = (DType.INT32, DType.INT16, DType.INT8)
ANY_TYPE = (*FLOATS, *INTEGERS, DType.BOOL)


@dataclass(frozen=True)
class Record:
    """A function that concerns some operators on some targets.

    `op` is one name or several: "aten.add" for all overloads, "aten.max.dim" for one, "mylib.warp" for a
    custom operator, "tosa.CONV2D" for TOSA. `targets` are tags such as `api.U55`; none means every target.

    For a PyTorch operator the function names the arguments that it wants, as the operator's schema does, but
    with `x` for `self` or `input`. For a TOSA operator it is given the node.
    """

    op: str | Sequence[str]
    function: Callable[..., Any]
    _: KW_ONLY
    targets: tuple[str, ...] = ()

    @property
    def ops(self) -> tuple[str, ...]:
        return (self.op,) if isinstance(self.op, str) else tuple(self.op)

    @property
    def name(self) -> str:
        function = getattr(self.function, "func", self.function)  # The function behind a partial.
        return f"{function.__module__}.{getattr(function, '__qualname__', type(function).__qualname__)}"


@dataclass(frozen=True, kw_only=True)
class Visitor(Record):
    """How a PyTorch operator becomes TOSA: `function(b, **arguments)` gives a node, or one for each result.

    A call is declined if it sets an argument that the function does not name; `**_` accepts them all.
    """

    types: tuple[DType, ...] = ANY_TYPE  # Of the first tensor argument.
    overrides: bool = False  # Whether it replaces another plugin's visitor, rewrites and checks for `op`.
    imports: str = ""  # The module that registers a custom operator with torch.
    folds: bool = True  # Whether torch computes a call on constants, so that the visitor never sees it.


@dataclass(frozen=True, kw_only=True)
class Rewrite(Record):
    """A replacement for a node, or None where it does not apply.

    It is `function(b, **arguments)` for a PyTorch operator, tried before the support checks and the visitor,
    and `function(b, node)` for a TOSA operator. Rewrites of TOSA see real numbers after layout is chosen.
    """

    final: bool = False  # See the finished graph instead, in integers if it is quantised.
    optional: bool = False  # For a final rewrite: keep it only if the back end finds the model cheaper with it.
    priority: int = 500  # Of several that apply, the highest wins. The core's have 750, and built-in rivals under 500.


@dataclass(frozen=True, kw_only=True)
class SupportCheck(Record):
    """Why a call cannot be taken, or None: `function(**arguments)`, or `function(node)` on the finished TOSA."""

    limit: str  # The limit as a sentence, for `list-ops`.


@dataclass(frozen=True, kw_only=True)
class Kernel(Record):
    """C for a PyTorch call that is left to the CPU: `function(step)` gives a `Routine` for a `CpuStep`.

    A call with a kernel is not quantised there. Where the function gives None, the call is lowered in float32.
    """

    # Its real results are elements of its one real operand. Both may then come as integers, with one scale.
    selects: bool = False

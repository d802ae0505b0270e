"""What must hold of a model's integer inputs and state before a call: indices in range, and no overflow of int32.

A guard repeats, in 64 bits, the model's arithmetic from those integers to the values at risk. So it refuses just the
calls that PyTorch refuses, or that the build would get wrong.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .dtypes import Array

_FAULTS = {"index": "an index is out of range", "overflow": "integer arithmetic overflows or divides by zero"}
CHECKS = tuple(_FAULTS)
_CYCLES_A_TERM = 6  # An estimate: a load or one operation on 64 bits, and its share of a comparison and a loop.
_PAIRWISE: dict[str, Any] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "floordiv": np.floor_divide,
    "min": np.minimum,
    "max": np.maximum,
    "less": np.less,
    "equal": np.equal,
    "select": np.where,
}


@dataclass(frozen=True)
class Term:
    """A row of integers. Its operands are earlier terms, by their places; one of a single element is broadcast.

    | op | is |
    |---|---|
    | input | the input or state that `text` names, in the model's order |
    | const | `data` |
    | stride | a view: `data` has its offset, then a length and a stride for each axis |
    | pick | the elements at `data`, of all operands in a row |
    | sum, amax, cumsum | over each `data[0]` neighbours |
    | index, overflow | a check that its operand lies from `data[0]` to `data[1]`; `text` says what that is |
    """

    op: str
    size: int
    operands: tuple[int, ...] = ()
    data: tuple[int, ...] = ()
    text: str = ""

    @classmethod
    def all_of(cls, entries: Iterable[Mapping[str, Any]]) -> tuple["Term", ...]:
        return tuple(cls(x["op"], x["size"], tuple(x["operands"]), tuple(x["data"]), x["text"]) for x in entries)

    def work(self, earlier: Sequence[int]) -> int:
        """The terms that firmware, which stores none, computes for one element."""
        each = [earlier[at] for at in self.operands]
        count = self.data[0] if self.op in ("sum", "amax", "cumsum") else 1
        return 1 + count * (max(each) if self.op == "pick" else sum(each))


def strided(data: Sequence[int]) -> Array:
    places = np.array(data[0], np.int64)
    for length, stride in zip(data[1::2], data[2::2], strict=True):
        places = np.add.outer(places, stride * np.arange(length))
    return places.ravel()


def first_violation(guard: Sequence[Term], values: Mapping[str, Array]) -> str | None:
    rows: list[Array] = []
    for term in guard:
        operands = [rows[at] for at in term.operands]
        if term.op in CHECKS:
            (row,), (low, high) = operands, term.data
            if (outside := row[(row < low) | (row > high)]).size:
                return f"{_FAULTS[term.op]}: {term.text} must be from {low:,} to {high:,}, not {outside[0]:,}"
        rows.append(np.asarray(_computed(term, operands, values), np.int64).ravel())
    return None


def _computed(term: Term, operands: Sequence[Array], values: Mapping[str, Array]) -> Any:
    match term.op:
        case "input":
            return values[term.text]
        case "const":
            return term.data
        case "stride":
            return operands[0][strided(term.data)]
        case "pick":
            return np.concatenate(operands)[list(term.data)]
        case "sum" | "amax" | "cumsum":
            return getattr(np, term.op)(operands[0].reshape(-1, term.data[0]), 1)
    return () if term.op in CHECKS else _PAIRWISE[term.op](*operands)


def cycles(guard: Sequence[Term]) -> int:
    work: list[int] = []
    for term in guard:
        work.append(term.work(work))
    return _CYCLES_A_TERM * sum(x.size * each for x, each in zip(guard, work, strict=True) if x.op in CHECKS)


def input_ranges(guard: Sequence[Term]) -> dict[str, tuple[int, int]]:
    """What the guard asks of each whole input. It may ask more of parts, or of several together."""
    return {
        guard[term.operands[0]].text: (term.data[0], term.data[1])  # Each is within the one before.
        for term in guard
        if term.op in CHECKS and guard[term.operands[0]].op == "input"
    }

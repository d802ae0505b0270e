"""The parts of a model's outputs, each with what it is for. That decides how its error is measured."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from enum import StrEnum
from typing import Any

import numpy as np

from ...ir.dtypes import Array

Runs = tuple[tuple[int, int], ...]  # Ranges of indices along one axis.

_NAMED_RUNS = 3
_OBJECT = 0.5


class Purpose(StrEnum):
    VALUES = "values"  # Judged about their mean.
    RELATIVE = "relative"  # Each error counts as a share of its value.
    LOGITS = "logits"  # Judged without the offset of each row.
    PROBABILITIES = "probabilities"
    CLASSES = "classes"  # Integers and truth values, which are right or wrong.


@dataclass(frozen=True)
class OutputPart:
    output: int
    purpose: Purpose
    runs: tuple[Runs | None, ...]  # For each axis. None is all of it.
    axis: int | None = None  # Where the classes or channels lie. Without one, each score is a decision of its own.
    centre: tuple[float, ...] = (0.0,)  # The mean of the whole part, or of each channel.
    filler: float | None = None  # Values at or beyond this are a mask's.
    is_decisive: bool = False  # Whether the best score stands so far out that this is surely a classifier.
    gate: int | None = None  # The place along `axis` of a detector's score for there being an object at all.
    is_bounded: bool = False  # Whether the model itself saturates it, as a sigmoid or a clamp does.

    def index(self, shape: Sequence[int]) -> tuple[Array, ...]:
        """Picks the part out of one sample's output."""
        along = (
            np.concatenate([np.arange(*run) for run in runs or ((0, size),)])
            for runs, size in zip(self.runs, shape, strict=True)
        )
        return np.ix_(*along)

    def rows(self, output: Array) -> Array:
        """[rows, classes] of one sample."""
        values = output[self.index(output.shape)] if any(self.runs) else output
        if self.axis is None:
            return values.reshape(-1, 1).astype(np.float64)
        return np.moveaxis(values, self.axis, -1).reshape(-1, values.shape[self.axis]).astype(np.float64)

    def counted(self, expected: Array) -> Array | slice:
        """The rows that count. A detector's boxes and classes mean nothing where it sees no object."""
        if self.gate is None or self.axis is None:
            return slice(None)
        runs = (*self.runs[: self.axis], ((self.gate, self.gate + 1),), *self.runs[self.axis + 1 :])
        scores = replace(self, runs=runs).rows(expected)[:, 0]
        return np.flatnonzero(scores >= min(_OBJECT, scores.max()))

    def is_masked(self, rows: Array) -> Array:
        if self.filler is None:
            return np.zeros(rows.shape, bool)
        return rows <= self.filler if self.filler < 0 else rows >= self.filler

    @property
    def decides(self) -> bool:
        return self.purpose in (Purpose.LOGITS, Purpose.PROBABILITIES, Purpose.CLASSES)

    def decisions(self, rows: Array) -> Array:
        """The class of each row. A single score says yes or no."""
        if self.purpose is Purpose.CLASSES:
            return rows.ravel()
        threshold = 0.5 if self.purpose is Purpose.PROBABILITIES else 0.0
        return np.ravel(rows.argmax(1) if rows.shape[1] > 1 else rows > threshold)

    def name(self, output_names: Sequence[str]) -> str:
        def text(runs: Runs | None) -> str:
            named = [f"{start}:{stop}" for start, stop in (runs or ())[:_NAMED_RUNS]]
            return " and ".join(named + ["..."] * (len(runs or ()) > _NAMED_RUNS)) or ":"

        last = max((axis for axis, runs in enumerate(self.runs) if runs), default=-1)
        return output_names[self.output] + f"[{', '.join(map(text, self.runs[: last + 1]))}]" * (last >= 0)

    def to_json(self) -> dict[str, Any]:
        runs = [each and list(map(list, each)) for each in self.runs]
        return asdict(self) | {"purpose": str(self.purpose), "runs": runs, "centre": list(self.centre)}

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> "OutputPart":
        runs = tuple(each and tuple(map(tuple, each)) for each in entry["runs"])
        return cls(**{**entry, "purpose": Purpose(entry["purpose"]), "runs": runs, "centre": tuple(entry["centre"])})


def runs_of(indices: Array, size: int) -> Runs | None:
    """Of sorted indices along an axis of that size."""
    runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    return tuple((int(run[0]), int(run[-1]) + 1) for run in runs) if len(indices) < size else None

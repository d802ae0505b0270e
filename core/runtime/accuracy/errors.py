"""The error of a build over a stream of samples: by output, by part and by sample."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from ...errors import ArmpipeError
from ...ir.dtypes import Array
from .order import both_gaps
from .parts import Part
from .sqnr import decibels, powers


class Worst(TypedDict):
    name: str
    sqnr_db: float


class Figures(TypedDict):
    sqnr_db: float  # Of the worst output or part.
    by_output: list[float]
    worst_sample: Worst
    worst_part: Worst | None


class Errors:
    """It keeps two numbers for each sample and each output or part."""

    def __init__(self, output_names: Sequence[str], parts: Sequence[Part], logits: Sequence[int] = ()) -> None:
        self._names, self._parts, self._logits = output_names, parts, logits
        self._gaps = np.zeros((len(logits), 2))
        self._rows: list[list[tuple[float, float]]] = []

    def add(self, expected: Sequence[Array], actual: Sequence[Array]) -> None:
        if (theirs := [x.shape for x in expected]) != (ours := [x.shape for x in actual]):
            raise ArmpipeError(
                f"the model gives outputs of shapes {theirs} and the build {ours}; it is another model's"
            )
        pairs = [*zip(expected, actual, strict=True), *((part.of(expected), part.of(actual)) for part in self._parts)]
        self._rows.append([powers(want, got) for want, got in pairs])
        for total, index in zip(self._gaps, self._logits, strict=True):
            total += powers(*both_gaps(expected[index], actual[index]))

    def order(self) -> float | None:
        """The SQNR of the gaps between the largest logits, if there are any."""
        return min((decibels(*total) for total in self._gaps.tolist()), default=None)

    def totals(self) -> list[float]:
        return [decibels(*total) for total in np.sum(self._rows, 0).tolist()]

    def by_sample(self) -> list[float]:
        """Each one's worst output or part. A sample that is nearly silent is judged as if it were of the usual size."""
        signal, noise = np.moveaxis(np.array(self._rows), 2, 0)
        signal = np.maximum(signal, np.median(signal, 0))
        return [round(min(map(decibels, *row)), 1) for row in zip(signal.tolist(), noise.tolist(), strict=True)]

    def figures(self, sample_names: Sequence[str]) -> Figures:
        totals, by_sample = [round(total, 1) for total in self.totals()], self.by_sample()
        of_parts = zip(totals[len(self._names) :], self._parts, strict=True)
        lowest = min(of_parts, key=lambda entry: entry[0], default=None)
        return {
            "sqnr_db": min(totals),
            "by_output": totals[: len(self._names)],
            "worst_sample": {"name": sample_names[int(np.argmin(by_sample))], "sqnr_db": min(by_sample)},
            "worst_part": {"name": lowest[1].name(self._names), "sqnr_db": lowest[0]} if lowest else None,
        }


def decisions(output: Array) -> Array:
    """The classes that one sample's first output picks: along its last axis that has several, or itself if an index."""
    scores = np.atleast_1d(output.squeeze())
    return np.ravel(scores if output.dtype.kind != "f" else scores.argmax(-1))


def is_right(output: Array, label: int, sample: str) -> bool:
    picked = decisions(output)
    if picked.size != 1 or (output.dtype.kind == "f" and output.size == 1):
        raise ArmpipeError(
            f"top-1 needs one score for each class, and the first output has shape {list(output.shape)}; "
            "leave out the labels, or give a metric of your own"
        )
    if output.dtype.kind == "f" and not 0 <= label < output.size:
        raise ArmpipeError(f"sample {sample} has the label {label}, but the model's classes are 0 to {output.size - 1}")
    return bool(picked[0] == label)

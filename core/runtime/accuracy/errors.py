"""The error of a build over a stream of samples: by output, by part and by sample."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NotRequired, TypedDict

import numpy as np

from ...errors import ArmpipeError
from ...ir.dtypes import Array
from .parts import OutputPart, Purpose
from .sqnr import decibels, powers

_RIVALS = 4  # The classes behind the first that may overtake it.
_ENOUGH_DECISIONS = 1024  # To count them. Of fewer, only one or two lie near a boundary, and a count is mostly chance.
_LEAST_EVIDENCE = 0.25  # The power of one score of a half. A detector's map with nothing in it is judged as if so.


class Worst(TypedDict):
    name: str
    sqnr_db: float


class Figures(TypedDict):
    sqnr_db: float  # Of the worst part.
    by_output: list[float]  # The plain SQNR of each whole output.
    worst_sample: Worst
    worst_part: Worst | None
    decisions: NotRequired[float]  # The lowest share that a classifier's part is expected to keep.
    uncertainty_db: NotRequired[float]  # Two standard errors of `sqnr_db`.


@dataclass
class PartErrors:
    part: OutputPart
    powers: list[tuple[float, float]] = field(default_factory=list)  # The signal and the noise of each sample.
    decisions: int = 0
    changed: int = 0
    gaps: list[Array] = field(default_factory=list)  # From the best logit to its rivals, and the errors in those.
    gap_errors: list[Array] = field(default_factory=list)
    usual: "PartErrors | None" = None  # Of many more samples, for the signal and the gaps.

    def add(self, expected: Array, actual: Array) -> None:
        part = self.part
        want, got = (part.rows(x)[part.counted(expected)] for x in (expected, actual))
        self.powers.append(self._powers(want, np.where(masked := part.is_masked(want), want, got), masked))
        if part.purpose is Purpose.LOGITS and want.shape[1] > 1 and self.decisions < _ENOUGH_DECISIONS:
            few = slice(None, None, -(-len(want) // _ENOUGH_DECISIONS))
            top = np.argsort(-want[few])[:, : 1 + _RIVALS]
            with np.errstate(invalid="ignore"):
                for kept, rows in ((self.gaps, want), (self.gap_errors, np.where(masked, 0, got - want))):
                    scores = np.take_along_axis(rows[few], top, 1)
                    kept.append(scores[:, :1] - scores[:, 1:])
        picked = part.decisions(want)
        self.decisions += picked.size
        self.changed += int((picked != part.decisions(got)).sum())

    def _powers(self, want: Array, got: Array, masked: Array) -> tuple[float, float]:
        purpose = self.part.purpose
        with np.errstate(all="ignore"):
            if purpose is Purpose.RELATIVE:
                return powers(np.sign(want), np.where(want == got, np.sign(want), got / np.abs(want)))
            signal, noise = powers((want - self.part.centre)[~masked], (got - self.part.centre)[~masked])
            if purpose is Purpose.PROBABILITIES and want.max() < 0.5 and want.shape[1] == 1:
                return max(signal, _LEAST_EVIDENCE), noise
            # Three channels are as likely a picture's, whose brightness is no offset.
            if purpose is not Purpose.LOGITS or want.shape[1] == 1 or (want.shape[1] == 3 > 3 * self.part.is_decisive):
                return signal, noise
            counts = np.maximum((~masked).sum(1, keepdims=True), 1)
            rows = ((x - np.where(masked, 0, x).sum(1, keepdims=True) / counts)[~masked] for x in (want, got))
            in_rows = powers(*rows)
        return in_rows if self.part.is_decisive else (min(signal, in_rows[0]), noise)

    @property
    def sqnr_db(self) -> float:
        return decibels(float(np.mean((self.usual or self).powers, 0)[0]), float(np.mean(self.powers, 0)[1]))

    @property
    def uncertainty_db(self) -> float:
        noise = np.array(self.powers)[:, 1]
        if len(noise) < 2 or not 0 < noise.mean() < math.inf:
            return 0.0
        return 10 * math.log10(1 + 2 * noise.std(ddof=1) / noise.mean() / math.sqrt(len(noise)))

    @property
    def agreement(self) -> float:
        """The share of decisions that stayed."""
        return (self.decisions - self.changed) / self.decisions

    @property
    def expected_agreement(self) -> float:
        """The errors in the gaps between the largest logits, laid on the gaps of many more samples."""
        if not self.gaps or self.decisions >= _ENOUGH_DECISIONS:
            return self.agreement
        gaps, errors = np.concatenate((self.usual or self).gaps), np.concatenate(self.gap_errors)
        return float(np.mean([(~(gaps[:, None] + sign * errors < 0)).all(2).mean() for sign in (1, -1)]))


class Errors:
    """It keeps a few numbers for each sample and each output or part."""

    def __init__(self, names: Sequence[str], parts: Sequence[OutputPart], usual: "Errors | None" = None) -> None:
        self.names = names
        self.parts: list[PartErrors] = [
            PartErrors(part, usual=usual.parts[at] if usual else None) for at, part in enumerate(parts)
        ]
        self._by_output = np.zeros((len(names), 2))

    def add(self, expected: Sequence[Array], actual: Sequence[Array]) -> None:
        if (theirs := [x.shape for x in expected]) != (ours := [x.shape for x in actual]):
            raise ArmpipeError(
                f"the model gives outputs of shapes {theirs} and the build {ours}; it is another model's"
            )
        self._by_output += list(map(powers, expected, actual))
        for each in self.parts:
            each.add(expected[each.part.output], actual[each.part.output])

    def by_sample(self) -> list[float]:
        """Each one's worst part. A sample that is nearly silent is judged as if it were of the usual size."""
        signal, noise = np.array([each.powers for each in self._measured()]).T
        signal = np.maximum(signal, np.median(signal, 0))
        return [round(min(map(decibels, *row)), 1) for row in zip(signal.tolist(), noise.tolist(), strict=True)]

    def _measured(self) -> list[PartErrors]:
        """The number of a class is no quantity, so its SQNR counts only where there is nothing else."""
        return [each for each in self.parts if each.part.purpose is not Purpose.CLASSES] or self.parts

    def figures(self, sample_names: Sequence[str]) -> Figures:
        worst, by_sample = min(self._measured(), key=lambda each: each.sqnr_db), self.by_sample()
        lowest = round(worst.sqnr_db, 1)
        figures: Figures = {
            "sqnr_db": lowest,
            "by_output": [round(decibels(*total), 1) for total in self._by_output.tolist()],
            "worst_sample": {"name": sample_names[int(np.argmin(by_sample))], "sqnr_db": min(by_sample)},
            "worst_part": {"name": worst.part.name(self.names), "sqnr_db": lowest} if len(self.parts) > 1 else None,
            "uncertainty_db": round(worst.uncertainty_db, 1),
        }
        if kept := [each.expected_agreement for each in self.parts if each.part.is_decisive]:
            figures["decisions"] = round(min(kept), 4)
        return figures


def is_right(part: OutputPart, output: Array, label: int, sample: str) -> bool:
    """Whether one sample's first output picks the class of its label."""
    is_choice = part.purpose is Purpose.CLASSES
    rows = output.reshape(1, -1) if max(output.shape, default=1) == output.size else None
    if rows is None or (is_choice and rows.size > 1):
        raise ArmpipeError(
            f"top-1 needs one score for each class, and the first output has shape {list(output.shape)}; "
            "leave out the labels, or give a metric of your own"
        )
    if not is_choice and not 0 <= label < (count := max(rows.size, 2)):
        raise ArmpipeError(f"sample {sample} has the label {label}, but the model's classes are 0 to {count - 1}")
    return bool(part.decisions(rows)[0] == label)

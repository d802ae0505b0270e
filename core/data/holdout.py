"""A compile's samples, and picking some of them."""

import hashlib
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ..ir.dtypes import Array
from .arrays import Samples, starts_of

_LOUD = 8.0  # Times the peak of all but a few samples, which costs those three bits.


@dataclass(frozen=True)
class Data:
    """A compile's samples."""

    samples: Samples
    is_random: bool = False
    labels: Sequence[int] | None = None
    name: Callable[[int], str] = str  # Of the sample at an index.

    @property
    def starts(self) -> tuple[int, ...]:
        """The index of the first sample of each recording or sequence."""
        return starts_of(self.samples)

    @property
    def recordings(self) -> list[range]:
        return [range(*ends) for ends in pairwise((*self.starts, len(self)))]

    def __len__(self) -> int:
        return len(self.samples[0]) if self.samples else 1

    def __bool__(self) -> bool:
        return True


def spread(indices: Sequence[int], count: int) -> list[int]:
    """So many of them, evenly apart and with the last."""
    count = min(count, len(indices))
    return [indices[(step + 1) * len(indices) // count - 1] for step in range(count)]


def peaks(columns: Samples, count: int) -> Array:
    """[samples, real inputs]"""
    found = [np.abs(_ends(column)).max(1) for column in columns if column.dtype.kind == "f"]
    return np.array(found, np.float64).reshape(-1, count).T


def distinct(columns: Samples) -> list[int]:
    """The first of each set of equal samples."""
    digests = [hashlib.sha256(b"".join(x.tobytes() for x in sample)).digest() for sample in zip(*columns, strict=True)]
    return sorted({digest: index for index, digest in reversed(list(enumerate(digests)))}.values()) or [0]


def loud_samples(data: Data, input_names: Sequence[str]) -> list[str]:
    """A notice for each input in which a few samples are far louder than all others."""
    notices = []
    for name, column in zip(input_names, data.samples, strict=True):
        if column.dtype.kind != "f" or len(column) < 3:
            continue
        peaks = np.abs(_ends(column)).max(1)
        order, few = np.argsort(-peaks), max(len(peaks) // 10, 1)
        steps = peaks[order[:few]] / np.maximum(peaks[order[1 : few + 1]], 1e-30)
        if steps.max() > _LOUD and peaks[order[count := int(steps.argmax()) + 1]]:
            which = ", ".join(data.name(int(index)) for index in order[: min(count, 3)]) + " and more" * (count > 3)
            notices.append(
                f"in the input {name}, calibration sample {which} is {steps.max():.0f} times as loud as any other, and "
                "sets the scales for all. Remove it if it is a mistake"
            )
    return notices


def _ends(column: Array) -> Array:
    rows = column.reshape(len(column), -1)
    return np.array([rows.min(1), rows.max(1)], np.float64).T


def taken(column: Array, indices: Sequence[int]) -> Array:
    """Some rows, in a temporary file like the column, since there may be more than memory holds."""
    # Written, and only then mapped: a write through a map to a disk that is full ends the process with SIGBUS.
    with tempfile.TemporaryFile() as file:
        for index in indices:
            file.write(column[index].tobytes())
        file.flush()
        return np.memmap(file, column.dtype, "c", shape=(len(indices), *column.shape[1:]))

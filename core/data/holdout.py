"""Keeping some samples from calibration, so that the self-check meets data that nothing was fitted to."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..ir.dtypes import Array
from .arrays import Samples, starts_of

_SHARE = 8  # One in so many is held out.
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

    def __len__(self) -> int:
        return len(self.samples[0]) if self.samples else 1

    def __bool__(self) -> bool:
        return True


def spread(indices: Sequence[int], count: int) -> list[int]:
    """So many of them, evenly apart and with the last."""
    count = min(count, len(indices))
    return [indices[(step + 1) * len(indices) // count - 1] for step in range(count)]


def held_out(data: Data, most: int) -> list[int]:
    """Never the sample with an input's lowest or highest value, which may be there to set its range."""
    ends = [_ends(column) for column in data.samples if column.dtype.kind == "f"]
    kept = {int(np.abs(each).max(1).argmax()) for each in ends}
    if len(data) >= _SHARE:
        kept |= {int(index) for each in ends for index in (each[:, 0].argmin(), each[:, 1].argmax())}
    others = [index for index in range(len(data)) if index not in kept]
    return spread(others, min(max(len(data) // _SHARE, 1), most, len(data) - 1))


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
                "sets the scales for all. Remove it if it is a mistake; if not, --activations int16 has room for both"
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

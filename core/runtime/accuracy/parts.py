"""The parts of an output that are unlike in size, such as boxes in pixels beside their scores.

The large part sets a scale that can erase the small one, and hides that in the SQNR of the whole.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...ir.dtypes import Array

_UNLIKE = 8.0  # In amplitude, which is three bits.
_ALWAYS = 3.0  # By which they differ in every sample. Otherwise it is the data that is quiet there, not the part.
_DEAD = 1e-6  # Of the output's peak: float32's own rounding, as in the channels that training has switched off.
_NAMED_RUNS = 3


@dataclass(frozen=True)
class Part:
    output: int
    axis: int
    indices: tuple[int, ...]

    def of(self, outputs: Sequence[Array]) -> Array:
        """From one sample."""
        return outputs[self.output].take(self.indices, self.axis)

    def name(self, output_names: Sequence[str]) -> str:
        runs = np.split(self.indices, np.flatnonzero(np.diff(self.indices) != 1) + 1)
        texts = [f"{run[0]}:{run[-1] + 1}" for run in runs[:_NAMED_RUNS]] + ["..."] * (len(runs) > _NAMED_RUNS)
        return f"{output_names[self.output]}[{':, ' * self.axis}{' and '.join(texts)}]"


def find_parts(outputs: Sequence[Array]) -> list[Part]:
    """From the float model's outputs, stacked over samples."""
    parts = []
    for index, column in enumerate(outputs):
        values = np.nan_to_num(column.astype(np.float64), posinf=0, neginf=0)
        if column.dtype.kind != "f" or 0 <= values.min() <= values.max() <= 1:  # A small probability is only small.
            continue
        for axis, size in enumerate(column.shape[1:]):
            lines = np.moveaxis(values, axis + 1, 1).reshape(len(values), size, -1)
            is_alive = (lines != 0).mean((0, 2)) > 0.5  # A unit that a ReLU mostly holds at zero is no part either.
            is_alive &= np.abs(lines).max((0, 2)) > _DEAD * np.abs(values).max()
            groups = _groups(np.square(lines).mean(2), np.flatnonzero(is_alive)) if lines[:, 0].size > 2 else []
            parts += [Part(index, axis, tuple(sorted(group.tolist()))) for group in groups if len(groups) > 1]
    return parts


def _groups(power: Array, members: Array) -> list[Array]:
    """Split by the logarithm of power, [samples, indices], where that leaves least variance (Otsu's method)."""
    if len(members) < 2:
        return [members]
    members = members[np.argsort(power[:, members].mean(0))]
    levels, counts = np.log(power[:, members].mean(0) + 1e-300) / 2, np.arange(1, len(members))
    below = levels.cumsum()[:-1]
    gaps = (levels.sum() - below) / counts[::-1] - below / counts
    cut = int(np.argmax(gaps**2 * counts * counts[::-1]))
    small, large = members[: cut + 1], members[cut + 1 :]
    is_steady = np.mean(power[:, small].mean(1) * _ALWAYS**2 <= power[:, large].mean(1)) >= 0.8
    if gaps[cut] < np.log(_UNLIKE) or not is_steady:
        return [members]
    return [*_groups(power, small), *_groups(power, large)]

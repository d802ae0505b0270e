"""What kind of signal an input holds, told from the grid that its values lie on."""

import numpy as np

from ..ir.dtypes import Array

PCM, PIXELS = 2.0**-15, 1 / 255

_MOST_VALUES = 1 << 20
_SHORTEST_SOUND = 64  # Samples.


def grid_of(column: Array) -> float | None:
    """The step of whole numbers, of 8-bit pixels or of 16-bit sound, if every sample has one of them."""
    if column.dtype.kind != "f" or not column.size:
        return None
    values = np.asarray(column[:: max(column.size // _MOST_VALUES, 1)], np.float64)
    for step, largest in ((1.0, 2.0**15), (PIXELS, 1), (PCM, 1)):
        if 0 < np.abs(values).max() <= largest and np.abs(values / step - np.rint(values / step)).max() < 1e-4:
            return step
    return None


def is_waveform(column: Array) -> bool:
    """16-bit sound as fractions or as whole numbers, with more than 8 bits in use."""
    if max(column.shape[1:], default=0) < _SHORTEST_SOUND or (step := grid_of(column)) not in (1.0, PCM):
        return False
    values = np.asarray(column[:: max(column.size // _MOST_VALUES, 1)], np.float64)
    return bool(abs(values.mean()) < 0.2 * values.std() and np.ptp(values) > 255 * step)

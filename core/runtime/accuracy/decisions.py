"""How many of a classifier's decisions a build keeps.

Of a few dozen samples only one or two lie near a boundary, so a count of changed decisions is mostly chance. Instead
the errors that the build makes in the gaps between the largest scores are laid on the gaps of many more samples.
"""

import numpy as np

from ...ir.dtypes import Array

_RIVALS = 4  # The classes behind the first that may overtake it.
_MOST_ROWS = 1024


def expected_agreement(expected: Array, actual: Array, others: Array) -> float:
    """The share of decisions that stay. `others` are the float model's scores for more samples."""
    expected, actual, others = (_rows(scores) for scores in (expected, actual, others))
    if others.min() >= 0 and np.allclose(others.sum(1), 1, atol=1e-3):  # The error of a probability depends on it.
        return float(np.mean(expected.argmax(1) == actual.argmax(1)))
    errors, gaps = _gaps(actual - expected, expected), _gaps(others, others)
    return float(np.mean([(gaps[:, None] + sign * errors >= 0).all(2).mean() for sign in (1, -1)]))


def _rows(scores: Array) -> Array:
    rows = scores.reshape(-1, scores.shape[-1])
    return rows[:: -(-len(rows) // _MOST_ROWS)].astype(np.float64)


def _gaps(scores: Array, ranked_by: Array) -> Array:
    top = np.take_along_axis(scores, np.argsort(-ranked_by)[:, : 1 + _RIVALS], 1)
    gaps: Array = top[:, :1] - top[:, 1:]
    return gaps

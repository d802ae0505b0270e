"""The order of the largest logits. An offset or a long tail can give logits a good SQNR while that order is lost."""

from typing import TYPE_CHECKING, TypeVar

import numpy as np

from ...ir.dtypes import Array

if TYPE_CHECKING:
    from torch import Tensor

Logits = TypeVar("Logits", Array, "Tensor")

_TOP = 5
FEWEST_CLASSES = 32  # Of fewer, the top few are most of the output, and its SQNR says as much.
# Measured on the SQNR of the gaps. At 8 dB the best two swap in about one row of five, which is as poor as 15 dB.
AS_SQNR_DB = 7.0


def gaps(logits: Logits, ranked_by: Array) -> Logits:
    """In each row, the logits that are largest in `ranked_by`, less their mean."""
    largest: Array = np.argsort(-ranked_by)[..., :_TOP]
    top = logits[(*np.indices(largest.shape, sparse=True)[:-1], largest)]
    centred: Logits = top - top.mean(-1)[..., None]
    return centred


def both_gaps(expected: Array, actual: Array) -> tuple[Array, Array]:
    return gaps(expected.astype(np.float64), expected), gaps(actual.astype(np.float64), expected)

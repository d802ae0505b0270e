"""Element types."""

from enum import Enum
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class DType(Enum):
    """An element type, valued by its NumPy name. The last three occur in PyTorch but not in TOSA."""

    BOOL = "bool"
    INT4 = "int4"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT48 = "int48"
    FP16 = "float16"
    BF16 = "bfloat16"
    FP32 = "float32"
    UINT8 = "uint8"
    INT64 = "int64"
    FP64 = "float64"

    def __str__(self) -> str:
        return self.value

    @cached_property
    def is_float(self) -> bool:
        return "float" in self.value

    @cached_property
    def is_integer(self) -> bool:
        return "int" in self.value

    @cached_property
    def bits(self) -> int:
        return {DType.INT4: 4, DType.INT48: 48}.get(self) or 8 * self.numpy.itemsize

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        """The NumPy type that holds it."""
        stored = {"int4": np.int8, "int48": np.int64, "bfloat16": ml_dtypes.bfloat16}
        return np.dtype(stored.get(self.value, self.value))

    @cached_property
    def limits(self) -> tuple[float, float]:
        """Its lowest and highest finite value."""
        if self.is_float:
            largest = float(ml_dtypes.finfo(self.numpy).max)
            return -largest, largest
        if self in (DType.BOOL, DType.UINT8):
            return 0, 1 if self is DType.BOOL else 255
        return -(1 << (self.bits - 1)), (1 << (self.bits - 1)) - 1

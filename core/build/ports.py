"""The tensors at the edge of a partition, and converting the model's values to and from them."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from ..ir.dtypes import Array, DType


@dataclass(frozen=True)
class Port:
    """A tensor as TOSA and firmware see it: value = (element - zero_point) * scale, if it has a scale."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    scale: float | None
    zero_point: int | None
    model_dtype: DType  # Its type in PyTorch.

    def encode(self, values: Array) -> Array:
        if self.scale is not None:
            values = (np.rint(np.nan_to_num(values.astype(np.float32) / self.scale)) + self.zero_point).clip(
                *self.dtype.limits
            )
        return np.asarray(values).astype(self.dtype.numpy, order="C")

    def decode(self, elements: Array) -> Array:
        values = np.frombuffer(elements.tobytes(), self.dtype.numpy).reshape(self.shape)
        if self.scale is not None:
            values = (values.astype(np.float64) - (self.zero_point or 0)) * self.scale
        return np.array(values, self.model_dtype.numpy)

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {
            "shape": list(self.shape),
            "dtype": str(self.dtype),
            "model_dtype": str(self.model_dtype),
        }

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "Port":
        dtype, model_dtype = DType(entry["dtype"]), DType(entry["model_dtype"])
        return cls(entry["name"], tuple(entry["shape"]), dtype, entry["scale"], entry["zero_point"], model_dtype)

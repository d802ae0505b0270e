"""A TFLite file as plain records."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from armpipe import api


@dataclass(frozen=True)
class FileTensor:
    name: str
    shape: tuple[int, ...]
    dynamic: tuple[bool, ...]
    dtype: api.DType | None  # None for a handle to a variable.
    value: api.Array | None
    scale: api.Array | None  # float32: one, or one for each index along `axis`.
    zero_point: api.Array
    axis: int
    is_variable: bool

    @property
    def is_unsigned(self) -> bool:
        """Such codes are held as int8, less 128, which changes no result."""
        return self.scale is not None and self.dtype is api.DType.UINT8

    @property
    def held_as(self) -> api.DType:
        if self.dtype is None:
            raise api.ArmpipeError(f"the tensor {self.name} has a type that TOSA lacks")
        return api.DType.INT8 if self.is_unsigned else self.dtype

    @property
    def held_zero_point(self) -> api.Array:
        return self.zero_point - 128 * self.is_unsigned


@dataclass(frozen=True)
class FileOperator:
    op: str
    inputs: tuple[int, ...]  # Tensors, by their index. An input that is left out is -1.
    outputs: tuple[int, ...]
    options: dict[str, Any]
    is_custom: bool


@dataclass(frozen=True)
class Subgraph:
    tensors: list[FileTensor]
    operations: list[FileOperator]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Codes:
    """A quantised tensor, or the form of one that is still to be made."""

    node: api.Node
    scales: api.Array
    zero_points: api.Array

    @property
    def scale(self) -> np.float32:
        return np.float32(self.scales.item())

    @property
    def zero_point(self) -> int:
        return int(self.zero_points.flat[0])

    @property
    def dtype(self) -> api.DType:
        return self.node.dtype

    def code_of(self, value: float) -> int:
        """With halves away from zero, as TFLite rounds."""
        steps = float(np.float32(np.clip(value, -1e30, 1e30)) / self.scale) if np.isfinite(value) else value
        return int(np.clip(np.trunc(steps + np.copysign(0.5, steps)) + self.zero_point, *self.dtype.limits))

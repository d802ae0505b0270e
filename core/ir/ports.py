"""The tensors at the edge of a partition, and converting the model's values to and from them."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .dtypes import Array, DType


@dataclass(frozen=True)
class Channels:
    """The model's value = the port's value * gain + centre, by its index along one of the model's axes."""

    axis: int
    gains: tuple[float, ...]
    centres: tuple[float, ...]

    def broadcast(self, rank: int) -> tuple[Array, Array]:
        shape = (-1, *(1,) * (rank - self.axis - 1))
        return np.reshape(self.gains, shape), np.reshape(self.centres, shape)

    def normalised(self, values: Array) -> Array:
        gains, centres = self.broadcast(values.ndim)
        return np.asarray((values - centres) / gains, np.float32)

    def restored(self, values: Array) -> Array:
        gains, centres = self.broadcast(values.ndim)
        return np.asarray(values * gains + centres, np.float32)


@dataclass(frozen=True)
class Port:
    """A tensor as TOSA and firmware see it: value = (element - zero_point) * scale, if it has a scale."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    scale: float | None
    zero_point: int | None
    model_dtype: DType  # Its type in PyTorch.
    axes: tuple[int, ...] | None = None  # The port is the model's tensor permuted by these.
    channels: Channels | None = None  # Where each channel has a scale of its own.
    ties_away: bool = False  # Whether a value halfway between two codes rounds away from zero, as a file may say.
    # The scale and zero point that a quantised file states for a port which it takes or gives as integers.
    coding: tuple[float, int] | None = field(default=None, compare=False)

    @property
    def model_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self._inverse)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.numpy.itemsize

    @property
    def c_type(self) -> str:
        """That of an element in a `Routine`. C99 has none for half floats."""
        return {DType.BOOL: "bool", DType.FP32: "float", DType.FP64: "double"}.get(self.dtype, f"{self.dtype}_t")

    @property
    def _inverse(self) -> list[int]:
        return [self.axes.index(axis) if self.axes else axis for axis in range(len(self.shape))]

    def encode(self, values: Array) -> Array:
        """The port's elements for one of the model's tensors."""
        values = self.channels.normalised(values) if self.channels else values
        if self.scale is not None:
            with np.errstate(over="ignore"):
                steps = np.nan_to_num(values.astype(np.float32) / self.scale)
            whole = np.trunc(steps + np.copysign(0.5, steps, dtype=np.float64)) if self.ties_away else np.rint(steps)
            values = (whole + self.zero_point).clip(*self.dtype.limits)
        elements = np.asarray(values).transpose(self.axes) if self.axes else np.asarray(values)
        return elements.astype(self.dtype.numpy, order="C")

    def decode(self, elements: Array) -> Array:
        """The model's tensor for the port's elements."""
        values = np.frombuffer(elements.tobytes(), self.dtype.numpy).reshape(self.shape).transpose(self._inverse)
        if self.scale is not None:
            values = (values.astype(np.float64) - (self.zero_point or 0)) * self.scale
        values = self.channels.restored(values) if self.channels else values
        # A half float cannot tell all codes apart, and state must come back to the code that it left.
        widened = self.scale is not None and self.model_dtype in (DType.FP16, DType.BF16)
        return np.array(values, np.float32 if widened else self.model_dtype.numpy, order="C")

    def to_json(self) -> dict[str, Any]:
        return (
            {
                "name": self.name,
                "shape": list(self.shape),
                "dtype": str(self.dtype),
                "scale": self.scale,
                "zero_point": self.zero_point,
                "model_dtype": str(self.model_dtype),
            }
            | ({"axes": list(self.axes)} if self.axes else {})
            | ({"ties_away": True} if self.ties_away else {})
            | ({"coding": {"scale": self.coding[0], "zero_point": self.coding[1]}} if self.coding else {})
            | (
                {
                    "channels": {
                        "axis": self.channels.axis,
                        "gains": list(self.channels.gains),
                        "centres": list(self.channels.centres),
                    }
                }
                if self.channels
                else {}
            )
        )

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "Port":
        dtype, model_dtype = DType(entry["dtype"]), DType(entry["model_dtype"])
        axes = tuple(entry["axes"]) if entry.get("axes") else None
        given = entry.get("channels")
        channels = Channels(given["axis"], tuple(given["gains"]), tuple(given["centres"])) if given else None
        return cls(
            entry["name"],
            tuple(entry["shape"]),
            dtype,
            entry["scale"],
            entry["zero_point"],
            model_dtype,
            axes,
            channels,
            bool(entry.get("ties_away")),
            (entry["coding"]["scale"], entry["coding"]["zero_point"]) if entry.get("coding") else None,
        )

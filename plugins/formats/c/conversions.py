"""The C that copies a tensor from one form to another."""

import math
from typing import Any

import numpy as np

from armpipe import api


def literal(value: Any) -> str:
    """A number in C. Only NumPy's float64 is a double."""
    if not isinstance(value, float | np.floating):
        return str(int(value))
    if not math.isfinite(value):
        return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
    if isinstance(value, np.float64):
        return str(value)
    with np.errstate(over="ignore"):
        narrow = np.float32(value)
    return f"{narrow!s}f" if np.isfinite(narrow) else literal(narrow)


def copy(source: api.Port, origin: str, target: api.Port, destination: str) -> str:
    """A statement, given a pointer to each of the two tensors."""
    is_coded_alike = (source.dtype, source.scale, source.zero_point) == (target.dtype, target.scale, target.zero_point)
    if is_coded_alike and source.axes == target.axes:
        return f"memcpy({destination}, {origin}, {target.nbytes});"
    value = f"{origin}[{position(source)}]"
    value = value if is_coded_alike else _encoded(target, _decoded(source, value))
    return f"for (int32_t i = 0; i < {math.prod(target.shape)}; i++) {destination}[{position(target)}] = {value};"


def position(port: api.Port) -> str:
    """Where element i of the model's tensor lies."""
    if not port.axes:
        return "i"
    shape = port.model_shape
    terms = (
        f"i / {math.prod(shape[axis + 1 :])} % {shape[axis]} * {math.prod(port.shape[at + 1 :])}"
        for at, axis in enumerate(port.axes)
        if shape[axis] > 1
    )
    return " + ".join(terms) or "0"


def _decoded(port: api.Port, element: str) -> str:
    if port.scale is None:
        return element
    return f"((float)({element} - ({port.zero_point})) * {literal(float(port.scale))})"


def _encoded(port: api.Port, value: str) -> str:
    if port.scale is not None:
        low, high = map(int, port.dtype.limits)
        value = f"quantise((float){value}, {literal(float(port.scale))}, {port.zero_point}, {low}, {high})"
    elif port.model_dtype is api.DType.BOOL:
        value = f"(bool){value}"
    return f"({port.c_type}){value}"

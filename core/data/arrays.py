"""Holding arrays against the shapes and types of a model's inputs."""

import math
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..errors import ArmpipeError
from ..ir.dtypes import Array, DType
from ..ir.graph import Shape

Signature = dict[str, tuple[Shape, DType]]
Samples = list[Array]  # One array an input, with the samples on its first axis.

_ELEMENTS_AT_ONCE = 1 << 20


class Sequences(list[Array]):
    """Samples that know where each recording or sequence begins."""

    starts: tuple[int, ...] = (0,)


class Start(list[Array]):
    """The inputs of a sample that begins a recording or a sequence. State is reset before it."""


def starts_of(columns: Samples) -> tuple[int, ...]:
    return columns.starts if isinstance(columns, Sequences) else (0,)


def one_by_one(columns: Samples, indices: Iterable[int] | None = None) -> Iterator[list[Array]]:
    """The inputs of these samples, or of all."""
    starts = set(starts_of(columns))
    for index in range(count_of(columns)) if indices is None else indices:
        yield (Start if index in starts else list)(column[index, ...] for column in columns)


def stored_as(dtype: DType) -> np.dtype[Any]:
    """The type that files hold a model's tensor in."""
    return (DType.FP32 if dtype is DType.BF16 else dtype).numpy


def is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def as_array(values: Any, where: str) -> Array:
    try:
        if hasattr(values, "detach"):
            values = values.detach().cpu()
            values = (values.float() if "bfloat16" in str(values.dtype) else values).numpy()
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ArmpipeError(f"{where} is no plain array of numbers: {error}") from None
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def stacked(values: Sequence[Any], signature: Signature, where: str, first: int) -> Samples:
    """Each input's samples on a first axis. A mapped file stays on its disk."""
    columns = []
    for value, (name, (shape, dtype)) in zip(values, signature.items(), strict=True):
        array = as_array(value, f"{where}, sample {first}: input {name}")
        is_joined = bool(shape) and array.ndim == len(shape) and array.shape[1:] == shape[1:]
        if shape not in (array.shape, array.shape[1:]) and not (is_joined and len(array) % shape[0] == 0):
            raise ArmpipeError(
                f"{where}, sample {first}: input {name} has shape {list(array.shape)}; "
                f"expected samples of {list(shape)} stacked on a new first axis"
            )
        if array.dtype.kind not in ("f" if dtype.is_float else "iub"):
            raise ArmpipeError(f"{where}, sample {first}: input {name} is {array.dtype}, but the model takes {dtype}")
        columns.append(array.reshape(-1, *shape))
    if len(lengths := {len(column) for column in columns}) > 1:
        raise ArmpipeError(f"{where}: the inputs have different numbers of samples: {sorted(lengths)}")
    return columns


def converted(
    columns: Samples, signature: Signature, where: str, first: int, finite: Container[str]
) -> Iterator[Samples]:
    """The samples in the model's types, a few at a time. The inputs named in `finite` may hold no NaN or infinity."""
    step = max(1, _ELEMENTS_AT_ONCE // max(1, sum(math.prod(shape) for shape, _ in signature.values())))
    for start in range(0, count_of(columns), step):
        yield [
            _converted(column[start : start + step], name, dtype, where, first + start, name in finite)
            for column, (name, (_, dtype)) in zip(columns, signature.items(), strict=True)
        ]


def count_of(columns: Samples) -> int:
    return len(columns[0]) if columns else 1


def _converted(array: Array, name: str, dtype: DType, where: str, first: int, finite: bool) -> Array:
    with np.errstate(over="ignore"):
        result = np.array(array, stored_as(dtype), order="C")
    if dtype.is_float:
        bad = ~np.isfinite(result) & finite
        complaint = (
            "holds NaN or infinity, for which a quantised input has no code. "
            "Replace them first, as with numpy.nan_to_num, and do the same in firmware"
        )
    else:
        narrowed = DType.INT32 if dtype is DType.INT64 else dtype
        bad, complaint = array.astype(narrowed.numpy) != array, f"has values that do not fit {narrowed}"
    if bad.any():
        raise ArmpipeError(f"{where}, sample {first + np.argwhere(bad)[0][0]}: input {name} {complaint}")
    return result

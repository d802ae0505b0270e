"""Sample inputs, for calibration and for `run`, stacked in one array for each input."""

import io
import tempfile
import zipfile
from collections.abc import Container, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from ..config.preprocessing import Preprocessing
from ..ir.dtypes import Array
from .arrays import Samples, Sequences, Signature, Start, count_of, one_by_one, stored_as
from .dataset import Dataset, Sample, open_data

__all__ = [
    "Dataset",
    "Preprocessing",
    "Sample",
    "Samples",
    "Signature",
    "Start",
    "npz_bytes",
    "one_by_one",
    "open_data",
    "random",
    "read",
    "spooled",
    "stored_as",
]

_RANDOM_SAMPLES = 32


def read(
    source: Any,
    signature: Signature,
    *,
    finite: bool | Container[str] = True,
    preprocessing: Preprocessing | None = None,
) -> Sequences:
    """Check and stack the samples of a file, a folder, an array, a dict or an iterable of any of them.

    `finite` says whether NaN and infinity are refused, or in which inputs.
    """
    dataset = Dataset(source, signature, finite, preprocessing or Preprocessing())
    return spooled(dataset.chunks(), signature)


def spooled(chunks: Iterable[tuple[Samples, Iterable[int]]], signature: Signature) -> Sequences:
    """Samples, given a few at a time with those that start a sequence. A temporary file holds them, not memory."""
    count, starts = 0, [0]
    with ExitStack() as stack:
        spools = [stack.enter_context(tempfile.TemporaryFile()) for _ in signature]
        for chunk, own in chunks:
            for spool, column in zip(spools, chunk, strict=True):
                spool.write(column.tobytes())
                spool.flush()
            starts += [count + start for start in own if count + start]
            count += count_of(chunk)
        result = Sequences(
            np.memmap(spool, stored_as(dtype), "r", shape=(count, *shape))
            for spool, (shape, dtype) in zip(spools, signature.values(), strict=True)
        )
    result.starts = tuple(starts)
    return result


def random(signature: Signature, coded: Container[str] = ()) -> Samples:
    """Seeded noise: normal for floats, any code for `coded` inputs, and else 0 or 1, which suits any index."""
    generator = np.random.default_rng(0)
    columns = []
    for name, (shape, dtype) in signature.items():
        (low, high), size = map(int, dtype.limits) if name in coded else (0, 1), (_RANDOM_SAMPLES, *shape)
        values = generator.normal(0, 1, size) if dtype.is_float else generator.integers(low, high + 1, size)
        columns.append(values.astype(stored_as(dtype)))
    return columns


def npz_bytes(arrays: Mapping[str, Array]) -> bytes:
    """An .npz file. `numpy.savez` takes names as keywords, and so cannot store an array called "file"."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    return buffer.getvalue()

"""Sample inputs, for calibration and for `run`, from the forms that people have them in."""

import io
import os
import re
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from .. import limits
from ..errors import ArmpipeError
from ..ir.dtypes import Array, DType
from ..ir.graph import Shape

Signature = dict[str, tuple[Shape, DType]]
Samples = list[Array]  # One array an input, with the samples on its first axis.

_RANDOM_SAMPLES = 32
_DAMAGE = (
    *(OSError, ValueError, EOFError, RuntimeError, OverflowError, SyntaxError, TypeError),
    *(zipfile.BadZipFile, zlib.error, tokenize.TokenError),
)
_CAUSES = {  # For NumPy's words.
    "bject": "it holds Python objects, or is of another format",
    "got b'PK": "it is cut short",
    "magic string is not": "it is of another format",
    "EOF": "it is empty or cut short",
    "mmap length": "it is cut short",
}


def read(source: Any, signature: Signature, *, finite: bool = True) -> Samples:
    """Check and stack the samples of a file, a folder, an array, a dict or an iterable of any of them.

    They are read once and kept in a temporary file, so there may be more than memory holds.
    """
    count = 0
    with ExitStack() as stack:
        spools = [stack.enter_context(tempfile.TemporaryFile()) for _ in signature]
        for where, item in _items(source, signature):
            columns = [
                _checked(values, name, *signature[name], where, count, finite)
                for name, values in zip(signature, _by_input(item, signature, where), strict=True)
            ]
            if len(lengths := {len(column) for column in columns}) > 1:
                raise ArmpipeError(f"{where}: the inputs have different numbers of samples: {sorted(lengths)}")
            for spool, column in zip(spools, columns, strict=True):
                spool.write(column.tobytes())
                spool.flush()
            count += max(lengths, default=1)
        if not count:
            raise ArmpipeError(f"{source if _is_path(source) else 'the data'} holds no samples")
        return [
            np.memmap(spool, stored_as(dtype), "r", shape=(count, *shape))
            for spool, (shape, dtype) in zip(spools, signature.values(), strict=True)
        ]


def random(signature: Signature) -> Samples:
    """Seeded noise: normal for floats, and 0 or 1 for the rest, which any index or mask can take."""
    generator = np.random.default_rng(0)
    return [
        (generator.normal if dtype.is_float else generator.integers)(
            0, 1 if dtype.is_float else 2, (_RANDOM_SAMPLES, *shape)
        ).astype(stored_as(dtype))
        for shape, dtype in signature.values()
    ]


def stored_as(dtype: DType) -> np.dtype[Any]:
    """The type that files hold a model's tensor in."""
    return (DType.FP32 if dtype is DType.BF16 else dtype).numpy


def npz_bytes(arrays: Mapping[str, Array]) -> bytes:
    """An .npz file. `numpy.savez` takes names as keywords, and so cannot store an array called "file"."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    return buffer.getvalue()


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _is_array(source: Any) -> bool:
    return hasattr(source, "shape") and hasattr(source, "dtype")


def _items(source: Any, signature: Signature) -> Iterator[tuple[str, Any]]:
    """Each part of the data that has a value for every input, and what to call it in a message."""
    if _is_path(source):
        path = Path(source)
        files = [path]
        if path.is_dir():
            found = [file for file in path.iterdir() if file.suffix.lower() in (".npy", ".npz")]
            files = sorted(
                (file for file in found if not file.name.startswith(".")), key=lambda file: _natural(file.name)
            )
        yield from ((str(file), _load(file)) for file in files)
    elif _is_array(source) or isinstance(source, Mapping) or _is_one_per_input(source, signature):
        yield "the data", source
    elif isinstance(source, Iterable):
        for item in source:
            yield from _items(item, signature) if _is_path(item) else [("the data", item)]
    else:
        raise ArmpipeError(f"expected a file, an array or an iterable of samples, not {type(source).__name__}")


def _is_one_per_input(source: Any, signature: Signature) -> bool:
    return isinstance(source, tuple | list) and len(source) == len(signature) and all(map(_is_array, source))


def _natural(name: str) -> list[Any]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def _load(path: Path) -> Any:
    try:
        if not zipfile.is_zipfile(path):
            return np.lib.format.open_memmap(path, "r")  # type: ignore[no-untyped-call]
        with zipfile.ZipFile(path) as archive:
            limits.NPZ_FILE.check(path, sum(member.file_size for member in archive.infolist()))
            return {name.removesuffix(".npy"): _member(archive, name) for name in archive.namelist()}
    except FileNotFoundError:
        raise ArmpipeError(f"{path}: no such file") from None
    except _DAMAGE as error:
        cause = next((cause for sign, cause in _CAUSES.items() if sign in str(error)), str(error))
        raise ArmpipeError(f"{path} is no .npz or .npy file of numbers ({cause}); write it with numpy.savez") from None


def _member(archive: zipfile.ZipFile, name: str) -> Any:
    with archive.open(name) as file:
        try:
            return np.lib.format.read_array(file, allow_pickle=False)  # type: ignore[no-untyped-call]
        except MemoryError:  # The archive's own size has been checked.
            raise ValueError(f"the header of {name} claims more than it holds") from None


def _by_input(item: Any, signature: Signature, where: str) -> list[Any]:
    names = list(signature)
    if isinstance(item, Mapping):
        if signature.keys() <= item.keys():
            return [item[name] for name in names]
        if len(item) != len(names) or not signature.keys().isdisjoint(item):
            raise ArmpipeError(f"{where} has the arrays {list(item)}, but the model's inputs are {names}")
        keys = sorted(item, key=_natural) if all(str(key).startswith("arr_") for key in item) else list(item)
        return [item[key] for key in keys]
    values = list(item) if isinstance(item, tuple | list) else [item]
    if values and isinstance(values[0], Mapping):
        return _by_input(values[0], signature, where)
    if len(values) < len(names):
        raise ArmpipeError(f"{where} has {len(values)} arrays for a sample, but the model's inputs are {names}")
    return values[: len(names)]  # A DataLoader's labels follow its inputs.


def _checked(values: Any, name: str, shape: Shape, dtype: DType, where: str, first: int, finite: bool) -> Array:
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = (values.float() if "bfloat16" in str(values.dtype) else values).numpy()
    array = np.asarray(values)
    batched = bool(shape) and array.shape[1:] == shape[1:] and array.ndim == len(shape) and len(array) % shape[0] == 0
    if array.shape[1:] != shape and array.shape != shape and not batched:
        raise ArmpipeError(
            f"{where}, sample {first}: input {name} has shape {list(array.shape)}; "
            f"expected samples of {list(shape)} stacked on a new first axis"
        )
    if array.dtype.kind not in ("f" if dtype.is_float else "iub"):
        raise ArmpipeError(f"{where}, sample {first}: input {name} is {array.dtype}, but the model takes {dtype}")
    array = array.reshape(-1, *shape)
    with np.errstate(over="ignore"):
        converted = array.astype(stored_as(dtype), copy=False)
    if dtype.is_float:
        bad, complaint = ~np.isfinite(converted) & finite, "holds NaN or infinity"
    else:
        narrowed = DType.INT32 if dtype is DType.INT64 else dtype
        bad, complaint = array.astype(narrowed.numpy) != array, f"has values that do not fit {narrowed}"
    if bad.any():
        raise ArmpipeError(f"{where}, sample {first + np.argwhere(bad)[0][0]}: input {name} {complaint}")
    return converted

"""Files of arrays. None is unpickled, beyond what torch's `weights_only` reader allows."""

import pickle
import tokenize
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from ..config import limits
from ..errors import ArmpipeError

NUMPY, TORCH, SAFETENSORS = (".npy", ".npz"), (".pt", ".pth"), (".safetensors",)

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


def load(path: Path) -> Any:
    """An array, or arrays in dicts, lists and tuples."""
    if not path.exists():
        raise ArmpipeError(f"{path}: no such file")
    suffix = path.suffix.lower()
    return (_torch if suffix in TORCH else _safetensors if suffix in SAFETENSORS else _numpy)(path)


def _numpy(path: Path) -> Any:
    try:
        if not zipfile.is_zipfile(path):
            return np.lib.format.open_memmap(path, "r")  # type: ignore[no-untyped-call]
        with zipfile.ZipFile(path) as archive:
            limits.NPZ_FILE.check(path, sum(member.file_size for member in archive.infolist()))
            return {name.removesuffix(".npy"): _member(archive, name) for name in archive.namelist()}
    except _DAMAGE as error:
        cause = next((cause for sign, cause in _CAUSES.items() if sign in str(error)), str(error))
        remedy = "write it with numpy.savez"
        if path.suffix.lower() not in NUMPY:
            remedy += ", or give images, .wav, .csv, .pt or .safetensors files under those suffixes"
        raise ArmpipeError(f"{path} is no .npz or .npy file of numbers ({cause}); {remedy}") from None


def _member(archive: zipfile.ZipFile, name: str) -> Any:
    with archive.open(name) as file:
        try:
            return np.lib.format.read_array(file, allow_pickle=False)  # type: ignore[no-untyped-call]
        except MemoryError:  # The archive's own size has been checked.
            raise ValueError(f"the header of {name} claims more than it holds") from None


def _torch(path: Path) -> Any:
    import torch

    remedy = "write it with torch.save, from a tensor or from a list, tuple or dict of tensors"
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise ArmpipeError(f"{path} holds more than tensors, and loading it could run any code; {remedy}") from None
    except MemoryError:
        raise
    except Exception:  # The unpickler fails in as many ways as a file can be damaged.
        raise ArmpipeError(f"{path} is damaged, or no file of tensors; {remedy}") from None


def _safetensors(path: Path) -> Any:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    try:
        return load_file(path)
    except (SafetensorError, OSError, TypeError, AttributeError) as error:
        raise ArmpipeError(
            f"{path} is no .safetensors file of plain numbers ({error}); write it with safetensors.torch.save_file"
        ) from None

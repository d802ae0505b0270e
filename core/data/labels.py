"""The class of each sample."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from ..errors import ArmpipeError
from . import rows, tensors
from .arrays import as_array

_INDEX = re.compile(r"\+?(\d{1,9})(\.0*)?(e\+?0+)?|\d\.\d+e\+0\d", re.IGNORECASE | re.ASCII)


def numbered(names: Iterable[str]) -> dict[str, int]:
    """Each class's index: its place in sorted order, as in torchvision's ImageFolder, unless all are whole numbers."""
    names = sorted(set(names))
    if all(map(_is_index, names)):
        return {name: int(float(name)) for name in sorted(names, key=float)}
    return {name: index for index, name in enumerate(names)}


def of_column(path: Path, cells: Sequence[rows.Row]) -> tuple[list[int], tuple[str, ...]]:
    """The labels of a column of indices or of names, and the names."""
    names = [row[-1] for _, row in cells]
    if all(map(rows.is_name, names)):
        index = numbered(names)
        return [index[name] for name in names], tuple(index)
    return [_index(path, line, row[-1]) for line, row in cells], ()


def read(source: Any, files: Sequence[str]) -> list[int]:
    """Class indices in the order of the samples. `files` are the samples' names, if each is a file."""
    where = "the labels"
    if isinstance(source, str | os.PathLike):
        path, where = Path(source), os.fspath(source)
        if path.suffix.lower() in (*rows.SUFFIXES, ".txt"):
            return _text(path, files)
        source = tensors.load(path)
    if isinstance(source, Mapping):
        if len(source) != 1:
            raise ArmpipeError(f"{where} has the arrays {list(source)}; save the labels in a file of their own")
        (source,) = source.values()
    array = as_array(source if hasattr(source, "shape") or not isinstance(source, Iterable) else list(source), where)
    if array.ndim == 0 or array.size != len(array):
        raise ArmpipeError(
            f"{where} has shape {list(array.shape)}; give one class index for each sample, "
            "which for one-hot labels is labels.argmax(-1)"
        )
    for position, value in enumerate(array.ravel().tolist()):
        if not isinstance(value, int | float) or not 0 <= value < 2**31 or value % 1:
            raise ArmpipeError(f"{where}, sample {position}: {value!r} is no class index; those count from 0")
    return [int(value) for value in array.ravel()]


def beside(extras: Sequence[Any], count: int) -> list[int] | None:
    """The labels that follow a batch's inputs, as from a DataLoader, if that is what they are."""
    if len(extras) != 1 or not (isinstance(extras[0], int) or hasattr(extras[0], "dtype")):
        return None
    array = as_array(extras[0], "the labels")
    return np.ravel(array).tolist() if array.dtype.kind in "iu" and array.size == count else None


def _is_index(cell: str) -> bool:
    return bool(_INDEX.fullmatch(cell)) and float(cell).is_integer()


def _index(path: Path, line: int, cell: str) -> int:
    if not _is_index(cell):
        raise ArmpipeError(f"{path}, line {line}: {cell!r} is no class index; give whole numbers that count from 0")
    return int(float(cell))


def _text(path: Path, files: Sequence[str]) -> list[int]:
    """An index on each line, or a file's name and then its index."""
    table = [
        (line, cells[0].rsplit(None, 1) if len(cells) == 1 and path.suffix.lower() == ".txt" else cells)
        for line, cells in rows.rows_of(path)
    ]
    if table and (all(map(rows.is_name, table[0][1])) or not table[0][1][0]):
        table = table[1:]
    if table and all(_is_index(cells[0]) and rows.is_name(cells[-1]) for _, cells in table) and files:
        table = [(line, cells[::-1]) for line, cells in table]
    if not table:
        raise ArmpipeError(f"{path} holds no labels; give one class index on each line")
    if len(table) == 1 and all(map(_is_index, table[0][1])):
        return [_index(path, table[0][0], cell) for cell in table[0][1]]
    is_counted = all(cells[0] == str(position) for position, (_, cells) in enumerate(table))  # By pandas.
    for line, cells in table:
        if len(cells) != len(table[0][1]) or len(cells) > 1 + bool(files or is_counted):
            raise ArmpipeError(
                f"{path}, line {line} has {len(cells)} columns; give one class index on each line, "
                "or for a folder, a file's name and its class index, with no title and at most one row of names"
            )
    labels = [_index(path, line, cells[-1]) for line, cells in table]
    if len(table[0][1]) == 1 or (is_counted and not files):
        return labels
    return _by_file(path, [(cells[0], label) for (_, cells), label in zip(table, labels, strict=True)], files)


def _by_file(path: Path, listed: Sequence[tuple[str, int]], files: Sequence[str]) -> list[int]:
    known: dict[str, int] = {}
    for name, label in listed:
        if known.setdefault(str(PurePosixPath(name.replace("\\", "/"))), label) != label:
            raise ArmpipeError(f"{path} gives {name} two labels; keep one")
    labels = []
    for file in map(PurePosixPath, files):
        if not (name := next((name for name in (str(file), file.name, file.stem) if name in known), "")):
            raise ArmpipeError(f"{path} has no label for {file}; add a line for it, or remove the file")
        labels.append(known[name])
    return labels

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
_HEADINGS = ("label", "labels", "class", "classes", "category", "target", "name", "y")


def read(source: Any, files: Sequence[str], count: int | None) -> list[int] | list[str]:
    """Class indices or names, in the order of the samples. `files` are the samples' names, if each is a file."""
    where = "the labels"
    if isinstance(source, str | os.PathLike):
        path, where = Path(source), os.fspath(source)
        if path.suffix.lower() in (*rows.SUFFIXES, *rows.PLAIN):
            return of_column(path, _text(path, files, count))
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
    values = array.ravel().tolist()
    if values and all(isinstance(value, str) for value in values):
        return of_column(where, [(line, [value]) for line, value in enumerate(values, 1)])
    for position, value in enumerate(values):
        if not isinstance(value, int | float) or not 0 <= value < 2**31 or value % 1:
            raise ArmpipeError(f"{where}, sample {position}: {value!r} is no class index; those count from 0")
    return [int(value) for value in values]


def of_column(where: Path | str, cells: Sequence[rows.Row]) -> list[int] | list[str]:
    """The last cells of some rows, as indices or as names."""
    if all(rows.is_name(row[-1]) for _, row in cells):
        if damaged := [line for line, row in cells if "\ufffd" in row[-1]]:
            raise ArmpipeError(f"{where}, line {damaged[0]}: the class is not UTF-8 text; save it as CSV in UTF-8")
        return [row[-1] for _, row in cells]
    return [_index(where, line, row[-1]) for line, row in cells]


def beside(extras: Sequence[Any], count: int) -> list[int] | None:
    """The labels that follow a batch's inputs, as from a DataLoader, if that is what they are."""
    if len(extras) != 1 or not (isinstance(extras[0], int) or hasattr(extras[0], "dtype")):
        return None
    array = as_array(extras[0], "the labels")
    return np.ravel(array).tolist() if array.dtype.kind in "iu" and array.size == count else None


def is_index(cell: str) -> bool:
    return bool(_INDEX.fullmatch(cell)) and float(cell).is_integer()


def _index(where: Path | str, line: int, cell: str) -> int:
    if cell.lower() in ("false", "true"):
        return int(cell.lower() == "true")
    if not is_index(cell):
        raise ArmpipeError(
            f"{where}, line {line}: {cell!r} is no class index; give whole numbers that count from 0, or only names"
        )
    return int(float(cell))


def _text(path: Path, files: Sequence[str], count: int | None) -> list[rows.Row]:
    """The row of each sample. A line holds a label, or a file's name and then its label."""
    table = list(rows.rows_of(path))
    known = {name for file in files for name in _spellings(file)}
    if path.suffix.lower() in rows.PLAIN and all(len(cells) == 1 for _, cells in table):
        split = [(line, cells[0].rsplit(None, 1)) for line, cells in table]
        if any(len(cells) > 1 and known & {_as_posix(cell) for cell in cells} for _, cells in split):
            table = split
    if table and _is_heading(table, known, count):
        table = table[1:]
    if not table:
        raise ArmpipeError(f"{path} holds no labels; give one class on each line")
    if len(table) == 1 and all(map(is_index, table[0][1])):
        return [(table[0][0], [cell]) for cell in table[0][1]]
    is_counted = all(cells[0] == str(position) for position, (_, cells) in enumerate(table))  # By pandas.
    for line, cells in table:
        if len(cells) != len(table[0][1]) or len(cells) > 1 + bool(files or is_counted):
            raise ArmpipeError(
                f"{path}, line {line} has {len(cells)} columns; give one class on each line, "
                "or for a folder, a file's name and its class, with no title and at most one row of names"
            )
    if len(table[0][1]) == 1 or (is_counted and not files):
        return table
    if all(rows.is_name(cells[-1]) for _, cells in table) and any(_as_posix(cells[-1]) in known for _, cells in table):
        table = [(line, cells[::-1]) for line, cells in table]
    return _by_file(path, table, files)


def _is_heading(table: list[rows.Row], files: set[str], count: int | None) -> bool:
    (_, first), labels = table[0], [cells[-1] for _, cells in table[1:]]
    if not all(map(rows.is_name, first)):
        return not first[0]
    if len(first) > 1:
        return files.isdisjoint(map(_as_posix, first))
    if not any(map(rows.is_name, labels)):
        return True
    is_extra = len(set(labels)) < len(labels) == count  # Where each name stands once, they may be a list of classes.
    return first[0] not in labels and (first[0].lower() in _HEADINGS or is_extra)


def _as_posix(name: str) -> str:
    return str(PurePosixPath(name.replace("\\", "/")))


def _spellings(file: str) -> tuple[str, ...]:
    return file, PurePosixPath(file).name, PurePosixPath(file).stem


def _by_file(path: Path, table: Sequence[rows.Row], files: Sequence[str]) -> list[rows.Row]:
    known: dict[str, rows.Row] = {}
    for line, cells in table:
        if known.setdefault(_as_posix(cells[0]), (line, cells))[1][-1] != cells[-1]:
            raise ArmpipeError(f"{path} gives {cells[0]} two labels; keep one")
    found = []
    for file in files:
        if not (name := next((name for name in _spellings(file) if name in known), "")):
            raise ArmpipeError(f"{path} has no label for {file}; add a line for it, or remove the file")
        found.append(known[name])
    return found

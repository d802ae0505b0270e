"""Any source of data as a stream of parts, each of which has a value for every input."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np

from ..config.preprocessing import Preprocessing
from ..errors import ArmpipeError
from ..ir.dtypes import Array, DType
from ..ir.graph import Shape
from . import folders, rows, tensors
from .arrays import Signature, is_array
from .matching import by_input

SEQUENCE = "sequence"  # The array beside the inputs that says which sequence each sample is in.


@dataclass(frozen=True)
class SourcePart:
    """One sample or several."""

    values: Sequence[Any]
    where: str = "the data"  # What a message calls it.
    file: Path | None = None
    line: int | None = None
    extras: Sequence[Any] = ()
    sequence: Any = None  # What it is a part of: a file, or the user's mark for each sample. State lasts as long.


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def is_recording(file: Path) -> bool:
    return file.suffix.lower() in folders.IMAGES + folders.SOUNDS


def is_sound(file: Path) -> bool:
    return file.suffix.lower() in folders.SOUNDS


def is_table(file: Path) -> bool:
    return file.suffix.lower() in rows.SUFFIXES + rows.PLAIN


def is_whole(source: Any, signature: Signature) -> bool:
    """Whether this is all of the data in one part, and no sequence of parts."""
    is_listed = isinstance(source, tuple | list) and len(source) == len(signature) and all(map(is_array, source))
    return is_array(source) or isinstance(source, Mapping) or is_listed


def parts(source: Any, signature: Signature, how: Preprocessing) -> Iterator[SourcePart]:
    if is_whole(source, signature):
        yield _part(source, signature)
    elif is_path(source) or isinstance(source, Iterable):
        for are_paths, items in groupby([source] if is_path(source) else source, is_path):
            if are_paths:
                yield from of_files((file for item in items for file in _files(Path(item))), signature, how)
            else:
                yield from (_part(item, signature) for item in items)
    else:
        raise ArmpipeError(f"expected a file, an array or an iterable of samples, not {type(source).__name__}")


def of_files(files: Iterable[Path], signature: Signature, how: Preprocessing) -> Iterator[SourcePart]:
    for (are_recordings, are_tables), run in groupby(files, lambda file: (is_recording(file), is_table(file))):
        if are_recordings:
            yield from _recordings(run, signature, how)
        elif are_tables:
            yield from (part for table in rows.tables(run, signature, how) for part in _table(table, signature))
        else:
            yield from (part for file in run for part in _tensors(file, signature))


def column_names(source: Any, signature: Signature, how: Preprocessing) -> tuple[str, ...]:
    """The names of the columns that the model takes, if the data is CSV with a header."""
    first = _files(Path(source))[0] if is_path(source) else None
    return rows.Table(first, signature, how).names if first and is_table(first) else ()


def batch_of(file: Path, signature: Signature) -> int:
    """How many images or sounds make one sample."""
    if len(signature) != 1:
        raise ArmpipeError(
            f"{file} can fill one input, but the model's inputs are {list(signature)}; "
            "give an .npz file with an array for each"
        )
    ((shape, _),) = signature.values()
    return shape[0] if (len(shape) == 4 if file.suffix.lower() in folders.IMAGES else len(shape) > 2) else 1


def _files(path: Path) -> list[Path]:
    return folders.listed(path)[0] if path.is_dir() else [path]


def _part(item: Any, signature: Signature, where: str = "the data") -> SourcePart:
    marks = None
    if isinstance(item, Mapping) and SEQUENCE in item and SEQUENCE not in signature and len(item) > 1:
        marks, item = item[SEQUENCE], {key: value for key, value in item.items() if key != SEQUENCE}
    values, extras = by_input(item, signature, where)
    return SourcePart(values, where, extras=extras, sequence=marks)


def _tensors(file: Path, signature: Signature) -> Iterator[SourcePart]:
    content = tensors.load(file)
    # A tuple is the inputs and then their labels, as a TensorDataset holds them. A list is of samples.
    is_labelled = isinstance(content, tuple) and len(content) == len(signature) + 1 and all(map(is_array, content))
    is_labelled = is_labelled and content[-1].shape != content[0].shape
    is_one = is_labelled or is_whole(content, signature) or not isinstance(content, list | tuple)
    for item in [content] if is_one else content:
        yield replace(_part(item, signature, str(file)), file=file)


def _table(table: rows.Table, signature: Signature) -> Iterator[SourcePart]:
    file = table.path
    for group in _groups(iter(table), table.batch, f"the rows of {file}"):
        columns = zip(zip(*(values for _, values in group), strict=True), signature.values(), strict=True)
        values, line = [np.reshape(column, shape) for column, (shape, _) in columns], group[0][0]
        yield SourcePart(
            values, f"{file}, line {line}", file, line, sequence=file if len(table) > table.batch else None
        )


def _recordings(files: Iterable[Path], signature: Signature, how: Preprocessing) -> Iterator[SourcePart]:
    files = list(files)
    for group in _groups(iter(files), batch_of(files[0], signature), f"the files in {files[0].parent}"):
        ((name, (shape, dtype)),) = signature.items()
        values = np.reshape([_recording(file, name, shape, dtype, how, len(group)) for file in group], (-1, *shape))
        yield SourcePart([values], str(group[0]), group[0], sequence=group[0] if len(values) > 1 else None)


def _recording(file: Path, name: str, shape: Shape, dtype: DType, how: Preprocessing, batch: int) -> Array:
    if not is_sound(file):
        from . import pictures  # The decoders take time to import, and most commands need neither.

        return pictures.read(file, name, shape, dtype, how)
    from . import sound

    return sound.read(file, name, shape, dtype, how, may_cut=batch == 1)


def _groups(items: Iterator[Any], size: int, what: str) -> Iterator[list[Any]]:
    while group := list(islice(items, size)):
        if len(group) < size:
            raise ArmpipeError(
                f"the model takes batches of {size}, and {what} leave {len(group)} over; "
                f"give a multiple of {size}, or export the model with a batch of 1"
            )
        yield group

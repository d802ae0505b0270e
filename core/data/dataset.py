"""Named and labelled samples, one at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

from ..config.preprocessing import Preprocessing
from ..errors import ArmpipeError
from ..ir.dtypes import Array
from . import folders, labels, rows, sources, tensors
from .arrays import Samples, Signature, converted, count_of, stacked
from .sources import Part

_MOST_COUNTED = 1000  # Parts past the last label, for the message. An iterator need not end.


@dataclass(frozen=True)
class Sample:
    name: str  # Its file, its line or its index.
    inputs: list[Array]
    label: int | None


@dataclass
class Dataset:
    """It can be read again, unless its source is an iterator."""

    source: Any
    signature: Signature
    finite: bool
    preprocessing: Preprocessing
    count: int | None = None
    classes: tuple[str, ...] = ()
    _files: list[Path] | None = None
    _labels: list[int] | None = None
    _index: dict[str, int] = field(default_factory=dict)  # Of each subfolder's class.

    def __iter__(self) -> Iterator[Sample]:
        index = within = 0
        file = None
        parts = self._parts()
        for part, total, chunks in parts:
            if self._labels is not None and index + total > len(self._labels):
                counted = index + total + sum(rest for _, rest, _ in islice(parts, _MOST_COUNTED))
                self._miscounted(f"more than {counted}" if next(parts, None) else counted)
            within, file = within if part.file == file else 0, part.file
            own = iter(labels.beside(part.extras, total) or ())
            for chunk in chunks:
                for row in range(count_of(chunk)):
                    name = self._name(part, index, within if total > 1 or within else None)
                    yield Sample(name, [column[row, ...] for column in chunk], self._label(part, index, own))
                    index, within = index + 1, within + 1
        if self._labels is not None and index != len(self._labels):
            self._miscounted(index)

    def chunks(self) -> Iterator[Samples]:
        """The inputs alone, a few samples at a time."""
        return (chunk for _, _, chunks in self._parts() for chunk in chunks)

    def _parts(self) -> Iterator[tuple[Part, int, Iterator[Samples]]]:
        how, count = (self.signature, self.preprocessing), 0
        parts = sources.of_files(self._files, *how) if self._files else sources.parts(self.source, *how)
        for part in parts:
            columns = stacked(part.values, self.signature, part.where, count)
            yield part, count_of(columns), converted(columns, self.signature, part.where, count, self.finite)
            count += count_of(columns)
        if not count:
            raise ArmpipeError(f"{self._where} holds no samples")

    @property
    def _where(self) -> str:
        return str(self.source) if sources.is_path(self.source) else "the data"

    def _relative(self, file: Path) -> str:
        return file.relative_to(self.source).as_posix() if self._files and file != Path(self.source) else file.name

    def _name(self, part: Part, index: int, within: int | None) -> str:
        if part.file and part.line:
            return f"{self._relative(part.file)}:{part.line}"
        if not part.file or (self._files == [Path(self._where)] and not sources.is_recording(part.file)):
            return str(index)
        return self._relative(part.file) + ("" if within is None else f"[{within}]")

    def _label(self, part: Part, index: int, own: Iterator[int]) -> int | None:
        if self._labels is not None:
            return self._labels[index]
        if self._index and part.file:
            return self._index[part.file.relative_to(self.source).parts[0]]
        return next(own, None)

    def _miscounted(self, count: int | str) -> NoReturn:
        raise ArmpipeError(
            f"there are {len(self._labels or ())} labels, but {self._where} has {count} samples; give one for each"
        )

    def _survey(self, given: Any) -> None:
        """Find what is known without decoding anything."""
        batch = 1
        if sources.is_path(self.source):
            batch = self._survey_files(Path(self.source), Path(given) if sources.is_path(given) else None)
        elif sources.is_whole(self.source, self.signature):
            self.count = sum(total for _, total, _ in self._parts())
        if given is not None:
            is_folder = self._files and self._files != [Path(self.source)]
            self._labels = labels.read(given, list(map(self._relative, self._files or ())) if is_folder else [])
            if batch > 1:
                raise ArmpipeError(f"the model takes batches of {batch}; for labels, export it with a batch of 1")
            if self.count not in (None, len(self._labels)):
                self._miscounted(self.count)
        elif batch > 1:  # A label is that of a whole sample.
            self._labels, self._index, self.classes = None, {}, ()

    def _survey_files(self, path: Path, of_labels: Path | None) -> int:
        if not path.exists():
            raise ArmpipeError(f"{path}: no such file or folder")
        self._files, subfolders = folders.listed(path, of_labels) if path.is_dir() else ([path], [])
        self._index, batch = labels.numbered(subfolders), 1
        self.classes = tuple(self._index)
        if sources.is_recording(self._files[0]):
            batch = sources.batch_of(self._files[0], self.signature)
            self.count = len(self._files) // batch
        elif sources.is_table(self._files[0]):
            tables = [rows.Table(file, self.signature, self.preprocessing) for file in self._files]
            batch, self.count = max(t.batch for t in tables), sum(len(t) // t.batch for t in tables)
            self._label_by_column(tables, path)
        elif all(file.suffix.lower() == tensors.NUMPY[0] for file in self._files) or not path.is_dir():
            self.count = sum(total for _, total, _ in self._parts())
        return batch

    def _label_by_column(self, tables: Iterable[rows.Table], path: Path) -> None:
        columns = [table.labels() for table in tables]
        if None not in columns:
            self._labels, self.classes = labels.of_column(path, [row for column in columns for row in column or ()])


def open_data(
    source: Any,
    signature: Signature,
    *,
    labels: Any = None,
    finite: bool = True,
    preprocessing: Preprocessing | None = None,
) -> Dataset:
    """The samples of a file, a folder, arrays or an iterable. `labels` is a file or a sequence of class indices."""
    dataset = Dataset(source, signature, finite, preprocessing or Preprocessing())
    dataset._survey(labels)
    return dataset

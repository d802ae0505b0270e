"""Named and labelled samples, one at a time."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

from ..config.preprocessing import Preprocessing
from ..errors import ArmpipeError
from ..ir.dtypes import Array
from . import classes, folders, labels, rows, sources, tensors
from .arrays import Samples, Signature, Start, as_array, converted, count_of, stacked
from .sources import SourcePart

Chunk = tuple[Samples, set[int]]  # A few samples, and those of them that begin a sequence.

_MOST_COUNTED = 1000  # Parts past the last label, for the message. An iterator need not end.


@dataclass(frozen=True)
class Sample:
    name: str  # Its file, its line or its index.
    inputs: list[Array]  # A `Start`, if it begins a recording or a sequence.
    label: int | None
    among: int | None = None  # How many names the label was numbered among, if they may not be all the model's.


@dataclass
class Dataset:
    """It can be read again, unless its source is an iterator."""

    source: Any
    signature: Signature
    finite: bool | Container[str]  # Whether NaN and infinity are refused, or in which inputs.
    preprocessing: Preprocessing
    count: int | None = None
    classes: tuple[str, ...] = ()  # The names that its labels came from, in the order of their indices.
    _files: list[Path] | None = None
    _labels: list[int] | None = None
    _by_file: dict[Path, int] = field(default_factory=dict)  # Labels that are those of whole files.
    _among: int | None = None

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
            for chunk, starts in chunks:
                for row in range(count_of(chunk)):
                    name = self._name(part, index, within if total > 1 or within else None)
                    inputs = (Start if row in starts else list)(column[row, ...] for column in chunk)
                    yield Sample(name, inputs, self._label(part, index, own), self._among)
                    index, within = index + 1, within + 1
        if self._labels is not None and index != len(self._labels):
            self._miscounted(index)

    def chunks(self) -> Iterator[Chunk]:
        """The inputs alone, a few samples at a time."""
        return (chunk for _, _, chunks in self._parts() for chunk in chunks)

    def _parts(self) -> Iterator[tuple[SourcePart, int, Iterator[Chunk]]]:
        how, count, last = (self.signature, self.preprocessing), 0, None
        parts = sources.of_files(self._files, *how) if self._files else sources.parts(self.source, *how)
        finite = self.finite if isinstance(self.finite, Container) else self.signature if self.finite else ()
        for part in parts:
            columns = stacked(part.values, self.signature, part.where, count)
            marks = _marks(part, count_of(columns))
            starts = [mark != before for mark, before in zip(marks, [last, *marks], strict=False)]
            chunks = converted(columns, self.signature, part.where, count, finite)
            yield part, count_of(columns), _with_starts(chunks, iter(starts))
            count, last = count + count_of(columns), marks[-1] if marks else last
        if not count:
            raise ArmpipeError(f"{self._where} holds no samples")

    @property
    def _where(self) -> str:
        return str(self.source) if sources.is_path(self.source) else "the data"

    def _relative(self, file: Path) -> str:
        return file.relative_to(self.source).as_posix() if self._files and file != Path(self.source) else file.name

    def _name(self, part: SourcePart, index: int, within: int | None) -> str:
        if part.file and part.line:
            return f"{self._relative(part.file)}:{part.line}"
        if not part.file or (self._files == [Path(self._where)] and not sources.is_recording(part.file)):
            return str(index)
        return self._relative(part.file) + ("" if within is None else f"[{within}]")

    def _label(self, part: SourcePart, index: int, own: Iterator[int]) -> int | None:
        if self._labels is not None:
            return self._labels[index]
        if self._by_file and part.file:
            return self._by_file[part.file]
        return next(own, None)

    def _miscounted(self, count: int | str) -> NoReturn:
        raise ArmpipeError(
            f"there are {len(self._labels or ())} labels, but {self._where} has {count} samples; give one for each"
        )

    def _survey(self, given: Any, class_count: int | None) -> None:
        """Find the labels, and what else is known without decoding anything."""
        batch, stated = 1, self.preprocessing.classes
        own: list[Any] = []
        subfolders: list[str] = []
        if sources.is_path(self.source):
            batch, subfolders, own = self._survey_files(Path(self.source), given)
        elif sources.is_whole(self.source, self.signature):
            self.count = self._counted()
        files = self._files or []
        if batch > 1:  # A label is that of a whole sample.
            if given is not None:
                raise ArmpipeError(f"the model takes batches of {batch}; for labels, export it with a batch of 1")
            return
        is_by_file = bool(subfolders) and not own
        own = own or [file.relative_to(self.source).parts[0] for file in files if subfolders]
        if given is not None:
            are_recordings = bool(files) and sources.is_recording(files[0])
            names = list(map(self._relative, files)) if files != [Path(self._where)] else []
            listed = labels.read(given, names, len(files) if are_recordings else self.count)
            if _is_list_of_classes(listed, [*own, *subfolders]):
                stated = tuple(map(str, listed))
            else:
                own, subfolders, is_by_file = list[Any](listed), [], are_recordings and len(listed) == len(files)
        subfolders = subfolders if is_by_file else []
        if subfolders and not set(subfolders) <= set(stated or ()):
            classes.require_classes(Path(self.source), subfolders, files)
        if own and isinstance(own[0], str):
            index = classes.numbered([*own, *subfolders], stated, class_count, self._where)
            is_guessed = not stated and not class_count and not all(map(labels.is_index, index))
            own, self.classes = (
                [index[name] for name in own],
                stated or tuple({at: name for name, at in index.items()}.values()),
            )
            self._among = len(index) if is_guessed else None
        if is_by_file:
            self._by_file = dict(zip(files, own, strict=True))
        elif own or given is not None:
            self._labels = own
            if self.count not in (None, len(own)):
                self._miscounted(self.count)

    def _survey_files(self, path: Path, given: Any) -> tuple[int, list[str], list[Any]]:
        """The number of files or rows in a sample, the subfolders, and the labels in a column."""
        if not path.exists():
            raise ArmpipeError(f"{path}: no such file or folder")
        ignored = Path(given) if sources.is_path(given) else None
        self._files, subfolders = folders.listed(path, ignored) if path.is_dir() else ([path], [])
        batch, column = 1, list[Any]()
        if sources.is_recording(self._files[0]):
            batch = sources.batch_of(self._files[0], self.signature)
            self.count = None if any(map(sources.is_sound, self._files)) else len(self._files) // batch
        elif sources.is_table(self._files[0]):
            tables = list(rows.tables(self._files, self.signature, self.preprocessing))
            batch, self.count = max(t.batch for t in tables), sum(len(t) // t.batch for t in tables)
            if None not in (columns := [table.labels() for table in tables]):
                column = labels.of_column(path, [row for each in columns for row in each or ()])
        elif all(file.suffix.lower() == tensors.NUMPY[0] for file in self._files) or not path.is_dir():
            self.count = self._counted()
        return batch, subfolders, column

    def _counted(self) -> int:
        return sum(total for _, total, _ in self._parts())


def _is_list_of_classes(listed: Sequence[Any], own: Sequence[Any]) -> bool:
    """As a model's labels.txt is: each name once, for samples that have labels of their own."""
    return bool(own) and isinstance(own[0], str) and len(set(listed)) == len(listed) and set(own) <= set(listed)


def _marks(part: SourcePart, count: int) -> list[Any]:
    """The sequence that each sample is in."""
    if part.sequence is None or isinstance(part.sequence, Path):
        return [part.sequence] * count
    marks = as_array(part.sequence, f"{part.where}: {sources.SEQUENCE}").ravel().tolist()
    if len(marks) not in (1, count):
        raise ArmpipeError(
            f"{part.where} has {count} samples, but its array {sources.SEQUENCE!r} has {len(marks)} values; give one "
            "for each sample, which is the same throughout a sequence, or one for all"
        )
    return [(part.file, mark) for mark in marks] * (count // len(marks))


def _with_starts(chunks: Iterator[Samples], starts: Iterator[bool]) -> Iterator[Chunk]:
    for chunk in chunks:
        yield chunk, {row for row, is_start in enumerate(islice(starts, count_of(chunk))) if is_start}


def open_data(
    source: Any,
    signature: Signature,
    *,
    labels: Any = None,
    finite: bool | Container[str] = True,
    preprocessing: Preprocessing | None = None,
    class_count: int | None = None,
) -> Dataset:
    """The samples of a file, a folder, arrays or an iterable. `labels` is a file or a sequence of classes.

    `class_count` is the model's, by which names are numbered.
    """
    dataset = Dataset(source, signature, finite, preprocessing or Preprocessing())
    dataset._survey(labels, class_count)
    return dataset


def sample_name(source: Any, signature: Signature, how: Preprocessing, index: int) -> str:
    """Only the files of a folder have names of their own, and only they can be read again."""
    if not sources.is_path(source) or not Path(source).is_dir():
        return str(index)
    dataset = Dataset(source, signature, False, how, _files=folders.listed(Path(source))[0])
    return next(islice(dataset, index, None)).name

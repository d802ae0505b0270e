"""CSV files: a sample in each row."""

import csv
import math
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from ..config.preprocessing import Preprocessing
from ..errors import ArmpipeError
from ..ir.dtypes import Array
from .arrays import Signature
from .matching import words

SUFFIXES = (".csv", ".tsv")
PLAIN = (".txt", ".dat")  # As numpy.savetxt's files are often called.

Row = tuple[int, list[str]]  # A line's number, and its cells.

_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan|inf(inity)?)", re.IGNORECASE | re.ASCII)
_COMMENT = re.compile(r'#\s|"?sep=.?"?\s*$')  # As numpy.savetxt and Excel write them.
_BINARY = re.compile(r"[\0-\x08]|\x1a\n")
_GAP = re.compile(r"#.*[!?]|#?n/a|null|none", re.IGNORECASE)  # What spreadsheets write in place of a number.
_DECIMAL_COMMA = re.compile(r"(?![+-]?[1-9]\d{0,2},\d{3}$)[+-]?\d+,\d+")  # 1,234 alone may be a thousand.
_LINES_LOOKED_AT = 20
_TOO_MANY_FOR_CHANCE = 8  # One row in 20,000 has so many random numbers in order.
_TRUTH = {"true": 1.0, "false": 0.0}


def _lines(path: Path) -> Iterator[str]:
    """A byte that is not UTF-8, as in the °C of a Windows header, is replaced. No number holds one."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            for line in file:
                if _BINARY.search(line):
                    raise ArmpipeError(f"{path} is not UTF-8 text; save it as CSV in UTF-8")
                yield "\n" if _COMMENT.match(line) else line
    except OSError as error:
        raise ArmpipeError(f"cannot read {path}: {error.strerror}") from None


def _delimiter(path: Path) -> str:
    filled = list(islice(filter(None, (line.strip() for line in _lines(path))), _LINES_LOOKED_AT))
    counts = {mark: sum(mark in line for line in filled) for mark in "\t;"}
    counts[" "] = 2 * sum(" " in line and all(map(is_number, line.split())) for line in filled[-2:]) * len(filled)
    return next((mark for mark, count in counts.items() if 2 * count > len(filled)), ",")


def rows_of(path: Path) -> Iterator[Row]:
    """The rows that hold anything, without empty cells at their ends."""
    reader = csv.reader(_lines(path), delimiter=_delimiter(path), skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield reader.line_num, cells
    except csv.Error as error:
        raise ArmpipeError(f"{path} is no CSV file ({error}); save it as CSV in UTF-8") from None


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell)) or cell.lower() in _TRUTH


def is_name(cell: str) -> bool:
    """Whether a cell can head a column. A number that is spelt in some other way cannot."""
    return not is_number(cell.replace(",", ".")) and not _GAP.fullmatch(cell) and bool(re.search(r"[^\W\d_]", cell))


def tables(files: Iterable[Path], signature: Signature, how: Preprocessing) -> Iterator["Table"]:
    """The files of one data set. Each has its columns put in the order of the first that names them."""
    first = None
    for file in files:
        yield (table := Table(file, signature, how, first))
        first = first or (table if table.header else None)


def _key(name: str) -> str:
    """The same for a name that was saved in another encoding."""
    return re.sub(r"[^ -~]", "?", name.lower())


def _looks_like_an_axis(first: list[str], others: list[list[str]]) -> bool:
    """Whether a row of numbers may name its columns, as wavelengths or times do, for it is unlike all the others."""
    spelt = [[cell.replace(",", ".") for cell in row] for row in (first, *others) if len(row) == len(first)]
    columns = [column for column in zip(*spelt, strict=True) if all(map(_NUMBER.fullmatch, column))]
    values = np.array(columns, np.float64).T
    if len(columns) < 2 or len(values) < 2 or not np.isfinite(values).all():
        return False
    steps, (head, rest) = np.diff(values), (values[0], values[1:])
    is_sorted = (steps > 0).all(1) | (steps < 0).all(1)
    is_even = is_sorted & np.isclose(steps, steps[:, :1], rtol=0.02).all(1)
    over_fractions = not (head % 1).any() and (rest % 1).any(1).all()
    spread = np.ptp(rest)
    is_apart = ((head > rest.max() + spread) | (head < rest.min() - spread)).mean() > 0.5
    is_alone = len(head) > 4 and is_even[0] and not is_even[1:].all()
    is_alone |= len(head) >= _TOO_MANY_FOR_CHANCE and not is_sorted[1:].any()
    return bool(is_sorted[0] and (is_alone or (is_apart and (over_fractions or len(rest) > 2))))


class Table:
    """Where a file's columns go. A row holds the elements of each input in turn, or one row of a batch."""

    def __init__(self, path: Path, signature: Signature, how: Preprocessing, like: "Table | None" = None) -> None:
        self.path, self._signature = path, signature
        start = list(islice(rows_of(path), _LINES_LOOKED_AT))
        if not start:
            raise ArmpipeError(f"{path} holds no samples")
        first = start[0][1]
        self.header = first if self._is_header(start, how) else None
        self._order = self._order_of(like, how) if like and self.header else None
        if self._order:
            first = self.header = [first[column] for column in self._order]
        self._width = len(first)
        self._count = sum(1 for _ in self._rows())
        self._named = {name.casefold(): position for position, name in enumerate(self.header or ())}
        is_indexed = self.header is not None and first[0] in ("", "Unnamed: 0")  # As pandas writes it.
        columns = list(range(is_indexed, self._width))
        sizes = [math.prod(shape) for shape, _ in signature.values()]
        batches = {shape[0] if len(shape) > 1 else 1 for shape, _ in signature.values()}
        batch = batches.pop() if len(batches) == 1 else 1
        fits = {sum(sizes) // batch: batch, sum(sizes): 1}
        is_plain = not self.header and all(map(is_name, how.columns or ()))  # Then the columns are in order.
        chosen = [] if is_plain else [self._position(column, "--columns") for column in how.columns or ()]
        self._label = self._label_position(how.label_column, columns, chosen, fits)
        columns = chosen or [column for column in columns if column != self._label]
        if len(columns) not in fits:
            cure = "each row must hold one sample"
            cure += ", so say which columns that is with --columns" * (len(columns) > max(fits) and not chosen)
            if self._label is None and not chosen and len(columns) - 1 in fits:
                last = self.header[-1] if self.header else self._width
                cure = f"if one is the label, give its name or number, as in --label-column {last}; "
                cure += "or choose the model's with --columns"
            beside = " in --columns" if chosen else " beside the label" * (self._label is not None)
            raise ArmpipeError(
                f"{path}, line {start[0][0]} has {len(columns)} columns{beside}, "
                f"but the model takes {sum(sizes) // batch} values; {cure}"
            )
        self.batch = fits[len(columns)]
        names = [self.header[column] for column in columns] if self.header else []
        are_apt = all(
            is_name(name) and self._find(name) == column for name, column in zip(names, columns, strict=False)
        )
        self.names = tuple(names) if are_apt else ()  # Those by which another file's columns can be found.
        self._columns = self._by_input(columns, [size // self.batch for size in sizes])
        self._has_commas = self._are_commas_decimal(columns)

    def __iter__(self) -> Iterator[tuple[int, list[Array]]]:
        """Each line's number, and its values for each input."""
        for line, cells in self._rows():
            inputs = zip(self._columns, self._signature.values(), strict=True)
            cells = [cell.replace(",", ".") for cell in cells] if self._has_commas else cells
            yield line, [self._numbers(line, cells, columns, dtype.is_float) for columns, (_, dtype) in inputs]

    def __len__(self) -> int:
        return self._count

    def labels(self) -> list[Row] | None:
        return None if self._label is None else [(line, [cells[self._label]]) for line, cells in self._rows()]

    def _rows(self) -> Iterator[Row]:
        for line, cells in islice(rows_of(self.path), self.header is not None, None):
            if len(cells) != self._width:
                raise ArmpipeError(
                    f"{self.path}, line {line} has {len(cells)} columns, but the first row has {self._width}; "
                    "the file must hold one table, with no title, no empty cell and at most one row of names"
                )
            yield line, [cells[column] for column in self._order] if self._order else cells

    def _are_commas_decimal(self, columns: list[int]) -> bool:
        """Spreadsheets write semicolons between the cells for just that reason."""
        found = _delimiter(self.path) == ";"
        for _, row in self._rows():
            cells = [row[column] for column in columns]
            if "." in (text := "".join(cells)):
                return False
            found = found or ("," in text and any(map(_DECIMAL_COMMA.match, cells)))
        return found

    def _order_of(self, like: "Table", how: Preprocessing) -> list[int] | None:
        own, wanted = self.header or [], like.header or []
        for key in (str.casefold, _key):
            places, keys = {key(name): column for column, name in enumerate(own)}, list(map(key, wanted))
            if list(map(key, own)) == keys:
                return None
            if len(places) == len(own) and sorted(places) == sorted(keys):
                return [places[name] for name in keys]
        if how.columns and all(map(is_name, how.columns)):
            return None
        raise ArmpipeError(
            f"{self.path} has the columns {', '.join(own[:12])}, but {like.path} has {', '.join(wanted[:12])}; "
            "name them alike, or choose the model's by name with --columns"
        )

    def _is_header(self, start: list[Row], how: Preprocessing) -> bool:
        """Names, among which may be numbers: wavelengths, or the 0, 1, 2 that pandas gives to columns without one."""
        (line, cells), others = start[0], [row for _, row in start[1:]]
        numbers = [cell for cell in cells if cell and not is_name(cell)]
        if how.header is not None:
            return how.header
        if not numbers or (how.label_column in cells and is_name(how.label_column or "")):
            return True
        is_counted = numbers == [str(index) for index in range(len(numbers))]
        if is_counted and not cells[0]:
            return True
        has_points = any("." in cell for row in others for cell in row)
        if (is_counted and len(numbers) > 1 and has_points) or _looks_like_an_axis(cells, others):
            raise ArmpipeError(
                f"{self.path}, line {line} runs {', '.join(numbers[:3])}, ..., which may be a sample or may name the "
                "columns, as wavelengths or pandas' numbers do; give --header if it names them, or --no-header"
            )
        return False

    def _find(self, column: str) -> int | None:
        if re.fullmatch(r"-?\d{1,9}", column):
            return (int(column) - (int(column) > 0)) % self._width if 0 < abs(int(column)) <= self._width else None
        if column.casefold() in self._named:
            return self._named[column.casefold()]
        alike = [at for name, at in self._named.items() if _key(name) == _key(column) and "\ufffd" in name + column]
        return alike[0] if len(alike) == 1 else None

    def _position(self, column: str, flag: str) -> int:
        if (position := self._find(column)) is None:
            named = f"by name ({', '.join(self.header[:12])}) or " if self.header else ""
            raise ArmpipeError(f"{self.path} has no column {column}; give {flag} {named}from 1 to {self._width}")
        return position

    def _label_position(
        self, column: str | None, all_: list[int], chosen: list[int], fits: dict[int, int]
    ) -> int | None:
        """A file with no room for the column that a build recorded is one without labels."""
        if column is None or (len(all_) in fits and not (is_name(column) and self._find(column) is not None)):
            return None
        return self._find(column) if chosen else self._position(column, "--label-column")

    def _by_input(self, columns: list[int], sizes: list[int]) -> list[list[int]]:
        """Columns named for inputs, as left_0 and left_1 are, go to those. Others are taken in order."""
        names = {"".join(words(name)): name for name in self._signature}
        titles = ["".join(words(self.header[column])) for column in columns] if self.header else []
        owners = [names.get(title) or names.get(title.rstrip("0123456789")) for title in titles]
        if len(sizes) == 1 or not any(owners):
            return [part.tolist() for part in np.split(np.array(columns), np.cumsum(sizes)[:-1])]
        found = [[c for c, owner in zip(columns, owners, strict=True) if owner == name] for name in self._signature]
        if list(map(len, found)) != sizes:
            wanted = ", ".join(f"{size} for {name}" for name, size in zip(self._signature, sizes, strict=True))
            raise ArmpipeError(f"{self.path} names some columns for the model's inputs; name them all: {wanted}")
        return found

    def _numbers(self, line: int, cells: list[str], columns: list[int], is_float: bool) -> Array:
        for column in columns:
            if not is_number(cell := cells[column]):
                raise ArmpipeError(
                    f"{self.path}, line {line}, column {column + 1}: {repr(cell) if cell else 'an empty cell'} is no "
                    "number; write numbers as in -1234.5, with a decimal point and nothing between the thousands"
                )
        values = np.array([_TRUTH.get(cells[column].lower(), cells[column]) for column in columns], np.float64)
        if is_float:
            return values
        if (broken := ~(np.abs(values) < 2**53) | (values != np.rint(values))).any():
            column = columns[broken.argmax()]
            raise ArmpipeError(
                f"{self.path}, line {line}, column {column + 1} is {cells[column]}, but the model takes integers there"
            )
        return values.astype(np.int64)

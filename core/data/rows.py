"""CSV files: a sample in each row."""

import csv
import math
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

from ..config.preprocessing import Preprocessing
from ..errors import ArmpipeError
from ..ir.dtypes import Array
from .arrays import Signature
from .matching import words

SUFFIXES = (".csv", ".tsv")

Row = tuple[int, list[str]]  # A line's number, and its cells.

_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan|inf(inity)?)", re.IGNORECASE | re.ASCII)
_COMMENT = re.compile(r'#\s|"?sep=.?"?\s*$')  # As numpy.savetxt and Excel write them.
_GAP = re.compile(r"#.*[!?]|#?n/a|null|none", re.IGNORECASE)  # What spreadsheets write in place of a number.
_DECIMAL_COMMA = re.compile(r"(?![+-]?[1-9]\d{0,2},\d{3}$)[+-]?\d+,\d+")  # 1,234 alone may be a thousand.
_LINES_LOOKED_AT = 20
_TRUTH = {"true": 1.0, "false": 0.0}


def rows_of(path: Path) -> Iterator[Row]:
    """The rows that hold anything, without empty cells at their ends."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = ("\n" if _COMMENT.match(line) else line for line in file)
            start = list(islice(lines, _LINES_LOOKED_AT))
            filled = [line.strip("\t \r\n") for line in start if line.strip()]
            delimiter = next((mark for mark in "\t;" if 2 * sum(mark in line for line in filled) > len(filled)), ",")
            reader = csv.reader(chain(start, lines), delimiter=delimiter, skipinitialspace=True)
            for row in reader:
                cells = [cell.strip() for cell in row]
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    yield reader.line_num, cells
    except OSError as error:
        raise ArmpipeError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise ArmpipeError(f"{path} is not UTF-8 text; save it as CSV in UTF-8") from None
    except csv.Error as error:
        raise ArmpipeError(f"{path} is no CSV file ({error}); save it as CSV in UTF-8") from None


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell)) or cell.lower() in _TRUTH


def is_name(cell: str) -> bool:
    """Whether a cell can head a column. A number that is spelt in some other way cannot."""
    return not is_number(cell.replace(",", ".")) and not _GAP.fullmatch(cell) and bool(re.search(r"[^\W\d_]", cell))


class Table:
    """Where a file's columns go. A row holds the elements of each input in turn, or one row of a batch."""

    def __init__(self, path: Path, signature: Signature, how: Preprocessing) -> None:
        self.path, self._signature = path, signature
        start = list(islice(rows_of(path), _LINES_LOOKED_AT))
        if not start:
            raise ArmpipeError(f"{path} holds no samples")
        first = start[0][1]
        self._header = first if self._is_header(start, how.label_column) else None
        self._width = len(first)
        self._named = {name.casefold(): position for position, name in enumerate(self._header or ())}
        cells = [cell for _, row in islice(self._rows(), _LINES_LOOKED_AT) for cell in row if not is_name(cell)]
        self._has_commas = any(map(_DECIMAL_COMMA.match, cells)) and not any("." in cell for cell in cells)
        is_indexed = self._header is not None and first[0] in ("", "Unnamed: 0")  # As pandas writes it.
        columns = list(range(is_indexed, self._width))
        sizes = [math.prod(shape) for shape, _ in signature.values()]
        batches = {shape[0] if len(shape) > 1 else 1 for shape, _ in signature.values()}
        batch = batches.pop() if len(batches) == 1 else 1
        fits = {sum(sizes) // batch: batch, sum(sizes): 1}
        is_plain = not self._header and all(map(is_name, how.columns or ()))  # Then the columns are in order.
        chosen = [] if is_plain else [self._position(column, "--columns") for column in how.columns or ()]
        self._label = self._label_position(how.label_column, columns, chosen, fits)
        columns = chosen or [column for column in columns if column != self._label]
        if len(columns) not in fits:
            cure = "each row must hold one sample"
            cure += ", so say which columns that is with --columns" * (len(columns) > max(fits) and not chosen)
            if self._label is None and not chosen and len(columns) - 1 in fits:
                last = self._header[-1] if self._header else self._width
                cure = f"if one is the label, give its name or number, as in --label-column {last}; "
                cure += "or choose the model's with --columns"
            beside = " in --columns" if chosen else " beside the label" * (self._label is not None)
            raise ArmpipeError(
                f"{path}, line {start[0][0]} has {len(columns)} columns{beside}, "
                f"but the model takes {sum(sizes) // batch} values; {cure}"
            )
        self.batch = fits[len(columns)]
        names = [self._header[column] for column in columns] if self._header else []
        are_apt = all(
            is_name(name) and self._find(name) == column for name, column in zip(names, columns, strict=False)
        )
        self.names = tuple(names) if are_apt else ()  # Those by which another file's columns can be found.
        self._columns = self._by_input(columns, [size // self.batch for size in sizes])

    def __iter__(self) -> Iterator[tuple[int, list[Array]]]:
        """Each line's number, and its values for each input."""
        for line, cells in self._rows():
            inputs = zip(self._columns, self._signature.values(), strict=True)
            cells = [cell.replace(",", ".") for cell in cells] if self._has_commas else cells
            yield line, [self._numbers(line, cells, columns, dtype.is_float) for columns, (_, dtype) in inputs]

    def __len__(self) -> int:
        return sum(1 for _ in self._rows())

    def labels(self) -> list[Row] | None:
        return None if self._label is None else [(line, [cells[self._label]]) for line, cells in self._rows()]

    def _rows(self) -> Iterator[Row]:
        for line, cells in islice(rows_of(self.path), self._header is not None, None):
            if len(cells) != self._width:
                raise ArmpipeError(
                    f"{self.path}, line {line} has {len(cells)} columns, but the first row has {self._width}; "
                    "the file must hold one table, with no title, no empty cell and at most one row of names"
                )
            yield line, cells

    def _is_header(self, start: list[Row], label_column: str | None) -> bool:
        """Names, among which may be the 0, 1, 2 that pandas gives to columns without one."""
        line, cells = start[0]
        numbers = [cell for cell in cells if cell and not is_name(cell)]
        if numbers != [str(index) for index in range(len(numbers))]:
            return False
        if not numbers or not cells[0] or (label_column in cells and is_name(label_column or "")):
            return True
        if len(numbers) > 1 and any("." in cell for _, row in start[1:] for cell in row):
            raise ArmpipeError(
                f"{self.path}, line {line} counts 0, 1, ..., which may be a sample or pandas' names for the columns; "
                "remove it or name the columns, or if it is a sample, write its 0 as 0.0"
            )
        return False

    def _find(self, column: str) -> int | None:
        if re.fullmatch(r"-?\d{1,9}", column):
            return (int(column) - (int(column) > 0)) % self._width if 0 < abs(int(column)) <= self._width else None
        return self._named.get(column.casefold())

    def _position(self, column: str, flag: str) -> int:
        if (position := self._find(column)) is None:
            named = f"by name ({', '.join(self._header[:12])}) or " if self._header else ""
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
        titles = ["".join(words(self._header[column])) for column in columns] if self._header else []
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

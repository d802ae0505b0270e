"""A board as data. docs/targets.md describes each key of its file."""

import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

from ..errors import ArmpipeError
from .options import is_number, parse_size, require_known

FILE = "board.toml"  # A build's copy.

_Record = TypeVar("_Record")
_NAME, _SYMBOL = r"[A-Za-z0-9][\w.+-]*", r"[A-Za-z_.][\w.]*"
# These reach C source and linker scripts.
_PATTERNS = {"name": _NAME, "target": _NAME, "cpu": _NAME, "section": _SYMBOL, "region": _SYMBOL, "before": _SYMBOL}


@dataclass(frozen=True, kw_only=True)
class Memory:
    size: int
    address: int | None = None
    section: str = ""  # The one that the vendor's linker script puts there.
    timing: Mapping[str, Any] = field(default_factory=dict)  # In the back end's terms.
    source: str = ""


@dataclass(frozen=True, kw_only=True)
class LinkerFragment:
    """Where constants go in a vendor's linker script that has no place for them in reach of the NPU."""

    region: str  # Of SRAM.
    before: str  # An output section.


@dataclass(frozen=True, kw_only=True)
class BoardSpec:
    """A board that can be named by `--board`."""

    name: str
    target: str
    npu_mhz: float
    sram: Memory
    flash: Memory | None = None  # It holds the weights, or else the DRAM does.
    dram: Memory | None = None  # It holds the arena too if the NPU has a `cache` in SRAM.
    cache: int = 0
    cpu: str | None = None
    cpu_mhz: float | None = None  # The NPU's, if absent.
    unreachable: tuple[Memory, ...] = ()  # What the CPU has and the NPU cannot reach.
    fragment: LinkerFragment | None = None
    description: str = ""
    note: str = ""  # Shown beside the cycles.
    source: str = ""
    path: Path | None = field(default=None, compare=False)  # Of a user's own file.
    text: str = field(default="", repr=False)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "BoardSpec":
        """The board in a TOML file. Its name is the file's, unless it gives one."""
        try:
            return cls.parse(Path(path).read_text(encoding="utf-8-sig"), re.sub(r"[^\w.+-]+", "-", Path(path).stem))
        except OSError as error:
            raise ArmpipeError(f"cannot read the board {path}: {error.strerror}") from None
        except UnicodeError:
            raise ArmpipeError(f"the board {path} is not UTF-8 text; save it as UTF-8") from None
        except ArmpipeError as error:
            raise ArmpipeError(f"the board {path}: {error}") from None

    @classmethod
    def parse(cls, text: str, name: str) -> "BoardSpec":
        try:
            table = tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            raise ArmpipeError(f"it is no valid TOML: {error}") from None
        board = _record(cls, {"name": name, **table}, "", text=text, path=None)
        if not (board.flash or board.dram) or (board.cache and not board.dram):
            raise ArmpipeError("it needs [flash] or [dram] for the weights, and [dram] if it has a cache")
        if board.cache > board.sram.size or any(memory.address is None for memory in board.unreachable):
            raise ArmpipeError("its cache must fit in its SRAM, and each [[unreachable]] needs an address")
        return board

    @property
    def ram_bytes(self) -> int:
        return self.cache + self.dram.size if self.cache and self.dram else self.sram.size

    @property
    def weights(self) -> Memory:
        memory = self.flash or self.dram
        assert memory
        return memory


def _record(kind: type[_Record], table: Any, where: str, **given: Any) -> _Record:
    if not isinstance(table, dict):
        raise ArmpipeError(f"{where.rstrip('.')} must be a table")
    keys = {each.name: each for each in fields(kind) if each.name not in given}  # type: ignore[arg-type]
    require_known(table, keys, f"there is no key{f' in [{where[:-1]}]' * bool(where)}")
    for key, each in keys.items():
        if key not in table and each.default is each.default_factory is MISSING:
            raise ArmpipeError(f"it must give {where}{key}")
    return kind(**{key: _value(key, value, where + key) for key, value in table.items()}, **given)


def _value(key: str, value: Any, where: str) -> Any:
    match key:
        case "sram" | "flash" | "dram":
            return _record(Memory, value, f"{where}.")
        case "unreachable":
            return tuple(_record(Memory, each, f"{where}.") for each in (value if isinstance(value, list) else [value]))
        case "fragment":
            return _record(LinkerFragment, value, f"{where}.")
        case "size" | "cache":
            value = int(parse_size(where, value))
            is_right, wanted = 0 < value <= 2**32, "above zero, and 4 GiB at most"
        case "address":
            is_right, wanted = type(value) is int and 0 <= value < 2**32, "an address such as 0x20000000"
        case "npu_mhz" | "cpu_mhz":
            is_right, wanted = is_number(value) and 0 < value < 1e5, "a clock in MHz, such as 400"
        case "timing":
            is_right, wanted = isinstance(value, dict) and all(map(is_number, value.values())), "a table of numbers"
        case _:
            is_right = isinstance(value, str) and bool(re.fullmatch(_PATTERNS.get(key, "(?s).*"), value, re.ASCII))
            wanted = "a name of letters, digits, dots and the like" if key in _PATTERNS else "text"
    if not is_right:
        raise ArmpipeError(f"{where} must be {wanted}, not {value!r}")
    return value

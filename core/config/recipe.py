"""Recipes: a compile's options, and settings for single layers, as a TOML file or the same tables in Python."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import tomli_w

from ..errors import ArmpipeError
from .options import Options, is_number, require_choice, require_known

FORMAT = 1
FILE = "recipe.toml"

Settings = dict[str, Any]

_SCHEME = ("activations", "weights", "per_channel")
_PIN = ("scale", "zero_point")
_RANGES = {"weight_step": (1, 64), "channel_share": (0, 1), "rank_share": (0, 1)}
COMPRESSION = ("sparsity", *_RANGES)
SECTIONS = {
    **dict.fromkeys(("operators", "modules", "calls"), (*_SCHEME, *_PIN, "cpu", *COMPRESSION)),
    **dict.fromkeys(("inputs", "outputs"), ("activations", *_PIN)),
}
# The search's result is stored in its place, and the rest are choices for one compile.
_NOT_STORED = {"max_top1_drop", "metric", "min_metric", "compress", "dump", "plugins", "verify"}


@dataclass(frozen=True)
class Recipe:
    options: Options
    sections: dict[str, dict[str, Settings]]
    search: Settings = field(default_factory=dict)  # What --min-sqnr found, with a digest of the TOSA that it is about.
    leaves_precision_open: bool = False  # Whether no `activations` were chosen. A build's own recipe has them.

    @classmethod
    def read(cls, source: Any, overrides: Mapping[str, Any]) -> "Recipe":
        """`source` is a path, a dict of the same tables, or None. Options given directly outrank its own."""
        where = os.fspath(source) if isinstance(source, str | os.PathLike) else "the recipe"
        try:
            tables = _load(Path(where)) if isinstance(source, str | os.PathLike) else source or {}
            stored, sections = _checked(tables)
        except ArmpipeError as error:
            raise ArmpipeError(f"{where}: {error}") from None
        for key in stored.keys() & {"vela_config", "board"} if where != "the recipe" else ():
            beside = Path(where).parent / stored[key]
            stored[key] = beside if beside.is_file() else stored[key]
        if stored.get("min_sqnr") == 0 and any(map(overrides.get, ("max_top1_drop", "metric", "compress", "latency"))):
            del stored["min_sqnr"]  # What one build accepted is no licence for another search.
        given = {**stored, **overrides}
        return cls(Options.of(given), sections, dict(tables.get("search", {})), given.get("activations") is None)

    @property
    def is_compressed(self) -> bool:
        return any(key in COMPRESSION for table in self.sections.values() for own in table.values() for key in own)

    def with_settings(self, section: str, names: list[str], settings: Settings) -> "Recipe":
        table = self.sections[section]
        changed = {name: table.get(name, {}) | settings for name in names}
        return replace(self, sections=self.sections | {section: table | changed})

    def to_toml(self) -> bytes:
        """Every option is written, so that the recipe means the same if a default changes."""
        values = {entry.name: getattr(self.options, entry.name) for entry in fields(Options)}
        options = {key: value for key, value in values.items() if value is not None and key not in _NOT_STORED}
        if "vela_config" in options and Path(options["vela_config"]).exists():
            options["vela_config"] = str(Path(options["vela_config"]).resolve())
        if board := self.options.board_spec:
            options["board"] = str(board.path or board.name)
        tables = {"options": options, **self.sections, "search": self.search}
        return tomli_w.dumps({"format": FORMAT} | {name: table for name, table in tables.items() if table}).encode()


def stored_options(toml: bytes) -> Options:
    return Options.of(stored(toml).get("options", {}))


def stored(toml: bytes) -> dict[str, Any]:
    """The tables of a build's own recipe."""
    try:
        return tomllib.loads(toml.decode("utf-8-sig"))
    except ValueError as error:
        raise ArmpipeError(f"the build's {FILE} is damaged ({error}); compile it again") from None


def _load(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ArmpipeError(f"cannot read it: {error.strerror}") from None
    except UnicodeError:
        raise ArmpipeError("it is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ArmpipeError(f"it is no valid TOML: {error}") from None


def _checked(tables: Any) -> tuple[Settings, dict[str, dict[str, Settings]]]:
    if not isinstance(tables, Mapping):
        raise ArmpipeError(f"expected a path or a dict of tables, not {type(tables).__name__}")
    version = tables.get("format", FORMAT)
    if type(version) is not int:
        raise ArmpipeError(f"format must be a whole number without quotes, not {version!r}")
    if version != FORMAT:
        raise ArmpipeError(f"it has format {version!r}, and this armpipe reads format {FORMAT}; upgrade armpipe")
    require_known(tables, ["format", "options", *SECTIONS, "search"], "there is no table")
    for name, table in tables.items():
        if name != "format" and not isinstance(table, Mapping):
            raise ArmpipeError(f"{name} must be a table, as in [{name}]")
    stored = dict(tables.get("options", {}))
    Options.of(stored)
    sections = {section: dict(_entries(section, tables.get(section, {}))) for section in SECTIONS}
    return stored, sections


def _entries(section: str, table: Mapping[str, Any], prefix: str = "") -> list[tuple[str, Settings]]:
    """TOML reads [modules.features.3] as nested tables, and that is how people write "features.3"."""
    entries = []
    for key, value in table.items():
        if not isinstance(value, Mapping):
            raise ArmpipeError(f'[{section}] holds a table for each name, as in [{section}."NAME"]; {key} is none')
        nested = {name: inner for name, inner in value.items() if isinstance(inner, Mapping)}
        settings = {name: inner for name, inner in value.items() if name not in nested}
        if settings or not nested:
            entries.append((f"{prefix}{key}", _settings(f'[{section}."{prefix}{key}"]', settings, SECTIONS[section])))
        entries += _entries(section, nested, f"{prefix}{key}.")
    return entries


def _settings(where: str, settings: Settings, allowed: tuple[str, ...]) -> Settings:
    require_known(settings, allowed, f"{where} has no setting")
    try:
        Options.of({key: settings[key] for key in _SCHEME if key in settings})
        require_choice("cpu", settings.get("cpu", False), (True, False))
        require_choice("sparsity", settings.get("sparsity", "none"), ("2:4", "none"))
    except ArmpipeError as error:
        raise ArmpipeError(f"{where}: {error}") from None
    for key, (low, high) in _RANGES.items():
        if not (is_number(value := settings.get(key, 1)) and low <= value <= high):
            raise ArmpipeError(f"{where}: {key} must be a number from {low} to {high}, not {value!r}")
    scale, zero_point = settings.get("scale"), settings.get("zero_point", 0)
    if (scale is not None or "zero_point" in settings) and not (is_number(scale) and 1e-30 < (scale or 0) < 1e30):
        raise ArmpipeError(f"{where}: scale must be a number above zero, not {scale!r}")
    if not isinstance(zero_point, int) or not -128 <= zero_point <= 127:
        raise ArmpipeError(f"{where}: zero_point must be a whole number from -128 to 127, not {zero_point!r}")
    return settings

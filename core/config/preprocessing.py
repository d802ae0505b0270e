"""How files of images, sound and rows become a model's input. The user states it, and a build records it."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields
from fractions import Fraction
from pathlib import Path
from typing import Any

from ..errors import ArmpipeError
from .options import require_choice, require_known

_CHOICES: dict[str, tuple[object, ...]] = {
    "interpolation": ("bilinear", "bicubic", "nearest"),
    "channels": ("rgb", "bgr", "rgba", "grey", "mono"),
    **dict.fromkeys(("crop", "resample", "header"), (True, False)),
}
_LONGEST_SIDE = 16384
_HIGHEST_RATE = 1_000_000


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """None is "not stated". docs/cli.md describes each field."""

    resize: tuple[int, ...] | None = None  # The shorter side, or height and width.
    interpolation: str | None = None
    crop: bool | None = None
    channels: str | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    sample_rate: int | None = None
    resample: bool | None = None
    columns: tuple[str, ...] | None = None
    label_column: str | None = None
    header: bool | None = None
    classes: tuple[str, ...] | None = None
    has_state: bool = False  # Found in the model, never stated. Such a model hears the whole of each recording.
    coding: tuple[float, int] | None = None  # Likewise: the scale and zero point of an input that a file has as codes.

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Preprocessing":
        """From keywords, or flags as they were typed."""
        require_known(given, KEYS, "there is no option")
        stated = {key: _PARSERS.get(key, _choice)(key, value) for key, value in given.items() if value is not None}
        if min(stated.get("std", [1])) <= 0:
            raise ArmpipeError("std must be above zero")
        return cls(**stated)

    @classmethod
    def among(cls, values: Mapping[str, Any]) -> "Preprocessing":
        """From all the options of a compile, or all the flags of a command."""
        return cls.of({key: values.get(key) for key in KEYS})

    def to_json(self) -> dict[str, Any]:
        stated = {key: value for key, value in asdict(self).items() if key in KEYS and value is not None}
        return {key: list(value) if isinstance(value, tuple) else value for key, value in stated.items()}


KEYS = tuple(field.name for field in fields(Preprocessing) if field.name not in ("has_state", "coding"))


def _words(value: Any) -> list[str]:
    return re.findall(r"[^\s,x×\[\]()]+", str(value.tolist() if hasattr(value, "tolist") else value).lower())  # noqa: RUF001


def _size(key: str, value: Any) -> tuple[int, ...]:
    words = _words(value)
    if len(words) not in (1, 2) or not all(re.fullmatch(r"\d{1,5}", w) and 0 < int(w) <= _LONGEST_SIDE for w in words):
        raise ArmpipeError(
            f"{key} must be the shorter side, as in 256, or height x width, as in 96x128, "
            f"each up to {_LONGEST_SIDE}; not {value!r}"
        )
    return tuple(map(int, words))


def _numbers(key: str, value: Any) -> tuple[float, ...]:
    try:
        numbers = tuple(float(Fraction(word) if "/" in word else word) for word in _words(value))
    except (ValueError, ArithmeticError):
        numbers = ()
    if not numbers or not all(abs(number) < 1e30 for number in numbers):
        raise ArmpipeError(f"{key} must be one number or one for each channel, as in 0.485,0.456,0.406; not {value!r}")
    return numbers


def _rate(key: str, value: Any) -> int:
    if not re.fullmatch(r"\d{1,7}(\.0)?", str(value)) or not 0 < float(value) <= _HIGHEST_RATE:
        raise ArmpipeError(f"{key} must be a whole number of Hz up to {_HIGHEST_RATE}, as in 16000; not {value!r}")
    return int(float(value))


def _columns(key: str, value: Any) -> tuple[str, ...]:
    """Names and numbers, with 2-4 for 2, 3, 4."""
    columns: list[str] = []
    for word in map(str.strip, map(str, value) if isinstance(value, list | tuple) else str(value).split(",")):
        if not word:
            raise ArmpipeError(f"{key} must be names or numbers, as in x,y,z or 2-4; not {value!r}")
        span = re.fullmatch(r"(\d{1,6})-(\d{1,6})", word)
        columns += map(str, range(int(span[1]), int(span[2]) + 1)) if span and int(span[1]) <= int(span[2]) else [word]
    return tuple(columns)


def _classes(key: str, value: Any) -> tuple[str, ...]:
    """Names with commas between, a span such as 0-11, or a file with a name on each line."""
    if isinstance(value, os.PathLike) or (isinstance(value, str) and os.path.isfile(value)):
        try:
            value = Path(value).read_text("utf-8-sig").strip().splitlines()
        except (OSError, UnicodeError) as error:
            raise ArmpipeError(f"cannot read the {key} in {value} as UTF-8 text: {error}") from None
    elif not isinstance(value, list | tuple):
        value = str(value).split(",") if "," in str(value) else _columns(key, value)
    names = tuple(str(name).strip() for name in value)
    if len(names) < 2 or not all(names):
        raise ArmpipeError(
            f"{key} must be the names in the order of the model's scores, as in cat,dog or 0-11, "
            f"or a file with one on each line; not {','.join(names)[:80]!r}"
        )
    return names


def _choice(key: str, value: Any) -> Any:
    value = value.lower().replace("gray", "grey") if isinstance(value, str) else value
    require_choice(key, value, _CHOICES[key])
    return value


_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "resize": _size,
    "mean": _numbers,
    "std": _numbers,
    "sample_rate": _rate,
    "columns": _columns,
    "classes": _classes,
    "label_column": lambda _, value: str(value),
}

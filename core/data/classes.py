"""Which of a model's scores each class's name stands for. A guess that may be wrong is a question instead."""

import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..errors import ArmpipeError
from ..ir.dtypes import DType
from ..ir.graph import Shape
from .labels import is_index

_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing", "calibration"}
_MOST_LISTED = 24


class UnclearClasses(ArmpipeError):
    """The samples can be read, but their labels can be taken in more than one way."""


def class_count(shape: Shape, dtype: DType) -> int | None:
    """How many classes an output tells apart, if it is the scores of one decision. A single score tells two."""
    return max((*shape, 2)) if dtype.is_float and sum(size > 1 for size in shape) <= 1 else None


def numbered(names: Iterable[str], stated: Sequence[str] | None, count: int | None, where: str) -> dict[str, int]:
    """Each name's index among the classes that were `stated`, or else among the model's `count`, if that is known."""
    spellings = {name: unicodedata.normalize("NFC", name) for name in set(names)}  # macOS splits a folder's accents.
    stated = [unicodedata.normalize("NFC", name) for name in stated or ()]
    index = _numbered(sorted(set(spellings.values())), stated, count, where)
    return dict(sorted(((name, index[plain]) for name, plain in spellings.items()), key=lambda entry: entry[::-1]))


def _numbered(names: list[str], stated: Sequence[str], count: int | None, where: str) -> dict[str, int]:
    """The names are sorted, which is how torchvision's ImageFolder and scikit-learn's LabelEncoder number them."""
    are_numbers = all(map(is_index, names))
    if stated and not (are_numbers and set(names).isdisjoint(stated)):
        if count and len(stated) > count:
            raise ArmpipeError(f"--classes names {len(stated)}, but the model tells {count} apart")
        if unknown := [name for name in names if name not in stated]:
            raise UnclearClasses(
                f"{where} has the class {unknown[0]!r}, which is not among the model's ({_listed(stated)}); "
                "rename it, or give the right names with --classes"
            )
        return {name: stated.index(name) for name in names}
    by_value = {name: int(float(name)) for name in sorted(names, key=float)} if are_numbers else {}
    if by_value and (count is None or _mean_themselves(by_value, count)):
        return by_value
    if count not in (None, len(names)):
        raise UnclearClasses(
            f"{where} has {len(names)} classes ({_listed(names)}), but the model tells {count} apart; give all "
            f"their names in the order of its scores, as in --classes {f'0-{count - 1}' if by_value else 'a,b,c'} "
            "or --classes FILE"
        )
    if by_value and list(by_value) != names:
        raise UnclearClasses(
            f"the classes of {where} are numbers, and torchvision's ImageFolder sorts those as text. If the model was "
            f"trained with it, give --classes {_listed(names)}; if in the numbers' order, --classes {_listed(by_value)}"
        )
    return {name: index for index, name in enumerate(names)}


def _mean_themselves(by_value: dict[str, int], count: int) -> bool:
    """Whether numbers are the indices however the model was trained. Without a 0 they may count from 1."""
    width = min(map(len, by_value))
    as_text = {name: index for index, name in enumerate(sorted(str(index).zfill(width) for index in range(count)))}
    return 0 in by_value.values() and all(as_text.get(name) == value for name, value in by_value.items())


def require_classes(folder: Path, subfolders: Sequence[str], files: Sequence[Path]) -> None:
    """Refuse the root of a data set, whose subfolders are its parts and not its classes."""
    inner = {parts[:2] for file in files if len(parts := file.relative_to(folder).parts) > 2}
    are_repeated = len({name for _, name in inner}) < len(inner) or (len(subfolders) == 1 and bool(inner))
    if are_repeated or all(name.lower() in _SPLITS for name in subfolders):
        raise UnclearClasses(
            f"the subfolders of {folder} ({_listed(subfolders)}) look like parts of a data set, not classes; give one "
            f"of them, such as {folder / subfolders[-1]}, or if they are the classes, name them with --classes"
        )


def _listed(names: Iterable[str]) -> str:
    names = list(names)
    return ",".join(names[:_MOST_LISTED]) + ",..." * (len(names) > _MOST_LISTED)

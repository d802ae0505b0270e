"""Which of a sample's arrays is which input."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ..errors import ArmpipeError
from .arrays import Signature, is_array


def by_input(item: Any, signature: Signature, where: str) -> tuple[list[Any], list[Any]]:
    """A value for each input, and the unnamed values that follow those, as a DataLoader's labels do.

    Export calls the entry "Left" of the argument `pair` "pair_left", so a key also matches the end of a name.
    """
    names = list(signature)
    if isinstance(item, Mapping) and signature.keys() <= item.keys():
        return [item[name] for name in names], []
    given = leaves(item)
    named, unnamed = [leaf for leaf in given if leaf[0]], [value for key, value in given if not key]
    found, strangers = _matched(named, names)
    missing = [name for name in names if name not in found]
    if len(unnamed) >= len(missing) and not (missing and strangers and given[0][0]):
        found |= dict(zip(missing, unnamed, strict=False))
        return [found[name] for name in names], unnamed[len(missing) :]
    if not named:
        raise ArmpipeError(f"{where} has {len(unnamed)} arrays for a sample, but the model's inputs are {names}")
    if not found and len(named) == len(names):
        if len(names) > 1 and _are_numbered([key for key, _ in named]):
            return [value for _, value in sorted(named, key=lambda leaf: natural(leaf[0]))], unnamed
        # Order is trusted only where a wrong one would be refused for its shapes or types.
        if len({(shape[1:], dtype.is_float) for shape, dtype in signature.values()}) == len(names):
            return [value for _, value in named], unnamed
    raise ArmpipeError(
        f"{where} has the arrays {[key for key, _ in named]}, but the model's inputs are {names}; "
        "give each array the name of its input"
    )


def natural(name: str) -> list[Any]:
    """A key that sorts 2 before 10."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.casefold())


def leaves(item: Any) -> list[tuple[str, Any]]:
    """Each array, with the keys that lead to it."""
    return list(_leaves(item, "", is_top=True))


def _leaves(value: Any, path: str, is_top: bool = False) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _leaves(inner, f"{path}.{key}" if path else str(key))
    elif isinstance(value, tuple | list) and (is_top or _holds_arrays(value)):
        for index, inner in enumerate(value):
            yield from _leaves(inner, path and f"{path}.{index}")
    elif value is not None:
        yield path, value


def _holds_arrays(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_holds_arrays, value))
    return isinstance(value, Mapping) or (is_array(value) and not hasattr(value, "is_integer"))  # Not NumPy's scalars.


def _matched(named: list[tuple[str, Any]], names: list[str]) -> tuple[dict[str, Any], list[str]]:
    """The values by input, and the keys that name none. The closest matches are made first."""
    found: dict[str, Any] = {}
    left = sorted(named, key=lambda leaf: -len(words(leaf[0])))
    for matches in (str.__eq__, _is_spelt_alike, _is_end_of):
        waiting, left = left, []
        for key, value in waiting:
            if name := next((name for name in names if name not in found and matches(key, name)), None):
                found[name] = value
            else:
                left.append((key, value))
    return found, [key for key, _ in left]


def _is_spelt_alike(key: str, name: str) -> bool:
    return "".join(words(key)) == "".join(words(name))


def _is_end_of(key: str, name: str) -> bool:
    return words(name)[-len(words(key)) :] == words(key)


def _are_numbered(keys: list[str]) -> bool:
    """As numpy.savez's arr_0 and arr_1 are."""
    return all(key[-1].isdecimal() for key in keys) and len({key.rstrip("0123456789") for key in keys}) == 1

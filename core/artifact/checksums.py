"""Checksums of what a stored build is run from. Arm's reference model crashes on a damaged .tosa file."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, TypedDict

from ..runtime.methods import methods_of
from .manifest import CONSTANTS, REPORT, Manifest, files_named

_KEYS = {
    *Manifest.__annotations__,
    "board",
    "system",
    "preprocessing",
    "methods",
    "method",
    "family",
    "size",
    "constants",
}
_ESTIMATES = ("vela_flags", "cycles", "ram_bytes", "flash_bytes")  # Of a partition.


class Checksums(TypedDict):
    files: dict[str, str]
    keys: dict[str, str]  # Of the report.
    written: dict[str, str]  # Of every file as armpipe wrote it, to tell those that the user has edited.


def checksums(report: Mapping[str, Any], files: Mapping[str, bytes]) -> Checksums:
    """A `stream` has none: it is held against its TOSA before it ships, so that users can put in their own."""
    names = set()
    for own in methods_of(report).values():
        names |= {own.get("constants", CONSTANTS), *(name for kind, name in files_named(own) if kind != "stream")}
    return {
        "files": {name: digest(files[name]) for name in sorted(names & files.keys())},
        "keys": {key: digest(_canonical(value)) for key, value in _needed(report).items()},
        "written": {name: digest(files[name]) for name in sorted(files)},
    }


def first_change(report: Mapping[str, Any], files: Mapping[str, bytes]) -> tuple[str, str] | None:
    """The file that is not as it was saved, and how that shows. None also for a build without checksums."""
    if "checksums" not in report:
        return None
    then, now = report["checksums"], checksums(report, files)
    for key in sorted(_KEYS):  # A later release may sum more.
        if then["keys"].get(key) != now["keys"].get(key):
            return REPORT, f"its key {key!r} does not match its checksum"
    for name, checksum in then["files"].items():
        if name not in files:
            return REPORT, f"it does not list {name}"
        if digest(files[name]) != checksum:
            return name, f"it does not match its checksum in {REPORT}"
    return None


def _needed(report: Mapping[str, Any]) -> dict[str, Any]:
    needed = {key: report[key] for key in sorted(_KEYS & report.keys())}
    for key in {"partitions", "cpu_partitions"} & needed.keys():
        needed[key] = [{kind: entry[kind] for kind in entry if kind not in _ESTIMATES} for entry in needed[key]]
    if "methods" in needed:
        needed["methods"] = {name: _needed(own) for name, own in needed["methods"].items()}
    return needed


def _canonical(value: Any) -> bytes:
    """The same after a tool has sorted the keys, or written 1 for 1.0."""
    plain = json.loads(json.dumps(value), parse_float=lambda text: int(x) if (x := float(text)).is_integer() else x)
    return json.dumps(plain, sort_keys=True).encode()


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]

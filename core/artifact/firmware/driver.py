"""What a build asks of the device's driver."""

from collections.abc import Mapping
from typing import Any, TypedDict

from ...extension.records.backends import Backend, Board
from ...runtime.execution import stored_partitions
from ..manifest import Manifest, system_of


class Driver(TypedDict):
    definitions: dict[str, int]
    fast_memory_bytes: int


def definitions(report: Mapping[str, Any], files: Mapping[str, bytes], backend: Backend) -> dict[str, int]:
    return dict(backend.driver(Board(system_of(report), files))) if backend.driver else {}


def driver_of(report: Manifest, files: Mapping[str, bytes], backend: Backend) -> Driver | None:
    if not (backend.driver and backend.step):
        return None
    caches = (backend.step(partition).cache_bytes for partition in stored_partitions(report, files))
    return {"definitions": definitions(report, files, backend), "fast_memory_bytes": max(caches, default=0)}

"""A job for a runtime that may have no fast memory to give it."""

from dataclasses import replace

from armpipe import api

from .accesses import accesses
from .editing import EditedStream
from .weights import ALIGNMENT

_ARENA, _CACHE = 1, 2


def uncached(step: api.NpuStep) -> api.NpuStep:
    """Its cache lies at the end of its arena."""
    stream, start = EditedStream(step.commands), step.arena_bytes + -step.arena_bytes % ALIGNMENT
    for operation in stream.operations:
        for access in accesses(stream, operation):
            if access.region == _CACHE:
                access.move(_ARENA, start)
    return replace(step, commands=stream.payload(), arena_bytes=start + step.cache_bytes, cache_bytes=0, uncached=None)

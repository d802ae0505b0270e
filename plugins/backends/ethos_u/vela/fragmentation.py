"""Foreseeing that Vela will search for minutes for addresses in the cache.

Vela chooses tensors for the cache by their total size. Where its first placement then overshoots, it makes 99,999
further ones, which for a long graph takes a hundred times as long as all its other work, and seldom helps.
"""

import re
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import numpy as np

from armpipe import api

from ..board import VelaBoard
from . import cache
from .process import VelaError, call

_LIFETIME = re.compile(r"(\d+) - +(\d+): +0x\w+ - +0x\w+: +(\d+):")


def overshoots(tosa: bytes, board: VelaBoard, flags: Sequence[str]) -> bool:
    if not board.cache_bytes:
        return False
    key = cache.key_of(tosa, repr(("placement", version("ethos-u-vela"), board, *flags)).encode())
    if (size := cache.read(key)) is None:
        cache.write(key, size := str(first_placement(lifetimes(tosa, board, flags))).encode())
    return int(size) > board.cache_bytes


def lifetimes(tosa: bytes, board: VelaBoard, flags: Sequence[str]) -> api.Array:
    """The first step, last step and size of each tensor in the cache. Vela prints them before it finds that they
    do not fit end to end."""
    with tempfile.TemporaryDirectory(prefix="armpipe-vela-") as scratch:
        source, log = Path(scratch, "graph.tosa"), Path(scratch, "log")
        source.write_bytes(tosa)
        listing = ["--tensor-allocator=LinearAlloc", "--verbose-allocation", "--output-format=raw"]
        with suppress(VelaError):
            call([*board.vela_arguments(), *listing, f"--output-dir={scratch}", *flags, str(source)], log)
        table = log.read_text(errors="replace").partition("Staging")[2].partition("Allocation Peak")[0]
    return np.array(_LIFETIME.findall(table), np.int64).reshape(-1, 3)


def first_placement(tensors: api.Array) -> int:
    """The bytes needed if each takes the lowest gap: first those alive at the fullest steps, then the longest lived."""
    first, last, size = tensors.T
    used = np.zeros(last.max(initial=0) + 1, np.int64)
    for start, stop, nbytes in tensors:
        used[start : stop + 1] += nbytes
    fullest = np.array([used[start : stop + 1].max() for start, stop, _ in tensors])
    address = np.full(len(tensors), -1)
    for index in np.lexsort((-size, first, first - last, -fullest)):
        others, lowest = np.flatnonzero((address >= 0) & (first <= last[index]) & (last >= first[index])), 0
        for other in others[np.argsort(address[others])]:
            if address[other] < lowest + size[index]:
                lowest = max(lowest, address[other] + size[other])
        address[index] = lowest
    return int((address + size).max(initial=0))

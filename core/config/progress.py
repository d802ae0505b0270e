"""Telling the user what is going on, and timing it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Progress:
    def __init__(self, show: Callable[[str], None] = lambda _: None) -> None:
        self._show = show
        self._started = self._lowering_since = time.perf_counter()
        self._apart, self._trials, self._label = 0.0, 0, ""

    def start_lowering(self) -> None:
        self._lowering_since, self._apart = time.perf_counter(), 0.0

    @contextmanager
    def trial(self) -> Iterator[None]:
        """One run of the line. From the second on, each stage says which it belongs to."""
        self._trials += 1
        self._label = f"trial {self._trials}: " * (self._trials > 1)
        try:
            yield
        finally:
            self._label = ""

    @contextmanager
    def stage(self, doing: str, *, lowering: bool = True) -> Iterator[None]:
        """`lowering` is false for time inside other tools and for the self-check."""
        self._show(self._label + doing)
        began, apart = time.perf_counter(), self._apart
        try:
            yield
        finally:
            self._apart = self._apart if lowering else apart + time.perf_counter() - began

    def seconds(self) -> dict[str, float]:
        now = time.perf_counter()
        return {"lowering": round(now - self._lowering_since - self._apart, 2), "total": round(now - self._started, 2)}

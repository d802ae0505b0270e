"""One process."""

import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Self

_TURN = threading.Lock()
_guards: dict[int, "subprocess.Popen[bytes]"] = {}  # By the id of their parent, as a copy of armpipe needs its own.


def _tell_guard(number: int) -> None:
    with _TURN:
        if os.getpid() not in _guards:
            command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("guard.py"))]
            quiet = subprocess.DEVNULL
            _guards[os.getpid()] = subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet)
        pipe = _guards[os.getpid()].stdin
        assert pipe
        with suppress(OSError):
            pipe.write(b"%d\n" % number)


class Process:
    """A program with pipes `to` and `back` from it. Keywords are those of `subprocess.Popen`.

    It is killed by `stop`, at the end of a `with` block, and when armpipe ends.
    """

    def __init__(self, command: Sequence[str], **keywords: Any) -> None:
        self._popen = subprocess.Popen(command, **{"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, **keywords})
        self._is_guarded = True
        _tell_guard(self._popen.pid)

    @property
    def to(self) -> IO[bytes]:
        assert self._popen.stdin
        return self._popen.stdin

    @property
    def back(self) -> IO[bytes]:
        assert self._popen.stdout
        return self._popen.stdout

    @property
    def is_running(self) -> bool:
        return self._popen.poll() is None

    @contextmanager
    def deadline(self, seconds: float) -> Iterator[None]:
        """If the block takes longer, the process is killed, which ends any wait for it, and TimeoutError is raised."""
        passed = threading.Event()

        def kill() -> None:
            passed.set()
            self._popen.kill()

        timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), kill)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            if passed.is_set():
                raise TimeoutError

    def wait(self) -> int:
        """Its exit status, once it has ended."""
        return self._popen.wait()

    def stop(self) -> None:
        self._popen.kill()
        if self._is_guarded:
            self._is_guarded = False
            _tell_guard(-self._popen.pid)
        with suppress(OSError):  # What was not written by now is not needed.
            self._popen.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

"""Python functions that run in processes of their own, because they can crash, hang, or print from native code."""

import atexit
import os
import pickle
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from .running import Process

_SECONDS_TO_END = 10  # For a process that has closed its pipe.


class WorkerEnded(Exception):
    """It crashed before it answered."""

    def __init__(self, status: int, printed: str) -> None:
        super().__init__(status, printed)
        self.status, self.printed = status, printed


class _Worker(Process):
    def __init__(self, script: Path) -> None:
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        command = [sys.executable, "-P", str(Path(__file__).with_name("serving.py")), str(script)]
        super().__init__(command, stderr=self.log, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})

    def stop(self) -> None:
        super().stop()
        self.log.close()


class Workers:
    """Processes that run the function `answer` of a script. One is started whenever none is idle, and then kept."""

    def __init__(self, script: Path) -> None:
        self._script, self._turn = script, threading.Lock()
        self._idle: dict[int, list[_Worker]] = defaultdict(list)  # By the id of their parent.
        atexit.register(self.stop)

    def start(self, count: int = 1) -> None:
        """Have so many idle, so that they can load while armpipe does something else."""
        with self._turn:
            idle = self._idle[os.getpid()]
            idle += [_Worker(self._script) for _ in range(count - len(idle))]

    def ask(self, *request: Any, seconds: float, is_sound: Callable[[Any], bool] = lambda _: True) -> Any:
        """`answer(*request)`. Raises `TimeoutError` or `WorkerEnded`. Several threads may ask at once.

        A worker is used again only if its answer `is_sound`.
        """
        worker, is_kept = self._take(), False
        try:
            with worker.deadline(seconds), suppress(OSError, EOFError, pickle.UnpicklingError):
                worker.to.write(pickle.dumps(request))
                worker.to.flush()
                answer = pickle.load(worker.back)
                is_kept = is_sound(answer)
                return answer
            with worker.deadline(_SECONDS_TO_END):
                status = worker.wait()
            worker.log.seek(0)
            raise WorkerEnded(status, worker.log.read().decode(errors="replace"))
        finally:
            if is_kept:
                with self._turn:
                    self._idle[os.getpid()].append(worker)
            else:
                worker.stop()  # After Ctrl-C, its next answer would be to this request.

    def _take(self) -> _Worker:
        with self._turn:
            idle = self._idle[os.getpid()]
            while idle:
                if (worker := idle.pop()).is_running:
                    return worker
                worker.stop()
        return _Worker(self._script)

    def stop(self) -> None:
        for worker in self._idle.pop(os.getpid(), ()):
            worker.stop()

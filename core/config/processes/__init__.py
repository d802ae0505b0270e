"""Other processes, in one way on every system: each has a deadline, and ends when armpipe does."""

from .running import Process
from .workers import WorkerEnded, Workers

__all__ = ["Process", "WorkerEnded", "Workers"]

"""Executes Ethos-U command streams on the host, bit for bit and with every access checked."""

from .archive import run_archive
from .errors import StreamError
from .program import CommandStream

__all__ = ["CommandStream", "StreamError", "run_archive"]

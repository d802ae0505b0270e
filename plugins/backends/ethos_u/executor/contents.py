"""Reading Vela's raw output, an .npz of commands, weights, and the places of inputs and outputs."""

import io
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from .errors import StreamError

_REGIONS = range(8)
_SIZES = range(1 << 31)  # Vela's are 32-bit signed integers.

_ONE_AT_A_TIME = threading.RLock()


class Span(NamedTuple):
    region: int
    start: int
    size: int

    @property
    def stop(self) -> int:
        return self.start + self.size


class Contents(NamedTuple):
    commands: bytes
    weights: bytes  # A linked archive has none.
    scratch: Span  # Vela gives region 0 for an area that is absent.
    fast: Span
    state_offset: int  # In the scratch area, which the state of a linked archive ends.
    inputs: list[Span]
    outputs: list[Span]
    resident: bytes  # The weights that the stream reads from SRAM, if it was edited to.


@contextmanager
def opened(archive: bytes) -> Iterator[Any]:
    """NumPy parses each header with Python's `ast`, which in 3.11 fails if two threads use it at once."""
    with _ONE_AT_A_TIME, np.load(io.BytesIO(archive)) as file:
        yield file


def read(archive: bytes) -> Contents:
    """Raises `StreamError` for any damage but that to the commands and the weights."""
    try:
        with opened(archive) as file:
            scratch, fast = _area(file, "scratch"), _area(file, "scratch_fast")
            state_offset = int(file.get("state_offset", scratch.size))
            if not 0 <= state_offset <= scratch.size:
                raise ValueError(f"its state starts at byte {state_offset} of {scratch.size}")
            weights = b"" if "state_offset" in file else file["weight_data"].tobytes()
            ports = _ports(file, "input"), _ports(file, "output")
            resident = file["resident_data"].tobytes() if "resident_data" in file else b""
            return Contents(file["cmd_data"].tobytes(), weights, scratch, fast, state_offset, *ports, resident)
    except Exception as error:  # Damage reaches zipfile, zlib and NumPy's parser, each with errors of its own.
        raise StreamError(f"Vela's .npz cannot be read: {error}") from None


def _area(file: Any, name: str) -> Span:
    """Its size is stored twice, so a damaged one is found before that much memory is taken."""
    area = _span(name, file[f"{name}_region"], 0, file[f"{name}_size"])
    if (shape := file.get(f"{name}_shape")) is not None and shape.tolist() != [area.size]:
        raise ValueError(f"{name} has a size of {area.size} and a shape of {shape.tolist()}")
    return area


def _ports(file: Any, side: str) -> list[Span]:
    columns = (file[f"{side}_{name}"].tolist() for name in ("region", "offset", "shape", "elem_size"))
    return [
        _span(f"an {side}", region, offset, math.prod(shape) * size)
        for region, offset, shape, size in zip(*columns, strict=True)
    ]


def _span(name: str, *numbers: Any) -> Span:
    span = Span(*map(int, numbers))
    if span.region not in _REGIONS or any(number not in _SIZES for number in (span.start, span.size, span.stop)):
        raise ValueError(f"{name} has an impossible size or place: {span.size} bytes at {span.start} of {span.region}")
    return span

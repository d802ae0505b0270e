"""The host's side of measure.c."""

import statistics
import struct
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import serial

from armpipe import api

from .program import CSource
from .selftest import comparisons

_END, _ESCAPE = b"\xc0", b"\xdb"
_HELLO, _CALL, _DAMAGED = b"H", b"C", b"D"
_HEAD = struct.Struct("<ci2I")  # A reply's kind; its status or the build; the NPU's cycles and the CPU's.
_BITS_A_BYTE = 10
_MOST_STALE = 12  # Frames, and the gaps between them, that may come before the first reply.
_LOST = "a byte was lost or changed on its way {}. Check the cable and --baud, and close other programs on the port"


def measure(firmware: api.Firmware, port: str, baud: int, seconds: float, calls: int) -> dict[str, dict[str, int]]:
    """The median cycles of each method, if every output is right."""
    program = CSource(firmware)
    methods = [entry.method for entry in program.entries]
    golden, hows = [x.firmware.golden(calls) for x in methods], comparisons([x.firmware for x in methods])
    counts: list[list[tuple[int, int]]] = [[] for _ in methods]
    try:
        with serial.serial_for_url(port, baud) as opened:
            if (line := _Line(opened, seconds)).hello() != program.identity:
                raise api.ArmpipeError(
                    f"the firmware on {port} is of another build. Build it again from this folder's C, and flash it"
                )
            for call in range(calls):
                for index, (method, (given, wanted)) in enumerate(zip(methods, golden, strict=True)):
                    inputs = b"".join(x[call].tobytes() for x in given)
                    status, *cycles, outputs = line.call(index, inputs, sum(y[call].nbytes for y in wanted))
                    if status:
                        raise api.ArmpipeError(
                            f"the call gave {status} on the board; {firmware.c_name}.h has the codes"
                        )
                    _require_same(method.firmware, outputs, [y[call] for y in wanted], hows[index], call)
                    counts[index].append((cycles[0], cycles[1]))
    except (serial.SerialException, ValueError) as error:
        raise api.ArmpipeError(f"cannot use the serial port {port}: {error}") from None
    return {
        method.name: dict(
            zip(("cycles", "cpu_cycles"), map(statistics.median_low, zip(*own, strict=True)), strict=True)
        )
        for method, own in zip(methods, counts, strict=True)
    }


class _Line:
    def __init__(self, port: Any, seconds: float) -> None:
        self._port, self._seconds = port, seconds

    def hello(self) -> int:
        """The firmware's build. A stray byte first spoils any frame that an earlier run left open."""
        self._port.write(b"\0")
        self._send(_HELLO + b"\0", 0)
        for _ in range(_MOST_STALE):
            if (reply := _checked(self._until_end())) and reply[:1] == _HELLO:
                return int(_HEAD.unpack_from(reply)[1]) % 2**32
        raise api.ArmpipeError(_LOST.format("from the board"))

    def call(self, method: int, inputs: bytes, count: int) -> tuple[int, int, int, bytes]:
        """The status, the NPU's cycles and the CPU's, and `count` bytes of outputs."""
        self._send(_CALL + bytes([method]) + inputs, count)
        self._until_end()  # What the firmware prints between frames.
        reply = _checked(self._until_end())
        if reply[:1] != _CALL or len(reply) != _HEAD.size + count:
            raise api.ArmpipeError(_LOST.format("to the board" if reply[:1] == _DAMAGED else "from the board"))
        _, status, npu, cpu = _HEAD.unpack_from(reply)
        return status, npu, cpu, reply[_HEAD.size :]

    def _send(self, request: bytes, count: int) -> None:
        frame = request + struct.pack("<I", zlib.crc32(request))
        # Escapes can double a frame.
        self._port.timeout = self._seconds + 2 * (len(frame) + count) * _BITS_A_BYTE / self._port.baudrate
        self._port.write(_END + frame.replace(_ESCAPE, b"\xdb\xdd").replace(_END, b"\xdb\xdc") + _END)

    def _until_end(self) -> bytes:
        if not (read := bytes(self._port.read_until(_END))).endswith(_END):
            raise api.ArmpipeError(
                f"the board did not answer in full within {self._seconds:g} s. Check the port, the cable and --baud, "
                "and that its firmware calls the model's serve function; for a slow model, give a longer --timeout"
            )
        return read[:-1]


def _checked(frame: bytes) -> bytes:
    """A reply without its escapes and its sum. Empty if it is damaged."""
    reply = frame.replace(b"\xdb\xdc", _END).replace(b"\xdb\xdd", _ESCAPE)
    is_whole = len(reply) >= _HEAD.size + 4 and reply[-4:] == struct.pack("<I", zlib.crc32(reply[:-4]))
    return reply[:-4] if is_whole else b""


def _require_same(
    firmware: api.Firmware, received: bytes, wanted: Sequence[api.Array], hows: Sequence[str | None], call: int
) -> None:
    """Bit for bit, but for what follows from the CPU's floats, which the self-test holds to 30 dB too."""
    for output, want, how in zip(firmware.outputs, wanted, hows, strict=True):
        got, received = np.frombuffer(received[: want.nbytes], want.dtype).reshape(want.shape), received[want.nbytes :]
        differs = (got != want) & ~((got != got) & (want != want))
        if how == "close" and differs.any():
            real, reference = (np.nan_to_num(output.port.decode(x).astype(float)) for x in (got, want))
            differs &= np.square(real - reference).sum() > 1e-3 * np.square(reference).sum()
        if how and differs.any():
            raise api.ArmpipeError(
                f"on call {call + 1}, {differs.sum():,} of the {want.size:,} elements of {output.port.name} differ "
                "from the host's. Check that the board has this build's weights, where the NPU reaches them"
            )

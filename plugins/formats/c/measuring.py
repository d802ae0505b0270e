"""The host's side of measure.c."""

import statistics
import struct
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import serial

from armpipe import api

from .program import Program
from .selftest import comparisons

_END, _ESCAPE = b"\xc0", b"\xdb"
_HELLO, _CALL, _DAMAGED = b"H", b"C", b"D"
_HEAD = struct.Struct("<ci2I")  # A reply's kind; its status or the build; the NPU's cycles and the CPU's.
_BITS_A_BYTE = 10
_LOST = "a byte was lost or changed on its way {}. Check the cable and --baud, and close other programs on the port"


def measure(firmware: api.Firmware, port: str, baud: int, seconds: float, calls: int) -> dict[str, dict[str, int]]:
    """The median cycles of each method, if every output is right."""
    program = Program(firmware)
    methods = [entry.method for entry in program.entries]
    golden, hows = [x.firmware.golden(calls) for x in methods], comparisons([x.firmware for x in methods])
    counts: list[list[tuple[int, int]]] = [[] for _ in methods]
    try:
        with serial.serial_for_url(port, baud, write_timeout=None) as line:
            ask = _asker(line, baud, seconds)
            if ask(_HELLO + b"\0", 0)[0] % 2**32 != program.identity:
                raise api.ArmpipeError(
                    f"the firmware on {port} is of another build. Build it again from this folder's C, and flash it"
                )
            for call in range(calls):
                for index, (method, (given, wanted)) in enumerate(zip(methods, golden, strict=True)):
                    request = _CALL + bytes([index]) + b"".join(x[call].tobytes() for x in given)
                    status, *cycles, outputs = ask(request, sum(y[call].nbytes for y in wanted))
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


def _asker(line: Any, baud: int, seconds: float) -> Callable[[bytes, int], tuple[int, int, int, bytes]]:
    def ask(request: bytes, count: int) -> tuple[int, int, int, bytes]:
        """`count` is the bytes of outputs that the reply has."""
        frame = request + struct.pack("<I", zlib.crc32(request))
        # An empty frame first ends any that an earlier run left open. The firmware's complaint about that is skipped.
        line.write(_END + frame.replace(_ESCAPE, b"\xdb\xdd").replace(_END, b"\xdb\xdc") + _END)
        line.timeout = seconds + 2 * (len(frame) + count) * _BITS_A_BYTE / baud
        is_hello = request.startswith(_HELLO)
        for is_last in (not is_hello, True):
            reply = _frame(line, seconds)
            is_whole = len(reply) >= _HEAD.size + 4 and reply[-4:] == struct.pack("<I", zlib.crc32(reply[:-4]))
            if is_whole and reply[:1] == request[:1] and len(reply) == _HEAD.size + count + 4:
                _, first, npu, cpu = _HEAD.unpack_from(reply)
                return first, npu, cpu, reply[_HEAD.size : -4]
            if is_last:
                break
        raise api.ArmpipeError(_LOST.format("to the board" if is_whole and reply[:1] == _DAMAGED else "from the board"))

    return ask


def _frame(line: Any, seconds: float) -> bytes:
    """What the firmware prints between frames is skipped."""
    for expected in ("start", "end"):
        if not (read := bytes(line.read_until(_END))).endswith(_END):
            if read and expected == "end":
                raise api.ArmpipeError(_LOST.format("from the board"))
            raise api.ArmpipeError(
                f"the board did not answer within {seconds:g} s. Check the port and --baud, and that its firmware "
                "calls the model's serve function; for a slow model, give a longer --timeout"
            )
    return read[:-1].replace(b"\xdb\xdc", _END).replace(b"\xdb\xdd", _ESCAPE)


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

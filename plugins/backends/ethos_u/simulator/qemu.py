"""QEMU's Cortex-M55, driven through GDB's remote protocol on its standard input and output."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from armpipe import api

from .tools import NM, QEMU, Deadline, output, started

SP, LR, PC = 13, 14, 15
_CHUNK = 2000  # Bytes. QEMU's packets hold 4,096 hexadecimal digits.
_CONSOLE, _LOG = "console.txt", "qemu.txt"


class Qemu:
    """A stopped machine. It runs only inside `resume`."""

    def __init__(self, process: api.Process, folder: Path, symbols: dict[str, int]) -> None:
        self._to, self._from, self._folder = process.to, process.back, folder
        self._received = b""
        self._breakpoints: dict[int, str] = {}
        self._symbols = symbols

    def console(self) -> str:
        """What the firmware has written to its UART."""
        return (self._folder / _CONSOLE).read_text(errors="replace")

    def read(self, address: int, count: int) -> bytes:
        chunks = ((at, min(_CHUNK, address + count - at)) for at in range(address, address + count, _CHUNK))
        return b"".join(bytes.fromhex(self._ask(f"m{at:x},{size:x}")) for at, size in chunks)

    def write(self, address: int, data: bytes) -> None:
        for start in range(0, len(data), _CHUNK):
            chunk = data[start : start + _CHUNK]
            self._ask(f"M{address + start:x},{len(chunk):x}:{chunk.hex()}")

    def words(self, address: int, count: int) -> tuple[int, ...]:
        return struct.unpack(f"<{count}I", self.read(address, 4 * count))

    def set_word(self, address: int, value: int) -> None:
        self.write(address, struct.pack("<I", value))

    def registers(self) -> list[int]:
        """r0 to r15."""
        return list(struct.unpack_from("<16I", bytes.fromhex(self._ask("g"))))

    def set_registers(self, values: list[int]) -> None:
        core = struct.pack("<16I", *values).hex()
        self._ask(f"G{core}{self._ask('g')[len(core) :]}")

    def arguments(self, count: int) -> list[int]:
        """The words that a function was passed, at its first instruction."""
        registers = self.registers()
        return [*registers[:4], *self.words(registers[SP], max(count - 4, 0))][:count]

    def address_of(self, function: str) -> int:
        if function not in self._symbols:
            raise api.ArmpipeError(f"the firmware has no function {function}, so its NPU cannot be simulated")
        return self._symbols[function]

    def stop_at(self, function: str) -> None:
        address = self.address_of(function)
        self._breakpoints[address] = function
        self._ask(f"Z0,{address:x},2")

    def resume(self) -> str:
        """Run to the next function of `stop_at`, and give its name."""
        if (here := self.registers()[PC]) in self._breakpoints:
            for request in (f"z0,{here:x},2", "s", f"Z0,{here:x},2"):  # Or it would stop here again.
                self._ask(request)
        self._ask("c")
        if (here := self.registers()[PC]) not in self._breakpoints:
            raise api.ArmpipeError(f"{QEMU} stopped at {here:#x}, for no known reason")
        return self._breakpoints[here]

    def _ask(self, request: str) -> str:
        self._send(f"${request}#{sum(request.encode()) % 256:02x}")
        while (end := self._received.find(b"#")) < 0 or len(self._received) < end + 3:
            if not (more := os.read(self._from.fileno(), 1 << 16)):
                raise self._ended()
            self._received += more
        reply, self._received = self._received[:end].partition(b"$")[2].decode(), self._received[end + 3 :]
        self._send("+")
        if len(reply) == 3 and reply.startswith("E"):
            raise api.ArmpipeError(f"the simulated board has no memory at 0x{request[1:].partition(',')[0]}")
        return reply

    def _send(self, text: str) -> None:
        data = text.encode()
        try:
            while data:
                data = data[os.write(self._to.fileno(), data) :]
        except OSError:
            raise self._ended() from None

    def _ended(self) -> api.ArmpipeError:
        printed = " ".join((self._folder / _LOG).read_text(errors="replace").split())[:300]
        return api.ArmpipeError(f"{QEMU} ended early: {printed or 'it gave no reason'}")


@contextmanager
def booted(image: Path, folder: Path, deadline: Deadline, serial: str = f"file:{_CONSOLE}") -> Iterator[Qemu]:
    """An ELF file on Arm's MPS3 AN547 board, at its first instruction. QEMU's files go in the folder."""
    _, listing = output([NM, "--defined-only", str(image.absolute())], folder, deadline)
    rows = (row for row in map(str.split, listing.splitlines()) if len(row) == 3 and len(row[1]) == 1)
    symbols = {name: int(address, 16) for address, _, name in rows}
    command = [QEMU, "-machine", "mps3-an547", "-kernel", str(image.absolute()), "-S", "-gdb", "stdio"]
    command += ["-display", "none", "-monitor", "none", "-nic", "none", "-serial", serial]
    with (folder / _LOG).open("wb") as log, started(command, folder, deadline, stderr=log) as process:
        yield Qemu(process, folder, symbols)

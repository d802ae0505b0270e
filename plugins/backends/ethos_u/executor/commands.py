"""From the driver's payload to a list of operations."""

import struct
from typing import NamedTuple

from . import accelerators, registers
from .accelerators import Configuration
from .errors import StreamError
from .registers import bits

_MAGIC, _NEWER_MAGIC = b"COP1", b"COP2"
_CONFIGURATION, _COMMANDS, _FILLER = 1, 2, 5  # The driver's actions, as in Vela's `driver_actions.py`.
_NEWER_HEADER = struct.Struct("<20xI16x2I16x")  # Its entry's length, and the words of the configuration.


class NpuOperation(NamedTuple):
    kind: str
    parameter: int
    changes: dict[str, int]  # The registers that were set since the operation before.
    waits: tuple[tuple[int, int], ...] = ()  # Since then too: each one's command and count.


def parse(payload: bytes) -> tuple[Configuration, list[NpuOperation]]:
    accelerator, words = unframed(as_cop1(payload))
    return accelerator, _operations(words, accelerator)


def as_cop1(payload: bytes) -> bytes:
    """Vela insists on its newer header where inputs and outputs have regions of their own. Runtimes read the older."""
    if not payload.startswith(_NEWER_MAGIC) or len(payload) < _NEWER_HEADER.size:
        return payload
    length, *configuration = _NEWER_HEADER.unpack_from(payload)
    header = _MAGIC + struct.pack("<6I", 1 << 20 | _CONFIGURATION, *configuration, *[_FILLER] * 3)
    return header + announced((length + 24 - _NEWER_HEADER.size) // 4) + payload[_NEWER_HEADER.size :]


def announced(words: int) -> bytes:
    """The last word of a header."""
    return struct.pack("<I", (words & 0xFFFF) << 16 | bits(words, 16, 8) << 8 | _COMMANDS)


def unframed(payload: bytes) -> tuple[Configuration, tuple[int, ...]]:
    """The words that follow the header."""
    if not payload.startswith(_MAGIC):
        raise StreamError("the command stream does not start with COP1")
    if len(payload) % 4:
        raise StreamError("the command stream is cut short within a word")
    words = struct.unpack(f"<{len(payload) // 4}I", payload)
    accelerator, at = None, 1
    while at < len(words):
        action = bits(words[at], 0, 8)
        if action == _FILLER:
            at += 1
        elif action == _CONFIGURATION:
            if at + 2 >= len(words):
                break
            accelerator = accelerators.configured(words[at + 1])
            at += 3
        elif action == _COMMANDS:
            if accelerator is None:
                raise StreamError("the header names no accelerator")
            length, commands = bits(words[at], 8, 8) << 16 | words[at] >> 16, words[at + 1 :]
            if length != len(commands):
                raise StreamError(f"the header announces {length} words of commands, and {len(commands)} follow")
            return accelerator, commands
        else:
            raise StreamError(f"unknown driver action {action} in the header")
    raise StreamError("the command stream is cut short within its header")


def _operations(commands: tuple[int, ...], accelerator: Configuration) -> list[NpuOperation]:
    names = registers.U85_REGISTERS if accelerator.is_u85 else registers.U55_REGISTERS
    kinds = registers.U85_OPERATIONS if accelerator.is_u85 else registers.U55_OPERATIONS
    operations: list[NpuOperation] = []
    changes: dict[str, int] = {}
    waits: list[tuple[int, int]] = []
    words = iter(commands)
    for word in words:
        code, parameter = word & 0xFFFF, word >> 16
        if code in names:
            changes[names[code]] = parameter << 32 | next(words, 0) if code & registers.PAYLOAD else parameter
        elif code in kinds:
            operations.append(NpuOperation(kinds[code], parameter, changes, tuple(waits)))
            changes, waits = {}, []
        elif code in (registers.DMA_WAIT, registers.KERNEL_WAIT):
            waits.append((code, bits(parameter, 0, 4)))
        elif code == registers.STOP:
            if any(word & 0xFFFF != registers.STOP for word in words):
                raise StreamError(f"commands follow the STOP before operation {len(operations)}")
            return operations
        elif code not in registers.WITHOUT_EFFECT:
            raise StreamError(f"unknown command {code:#06x} before operation {len(operations)}")
    raise StreamError(f"the commands end without a STOP, after {len(operations)} operations")

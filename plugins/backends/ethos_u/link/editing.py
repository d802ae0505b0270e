"""A command stream whose operations can be given other values in their registers."""

import struct
from dataclasses import dataclass, field

from ..executor import commands, registers
from ..executor.registers import DMA_WAIT, KERNEL_WAIT, PAYLOAD, Registers, bits


@dataclass(eq=False)
class EditedOperation:
    kind: str
    parameter: int
    registers: Registers  # All of them, as Vela left them for this operation.
    commands: list[str | int]  # Since the operation before: the name of a register that is set, or any other word.
    offset: int  # Of its own word, in bytes from the first command.
    changes: dict[str, int] = field(default_factory=dict)
    waits: bool = False  # For all that is under way.


class EditedStream:
    def __init__(self, payload: bytes) -> None:
        commands.parse(payload)  # It refuses an unknown command, which might hold an address that must move.
        payload = commands.as_cop1(payload)
        self.accelerator, words = commands.unframed(payload)
        self._header = payload[: -4 * len(words) - 4]
        is_u85 = self.accelerator.is_u85
        names = registers.U85_REGISTERS if is_u85 else registers.U55_REGISTERS
        kinds = registers.U85_OPERATIONS if is_u85 else registers.U55_OPERATIONS
        self._codes = {name: code for code, name in names.items()}
        self.operations: list[EditedOperation] = []
        held, since, remaining = Registers(), list[str | int](), iter(words)
        offset = -4
        for word in remaining:
            offset += 4
            code, parameter = word & 0xFFFF, word >> 16
            since.append(names.get(code, word))
            if code in names:
                held[names[code]] = parameter << 32 | next(remaining) if code & PAYLOAD else parameter
                offset += 4 * bool(code & PAYLOAD)
            elif code in kinds:
                self.operations.append(EditedOperation(kinds[code], parameter, Registers(held), since, offset))
                since = []
        self._ending = [word for word in since if isinstance(word, int)]

    def is_chained(self, operation: EditedOperation, name: str) -> bool:
        """Whether a feature map passes between two operations of a U85 without memory."""
        is_kernel = self.accelerator.is_u85 and operation.kind != "DMA"
        return is_kernel and bits(operation.registers[f"{name}_PRECISION"], 14, 2) == 2

    def chains(self) -> list[list[EditedOperation]]:
        """The operations, in the groups that run as one."""
        chains: list[list[EditedOperation]] = []
        is_open = False
        for operation in self.operations:
            if not is_open:
                chains.append([])
            chains[-1].append(operation)
            if operation.kind != "DMA":
                is_open = self.is_chained(operation, "OFM")
        return chains

    def payload(self) -> bytes:
        """Every command of Vela's stays. A register is set once more only where its value would otherwise be wrong."""
        words: list[int] = []
        held, changed = Registers(), dict[str, None]()
        for operation in self.operations:
            wanted = Registers(operation.registers | operation.changes)
            changed |= dict.fromkeys(operation.changes)
            own = [name for name in operation.commands if isinstance(name, str)]
            # A DMA reads no register of the kernels, and they read none of its.
            is_dma = operation.kind == "DMA"
            stale = [name for name in changed if held[name] != wanted[name] and name.startswith("DMA") == is_dma]
            for name in (*own, *(name for name in stale if name not in own)):
                code, held[name] = self._codes[name], wanted[name]
                words += [code | held[name] >> 32 << 16, bits(held[name], 0, 32)] if code & PAYLOAD else []
                words += [] if code & PAYLOAD else [code | held[name] << 16]
            words += [KERNEL_WAIT, DMA_WAIT] * operation.waits
            words += [word for word in operation.commands if isinstance(word, int)]
        words += self._ending
        return self._header + commands.announced(len(words)) + struct.pack(f"<{len(words)}I", *words)

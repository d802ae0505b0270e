"""Weights in spare SRAM: the stream is edited to read some or all of them from a copy there.

With all of them, it is Vela's stream for a board with SRAM alone. With some, it is that for the real board, and each
layer has the cycles that Vela gives it with its weights in the one memory or in the other.
"""

import io
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from .archive import ARENA
from .board import VelaBoard
from .executor.contents import opened, read
from .executor.memory import RESIDENT, WEIGHTS
from .link.accesses import Access, accesses
from .link.editing import EditedStream
from .link.state import shortened
from .link.weights import blocks
from .vela.compiler import ATTRIBUTED, Row, VelaResult, compile_tosa

_KEPT = [
    *(f"{side}_{key}" for side in ("input", "output") for key in ("shape", "elem_size", "region", "offset")),
    *(f"{area}_{key}" for area in ("scratch", "scratch_fast") for key in ("region", "size")),
]
IN_SRAM = "--memory-mode=Sram_Only"  # Vela takes the last of a repeated flag.


def all_resident(stream: VelaResult) -> tuple[VelaResult, bytes]:
    """The stream with its costs, and the edited archive."""
    edit = _Edit(stream)
    return edit.applied(edit.rows(), stream.operations)


def partly_resident(tosa: bytes, board: VelaBoard, stream: VelaResult, spare: int) -> tuple[VelaResult, bytes] | None:
    """The layers that gain most for each byte come first."""
    edit = _Edit(replace(compile_tosa(tosa, board, (*stream.flags, ATTRIBUTED)), flags=stream.flags))
    in_sram = dict(_numbered(compile_tosa(tosa, board, (*stream.flags, IN_SRAM)).operations))
    rows = list(edit.stream.operations)
    faster = {
        # Vela may have scheduled the other run otherwise, so the traffic of this one is a floor.
        at: replace(
            row, cycles=max(other.cycles, row.sram_cycles), memory_cycles=max(other.memory_cycles, row.sram_cycles)
        )
        for at, (key, row) in enumerate(_numbered(rows))
        if at in edit.rows() and (other := in_sram.get(key))
    }
    gains = {at: gain for at, row in faster.items() if (gain := rows[at].cycles - row.cycles) > 0}
    chosen: set[int] = set()
    for at in sorted(gains, key=lambda at: -gains[at] / edit.size({at})):
        if edit.size(chosen | {at}) <= spare:
            chosen.add(at)
            rows[at] = faster[at]
    return edit.applied(chosen, rows) if chosen else None


def _numbered(rows: Sequence[Row]) -> Iterator[tuple[tuple[str, str, int], Row]]:
    seen: Counter[tuple[str, str]] = Counter()
    for row in rows:
        seen[row.tensor, row.kind] += 1
        yield (row.tensor, row.kind, seen[row.tensor, row.kind]), row


class _Edit:
    """Which of Vela's rows reads each block of the constants, itself or through a buffer that a transfer fills."""

    def __init__(self, stream: VelaResult) -> None:
        self.stream, raw = stream, read(stream.archive)
        self._commands, self._weights = EditedStream(raw.commands), raw.weights
        self._buffered: dict[Access, list[Access]] = defaultdict(list)  # By the source of their transfer.
        owners: dict[Access, int] = {}
        transfers: list[tuple[Access, Access]] = []
        ends = [end for end, _ in stream.owners]
        for operation in self._commands.operations:
            touched = accesses(self._commands, operation)
            owner = stream.owners[min(bisect_left(ends, operation.offset), len(ends) - 1)][1] if ends else 0
            owners |= {access: owner for access in touched if access.region == WEIGHTS}
            if [access.region for access in touched] == [WEIGHTS, ARENA] and operation.kind == "DMA":
                transfers.append((touched[0], touched[1]))
            for access in touched:
                if access.region == ARENA and access.name.startswith(("WEIGHT", "SCALE")):
                    source = next(x for x, to in reversed(transfers) if to.start <= access.start < to.stop)
                    self._buffered[source].append(access)
                    owners[source] = owner
        self._owners, self._blocks = owners, blocks(list(owners))
        self._read_by: dict[int, set[int]] = defaultdict(set)
        for index, (_, _, members) in enumerate(self._blocks):
            for access in members:
                self._read_by[owners[access]].add(index)

    def rows(self) -> Collection[int]:
        return self._read_by.keys()

    def size(self, rows: Collection[int]) -> int:
        return sum(self._blocks[at][1] - self._blocks[at][0] for at in self._blocks_of(rows))

    def _blocks_of(self, rows: Collection[int]) -> set[int]:
        return {index for row in rows for index in self._read_by[row]}

    def applied(self, chosen: Collection[int], rows: Sequence[Row]) -> tuple[VelaResult, bytes]:
        """A transfer that is no longer needed keeps a few bytes, so every wait stays as Vela wrote it."""
        stored, moved = {WEIGHTS: bytearray(), RESIDENT: bytearray()}, self._blocks_of(chosen)
        for index, (start, stop, members) in enumerate(self._blocks):
            region = RESIDENT if index in moved else WEIGHTS
            distance = len(stored[region]) - start
            stored[region] += self._weights[start:stop].ljust(stop - start, b"\0")
            for access in members:
                access.move(region, distance)
                if region == RESIDENT and (readers := self._buffered.get(access)):
                    registers = access.operation.registers
                    for reader in readers:
                        reader.move(RESIDENT, distance + access.start - registers.address("DMA0_DST"))
                    access.operation.changes |= shortened(registers)
        with opened(self.stream.archive) as file:
            arrays = {key: file[key] for key in _KEPT}
        contents = {
            "cmd_data": self._commands.payload(),
            "weight_data": stored[WEIGHTS],
            "resident_data": stored[RESIDENT],
        }
        np.savez(
            archive := io.BytesIO(), **arrays | {key: np.frombuffer(bytes(x), np.uint8) for key, x in contents.items()}
        )
        saved = sum(old.cycles - new.cycles for old, new in zip(self.stream.operations, rows, strict=True))
        stream = replace(
            self.stream,
            cycles=self.stream.cycles - saved,
            ram_bytes=self.stream.ram_bytes + len(stored[RESIDENT]),
            flash_bytes=sum(map(len, contents.values())),
            operations=tuple(rows),
        )
        return stream, archive.getvalue()

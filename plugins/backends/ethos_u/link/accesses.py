"""The memory that each operation reads and writes, from its registers alone."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..executor.registers import WEIGHT_STREAMS, Registers, bits
from ..hardware import BRICK
from .editing import EditedOperation, EditedStream

_SCALAR = 8  # As the U85's broadcast mode.
_UNARY = {5, 6, 7, 36}  # Elementwise modes.
_POOL_OF_NOTHING, _FROM_IFM2 = 4, 2


@dataclass(frozen=True)
class Access:
    """A span that holds all that is touched through one address."""

    operation: EditedOperation
    name: str  # Such as IFM2 or DMA0_SRC.
    selector: str  # The register that has its region in the low bits.
    bases: tuple[str, ...]  # The registers that hold its addresses.
    start: int
    stop: int
    layout: tuple[int, ...] = ()  # Equal for two accesses that visit the same offsets in the same order.

    @property
    def region(self) -> int:
        return bits(self.operation.registers[self.selector], 0, 3)

    @property
    def writes(self) -> bool:
        return self.name in ("OFM", "DMA0_DST")

    def move(self, region: int, distance: int) -> None:
        registers, changes = self.operation.registers, self.operation.changes
        changes[self.selector] = registers[self.selector] & ~7 | region
        changes |= {base: bits(registers[base] + distance, 0, 40) for base in self.bases}  # An unused tile may wrap.


def accesses(stream: EditedStream, operation: EditedOperation) -> list[Access]:
    if operation.kind == "DMA":
        return list(_of_transfer(operation, stream.accelerator.is_u85))
    names = [
        name for name in _feature_maps(operation, stream.accelerator.is_u85) if not stream.is_chained(operation, name)
    ]
    return [*(_of_feature_map(operation, name) for name in names), *_of_weights(operation)]


def has_weights(operation: EditedOperation) -> bool:
    return operation.kind in ("CONV", "DEPTHWISE") and not operation.parameter


def _feature_maps(operation: EditedOperation, is_u85: bool) -> Iterator[str]:
    registers, kind, mode = operation.registers, operation.kind, operation.parameter
    if kind == "ELEMENTWISE":
        is_scalar = registers["IFM2_BROADCAST"] == _SCALAR if is_u85 else bits(registers["IFM2_BROADCAST"], 7)
        used = [registers["IFM_BROADCAST"] != _SCALAR, mode not in _UNARY and not is_scalar, True]
    else:
        accumulators = registers["ACC_FORMAT"] if is_u85 and kind != "RESIZE" else 0
        has_second = (kind, mode) == ("CONV", 1) or bits(accumulators, 4, 2) == _FROM_IFM2
        used = [(kind, mode) != ("POOL", _POOL_OF_NOTHING), has_second, not bits(accumulators, 6)]
    return (name for name, is_used in zip(("IFM", "IFM2", "OFM"), used, strict=True) if is_used)


def _of_feature_map(operation: EditedOperation, name: str) -> Access:
    """The first tile is as large as the map, unless there are several."""
    registers = operation.registers
    precision = registers[f"{name}_PRECISION"]
    size, is_bricked = 1 << bits(precision, 1 if name == "OFM" else 2, 2), bits(precision, 6)
    down, across, deep = (registers.stride(f"{name}_STRIDE_{axis}") for axis in "YXC")
    is_dense = name != "OFM" and (operation.kind == "CONV" or (operation.kind, operation.parameter) == ("POOL", 2))
    depth = registers["IFM_DEPTH_M1" if is_dense else "OFM_DEPTH_M1"] + 1
    if operation.kind == "ELEMENTWISE" and bits(registers[f"{name}_BROADCAST"], 2):
        depth = 1
    steps = [registers[f"{name}_HEIGHT0_M1"] * down, registers[f"{name}_WIDTH0_M1"] * across]
    steps.append((depth - 1) // BRICK * deep + BRICK * size if is_bricked else depth * size)
    tiles = tuple(f"{name}_BASE{tile}" for tile in range(4))
    tiles = tiles if any(registers[tile] for tile in tiles[1:]) else tiles[:1]
    bases = [registers.address(tile) for tile in tiles]
    start, stop = min(bases) + sum(min(step, 0) for step in steps), max(bases) + sum(max(step, 0) for step in steps)
    is_plain = not registers[f"{name}_BROADCAST"] or operation.kind != "ELEMENTWISE"
    is_plain = is_plain and len(tiles) == 1 and not is_bricked and not (name == "OFM" and bits(precision, 9, 5))
    return Access(operation, name, f"{name}_REGION", tiles, start, stop, (size, down, across) if is_plain else ())


def _of_weights(operation: EditedOperation) -> Iterator[Access]:
    registers = operation.registers
    has_records = operation.kind in ("CONV", "DEPTHWISE", "POOL") and not bits(registers["OFM_PRECISION"], 8)
    for name in (*WEIGHT_STREAMS * has_weights(operation), *("SCALE", "SCALE1") * has_records):
        if length := bits(registers[f"{name}_LENGTH"], 0, 32):
            start = registers.address(base := f"{name}_BASE")
            yield Access(operation, name, f"{name.rstrip('123')}_REGION", (base,), start, start + length)


def _of_transfer(operation: EditedOperation, is_u85: bool) -> Iterator[Access]:
    registers = operation.registers
    planes, rows = _planes_and_rows(registers, is_u85)
    for name in ("DMA0_SRC", "DMA0_DST"):
        word, start = registers[f"{name}_REGION"], registers.address(name)
        if is_indexed := bits(word, 11):
            first = registers.address("DMA0_IDX")
            stop = first + planes * 4 * rows + (planes - 1) * registers.stride("DMA0_IDX_SKIP1")
            yield Access(operation, "DMA0_IDX", "DMA0_IDX_REGION", ("DMA0_IDX",), first, stop)
        last_row = bits(registers["DMA0_IDX_MAX"], 0, 31) if is_indexed else rows - 1
        steps = (planes - 1) * registers.stride(f"{name}_STRIDE1"), last_row * registers.stride(f"{name}_STRIDE0")
        low, high = sum(min(step, 0) for step in steps), sum(max(step, 0) for step in steps)
        if not bits(word, 8):  # The NPU's own memory.
            stop, layout = start + high + registers.address("DMA0_LEN"), () if is_indexed else steps
            yield Access(operation, name, f"{name}_REGION", (name,), start + low, stop, layout)


def _planes_and_rows(registers: Registers, is_u85: bool) -> tuple[int, int]:
    mode = bits(registers["DMA0_SRC_REGION"], 9, 2) if is_u85 else 0
    return registers["DMA0_SIZE1"] if mode > 1 else 1, registers["DMA0_SIZE0"] if mode else 1


def extent(payload: bytes, region: int) -> int:
    """A bound on the bytes of a region that a stream uses."""
    stream = EditedStream(payload)
    return max((x.stop for each in stream.operations for x in accesses(stream, each) if x.region == region), default=0)

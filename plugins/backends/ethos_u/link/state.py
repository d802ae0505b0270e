"""Updating state where it lies: a stream's output is put over its input, if no read then comes too late."""

from collections.abc import Mapping, Sequence

from ..executor.registers import bits
from .accesses import Access
from .editing import EditedOperation

_TRIFLE = 16  # Bytes.
Chain = Sequence[EditedOperation]


def overlay(chains: Sequence[Chain], reads: Sequence[Access], writes: Sequence[Access], distance: int) -> bool:
    """Whether the tensor that is written can lie over the one that is read, whose addresses are less by `distance`.

    If so, the stream is edited for it, but for those addresses.
    """
    step = {operation: index for index, chain in enumerate(chains) for operation in chain}

    def coincide(read: Access, write: Access) -> bool:
        is_alike = bool(read.layout) and read.layout == write.layout and read.start + distance == write.start
        return is_alike and step[read.operation] == step[write.operation]

    copies = {w.operation for w in writes if w.operation.kind == "DMA" and any(coincide(r, w) for r in reads)}
    reads, writes = ([each for each in side if each.operation not in copies] for side in (reads, writes))
    first = min((step[write.operation] for write in writes), default=len(chains))
    for read in (read for read in reads if step[read.operation] >= first):
        if not (all(map(_is_pointwise, chains[step[read.operation]])) and any(coincide(read, w) for w in writes)):
            return False
    for copy in copies:
        copy.changes |= shortened(copy.registers)
    if writes and any(step[read.operation] < first for read in reads):
        chains[first][0].waits = True  # Vela saw no reason for the write to wait for those reads.
    return True


def _is_pointwise(operation: EditedOperation) -> bool:
    """Whether each element is read just before the same one is written, as where Vela itself reuses an input."""
    registers = operation.registers
    window = ("KERNEL_WIDTH_M1", "KERNEL_HEIGHT_M1", "IFM_UPSCALE", "IFM_PAD_TOP", "IFM_PAD_LEFT")
    is_copy = operation.parameter != 2 and not any(registers[name] for name in window)  # Mode 2 sums the channels.
    is_copy = is_copy and not bits(registers["KERNEL_STRIDE"], 0, 2) and not registers["KERNEL_STRIDE"] >> 6
    return operation.kind == "ELEMENTWISE" or (operation.kind == "POOL" and is_copy)


def shortened(registers: Mapping[str, int]) -> dict[str, int]:
    """A copy onto itself keeps a few bytes, since the waits that follow it count transfers."""
    sizes = {name: 1 for name in ("DMA0_SIZE0", "DMA0_SIZE1") if name in registers}
    return {"DMA0_LEN": min(registers["DMA0_LEN"], _TRIFLE), **sizes}

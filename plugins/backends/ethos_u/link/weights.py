"""One pool of constants for several streams, in which equal blocks are stored once."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from ..executor.convolution import stored_weights, weight_order
from ..executor.errors import StreamError
from ..executor.machine import Machine
from ..executor.memory import WEIGHTS, Regions
from ..executor.registers import WEIGHT_STREAMS, bits
from ..executor.weights import WeightCache
from .accesses import Access, accesses, has_weights
from .editing import EditedOperation, EditedStream

ALIGNMENT = 16
_MOST_OVERSHOOT = 1 << 24  # Bytes. A span is a bound, so it may end past the constants, but not this far.
_BLOCK_DEPTH = "OFM_BLK_DEPTH_M1"
_PLACES = [f"{name}_{part}" for name in WEIGHT_STREAMS for part in ("BASE", "LENGTH")]


def pooled(streams: Sequence[EditedStream], weights: Sequence[bytes]) -> bytes:
    """The pool. The streams are edited to read from it."""
    layers = [layer for pair in zip(streams, weights, strict=True) for layer in _layers(*pair)]
    borrowed = _borrowed(layers)
    offsets: dict[bytes, int] = {}
    size = 0
    for stream, own in zip(streams, weights, strict=True):
        reads = [
            access
            for operation in stream.operations
            for access in accesses(stream, operation)
            if access.region == WEIGHTS and not (operation in borrowed and access.name in WEIGHT_STREAMS)
        ]
        for start, stop, members in blocks(reads):
            if start < 0 or stop > len(own) + _MOST_OVERSHOOT:
                raise StreamError(f"a stream cannot be linked: it reads bytes {start} to {stop} of {len(own)} weights")
            block = own[start:stop].ljust(stop - start, b"\0")
            if block not in offsets:
                offsets[block], size = size, size + len(block)
            for access in members:
                access.move(WEIGHTS, offsets[block] - start)
    for operation, lender in borrowed.items():
        operation.changes |= {
            name: (lender.registers | lender.changes).get(name, 0) for name in _PLACES if name in lender.registers
        }
    return b"".join(offsets)


def blocks(reads: Sequence[Access]) -> list[tuple[int, int, list[Access]]]:
    """Spans that overlap must move together."""
    found: list[tuple[int, int, list[Access]]] = []
    for access in sorted(reads, key=lambda access: access.start):
        start, stop, members = (
            access.start - access.start % ALIGNMENT,
            access.stop + -access.stop % ALIGNMENT,
            list[Access](),
        )
        if found and start < found[-1][1]:
            start, end, members = found.pop()
            stop = max(stop, end)
        members.append(access)
        found.append((start, stop, members))
    return found


@dataclass(frozen=True)
class _Layer:
    """A convolution that reads its weights where they are stored."""

    chain: list[EditedOperation]  # It comes first.
    following: list[EditedOperation]  # The next chain.
    machine: Machine

    @property
    def depth(self) -> int:
        return self.chain[0].registers[_BLOCK_DEPTH] + 1

    @property
    def form(self) -> Hashable:
        """All that the order of its weights depends on, but for the block's depth."""
        operation = self.chain[0]
        return weight_order(self.machine, operation.kind == "DEPTHWISE"), operation.registers["OFM_DEPTH_M1"]

    def digest(self) -> bytes:
        values = stored_weights(self.machine, self.chain[0].kind == "DEPTHWISE").values
        self.machine.weights.start_run()  # It forgets them in time.
        return hashlib.sha256(np.ascontiguousarray(values).data).digest()


def _layers(stream: EditedStream, weights: bytes) -> list[_Layer]:
    memory, cache = Regions({WEIGHTS: np.frombuffer(weights, np.uint8)[None]}, 0), WeightCache()
    memory.largest = 1 << 40  # No feature map is touched.
    chains = [kernels for chain in stream.chains() if (kernels := [each for each in chain if each.kind != "DMA"])]
    layers = []
    for chain, following in zip(chains, [*chains[1:], []], strict=False):
        registers = chain[0].registers
        shares_sums = stream.accelerator.is_u85 and any(
            bits(each.registers["ACC_FORMAT"], 4, 3) for each in (*chain, *following[:1])
        )
        is_alone = not shares_sums and len({each.registers[_BLOCK_DEPTH] for each in chain}) == 1
        if has_weights(chain[0]) and registers["WEIGHT_REGION"] == WEIGHTS and is_alone:
            layers.append(_Layer(chain, following, Machine(stream.accelerator, memory, cache, registers)))
    return layers


def _borrowed(layers: Sequence[_Layer]) -> dict[EditedOperation, EditedOperation]:
    """For each layer that can do so, the one whose encoding of the same weights it now reads.

    Vela orders weights by the depth of the layer's output block, which is the greater the fewer positions there are.
    A shallower block always fits where a deeper one did, so all take the shallowest.
    """
    by_form: dict[Hashable, list[_Layer]] = defaultdict(list)
    for layer in layers:
        by_form[layer.form].append(layer)
    borrowed = {}
    for alike in (alike for alike in by_form.values() if len({layer.depth for layer in alike}) > 1):
        lenders: dict[bytes, _Layer] = {}
        for layer in sorted(alike, key=lambda layer: layer.depth):
            lender = lenders.setdefault(layer.digest(), layer)
            if lender.depth < min(layer.depth, layer.chain[0].registers["OFM_DEPTH_M1"] + 1):
                borrowed[layer.chain[0]] = lender.chain[0]
                for operation in layer.chain:
                    operation.changes[_BLOCK_DEPTH] = lender.depth - 1
                for operation in (*layer.chain, *layer.following):  # A chain has one value for all its operations.
                    operation.changes["BLOCKDEP"] = 0  # Vela's overlap of two operations was for other blocks.
    return borrowed

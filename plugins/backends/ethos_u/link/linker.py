"""Giving each stream its addresses in the pool of weights and in one arena: scratch, then ports, then the state."""

import io
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from armpipe import api

from ..archive import ARENA, FIRST_OF_PORTS, npu_step
from ..executor import StreamError
from ..executor.contents import Contents, Span, read
from .accesses import Access, accesses
from .editing import EditedStream
from .state import overlay
from .weights import ALIGNMENT, pooled


def flags_for_linking(job: api.Job) -> list[str]:
    """Ports apart show which accesses are to state. Buffers and the fast decoder would each change an encoding."""
    apart, alike = ["--separate-io-regions", "--cop-format=COP2"], ["--disable-buffering", "--disable-fwd"]
    return apart * job.shares_state + alike * job.shares_weights


def link(
    partitions: Sequence[api.Partition], state: Sequence[Mapping[str, int]], state_bytes: int
) -> list[dict[str, bytes]]:
    archives = [read(partition.files["stream"]) for partition in partitions]
    streams = [EditedStream(archive.commands) for archive in archives]
    weights = pooled(streams, [archive.weights for archive in archives])
    layouts = list(map(_PortLayout, partitions, archives, streams, state))
    start = max(layout.size for layout in layouts)
    return [{"linked": layout.archive(start, state_bytes), "weights": weights} for layout in layouts]


class _PortLayout:
    """Where one stream's ports go."""

    def __init__(self, partition: api.Partition, raw: Contents, stream: EditedStream, state: Mapping[str, int]) -> None:
        npu_step(partition)  # It refuses tensors that are not the partition's ports.
        self.vela, self.stream = partition.files["stream"], stream
        self.sides = {"input": raw.inputs, "output": raw.outputs}
        self.accesses: dict[Span, list[Access]] = defaultdict(list)
        apart = [x for x in dict.fromkeys(raw.inputs + raw.outputs) if x.region >= FIRST_OF_PORTS]
        for access in (access for operation in stream.operations for access in accesses(stream, operation)):
            if access.region >= FIRST_OF_PORTS:
                self.accesses[_holder(apart, access)].append(access)
        used = [port for port in partition.inputs if port.name not in partition.unread]
        given = zip(used, raw.inputs, strict=True)
        self.in_state = {x: state[port.name] for port, x in given if port.name in state and x in apart}
        by_offset, chains = {offset: x for x, offset in self.in_state.items()}, stream.chains()
        for port, new in zip(partition.outputs, raw.outputs, strict=True):
            if port.name in state and new in apart and new not in self.in_state:
                old = by_offset.get(state[port.name], new)
                reads = self.accesses[old] if old is not new else []
                writes = [access for access in self.accesses[new] if access.writes]
                if overlay(chains, reads, writes, new.start - old.start):
                    self.in_state[new] = state[port.name]
        self.size, self.in_scratch = _aligned(raw.scratch.size), {}
        for x in (x for x in apart if x not in self.in_state):
            self.in_scratch[x], self.size = self.size, self.size + _aligned(x.size)

    def archive(self, state_start: int, state_bytes: int) -> bytes:
        """As Vela's, without the weights."""
        offsets = self.in_scratch | {x: state_start + offset for x, offset in self.in_state.items()}
        for x, offset in offsets.items():
            for access in self.accesses[x]:
                access.move(ARENA, offset - x.start)
        with np.load(io.BytesIO(self.vela)) as file:
            kept = [f"{side}_{key}" for side in self.sides for key in ("shape", "elem_size")]
            arrays = {key: file[key] for key in (*kept, "scratch_region", "scratch_fast_region", "scratch_fast_size")}
        arrays["cmd_data"] = np.frombuffer(self.stream.payload(), np.uint8)
        arrays["state_offset"] = np.array(state_start if state_bytes else self.size)
        arrays["scratch_size"] = arrays["state_offset"] + state_bytes
        arrays |= {f"{name}_shape": arrays[f"{name}_size"].reshape(1) for name in ("scratch", "scratch_fast")}
        for side, tensors in self.sides.items():
            arrays[f"{side}_region"] = np.array([ARENA if x in offsets else x.region for x in tensors], np.int64)
            arrays[f"{side}_offset"] = np.array([offsets.get(x, x.start) for x in tensors], np.int64)
        np.savez(file := io.BytesIO(), **arrays)
        return file.getvalue()


def _holder(ports: Sequence[Span], access: Access) -> Span:
    address = access.operation.registers.address(access.bases[0])
    for port in ports:
        if port.region == access.region and port.start <= address < port.stop:
            return port
    raise StreamError(f"a stream cannot be linked: no port is at byte {address} of region {access.region}")


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT

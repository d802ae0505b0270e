"""An ExecuTorch program. Each method calls the Ethos-U delegate, and kernels for the CPU's work."""

import json
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from armpipe import api

from .listing import ALIGNMENT, JOB, VIEW, KernelCall, Listing, Table, Tensor, ints
from .pte_kernels import RUNTIME, TYPES, uses
from .steps import listing_of

_NULL, _INT, _BOOL, _DOUBLE, _TENSOR, _STRING, _INT_LIST = range(1, 8)  # Members of the schema's union of values.
_TENSOR_LIST = 10
_KERNEL_CALL, _DELEGATE_CALL = 1, 2
_RANK = 6  # Of every shape in the delegate's payload.
_HEADER = struct.Struct("<4sI3Q")  # Its mark and its length, the program's size, and the segments' offset and size.


@dataclass
class _Data:
    """What a program's methods share. Equal blocks are stored once."""

    constants: dict[bytes, int] = field(default_factory=dict)  # Index 0 stands for no constant.
    jobs: dict[api.NpuStep, int] = field(default_factory=dict)
    in_segments: bool = False  # Whether the payloads follow the FlatBuffer, after the constants, or lie in it.


class _Method:
    def __init__(self, listing: Listing, data: _Data, target: str) -> None:
        self.values: list[Table] = []
        self.operators: dict[str, int] = {}
        self.delegates: list[Table] = []
        self._listing, self._data, self._target, self._tensors = listing, data, target, dict[Tensor, int]()

    def plan(self, name: str) -> Table:
        memory = self._listing.plan()
        inputs = list(map(self._value, self._listing.inputs))
        instructions = [self._instruction(call) for call in self._listing.calls if call.name != VIEW]
        outputs = list(map(self._value, self._listing.outputs))
        return {
            0: name,
            1: _containers(len(inputs), len(outputs)),
            2: self.values,
            3: ints(inputs),
            4: ints(outputs),
            5: [{0: ints([]), 1: ints([]), 2: instructions}],
            6: [dict(enumerate(kernel.split("."))) for kernel in self.operators],
            7: self.delegates,
            8: np.array([0, memory], np.int64),
        }

    def _instruction(self, call: KernelCall) -> Table:
        """A kernel's arguments are those of its schema, then what it returns."""
        arguments: list[Any]
        if call.name == JOB:
            kind, index, arguments = _DELEGATE_CALL, self._delegate(call.attrs["step"]), [*call.inputs, *call.outputs]
        else:
            kind, index = _KERNEL_CALL, self.operators.setdefault(call.name, len(self.operators))
            returned = [*call.outputs] if len(call.outputs) > 1 else call.outputs[0]
            arguments = [*call.attrs["arguments"], *call.outputs, returned]
        return {0: np.uint8(kind), 1: {0: np.int32(index), 1: ints(map(self._value, arguments))}}

    def _delegate(self, step: api.NpuStep) -> int:
        settings = {"output_format": "vela", "target": self._target}
        specs = [{0: key, 1: np.frombuffer(value.encode(), np.uint8)} for key, value in settings.items()]
        index, in_segments = self._data.jobs.setdefault(step, len(self._data.jobs)), self._data.in_segments
        place: Table = {0: np.int8(1), 1: np.uint32(index + 1)} if in_segments else {1: np.uint32(index)}
        self.delegates.append({0: "EthosUBackend", 1: place, 2: specs})
        return len(self.delegates) - 1

    def _value(self, value: Any) -> int:
        match value:
            case Tensor():
                if value not in self._tensors:
                    self._tensors[value] = self._add(_TENSOR, self._tensor(value))
                return self._tensors[value]
            case None:
                return self._add(_NULL, {})
            case bool():
                return self._add(_BOOL, {0: np.bool_(value)})
            case float():
                return self._add(_DOUBLE, {0: np.float64(value)})
            case str():
                return self._add(_STRING, {0: value})
            case [Tensor(), *_]:
                return self._add(_TENSOR_LIST, {0: ints(map(self._value, value))})
            case list():
                return self._add(_INT_LIST, {0: np.array(list(map(self._value, value)), np.int64)})
        return self._add(_INT, {0: np.int64(value)})

    def _add(self, kind: int, fields: Table) -> int:
        self.values.append({0: np.uint8(kind), 1: fields})
        return len(self.values) - 1

    def _tensor(self, x: Tensor) -> Table:
        fields: Table = {0: np.int8(TYPES[x.dtype]), 2: ints(x.shape), 3: np.arange(len(x.shape), dtype=np.uint8)}
        if x.constant is None:
            return fields | {6: {0: np.uint32(1), 1: np.uint32(x.offset or 0)}}  # In the first planned buffer.
        constants = self._data.constants
        return fields | {5: np.uint32(constants.setdefault(x.constant.tobytes(), len(constants) + 1))}


def kernels(firmware: api.Firmware, floats: bool) -> list[str]:
    calls = (call for own in _methods(firmware).values() for call in _in_kernels(own, floats).calls)
    return sorted({call.name for call in calls} - {JOB, VIEW})


def _methods(firmware: api.Firmware) -> dict[str, api.Firmware]:
    return {method.name: method.firmware for method in firmware.methods} or {"forward": firmware}


def write(firmware: api.Firmware, floats: bool, cached: bool) -> bytes:
    data = _Data(in_segments=bool(firmware.methods))
    plans = [
        _Method(_in_kernels(own, floats), data, firmware.target).plan(name) for name, own in _methods(firmware).items()
    ]
    blocks = [_padded(content) for content in data.constants]
    offsets, body = np.cumsum([0, 0, *map(len, blocks)], dtype=np.uint64)[:-1], b"".join(blocks)
    segments: list[Table] = [{1: np.uint64(len(body))}]
    jobs = [job.uncached() if job.uncached and not cached else job for job in data.jobs]
    inline = [] if data.in_segments else [{0: _joined(_blocks(job))} for job in jobs]
    spans: dict[int, Table] = {}
    for weights in dict.fromkeys(job.weights for job in jobs) if data.in_segments else ():
        sharing = [at for at, job in enumerate(jobs) if job.weights == weights]
        whole, starts = _nested([jobs[at] for at in sharing])
        for at, start in zip(sharing, starts, strict=True):
            spans[at] = {0: np.uint64(len(body) + start), 1: np.uint64(len(whole) - start)}
        body += whole
    segments += [spans[at] for at in sorted(spans)]
    return _with_segment(
        api.write_flatbuffer({1: plans, 2: [], 3: inline, 4: segments, 5: {1: offsets}}, b"ET12"), body
    )


def _in_kernels(firmware: api.Firmware, floats: bool) -> Listing:
    """The listing with the runtime's kernels in place of the primitives."""
    listing = listing_of(firmware, RUNTIME, floats)
    calls, listing.calls = listing.calls, []
    for call in calls:
        if call.name in (JOB, VIEW):
            listing.calls.append(call)
            continue
        for use in uses(call):
            items = [item for value in use.arguments for item in (value if isinstance(value, list) else [value])]
            inputs = [item for item in items if isinstance(item, Tensor)]
            listing.calls.append(KernelCall(use.kernel, inputs, use.outputs, {"arguments": use.arguments}))
    return listing


def _with_segment(program: bytes, segment: bytes) -> bytes:
    """Constants and shared payloads follow the FlatBuffer. A header after its first eight bytes says where."""
    if not segment:
        return program
    size, (root,) = len(program) + _HEADER.size, struct.unpack_from("<I", program)
    header = _HEADER.pack(b"eh00", _HEADER.size, size, size + -size % ALIGNMENT, len(segment))
    return _padded(struct.pack("<I", root + _HEADER.size) + program[4:8] + header + program[8:]) + segment


def _padded(content: bytes) -> bytes:
    return content + bytes(-len(content) % ALIGNMENT)


def _containers(inputs: int, outputs: int) -> Table:
    """How the tensors nest in Python, as torch writes a pytree's structure."""

    def node(kind: str | None, context: str | None, children: list[Any]) -> dict[str, Any]:
        return {"type": kind, "context": context, "children_spec": children}

    leaf = node(None, None, [])
    call = [node("builtins.tuple", "null", [leaf] * inputs), node("builtins.dict", "[]", [])]
    result = leaf if outputs == 1 else node("builtins.tuple", "null", [leaf] * outputs)
    return {0: json.dumps([1, node("builtins.tuple", "null", call)]), 1: json.dumps([1, result])}


def _blocks(job: api.NpuStep) -> dict[bytes, bytes]:
    return {
        b"vela_bin_stream": b"",
        b"cmd_data": job.commands,
        b"weight_data": job.weights,
        b"scratch_size": struct.pack("<I", job.arena_bytes),
        b"inputs": _slots([slot for slot in job.inputs if slot.offset is not None]),
        b"outputs": _slots(job.outputs),
        b"vela_end_stream": b"",
    }


def _joined(blocks: dict[bytes, bytes]) -> bytes:
    """Each is a 16-byte name, a length in a further 16 bytes, and padded data."""
    return b"".join(struct.pack("<16sI12x", name, len(data)) + _padded(data) for name, data in blocks.items())


def _nested(jobs: Sequence[api.NpuStep]) -> tuple[bytes, list[int]]:
    """The payloads of jobs that have the same weights, and where each starts. All end with the one copy of those.

    Each has those after it in the unread rest of its `scratch_size`. ExecuTorch's own way to share weights, by name,
    is misread without an error up to 1.4.1.
    """
    heads, rests = b"", []
    for blocks in map(_blocks, reversed(jobs)):
        ending = {name: blocks.pop(name) for name in (b"weight_data", b"vela_end_stream")}
        size = blocks.pop(b"scratch_size")
        heads = _joined(blocks | {b"scratch_size": _padded(size) + heads})
        rests.append(len(heads))
    return heads + _joined(ending), [len(heads) - rest for rest in reversed(rests)]


def _slots(slots: Sequence[api.Slot]) -> bytes:
    words: list[int | None] = [len(slots)]
    for slot in slots:
        shape = (1,) * (_RANK - len(slot.port.shape)) + slot.port.shape
        words += [*shape, slot.port.dtype.numpy.itemsize, slot.offset, slot.region]
    return struct.pack(f"<{len(words)}i", *words)

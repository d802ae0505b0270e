"""A TFLite model: the custom operator `ethos-u` in the form that Vela gives it, among TensorFlow Lite Micro's own."""

from dataclasses import replace

import numpy as np

from armpipe import api

from .listing import ALIGNMENT, COPY, JOB, KernelCall, Listing, Table, Tensor, ints
from .steps import listing_of
from .tflite_kernels import RUNTIME, use

_TYPES = {
    api.DType.FP32: 0,
    api.DType.INT32: 2,
    api.DType.UINT8: 3,
    api.DType.BOOL: 6,
    api.DType.INT16: 7,
    api.DType.INT8: 9,
}
_CUSTOM = 32
_OPTIONS = np.array([1, 4, 1], np.uint8)  # The integer 1 as a FlexBuffer, which the kernel insists on.
_UNPLANNED = -1  # The interpreter places the tensor itself.


def kernels(firmware: api.Firmware) -> list[str]:
    """The calls that register them."""
    calls = _with_regions(listing_of(firmware, RUNTIME)).calls
    return sorted({f"Add{'EthosU' if call.name == JOB else use(call).operator.method}" for call in calls})


def write(firmware: api.Firmware) -> bytes:
    listing = _with_regions(listing_of(firmware, RUNTIME))
    listing.plan()
    indices: dict[Tensor, int] = {}
    codes: dict[int, int] = {}

    def listed(tensors: list[Tensor]) -> api.Array:
        return ints(indices.setdefault(x, len(indices)) for x in tensors)

    operators = []
    for call in listing.calls:
        if call.name == JOB:
            code, inputs, rest = _CUSTOM, call.inputs, Table({5: _OPTIONS})
        else:
            code, inputs = (used := use(call)).operator.code, used.inputs
            rest = {3: np.uint8(used.operator.options), 4: used.options} if used.operator.options else {}
        operands, results = listed([*inputs]), listed([*call.outputs])
        operators.append({0: np.uint32(codes.setdefault(code, len(codes))), 1: operands, 2: results, **rest})
    read = set(indices)
    graph = {1: listed(listing.inputs), 2: listed(listing.outputs), 3: operators, 4: "main"}
    buffers: dict[bytes, int] = {}
    graph[0] = [_tensor(x, buffers) for x in indices]
    offsets = [x.offset if x in read and x.offset is not None else _UNPLANNED for x in indices]
    plan = ints([0, 1, len(offsets), *offsets])  # After its version, and the counts of subgraphs and tensors.
    model = {
        0: np.uint32(3),  # The schema's version.
        1: list(map(_code, codes)),
        2: [graph],
        3: f"{firmware.name} for {firmware.target}, compiled by armpipe",
        4: [{}, *({0: content} for content in buffers), {0: plan.tobytes()}],
        6: [{0: "OfflineMemoryAllocation", 1: np.uint32(len(buffers) + 1)}],
    }
    return api.write_flatbuffer(model, b"TFL3")


def _with_regions(listing: Listing) -> Listing:
    """Each job with the memory that its kernel takes first, and with its ports where the stream has them.

    Another job would overwrite a port, so among other calls a job's ports are copies.
    """
    calls, listing.calls = listing.calls, []

    def placed(x: Tensor, slot: api.Slot) -> Tensor:
        x = x if len(calls) == 1 else replace(x, base=None, constant=None)
        x.offset = slot.offset
        return x

    for call in calls:
        if call.name != JOB:
            listing.calls.append(call)
            continue
        step: api.NpuStep = call.attrs["step"]
        regions = [
            _memory("ethos_u_command_stream", len(step.commands), step.commands),
            _memory("read_only", len(step.weights), step.weights),
            _memory("scratch", step.arena_bytes),
            # Even if empty: a driver with fast memory refuses any region 2 that is larger, whether it is used or not.
            # It has a place of its own, for a driver that has no fast memory to put in its place.
            _memory(
                "scratch_fast",
                step.cache_bytes,
                offset=step.arena_bytes + -step.arena_bytes % ALIGNMENT if step.cache_bytes else 0,
            ),
        ]
        inputs = list(map(placed, call.inputs, (slot for slot in step.inputs if slot.offset is not None)))
        outputs = list(map(placed, call.outputs, step.outputs))
        listing.calls += [KernelCall(COPY, [x], [y]) for x, y in zip(call.inputs, inputs, strict=True) if x is not y]
        listing.calls.append(KernelCall(JOB, regions + inputs, outputs))
        listing.calls += [KernelCall(COPY, [x], [y]) for x, y in zip(outputs, call.outputs, strict=True) if x is not y]
    return listing


def _memory(name: str, size: int, content: bytes | None = None, offset: int = 0) -> Tensor:
    port = api.Port(name, (size,), api.DType.UINT8, None, None, api.DType.UINT8)
    if content is None:
        return Tensor(port.shape, port.dtype, port=port, offset=offset)
    return Tensor(port.shape, port.dtype, np.frombuffer(content, np.uint8), port=port)


def _code(code: int) -> Table:
    """The first field is the older, and stops at 127."""
    return {0: np.int8(min(code, 127)), 2: np.int32(1), 3: np.int32(code)} | ({1: "ethos-u"} if code == _CUSTOM else {})


def _tensor(x: Tensor, buffers: dict[bytes, int]) -> Table:
    if x.dtype not in _TYPES:
        raise api.ArmpipeError(f"{RUNTIME.name} has no {x.dtype}; export the model in float32")
    tensor = {0: ints(x.shape), 1: np.int8(_TYPES[x.dtype]), 3: x.port.name if x.port else ""}
    if x.constant is not None:
        tensor[2] = np.uint32(buffers.setdefault(x.constant.tobytes(), len(buffers) + 1))
    if x.port and x.port.scale is not None:
        tensor[4] = {2: np.array([x.port.scale], np.float32), 3: np.array([x.port.zero_point], np.int64)}
    elif x.port and x.port.coding:
        tensor[4] = {2: np.array(x.port.coding[:1], np.float32), 3: np.array(x.port.coding[1:], np.int64)}
    return tensor

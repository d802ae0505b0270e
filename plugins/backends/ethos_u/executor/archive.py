"""Runs Vela's raw output on samples."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .contents import Span, read
from .errors import StreamError
from .memory import RESIDENT, WEIGHTS
from .program import CommandStream

_PASS_BYTES = 8 << 20  # Samples share a pass up to this much memory. Wide intermediates take some 30 times as much.
_ARENA = 1


class _Archive(NamedTuple):
    program: CommandStream
    constants: dict[int, NDArray[np.uint8]]  # By region.
    sizes: dict[int, int]  # Of the regions that can be written.
    inputs: list[Span]
    outputs: list[Span]
    kept: NDArray[np.intp]  # The bytes of the arena that hold state which is no output, and so must stay as they are.


def run_archive(
    archive: bytes, inputs: Sequence[NDArray[Any]], seed: int = 0, weights: bytes | None = None
) -> list[NDArray[np.uint8]]:
    """Each output's bytes as [samples, bytes]. Inputs have a leading axis of samples. All other memory starts as noise.

    A stream without inputs is run once. A linked archive has no `weights` of its own.
    """
    loaded = _load(bytes(archive), weights)
    samples = len(inputs[0]) if len(inputs) else 1
    rows = _as_bytes(inputs, loaded.inputs, samples)
    outputs = [np.empty((samples, port.size), np.uint8) for port in loaded.outputs]
    noise = np.random.default_rng(seed)
    per_pass = max(_PASS_BYTES // max(sum(loaded.sizes.values()), 1), 1)
    for first in range(0, samples, per_pass):
        count = min(per_pass, samples - first)
        regions = {number: noise.integers(0, 256, (count, size), np.uint8) for number, size in loaded.sizes.items()}
        for port, values in zip(loaded.inputs, rows, strict=True):
            regions[port.region][:, port.start : port.stop] = values[first : first + count]
        regions |= loaded.constants
        before = regions[_ARENA][:, loaded.kept] if loaded.kept.size else None
        loaded.program.run(regions)
        if before is not None and not np.array_equal(before, regions[_ARENA][:, loaded.kept]):
            raise StreamError("it changes state that is not its own")
        for port, values in zip(loaded.outputs, outputs, strict=True):
            values[first : first + count] = regions[port.region][:, port.start : port.stop]
    return outputs


def _as_bytes(inputs: Sequence[NDArray[Any]], ports: list[Span], samples: int) -> list[NDArray[np.uint8]]:
    if len(inputs) != len(ports):
        raise StreamError(f"the stream has {len(ports)} inputs, and {len(inputs)} were given")
    rows = []
    for index, (values, port) in enumerate(zip(inputs, ports, strict=True)):
        size = port.size
        if len(values) != samples or values.nbytes != samples * size:
            given = f"{values.dtype} of shape {values.shape}"
            raise StreamError(f"input {index} of the stream takes {samples} samples of {size} bytes, not {given}")
        rows.append(np.ascontiguousarray(values).reshape(-1).view(np.uint8).reshape(samples, size))
    return rows


@lru_cache(maxsize=8)  # A build has a few partitions, and they are called in turn.
def _load(archive: bytes, shared: bytes | None) -> _Archive:
    contents = read(archive)
    weights, inputs, outputs = contents.weights if shared is None else shared, contents.inputs, contents.outputs
    sizes: dict[int, int] = {}
    for region, _, size in (contents.scratch, contents.fast):
        if region != WEIGHTS:
            sizes[region] = max(size, sizes.get(region, 0))
    arenas = {*sizes, WEIGHTS}
    for port in inputs + outputs:
        if port.region not in arenas:  # With --separate-io-regions.
            sizes[port.region] = max(-(-port.stop // 16) * 16, sizes.get(port.region, 0))
    for kind, ports, limits in (("input", inputs, sizes), ("output", outputs, {**sizes, WEIGHTS: len(weights)})):
        for index, port in enumerate(ports):
            if port.stop > limits.get(port.region, -1):
                place = f"bytes {port.start} to {port.stop} of region {port.region}"
                raise StreamError(f"{kind} {index} is out of bounds: {place}")
    state_start = contents.state_offset
    is_kept = np.ones(max(sizes.get(_ARENA, 0) - state_start, 0), bool)
    for port in (port for port in outputs if port.region == _ARENA and port.start >= state_start):
        padded = -(-port.stop // 16) * 16  # Vela rounds a copy up to 16 bytes, and each state is padded so.
        is_kept[port.start - state_start : padded - state_start] = False
    kept = state_start + np.flatnonzero(is_kept)
    stored = {WEIGHTS: weights} | ({RESIDENT: contents.resident} if contents.resident else {})
    constants = {region: np.frombuffer(content, np.uint8)[None] for region, content in stored.items()}
    return _Archive(CommandStream(contents.commands), constants, sizes, inputs, outputs, kept)

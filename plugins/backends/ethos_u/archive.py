"""Vela's raw .npz, which is what ships: the commands, the weights, and where each tensor lives.

Of several methods the linked .npz ships in its place, with the weights that they share. The resident .npz
is the same stream, edited to read weights that firmware has copied into SRAM.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from armpipe import api

from .executor import CommandStream, run_archive
from .executor.commands import as_cop1
from .executor.contents import Span, read
from .executor.memory import WEIGHTS
from .hardware import HAND_OVER_CYCLES

Ports = tuple[api.Port, ...]

ARENA, _CACHE = 1, 2
FIRST_OF_PORTS = 3  # With --separate-io-regions, inputs have this region and outputs the next.


def npu_step(partition: api.Partition) -> api.NpuStep:
    archive, weights = _shipped(partition)
    raw = read(archive)
    inputs, end = _slots(raw.inputs, "input", partition.inputs, partition.unread, raw.scratch.size)
    outputs, end = _slots(raw.outputs, "output", partition.outputs, (), end)
    edited = read(partition.files["resident"]) if "resident" in partition.files else None
    return api.NpuStep(
        hand_over_cycles=HAND_OVER_CYCLES,
        commands=as_cop1(raw.commands),
        weights=raw.weights if weights is None else weights,
        arena_bytes=end,
        cache_bytes=raw.fast.size if raw.fast.region == _CACHE else 0,
        inputs=inputs,
        outputs=outputs,
        resident=edited and api.Resident(edited.commands, edited.weights, edited.resident),
    )


def _shipped(partition: api.Partition) -> tuple[bytes, bytes | None]:
    """The archive, and the weights if it has none of its own."""
    return partition.files.get("linked", partition.files["stream"]), partition.files.get("weights")


def execute(partition: api.Partition, inputs: Sequence[api.Array]) -> list[api.Array]:
    archive, weights = _shipped(partition)
    archive = partition.files.get("resident", archive)
    _require_match(archive, partition.target, partition.inputs, partition.outputs, partition.unread)
    given = [x for port, x in zip(partition.inputs, inputs, strict=True) if port.name not in partition.unread]
    count = max(map(len, inputs), default=1)
    return [
        np.broadcast_to(column, (count, column.shape[1])) for column in run_archive(archive, given, weights=weights)
    ]


@lru_cache(maxsize=8)
def _require_match(stream: bytes, target: str, inputs: Ports, outputs: Ports, unread: tuple[str, ...]) -> None:
    """The archive must be for this NPU, and its tensors must be these ports."""
    step = npu_step(api.Partition(target, {"stream": stream, "weights": b""}, inputs, outputs, unread))
    if (built_for := CommandStream(step.commands).accelerator) != target:
        raise api.ArmpipeError(f"the command stream is for {built_for}, not {target}")


def _slots(
    spans: Sequence[Span], side: str, ports: Sequence[api.Port], unread: Sequence[str], end: int
) -> tuple[tuple[api.Slot, ...], int]:
    """Vela lists tensors in the graph's order, without names, and leaves out the inputs that nothing reads.

    Until a stream is linked, tensors in a region of their own count as lying past the arena's `end`, which moves.
    """
    kept = [port for port in ports if port.name not in unread]
    sizes = [span.size for span in spans]
    if sizes != [port.nbytes for port in kept] or any(span.region in (WEIGHTS, _CACHE) for span in spans):
        raise api.ArmpipeError(
            f"Vela's {side}s, of {sizes} bytes, cannot be matched with the model's: "
            + ", ".join(f"{port.name} of {port.nbytes}" for port in kept)
        )
    offsets = {port: span.start + end * (span.region != ARENA) for port, span in zip(kept, spans, strict=True)}
    end = max([end, *(offset + port.nbytes for port, offset in offsets.items())])
    return tuple(api.Slot(port, ARENA, offsets.get(port)) for port in ports), end

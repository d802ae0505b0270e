"""The two formats of compressed weights. The facts are from Vela's `mlw_codec`.

Vela's own decoder ends the process when a stream is damaged, so it is not used.

A standard stream is a run of slices. A slice has a header, perhaps a new palette, and then codes for indices into the
palette, which may alternate with codes for runs of zeros.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from .errors import StreamError
from .golomb import Bits, Chunks, GolombCode, find, find_alternating
from .memory import Integers

_NO_ZERO_RUNS, _END = 6, 7  # In place of the width of the zero runs' remainders.
_UNCOMPRESSED = 7  # In place of the width of the weights' remainders.
_INDICES = 512  # Weights have 9 bits.
_BATCH = 1 << 15  # Weights. Enough to make light of NumPy's calls, and few enough for the CPU's cache.
_FAST_ALIGNMENT = 32  # Bytes, and the size of the header.


@dataclass
class _Batch:
    """Slices whose chunks have been found. Places count the weights that are not in runs."""

    size: int = 0
    weights: Chunks = field(default_factory=Chunks)
    runs: Chunks = field(default_factory=Chunks)
    palettes: dict[int, Integers] = field(default_factory=dict)  # By the place from which each holds.
    gaps: list[range] = field(default_factory=list)  # For each slice with runs, the places that they come before.


def decode_standard(stream: bytes, count: int) -> Integers:
    """The stream's weights, of which there must be exactly `count`."""
    bits, parts, left = Bits(stream), [], count
    try:
        for batch in _batches(bits):
            parts.append(_weights(bits, batch, left))
            left -= len(parts[-1])
    except IndexError:
        raise _damaged("they end within a slice, or hold an index beyond 9 bits") from None
    if left:
        raise _damaged(f"there are {count - left}, and it needs {count}")
    return np.concatenate(parts)


def decode_fast(stream: bytes, count: int) -> Integers:
    """After the header come bytes less an offset, or indices of 2 or 4 bits into the header's palette."""
    header = int.from_bytes(stream[:_FAST_ALIGNMENT], "little")
    width = 8 if header & 1 else 2 if header & 2 else 4
    expected = _FAST_ALIGNMENT * (1 + -(-count * width // (8 * _FAST_ALIGNMENT)))
    if len(stream) != expected:
        raise _damaged(f"{count} weights of {width} bits take {expected} bytes, and there are {len(stream)}")
    body = np.frombuffer(stream, np.uint8, offset=_FAST_ALIGNMENT)
    if width == 8:
        offset = int.from_bytes(stream[13:14], signed=True)
        return body[:count].view(np.int8).astype(np.int16) - offset
    palette = _unfolded(np.array([header >> (112 + 9 * entry) & 511 for entry in range(16)]))
    by_byte = palette[np.arange(256)[:, None] >> np.arange(0, 8, width) & (1 << width) - 1]
    weights: Integers = by_byte.take(body, 0).ravel()[:count]
    return weights


def _damaged(why: str) -> StreamError:
    return StreamError(f"its weights are damaged: {why}")


def _unfolded(codes: Integers) -> Integers:
    """The sign is the lowest bit."""
    return np.where(codes & 1, -(codes >> 1), codes >> 1).astype(np.int16)


def _batches(bits: Bits) -> Iterator[_Batch]:
    batch, palette, plain_width, had_runs = _Batch(), None, 0, False
    while bits.end - bits.at >= 3:
        run_width = bits.take(3)
        if run_width == _END:
            bits.at += -bits.at % 8
            continue
        count, width, is_truncated, is_new = bits.take(15) + 1, bits.take(3), bits.take(1), bits.take(1)
        has_runs = run_width != _NO_ZERO_RUNS
        if is_new:
            (palette, plain_width), had_runs = _palette(bits), has_runs
        if palette is None or has_runs != had_runs or run_width in (4, 5) or width == 6:
            raise _damaged("a slice has an impossible header")
        if is_new or not batch.size:
            batch.palettes[batch.size] = palette
        if width == _UNCOMPRESSED:
            code = GolombCode.of_plain_weights(count, plain_width)
        else:
            code = GolombCode.of_weights(count, width, bool(is_truncated))
        if has_runs:  # A run follows each weight, and with a new palette one comes first.
            find_alternating(bits, code, batch.weights, GolombCode.of_runs(count + is_new, run_width), batch.runs)
            batch.gaps.append(range(batch.size + 1 - is_new, batch.size + 1 + count))
        else:
            find(bits, code, batch.weights)
        if bits.at > bits.end:
            raise _damaged("they end within a slice")
        batch.size += count
        if batch.size >= _BATCH:
            yield batch
            batch = _Batch()
    if batch.size:
        yield batch


def _palette(bits: Bits) -> tuple[Integers, int]:
    """The weight for each index, and the width of an uncompressed index. Indices past the entries count on directly."""
    offset, size, width = bits.take(5), bits.take(5), bits.take(3) + 2
    size += size > 0
    codes = np.arange(_INDICES) + (offset - size)
    codes[:size] = [bits.take(width) for _ in range(size)]
    return _unfolded(codes), (size - 1).bit_length() if size else width


def _weights(bits: Bits, batch: _Batch, limit: int) -> Integers:
    pieces = np.split(batch.weights.symbols(bits), list(batch.palettes)[1:])
    weights: Integers = np.concatenate(list(map(np.take, batch.palettes.values(), pieces)))
    if not batch.gaps:
        return weights
    runs, zeros = batch.runs.symbols(bits), np.zeros(batch.size + 1, np.int64)
    for places in batch.gaps:
        zeros[places.start : places.stop] += runs[: len(places)]
        runs = runs[len(places) :]
    positions = (zeros + 1).cumsum() - 1
    if positions[-1] > limit:
        raise _damaged("their runs of zeros are longer than all that it needs")
    spread = np.zeros(positions[-1], np.int16)
    spread[positions[:-1]] = weights
    return spread

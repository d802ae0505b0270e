"""The Golomb-Rice codes of the standard weight format.

Codes come in chunks: the unary quotients of up to 12 symbols, and then the remainders of the chunk before. A chunk's
place depends on all before it, so a loop finds them. Their symbols are then decoded together, many slices at a time.
"""

from typing import NamedTuple

import numpy as np

from .memory import Integers

_CHUNK = 12  # Digits. A weight's digit is 0, 1 or 2: a bit for each, and then one more for each that is not 0.
_ONES = [word.bit_count() for word in range(1 << _CHUNK)]
_MASKS = [(1 << ones) - 1 for ones in _ONES]
_NONE = [0] * len(_ONES)
_LOW_ONES = np.array(_ONES[:64])
_NEVER = 3  # No digit is as large, so none carries on.


def _half_chunks() -> Integers:
    """Six digits, for six first bits below six second bits."""
    word = np.arange(1 << _CHUNK)[:, None]
    first = word >> np.arange(6) & 1
    second = word >> 6 >> (first.cumsum(1) - first) & 1
    digits: Integers = (first + (first & second)).astype(np.uint8)
    return digits


_DIGITS = _half_chunks()


class Bits:
    """Reads a stream from its least significant bit on. Reading past the end raises IndexError."""

    def __init__(self, stream: bytes) -> None:
        # The 32 bits that start at each byte.
        self.array = np.ndarray(len(stream) + 1, "<u4", stream + bytes(4), 0, (1,)).astype(np.uint32)
        self.words = self.array.data
        self.at, self.end = 0, 8 * len(stream)

    def take(self, count: int) -> int:
        word = self.words[self.at >> 3] >> (self.at & 7)
        self.at += count
        return word & (1 << count) - 1


class GolombCode(NamedTuple):
    """How one slice codes its weights, or its runs of zeros."""

    symbols: int
    width: int  # Of a remainder.
    carry: int  # The digit that goes on into the next.
    digits: int  # In a chunk.
    has_quotients: bool = True

    @classmethod
    def of_weights(cls, symbols: int, width: int, is_truncated: bool) -> "GolombCode":
        return cls(symbols, width, _NEVER if is_truncated else 2, _CHUNK)

    @classmethod
    def of_plain_weights(cls, symbols: int, width: int) -> "GolombCode":
        return cls(symbols, width, _NEVER, _CHUNK if width <= 5 else 8, has_quotients=False)

    @classmethod
    def of_runs(cls, symbols: int, width: int) -> "GolombCode":
        return cls(symbols, width, 1, _CHUNK if width < 3 else 8)


class Chunks:
    """The chunks of one kind of symbol, over several slices."""

    def __init__(self) -> None:
        self.quotients: list[int] = []  # Each chunk's first bits, and above them its second bits.
        self.remainders: list[int] = []  # Where each chunk's remainders start.
        self._slices: list[tuple[int, ...]] = []

    def end_slice(self, code: GolombCode) -> None:
        self._slices.append((len(self.quotients), *code))

    def symbols(self, bits: Bits) -> Integers:
        stops, counts, widths, carries, lengths, _ = np.array(self._slices).T
        chunks = np.diff(stops, prepend=0)
        unary = np.array(self.quotients)
        low, second = unary & 63, unary >> _CHUNK
        halves = np.stack([low | (second & 63) << 6, unary >> 6 & 63 | (second >> _LOW_ONES[low] & 63) << 6], 1)
        digits = _DIGITS.take(halves, 0).ravel()

        is_end = digits < carries.astype(np.uint8).repeat(chunks * _CHUNK)
        is_end.reshape(-1, _CHUNK)[(lengths < _CHUNK).repeat(chunks), 8:] = False
        is_end[stops * _CHUNK - 1] = True  # Nothing carries into the next slice.
        ends = np.flatnonzero(is_end)
        sums = digits.cumsum(dtype=np.int32).take(ends)
        quotients = np.diff(sums, prepend=np.int32(0))

        sizes = is_end.reshape(-1, _CHUNK).view(np.uint8) @ np.ones(_CHUNK, np.uint8)
        after, width = sizes.cumsum(dtype=np.int64), widths.repeat(chunks)
        starts = np.array(self.remainders) - (after - sizes) * width
        width = width.astype(np.uint8).repeat(sizes)
        positions = starts.repeat(sizes) + np.arange(len(ends)) * width
        words = bits.array.take(positions >> 3, mode="clip").view(np.int32) >> (positions.astype(np.uint8) & 7)
        symbols = quotients << width | words & (np.int32(1) << width) - 1

        # A slice's last chunk is filled up with symbols that mean nothing.
        spare = np.diff(after[stops - 1], prepend=0) - counts
        is_real = np.tile([True, False], len(counts)).repeat(np.stack([counts, spare], 1).ravel())
        real: Integers = symbols[is_real]
        return real


def find(bits: Bits, code: GolombCode, chunks: Chunks) -> None:
    """Step over a slice without zero runs. Most of the time for decoding is spent here."""
    words, at, left, width = bits.words, bits.at, code.symbols, code.width
    quotients, remainders = chunks.quotients, chunks.remainders
    if code.has_quotients:
        ones, masks, carries = _ONES, _MASKS, _NONE if code.carry == _NEVER else _ONES
        first_chunk, symbols = len(remainders), 0
        while left > 0:
            word = words[at >> 3] >> (at & 7)
            first = word & 0xFFF
            at += 12 + ones[first]
            quotients.append(word)
            remainders.append(at)
            at += symbols * width
            symbols = 12 - carries[word >> 12 & masks[first]]
            left -= symbols
        del remainders[first_chunk]  # Each entry above belongs to the chunk before.
        remainders.append(at)
        bits.at = at + (symbols + left) * width
    else:
        bits.at += left * width
        starts = range(at, bits.at, code.digits * width)
        quotients += [0] * len(starts)
        remainders += starts
    chunks.end_slice(code)


def find_alternating(bits: Bits, code: GolombCode, weights: Chunks, run_code: GolombCode, runs: Chunks) -> None:
    """Step over a slice of weights and zero runs. Whichever is too far ahead of the other sits a turn out."""
    words, at = bits.words, bits.at
    count, width, carry, digits, has_quotients = code
    run_count, run_width, _, run_digits, _ = run_code
    carries = _NONE if carry == _NEVER else _ONES
    weights_found = runs_found = 0
    owed_weights = owed_runs = -1  # The remainders that the last turn left to this one, if it had a chunk.
    while True:
        lead = weights_found - runs_found
        has_weights, has_runs = lead < 8 and weights_found < count, lead >= 0 and runs_found < run_count
        first, new_weights, new_runs = 0, -1, -1
        if has_weights and has_quotients:
            first = words[at >> 3] >> (at & 7) & 0xFFF
            at += _CHUNK
        if has_runs:
            unary = words[at >> 3] >> (at & 7) & (1 << run_digits) - 1
            at += run_digits
            runs.quotients.append(unary)
            new_runs = min(run_digits - _ONES[unary], run_count - runs_found)
            runs_found += new_runs
        if has_weights:
            second = words[at >> 3] >> (at & 7) & _MASKS[first]
            at += _ONES[first]
            weights.quotients.append(first | second << _CHUNK)
            new_weights = min(digits - carries[second], count - weights_found)
            weights_found += new_weights
        if owed_weights >= 0:
            weights.remainders.append(at)
            at += owed_weights * width
        if owed_runs >= 0:
            runs.remainders.append(at)
            at += owed_runs * run_width
        if not has_weights and not has_runs:
            break
        owed_weights, owed_runs = new_weights, new_runs
    bits.at = at
    weights.end_slice(code)
    runs.end_slice(run_code)

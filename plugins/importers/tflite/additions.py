"""Sums and differences of two quantised tensors, which are first brought to one scale."""

import numpy as np

from armpipe import api
from armpipe.api import Builder, Node

from . import fixed_point as fixed
from .model import Codes
from .scaling import of_one_rank, rescaled, widened
from .tables import CODES

INT8, INT32 = api.DType.INT8, api.DType.INT32

_BITS = 20  # By which int8 addends are shifted up.
_BITS_IF_ALIKE = 14  # The most by which an NPU shifts both in passing.
_NUDGES = sorted(range(-48, 49, 2), key=abs)  # Of a multiplier. They reach a few units of the shifted addend.


def _aligned(b: Builder, first: Codes, second: Codes, bits: int) -> tuple[list[Node], float]:
    """Both operands in int32 on one scale: twice the larger of theirs, over 2^bits."""
    twice = 2 * float(max(first.scale, second.scale))
    operands = []
    for x, node in zip((first, second), of_one_rank(b, first.node, second.node), strict=True):
        if (factor := float(x.scale) / twice) == 0.5 and bits:
            operands.append(widened(b, node, x.zero_point, 1 << bits - 1))
        else:
            # TOSA leaves a RESCALE undefined that shifts int16 up so far.
            shifted = (
                widened(b, node, x.zero_point, 1 << bits) if x.dtype is INT8 else b.mul(widened(b, node), 1 << bits)
            )
            operands.append(rescaled(b, shifted, INT32, factor))
    return operands, twice / (1 << bits)


def addition(name: str, b: Builder, y: Codes, first: Codes, second: Codes) -> Node:
    if y.dtype is INT8 and (result := _in_one_pass(name, b, y, first, second)):
        return result
    operands, scale = _aligned(b, first, second, _BITS if y.dtype is INT8 else 15)
    return rescaled(b, b.op(name, *operands), y.dtype, scale / float(y.scale), 0, y.zero_point)


def squared_difference(b: Builder, y: Codes, first: Codes, second: Codes) -> Node:
    operands, scale = _aligned(b, first, second, 7 if y.dtype is INT8 else 0)
    difference = b.op("SUB", *operands)
    return rescaled(b, b.op("MUL", difference, difference), y.dtype, scale**2 / float(y.scale), 0, y.zero_point)


def _in_one_pass(name: str, b: Builder, y: Codes, first: Codes, second: Codes) -> Node | None:
    """Each addend with a single RESCALE, which an NPU does as it reads. That rounds otherwise than the kernel's two
    steps, so a form is taken only if it gives the kernel's result for every pair of codes."""
    twice = 2 * float(max(first.scale, second.scale))
    factor, sign = twice / (1 << _BITS) / float(y.scale), 1 if name == "ADD" else -1
    addends, nodes = (first, second), of_one_rank(b, first.node, second.node)
    centred = [CODES - x.zero_point for x in addends]
    exact = [fixed.scaled(codes << _BITS, float(x.scale) / twice) for codes, x in zip(centred, addends, strict=True)]

    def results(terms: list[api.Array], gain: int = 1) -> api.Array:
        codes: api.Array = fixed.scaled(terms[0][:, None] + sign * terms[1], factor * gain) + y.zero_point
        return codes.clip(*INT8.limits)

    def written(factors: list[float], gain: int = 1) -> Node:
        operands = (widened(b, *each) for each in zip(nodes, (x.zero_point for x in addends), factors, strict=True))
        return rescaled(b, b.op(name, *operands), INT8, factor * gain, 0, y.zero_point)

    wanted = results(exact)
    if first.scale == second.scale:
        gain = 1 << _BITS - 1 - _BITS_IF_ALIKE
        is_same = np.array_equal(results([codes << _BITS_IF_ALIKE for codes in centred], gain), wanted)
        return written([1 << _BITS_IF_ALIKE] * 2, gain) if is_same else None
    finer = int(second.scale < first.scale)
    (multiplier,), (exponent,) = (each.tolist() for each in fixed.multiplier_of(float(addends[finer].scale) / twice))
    for nudge in _NUDGES:
        own = ((multiplier | 1) + nudge) * 2.0 ** (exponent - 31)  # Odd, so that no compiler shortens it.
        once = np.floor(centred[finer] * own * (1 << _BITS) + 0.5).astype(np.int64)
        roundings = once, fixed.scaled(centred[finer] << _BITS, own)  # TOSA's, and that of a U55.
        if all(np.array_equal(results([exact[0], x] if finer else [x, exact[1]]), wanted) for x in roundings):
            return written([own * (1 << _BITS) if at == finer else 1 << _BITS - 1 for at in (0, 1)])
    return None

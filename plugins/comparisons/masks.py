"""The NaN that a quantised model must still know of: a softmax gives it for a row that minus infinity masks wholly."""

import math

from armpipe import api

_MOVES = ("tosa.RESHAPE", "tosa.TRANSPOSE", "tosa.TILE", "tosa.SLICE")


def masked_rows(b: api.Builder, x: api.Node) -> api.Node | None:
    """True for those rows, to broadcast with x. None if x is no softmax, or has no such row."""
    if x.op != "tosa.MUL" or x.inputs[0].op != "tosa.EXP" or (shifted := x.inputs[0].inputs[0]).op != "prim.BELOW_PEAK":
        return None
    masked = _is_minus_infinity(b, shifted.inputs[0])
    rows = masked and b.reduce("ALL", masked, shifted.attrs["axis"])
    return None if rows and rows.scalar == 0 else rows


def _is_minus_infinity(b: api.Builder, x: api.Node) -> api.Node | None:
    """From the masks that put it there, since no code stands for it. None for nowhere."""
    if x.is_constant:
        places = x.value == -math.inf
        return b.const(places, api.DType.BOOL) if places.any() else None
    if x.op in _MOVES:
        masked = _is_minus_infinity(b, x.inputs[0])
        return masked and b.like(x, b.expand(masked, x.inputs[0].shape))
    if x.op == "tosa.MUL" and (x.inputs[1].scalar or 0) > 0:
        return _is_minus_infinity(b, x.inputs[0])
    if x.op not in ("tosa.SELECT", "tosa.ADD"):
        return None
    first, second = (_is_minus_infinity(b, each) for each in x.inputs[-2:])
    if x.op == "tosa.ADD":
        return b.elementwise("LOGICAL_OR", first, second) if first and second else first or second
    return b.select(x.inputs[0], first or False, second or False) if first or second else None

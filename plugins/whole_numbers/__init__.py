"""Whole numbers on quantised targets are computed as integers. On a scale, or from a table, they would not be exact."""

from functools import cache, partial

import numpy as np

from armpipe import api

INT32 = api.DType.INT32
DEEPEST = 64  # Operators that `as_integers` looks back through.
ARITHMETIC = ("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "ABS")
MOVES = ("RESHAPE", "TRANSPOSE", "SLICE", "TILE", "CONCAT", "REVERSE", "REDUCE_MAX", "REDUCE_MIN", "GATHER", "SELECT")


def nearest(b: api.Builder, x: api.Node) -> api.Node:
    """As an integer. A quantised tie goes up."""
    return b.op("CAST", b.precise(x), dtype=INT32)


def floor(b: api.Builder, x: api.Node) -> api.Node:
    return b.op("CAST", b.precise(x), dtype=INT32, towards=-1)


def ceil(b: api.Builder, x: api.Node) -> api.Node:
    return b.op("CAST", b.precise(x), dtype=INT32, towards=1)


def trunc(b: api.Builder, x: api.Node) -> api.Node:
    return b.add(b.maximum(floor(b, x), 0), b.minimum(ceil(b, x), 0))


def round_to_even(b: api.Builder, x: api.Node) -> api.Node:
    up, down = nearest(b, x), b.sub(0, nearest(b, b.mul(b.precise(x), -1.0)))
    is_odd = b.sub(b.mul(b.elementwise("ARITHMETIC_RIGHT_SHIFT", up, 1, round=True), 2), up)
    return b.sub(up, b.mul(b.sub(up, down), is_odd))


ROUNDINGS = {"floor": floor, "ceil": ceil, "trunc": trunc, "fix": trunc, "round.default": round_to_even}


def round_exactly(b: api.Builder, x: api.Node, *, how: str) -> api.Node | None:
    """floor(x) -> float(an integer)"""
    if not x.dtype.is_float or x.is_constant:
        return None
    return b.real(as_integers(b, x) or ROUNDINGS[how](b, x))


def cast_exactly(b: api.Builder, node: api.Node) -> api.Node | None:
    """int(floor(y) * width + floor(x)) -> the same arithmetic on integers"""
    (x,) = node.inputs
    return as_integers(b, x) if x.dtype.is_float and node.dtype is INT32 else None


def as_integers(b: api.Builder, result: api.Node) -> api.Node | None:
    """A real tensor in int32, if the way that it is made shows it to be whole."""

    @cache
    def whole(x: api.Node, depth: int) -> api.Node | None:
        name = x.op.partition(".")[2]
        if x.is_constant:
            fits = (np.abs(x.value) < 1 << 24).all() and (x.value == np.rint(x.value)).all()
            return b.const(x.value, INT32) if fits else None
        if name == "CAST":
            return None if x.inputs[0].dtype.is_float else b.cast(x.inputs[0], INT32)
        if not depth or name not in (*ARITHMETIC, *MOVES, "FLOOR", "CEIL", "PRECISE", "NEGATE", "CLAMP"):
            return None
        found = [whole(operand, depth - 1) if operand.dtype.is_float else operand for operand in x.inputs]
        if name in ("FLOOR", "CEIL"):
            return found[0] or ROUNDINGS[name.lower()](b, x.inputs[0])
        if len(operands := list(filter(None, found))) < len(found):
            return None
        if name == "CLAMP":
            ends = [end if np.isinf(end) else int(end) for end in (x.attrs["low"], x.attrs["high"])]
            is_whole = ends == [x.attrs["low"], x.attrs["high"]] and all(np.isinf(e) or abs(e) < 1 << 31 for e in ends)
            return b.clamp(operands[0], *ends) if is_whole else None
        if name == "SELECT" and operands[1] is operands[2] and operands[1].shape == x.shape:
            return operands[1]  # As when a whole number is truncated.
        if name in ("PRECISE", "NEGATE"):
            return b.sub(0, operands[0]) if name == "NEGATE" else operands[0]
        return b.like(x, *operands)

    return whole(result, DEEPEST)


@api.hookimpl
def armpipe_rewrites() -> list[api.Rewrite]:
    quantised = (api.QUANTISED,)
    return [
        *(api.Rewrite(f"aten.{how}", partial(round_exactly, how=how), targets=quantised) for how in ROUNDINGS),
        api.Rewrite("tosa.CAST", cast_exactly, targets=quantised, priority=100),
    ]

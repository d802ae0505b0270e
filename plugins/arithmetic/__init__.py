"""Sums, products, quotients, remainders and rounding"""

from functools import partial

from armpipe import api


def scaled(b: api.Builder, x: api.Operand, alpha: float) -> api.Operand:
    return x if alpha == 1 else b.mul(x, alpha)


def lower_add(b: api.Builder, x: api.Node, other: api.Operand, alpha: float) -> api.Node:
    return b.add(x, scaled(b, other, alpha))


def lower_sub(b: api.Builder, x: api.Node, other: api.Operand, alpha: float) -> api.Node:
    return b.sub(x, scaled(b, other, alpha))


def lower_rsub(b: api.Builder, x: api.Node, other: api.Operand, alpha: float) -> api.Node:
    return b.sub(other, scaled(b, x, alpha))


def lower_mul(b: api.Builder, x: api.Node, other: api.Operand) -> api.Node:
    return b.mul(x, other)


def widened(b: api.Builder, *operands: api.Operand) -> list[api.Node]:
    """A whole quotient needs more digits than a 16-bit float has."""
    return [b.cast(x, api.DType.FP32) if x.dtype.is_float else x for x in b.broadcast(*operands)]


def lower_div(b: api.Builder, x: api.Node, other: api.Operand, rounding_mode: str | None = None) -> api.Node:
    if rounding_mode is None:
        return b.div(x, other)
    x, y = widened(b, x, other)
    if x.dtype.is_float:
        return rounded_quotient(b, x, y, rounding_mode)
    quotient = b.elementwise("INTDIV", x, y)
    if rounding_mode == "trunc":
        return quotient
    rest = b.sub(x, b.mul(quotient, y))  # TOSA truncates, which is one too high if the signs differ.
    is_above = b.select(b.greater(y, 0), b.greater(0, rest), b.greater(rest, 0))
    return b.sub(quotient, is_above)


def rounded_quotient(b: api.Builder, x: api.Node, y: api.Node, mode: str) -> api.Node:
    """TOSA divides by a reciprocal, so 41 / 41 can fall just short of 1. Multiplying back settles such cases."""
    if b.target.quantised:
        whole: api.Node = b.aten(mode, b.div(x, y))  # As an integer, since a table would interpolate across its steps.
        return whole
    nearest = b.op("FLOOR", b.add(b.div(x, y), 0.5))
    product = b.mul(nearest, y)
    if mode == "floor":
        return b.sub(nearest, b.select(b.greater(y, 0), b.greater(product, x), b.greater(x, product)))
    is_beyond = b.greater(b.op("ABS", product), b.op("ABS", x))
    return b.select(is_beyond, b.sub(nearest, lower_sign(b, nearest)), nearest)


def lower_remainder(b: api.Builder, x: api.Operand, other: api.Operand, *, mode: str) -> api.Node:
    x, y = widened(b, x, other)
    return b.sub(x, b.mul(lower_div(b, x, y, mode), y))


def lower_neg(b: api.Builder, x: api.Node) -> api.Node:
    return b.op("NEGATE", x) if x.dtype.is_float else b.sub(0, x)


def lower_sign(b: api.Builder, x: api.Node) -> api.Node:
    if not x.dtype.is_float:
        return b.clamp(x, -1, 1) if x.dtype.is_integer else x
    return b.select(b.greater(x, 0), b.const(1, x.dtype), b.select(b.greater(0, x), b.const(-1, x.dtype), 0))


def lower_whole(b: api.Builder, x: api.Node, *, name: str) -> api.Node:
    return b.op(name, x) if x.dtype.is_float else x


def lower_trunc(b: api.Builder, x: api.Node) -> api.Node:
    return b.select(b.greater(0, x), b.op("CEIL", x), b.op("FLOOR", x)) if x.dtype.is_float else x


def lower_frac(b: api.Builder, x: api.Node) -> api.Node:
    return b.sub(x, lower_trunc(b, x))


def lower_round(b: api.Builder, x: api.Node, decimals: int = 0) -> api.Node:
    """Halves go to the even neighbour."""
    if not x.dtype.is_float:
        return x
    x = b.mul(x, 10.0**decimals)
    below = b.op("FLOOR", x)
    part, half = b.sub(x, below), b.mul(below, 0.5)
    is_odd = b.greater(half, b.op("FLOOR", half))
    goes_up = b.select(is_odd, b.greater_equal(part, 0.5), b.greater(part, 0.5))
    return b.mul(b.add(below, goes_up), 10.0**-decimals)


@api.hookimpl
def armpipe_visitors() -> list[api.Visitor]:
    return [
        api.Visitor("aten.add", lower_add),
        api.Visitor(api.aten("sub subtract"), lower_sub),
        api.Visitor("aten.rsub", lower_rsub),
        api.Visitor(api.aten("mul multiply"), lower_mul),
        api.Visitor(api.aten("div divide true_divide"), lower_div),
        api.Visitor("aten.floor_divide", partial(lower_div, rounding_mode="floor")),
        api.Visitor("aten.remainder", partial(lower_remainder, mode="floor")),
        api.Visitor("aten.fmod", partial(lower_remainder, mode="trunc")),
        api.Visitor(api.aten("neg negative"), lower_neg),
        api.Visitor(api.aten("sign sgn"), lower_sign),
        api.Visitor("aten.floor", partial(lower_whole, name="FLOOR")),
        api.Visitor("aten.ceil", partial(lower_whole, name="CEIL")),
        api.Visitor(api.aten("trunc fix"), lower_trunc),
        api.Visitor("aten.frac", lower_frac),
        api.Visitor("aten.round", lower_round),
    ]

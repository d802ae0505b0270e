"""Addition, subtraction, multiplication, division and powers"""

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


def lower_div(b: api.Builder, x: api.Node, other: api.Operand) -> api.Node:
    return b.div(x, other)


def lower_neg(b: api.Builder, x: api.Node) -> api.Node:
    return b.op("NEGATE", x) if x.dtype.is_float else b.sub(0, x)


def lower_pow(b: api.Builder, x: api.Operand, exponent: api.Operand) -> api.Node:
    if exponent == 2:
        return b.mul(x, x)
    raise api.Declined("only squares are lowered")


@api.hookimpl
def armpipe_visitors() -> list[api.Visitor]:
    return [
        api.Visitor("aten.add", lower_add),
        api.Visitor("aten.sub", lower_sub),
        api.Visitor("aten.rsub", lower_rsub),
        api.Visitor("aten.mul", lower_mul),
        api.Visitor("aten.div", lower_div),
        api.Visitor("aten.neg", lower_neg),
        api.Visitor("aten.pow", lower_pow),
    ]

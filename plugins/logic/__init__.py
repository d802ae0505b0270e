"""Logical and bitwise operators, and shifts"""

from functools import partial

from armpipe import api

BOOL = api.DType.BOOL


def lower_logical(b: api.Builder, x: api.Node, other: api.Node, *, name: str) -> api.Node:
    return b.elementwise(f"LOGICAL_{name}", b.cast(x, BOOL), b.cast(other, BOOL))


def lower_logical_not(b: api.Builder, x: api.Node) -> api.Node:
    return b.logical_not(b.cast(x, BOOL))


def lower_bitwise(b: api.Builder, x: api.Operand, other: api.Operand, *, name: str) -> api.Node:
    x, y = b.broadcast(x, other)
    return b.op(f"LOGICAL_{name}" if x.dtype is BOOL else f"BITWISE_{name}", x, y)


def lower_bitwise_not(b: api.Builder, x: api.Node) -> api.Node:
    return b.logical_not(x) if x.dtype is BOOL else b.sub(-1, x)


def lower_shift(b: api.Builder, x: api.Operand, other: api.Operand, *, left: bool) -> api.Node:
    """TOSA forbids a shift by less than 0 or more than 31. In PyTorch it moves every bit out."""
    x, amount = (b.cast(node, api.DType.INT32) for node in b.broadcast(x, other))
    legal = b.clamp(amount, 0, 31)
    is_legal = b.equal(legal, amount)
    if not left:
        return b.elementwise("ARITHMETIC_RIGHT_SHIFT", x, b.select(is_legal, legal, 31), round=False)
    return b.select(is_legal, b.elementwise("LOGICAL_LEFT_SHIFT", x, legal), 0)


@api.hookimpl
def armpipe_visitors() -> list[api.Visitor]:
    names, whole = ("and", "or", "xor"), (*api.INTEGERS, BOOL)
    return [
        *(api.Visitor(f"aten.logical_{name}", partial(lower_logical, name=name.upper())) for name in names),
        *(
            api.Visitor(api.aten(f"bitwise_{name} __{name}__"), partial(lower_bitwise, name=name.upper()), types=whole)
            for name in names
        ),
        api.Visitor("aten.logical_not", lower_logical_not),
        api.Visitor("aten.bitwise_not", lower_bitwise_not, types=whole),
        api.Visitor(api.aten("bitwise_left_shift __lshift__"), partial(lower_shift, left=True), types=api.INTEGERS),
        api.Visitor(api.aten("bitwise_right_shift __rshift__"), partial(lower_shift, left=False), types=api.INTEGERS),
    ]

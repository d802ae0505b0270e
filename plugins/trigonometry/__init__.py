"""Circular and hyperbolic functions, their inverses, and the inverse of erf"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from armpipe import api

Formula = Callable[[api.Builder, api.Node], api.Node]


def sin(b: api.Builder, x: api.Node) -> api.Node:
    return b.op("SIN", x)


def cos(b: api.Builder, x: api.Node) -> api.Node:
    return b.op("COS", x)


def tan(b: api.Builder, x: api.Node) -> api.Node:
    return b.div(sin(b, x), cos(b, x))


def sinh(b: api.Builder, x: api.Node) -> api.Node:
    return b.mul(b.op("TANH", x), cosh(b, x))


def cosh(b: api.Builder, x: api.Node) -> api.Node:
    return b.add(*(b.op("EXP", b.sub(power, math.log(2))) for power in (x, b.op("NEGATE", x))))


def atan(b: api.Builder, x: api.Node) -> api.Node:
    """Halving the angle twice brings the tangent below 0.42, where Gregory's series is short."""
    x = b.clamp(x, -1e9, 1e9)
    for _ in range(2):
        x = b.div(x, b.add(b.aten("sqrt", b.add(b.mul(x, x), 1)), 1))
    return b.mul(x, b.polynomial(b.mul(x, x), [4 * (-1) ** n / (2 * n + 1) for n in range(8)]))


def asin(b: api.Builder, x: api.Node) -> api.Node:
    return atan(b, b.mul(x, b.op("RSQRT", b.mul(b.sub(1, x), b.add(1, x)))))


def acos(b: api.Builder, x: api.Node) -> api.Node:
    return b.mul(atan(b, b.aten("sqrt", b.div(b.sub(1, x), b.add(1, x)))), 2)


def asinh(b: api.Builder, x: api.Node) -> api.Node:
    """log(|x| + sqrt(x² + 1)), arranged to keep its digits near zero and to square nothing large."""
    size = b.op("ABS", x)
    small = b.minimum(size, 1e9)
    excess = b.div(small, b.add(b.aten("sqrt", b.add(b.mul(small, small), 1)), 1))
    return b.mul(b.aten("log1p", b.mul(size, b.add(excess, 1))), b.aten("sign", x))


def acosh(b: api.Builder, x: api.Node) -> api.Node:
    above = b.sub(x, 1)
    y: api.Node = b.aten("log1p", b.add(above, b.mul(b.aten("sqrt", above), b.aten("sqrt", b.add(x, 1)))))
    return y


def atanh(b: api.Builder, x: api.Node) -> api.Node:
    return b.mul(b.sub(b.aten("log1p", x), b.aten("log1p", b.op("NEGATE", x))), 0.5)


def erfinv(b: api.Builder, x: api.Node) -> api.Node:
    """Winitzki's estimate, good to 0.2%, and then Newton's method."""
    x = b.clamp(x, -1 + 1e-6, 1 - 1e-6) if b.target.quantised else x
    log = b.add(b.aten("log1p", x), b.aten("log1p", b.op("NEGATE", x)))
    middle = b.add(b.mul(log, 0.5), 2 / (math.pi * 0.147))
    square = b.sub(b.aten("sqrt", b.sub(b.mul(middle, middle), b.mul(log, 1 / 0.147))), middle)
    y = b.mul(b.aten("sqrt", b.clamp(square, 0)), b.aten("sign", x))
    for _ in range(2):
        y = b.sub(y, b.mul(b.sub(b.op("ERF", y), x), b.mul(b.op("EXP", b.mul(y, y)), math.sqrt(math.pi) / 2)))
    return y if b.target.quantised else b.select(b.equal(b.op("ABS", x), 1), b.mul(x, math.inf), y)


def lower_function(b: api.Builder, x: api.Node, *, formula: Formula) -> api.Node:
    """A table is made of NumPy's function of the same name, if there is one."""
    exact = getattr(np, formula.__name__, None)
    return b.table(x, exact) if exact and b.target.quantised else formula(b, b.cast(x, api.DType.FP32))


def lower_atan2(b: api.Builder, x: api.Node, other: api.Node) -> api.Node:
    """The angle of the point (other, x), from a ratio that stays between 0 and 1."""
    up, across = (b.op("ABS", b.cast(side, api.DType.FP32)) for side in (x, other))
    angle = b.aten("atan", b.div(b.minimum(up, across), b.clamp(b.maximum(up, across), 1e-30)))
    angle = b.select(b.greater(up, across), b.sub(math.pi / 2, angle), angle)
    angle = b.select(b.greater(0, other), b.sub(math.pi, angle), angle)
    return b.select(b.greater(0, x), b.op("NEGATE", angle), angle)


@api.hookimpl
def armpipe_visitors() -> list[api.Visitor]:
    formulas = (sin, cos, tan, sinh, cosh, asin, acos, atan, asinh, acosh, atanh, erfinv)
    return [
        *(api.Visitor(f"aten.{formula.__name__}", partial(lower_function, formula=formula)) for formula in formulas),
        api.Visitor("aten.atan2", lower_atan2),
    ]

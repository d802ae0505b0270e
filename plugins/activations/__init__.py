"""Activation functions. For a quantised target the core makes one table of whatever is more than a clamp."""

import math
from functools import partial

from armpipe import api


def lower_native(b: api.Builder, x: api.Node, *, name: str) -> api.Node:
    return b.op(name, b.real(x))


def lower_hardtanh(b: api.Builder, x: api.Node, min_val: float, max_val: float) -> api.Node:
    return b.clamp(x, min_val, max_val)


def lower_clamp(
    b: api.Builder, x: api.Node, min: api.Operand | None = None, max: api.Operand | None = None
) -> api.Node:
    x = x if min is None else b.maximum(x, min)
    return x if max is None else b.minimum(x, max)


def lower_leaky_relu(b: api.Builder, x: api.Node, negative_slope: float) -> api.Node:
    return (b.maximum if negative_slope <= 1 else b.minimum)(x, b.mul(x, negative_slope))


def lower_hardsigmoid(b: api.Builder, x: api.Node) -> api.Node:
    return b.clamp(b.add(b.mul(x, 1 / 6), 0.5), 0, 1)


def lower_hardswish(b: api.Builder, x: api.Node) -> api.Node:
    return b.mul(x, lower_hardsigmoid(b, x))


def lower_silu(b: api.Builder, x: api.Node) -> api.Node:
    return b.mul(x, b.op("SIGMOID", x))


def lower_gelu(b: api.Builder, x: api.Node, approximate: str) -> api.Node:
    if approximate == "tanh":
        cubic = b.add(x, b.mul(b.mul(b.mul(x, x), x), 0.044715))
        odd = b.op("TANH", b.mul(cubic, math.sqrt(2 / math.pi)))
    else:
        odd = b.op("ERF", b.mul(x, math.sqrt(0.5)))
    return b.mul(x, b.add(b.mul(odd, 0.5), 0.5))


def lower_glu(b: api.Builder, x: api.Node, dim: int) -> api.Node:
    half = x.shape[dim] // 2
    return b.mul(b.slice(x, dim, 0, half), b.op("SIGMOID", b.slice(x, dim, half)))


@api.hookimpl
def armpipe_visitors() -> list[api.Visitor]:
    native = ("sigmoid", "tanh", "rsqrt", "exp", "log", "reciprocal")
    return [
        *(api.Visitor(f"aten.{name}", partial(lower_native, name=name.upper())) for name in native),
        api.Visitor("aten.relu", partial(lower_hardtanh, min_val=0, max_val=math.inf)),
        api.Visitor("aten.relu6", partial(lower_hardtanh, min_val=0, max_val=6)),
        api.Visitor("aten.hardtanh", lower_hardtanh),
        api.Visitor(api.aten("clamp clip clamp_min clamp_max"), lower_clamp),
        api.Visitor("aten.leaky_relu", lower_leaky_relu, types=api.FLOATS),
        api.Visitor("aten.hardsigmoid", lower_hardsigmoid, types=api.FLOATS),
        api.Visitor("aten.hardswish", lower_hardswish, types=api.FLOATS),
        api.Visitor("aten.silu", lower_silu, types=api.FLOATS),
        api.Visitor("aten.gelu", lower_gelu, types=api.FLOATS),
        api.Visitor("aten.glu", lower_glu, types=api.FLOATS),
    ]

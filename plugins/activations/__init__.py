"""Activation functions. For a quantised target the core makes one table of whatever is more than a clamp."""

import math
from functools import partial

from armpipe import api

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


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


def lower_rrelu(b: api.Builder, x: api.Node, lower: float, upper: float, training: bool) -> api.Node:
    if training:
        raise api.ArmpipeError("an RReLU is in training mode; call model.eval() before torch.export.export")
    return lower_leaky_relu(b, x, (lower + upper) / 2)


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


def lower_prelu(b: api.Builder, x: api.Node, weight: api.Node) -> api.Node:
    slope = b.reshape(weight, (-1, *(1,) * (x.rank - 2)) if x.rank else ())
    if slope.is_constant and slope.value.max() <= 1:
        return b.maximum(x, b.mul(x, slope))
    if slope.is_constant and b.target.quantised:  # One pass fewer.
        return b.add(x, b.mul(b.clamp(x, high=0), b.sub(slope, 1)))
    return b.add(b.clamp(x, 0), b.mul(b.clamp(x, high=0), slope))


def lower_elu(b: api.Builder, x: api.Node, alpha: float, scale: float = 1, input_scale: float = 1) -> api.Node:
    below = b.aten("expm1", b.mul(b.clamp(x, high=0), input_scale))
    return b.mul(b.add(b.clamp(x, 0), b.mul(below, alpha)), scale)


def lower_celu(b: api.Builder, x: api.Node, alpha: float) -> api.Node:
    return lower_elu(b, x, alpha, input_scale=1 / alpha)


def lower_softplus(b: api.Builder, x: api.Node, beta: float = 1, threshold: float = 20) -> api.Node:
    z = b.mul(x, beta)
    smooth = b.add(b.clamp(z, 0), b.aten("log1p", b.op("EXP", b.op("NEGATE", b.op("ABS", z)))))
    return b.select(b.greater(z, threshold), x, b.mul(smooth, 1 / beta))


def lower_log_sigmoid(b: api.Builder, x: api.Node) -> api.Node:
    return lower_softplus(b, x, beta=-1)


def lower_mish(b: api.Builder, x: api.Node) -> api.Node:
    return b.mul(x, b.op("TANH", lower_softplus(b, x)))


def lower_threshold(b: api.Builder, x: api.Node, threshold: float, value: float) -> api.Node:
    return b.select(b.greater_equal(threshold, x), b.cast(value, x.dtype), x)


def lower_hardshrink(b: api.Builder, x: api.Node, lambd: float) -> api.Node:
    return b.select(b.greater_equal(lambd, b.op("ABS", x)), 0, x)


def lower_softshrink(b: api.Builder, x: api.Node, lambd: float) -> api.Node:
    return b.sub(x, b.clamp(x, -lambd, lambd))


def lower_glu(b: api.Builder, x: api.Node, dim: int) -> api.Node:
    half = x.shape[dim] // 2
    return b.mul(b.slice(x, dim, 0, half), b.op("SIGMOID", b.slice(x, dim, half)))


@api.hookimpl
def armpipe_visitors() -> list[api.Visitor]:
    native = ("sigmoid", "tanh", "erf")
    return [
        *(api.Visitor(f"aten.{name}", partial(lower_native, name=name.upper())) for name in native),
        api.Visitor("aten.relu", partial(lower_hardtanh, min_val=0, max_val=math.inf)),
        api.Visitor("aten.relu6", partial(lower_hardtanh, min_val=0, max_val=6)),
        api.Visitor("aten.hardtanh", lower_hardtanh),
        api.Visitor(api.aten("clamp clip clamp_min clamp_max"), lower_clamp),
        api.Visitor("aten.leaky_relu", lower_leaky_relu, types=api.FLOATS),
        api.Visitor("aten.rrelu", lower_rrelu, types=api.FLOATS),
        api.Visitor("aten.hardsigmoid", lower_hardsigmoid, types=api.FLOATS),
        api.Visitor("aten.hardswish", lower_hardswish, types=api.FLOATS),
        api.Visitor("aten.silu", lower_silu, types=api.FLOATS),
        api.Visitor("aten.gelu", lower_gelu, types=api.FLOATS),
        api.Visitor("aten.prelu", lower_prelu, types=api.FLOATS),
        api.Visitor("aten.elu", lower_elu, types=api.FLOATS),
        api.Visitor("aten.selu", partial(lower_elu, alpha=SELU_ALPHA, scale=SELU_SCALE), types=api.FLOATS),
        api.Visitor("aten.celu", lower_celu, types=api.FLOATS),
        api.Visitor("aten.softplus", lower_softplus, types=api.FLOATS),
        api.Visitor("aten.log_sigmoid", lower_log_sigmoid, types=api.FLOATS),
        api.Visitor("aten.mish", lower_mish, types=api.FLOATS),
        api.Visitor("aten.threshold", lower_threshold),
        api.Visitor("aten.hardshrink", lower_hardshrink, types=api.FLOATS),
        api.Visitor("aten.softshrink", lower_softshrink, types=api.FLOATS),
        api.Visitor("aten.glu", lower_glu, types=api.FLOATS),
    ]

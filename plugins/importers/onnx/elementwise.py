"""Operators on each element."""

from functools import partial, reduce
from typing import Any

from armpipe import api
from armpipe.api import Aten, Node

from .shared import BOOL, Table, dtype_of


def _same(name: str, g: Aten, *inputs: Node) -> Any:
    return g.call(name, *inputs)


def _of_many(name: str, g: Aten, *inputs: Node) -> Node:
    return reduce(getattr(g, name), inputs)


def divide(g: Aten, x: Node, y: Node) -> Node:
    return g.div(x, y) if x.dtype.is_float else g.div(x, y, rounding_mode="trunc")


def power(g: Aten, x: Node, y: Node) -> Node:
    if y.size == 1 and y.rank <= x.rank and y.scalar is not None:
        return g.cast(g.pow(x, int(y.scalar) if y.scalar.is_integer() else y.scalar), x.dtype)
    return g.cast(g.pow(x, y), x.dtype)


def clip(
    g: Aten, x: Node, low: Node | None = None, high: Node | None = None, *, min: Any = None, max: Any = None
) -> Node:
    if all(bound is None or bound.is_constant for bound in (low, high)):
        bounds = low.value.item() if low else min, high.value.item() if high else max
        return x if bounds == (None, None) else g.clamp(x, *bounds)
    x = g.maximum(x, low) if low else x
    return g.minimum(x, high) if high else x


def hard_sigmoid(g: Aten, x: Node, *, alpha: float = 0.2, beta: float = 0.5) -> Node:
    return g.hardtanh(g.add(g.mul(x, alpha), beta), 0.0, 1.0)


def prelu(g: Aten, x: Node, slope: Node) -> Node:
    shape = (1,) * (x.rank - slope.rank) + slope.shape
    if x.rank > 1 and slope.size == shape[1] and x.dtype.is_float:
        return g.prelu(x, g.reshape(slope, [-1]))
    return g.add(g.relu(x), g.mul(g.clamp_max(x, 0), slope))


def selu(g: Aten, x: Node, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Node:
    return g.mul(g.elu(x, alpha), gamma)


def is_infinite(g: Aten, x: Node, *, detect_negative: int = 1, detect_positive: int = 1) -> Node:
    if detect_negative and detect_positive:
        return g.isinf(x)
    return g.isneginf(x) if detect_negative else g.isposinf(x) if detect_positive else g.expand(g.const(False), x.shape)


def dropout(g: Aten, x: Node, share: Node | None = None, training: Node | None = None, **_: Any) -> list[Node]:
    if training and g.value(training).any():
        raise api.ArmpipeError("it is in training mode; export the model for inference")
    return [x, g.expand(g.const(True, BOOL), x.shape)]


def shift(g: Aten, x: Node, bits: Node, *, direction: str) -> Node:
    return g.bitwise_left_shift(x, bits) if direction == "LEFT" else g.bitwise_right_shift(x, bits)


_NAMES = "Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor HardSwish IsNaN Log Mish Mul Neg"
_NAMES += " Reciprocal Relu Round Sigmoid Sign Sin Sinh Softplus Sqrt Sub Tan Tanh Where"
_SAME = {name: name.lower() for name in _NAMES.split()}
_SAME |= {name: f"logical_{name.lower()}" for name in ("And", "Not", "Or", "Xor")}
_SAME |= {f"Bitwise{name}": f"bitwise_{name.lower()}" for name in ("And", "Not", "Or", "Xor")}
_SAME |= {"Equal": "eq", "Greater": "gt", "GreaterOrEqual": "ge", "Less": "lt", "LessOrEqual": "le"}
_SAME |= {"com.microsoft.Gelu": "gelu"}

TABLE: Table = {
    **{op: partial(_same, name) for op, name in _SAME.items()},
    "BitShift": shift,
    "Cast": lambda g, x, *, to, **_: g.cast(x, dtype_of(to)),
    "CastLike": lambda g, x, like, **_: g.cast(x, like.dtype),
    "Celu": lambda g, x, *, alpha=1.0: g.celu(x, alpha),
    "Clip": clip,
    "Div": divide,
    "Dropout": dropout,
    "Elu": lambda g, x, *, alpha=1.0: g.elu(x, alpha),
    "Gelu": lambda g, x, *, approximate="none": g.gelu(x, approximate=approximate),
    "HardSigmoid": hard_sigmoid,
    "Identity": lambda g, x: [x],
    "IsInf": is_infinite,
    "LeakyRelu": lambda g, x, *, alpha=0.01: g.leaky_relu(x, alpha),
    "Max": partial(_of_many, "maximum"),
    "Mean": lambda g, *inputs: g.div(reduce(g.add, inputs), len(inputs)),
    "Min": partial(_of_many, "minimum"),
    "Mod": lambda g, x, y, *, fmod=0: g.fmod(x, y) if fmod else g.remainder(x, y),
    "PRelu": prelu,
    "Pow": power,
    "Selu": selu,
    "Softsign": lambda g, x: g.div(x, g.add(g.abs(x), 1)),
    "Sum": partial(_of_many, "add"),
    "ThresholdedRelu": lambda g, x, *, alpha=1.0: g.threshold(x, alpha, 0),
    "com.microsoft.BiasGelu": lambda g, x, bias: g.gelu(g.add(x, bias)),
    "com.microsoft.FastGelu": lambda g, x, bias=None: g.gelu(g.add(x, bias) if bias else x, approximate="tanh"),
    "com.microsoft.QuickGelu": lambda g, x, *, alpha=1.702: g.mul(x, g.sigmoid(g.mul(x, alpha))),
}

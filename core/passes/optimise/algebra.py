"""Rules that fold constant arithmetic into itself and into the layers around it.

A chain of constant operations is kept as `x * a + b`. Only float32 is regrouped: narrower floats would drift.
"""

import math

import numpy as np

from ...config.targets import QUANTISED
from ...extension.records.operators import Rewrite
from ...ir.dtypes import Array, DType
from ...ir.graph import Node
from ...tosa.builder import Builder
from ...tosa.operators import OPERATORS, Kind, kind_of

ADD, MUL, CLAMP, RESHAPE = "tosa.ADD", "tosa.MUL", "tosa.CLAMP", "tosa.RESHAPE"
CONVOLUTIONS = [op for op, operator in OPERATORS.items() if operator.kind is Kind.CONVOLUTION]

_RISING = (CLAMP, "tosa.SIGMOID", "tosa.TANH", "tosa.EXP", "tosa.LOG")
_WORTH_REORDERING = 8  # Elements for each extreme.
_LARGEST_REGROUPED = 1e6  # Beyond this a constant is a mask, and regrouping would swallow the data.


def constant_of(node: Node, op: str) -> Array | None:
    """c, if the node is `op(x, c)` in float32 for an ordinary constant c that does not broadcast x."""
    if node.op != op or node.dtype is not DType.FP32 or not node.inputs[1].is_constant:
        return None
    x, constant = node.inputs
    return constant.value if x.shape == node.shape and np.abs(constant.value).max() < _LARGEST_REGROUPED else None


def per_channel(node: Node, op: str) -> Array | None:
    """c as a vector over the last axis, if the node is `op(x, c)` and c varies along no other."""
    values = constant_of(node, op)
    if values is None or not node.rank or values.size != values.shape[-1]:
        return None
    return np.broadcast_to(values.reshape(-1), node.shape[-1:])


def is_reshape_of_rows(node: Node) -> bool:
    """Whether the node is a reshape that keeps the last axis, so that work on each channel can pass through it."""
    return node.op == RESHAPE and node.inputs[0].shape[-1:] == node.shape[-1:]


def unshaped(node: Node) -> Node:
    """What a tensor was before such a reshape."""
    return node.inputs[0] if is_reshape_of_rows(node) else node


def has_fixed_weights(node: Node) -> bool:
    return kind_of(node) is Kind.CONVOLUTION and node.dtype is DType.FP32 and node.inputs[1].is_constant


def scale_outputs(conv: Node, factors: Array) -> Array:
    """A convolution's weights with each output channel multiplied."""
    scaled: Array = conv.inputs[1].value * _by_output(conv, factors).astype(np.float32)
    return scaled


def _by_output(conv: Node, factors: Array) -> Array:
    """A number for each output channel, shaped to broadcast against the weights."""
    weight = conv.inputs[1]
    return factors.reshape(weight.shape[2:] if conv.op == "tosa.DEPTHWISE_CONV2D" else (-1, *(1,) * (weight.rank - 1)))


def scale_inputs(conv: Node, factors: Array) -> Array:
    """A convolution's weights with each input channel multiplied."""
    shape = (-1, 1) if conv.op == "tosa.DEPTHWISE_CONV2D" else (-1,)
    scaled: Array = conv.inputs[1].value * factors.reshape(shape).astype(np.float32)
    return scaled


def all_constant(b: Builder, node: Node) -> Node | None:
    """f(constants) -> constant, once other rules have cut away all that varied"""
    return b.like(node) if node.inputs and all(operand.is_constant for operand in node.inputs) else None


def constant_last(b: Builder, node: Node) -> Node | None:
    """c + x -> x + c"""
    return b.like(node, *node.inputs[::-1]) if node.inputs[0].is_constant else None


def subtract_as_add(b: Builder, node: Node) -> Node | None:
    """x - c -> x + (-c)"""
    x, y = node.inputs
    return b.add(x, b.op("NEGATE", y)) if y.is_constant and node.dtype.is_float else None


def negate_as_multiply(b: Builder, node: Node) -> Node | None:
    """-x -> x * -1"""
    return b.mul(node.inputs[0], -1.0) if node.dtype is DType.FP32 else None


def drop_identity(b: Builder, node: Node) -> Node | None:
    """x + 0 -> x, and x * 1 -> x"""
    x, y = node.inputs
    neutral = y.scalar == (node.op == MUL) and not node.attrs.get("shift")
    return x if neutral and (x.shape, x.dtype) == (node.shape, node.dtype) else None


def merge_constants(b: Builder, node: Node) -> Node | None:
    """(x + c) + d -> x + (c + d);  (x * c) * d -> x * (c * d);  (x + c) * d -> x * d + c * d"""
    inner, outer = node.inputs
    if constant_of(node, node.op) is None or not b.used_once(inner):
        return None
    if constant_of(inner, node.op) is not None:
        return b.like(node, inner.inputs[0], b.like(node, inner.inputs[1], outer))
    if node.op == MUL and constant_of(inner, ADD) is not None:
        return b.add(b.mul(inner.inputs[0], outer), b.mul(inner.inputs[1], outer))
    return None


def bound_as_clamp(b: Builder, node: Node) -> Node | None:
    """maximum(x, c) -> clamp(x, c, inf)"""
    x, bound = node.inputs[0], node.inputs[1].scalar
    if bound is None or not node.dtype.is_float or x.shape != node.shape:
        return None
    return b.clamp(x, low=bound) if node.op == "tosa.MAXIMUM" else b.clamp(x, high=bound)


def merge_clamps(b: Builder, node: Node) -> Node | None:
    """clamp(clamp(x)) -> clamp(x)"""
    (x,), low, high = node.inputs, node.attrs["low"], node.attrs["high"]
    if (low, high) == (-math.inf, math.inf):
        return x
    if x.op != CLAMP:
        return None
    return b.like(x, low=min(max(x.attrs["low"], low), high), high=min(max(x.attrs["high"], low), high))


def only_padding(b: Builder, node: Node) -> Node | None:
    """conv(x) -> its bias, where along some axis every tap of every window misses x"""
    x, weight, bias = node.inputs
    if not node.dtype.is_float or not any(node.attrs.get("pad", ())):
        return None
    kernel = weight.shape[:2] if node.op == "tosa.DEPTHWISE_CONV2D" else weight.shape[1:-1]
    for axis, taps in enumerate(kernel):
        starts = np.arange(node.shape[axis + 1]) * node.attrs["stride"][axis] - node.attrs["pad"][2 * axis]
        cells = starts[:, None] + np.arange(taps) * node.attrs["dilation"][axis]
        if not ((cells >= 0) & (cells < x.shape[axis + 1])).any():
            return b.expand(b.reshape(bias, (*(1,) * (node.rank - 1), -1)), node.shape)
    return None


def fold_into_producer(b: Builder, node: Node) -> Node | None:
    """conv(x) * c + d -> conv'(x), which is also how a batch norm disappears"""
    conv, values = node.inputs[0], per_channel(node, node.op)
    if values is None or not has_fixed_weights(conv) or not b.used_once(conv):
        return None
    x, weight, bias = conv.inputs
    if node.op == ADD:
        return b.like(conv, x, weight, b.add(bias, b.const(values)))
    return b.like(conv, x, b.mul(weight, b.const(_by_output(conv, values))), b.mul(bias, b.const(values)))


def fold_into_consumer(b: Builder, node: Node) -> Node | None:
    """conv(x * c + d) -> conv'(x). With padding d must stay, as the border would get it too."""
    source, weight, bias = node.inputs
    moves: list[Node] = []
    while source.op == "tosa.TRANSPOSE" or is_reshape_of_rows(source):
        moves.insert(0, source)
        source = source.inputs[0]
    if not has_fixed_weights(node) or source.op not in (ADD, MUL) or constant_of(source, source.op) is None:
        return None
    if source.op == ADD and any(node.attrs.get("pad", [1])):
        return None
    if source.op == MUL and "steps" in weight.attrs:
        return None  # Weights that came quantised keep their scales.
    plain, constant = source.inputs
    for move in moves:
        if move.op == RESHAPE and constant.size != constant.shape[-1]:
            return None
        shape = (*(1,) * (move.rank - 1), -1)
        plain, constant = (
            b.like(move, plain),
            b.reshape(constant, shape) if move.op == RESHAPE else b.like(move, constant),
        )
    if constant.size != constant.shape[-1]:
        return None
    scaled = scale_inputs(node, np.broadcast_to(constant.value.reshape(-1), plain.shape[-1:]))
    if source.op == MUL:
        return b.like(node, plain, b.const(scaled), bias)
    summed = (0, 1) if node.op == "tosa.DEPTHWISE_CONV2D" else tuple(range(1, weight.rank))
    return b.like(node, plain, weight, b.add(bias, b.const(scaled.sum(summed).reshape(-1))))


def offset_into_bias(b: Builder, node: Node) -> Node | None:
    """(x + c) + conv(y) -> x + conv'(y)"""
    for shifted, other in (node.inputs, node.inputs[::-1]):
        conv, values = unshaped(other), per_channel(shifted, ADD)
        is_free = has_fixed_weights(conv) and b.used_once(conv) and b.used_once(other)
        if is_free and values is not None and conv.shape[-1:] == values.shape:
            biased = b.like(conv, *conv.inputs[:2], b.add(conv.inputs[2], b.const(values)))
            return b.add(shifted.inputs[0], b.reshape(biased, other.shape))
    return None


def extreme_first(b: Builder, node: Node) -> Node | None:
    """max(f(x)) -> f(max(x)) for a rising f, and max(x + y) -> max(x) + y for a y that is the same along the axes"""
    (inner,), axes = node.inputs, node.attrs["axes"]
    if not node.dtype.is_float or not b.used_once(inner) or inner.size < _WORTH_REORDERING * node.size:
        return None
    if inner.op == RESHAPE and [*_longer(inner).values()] == [*_longer(x := inner.inputs[0]).values()]:
        places = dict(zip(_longer(inner), _longer(x), strict=True))
        moved = extreme_first(b, b.like(node, x, axes=tuple(places[axis] for axis in axes)))
        return moved and b.reshape(moved, node.shape)
    if inner.op == CLAMP and kind_of(inner.inputs[0]) is Kind.CONVOLUTION:
        return None  # There it costs nothing, and saves codes.
    if inner.op in _RISING or (inner.op == "prim.LOOKUP" and _is_root(inner)):
        return b.like(inner, b.like(node, inner.inputs[0]))
    if inner.op == ADD:
        for x, y in (inner.inputs, inner.inputs[::-1]):
            if x.shape == inner.shape and not y.is_constant and all(y.shape[axis] == 1 for axis in axes):
                return b.like(inner, b.like(node, x), y)
    return None


def _longer(node: Node) -> dict[int, int]:
    return {axis: size for axis, size in enumerate(node.shape) if size > 1}


def _is_root(lookup: Node) -> bool:
    points = np.concatenate([[-1.0, 0.0], np.geomspace(1e-6, 1e6, 97)])
    with np.errstate(all="ignore"):
        return bool(np.allclose(lookup.attrs["function"](points), np.sqrt(points.clip(0)), atol=0))


def affine_as_depthwise(b: Builder, node: Node) -> Node | None:
    """x * c + d -> a 1x1 depthwise convolution, which takes one pass and rounds once"""
    scaled, offsets = node.inputs[0], per_channel(node, ADD)
    factors = per_channel(scaled, MUL)
    if offsets is None or factors is None or not b.used_once(scaled) or scaled.inputs[1].size == 1:
        return None
    is_normalised = scaled.inputs[0].op == MUL and scaled.inputs[0].inputs[1].shape[-1:] == (1,)
    if is_normalised or any(kind_of(user) is Kind.REDUCTION or user.op in (ADD, "tosa.SUB") for user in b.users(node)):
        return None  # Such a tensor may be held in 16 bits, where elementwise operators are faster.
    x = b.reshape(scaled.inputs[0], node.shape if node.rank == 4 else (1, 1, -1, node.shape[-1]))
    weight = b.const(factors.reshape(1, 1, -1, 1))
    return b.reshape(b.conv(x, weight, b.const(offsets), depthwise=True), node.shape)


# In every list of rules, the first that applies wins.
RULES = [
    Rewrite([op for op in OPERATORS if op != "tosa.RESCALE"], all_constant),
    Rewrite(("tosa.MAXIMUM", "tosa.MINIMUM"), bound_as_clamp),
    Rewrite((ADD, MUL, "tosa.MAXIMUM", "tosa.MINIMUM"), constant_last),
    Rewrite("tosa.SUB", subtract_as_add),
    Rewrite("tosa.NEGATE", negate_as_multiply),
    Rewrite((ADD, MUL), drop_identity),
    Rewrite((ADD, MUL), fold_into_producer),
    Rewrite((ADD, MUL), merge_constants),
    Rewrite(CLAMP, merge_clamps),
    Rewrite(CONVOLUTIONS, only_padding),
    Rewrite(CONVOLUTIONS, fold_into_consumer),
    Rewrite(ADD, offset_into_bias),
    Rewrite(("tosa.REDUCE_MAX", "tosa.REDUCE_MIN"), extreme_first, targets=(QUANTISED,)),
]
# For what is left when nothing more folds.
LATE_RULES = [Rewrite(ADD, affine_as_depthwise, targets=(QUANTISED,))]

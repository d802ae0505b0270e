"""Fewer and faster copies."""

import numpy as np

from armpipe import api

from ..hardware import BRICK, LONGEST_AXIS
from .records import always, option

_FUSED = ("tosa.RESCALE", "tosa.CLAMP", "tosa.TABLE")
_ARITHMETIC = [f"tosa.{name}" for name in ("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "ARITHMETIC_RIGHT_SHIFT")]
_COPIES = ("tosa.RESHAPE", "tosa.CONCAT", "tosa.TRANSPOSE", "tosa.SLICE", "tosa.PAD")
_FEWEST_FILLED, _WIDEST = 1024, 32  # Elements, below which an operation's start costs more than its work; and pixels.


def slice_channels(b: api.Builder, node: api.Node) -> api.Node | None:
    """x[..., i, :] -> a slice of the last two axes as one, which its reader can take without a copy"""
    (x,), index = node.inputs, (0, *node.attrs["start"])[-2]
    if x.rank < 3 or node.shape != (*x.shape[:-2], 1, x.shape[-1]) or node.size == x.shape[-1]:
        return None
    channels = b.slice(b.reshape(x, (*x.shape[:-2], -1)), -1, index * x.shape[-1], (index + 1) * x.shape[-1])
    return b.reshape(channels, node.shape)


def join_whole_rows(b: api.Builder, node: api.Node) -> api.Node | None:
    """concat(images of few channels) -> the same with each row as one pixel, which is copied in long bursts"""
    shape, axis = node.shape, node.attrs["axis"]
    if node.rank < 3 or axis == node.rank - 1 or shape[-2] == 1 or not shape[-1] < BRICK <= shape[-2] * shape[-1]:
        return None
    if shape[-2] * shape[-1] > LONGEST_AXIS or node.dtype.bits > 16:
        return None
    return b.reshape(b.concat([b.reshape(x, (*x.shape[:-2], -1)) for x in node.inputs], axis), shape)


def fill_bricks(b: api.Builder, node: api.Node) -> api.Node | None:
    """f(images of few channels) -> the same on 16 elements to a pixel, since a brick takes that time and room anyway"""
    if not node.rank or node.shape[-1] >= BRICK // 2 or node.size % BRICK or node.size < _FEWEST_FILLED:
        return None
    if any(x.size not in (1, node.size) for x in node.inputs) or len(node.attrs.get("multiplier", ())) > 1:
        return None
    x = node.inputs[0]
    is_widening = node.op == "tosa.RESCALE" and x.dtype.bits < node.dtype.bits
    if node.op in _FUSED and x.inputs and x.op not in _COPIES and not is_widening:
        return None  # It is done in the pass of the operator before it.
    pixels = node.size // BRICK
    width = max(width for width in range(1, _WIDEST + 1) if pixels % width == 0)
    operands = [b.reshape(x, (1, -1, width, BRICK) if x.size > 1 else (1,) * 4) for x in node.inputs]
    return b.reshape(b.like(node, *operands), node.shape) if pixels // width <= LONGEST_AXIS else None


def rescale_as_product(b: api.Builder, node: api.Node) -> api.Node | None:
    """rescale(x) -> rescale(x * 1). A rescale on its own runs as a pool, which is slower than elementwise work."""
    (x,) = node.inputs
    if x.dtype is not api.DType.INT16 or node.dtype.bits > 16 or len(node.attrs["shift"]) > 1:
        return None
    return b.like(node, b.op("MUL", x, b.const(np.ones((1,) * x.rank), x.dtype)))


def activate_before_reshape(b: api.Builder, node: api.Node) -> api.Node | None:
    """clamp(reshape(layer)) -> reshape(clamp(layer)), since only then is it done in the layer's own pass"""
    (x,) = node.inputs
    if x.op != "tosa.RESHAPE" or (layer := x.inputs[0]).op != "tosa.RESCALE" or layer.inputs[0].op != "tosa.CONV2D":
        return None
    is_own = b.used_once(x) and b.used_once(layer) and node.dtype is x.dtype
    return b.reshape(b.like(node, layer), node.shape) if is_own and x.shape[-1] != layer.shape[-1] else None


def pad_in_convolution(b: api.Builder, node: api.Node) -> api.Node | None:
    """conv(pad(x, the zero point)) -> conv(x) with that padding of its own. Files that came quantised have these."""
    given, weight, bias = node.inputs
    pad = given.inputs[0] if given.op == "tosa.SLICE" and not any(given.attrs["start"]) else given
    if pad.op != "tosa.PAD" or pad.attrs["value"] != node.attrs.get("input_zp", 0) or given.dtype.is_float:
        return None
    (x,), kernel = pad.inputs, weight.shape[1:3] if node.op == "tosa.CONV2D" else weight.shape[:2]
    sides = [
        (before, kept - size - before)
        for (before, _), size, kept in zip(pad.attrs["padding"], x.shape, given.shape, strict=True)
    ]
    total = np.add(node.attrs["pad"], [*sides[1], *sides[2]])
    if any(sides[0] + sides[3]) or np.min(sides) < 0 or (total >= np.repeat(kernel, 2)).any():
        return None
    return b.like(node, x, weight, bias, pad=tuple(total.tolist()))


REWRITES = [
    option(
        ("tosa.CONV2D", "tosa.DEPTHWISE_CONV2D"), pad_in_convolution, priority=210
    ),  # Before a convolution is reshaped.
    always(("tosa.CLAMP", "tosa.TABLE"), activate_before_reshape),
    always("tosa.SLICE", slice_channels),
    option("tosa.CONCAT", join_whole_rows),
    option("tosa.RESCALE", rescale_as_product),
    option((*_FUSED, *_ARITHMETIC), fill_bricks),
]

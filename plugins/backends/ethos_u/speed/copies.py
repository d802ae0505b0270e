"""Fewer and faster copies."""

import numpy as np

from armpipe import api

from ..hardware import BRICK, LONGEST_AXIS
from .records import always, option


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
]

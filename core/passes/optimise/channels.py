"""Taking some of a tensor's channels, or reordering them, inside the layers that write and read it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir.dtypes import Array
from ...ir.graph import Node
from ...tosa.builder import Builder
from ...tosa.operators import Kind, kind_of

CONV, DEPTHWISE, RESCALE = "tosa.CONV2D", "tosa.DEPTHWISE_CONV2D", "tosa.RESCALE"

_BY_CHANNEL = ("tosa.AVG_POOL2D", "tosa.MAX_POOL2D", "tosa.RESIZE", "tosa.RESHAPE", "tosa.PAD", "tosa.SLICE", RESCALE)


def is_dense(node: Node) -> bool:
    """Whether a node is a convolution that can read and write any of its channels, in any order."""
    return node.op == CONV and node.inputs[1].is_constant and node.inputs[2].is_constant


def carried(node: Node) -> tuple[Node, ...]:
    """The operands whose channel k alone makes the node's channel k. None, if it mixes or moves channels."""
    if not node.rank or not node.inputs:
        return ()
    own = tuple(x for x in node.inputs if x.shape[-1:] == node.shape[-1:] and not x.is_constant)
    if node.op == DEPTHWISE:
        return own if own == node.inputs[:1] and all(x.is_constant for x in node.inputs[1:]) else ()
    if node.op == "tosa.PAD" and any(node.attrs["padding"][-1]):
        return ()
    if node.op == "tosa.TRANSPOSE":
        return own if node.attrs["perms"][-1] == node.rank - 1 else ()
    is_apart = kind_of(node) is Kind.ELEMENTWISE or node.op in _BY_CHANNEL or node.op == "tosa.CONCAT"
    return own if is_apart or (kind_of(node) is Kind.REDUCTION and node.shape[-1] > 1) else ()


def taken(b: Builder, constant: Node, axis: int, indices: Array) -> Node:
    steps = constant.attrs.get("steps")
    steps = None if steps is None else steps.take(indices, axis)
    return b.const(constant.value.take(indices, axis), constant.dtype, steps=steps)


def reading(b: Builder, conv: Node, x: Node, channels: Array) -> Node:
    """A dense convolution on x, which has only these of its input's channels."""
    return b.like(conv, x, taken(b, conv.inputs[1], 3, channels), conv.inputs[2])


def writing(b: Builder, node: Node, operands: Sequence[Node], channels: Array) -> Node:
    """These channels of a dense convolution, or of a node that carries them, whose carried operands have just those."""
    if node.op in (CONV, DEPTHWISE):
        x, weight, bias = operands
        return b.like(node, x, taken(b, weight, 0 if node.op == CONV else 2, channels), taken(b, bias, 0, channels))
    attrs: dict[str, Any] = {
        key: (*node.attrs[key][:-1], len(channels)) for key in ("shape", "size") if key in node.attrs
    }
    if node.op == RESCALE and len(node.attrs["shift"]) > 1:
        attrs = {key: tuple(np.take(node.attrs[key], channels).tolist()) for key in ("multiplier", "shift")}
    own = [taken(b, x, -1, channels) if x.is_constant and x.shape[-1] > 1 else x for x in operands]
    return b.like(node, *own, **attrs)

"""Rules that move work across a concatenation, to where a convolution can take it in."""

from ...extension.records.operators import Rewrite
from ...ir.graph import Node
from ...tosa.builder import Builder
from .algebra import ADD, MUL, has_fixed_weights, per_channel


def affine_into_parts(b: Builder, node: Node) -> Node | None:
    """concat(conv(x), conv(y)) * c -> concat(conv(x) * c', conv(y) * c''), as after a grouped convolution"""
    joined, values = node.inputs[0], per_channel(node, node.op)
    if values is None or joined.op != "tosa.CONCAT" or not b.used_once(joined):
        return None
    if not all(has_fixed_weights(part) and b.used_once(part) for part in joined.inputs):
        return None
    parts, start = [], 0
    for part in joined.inputs:
        own = values[start : start + part.shape[-1]]
        parts.append(b.like(node, part, b.const(own.reshape(*(1,) * (part.rank - 1), -1))))
        start += part.shape[-1] if joined.attrs["axis"] == node.rank - 1 else 0
    return b.like(joined, *parts)


RULES = [Rewrite((ADD, MUL), affine_into_parts)]

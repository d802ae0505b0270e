"""Operators on tensors of wide range."""

from dataclasses import replace

import numpy as np

from ...ir.dtypes import DType
from ...ir.graph import Node
from ...tosa.operators import Kind, kind_of
from ..precision.assign import real_operands
from ..precision.wide import as_power, is_square
from ..sharing import positive_factor
from . import convolution, tables, wide
from .operands import Operands
from .requantise import QTensor
from .wide import Wide

INT16 = DType.INT16


def in_32_bits(q: Operands, node: Node) -> QTensor:
    source, seen = node.inputs[0], q.encodings.statistics[node]
    factor, offset = 1.0, np.zeros(1)
    if node.op == "prim.LOOKUP":
        factor, offset[0] = as_power(node, 2) or as_power(node, 1) or (1, 0)
    if is_square(node):
        result = wide.square(q.b, q.operand(source, q.encodings.precisions.reads[node]))
    elif kind_of(node) is Kind.CONVOLUTION:
        scales, offset = q.encodings.weight_scales(node), node.inputs[2].value
        q.noise[node.origin] += q.encodings.weight_noise(node, scales)
        x = wide.rescaled(q.b, as_wide(q, source), max(as_wide(q, source).scale, _finest(q, source)))
        terms = [
            term
            for part in wide.terms(q.b, x, q.encodings.precisions.reads[node])
            for term in convolution.accumulators(q.b, q.encodings, node, part, scales, np.zeros_like(offset))
        ]
        result = wide_sum(q, node, terms)
    elif node.op == "prim.LOOKUP" or positive_factor(node):
        result, factor = as_wide(q, source), positive_factor(node) or factor
    elif node.op == "tosa.MUL":
        result = wide.multiplied(q.b, as_wide(q, source), node.inputs[1].value)
    else:
        given = {x: as_wide(q, x) for x in real_operands(node)}
        scale = max(wide.finest_scale(seen), min(value.scale for value in given.values()))
        operands = [given.get(x) or Wide.constant(q.b, x.value, scale) for x in node.inputs]
        result = wide.computed(q.b, node, operands, scale, seen)
    result = replace(result, scale=result.scale * factor)
    if offset.any():
        scale = max(wide.finest_scale(seen), result.scale)
        result = wide.added(q.b, result, Wide.constant(q.b, offset, scale), scale)
    return kept_wide(q, node, result)


def stays_wide(q: Operands, node: Node) -> bool:
    """A residual sum with massive activations is not rounded to 16 bits, once 16-bit weights have written it."""
    sums = [node, *q.encodings.users[node]] if node.op == "tosa.RESHAPE" else [node]
    if not any(x in q.wide for x in node.inputs) or not any(x.op in ("tosa.ADD", "tosa.SUB") for x in sums):
        return False
    return q.encodings.precisions.holds[node] is INT16 and q.encodings.statistics[node].has_outliers


def as_wide(q: Operands, node: Node) -> Wide:
    return q.wide.get(node) or Wide.of(q.b, q.operand(node, INT16))


def _finest(q: Operands, node: Node) -> float:
    return wide.finest_scale(q.encodings.statistics[node])


def wide_sum(q: Operands, node: Node, terms: list[QTensor]) -> Wide:
    total = Wide.of(q.b, terms[0], _finest(q, node))
    scale = _finest(q, node) if node in q.encodings.precisions.wide_range.filter_banks else total.scale
    for term in terms[1:]:
        total = wide.added(q.b, total, Wide.of(q.b, term, scale), scale)
    return total


def kept_wide(q: Operands, node: Node, value: Wide) -> QTensor:
    q.wide[node] = value
    return QTensor(value.node, value.scale)


def quieter(q: Operands, node: Node) -> float:
    """How far below all that was seen a square must still be precise. Only a layer in 16 bits pays for that."""
    return tables.QUIETER if q.encodings.schemes(node.origin).activations is INT16 else 1

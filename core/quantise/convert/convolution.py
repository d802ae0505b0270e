"""Convolutions over integers."""

from dataclasses import replace

import numpy as np

from ...ir.dtypes import Array, DType
from ...ir.graph import Node
from ...tosa.builder import Builder
from ..encodings import Encodings
from .requantise import QTensor

INT8, INT16 = DType.INT8, DType.INT16

_ACCUMULATORS = {INT8: DType.INT32, INT16: DType.INT48}
_LARGEST_BIAS = {INT8: 2.0**30, INT16: 2.0**38}  # The NPUs hold a bias in 40 bits.


def weight_scales(encodings: Encodings, conv: Node, x: QTensor) -> Array:
    """Tiny weights get a coarser step than they ask for, so that the bias and the multiplier still fit."""
    smallest = np.abs(conv.inputs[2].value) / _LARGEST_BIAS[x.node.dtype] + encodings.qparams(conv).scale * 2.0**-28
    of_high_byte = 256 if encodings.weight_type(conv) is INT16 else 1
    scales: Array = np.maximum(encodings.weight_scales(conv), smallest / x.scale / of_high_byte)
    return scales


def accumulators(b: Builder, encodings: Encodings, conv: Node, x: QTensor, scales: Array, bias: Array) -> list[QTensor]:
    """Sums that add up to the layer's result. TOSA has no 16-bit weights, so those are two terms of int8."""
    dtype, rounded = encodings.weight_type(conv), encodings.rounded_weights(conv, scales)
    offsets = (bias - rounded.mean_error) / (scales * x.scale)
    terms = [(rounded.codes, np.rint(offsets), 1)]
    if dtype is INT16:
        high, carried = (rounded.codes + 128) >> 8, np.rint(offsets / 256)
        terms = [(high, carried, 256), (rounded.codes - (high << 8), np.rint(offsets - carried * 256), 1)]
    stored, summed = dtype if x.node.dtype is INT8 and dtype is not INT16 else INT8, _ACCUMULATORS[x.node.dtype]
    return [
        QTensor(
            b.like(conv, x.node, b.const(codes, stored), b.const(offset, summed), input_zp=x.zero_point),
            scales * x.scale * worth,
        )
        for codes, offset, worth in terms
    ]


def picked(b: Builder, conv: Node, x: QTensor) -> QTensor:
    """Weights of zeros and ones keep the codes, which a new scale would round a second time."""
    weight, bias = conv.inputs[1].value, b.full(conv.shape[-1:], 0, _ACCUMULATORS[x.node.dtype])
    sums = b.like(conv, x.node, b.const(weight, INT8), bias, input_zp=x.zero_point)
    return replace(x, node=b.rescale(sums, x.node.dtype, 1, 0, x.zero_point))

"""The sigmoid and tanh of 16 bits, and the quantised LSTM that is made of them."""

import math
from typing import Any

import numpy as np

from armpipe import api
from armpipe.api import Builder, Node

from . import tables
from .model import Codes
from .scaling import combined, rescaled, widened

INT8, INT16, INT32 = api.DType.INT8, api.DType.INT16, api.DType.INT32

# TFLite's table holds 65536 * sigmoid(i / 24), rounded, and one more where this has bit i set.
_ONE_HIGHER = 0x800000000000000000000000000000800011009020440005C0467BAEFA7BD110
_SIGMOID = np.rint(65536 / (1 + np.exp(-np.arange(256) / 24))) + [_ONE_HIGHER >> i & 1 for i in range(256)]
_GATE_SCALE, _OPENING_SCALE = 2.0**-12, 2.0**-15  # Before a gate's function, and after it.
_TANH = 4  # As a fused activation.


def _squashed(b: Builder, x: Node, multiplier: int, shift: int, is_tanh: bool) -> Node:
    """The kernel interpolates over more bits than TOSA's table does, so a knot and its slope are looked up apart."""

    def shifted(y: Node, bits: int) -> Node:
        return b.elementwise("ARITHMETIC_RIGHT_SHIFT", y, bits, round=True) if bits else y

    bits, knots = 9 - is_tanh, np.append(_SIGMOID[:255], 65534 + is_tanh) - 32768
    entries = np.concatenate([[0], np.diff(_SIGMOID)[::-1], knots, [0]])  # Slopes lie below zero.
    scaled = shifted(widened(b, x, factor=multiplier), shift)
    size = b.minimum(b.op("ABS", scaled), 255 << bits)
    knot = shifted(b.sub(size, 1 << bits - 1), bits)
    base = tables.looked_up(b, b.rescale(knot, INT16, 128), entries)
    slope = tables.looked_up(b, b.rescale(b.sub(-1, knot), INT16, 128), entries)
    total = b.add(widened(b, base, factor=1 << bits), b.mul(widened(b, slope), b.sub(size, b.mul(knot, 1 << bits))))
    signed = b.mul(shifted(total, 8 if is_tanh else 10), b.clamp(scaled, -1, 1))
    return b.rescale(signed if is_tanh else b.add(signed, 1 << 14), INT16)


def squashing(is_tanh: bool, b: Builder, y: Codes, x: Codes) -> Node:
    if x.dtype is INT8:
        return (tables.tanh if is_tanh else tables.logistic)(b, x)
    power = math.log2(x.scale) + 12
    if abs(power - round(power)) < 1e-3 and round(power) in (0, int(is_tanh)):
        return _squashed(b, x.node, 3 << round(power), 0, is_tanh)
    multiplier, shift = float(x.scale) * 4096 * 3, 0
    while multiplier <= 32767 / 2 and shift <= 30:
        multiplier, shift = 2 * multiplier, shift + 1
    return _squashed(b, x.node, int(multiplier), shift, is_tanh)


def lstm(
    b: Builder,
    y: Codes,
    x: Codes,
    *inputs: Any,
    fused_activation_function: int,
    time_major: bool = False,
    cell_clip: float = 0,
) -> list[Node] | None:
    """The output, and the next hidden and cell states. The gates are the input's, forget, cell and output."""
    weights, recurrent, biases, (hidden, memory) = inputs[:4], inputs[4:8], inputs[11:15], inputs[17:19]
    is_plain = not any((*inputs[8:11], *inputs[15:17], *inputs[19:])) and fused_activation_function == _TANH
    are_fixed = all(isinstance(w, Codes) and w.node.is_constant and w.scales.size == 1 for w in inputs[:8])
    if not (is_plain and are_fixed and isinstance(memory, Codes) and (x.dtype, memory.dtype) == (INT8, INT16)):
        return None
    batch, size = hidden.node.shape
    order, cell_scale = (0, 1, 3, 2), float(memory.scale)  # The three sigmoids come first.

    def driven(source: Codes, node: Node, gates: Any, bias: api.Array) -> Node:
        kernel = b.const(np.concatenate([gates[at].node.value for at in order])[:, None, None], INT8)
        sums = b.conv(b.reshape(node, (1, 1, -1, node.shape[-1])), kernel, b.const(bias, INT32))
        factors = [float(source.scale) * float(gates[at].scale) / _GATE_SCALE for at in order]
        return rescaled(b, b.like(sums, input_zp=source.zero_point), INT16, np.repeat(factors, size))

    def product(first: Node, second: Node, dtype: api.DType, factor: float, zero_point: int = 0) -> Node:
        return rescaled(b, b.op("MUL", first, second), dtype, factor, 0, zero_point)

    steps = b.move_axis(x.node, 1 - time_major, 0)
    all_driven = driven(x, steps, weights, np.concatenate([biases[at].value for at in order]))
    h, c, outputs = hidden.node, b.reshape(memory.node, (1, 1, batch, size)), []
    power, limit = round(math.log2(cell_scale)) + 12, int(min(cell_clip / cell_scale, 32767))
    for step in range(steps.shape[0]):
        own = b.slice(all_driven, 2, step * batch, (step + 1) * batch)
        gates = b.rescale(combined(b, "ADD", own, driven(hidden, h, recurrent, np.zeros(4 * size))), INT16)
        valves = _squashed(b, b.slice(gates, 3, 0, 3 * size), 3, 0, False)
        enter, keep, show = (b.slice(valves, 3, at * size, (at + 1) * size) for at in range(3))
        fresh = product(
            enter, _squashed(b, b.slice(gates, 3, 3 * size), 3, 0, True), INT16, _OPENING_SCALE**2 / cell_scale
        )
        c = b.rescale(combined(b, "ADD", product(keep, c, INT16, _OPENING_SCALE), fresh), INT16)
        c = b.op("CLAMP", c, low=-limit, high=limit) if cell_clip > 0 else c
        shown = _squashed(b, c, 3 << max(power, 0), max(-power, 0), True)
        h = product(shown, show, INT8, _OPENING_SCALE**2 / float(hidden.scale), hidden.zero_point)
        outputs.append(b.reshape(h, (1, batch, size)))
    return [
        b.move_axis(b.concat(outputs, 0), 0, 1 - time_major),
        b.reshape(h, (batch, size)),
        b.reshape(c, (batch, size)),
    ]

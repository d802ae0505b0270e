"""Dead channel elimination. Training leaves channels that are constant, or that no weight reads.

It works on integers, where the bounds of a channel's codes are exact, so no bit of any output changes.
"""

from collections.abc import Sequence

import numpy as np
import torch

from ...ir.dtypes import Array
from ...ir.graph import Graph, Node
from ...tosa.evaluate import evaluate, torch_type
from ..lower.context import PassContext
from .channels import CONV, DEPTHWISE, RESCALE, carried, is_dense, reading, writing
from .movement import is_2_of_4
from .regions import connected

_MONOTONIC = (RESCALE, "tosa.CLAMP", "tosa.ADD", "tosa.MAXIMUM", "tosa.MINIMUM")
_WITHIN_OPERAND = ("tosa.MAX_POOL2D", "tosa.RESHAPE", "tosa.SLICE", "tosa.TRANSPOSE", "tosa.REDUCE_MAX")


def without_dead_channels(graph: Graph, context: PassContext) -> Graph:
    nodes, users = graph.nodes(), graph.users()
    bounds: dict[Node, Array] = {}
    for node in (*graph.inputs, *nodes):
        if node.rank and node.dtype.is_integer and (not node.is_constant or node.size < 1 << 16):
            bounds[node] = _bounds(node, bounds)
    members = [node for node in nodes if node.dtype.is_integer and (is_dense(node) or carried(node))]
    outputs, kept, place = set(graph.outputs), dict[Node, Array](), {node: at for at, node in enumerate(nodes)}
    groups = connected(members, lambda node: () if is_dense(node) else carried(node))
    for group in sorted(groups, key=lambda group: -place[group[0]]):  # What a layer need not write, it need not read.
        inside = set(group)
        readers = [(node, user) for node in group for user in users[node] if node not in carried(user)]
        is_closed = all(
            inside.issuperset(carried(node)) and all(user in inside for user in users[node] if carried(user))
            for node in group
        )
        if not is_closed or not inside.isdisjoint(outputs) or not all(_may_drop(user, context) for _, user in readers):
            continue
        is_read = np.zeros(group[0].shape[-1], bool)
        for node, conv in readers:
            is_read |= _rows(conv, kept).any((0, 1, 2)) & ~_folds(conv, bounds[node])
        is_read[0] |= not is_read.any()
        kept |= {} if is_read.all() else dict.fromkeys(group, np.flatnonzero(is_read))

    def convert(node: Node, operands: tuple[Node, ...]) -> Node | None:
        b = context.builder(node.origin)
        if is_dense(node) and (x := node.inputs[0]) in kept:
            dropped = np.setdiff1d(np.flatnonzero(_folds(node, bounds[x])), kept[x])
            codes = bounds[x][0, dropped] - node.attrs.get("input_zp", 0)
            bias = node.inputs[2].value + node.inputs[1].value[..., dropped].sum((1, 2), np.int64) @ codes
            narrow = reading(b, node, operands[0], kept[x])
            result = b.like(narrow, *narrow.inputs[:2], b.const(bias, node.inputs[2].dtype))
            return writing(b, result, result.inputs, kept[node]) if node in kept else result
        return writing(b, node, operands, kept[node]) if node in kept else None

    return graph.map(convert) if kept else graph


def _may_drop(reader: Node, context: PassContext) -> bool:
    """Dropping channels would spoil a pattern of zeros that the hardware skips."""
    if not is_dense(reader) or reader.attrs.get("weight_zp"):
        return False
    weight = reader.inputs[1]
    is_mostly_dead = weight.value.any((0, 1, 2)).mean() <= 0.5
    return is_mostly_dead or not (context.target.capabilities.skips_zeros and is_2_of_4(weight))


def _rows(conv: Node, kept: dict[Node, Array]) -> Array:
    return conv.inputs[1].value[kept[conv]] if conv in kept else conv.inputs[1].value


def _folds(conv: Node, bounds: Array) -> Array:
    """Which input channels add the same to every output. Padding holds the zero point."""
    is_constant: Array = bounds[0] == bounds[1]
    has_room = np.abs(conv.inputs[2].value).max() < conv.inputs[2].dtype.limits[1] // 2
    is_zero = bounds[0] == conv.attrs.get("input_zp", 0)
    return is_constant & is_zero if any(conv.attrs["pad"]) or not has_room else is_constant


def _bounds(node: Node, known: dict[Node, Array]) -> Array:
    """The lowest and the highest code of each channel."""
    widest = np.repeat(np.array(node.dtype.limits, np.int64)[:, None], node.shape[-1], 1)
    if node.is_constant:
        rows = node.value.reshape(-1, node.shape[-1]).astype(np.int64)
        return np.stack([rows.min(0), rows.max(0)])
    if not node.inputs or node.inputs[0] not in known:
        return widest
    x = known[node.inputs[0]]
    if is_dense(node) or (node.op == DEPTHWISE and carried(node)):
        sums = _of_sums(node, x)
        return sums if (sums[0] >= widest[0]).all() and (sums[1] <= widest[1]).all() else widest
    if not carried(node) or not all(operand in known for operand in node.inputs):
        return widest
    if node.op in _WITHIN_OPERAND or (node.op == "tosa.AVG_POOL2D" and _keeps_codes(node)):
        return x
    if node.op == "tosa.PAD":
        return np.stack([x[0].clip(max=node.attrs["value"]), x[1].clip(min=node.attrs["value"])])
    if node.op == "tosa.TABLE":
        return np.where(x[0] == x[1], _evaluated(node, [x]), widest)
    may_wrap = node.op == "tosa.ADD" and any(np.abs(known[operand]).max() >= 1 << 30 for operand in node.inputs)
    if node.op in _MONOTONIC and not may_wrap and not node.attrs.keys() & {"input_unsigned", "output_unsigned"}:
        return _evaluated(node, [known[operand] for operand in node.inputs])
    return widest


def _keeps_codes(pool: Node) -> bool:
    return bool(pool.attrs.get("input_zp", 0) == pool.attrs.get("output_zp", 0))


def _of_sums(conv: Node, x: Array) -> Array:
    _, weight, bias = conv.inputs
    low, high = (x - conv.attrs.get("input_zp", 0)).astype(np.float64)
    low, high = (low.clip(max=0), high.clip(min=0)) if any(conv.attrs["pad"]) else (low, high)
    taps = (1, 2) if conv.op == CONV else (0, 1, 3)
    above, below = (each.sum(taps, np.float64) for each in (weight.value.clip(min=0), weight.value.clip(max=0)))
    product = np.matmul if conv.op == CONV else np.multiply
    sums = [product(above, low) + product(below, high), product(above, high) + product(below, low)]
    return np.asarray(np.array(sums, np.int64) + bias.value)


def _evaluated(node: Node, operands: Sequence[Array]) -> Array:
    given = (torch.from_numpy(x).to(torch_type(own.dtype)) for x, own in zip(operands, node.inputs, strict=True))
    return evaluate(node, *given).numpy().astype(np.int64)

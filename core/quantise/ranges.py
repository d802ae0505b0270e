"""Backward range propagation: for each tensor, the clip range within which its readers can tell values apart."""

import math

import numpy as np

from ..ir.dtypes import DType
from ..ir.graph import Graph, Node
from ..tosa.operators import Kind, kind_of
from .calibrate.channels import MASKED
from .calibrate.observers import Statistics
from .precision.assign import Precisions
from .qparams import UNBOUNDED, Range
from .sharing import only_picks, only_selects, positive_factor

_JUMP, _BEYOND_A_JUMP = 0.02, 0.01  # Shares of a function's results, and of its operand's range.


def propagate_ranges(graph: Graph, statistics: Statistics, precisions: Precisions) -> dict[Node, Range]:
    clip_ranges = {x: statistics.tensors[x].limits if x in statistics.tensors else UNBOUNDED for x in graph.outputs}
    for node in reversed(graph.nodes()):
        if "low_in_8_bits" in node.attrs and precisions.holds[node] is DType.INT8:
            low, high = clip_ranges.get(node, UNBOUNDED)
            clip_ranges[node] = max(low, node.attrs["low_in_8_bits"]), high
        for index, operand in enumerate(node.inputs):
            if operand.dtype.is_float:
                low, high = range_of_operand(node, index, clip_ranges.get(node, UNBOUNDED), statistics, precisions)
                others = clip_ranges.get(operand, (low, high))
                clip_ranges[operand] = min(low, others[0]), max(high, others[1])
    return clip_ranges


def range_of_operand(node: Node, index: int, own: Range, statistics: Statistics, precisions: Precisions) -> Range:
    low, high = own
    if node.op in ("tosa.CLAMP", "prim.PIN"):  # A pin's bounds are codes.
        scale, zero_point = node.attrs.get("scale", 1), node.attrs.get("zero_point", 0)
        bounds = (node.attrs["low"] - zero_point) * scale, (node.attrs["high"] - zero_point) * scale
        return float(np.clip(low, *bounds)), float(np.clip(high, *bounds))
    is_masked = kind_of(node) is not Kind.CONVOLUTION and statistics[node.inputs[index]].low <= MASKED
    if is_masked and node.op in ("tosa.MAXIMUM", "tosa.REDUCE_MAX") and statistics[node].low > MASKED:
        seen = statistics[node]  # What lies far below every maximum never wins.
        return max(low, 2 * min(seen.low, 0) - max(seen.high, 0)), high
    if is_masked and node.op == "tosa.SUB" and index == 0:
        other = statistics[node.inputs[1]]
        return low + min(other.low, 0) * 1.5, high + max(other.high, 0) * 1.5
    if only_selects(node) or (only_picks(node) and index == 0):
        return own
    if factor := positive_factor(node):
        return low / factor, high / factor
    if node.op == "tosa.ADD" and own != UNBOUNDED:
        other = statistics[node.inputs[1 - index]]
        return low - max(other.high, 0) * 1.5, high - min(other.low, 0) * 1.5
    if node.op == "prim.LOOKUP":
        return _where_it_varies(node, own, statistics, precisions.holds[node])
    return UNBOUNDED


def _where_it_varies(node: Node, own: Range, statistics: Statistics, dtype: DType) -> Range:
    """The inputs past which a function is flat, to well within one step of its output."""
    seen, results = statistics[node.inputs[0]], statistics[node]
    reach = min(4 * max(-seen.low, seen.high), 1e30)
    if reach <= 0:
        return UNBOUNDED
    half = np.geomspace(min(reach, 1.0) * 1e-3, reach, 2048)
    points = np.concatenate([-half[::-1], [0], half])
    with np.errstate(all="ignore"):
        values = np.clip(node.attrs["function"](points), *own)
        height = np.ptp(np.clip([min(results.low, 0), max(results.high, 0)], *own))
        tolerance = 0.3 * height / (1 << dtype.bits)
        rising, falling = (np.flatnonzero(~(np.abs(values - values[end]) <= tolerance)) for end in (0, -1))
    if not rising.size:
        return UNBOUNDED
    low, high = points[max(rising[0] - 1, 0)], points[min(falling[-1] + 1, len(points) - 1)]
    # Where it jumps to its flat value, a code must lie beyond the jump.
    margin = _BEYOND_A_JUMP * (min(high, max(seen.high, 0)) - max(low, min(seen.low, 0)))
    is_smooth = np.isclose(values[[rising[0], falling[-1]]], values[[0, -1]], 0, _JUMP * height)
    low, high = low - margin * (not is_smooth[0]), high + margin * (not is_smooth[1])
    # A function that merely varies slowly at the far end is not flat there.
    return min(low, 0.0) if low > -reach / 2 else -math.inf, max(high, 0.0) if high < reach / 2 else math.inf

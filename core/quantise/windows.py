"""For each tensor, the range within which its readers can tell values apart."""

import math

import numpy as np

from ..ir.dtypes import DType
from ..ir.graph import Graph, Node
from ..tosa.operators import Kind, kind_of
from .grids import EVERYTHING, Window
from .statistics import Statistics
from .survey import MASKED
from .widths import Widths

# Operators that only choose among their operands' elements. Rounding or saturating before or after is the same.
SELECTING = {
    *("tosa.CLAMP", "tosa.CONCAT", "tosa.MAX_POOL2D", "tosa.MAXIMUM", "tosa.MINIMUM", "tosa.PAD", "tosa.REDUCE_MAX"),
    *("tosa.REDUCE_MIN", "tosa.SCATTER", "tosa.SELECT", "prim.PIN", "prim.PRECISE"),
}


def only_selects(node: Node) -> bool:
    is_nearest = node.op == "tosa.RESIZE" and node.attrs["mode"] == "NEAREST"
    return node.op in SELECTING or kind_of(node) is Kind.MOVEMENT or is_nearest


def positive_factor(node: Node) -> float | None:
    """c, if the node is x * c for one number c > 0."""
    if node.op != "tosa.MUL" or node.inputs[0].shape != node.shape:
        return None
    factor = node.inputs[1].scalar
    return factor if factor is not None and 0 < factor < math.inf else None


def find_windows(graph: Graph, statistics: Statistics, widths: Widths) -> dict[Node, Window]:
    windows = dict.fromkeys(graph.outputs, EVERYTHING)
    for node in reversed(graph.nodes()):
        for index, operand in enumerate(node.inputs):
            if operand.dtype.is_float:
                low, high = window_of_operand(node, index, windows.get(node, EVERYTHING), statistics, widths)
                others = windows.get(operand, (low, high))
                windows[operand] = min(low, others[0]), max(high, others[1])
    return windows


def window_of_operand(node: Node, index: int, own: Window, statistics: Statistics, widths: Widths) -> Window:
    low, high = own
    if node.op == "tosa.CLAMP":
        bounds = node.attrs["low"], node.attrs["high"]
        return float(np.clip(low, *bounds)), float(np.clip(high, *bounds))
    is_masked = kind_of(node) is not Kind.CONVOLUTION and statistics[node.inputs[index]].low <= MASKED
    if is_masked and node.op in ("tosa.MAXIMUM", "tosa.REDUCE_MAX") and statistics[node].low > MASKED:
        seen = statistics[node]  # What lies far below every maximum never wins.
        return max(low, 2 * min(seen.low, 0) - max(seen.high, 0)), high
    if is_masked and node.op == "tosa.SUB" and index == 0:
        other = statistics[node.inputs[1]]
        return low + min(other.low, 0) * 1.5, high + max(other.high, 0) * 1.5
    if only_selects(node):
        return own
    if factor := positive_factor(node):
        return low / factor, high / factor
    if node.op == "tosa.ADD" and own != EVERYTHING:
        other = statistics[node.inputs[1 - index]]
        return low - max(other.high, 0) * 1.5, high - min(other.low, 0) * 1.5
    if node.op == "prim.LOOKUP":
        return _where_it_varies(node, own, statistics, widths.holds[node])
    return EVERYTHING


def _where_it_varies(node: Node, own: Window, statistics: Statistics, dtype: DType) -> Window:
    """The inputs past which a function is flat, to well within one step of its output."""
    seen, results = statistics[node.inputs[0]], statistics[node]
    reach = min(4 * max(-seen.low, seen.high), 1e30)
    if reach <= 0:
        return EVERYTHING
    half = np.geomspace(min(reach, 1.0) * 1e-3, reach, 2048)
    points = np.concatenate([-half[::-1], half])
    with np.errstate(all="ignore"):
        values = np.clip(node.attrs["function"](points), *own)
        height = np.ptp(np.clip([min(results.low, 0), max(results.high, 0)], *own))
        tolerance = 0.3 * height / (1 << dtype.bits)
        rising, falling = (np.flatnonzero(~(np.abs(values - values[end]) <= tolerance)) for end in (0, -1))
    if not rising.size:
        return EVERYTHING
    low, high = points[max(rising[0] - 1, 0)], points[min(falling[-1] + 1, len(points) - 1)]
    # A function that merely varies slowly at the far end is not flat there.
    return min(low, 0.0) if low > -reach / 2 else -math.inf, max(high, 0.0) if high < reach / 2 else math.inf

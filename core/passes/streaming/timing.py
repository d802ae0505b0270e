"""Following the axis of time through a graph. A tensor's columns are its slices along that axis."""

import math
from dataclasses import dataclass
from fractions import Fraction

from ...ir.graph import Graph, Node, computed_from
from ...tosa.operators import Kind, kind_of

WINDOWS = ("tosa.CONV2D", "tosa.DEPTHWISE_CONV2D", "tosa.CONV3D", "tosa.AVG_POOL2D", "tosa.MAX_POOL2D")


@dataclass(frozen=True)
class Reach:
    """Column j is made from `span` of the operands' columns, from j // repeats * stride - before."""

    stride: int = 1
    before: int = 0
    span: int = 1
    repeats: int = 1

    def of(self, columns: range) -> range:
        """It runs past the operand's ends where that is padded."""
        first, last = (column // self.repeats * self.stride - self.before for column in (columns[0], columns[-1]))
        return range(first, last + self.span)

    def within(self, columns: range, length: int) -> range:
        """The columns that are made from these alone."""
        start = -(-(columns.start + self.before) // self.stride) * self.repeats
        stop = ((columns.stop + self.before - self.span) // self.stride + 1) * self.repeats
        return range(max(start, 0), min(stop, length)) if columns else range(0)


@dataclass(frozen=True)
class Timing:
    axis: int
    shift: Fraction  # How many columns the tensor moves on for each step of the input.
    steady: range  # The columns that no padding reaches. Only these are the same once they have moved.
    reach: Reach = Reach()


def timings(graph: Graph, source: Node, axis: int) -> dict[Node, Timing]:
    """For the tensors that move along with an input. Others read the whole window, or do not depend on it."""
    nodes, found = graph.nodes(), {source: Timing(axis, Fraction(1), range(source.shape[axis]))}
    varying = computed_from(graph.inputs, nodes)
    for node in nodes:
        moving = [x for x in node.inputs if x in varying]
        if not moving or not all(x in found for x in moving):
            continue
        given = [found[x] for x in moving]
        is_alike = (
            len({(each.axis, each.shift, x.shape[each.axis]) for x, each in zip(moving, given, strict=True)}) == 1
        )
        if is_alike and (step := _step(node, moving, given[0].axis)) and node.shape[step[0]] > 1:
            own, reach = step
            common = range(max(each.steady.start for each in given), min(each.steady.stop for each in given))
            shift = given[0].shift * reach.repeats / reach.stride
            found[node] = Timing(own, shift, reach.within(common, node.shape[own]), reach)
    return found


def _step(node: Node, moving: list[Node], axis: int) -> tuple[int, Reach] | None:
    """The node's own axis of time, and how it reads its operands'."""
    x, attrs = moving[0], node.attrs
    if node.op in WINDOWS:
        return _of_window(node, axis) if moving == [node.inputs[0]] else None
    if node.op == "tosa.RESHAPE":
        return _of_reshape(node, axis)
    if node.op == "tosa.TRANSPOSE":
        return attrs["perms"].index(axis), Reach()
    if node.op == "tosa.SLICE":
        return axis, Reach(before=-attrs["start"][axis])
    if node.op == "tosa.PAD":
        return axis, Reach(before=attrs["padding"][axis][0])
    if node.op == "tosa.RESCALE":
        return (axis, Reach()) if axis < node.rank - 1 or len(attrs["shift"]) == 1 else None
    is_apart = kind_of(node) in (Kind.ELEMENTWISE, Kind.REDUCTION) or node.op in ("tosa.CONCAT", "tosa.TILE")
    if not is_apart or node.rank != x.rank or node.shape[axis] != x.shape[axis]:
        return None
    # A constant that varies with time, such as a position's embedding, stays where it is while the rest moves.
    return (axis, Reach()) if all(each in moving or each.shape[axis] == 1 for each in node.inputs) else None


def _of_window(node: Node, axis: int) -> tuple[int, Reach] | None:
    if axis == node.rank - 1:
        return None
    if axis == 0:
        return axis, Reach()
    if "kernel" in node.attrs:
        span = node.attrs["kernel"][axis - 1]
    else:
        taps = node.inputs[1].shape[axis - (node.op == "tosa.DEPTHWISE_CONV2D")]
        span = (taps - 1) * node.attrs["dilation"][axis - 1] + 1
    return axis, Reach(node.attrs["stride"][axis - 1], node.attrs["pad"][2 * axis - 2], span)


def _of_reshape(node: Node, axis: int) -> tuple[int, Reach] | None:
    """Time may be merged with the axes after it, or split so that it stays the outer one."""
    (x,) = node.inputs
    for own, size in enumerate(node.shape):
        if size > 1 and math.prod(node.shape[:own]) == math.prod(x.shape[:axis]):
            ratio = Fraction(x.shape[axis], size)
            is_whole = 1 in ratio.as_integer_ratio()
            return (own, Reach(ratio.numerator, 0, ratio.numerator, ratio.denominator)) if is_whole else None
    return None

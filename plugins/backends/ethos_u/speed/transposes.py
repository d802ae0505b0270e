"""Transposes by other means, since the NPUs are slow at those with a short last axis or many axes."""

import math
from functools import partial

import numpy as np

from armpipe import api

from ..hardware import BRICK, LONGEST_AXIS
from .records import option

MOST_SHUFFLED = 256  # Channels. The weights grow with their square.


def convolve_to_interleave(b: api.Builder, node: api.Node) -> api.Node | None:
    """transpose(planes to pixels) -> a convolution down the planes, whose weights only pick"""
    (x,), perms = node.inputs, node.attrs["perms"]
    order = [axis for axis in perms if x.shape[axis] > 1]
    if x.dtype is not api.DType.INT8 or not order or order != [*sorted(order)[1:], min(order)]:
        return None
    planes = x.shape[min(order)]
    run = next((run for run in range(BRICK, 3, -1) if x.size // planes % run == 0), None)
    if planes > BRICK // 2 or not run or x.size // planes // run > LONGEST_AXIS:
        return None
    picks = np.eye(run * planes).reshape(run * planes, 1, run, planes).transpose(0, 3, 1, 2)
    return b.reshape(picking(b, b.reshape(x, (1, planes, -1, run)), picks), node.shape)


def convolve_to_shuffle(b: api.Builder, node: api.Node) -> api.Node | None:
    """transpose(x within its last few axes) -> a 1x1 convolution whose weights only pick"""
    (x,), perms = node.inputs, node.attrs["perms"]
    first = next((axis for axis in range(x.rank) if perms[axis] != axis), 0)
    channels = int(np.prod(x.shape[first:]))
    if x.dtype is not api.DType.INT8 or channels > MOST_SHUFFLED or not 1 < x.size // channels <= LONGEST_AXIS:
        return None
    order = np.arange(channels).reshape(x.shape[first:]).transpose(np.subtract(perms[first:], first)).ravel()
    return b.reshape(picking(b, b.reshape(x, (1, 1, -1, channels)), np.eye(channels)[order, None, None]), node.shape)


def picking(b: api.Builder, x: api.Node, picks: api.Array) -> api.Node:
    """A convolution with weights of 0 and 1, which keeps the codes."""
    return b.rescale(b.conv(x, b.const(picks, x.dtype), b.const(np.zeros(len(picks)), api.DType.INT32)), x.dtype)


def transpose_in_steps(b: api.Builder, node: api.Node, *, outer_first: bool = False) -> api.Node | None:
    """transpose(x) -> swaps of two blocks of axes. Each is one operation, where Vela may loop over an axis."""
    if outer_first:
        return _long_runs_first(b, node)
    (x,), perms = node.inputs, node.attrs["perms"]
    wanted = [axis for axis in perms if x.shape[axis] > 1]
    order, steps = sorted(wanted), []

    def size(axes: list[int]) -> int:
        return math.prod(x.shape[axis] for axis in axes)

    for placed in reversed(range(len(wanted))):  # Rotate the axes before those in place, until one more is.
        cut = order.index(wanted[placed]) + 1
        if cut <= placed:
            steps.append((size(order[:cut]), size(order[cut : placed + 1]), size(order[placed + 1 :])))
            order[: placed + 1] = order[cut : placed + 1] + order[:cut]
    if len(wanted) < 4 or len(steps) < 2 or np.max(steps) > LONGEST_AXIS:
        return None
    moved = x
    for step in steps:
        moved = b.op("IDENTITY", b.transpose(b.reshape(moved, step), (1, 0, 2)))
    return b.reshape(moved, node.shape)


def _long_runs_first(b: api.Builder, node: api.Node) -> api.Node | None:
    """transpose(x) -> its outer axes, then the rest. The first reads slow memory in long bursts, and fills the SRAM."""
    (x,), perms = node.inputs, node.attrs["perms"]
    first = perms[0]
    if x.rank < 4 or not 0 < first < x.rank - 2 or x.shape[first] == 1 or math.prod(x.shape[:first]) == 1:
        return None
    blocks = math.prod(x.shape[:first]), x.shape[first], math.prod(x.shape[first + 1 :])
    if max(blocks) > LONGEST_AXIS:
        return None
    order = [first, *range(first), *range(first + 1, x.rank)]
    outer = b.op("IDENTITY", b.transpose(b.reshape(x, blocks), (1, 0, 2)))
    rest = b.transpose(b.reshape(outer, [x.shape[axis] for axis in order]), map(order.index, perms))
    return (transpose_in_steps(b, rest) if rest.op == "tosa.TRANSPOSE" else None) or rest


def slice_after_transpose(b: api.Builder, node: api.Node) -> api.Node | None:
    """transpose(most of x) -> most of transpose(x). A transpose cannot read a slice without a copy; others can."""
    (part,), perms = node.inputs, node.attrs["perms"]
    if part.op != "tosa.SLICE" or part.size < 0.8 * part.inputs[0].size or not b.used_once(part):
        return None
    if max(part.inputs[0].shape) > LONGEST_AXIS // 4:
        return None  # The small NPUs transpose so long an axis only in slices.
    return b.crop(b.like(node, part.inputs[0]), np.take(part.attrs["start"], perms), node.shape)


def argmax_over_planes(b: api.Builder, node: api.Node) -> api.Node | None:
    """argmax(x, channels) -> argmax(transpose(x), planes), which takes many pixels at once, as a segmenter has"""
    (x,) = node.inputs
    if x.rank < 3 or node.attrs["axis"] != x.rank - 1 or x.shape[-2] < BRICK:
        return None
    return b.like(node, b.move_axis(x, -1, -3), axis=x.rank - 3)


AS_CONVOLUTIONS = [option("tosa.TRANSPOSE", convolve_to_interleave), option("tosa.TRANSPOSE", convolve_to_shuffle)]
REWRITES = [
    option("tosa.ARGMAX", argmax_over_planes, targets=(api.U85,)),
    *(option("tosa.TRANSPOSE", partial(transpose_in_steps, outer_first=each)) for each in (False, True)),
    option("tosa.TRANSPOSE", slice_after_transpose),
]

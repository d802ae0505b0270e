"""A segmenter ends in an argmax over its enlarged scores. In strips of rows, those scores are never whole in memory."""

import math

from armpipe import api

from .records import option

_STRIPS = 8
_LARGE = 64 << 10  # Elements. Smaller scores do not set the arena's size.


def argmax_in_strips(b: api.Builder, node: api.Node) -> api.Node | None:
    """argmax(enlarged(x)) -> concat(argmax(enlarged(some rows of x)), ...), with the same bits"""
    (scores,), reduced = node.inputs, node.attrs["axis"]
    axis = next((at for at, size in enumerate(node.shape) if size > 1), None)
    if scores.size < _LARGE or axis is None:
        return None
    for count in range(_STRIPS, 2, -1):
        size, left = divmod(node.shape[axis], count)
        if not left:
            ranges = [range(start, start + size) for start in range(0, node.shape[axis], size)]
            strips = [_rows(b, scores, axis + (axis >= reduced), rows, scores.size) for rows in ranges]
            if all(strips):
                return b.concat([b.like(node, strip) for strip in strips if strip], axis)
    return None


def _rows(b: api.Builder, node: api.Node, axis: int, rows: range, whole: int) -> api.Node | None:
    """Some rows of a tensor, from those of its operands. None if they do not come from a much smaller tensor."""
    layer = node.inputs[0] if node.op == "tosa.RESCALE" else node
    if 4 * node.size <= whole and not _is_phase(layer, axis):
        return b.slice(node, axis, rows.start, rows.stop)
    if not node.inputs or not b.used_once(node):
        return None
    x, *others = node.inputs
    match node.op.removeprefix("tosa."):
        case "RESCALE" if x.op == "tosa.RESIZE":
            return _resized(b, node, x, rows) if axis == 1 else None
        case "RESIZE" if axis == 1:
            return _resized(b, node, node, rows)
        case "RESCALE" | "CLAMP" if axis < node.rank - 1:
            strip = _rows(b, x, axis, rows, whole)
            return strip and b.like(node, strip)
        case "TRANSPOSE":
            strip = _rows(b, x, node.attrs["perms"][axis], rows, whole)
            return strip and b.like(node, strip)
        case "CONCAT" if axis != node.attrs["axis"]:
            parts = [_rows(b, part, axis, rows, whole) for part in node.inputs]
            return b.concat(list(filter(None, parts)), node.attrs["axis"]) if all(parts) else None
        case "RESHAPE" if math.prod(node.shape[:axis]) == 1:
            its = next(at for at, size in enumerate(x.shape) if size > 1)
            (start, before), (stop, after) = (
                divmod(at * x.shape[its], node.shape[axis]) for at in (rows.start, rows.stop)
            )
            strip = None if before or after else _rows(b, x, its, range(start, stop), whole)
            return strip and b.reshape(strip, (*node.shape[:axis], len(rows), *node.shape[axis + 1 :]))
        case _ if _is_phase(node, axis):
            return b.like(node, b.slice(x, 1, rows.start, rows.stop + x.shape[1] - node.shape[1]), *others)
    return None


def _is_phase(node: api.Node, axis: int) -> bool:
    """The U55 interpolates with one such convolution for each row between two of its input."""
    is_depthwise = node.op == "tosa.DEPTHWISE_CONV2D" and axis == 1
    return is_depthwise and node.attrs["stride"][0] == 1 and not any(node.attrs["pad"][:2])


def _resized(b: api.Builder, node: api.Node, resize: api.Node, rows: range) -> api.Node | None:
    """The same resize of one more row on each side, cropped. `node` is the resize, or the rescale that ends it."""
    (x,), (up, down) = resize.inputs, resize.attrs["scale"][:2]
    factor, rest = divmod(up, down)
    if rest or not -up <= resize.attrs["offset"][0] <= 0 <= resize.attrs["border"][0]:
        return None
    first, last = max(rows.start // factor - 1, 0), min(-(-rows.stop // factor) + 1, x.shape[1])
    strip = b.like(resize, b.slice(x, 1, first, last))
    strip = strip if node is resize else b.like(node, strip)
    return b.slice(strip, 1, rows.start - first * factor, rows.stop - first * factor)


REWRITES = [option("tosa.ARGMAX", argmax_in_strips)]

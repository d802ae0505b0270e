"""Sums over the pairs of two sets of rows, as the matrix products that they are. The pairs are then never stored."""

import math

import numpy as np

from armpipe import api

FEWEST_ROWS = 4  # On each side, and in the sum. With fewer, there are hardly more pairs than rows.


def sum_of_products(b: api.Builder, node: api.Node) -> api.Node | None:
    """sum(x[:, None] * y[None]) -> x @ y.T, and sum((x[:, None] - y[None]) ** 2) -> |x|² - 2 x @ y.T + |y|²"""
    (product,), axes = node.inputs, node.attrs["axes"]
    if product.op != "tosa.MUL" or not node.dtype.is_float or not b.used_once(product):
        return None
    x, y = sorted(product.inputs, key=lambda each: each.is_constant)
    if x is not y:
        return contracted(b, x, y, axes) if are_pairs(b, x, y, axes) else None
    if x.op not in ("tosa.ADD", "tosa.SUB") or not b.used_once(x) or not are_pairs(b, x.inputs[0], x.inputs[1], axes):
        return None
    sign, (x, y) = 1.0 if x.op == "tosa.ADD" else -1.0, sorted(x.inputs, key=lambda each: each.is_constant)
    if y.is_constant:  # About their centre the squares are smallest, and least is lost where they cancel.
        centre = b.mean(y, [axis for axis in range(y.rank) if x.shape[axis] == 1])
        x, y = b.add(x, b.mul(centre, sign)), b.sub(y, centre)
    x_squared, y_squared = (b.reduce("SUM", b.mul(each, each), axes) for each in (x, y))
    return b.clamp(b.add(contracted(b, x, b.mul(y, 2 * sign), axes, y_squared), x_squared), 0)


def are_pairs(b: api.Builder, x: api.Node, y: api.Node, axes: tuple[int, ...]) -> bool:
    if any(x.shape[axis] != y.shape[axis] for axis in axes):
        return False
    count = math.prod(np.broadcast_shapes(x.shape, y.shape))
    if min(count // x.size, count // y.size, math.prod(x.shape[axis] for axis in axes)) < FEWEST_ROWS:
        return False
    is_batched = any(min(x.shape[axis], y.shape[axis]) > 1 for axis in range(x.rank) if axis not in axes)
    is_layer = (x.is_constant or y.is_constant) and not is_batched
    return is_layer or not b.target.matches((api.U55, api.U65))  # These multiply two tensors pair by pair anyway.


def contracted(
    b: api.Builder, x: api.Node, y: api.Node, axes: tuple[int, ...], bias: api.Node | None = None
) -> api.Node:
    """The sum of x * y over some axes, which stay as ones, plus a bias for each row of y."""
    shape = [1 if axis in axes else size for axis, size in enumerate(np.broadcast_shapes(x.shape, y.shape))]
    free = [axis for axis in range(x.rank) if axis not in axes]
    batch = [axis for axis in free if x.shape[axis] == y.shape[axis]]
    rows, columns = ([axis for axis in free if own.shape[axis] > other.shape[axis]] for own, other in ((x, y), (y, x)))

    def stack(z: api.Node, first: list[int], second: list[int], ones: list[int]) -> api.Node:
        sizes = [math.prod(z.shape[axis] for axis in group) for group in (batch, first, second)]
        return b.reshape(b.transpose(z, [*batch, *first, *second, *ones]), sizes)

    product = b.matmul(stack(x, rows, [*axes], columns), stack(y, [*axes], columns, rows))
    product = b.add(product, stack(bias, [*axes], columns, rows)) if bias else product
    order = [*batch, *rows, *columns, *axes]
    return b.transpose(b.reshape(product, [shape[axis] for axis in order]), np.argsort(order))

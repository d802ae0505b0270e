"""Linear layers and matrix products"""

from armpipe import api


def lower_linear(b: api.Builder, x: api.Node, weight: api.Node, bias: api.Node | None) -> api.Node:
    if weight.rank == 2 and (bias is None or bias.shape == weight.shape[:1]):
        return b.linear(x, weight, bias)
    product = lower_matmul(b, x, b.move_axis(weight, 0, -1))
    return b.add(product, bias) if bias else product


def lower_matmul(b: api.Builder, x: api.Node, other: api.Node) -> api.Node:
    """A vector counts as a matrix of one row or column, which the result then loses."""
    rows = b.reshape(x, (1, *x.shape)) if x.rank == 1 else x
    columns = b.reshape(other, (*other.shape, 1)) if other.rank == 1 else other
    product = b.matmul(rows, columns)
    *batch, height, width = product.shape
    return b.reshape(product, [*batch, *[height] * (x.rank > 1), *[width] * (other.rank > 1)])


def lower_mm(b: api.Builder, x: api.Node, mat2: api.Node) -> api.Node:
    return b.matmul(x, mat2)


def lower_addmm(b: api.Builder, x: api.Node, mat1: api.Node, mat2: api.Node, beta: float, alpha: float) -> api.Node:
    if not mat1.dtype.is_float:
        alpha, beta = int(alpha), int(beta)
    product = b.mul(lower_matmul(b, mat1, mat2), alpha)
    return b.add(product, b.mul(x, beta)) if beta else product


def lower_baddbmm(
    b: api.Builder, x: api.Node, batch1: api.Node, batch2: api.Node, beta: float, alpha: float
) -> api.Node:
    return lower_addmm(b, x, batch1, batch2, beta, alpha)


def lower_addmv(b: api.Builder, x: api.Node, mat: api.Node, vec: api.Node, beta: float, alpha: float) -> api.Node:
    return lower_addmm(b, x, mat, vec, beta, alpha)


def lower_bilinear(
    b: api.Builder, input1: api.Node, input2: api.Node, weight: api.Node, bias: api.Node | None
) -> api.Node:
    product: api.Node = b.aten("einsum", "...i,oij,...j->...o", [input1, weight, input2])
    return b.add(product, bias) if bias else product


@api.hookimpl
def armpipe_visitors() -> list[api.Visitor]:
    return [
        api.Visitor("aten.linear", lower_linear),
        api.Visitor("aten.matmul", lower_matmul),
        api.Visitor(api.aten("mm bmm"), lower_mm),
        api.Visitor("aten.addmm", lower_addmm),
        api.Visitor("aten.baddbmm", lower_baddbmm),
        api.Visitor("aten.addmv", lower_addmv),
        api.Visitor("aten.bilinear", lower_bilinear),
    ]

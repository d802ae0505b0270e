"""The integer arithmetic that a quantised file brings, which is TOSA already."""

from dataclasses import replace

from ...errors import ArmpipeError
from ...ir.graph import DEQUANTISE, QUANTISE, Node
from ...tosa.builder import Builder


def lower_integers(b: Builder, node: Node, operands: tuple[Node, ...], is_all_integer: bool) -> Node:
    """Where the graph has real arithmetic too, the tensors at which the two meet are pinned to the file's scales."""
    if "INT" not in b.target.features:
        raise ArmpipeError(
            f"the model is quantised, and {b.target.name} has no integer profile; use a target with one, "
            "such as TOSA-1.0+INT, or compile the float model"
        )
    if is_all_integer or node.op not in (QUANTISE, DEQUANTISE):
        return replace(node, inputs=operands)  # Not folded: a back end may want a constant widened as its partner is.
    (x,), scale, zero_point = operands, node.attrs["scale"], node.attrs["zero_point"]
    if node.op == DEQUANTISE:
        if not b.target.quantised:
            return b.mul(b.sub(b.real(x), float(zero_point)), scale)
        return b.pin(b.like(node, x), scale, zero_point, *map(int, x.dtype.limits))
    if not b.target.quantised:
        return b.op("CAST", b.add(b.mul(x, 1 / scale), float(zero_point)), dtype=node.dtype)
    return b.like(node, b.pin(x, scale, zero_point, *map(int, node.dtype.limits)))

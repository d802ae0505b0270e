"""Wide dynamic range: the tensors that need 32 bits.

A square spans twice the bits of its root, and a logarithm, root or reciprocal looks at the lowest of them. So all
that lies between squares and such a function is wide: a power spectrum, its mel bands, the energy of a frame.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ...ir.graph import Graph, Node
from ...passes.optimise.algebra import has_fixed_weights
from ...tosa.builder import Builder
from ...tosa.operators import Kind, kind_of

_CARRYING = {
    *("tosa.ADD", "tosa.SUB", "tosa.REDUCE_SUM", "tosa.CLAMP", "tosa.MAXIMUM", "tosa.MINIMUM"),
    *("tosa.CONCAT", "tosa.PAD", "prim.PRECISE"),
}
_DECADES = 10.0 ** np.arange(-9, 7)


@dataclass(frozen=True)
class WideRange:
    tensors: set[Node]  # Computed in 32 bits.
    # Layers without negative weights on the way to such a function, whose small results matter as much as large ones.
    filter_banks: set[Node]
    functions: set[Node]  # The lookups that read either.


def find_wide_range(graph: Graph) -> WideRange:
    nodes = graph.nodes()
    functions = [node for node in nodes if node.op == "prim.LOOKUP" and is_compressive(node)]
    compressed = {node.inputs[0] for node in functions}
    for node in reversed(nodes):
        if node in compressed and _carries(node):
            compressed.update(node.inputs)
    tensors = _from_squares(filter(compressed.__contains__, nodes))
    banks = {node for node in compressed if has_fixed_weights(node) and _carries(node)}
    return WideRange(tensors, banks, {node for node in functions if node.inputs[0] in tensors | banks})


def powers(graph: Graph) -> set[Node]:
    """The tensors that would be wide if such a function read them."""
    return _from_squares(graph.nodes())


def _from_squares(nodes: Iterable[Node]) -> set[Node]:
    found: set[Node] = set()
    for node in nodes:
        if is_square(node) or (not found.isdisjoint(node.inputs) and _carries(node)):
            found.add(node)
    return found


def is_compressive(lookup: Node) -> bool:
    """Whether a function's slope falls as a power of its operand, for three decades or more."""
    with np.errstate(all="ignore"):
        slopes = np.diff(lookup.attrs["function"](_DECADES)) / np.diff(_DECADES)
        exponents = np.log10(slopes[:-1] / slopes[1:])
    is_power = (exponents > 0.15) & (exponents < 3.5)
    return bool((is_power[:-2] & is_power[1:-1] & is_power[2:]).any())


def as_power(lookup: Node, exponent: int) -> tuple[float, float] | None:
    """(a, c), if the function is a * x ** exponent + c. The square of a root counts as linear."""
    points = np.concatenate([[0], _DECADES[4:-2], -_DECADES[4:-2] if exponent == 2 else []])
    with np.errstate(all="ignore"):
        values = lookup.attrs["function"](points)
        top = int(points.argmax())
        factor = (values[top] - values[0]) / points[top] ** exponent
        fits = factor > 0 and np.allclose(values, factor * points**exponent + values[0], rtol=1e-4, atol=0)
    return (float(factor), float(values[0])) if fits and np.isfinite(values).all() else None


def is_square(node: Node) -> bool:
    if node.op == "prim.LOOKUP":
        return as_power(node, 2) is not None
    return node.op == "tosa.MUL" and node.dtype.is_float and node.inputs[0] is node.inputs[1]


def _carries(node: Node) -> bool:
    """Whether an operator has a form in 32 bits."""
    if not node.dtype.is_float or not all(np.isfinite(x.value).all() for x in node.inputs if x.is_constant):
        return False
    if has_fixed_weights(node):
        return "steps" not in node.inputs[1].attrs and bool(node.inputs[1].value.min() >= 0)
    match node.op:
        case "tosa.MUL":
            return node.inputs[1].is_constant
        case "tosa.AVG_POOL2D":
            return not any(node.attrs["pad"])
        case "prim.LOOKUP":
            return as_power(node, 1) is not None
    return node.op in _CARRYING or (kind_of(node) is Kind.MOVEMENT and node.op != "tosa.GATHER")


def average_as_convolution(b: Builder, pool: Node, x: Node) -> Node:
    """A pool rounds to its input's scale, and so cannot be applied to a wide tensor's terms. A convolution can."""
    kernel = pool.attrs["kernel"]
    weight = b.const(np.full((*kernel, x.shape[-1], 1), 1 / np.prod(kernel)))
    return b.conv(x, weight, stride=pool.attrs["stride"], depthwise=True)

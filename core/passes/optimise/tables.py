"""One table for each chain of elementwise operators that depends on a single tensor.

Plugins therefore write GELU or Mish once, from TOSA's float operators, and never a table.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...ir.dtypes import Array
from ...ir.graph import Graph, Node, walk
from ...tosa.evaluate import evaluate, to_numpy
from ...tosa.operators import Kind, kind_of
from ..lower.context import PassContext

_BARRIERS = {"prim.PIN", "prim.PRECISE"}
_AFFINE = {"tosa.ADD", "tosa.SUB", "tosa.MUL"}


@dataclass(frozen=True)
class Chain:
    """The nodes from `source` to the last of `steps`, as a function of one element."""

    source: Node
    steps: tuple[Node, ...]

    def in_torch(self, x: Tensor) -> Tensor:
        values = {self.source: x}
        for node in self.steps:
            if node.is_constant:
                values[node] = evaluate(node).reshape(-1)[0]
            else:
                values[node] = evaluate(node, *(values[operand] for operand in node.inputs))
        return values[self.steps[-1]]

    def __call__(self, points: Array) -> Array:
        return to_numpy(self.in_torch(torch.as_tensor(points, dtype=torch.float32))).astype(np.float64)


def turn(function: object) -> float | None:
    """How far a lookup's operand moves from zero while the angle of its first sine or cosine makes one turn."""
    if not isinstance(function, Chain):
        return math.tau if function in (np.sin, np.cos) else None
    for node in function.steps:
        if own := math.tau if node.op in ("tosa.SIN", "tosa.COS") else turn(node.attrs.get("function")):
            steps = tuple(walk(node.inputs, {function.source}))
            (slope,) = np.diff(Chain(function.source, steps)(np.array([0.0, 1.0]))) if steps else (1.0,)
            return own / abs(slope) if 0 < abs(slope) < math.inf else None
    return None


def fuse_tables(graph: Graph, context: PassContext) -> Graph:
    users, outputs = graph.users(), set(graph.outputs)
    sources: dict[Node, Node] = {}  # For each link of a chain, the tensor that it is a function of.
    passes_on: dict[Node, Node] = {}  # The same, for the links whose own value nothing else needs.
    for node in graph.nodes():
        if kind_of(node) is not Kind.ELEMENTWISE or node.op in _BARRIERS:
            continue
        if node.op == "tosa.CAST" and node.inputs[0].op == "prim.PRECISE":
            continue  # A 16-bit table would interpolate between whole numbers.
        roots = {passes_on.get(operand, operand) for operand in node.inputs if operand.scalar is None}
        if len(roots) == 1 and (root := roots.pop()).dtype.is_float and root.shape == node.shape:
            sources[node] = root
            if not node.dtype.is_float or (node not in outputs and all(map(_is_elementwise, users[node]))):
                passes_on[node] = root

    new: dict[Node, Node] = {}

    def convert(node: Node, operands: tuple[Node, ...]) -> Node | None:
        new.update(zip(node.inputs, operands, strict=True))
        source = sources.get(node)
        if source is None or not node.dtype.is_float:
            return None
        if node not in outputs and all(sources.get(user) is source and user.dtype.is_float for user in users[node]):
            return None  # A later link's table covers this one.
        steps = tuple(walk([node], {source}))
        if _is_cheaper_as_it_is(steps, source, users[node]):
            return None
        return context.builder(node.origin).op("prim.LOOKUP", new[source], function=Chain(source, steps))

    return graph.map(convert)


def _is_elementwise(node: Node) -> bool:
    return kind_of(node) is Kind.ELEMENTWISE


def _is_cheaper_as_it_is(steps: tuple[Node, ...], source: Node, users: list[Node]) -> bool:
    """Scaling and clamping cost nothing, one operator needs no table, and squares to be summed need more bits."""
    work = [node for node in steps if not node.is_constant]
    if len(work) == 1 and work[0].inputs == (source, source):
        return work[0].op == "tosa.MUL" and any(user.op == "tosa.REDUCE_SUM" for user in users)
    is_scaling = [node.op == "tosa.MUL" and (node.inputs[1].scalar or 0) > 0 for node in work]
    rest = [node for node, scales in zip(work, is_scaling, strict=True) if not scales and node.op != "tosa.CLAMP"]
    return not rest or (len(work) == 1 and work[0].op in (*_AFFINE, "prim.LOOKUP"))

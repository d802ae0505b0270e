"""A selection computes both of its branches. What the one that is not taken holds must set no scale."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ...ir.dtypes import Array
from ...ir.graph import Graph, Node
from ...passes.interpret import Observer, chunks, interpret
from ...tosa.operators import Kind, kind_of

Guard = tuple[Node, bool]  # A condition, and its value where a tensor matters.

_MAY_ALIAS = ("tosa.CAST", "tosa.IDENTITY", "prim.PIN", "prim.PRECISE")


def observe_taken(graph: Graph, samples: Sequence[Array], observe: Observer) -> None:
    guards = _guards(graph)
    conditions = list(dict.fromkeys(condition for condition, _ in guards.values()))

    def watch(truths: dict[Node, Tensor], node: Node, value: Tensor, operands: Sequence[Any]) -> None:
        if node in guards:
            condition, is_true = guards[node]
            taken = truths[condition].bool() == is_true
            taken = taken.reshape(-1, *(1,) * node.rank) if condition.size == 1 else taken
            kept = value[taken.expand_as(value)]
            value.masked_fill_(~taken, kept[len(kept) // 2] if len(kept) else 0)
        observe(node, value, operands)

    for chunk in chunks(graph, samples):
        truths = interpret(Graph(graph.inputs, conditions), chunk) if conditions else []
        interpret(graph, chunk, partial(watch, dict(zip(conditions, truths, strict=True))))


def _guards(graph: Graph) -> dict[Node, Guard]:
    """For the tensors that only one branch of one selection reads."""
    users, outputs, guards = graph.users(), set(graph.outputs), dict[Node, Guard]()

    def through(user: Node, node: Node) -> Guard | None:
        if user.op == "tosa.SELECT" and not user.inputs[0].is_constant and user.inputs.count(node) == 1:
            guard = (user.inputs[0], node is user.inputs[1]) if node is not user.inputs[0] else None
        else:
            guard = guards.get(user)
        is_aligned = kind_of(user) is Kind.ELEMENTWISE and user.shape == node.shape
        return guard if guard and (is_aligned or guard[0].size == 1) else None

    for node in reversed(graph.nodes()):
        found = {through(user, node) for user in users[node]}
        if node not in outputs and not node.is_constant and len(found) == 1 and (guard := found.pop()):
            guards[node] = guard
    computing = (Kind.ELEMENTWISE, Kind.CONVOLUTION)
    return {
        node: guard
        for node, guard in guards.items()
        if node.dtype.is_float and kind_of(node) in computing and node.op not in _MAY_ALIAS
    }

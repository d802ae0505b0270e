"""The last steps before a partition is written: what its target demands, and the checks that it may be."""

from collections.abc import Container
from dataclasses import replace

from ...errors import Rejected, blamed_on
from ...extension.records.operators import Rewrite, SupportCheck
from ...ir.dtypes import DType
from ...ir.graph import Graph, Node, Origin
from ...tosa.builder import Builder
from ...tosa.operators import MAX_RANK, OPERATORS, Kind
from ..lower.context import PassContext
from ..optimise import movement, rows
from ..optimise.dead_channels import without_dead_channels
from .booleans import booleans_as_bytes


def one_axis_at_a_time(b: Builder, node: Node) -> Node | None:
    """reduce(x, (1, 2)) -> reduce(reduce(x, 2), 1)"""
    *rest, last = node.attrs["axes"]
    return b.like(node, b.like(node, axes=(last,)), axes=tuple(rest)) if rest else None


def merge_exact_rescale(b: Builder, node: Node) -> Node | None:
    """rescale(widen(x)) -> rescale(x), for the bytes of an unsigned input, which may be transposed on the way"""
    (x,) = node.inputs
    moved = x.op == "tosa.TRANSPOSE" and b.used_once(x)
    source = x.inputs[0] if moved else x
    if not source.attrs.get("input_unsigned") or source.dtype is not DType.INT16 or node.dtype is not DType.INT8:
        return None
    if len(node.attrs["shift"]) > 1:
        return None
    merged = b.like(node, *source.inputs, input_unsigned=True)
    return b.like(x, merged) if moved else merged


_REDUCTIONS = [op for op, operator in OPERATORS.items() if operator.kind is Kind.REDUCTION]
_RULES = [Rewrite(_REDUCTIONS, one_axis_at_a_time), Rewrite("tosa.RESCALE", merge_exact_rescale), *movement.TIDYING]


def finish(graph: Graph, context: PassContext) -> Graph:
    """Apply what the target demands. Raises `Rejected` for the layers that it still cannot take."""
    if context.target.quantised and not context.shares_weights:  # Methods may leave different channels unread.
        graph = without_dead_channels(graph, context)
    if not context.target.capabilities.has_bool:
        graph = booleans_as_bytes(graph, context)
    graph = check(with_final_rewrites(graph, context), context)
    if context.target.capabilities.copies_to_reshape:
        graph = with_row_shapes(context, None, graph, None)
    return graph if context.target.capabilities.joins_int16 else graph.map(_int16_joined_as_int32)


def with_row_shapes(
    context: PassContext, split: rows.Split | None, graph: Graph, layers: Container[Origin] | None
) -> Graph:
    reshaped = rows.reshape_rows(graph, context, split, lambda origin: layers is None or origin in layers)
    return with_final_rewrites(reshaped, context)


def _int16_joined_as_int32(node: Node, operands: tuple[Node, ...]) -> Node | None:
    if node.op != "tosa.CONCAT" or node.dtype is not DType.INT16:
        return None

    def cast(x: Node, dtype: DType) -> Node:
        return Node("tosa.CAST", (x,), x.shape, dtype, {"dtype": dtype}, node.origin)

    return cast(replace(node, inputs=tuple(cast(x, DType.INT32) for x in operands), dtype=DType.INT32), DType.INT16)


def with_final_rewrites(graph: Graph, context: PassContext) -> Graph:
    return context.rewrite(graph, [*_RULES, *context.plugin_rewrites(final=True)])


def check(graph: Graph, context: PassContext) -> Graph:
    reasons = {node.origin: reason for node in graph.nodes() if (reason := _why_not(node, context))}
    if reasons:
        raise Rejected(reasons)
    return graph


def _why_not(node: Node, context: PassContext) -> str | None:
    if node.is_constant:
        return None
    if (rank := max(end.rank for end in (node, *node.inputs))) > MAX_RANK:
        return f"it needs a tensor of rank {rank}, and TOSA stops at {MAX_RANK}"
    for support in context.registry.find(SupportCheck, node.op, context.target):
        with blamed_on(context.registry.owner(support), node.origin):
            if reason := support.function(node):
                return str(reason)
    return None


def with_distinct_outputs(graph: Graph) -> Graph:
    """Copy each output that is an input, a constant or another output, since a TOSA tensor has one name."""
    taken = set(graph.inputs)
    outputs = []
    for node in graph.outputs:
        is_own = node not in taken and not node.is_constant
        outputs.append(node if is_own else replace(node, op="tosa.IDENTITY", inputs=(node,), attrs={}))
        taken.add(node)
    return Graph(graph.inputs, outputs)

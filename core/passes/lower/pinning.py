"""Lowering with the scales that a recipe pins."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...ir.graph import Graph, Node, Origin
from .context import PassContext
from .visiting import Fallback, lower


def lower_with_pins(
    source: Graph,
    context: PassContext,
    on_cpu: Mapping[Origin, str],
    pins: Mapping[Node, dict[str, Any]],
    fallback: Fallback,
) -> tuple[Graph, dict[Origin, str]]:
    """As `lower`, with a PIN after each of these tensors of the source."""
    count = len(source.outputs)
    graph, reasons = lower(
        Graph(source.inputs, [*source.outputs, *pins]), context.target, context.registry, on_cpu, fallback
    )
    wanted = dict(zip(graph.outputs[count:], pins.values(), strict=True))
    new: dict[Node, Node] = {}
    for node in (*graph.inputs, *graph.nodes()):
        copy = replace(node, inputs=tuple(new[operand] for operand in node.inputs)) if node.inputs else node
        new[node] = context.builder(node.origin).op("prim.PIN", copy, **wanted[node]) if node in wanted else copy
    return Graph(graph.inputs, [new[node] for node in graph.outputs[:count]]), reasons

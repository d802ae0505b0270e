"""The order of the optimisations on TOSA over real numbers."""

from ...ir.graph import Graph
from ..lower.context import PassContext
from . import algebra, concats, movement
from .layout import choose_layout
from .shuffles import without_shuffles
from .tables import fuse_tables

_FOLDING = [*algebra.RULES, *concats.RULES]


def optimise(graph: Graph, context: PassContext) -> Graph:
    graph = context.rewrite(graph, [*_FOLDING, *movement.rules(movement.MERGING)])
    if context.target.quantised:  # In float a convolution would spread a NaN over the channels that it picks among.
        graph = without_shuffles(graph, context)
    for _ in range(2):  # Once the transposes between two regions are gone, they can choose as one.
        graph = context.rewrite(choose_layout(graph, context), movement.MERGING)
    graph = context.rewrite(
        graph, [*_FOLDING, *movement.rules(movement.TIDYING), *context.plugin_rewrites(final=False)]
    )
    if context.target.quantised:
        graph = context.rewrite(fuse_tables(graph, context), [*algebra.LATE_RULES, *movement.TIDYING])
    return graph

"""The order of the optimisations on TOSA over real numbers."""

from ...ir.graph import Graph
from ..lower.editor import Editor
from . import algebra, concats, movement
from .layout import choose_layout
from .shuffles import without_shuffles
from .tables import fuse_tables

_FOLDING = [*algebra.RULES, *concats.RULES]


def optimise(graph: Graph, editor: Editor) -> Graph:
    graph = editor.rewrite(graph, [*_FOLDING, *movement.rules(movement.MERGING)])
    if editor.target.quantised:  # In float a convolution would spread a NaN over the channels that it picks among.
        graph = without_shuffles(graph, editor)
    for _ in range(2):  # Once the transposes between two regions are gone, they can choose as one.
        graph = editor.rewrite(choose_layout(graph, editor), movement.MERGING)
    graph = editor.rewrite(graph, [*_FOLDING, *movement.rules(movement.TIDYING), *editor.plugin_rewrites(final=False)])
    if editor.target.quantised:
        graph = editor.rewrite(fuse_tables(graph, editor), [*algebra.LATE_RULES, *movement.TIDYING])
    return graph

"""Other forms of a finished graph, all with the same results, for a back end to choose from."""

from collections import defaultdict
from collections.abc import Container
from dataclasses import replace
from functools import partial

from ...errors import Rejected
from ...extension.records.backends import Form
from ...extension.records.operators import Rewrite
from ...ir.graph import Graph, Node, Origin
from ...tosa.builder import Builder
from ..lower.context import PassContext
from ..optimise import rows
from .finishing import with_final_rewrites, with_row_shapes


def groups(context: PassContext) -> list[list[Form]]:
    """The forms that share a function are alternatives. Groups come in the order of their priorities."""
    named: dict[object, list[Form]] = defaultdict(list)
    for rewrite in context.plugin_rewrites(final=True, optional=True):
        named[getattr(rewrite.function, "func", rewrite.function)].append(partial(_rewritten, context, rewrite))
    return [*named.values(), [partial(with_row_shapes, context, split) for split in (rows.one_line, rows.narrow)]]


def _rewritten(context: PassContext, rewrite: Rewrite, graph: Graph, layers: Container[Origin] | None) -> Graph:
    def once(b: Builder, node: Node) -> Node | None:
        is_wanted = node in existing and (layers is None or node.origin in layers)
        result: Node | None = rewrite.function(b, node) if is_wanted else None
        return result

    rewriter = context.rewriter(graph, [replace(rewrite, function=once)])
    existing = set(rewriter.nodes)
    try:
        changed = rewriter.run()
        return with_final_rewrites(changed, context) if rewriter.applied else graph
    except Rejected:
        return graph  # An optional form that cannot be built is no reason to leave a layer on the CPU.

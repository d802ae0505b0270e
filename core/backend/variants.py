"""Other forms of a finished graph, all with the same results, for Vela to choose from."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ..errors import Rejected
from ..ir.graph import Graph, Node, Origin
from ..lower.finishing import with_final_rewrites
from ..lower.rules import Editor
from ..optimise import rows
from ..records import Rewrite
from ..tosa.builder import Builder

Wanted = Callable[[Origin], bool]
Variant = Callable[[Graph, Wanted], Graph]  # Changes the wanted layers.


def everywhere(_: Origin) -> bool:
    return True


def first_form(graph: Graph, editor: Editor) -> Graph:
    return _reshaped(editor, None, graph, everywhere)


def variant_groups(editor: Editor) -> list[list[Variant]]:
    """The forms in one group are alternatives. Groups come in the order of their functions' names."""
    groups: dict[str, list[Variant]] = defaultdict(list)
    rewrites = editor.plugin_rewrites(final=True, optional=True)
    for rewrite in sorted(rewrites, key=lambda rewrite: rewrite.name.rpartition(".")[2]):
        groups[rewrite.name].append(partial(_rewritten, editor, rewrite))
    return [*groups.values(), [partial(_reshaped, editor, split) for split in (rows.one_line, rows.narrow)]]


def _rewritten(editor: Editor, rewrite: Rewrite, graph: Graph, wanted: Wanted) -> Graph:
    def once(b: Builder, node: Node) -> Node | None:
        result: Node | None = rewrite.function(b, node) if node in existing and wanted(node.origin) else None
        return result

    rewriter = editor.rewriter(graph, [replace(rewrite, function=once)])
    existing = set(rewriter.nodes)
    try:
        changed = rewriter.run()
        return with_final_rewrites(changed, editor) if rewriter.applied else graph
    except Rejected:
        return graph  # An optional form that cannot be built is no reason to leave a layer on the CPU.


def _reshaped(editor: Editor, split: rows.Split | None, graph: Graph, wanted: Wanted) -> Graph:
    return with_final_rewrites(rows.reshape_rows(graph, editor, split, wanted), editor)

"""Running rewrite records over a TOSA graph."""

from collections.abc import Iterable
from typing import Any

from ...config.targets import Target
from ...errors import Declined, Rejected, blamed_on
from ...extension.records.operators import Rewrite
from ...extension.registry import Registry
from ...extension.rewriter import Rewriter, Rule
from ...ir.dtypes import Array
from ...ir.graph import Graph, Node, Origin
from ...tosa.builder import Builder
from .visiting import Lowering

_CORE_PRIORITY = 750  # The core's rules share it, and go in the order of their lists.


class _RewriteContext:
    def __init__(self, lowering: Lowering, rewriter: Rewriter) -> None:
        self.lowering, self.users = lowering, rewriter.users

    def fold(self, node: Node) -> Array:
        return self.lowering.fold(node)

    def call(self, op: str, /, *args: Any, **kwargs: Any) -> Any:
        return self.lowering.call(op, *args, **kwargs)


class PassContext:
    """Makes and rewrites TOSA for one target, with one set of plugins."""

    def __init__(
        self, target: Target, registry: Registry, shares_state: bool = False, shares_weights: bool = False
    ) -> None:
        """The graph may be one of several methods, which update one state in place or have layers in common."""
        self.target, self.registry = target, registry
        self.shares_state, self.shares_weights = shares_state, shares_weights
        self._lowering = Lowering(target, registry)

    def builder(self, origin: Origin) -> Builder:
        return Builder(self.target, self._lowering, origin)

    def plugin_rewrites(self, *, final: bool, optional: bool = False) -> list[Rewrite]:
        rewrites = self.registry.of_kind(Rewrite, self.target)
        of_tosa = [rewrite for rewrite in rewrites if rewrite.ops[0].startswith("tosa.")]
        return [rewrite for rewrite in of_tosa if (rewrite.final, rewrite.optional) == (final, optional)]

    def rewrite(self, graph: Graph, rewrites: Iterable[Rewrite]) -> Graph:
        """The graph after the rewrites have run until none matches."""
        return self.rewriter(graph, rewrites).run()

    def rewriter(self, graph: Graph, rewrites: Iterable[Rewrite]) -> Rewriter:
        chosen = [rewrite for rewrite in rewrites if self.target.matches(rewrite.targets)]
        chosen.sort(key=lambda each: -_CORE_PRIORITY if self.registry.owner(each) == "core" else -each.priority)
        return Rewriter(graph, map(self._rule, chosen))

    def _rule(self, rewrite: Rewrite) -> Rule:
        owner = self.registry.owner(rewrite)

        def apply(rewriter: Rewriter, node: Node) -> Node | None:
            self._lowering.enter(node.origin)
            b = Builder(self.target, _RewriteContext(self._lowering, rewriter), node.origin)
            try:
                with blamed_on(owner, node.origin):
                    result: Node | None = rewrite.function(b, node)
            except Declined as reason:
                raise Rejected({node.origin: str(reason)}) from reason
            return result

        return Rule(rewrite.name, rewrite.ops, apply)

"""The driver that applies rewrites to a graph until none matches."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

import numpy as np

from ..errors import PluginError
from ..ir.dtypes import DType
from ..ir.graph import INPUT, Graph, Node, runs_on_cpu, walk

_FEW_USERS = 32
_REWRITES_PER_NODE = 200  # Far more than any finite run needs.


@dataclass(frozen=True)
class Rule:
    name: str
    ops: tuple[str, ...]
    apply: Callable[["Rewriter", Node], Node | None]


class Rewriter:
    """Owns all edits to one graph. The first rule that applies wins.

    Equal nodes are merged as they appear, and unused ones dropped.
    """

    def __init__(self, graph: Graph, rules: Iterable[Rule]) -> None:
        graph = graph.map()
        self.applied: list[str] = []
        self._inputs = graph.inputs
        self._root = Node("prim.OUTPUTS", tuple(graph.outputs), (), DType.BOOL)
        self._rules: dict[str, list[Rule]] = defaultdict(list)
        for rule in rules:
            for op in rule.ops:
                self._rules[op].append(rule)
        self._users: dict[Node, dict[Node, None]] = {}
        self._known: dict[Hashable, Node] = {}
        self._keys: dict[Node, Hashable] = {}
        self._pending: deque[Node] = deque()
        self._queued: set[Node] = set()
        self._adopt(self._root)

    @property
    def nodes(self) -> list[Node]:
        return list(self._users)

    def users(self, node: Node) -> list[Node]:
        return list(self._users.get(node, ()))

    def run(self) -> Graph:
        budget = _REWRITES_PER_NODE * (len(self._users) + 50)
        while self._pending:
            node = self._pending.popleft()
            self._queued.remove(node)
            if node in self._users and (replacement := self._twin(node) or self._rewritten(node)):
                self._replace(node, replacement)
            if len(self.applied) > budget:
                raise PluginError(f"these rewrites undo each other: {', '.join(sorted(set(self.applied[-50:])))}")
        return Graph(self._inputs, list(self._root.inputs))

    def _rewritten(self, node: Node) -> Node | None:
        for rule in self._rules.get(node.op, ()):
            new = rule.apply(self, node)
            if new is not None and new is not node:
                if (new.shape, new.dtype) != (node.shape, node.dtype):
                    raise PluginError(f"the rewrite {rule.name} put {new} in place of {node} in {node.origin}")
                self.applied.append(rule.name)
                return new
        return None

    def _twin(self, node: Node) -> Node | None:
        if node.op == INPUT or runs_on_cpu(node):
            return None
        key = _key(node)
        twin = self._known.get(key)
        if twin is not None and twin is not node and twin in self._users and _same(twin, node):
            return twin
        self._known.pop(self._keys.get(node), None)
        self._known[key], self._keys[node] = node, key
        return None

    def _adopt(self, node: Node) -> None:
        new = walk([node], self._users)
        for fresh in new:
            self._users[fresh] = {}
            for operand in fresh.inputs:
                self._users[operand][fresh] = None
        self._visit_next(new)

    def _visit_next(self, nodes: list[Node]) -> None:
        fresh = [node for node in nodes if node not in self._queued]
        self._queued.update(fresh)
        self._pending.extendleft(reversed(list(dict.fromkeys(fresh))))

    def _replace(self, old: Node, new: Node) -> None:
        users = self.users(old)
        self._visit_next(users)
        self._adopt(new)
        for user in users:
            user.inputs = tuple(new if operand is old else operand for operand in user.inputs)
            self._users[new][user] = None
        dead = [old]
        while dead:
            node = dead.pop()
            del self._users[node]
            self._known.pop(self._keys.pop(node, None), None)
            for operand in dict.fromkeys(node.inputs):
                remaining = self._users[operand]
                del remaining[node]
                if not remaining:
                    dead.append(operand)
                elif len(remaining) <= _FEW_USERS:  # Rules that look at an operand's other users may match now.
                    self._visit_next(list(remaining))


def _key(node: Node) -> Hashable:
    if node.is_constant:
        return node.shape, node.dtype, node.value.flat[:: node.size // 61 + 1].tobytes()
    return node.op, *map(id, node.inputs), *sorted(node.attrs.items())


def _same(first: Node, second: Node) -> bool:
    if first.is_constant:
        return first.attrs.keys() == second.attrs.keys() and all(
            np.array_equal(value, second.attrs[name]) for name, value in first.attrs.items()
        )
    return first.inputs == second.inputs

"""Splitting a graph into runs of the target and of the CPU, with as few hand-overs as its order allows."""

from collections import defaultdict
from collections.abc import Callable, Collection, Container, Mapping, Sequence

from ..errors import Rejected
from ..ir.graph import Graph, Node, runs_on_cpu
from ..tosa.operators import Kind, kind_of

Step = Graph | Node  # A partition, or one PyTorch call for the CPU.

_TRIFLE = 1024  # Elements.


class CpuGraph(Graph):
    """A partition that the CPU runs, as quantised TOSA."""


def partition(graph: Graph, cpu_nodes: Container[Node] = ()) -> list[Step]:
    """The steps in order. A graph without CPU work is one partition with the graph's own inputs and outputs.

    The CPU has the PyTorch calls that are left, and the `cpu_nodes` nodes.
    """

    def on_cpu(node: Node) -> bool:
        return runs_on_cpu(node) or node in cpu_nodes

    nodes = [node for node in graph.nodes() if not node.is_constant]
    if not any(map(on_cpu, nodes)):
        return [graph]
    phase, users = _phases(nodes, on_cpu), graph.users()
    for node in reversed(_made_from_integers(graph, nodes, on_cpu)):  # Masks wait for the run that reads them.
        phase[node] = min((phase[user] - on_cpu(user) for user in users[node]), default=max(phase.values()) | 1)
    runs = _runs(phase)
    _refuse_trifles(runs)
    steps: list[Step] = []
    for number, members in runs.items():
        if number % 2:
            steps.append(Graph(*ends(members, users, graph.outputs)))
            continue
        for inner, some in _runs(_phases(members, runs_on_cpu)).items():
            steps += [CpuGraph(*ends(some, users, graph.outputs))] if inner % 2 else some
    return steps


def ends(
    members: Collection[Node], users: Mapping[Node, Sequence[Node]], results: Container[Node]
) -> tuple[list[Node], list[Node]]:
    """What some nodes read from the rest of a graph, and what they give it."""
    inside = set(members)
    operands = dict.fromkeys(operand for node in members for operand in node.inputs)
    inputs = [node for node in operands if node not in inside and not node.is_constant]
    return inputs, [node for node in members if node in results or not inside.issuperset(users[node])]


def _phases(nodes: Sequence[Node], is_even: Callable[[Node], bool]) -> dict[Node, int]:
    """Two kinds of work take turns. Each node takes the first turn that can have it."""
    phase: dict[Node, int] = {}
    for node in nodes:
        earliest = max((phase.get(operand, 0) for operand in node.inputs), default=0)
        phase[node] = earliest + (earliest % 2 == is_even(node))
    return phase


def _runs(phase: Mapping[Node, int]) -> dict[int, list[Node]]:
    runs: dict[int, list[Node]] = defaultdict(list)
    for node, number in phase.items():
        runs[number].append(node)
    return dict(sorted(runs.items()))


def _made_from_integers(graph: Graph, nodes: list[Node], on_cpu: Callable[[Node], bool]) -> list[Node]:
    """The target's nodes that depend on no real input and on no CPU work."""
    found = dict.fromkeys(node for node in graph.inputs if not node.dtype.is_float)
    for node in nodes:
        if not on_cpu(node) and all(operand.is_constant or operand in found for operand in node.inputs):
            found[node] = None
    return [node for node in nodes if node in found]


def _refuse_trifles(phases: dict[int, list[Node]]) -> None:
    """A little index arithmetic before a lookup on the CPU costs less there than a hand-over of its own."""
    first, later = phases.get(1, []), phases.get(3, [])
    origins = dict.fromkeys(node.origin for node in first)
    is_trifle = all(not node.dtype.is_float and node.size <= _TRIFLE and node.origin.op for node in first)
    is_trifle &= not any(kind_of(node) is Kind.CONVOLUTION for node in first)  # The layers of a quantised file.
    if first and later and is_trifle and not any(node.origin in origins for node in later):
        raise Rejected(dict.fromkeys(origins, "it prepares indices for a layer on the CPU, and is cheaper there"))

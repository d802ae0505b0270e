"""Splitting a graph into runs of the target and of the CPU, with as few hand-overs as its order allows."""

from collections import defaultdict

from ..ir.graph import Graph, Node, runs_on_cpu

Step = Graph | Node  # A partition for the target, or one operator for the CPU.


def partition(graph: Graph) -> list[Step]:
    """The steps in order. A graph without CPU work is one partition with the graph's own inputs and outputs."""
    nodes = [node for node in graph.nodes() if not node.is_constant]
    if not any(map(runs_on_cpu, nodes)):
        return [graph]
    # Even phases are the CPU's and odd ones the target's. Each node takes the first that can have it.
    phase: dict[Node, int] = {}
    phases: dict[int, list[Node]] = defaultdict(list)
    for node in nodes:
        earliest = max((phase.get(operand, 0) for operand in node.inputs), default=0)
        phase[node] = earliest + (earliest % 2 == runs_on_cpu(node))
        phases[phase[node]].append(node)
    users, results = graph.users(), set(graph.outputs)
    steps: list[Step] = []
    for number, members in sorted(phases.items()):
        if number % 2 == 0:
            steps += members
            continue
        operands = dict.fromkeys(operand for node in members for operand in node.inputs)
        inputs = [node for node in operands if phase.get(node) != number and not node.is_constant]
        outputs = [node for node in members if node in results or any(phase[user] != number for user in users[node])]
        steps.append(Graph(inputs, outputs))
    return steps

"""Finding the layers at fault when Vela refuses a graph, as it names only a kind of operator."""

from collections import defaultdict

from ..ir.dtypes import DType
from ..ir.graph import Graph, Node, Origin
from ..targets import Target
from .artefact import emit
from .board import Board
from .vela import CacheOverflow, VelaError, compile_tosa


def blame(graph: Graph, target: Target, board: Board) -> dict[Origin, str]:
    """The layers that Vela refuses on their own, with what it says."""
    users, outputs = graph.users(), set(graph.outputs)
    layers: dict[Origin, list[Node]] = defaultdict(list)
    owner: dict[Node, Origin] = {}
    for node in graph.nodes():
        if not node.is_constant:
            # An accumulator exists only inside the NPU, so it stays with the rescale that reads it.
            is_accumulator = node.op == "tosa.RESCALE" and node.inputs[0].dtype in (DType.INT32, DType.INT48)
            owner[node] = owner.get(node.inputs[0], node.origin) if is_accumulator else node.origin
            layers[owner[node]].append(node)
    reasons = {}
    for origin, nodes in layers.items():
        read = dict.fromkeys(operand for node in nodes for operand in node.inputs if not operand.is_constant)
        inputs = [node for node in read if owner.get(node) != origin]
        results = [node for node in nodes if node in outputs or any(owner[user] != origin for user in users[node])]
        ports = [f"in{i}" for i in range(len(inputs))], [f"out{i}" for i in range(len(results))]
        try:
            compile_tosa(emit(Graph(inputs, results), ports, target).tosa, board)
        except CacheOverflow:
            continue
        except VelaError as error:
            reasons[origin] = f"Vela refuses it: {error}"
    return {origin: reason for origin, reason in reasons.items() if origin.op}

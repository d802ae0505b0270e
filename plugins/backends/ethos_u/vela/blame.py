"""Finding the layers at fault when Vela refuses a graph, as it names only a kind of operator."""

from collections import defaultdict

from armpipe import api

from ..board import VelaBoard
from .compiler import compile_tosa
from .process import CacheOverflow, VelaError
from .source import Source


def blame(graph: api.Graph, job: api.Job, board: VelaBoard) -> dict[api.Origin, str]:
    """The layers that Vela refuses on their own, with what it says."""
    _require_working_vela(job, board)
    users, outputs = graph.users(), set(graph.outputs)
    layers: dict[api.Origin, list[api.Node]] = defaultdict(list)
    owner: dict[api.Node, api.Origin] = {}
    for node in graph.nodes():
        if not node.is_constant:
            # An accumulator exists only inside the NPU, so it stays with the rescale that reads it.
            is_accumulator = node.op == "tosa.RESCALE" and node.inputs[0].dtype in (api.DType.INT32, api.DType.INT48)
            owner[node] = owner.get(node.inputs[0], node.origin) if is_accumulator else node.origin
            layers[owner[node]].append(node)
    reasons = {}
    for origin, nodes in layers.items():
        read = dict.fromkeys(operand for node in nodes for operand in node.inputs if not operand.is_constant)
        inputs = [node for node in read if owner.get(node) != origin]
        results = [node for node in nodes if node in outputs or any(owner[user] != origin for user in users[node])]
        try:
            compile_tosa(Source.of(api.Graph(inputs, results), job).tosa, board)
        except CacheOverflow:
            continue
        except VelaError as error:
            reasons[origin] = f"Vela refuses it: {error}"
    return {origin: reason for origin, reason in reasons.items() if origin.op}


def _require_working_vela(job: api.Job, board: VelaBoard) -> None:
    """A Vela that fails on everything would have every layer blamed, and a build made that leaves the NPU idle."""
    x = api.Node("prim.INPUT", (), (1, 4, 4, 8), api.DType.INT8)
    clamp = api.Node("tosa.CLAMP", (x,), x.shape, x.dtype, {"low": 0, "high": 100})
    try:
        compile_tosa(Source.of(api.Graph([x], [clamp]), job).tosa, board, cached=False)
    except VelaError as error:
        raise api.ArmpipeError(
            f"Vela fails even on a model of one operator ({error}); "
            "check the board's .ini file, the free memory and disk, and the installation of ethos-u-vela"
        ) from error

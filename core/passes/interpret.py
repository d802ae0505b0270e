"""Running a whole graph in torch, on several samples at once."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..frontend import calls
from ..ir.dtypes import Array
from ..ir.graph import Graph, Node, runs_on_cpu
from ..tosa.evaluate import evaluate, to_numpy, to_torch, torch_type

Observer = Callable[[Node, Tensor, Sequence[Any]], None]

_CHUNK_ELEMENTS = 1 << 22  # Of the largest tensor, over all samples of a chunk.


def interpret(graph: Graph, inputs: Sequence[Tensor], observe: Observer | None = None) -> list[Tensor]:
    """The outputs. `observe(node, value, operands)` sees every tensor that is no constant."""
    nodes = graph.nodes()
    last_use: dict[Node, Node | None] = {operand: node for node in nodes for operand in node.inputs}
    last_use |= dict.fromkeys(graph.outputs)
    count = max(map(len, inputs), default=1)
    values: dict[Node, Any] = {}
    for node, given in zip(graph.inputs, inputs, strict=True):
        values[node] = given.to(torch_type(node.dtype))
        if observe:
            observe(node, values[node], ())
    for node in nodes:
        operands = [values[operand] for operand in node.inputs]
        value = values[node] = _on_cpu(node, operands, count) if runs_on_cpu(node) else evaluate(node, *operands)
        if observe and not node.is_constant and isinstance(value, Tensor):
            observe(node, value, operands)
        for operand in set(node.inputs):
            if last_use[operand] is node:
                del values[operand]
    return [values[node].expand(count, *node.shape) for node in graph.outputs]


@torch.no_grad()
def evaluate_arrays(graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    """The outputs for stacked samples. On integers they are the reference model's bits, far sooner."""
    parts = [interpret(graph, chunk) for chunk in chunks(graph, inputs)]
    return [to_numpy(torch.cat(column)) for column in zip(*parts, strict=True)]


def _on_cpu(node: Node, operands: list[Any], count: int) -> Any:
    results = [calls.run(node, [operand[i % len(operand)] for operand in operands]) for i in range(count)]
    return results if "results" in node.attrs else torch.stack(results)


def chunks(graph: Graph, samples: Sequence[Array]) -> Iterator[list[Tensor]]:
    """The samples in groups small enough to stay near the processor's cache."""
    largest = max((node.size for node in (*graph.inputs, *graph.nodes()) if not node.is_constant), default=1)
    step = max(1, _CHUNK_ELEMENTS // max(largest, 1))
    for start in range(0, len(samples[0]) if samples else 1, step):
        yield [to_torch(column[start : start + step]) for column in samples]

"""Sensitivity: how much an error in each tensor shows in the model's outputs.

One backward pass from a random direction in the outputs estimates that for all tensors at once
(Hutchinson's estimator, on the diagonal of the Gauss-Newton matrix).
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...ir.dtypes import Array
from ...ir.graph import PICK, Graph, Node, runs_on_cpu
from ...passes.interpret import chunks, interpret

Recorder = Callable[[Tensor, int], None]  # Takes a tensor's gradient, and the number of all samples.
Watcher = Callable[[Node, Tensor, Sequence[Any]], Recorder | None]  # Sees each real tensor, and its operands.
Views = Callable[[int, Tensor], list[Tensor]]  # Of the output at an index: what counts as an output of its own.

_ELEMENTS = 1 << 24  # Of all tensors over all samples, all of which a backward pass keeps.
_MOST_SAMPLES = 16
_MAY_BE_FLAT = ("tosa.CEIL", "tosa.FLOOR", "prim.LOOKUP")


def few_of(graph: Graph, samples: Sequence[Array]) -> list[Array]:
    """As many samples as a backward pass can afford."""
    work = sum(node.size for node in graph.nodes() if not node.is_constant)
    count = int(np.clip(_ELEMENTS // max(work, 1), 1, _MOST_SAMPLES))
    return [column[:: max(len(column) // count, 1)][:count] for column in samples]


def measure(graph: Graph, samples: Sequence[Array]) -> dict[Node, Array]:
    """For each channel of each real tensor: the outputs' noise-to-signal ratio for noise of variance 1 there."""
    gains: dict[Node, Array] = defaultdict(lambda: np.zeros(1))

    def watch(node: Node, value: Tensor, operands: Sequence[Any]) -> Recorder:
        def record(gradient: Tensor, count: int) -> None:
            rows = gradient.reshape(-1, node.shape[-1] if node.rank else 1)
            gains[node] = gains[node] + rows.square().sum(0).nan_to_num(0, 0, 0).double().numpy() / count

        return record

    backpropagate(graph, samples, watch)
    return gains


@torch.enable_grad()
def backpropagate(graph: Graph, samples: Sequence[Array], watch: Watcher, views: Views | None = None) -> None:
    """From a random direction in each output, divided by that output's size."""
    nodes, count = graph.nodes(), len(samples[0]) if samples else 1
    # No gradient passes through a comparison or an argmax, so their operands count as outputs too.
    decisive = [x for node in nodes if not node.dtype.is_float for x in node.inputs if not x.is_constant]
    ends = Graph(graph.inputs, [node for node in (*graph.outputs, *decisive) if node.dtype.is_float and node.size])
    values: dict[Node, Tensor] = {}
    blocked: list[Tensor] = []
    watched: list[tuple[Tensor, Recorder]] = []
    generator = torch.Generator().manual_seed(0)

    def observe(node: Node, value: Tensor, operands: Sequence[Any]) -> None:
        values[node] = value
        call = node.inputs[0] if node.op == PICK else node
        if value.is_floating_point() and (runs_on_cpu(node) or node.op in _MAY_BE_FLAT):
            given = [values[x] for x in call.inputs if x in values and values[x].requires_grad]
            if given and not _has_gradient(value, given):  # Then the same holds as for a comparison.
                blocked.extend(given)
                value.detach_()
        if value.is_floating_point() and node.size:
            value.requires_grad_()
            if record := watch(node, value, operands):
                watched.append((value, record))

    for chunk in chunks(ends, samples) if ends.outputs else ():
        results = interpret(ends, chunk, observe)
        given = dict(zip(ends.outputs, results, strict=True))
        viewed = [y for at, node in enumerate(graph.outputs) if views and node in given for y in views(at, given[node])]
        outputs = [output.nan_to_num(0, 0, 0) for output in (*results, *blocked, *viewed)]
        probes = [
            torch.randn(y.shape, generator=generator)
            / (y.detach().double().square().sum() / len(y) + 1e-30).sqrt().float()
            for y in outputs
        ]
        for value, record in watched:  # Only now, as the test for a gradient would call the hooks too.
            value.register_hook(partial(_hook, record, count))
        watched.clear()
        if live := [index for index, output in enumerate(outputs) if output.requires_grad]:
            torch.autograd.backward([outputs[index] for index in live], [probes[index] for index in live])
        values.clear()
        blocked.clear()


def _hook(record: Recorder, count: int, gradient: Tensor | None) -> None:
    if gradient is not None:
        record(gradient, count)


def _has_gradient(value: Tensor, operands: Sequence[Tensor]) -> bool:
    """Whether torch has a derivative by each operand, and not all of them are zero."""
    try:
        probe = torch.linspace(1, 2, value.numel()).reshape(value.shape)
        slopes = torch.autograd.grad(value, operands, probe.to(value.dtype), retain_graph=True, allow_unused=True)
    except RuntimeError:
        return False
    return any(slope is not None and bool(slope.any()) for slope in slopes)

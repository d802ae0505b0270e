"""int64 values that the int32 which stands for them cannot hold."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ..errors import ArmpipeError
from ..ir.dtypes import Array, DType
from ..ir.graph import PICK, Graph, Node, computed_from
from ..tosa.evaluate import to_torch
from .interpret import interpret

_ELEMENTS = 1 << 26  # Of all tensors over all samples tried, which keeps the check to a few seconds.
_CALLS = 1 << 16  # Likewise, of operators.
_FEWEST_SAMPLES = 4
_LOWEST, _HIGHEST = DType.INT32.limits


@torch.no_grad()
def require_int32(graph: Graph, samples: Sequence[Array], state: Sequence[Array]) -> None:
    """Run what leads to int64 arithmetic in PyTorch, and refuse the first layer whose result would wrap."""
    computed = computed_from(graph.inputs, nodes := graph.nodes())
    watched = [node for node in nodes if node in computed and _can_grow(node)]
    if not watched:
        return
    updates = graph.outputs[len(graph.outputs) - len(state) :]
    needed = Graph(graph.inputs, [*updates, *watched])
    work = [node.size for node in needed.nodes() if not node.is_constant]
    most = max(min(_ELEMENTS // max(sum(work), 1), _CALLS // len(work)), _FEWEST_SAMPLES)
    total, observed = len(samples[0]) if samples else 1, set(watched)
    wrapped: list[tuple[Node, int]] = []

    def observe(node: Node, value: Tensor, operands: Sequence[Any]) -> None:
        if node in observed and (outside := _outside(value)).numel():
            wrapped.append((node, int(outside[0])))

    carried = [to_torch(first)[None] for first in state]
    for index in range(min(total, most)) if state else _chosen(samples, total, most):
        given = [to_torch(column[index : index + 1]) for column in samples]
        if any(x.dtype is torch.int64 and _outside(x).numel() for x in given):
            continue  # An example from torch.empty. Real samples have been checked.
        with suppress(ArmpipeError):  # An example of zeros need not run, and calibration names a sample that does not.
            carried = interpret(needed, [*given, *carried], observe)[: len(state)]
        for node, value in wrapped:
            raise ArmpipeError(
                f"{node.origin} gives {value:,} on sample {index}, and TOSA computes int64 as int32, which ends at "
                f"{_HIGHEST:,}; keep that value smaller, or compute it in floats with .float()"
            )


def _outside(value: Tensor) -> Tensor:
    return value[(value < _LOWEST) | (value > _HIGHEST)]


def _can_grow(node: Node) -> bool:
    """An operator that gives fewer integers than it takes floats, as argmax does, gives indices."""
    operands = node.inputs[0].inputs if node.op == PICK else node.inputs
    is_index = all(x.dtype.is_float for x in operands) and (node.op == PICK or operands[0].size > node.size)
    return node.dtype is DType.INT64 and not is_index


def _chosen(samples: Sequence[Array], total: int, most: int) -> list[int]:
    """Samples from all over the data, and those with each integer input's extremes."""
    if total <= most:
        return list(range(total))
    integers = [column for column in samples if column.dtype.kind in "iu"]
    extremes = [int(at) // column[0].size for column in integers for at in (column.argmin(), column.argmax())]
    return sorted({*range(0, total, -(-total // most)), *extremes})

"""The reference model's bits for an integer TOSA file, many times sooner."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..errors import TosaError, Undefined
from ..ir.dtypes import Array, DType
from ..ir.graph import Graph, Node
from ..passes.interpret import interpret
from ..tosa import reader, reference
from ..tosa.evaluate import evaluate, to_numpy, to_torch

_MAY_OVERFLOW = {f"tosa.{name}" for name in ("ABS", "ADD", "MUL", "NEGATE", "REDUCE_SUM", "SUB", "INTDIV")}
_SHIFTS = {f"tosa.{name}_SHIFT" for name in ("ARITHMETIC_RIGHT", "LOGICAL_LEFT", "LOGICAL_RIGHT")}


def run(tosa: bytes, inputs: Sequence[Array], graph: Graph | None = None) -> list[Array]:
    """A file that our reader does not know, and a sample on which TOSA may be undefined, go to the reference model."""
    if graph := graph or _graph(tosa):
        with suppress(_Doubt):
            return _evaluated(graph, inputs)
    return reference.run(tosa, inputs)


class _Doubt(Exception):
    """TOSA may define no result."""


@lru_cache(maxsize=8)
def _graph(tosa: bytes) -> Graph | None:
    try:
        return reader.read(tosa)
    except TosaError:
        return None


@torch.no_grad()
def _evaluated(graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    if [x.shape for x in inputs] != [node.shape for node in graph.inputs]:
        raise _Doubt
    try:
        return [to_numpy(value[0]) for value in interpret(graph, [to_torch(x)[None] for x in inputs], _require_defined)]
    except (IndexError, RuntimeError) as error:
        if "out of bounds" not in str(error):
            raise
        if any(node.op == "tosa.SCATTER" for node in graph.nodes()):  # The reference model would crash.
            raise Undefined(
                "TOSA leaves the result for this input undefined: an index is out of range, as when a cache is full"
            ) from None
        raise _Doubt from None


def _require_defined(node: Node, value: Tensor, operands: Sequence[Any]) -> None:
    if node.op == "tosa.INTDIV" and not operands[1].all():
        raise Undefined("TOSA leaves the result for this input undefined: integer arithmetic divides by zero")
    if not _is_defined(node, value, operands):
        raise _Doubt


def _is_defined(node: Node, value: Tensor, operands: Sequence[Tensor]) -> bool:
    if node.op in _SHIFTS:
        return bool(((operands[1] >= 0) & (operands[1] < node.dtype.bits)).all())
    if node.op == "tosa.SCATTER":
        return bool(operands[1].sort().values.diff().all())
    if node.op == "tosa.RESCALE" and node.inputs[0].dtype is DType.INT48:  # Its result must fit in 32 bits.
        return bool(_peak(operands[0]) * max(node.attrs["multiplier"]) >> min(node.attrs["shift"]) < 1 << 31)
    if node.op == "tosa.RESCALE" and (least := min(node.attrs["shift"])) <= node.inputs[0].dtype.bits:
        # Its operand must fit in one bit less than the shift.
        if _peak(operands[0]) + abs(node.attrs["input_zp"]) < 1 << least - 1:
            return True
        ends, centred = 1 << torch.tensor(node.attrs["shift"]) - 1, operands[0].long() - node.attrs["input_zp"]
        return bool(((centred >= -ends) & (centred < ends)).all())
    if (
        node.op not in _MAY_OVERFLOW
        or node.dtype is not DType.INT32
        or (node.op == "tosa.MUL" and not node.attrs.get("shift"))
    ):
        return True  # A product without a shift keeps its low bits.
    if node.op == "tosa.INTDIV":
        return _peak(operands[0]) < 1 << 31
    peaks = list(map(_peak, operands))
    bound = peaks[0] * peaks[1] if node.op == "tosa.MUL" else sum(peaks) * max(node.inputs[0].size // node.size, 1)
    if bound < 1 << 31:
        return True
    wide = Node(node.op, node.inputs, node.shape, DType.INT64, node.attrs)
    return torch.equal(evaluate(wide, *(x.long() for x in operands)), value.long())


def _peak(x: Tensor) -> int:
    low, high = torch.aminmax(x)
    return max(-int(low), int(high))

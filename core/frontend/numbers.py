"""Python numbers that come from a tensor at run time, as `.item()` gives. They stay tensors, without axes."""

import operator
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import ArmpipeError
from ..ir.graph import Node, Shape
from . import calls
from .emitting import Emitter
from .guarding import WITHIN

_ARITHMETIC = {
    operator.add: "add.Tensor",
    operator.sub: "sub.Tensor",
    operator.mul: "mul.Tensor",
    operator.truediv: "div.Tensor",
    operator.floordiv: "floor_divide",
    operator.mod: "remainder.Tensor",
    operator.neg: "neg",
    operator.lt: "lt.Tensor",
    operator.le: "le.Tensor",
    operator.gt: "gt.Tensor",
    operator.ge: "ge.Tensor",
    operator.eq: "eq.Tensor",
    operator.ne: "ne.Tensor",
    operator.and_: "bitwise_and.Tensor",
    operator.or_: "bitwise_or.Tensor",
    torch.sym_not: "logical_not",
    torch.sym_ite: "where.self",
    torch.sym_max: "maximum",
    torch.sym_min: "minimum",
}


@dataclass(frozen=True)
class Number:
    tensor: Node


def item(emit: Emitter, x: Node) -> Number:
    x = emit("reshape", x, [])
    return Number(emit("to.dtype", x, torch.int64) if x.dtype.is_integer else x)


def computed(emit: Emitter, function: Any, args: list[Any]) -> Number | None:
    """Python's arithmetic on such numbers."""
    tensors = [arg.tensor if isinstance(arg, Number) else emit.constant(torch.tensor(arg)) for arg in args]
    if function is torch.sym_float:
        return Number(emit("to.dtype", tensors[0], torch.float32))
    return Number(emit(_ARITHMETIC[function], *tensors)) if function in _ARITHMETIC else None


def expand(emit: Emitter, op: str, named: calls.Arguments, shape: Shape) -> Any:
    """A call that is given such a number, as one that takes a tensor in its place. `shape` is its result's."""
    varying = {key for key, value in named.items() if isinstance(value, Number)}
    named = calls.convert(named, Number, lambda number: number.tensor)
    name, x, axis = op.split(".")[1].removesuffix("_copy"), named.get("x"), named.get("dim", 0)
    if x and name in ("select", "select_scatter"):
        index = _positions(emit, named["index"], x.shape[axis], 1)
        if name == "select":
            return emit("reshape", emit("index_select", x, axis, index), list(shape))
        return emit("index_copy", x, axis, index, emit("unsqueeze", named["src"], axis))
    if x and name in ("narrow", "slice", "slice_scatter"):
        count, start = named["src"].shape[axis] if "src" in named else shape[axis], named["start"] or 0
        start = start if isinstance(start, Node) else emit.constant(torch.tensor(start))
        index = _positions(emit, start, x.shape[axis], count, named.get("step", 1))
        return (
            emit("index_copy", x, axis, index, named["src"]) if "src" in named else emit("index_select", x, axis, index)
        )
    if name == "arange" and "step" not in varying:
        return emit.add(emit.constant(torch.arange(shape[0]) * named.get("step", 1)), named.get("start", 0))
    if name in ("full", "full_like", "new_full", "scalar_tensor"):
        return named.get("fill_value") or named["s"]
    wanted = [(p.name, "Tensor" if p.name in varying else p.type) for p in calls.parameters(op)]
    for other in calls.overloads(op.rpartition(".")[0]) if varying else ():
        if [(p.name, p.type) for p in calls.parameters(other)] == wanted:
            return emit.call(other, named)
    raise ArmpipeError(
        f"{emit.origin} is given a number that depends on the data, and only an index, the start of a slice or an "
        "operand of arithmetic can; keep the number as a tensor, or export the model up to that point"
    )


def _positions(emit: Emitter, start: Node, size: int, count: int, step: int = 1) -> Any:
    """They stay inside the axis whatever the start is, since a lookup outside it stops an NPU.

    The guard refuses a start that would be moved.
    """
    start = emit("clamp", start, -size, size)
    start.attrs[WITHIN] = -size, size - 1 - (count - 1) * step
    start = emit.sub(start, emit.mul(emit("clamp", start, -1, 0), size))  # A negative one counts from the end.
    start = emit("reshape", emit("clamp_max", start, size - 1 - (count - 1) * step), [1])
    return emit.add(start, emit.constant(torch.arange(count) * step)) if count > 1 else start

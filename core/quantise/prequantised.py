"""Prequantised models: what follows from the qparams that a model brings with it."""

import numpy as np

from ..errors import ArmpipeError
from ..ir.dtypes import DType
from ..ir.graph import Graph, Node, Origin, runs_on_cpu
from ..passes.optimise.algebra import has_fixed_weights
from .precision.assign import real_operands
from .qparams import QParams
from .sharing import only_selects, positive_factor

_KEEP_THEIR_QPARAMS = ("tosa.AVG_POOL2D", "tosa.RESIZE")


def qparams_of_constant(node: Node, dtype: DType) -> QParams | None:
    """The qparams that hold an already quantised constant exactly, if it has one step and its codes fit."""
    steps = node.attrs.get("steps")
    if steps is None or not 0 < steps.min() == steps.max():
        return None
    codes, (lowest, highest) = np.rint(node.value / steps), dtype.limits
    low, high = min(int(codes.min()), 0), max(int(codes.max()), 0)
    zero_point = int(lowest - low) if dtype is DType.INT8 else 0
    fits = low + zero_point >= lowest and high + zero_point <= highest
    return QParams(dtype, float(steps.max()), zero_point) if fits else None


def without_scales(graph: Graph) -> list[Origin]:
    """The inputs and layers for which a scale must be found from data."""
    users, outputs = graph.users(), set(graph.outputs)
    nodes = [node for node in (*graph.inputs, *graph.nodes()) if node.dtype.is_float and not node.is_constant]
    pinned: set[Node] = set()  # Tensors that are first rounded by a PIN.
    for node in reversed(nodes):
        user = users[node][0] if len(users[node]) == 1 and node not in outputs else None
        if node.op == "prim.PIN" or (user and user in pinned and (only_selects(user) or positive_factor(user))):
            pinned.add(node)

    def needs_data(node: Node) -> bool:
        if has_fixed_weights(node) and "steps" not in node.inputs[1].attrs and node.inputs[1].scalar is None:
            return True
        if node in pinned or node.op in _KEEP_THEIR_QPARAMS:
            return False
        if runs_on_cpu(node):
            return node not in outputs and not all(map(runs_on_cpu, users[node]))
        reals = [operand for operand in node.inputs if operand.dtype.is_float]
        return not (only_selects(node) and len(reals) == len(real_operands(node)) == 1)

    return list(dict.fromkeys(node.origin for node in nodes if needs_data(node)))


def require_scales(graph: Graph, target_name: str) -> None:
    """Without data, only a model that brings all its scales can be quantised."""
    if missing := without_scales(graph):
        has_some = any(node.op == "prim.PIN" for node in graph.nodes())
        which = f" (no scale is given for or inside {', '.join(map(str, missing[:3]))})" if has_some else ""
        raise ArmpipeError(
            f"{target_name} needs calibration data to quantise with{which}: give some real inputs with --calibration "
            "FILE.npz, or --random-calibration to see only cycles and memory"
        )

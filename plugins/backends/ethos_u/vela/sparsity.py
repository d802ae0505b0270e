"""The layers whose zeros the NPU skips. Vela decides that, and says so only in the commands."""

import numpy as np

from armpipe import api

from ..executor import commands, contents
from ..executor.registers import bits
from .compiler import VelaResult


def sparse_layers(graph: api.Graph, stream: VelaResult) -> set[api.Node]:
    """Those with 2:4 weights, if a command that skips zeros has their depth and kernel."""
    pruned = [node for node in graph.nodes() if node.op == "tosa.CONV2D" and _is_2_of_4(node.inputs[1])]
    if not pruned:
        return set()
    _, operations = commands.parse(contents.read(stream.archive).commands)
    registers: dict[str, int] = {}
    skipping = set()
    for operation in operations:
        registers |= operation.changes
        if operation.kind == "CONV" and bits(registers.get("WEIGHT_FORMAT", 0), 4):
            skipping.add(tuple(registers[f"{name}_M1"] + 1 for name in ("KERNEL_HEIGHT", "KERNEL_WIDTH", "IFM_DEPTH")))
    return {node for node in pruned if _reach(node) in skipping}


def _is_2_of_4(weight: api.Node) -> bool:
    if not weight.is_constant:
        return False
    padded = np.pad(weight.value != 0, [(0, 0)] * 3 + [(0, -weight.shape[3] % 4)])
    return bool(padded.reshape(-1, 4).sum(1).max() <= 2)


def _reach(conv: api.Node) -> tuple[int, ...]:
    *kernel, depth = conv.inputs[1].shape[1:]
    return *((size - 1) * gap + 1 for size, gap in zip(kernel, conv.attrs["dilation"], strict=True)), depth

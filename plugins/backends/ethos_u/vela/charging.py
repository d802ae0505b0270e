"""Which layer each of Vela's operations works for."""

import re
from collections import Counter
from collections.abc import Container, Iterator

from armpipe import api

from .compiler import VelaResult
from .source import Source

_PRODUCTS = ("tosa.CONV2D", "tosa.DEPTHWISE_CONV2D", "tosa.CONV3D", "tosa.TRANSPOSE_CONV2D", "tosa.MATMUL")
_KINDS: dict[str, tuple[str, ...]] = {  # Of Vela's operations: those that take in what follows them.
    **dict.fromkeys(("Conv2D", "DepthwiseConv2D", "FullyConnected", "MatMul"), _PRODUCTS),
    **{kind: (f"tosa.{kind.upper()}",) for kind in ("Add", "Sub", "Mul", "Maximum", "Minimum", "Resize")},
    "MaxPool": ("tosa.MAX_POOL2D", "tosa.REDUCE_MAX"),
}
_FUSED = ("tosa.TABLE", "tosa.CLAMP", "tosa.RESCALE", "tosa.RESHAPE", "tosa.TRANSPOSE")


def charged(source: Source, stream: VelaResult, sparse: Container[api.Node] = ()) -> Iterator[api.Operation]:
    nodes, written = {name: node for node, name in source.names.items()}, Counter[api.Node]()
    # What Vela names itself are the first steps of an operator that it has expanded. The last step has our name.
    last, owners = source.graph.outputs[0], []
    for operation in reversed(stream.operations):
        numbered = re.search(r"t\.\d+", operation.tensor)  # Vela adds suffixes.
        if node := nodes.get(numbered[0] if numbered else operation.tensor):
            last = _worker(node, operation.kind, written)
        owners.append((last, last in sparse and node is not None))
    for operation, (node, is_sparse) in zip(stream.operations, reversed(owners), strict=True):
        costs = operation.cycles, operation.macs, operation.sram_bytes
        yield api.Operation(node.origin, *costs, memory_cycles=operation.memory_cycles, sparse=is_sparse)


def _worker(node: api.Node, kind: str, written: Counter[api.Node]) -> api.Node:
    """The node whose work an operation does. It has the name of the last node that was merged into it."""
    wanted = _KINDS.get(kind, ())
    while node.op not in wanted and node.op in (_FUSED if wanted else ("tosa.RESHAPE",)):
        node = node.inputs[0]
    if node.op == "tosa.CONCAT" and wanted:  # Layers write their parts in place.
        parts = [part for part in (_worker(x, kind, written) for x in reversed(node.inputs)) if part.op in wanted]
        node = min(parts, key=written.__getitem__, default=node)
        written[node] += 1
    return node

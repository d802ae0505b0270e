"""Which layer each of Vela's operations works for."""

import re
from collections.abc import Iterator

from ..ir.graph import Origin
from .artefact import Artefact
from .vela import Operation

_PRODUCTS = ("Conv2D", "DepthwiseConv2D", "FullyConnected", "MatMul")
_FUSED = ("tosa.TABLE", "tosa.CLAMP", "tosa.RESCALE", "tosa.RESHAPE", "tosa.TRANSPOSE")


def charged(artefact: Artefact) -> Iterator[tuple[Origin, Operation]]:
    nodes = {name: node for node, name in artefact.names.items()}
    origin = artefact.graph.outputs[0].origin
    for operation in artefact.stream.operations if artefact.stream else ():
        # Vela adds suffixes to our names. What it names itself goes with the operation before it.
        numbered = re.search(r"t\.\d+", operation.tensor)
        if node := nodes.get(numbered[0] if numbered else operation.tensor):
            # An operation takes over the name of a reshape that Vela drops, and a product that of its activation.
            while node.op in (_FUSED if operation.kind in _PRODUCTS else ("tosa.RESHAPE",)):
                node = node.inputs[0]
            origin = node.origin
        yield origin, operation

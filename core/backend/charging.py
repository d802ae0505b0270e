"""Which layer each of Vela's operations works for."""

import re
from collections.abc import Iterator

from ..ir.graph import Origin
from .artefact import Artefact
from .vela import Operation


def charged(artefact: Artefact) -> Iterator[tuple[Origin, Operation]]:
    # Vela drops a reshape, and the operation before it may take over its name.
    origins = {
        name: (node.inputs[0] if node.op == "tosa.RESHAPE" else node).origin for node, name in artefact.names.items()
    }
    origin = artefact.graph.outputs[0].origin
    for operation in artefact.stream.operations if artefact.stream else ():
        # Vela adds suffixes to our names. What it names itself goes with the operation before it.
        numbered = re.search(r"t\.\d+", operation.tensor)
        origin = origins.get(numbered[0] if numbered else operation.tensor, origin)
        yield origin, operation

"""The samples on which a compile verifies its partitions."""

from collections.abc import Sequence
from functools import partial

from ..artifact.assemble import Assembly
from ..ir.ports import Port
from . import fast
from .verification import Probe, noise_probes

# Of real samples, and as many of noise. Few outputs can agree by chance, and a small partition is quick.
_LEAST, _MOST = 2, 12
_ELEMENTS, _NODES = 1 << 21, 600  # Over all samples of one kind.


def probes_of(assembly: Assembly, index: int, seen: Sequence[Probe]) -> list[Probe]:
    """Some of what the self-check brought to a partition, and noise."""
    compiled = assembly.parts[index].compiled
    sizes = [node.size for node in compiled.graph.nodes() if not node.is_constant]
    count = max(min(_ELEMENTS // (sum(sizes) + 1), _NODES // (len(sizes) + 1), _MOST), _LEAST)
    real = list(seen[-count:])  # The last, in which state has filled.
    ports = list(map(Port.from_json, assembly.manifest["partitions"][index]["inputs"]))
    evaluate = partial(fast.run, compiled.files["tosa"], graph=compiled.graph)
    return real + noise_probes(ports, real[0].inputs if real else None, evaluate, count)

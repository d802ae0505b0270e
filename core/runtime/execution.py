"""Running one stored partition: on Arm's reference model, or as its back end does."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from ..artifact.manifest import Manifest, all_partitions
from ..errors import PluginError
from ..extension.records.backends import Backend, Partition
from ..ir.dtypes import Array
from ..ir.ports import Port
from ..tosa import reference
from .runner import Executor

Engine = Literal["fast", "reference", "stream"]


def stored_partitions(manifest: Manifest, files: Mapping[str, bytes], with_cpu: bool = False) -> list[Partition]:
    return [
        Partition(
            manifest["target"],
            {kind: files[name] for kind, name in entry.items() if isinstance(name, str) and name in files},
            tuple(map(Port.from_json, entry["inputs"])),
            tuple(map(Port.from_json, entry["outputs"])),
            tuple(entry["unread"]),
        )
        for entry in (all_partitions(manifest) if with_cpu else manifest["partitions"])
    ]


def has_stream(manifest: Manifest, backend: Backend) -> bool:
    """Whether what ships is something other than the TOSA, which must give that TOSA's bits."""
    return backend.verified and manifest["quantised"]


def executor(manifest: Manifest, files: Mapping[str, bytes], backend: Backend, engine: Engine = "fast") -> Executor:
    """A stream is stood in for by its TOSA, unless it is asked for."""
    partitions = stored_partitions(manifest, files, with_cpu=True)

    def run(index: int, inputs: list[Array]) -> list[Array]:
        is_on_cpu = backend.routine or index >= len(manifest["partitions"])
        if is_on_cpu or (has_stream(manifest, backend) and engine != "stream"):
            return (reference.run if engine == "reference" else run_fast)(partitions[index].files["tosa"], inputs)
        return [column[0] for column in execute(backend, partitions[index], [x[None] for x in inputs])]

    return run


def run_fast(tosa: bytes, inputs: Sequence[Array]) -> list[Array]:
    from . import fast  # It imports torch.

    return fast.run(tosa, inputs)


def execute(backend: Backend, partition: Partition, inputs: Sequence[Array]) -> list[Array]:
    """The back end's outputs for stacked samples, in the types and shapes of the ports."""
    outputs = [np.ascontiguousarray(column) for column in backend.execute(partition, inputs)]
    count = max(map(len, inputs), default=1)
    if [column.nbytes for column in outputs] != [count * port.nbytes for port in partition.outputs]:
        raise PluginError(f"the back end of {partition.target} gave outputs of other sizes than its ports have")
    return [
        np.frombuffer(column.tobytes(), port.dtype.numpy).reshape(count, *port.shape)
        for column, port in zip(outputs, partition.outputs, strict=True)
    ]

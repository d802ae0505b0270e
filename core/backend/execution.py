"""Running one emitted partition with Arm's own tools."""

from collections.abc import Mapping
from typing import Any

from ..ir.dtypes import Array
from ..targets import TOSA_0_80
from ..tosa import legacy, reference, writer
from . import vgf


def execute(report: Mapping[str, Any], files: Mapping[str, bytes], index: int, inputs: list[Array]) -> list[Array]:
    """The outputs of the partition of that index, in the types of its ports."""
    partition = report["partitions"][index]
    if "vgf" in partition:
        return vgf.run(files[partition["vgf"]], inputs, partition["outputs"])
    tosa = files[partition["tosa"]]
    if report["target"].startswith(TOSA_0_80):
        tosa = writer.write(*legacy.read(tosa))
    return reference.run(tosa, inputs)

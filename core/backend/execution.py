"""Running one emitted partition with Arm's own tools."""

from collections.abc import Mapping
from typing import Any

from ..ir.dtypes import Array
from ..tosa import reference


def execute(report: Mapping[str, Any], files: Mapping[str, bytes], index: int, inputs: list[Array]) -> list[Array]:
    """The outputs of the partition of that index, in the types of its ports."""
    return reference.run(files[report["partitions"][index]["tosa"]], inputs)

"""What a compile remembers of the wrong streams that it met."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..extension.records.backends import Repair
from .schema import RepairEntry

MOST_REPAIRS = 24  # Of one partition.


@dataclass(frozen=True)
class Repaired:
    fault: str
    repair: Repair


def entries(repairs: Sequence[Repaired], prefix: str = "") -> tuple[list[RepairEntry], dict[str, bytes]]:
    """The report's rows, and the files that they name."""
    rows: list[RepairEntry] = [
        {
            "layer": each.repair.origin.layer,
            "op": each.repair.origin.op,
            "fault": each.fault,
            "remedy": each.repair.remedy,
            "tosa": f"{prefix}fault{index}.tosa",
        }
        for index, each in enumerate(repairs)
    ]
    return rows, {row["tosa"]: each.repair.reduced for row, each in zip(rows, repairs, strict=True)}


def kept_for_a_report(repair: Repair) -> str:
    """A compile that fails writes no folder, so the reduced graph goes elsewhere."""
    path = Path(tempfile.mkdtemp(prefix="armpipe-fault-"), "fault.tosa")
    path.write_bytes(repair.reduced)
    return f"The smallest graph found that shows the wrong stream is in {path}; please send it with a bug report."

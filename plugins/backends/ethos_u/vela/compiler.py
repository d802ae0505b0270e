"""Vela, which turns TOSA into a command stream and estimates what that costs."""

import csv
import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

from ..board import VelaBoard
from ..executor.contents import opened
from . import cache
from .process import CacheOverflow, call

_MEMORIES = ("SRAM AC", "DRAM AC", "OnFlash AC", "OffFlash AC")  # Columns of access cycles.
ATTRIBUTED = "--enable-debug-db"
_CACHE_FORMAT = 3  # Of what `_run` gives.


@dataclass(frozen=True)
class Row:
    """One row of Vela's estimate."""

    tensor: str  # Begins with the name of the TOSA tensor that it helps to make.
    kind: str
    cycles: int
    macs: int
    sram_bytes: int
    memory_cycles: int
    sram_cycles: int


@dataclass(frozen=True)
class VelaResult:
    """What Vela made of one partition."""

    archive: bytes  # Vela's raw .npz: the commands, the weights, and where each tensor lives.
    flags: tuple[str, ...]
    cycles: int
    ram_bytes: int
    cache_bytes: int  # The part of that in the NPU's own SRAM.
    flash_bytes: int
    operations: tuple[Row, ...]
    owners: tuple[tuple[int, int], ...] = ()  # With `ATTRIBUTED`: the offset of each kernel's last word, and its row.


def compile_tosa(tosa: bytes, board: VelaBoard, flags: Sequence[str] = (), *, cached: bool = True) -> VelaResult:
    """Compile with these scheduling flags. Several threads may call this at once."""
    key = cache.key_of(tosa, repr((_CACHE_FORMAT, version("ethos-u-vela"), board, *flags)).encode())
    if not cached or (result := cache.read(key)) is None:
        result = _run(tosa, board, flags)
        cache.write(key, result)
    head, _, archive = result.partition(b"\n")
    estimate = json.loads(head)
    if "overflow" in estimate:
        raise CacheOverflow(estimate["overflow"])
    with opened(archive) as raw:
        if board.cache_bytes and int(raw["scratch_fast_size"]) > board.cache_bytes:
            raise CacheOverflow(f"the schedule needs {raw['scratch_fast_size']} bytes of SRAM")
        arenas = {int(raw[f"{name}_region"]): int(raw[f"{name}_size"]) for name in ("scratch_fast", "scratch")}
        cache_bytes = int(raw["scratch_fast_size"])
        flash_bytes = raw["weight_data"].nbytes + raw["cmd_data"].nbytes
    rows = tuple(Row(*row) for row in estimate["rows"])
    rebuilding = tuple(dict.fromkeys((*flags, *board.vela_flags())))
    owners = tuple((offset, row) for offset, row in estimate["owners"])
    return VelaResult(
        archive, rebuilding, estimate["cycles"], sum(arenas.values()), cache_bytes, flash_bytes, rows, owners
    )


def _run(tosa: bytes, board: VelaBoard, flags: Sequence[str]) -> bytes:
    """Vela's estimate as a line of JSON, and then its archive."""
    with tempfile.TemporaryDirectory(prefix="armpipe-vela-") as scratch:
        folder = Path(scratch)
        (folder / "graph.tosa").write_bytes(tosa)
        output = ["--output-format=raw", f"--output-dir={folder}", "--verbose-performance"]
        try:
            call([*board.vela_arguments(), *output, *flags, str(folder / "graph.tosa")], folder / "log")
        except CacheOverflow as error:
            return json.dumps({"overflow": str(error)}).encode()
        (summary,) = _rows(next(folder.glob("*summary*.csv")))
        rows = [_figures(row) for path in folder.glob("*per-layer.csv") for row in _rows(path)]
        owners = [owner for path in folder.glob("*debug.xml") for owner in _owners(path)]
        estimate = json.dumps({"cycles": int(float(summary["cycles_total"])), "rows": rows, "owners": owners})
        return estimate.encode() + b"\n" + (folder / "graph_vela.npz").read_bytes()


def _figures(row: dict[str, str]) -> tuple[str | int, ...]:
    """The fields of a `Row`."""
    counts = (int(row[key]) for key in ("Op Cycles", "MAC Count", "Staging Usage"))
    return row["Name"], row["NNG Operator"], *counts, max(int(row[key]) for key in _MEMORIES), int(row["SRAM AC"])


def _owners(database: Path) -> list[tuple[int, int]]:
    tables = {
        table.get("name"): list(csv.DictReader((table.text or "").strip().splitlines()))
        for table in ElementTree.parse(database).iter("table")
    }
    rows = {row["id"]: index for index, row in enumerate(tables.get("perf", ()))}
    return [(int(each["offset"]), rows[each["scheduled_id"]]) for each in tables.get("queue", ())]


def _rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text().splitlines()))

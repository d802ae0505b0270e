"""Spending a board's spare SRAM on the weights that gain most from it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from ..config.options import parse_size
from ..extension.format_names import check_formats
from ..extension.records.backends import Compiled
from ..extension.records.formats import Schedule
from ..extension.request import Request
from .assemble import Assembly
from .manifest import Manifest
from .resources import with_costs

_SHARE = 0.25  # Of the board's SRAM, that a model fills with weights unless it is given a budget.
_WORTH_TELLING = 0.97


def with_resident_weights(assembly: Assembly, request: Request) -> Assembly:
    """For one method, whose costs are known. The bits stay as they are."""
    options, needed = request.recipe.options, assembly.costs.get("ram_bytes", 0)
    board, formats = options.board_spec, check_formats(options.emit, request.plugins).values()
    if not board or (formats and not any(record.copies_weights for _, record in formats)):
        return assembly
    is_given = (options.ram, options.sram_weights) != (None, None)
    limit = min(options.budgets()[0], math.inf if is_given else board.sram.size * _SHARE)
    spare = min(limit - needed, parse_size("sram_weights", options.sram_weights))
    placed = _placed(assembly, request, int(spare), False)
    if placed.costs["ram_bytes"] > max(limit, needed) or placed.costs["flash_bytes"] > options.budgets()[1]:
        placed = _placed(assembly, request, int(spare), True)  # A new schedule can cost what lies around it.
    if not is_given and placed.costs.get("resident_bytes", 0) < 0.9 * placed.costs["flash_bytes"]:
        more = _placed(assembly, request, board.sram.size - needed, True).costs
        if more["latency_ms"] < _WORTH_TELLING * placed.costs["latency_ms"]:
            offer = {"ram_bytes": more["ram_bytes"], "latency_ms": more["latency_ms"]}
            placed = replace(placed, costs=placed.costs | {"with_more_ram": offer})
    return placed


def _placed(assembly: Assembly, request: Request, spare: int, quickly: bool) -> Assembly:
    """Each partition gets the share of what is left that it has of the weights."""
    sizes = [part.compiled.estimate.flash_bytes if part.compiled.estimate else 0 for part in assembly.parts]
    faster: dict[int, Compiled] = {}
    for index, part in enumerate(assembly.parts):
        share = spare * sizes[index] // max(sum(sizes[index:]), 1) - Schedule.ALIGNMENT
        spend, before = part.compiled.with_spare_ram, part.compiled.estimate
        if share > 0 and spend and before and (compiled := spend(share, quickly)) and compiled.estimate:
            faster[index] = compiled
            spare -= share + Schedule.ALIGNMENT
    return with_costs(_with_partitions(assembly, faster, request.backend.suffixes), request) if faster else assembly


def _with_partitions(assembly: Assembly, new: Mapping[int, Compiled], suffixes: Mapping[str, str]) -> Assembly:
    entries: list[dict[str, Any]] = list(map(dict, assembly.manifest["partitions"]))
    files, parts = dict(assembly.partition_files), {}
    for index, compiled in new.items():
        parts[id(assembly.parts[index])] = replace(assembly.parts[index], compiled=compiled)
        entries[index] |= {key: getattr(compiled.estimate, key) for key in ("cycles", "ram_bytes", "flash_bytes")}
        entries[index]["vela_flags"] = list(compiled.flags)
        for kind, content in compiled.files.items():
            entries[index][kind] = f"partition{index}.{suffixes.get(kind, kind)}"
            files[entries[index][kind]] = content
    steps = [parts.get(id(step), step) for step in assembly.steps]
    manifest = cast(Manifest, {**assembly.manifest, "partitions": entries})
    return replace(assembly, steps=steps, manifest=manifest, partition_files=files)

"""Charging cycles, memory and noise to the model's layers."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from ..backend.artefact import Artefact
from ..backend.charging import charged
from ..ir.graph import Origin


def layer_table(partitions: Sequence[tuple[Artefact, Mapping[Origin, float]]]) -> list[dict[str, Any]]:
    """A row for each layer that costs cycles or adds noise. What was folded into a layer counts with it."""
    rows: dict[Origin, dict[str, float]] = defaultdict(lambda: {"cycles": 0, "macs": 0, "noise": 0.0})
    for artefact, noise in partitions:
        for origin, operation in charged(artefact):
            rows[origin]["cycles"] += operation.cycles
            rows[origin]["macs"] += operation.macs
        for origin, share in noise.items():
            rows[origin]["noise"] += share
    return [{**asdict(origin), "layer": origin.layer, **figures} for origin, figures in rows.items()]


def schedule(artefacts: Iterable[Artefact]) -> list[dict[str, Any]]:
    """Vela's operations in the order in which they run."""
    return [
        {"layer": origin.layer, "cycles": operation.cycles, "sram_bytes": operation.sram_bytes}
        for artefact in artefacts
        for origin, operation in charged(artefact)
    ]

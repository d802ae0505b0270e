"""Cycles and noise, summed by PyTorch module."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..extension import registry


@dataclass(frozen=True)
class Cost:
    name: str
    ops: tuple[str, ...]
    source: str
    cycles: int
    macs: int
    limit_cycles: int  # What its MACs would take if every 8-bit multiplier worked in every cycle.
    cycle_share: float
    noise_share: float
    memory_cycles: int  # What its traffic would take if nothing else did, as it is scheduled.

    @property
    def mac_use(self) -> float:
        return self.limit_cycles / self.cycles if self.cycles else 0.0

    @property
    def limit(self) -> str:
        """The higher of the two limits, and which it is."""
        least, kind = max((self.limit_cycles, "MACs"), (min(self.memory_cycles, self.cycles), "memory"))
        return f"{least:,} ({kind})" if least else ""


def macs_per_cycle(report: Mapping[str, Any]) -> int:
    """0 for what is no NPU, or one whose back end is not installed."""
    return next((target.macs for target in registry.installed().targets if target.name == report["target"]), 0)


def deepest(report: Mapping[str, Any]) -> int:
    return max((layer["module"].count(".") + 1 for layer in report["layers"]), default=1)


def by_module(report: Mapping[str, Any], depth: int | None = None) -> list[Cost]:
    """In the order of work, with module paths cut to `depth` parts. A call outside any module stands alone."""
    groups: dict[str, list[Mapping[str, Any]]] = {}
    for layer in report["layers"]:
        name = ".".join(layer["module"].split(".")[:depth]) or layer["layer"]
        groups.setdefault(name or "(between layers)", []).append(layer)
    return _costs(report, groups)


def by_call(report: Mapping[str, Any]) -> list[Cost]:
    groups: dict[str, list[Mapping[str, Any]]] = {}
    for layer in report["layers"]:
        name = ": ".join(dict.fromkeys((layer["layer"], layer["name"])))
        groups.setdefault(name or "(between layers)", []).append(layer)
    return _costs(report, groups)


def _cycles(layer: Mapping[str, Any]) -> int:
    """On both processors."""
    return int(layer["cycles"] + layer["cpu_cycles"])


def _costs(report: Mapping[str, Any], groups: Mapping[str, list[Mapping[str, Any]]]) -> list[Cost]:
    all_cycles, all_noise = sum(map(_cycles, report["layers"])) or 1, sum(x["noise"] for x in report["layers"]) or 1
    limit = macs_per_cycle(report)
    costs = []
    for name, layers in groups.items():
        cycles, macs, noise = sum(map(_cycles, layers)), *(sum(x[key] for x in layers) for key in ("macs", "noise"))
        costliest = sorted(layers, key=_cycles, reverse=True)
        ops = tuple(dict.fromkeys(layer["op"].removeprefix("aten.") for layer in costliest if layer["op"]))
        least = -(-macs // limit) if limit else 0
        shares, moving = (cycles / all_cycles, noise / all_noise), sum(x["memory_cycles"] for x in layers)
        costs.append(Cost(name, ops, costliest[0]["source"], cycles, macs, least, *shares, moving))
    return costs

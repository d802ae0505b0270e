"""What changed between two builds."""

from collections.abc import Mapping
from typing import Any

from ..build import Build
from ..config import recipe
from ..report.method_costs import by_method_and_module


def difference(a: Build, b: Build, depth: int | None = None) -> dict[str, dict[str, list[Any]]]:
    """Each entry is [its value in a, in b], None where a build lacks it. Of all but the totals, only what differs."""
    before, after = _facts(a, depth), _facts(b, depth)
    sections = {}
    for section in before:
        old, new = before[section], after[section]
        pairs = {key: [old.get(key), new.get(key)] for key in old | new}
        sections[section] = {key: pair for key, pair in pairs.items() if section == "totals" or pair[0] != pair[1]}
    by_change = sorted(sections["cycles"].items(), key=lambda entry: -abs((entry[1][0] or 0) - (entry[1][1] or 0)))
    return sections | {"cycles": dict(by_change)}


def _facts(build: Build, depth: int | None) -> dict[str, dict[str, Any]]:
    report = build.report
    totals: dict[str, Any] = {
        key: report[key] for key in ("target", "cycles", "latency_ms", "ram_bytes", "flash_bytes") if key in report
    }
    totals |= {"cpu_cycles": report["cpu_cycles"]} if report.get("cpu_cycles") else {}
    totals |= {key: len(report[key]) for key in ("partitions", "cpu_layers")}
    totals |= {"sqnr_db": report["accuracy"]["sqnr_db"]} if report["accuracy"] else {}
    settings = recipe.stored(build.files.get(recipe.FILE, b"")) | {"versions": report.get("versions", {}), "search": {}}
    ports = {
        name: {role: {port["name"]: port for port in own[role]} for role in ("inputs", "outputs", "state")}
        for name, own in report.get("methods", {"": report}).items()
    }
    return {
        "totals": totals,
        "settings": _flat(settings),
        "ports": _flat(ports.get("", ports)),
        "cpu_layers": {f"{layer['layer']} ({layer['op']})": layer["reason"] for layer in report["cpu_layers"]},
        "cycles": {cost.name: cost.cycles for cost in by_method_and_module(report, depth) if cost.cycles},
    }


def _flat(tables: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tables.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat

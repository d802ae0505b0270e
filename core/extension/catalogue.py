"""What the installed plugins say of each target and operator, without importing torch."""

from typing import Any

from ..config.targets import EXTENSIONS, PROFILES, TOSA_0_80, Target
from ..ir.dtypes import DType
from .records.operators import Rewrite, SupportCheck, Visitor
from .registry import Registry, packet


def describe(registry: Registry, target: Target) -> dict[str, object]:
    """What `list-targets` shows of a target."""
    quantises = "always" if target.quantised else "with --quantize" if "INT" in target.features else "never"
    return {
        "name": target.name,
        "macs": target.macs or None,
        "features": [feature for feature in (*PROFILES, *EXTENSIONS) if feature in target.features],
        "quantises": quantises,
        "output": registry.backend(target).output,
    }


def _usual(registry: Registry) -> list[Target]:
    """TOSA 0.80 lowers as 1.0 does."""
    return [target for target in registry.targets if target.typical and target.family != TOSA_0_80]


def operators(registry: Registry, target: Target | None = None) -> list[dict[str, Any]]:
    """One entry for each PyTorch operator, with its types and limits on one target or on the usual ones."""
    entries: dict[str, dict[str, Any]] = {}
    for chosen in [target] if target else _usual(registry):
        for record in (*registry.of_kind(Visitor, chosen), *registry.of_kind(Rewrite, chosen)):
            for op in (op for op in record.ops if not op.startswith("tosa.")):
                owner = registry.owner(record)
                entry = entries.setdefault(packet(op), {"op": packet(op), "plugin": owner, "targets": {}})
                if isinstance(record, Visitor) and record.overrides:
                    entry["plugin"] = owner
                if chosen.name not in entry["targets"]:
                    entry["targets"][chosen.name] = {"types": [], "limits": registry.limits(packet(op), chosen)}
                support = entry["targets"][chosen.name]
                if isinstance(record, Visitor) and record is registry.visitor(op, chosen):
                    support["types"] = list(dict.fromkeys([*support["types"], *_types(record, chosen)]))
    return [entries[op] for op in sorted(entries)]


def imported_operators(registry: Registry) -> list[dict[str, Any]]:
    """One entry for each operator of a model file. Its limits are those of the PyTorch operators that it becomes."""
    owners = {(each.name, op): registry.owner(each) for each in registry.importers for op in each.built_in}
    owners |= {(each.importer, op): registry.owner(each) for each in registry.translating for op in each.ops}
    return [
        {"op": f"{importer.lower()}.{op}", "plugin": owner, "importer": importer, "targets": {}}
        for (importer, op), owner in sorted(owners.items())
    ]


def tosa_limits(registry: Registry, target: Target | None = None) -> list[tuple[str, str, str]]:
    """The limits that hold whichever PyTorch operator leads to a TOSA one: operators, targets, and the sentence."""
    names: dict[tuple[str, str], list[str]] = {}
    for chosen in [target] if target else _usual(registry):
        for check in registry.of_kind(SupportCheck, chosen):
            if ops := ", ".join(op for op in check.ops if op.startswith("tosa.")):
                names.setdefault((ops, check.limit), []).append(chosen.name)
    return [(ops, ", ".join(names[ops, limit]), limit) for ops, limit in sorted(names)]


def _types(visitor: Visitor, target: Target) -> list[str]:
    def name(dtype: DType) -> str | None:
        if dtype.is_float and target.quantised:
            return "quantised float"
        if dtype.is_float:
            return str(dtype) if dtype is not DType.BF16 or "bf16" in target.features else None
        return str(dtype) if "INT" in target.features or dtype in (DType.INT32, DType.BOOL) else None

    return [text for text in map(name, visitor.types) if text]

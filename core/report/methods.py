"""The report of a whole build, from those of its methods."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, cast

from ..artifact.schema import FORMAT, Costs, Report, Verification
from ..runtime.execution import stored_partitions
from ..runtime.verification import digest

_ALIKE = ("name", "target", "cpu", "quantised", "versions", "estimator", "board", "system", "preprocessing", "search")


def joined(methods: Mapping[str, Report], costs: Costs, files: Mapping[str, bytes]) -> Report:
    reports = {name: cast(dict[str, Any], report) for name, report in methods.items()}
    each = list(reports.values())
    report = {
        "format": FORMAT,
        **{key: each[0][key] for key in _ALIKE if key in each[0]},
        "state": list({port["model_name"]: port for own in each for port in own["state"]}.values()),
        "partitions": [partition for own in each for partition in own["partitions"]],
        **{key: sorted({word for own in each for word in own[key]}) for key in ("profiles", "extensions")},
        "operators": sum(own["operators"] for own in each),
        "cpu_ops": dict(sum((Counter(own["cpu_ops"]) for own in each), Counter[str]())),
        "cpu_layers": [x | {"layer": f"{name}: {x['layer']}"} for name in reports for x in reports[name]["cpu_layers"]],
        **costs,
        "accuracy": min((own["accuracy"] for own in each), key=lambda accuracy: accuracy["sqnr_db"]),
        "verification": None,
        "notices": _notices(reports),
        "seconds": each[-1]["seconds"],
        "methods": reports,
        "emitted": {},
        "files": [],
    }
    whole = cast(Report, report)
    if records := [own["verification"] for own in each if own["verification"] and own["partitions"]]:
        whole["verification"] = _verification(records, digest(stored_partitions(whole, files)))
    return whole


def _verification(records: Sequence[Verification], of_all: str) -> Verification:
    return {
        "verified": all(record["verified"] for record in records),
        "samples": min(record["samples"] for record in records),
        "noise_samples": min(record["noise_samples"] for record in records),
        "repairs": [repair for record in records for repair in record["repairs"]],
        "digest": of_all,
    }


def _notices(reports: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """One that all methods have is given once."""
    notices = (
        text if all(text in other["notices"] for other in reports.values()) else f"{text} (in the method {name})"
        for name, own in reports.items()
        for text in own["notices"]
    )
    return list(dict.fromkeys(notices))

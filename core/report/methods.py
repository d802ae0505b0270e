"""The report and the files of a whole build, from those of its methods."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, cast

from ..artifact.assemble import Assembly
from ..artifact.firmware.names import identifier
from ..artifact.manifest import CONSTANTS
from ..artifact.resources import table_bytes
from ..artifact.schema import FORMAT, AsMethod, Costs, Report, Verification
from ..build import Build, backend_of, built_by
from ..config import recipe
from ..errors import ArmpipeError
from ..extension.records.formats import NpuStep
from ..extension.request import Request
from ..runtime.execution import stored_partitions
from ..runtime.verification import digest
from .summary import size

_ALIKE = ("name", "target", "cpu", "quantised", "versions", "estimator", "board", "preprocessing")


def as_method(build: Build, about: AsMethod) -> Build:
    return built_by(backend_of(build), cast(Report, {**build.report, **about}), build.files)


def joined(builds: Mapping[str, Build], assemblies: Mapping[str, Assembly], request: Request) -> Build:
    reports = {name: cast(dict[str, Any], build.report) for name, build in builds.items()}
    each, files = list(reports.values()), _files(builds, assemblies, request)
    costs = _costs(list(assemblies.values()))
    _require_fit(costs, request)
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
        "notices": _notices(reports, request, costs),
        "seconds": each[-1]["seconds"],
        "methods": reports,
        "emitted": {},
        "files": [],
    }
    whole = cast(Report, report)
    if records := [own["verification"] for own in each if own["verification"] and own["partitions"]]:
        whole["verification"] = _verification(records, digest(stored_partitions(whole, files)))
    return built_by(request.backend, whole, files)


def _files(builds: Mapping[str, Build], assemblies: Mapping[str, Assembly], request: Request) -> dict[str, bytes]:
    common, files = {recipe.FILE, *(request.board.files if request.board else ())}, dict[str, bytes]()
    for name, build in builds.items():
        named, stem = common | assemblies[name].partition_files.keys(), identifier(name)
        files |= {file if file in named else f"{stem}.{file}": content for file, content in build.files.items()}
        if CONSTANTS in build.files:
            build.report["constants"] = f"{stem}.{CONSTANTS}"
        for repair in (build.report["verification"] or {"repairs": []})["repairs"]:
            old, repair["tosa"] = repair["tosa"], f"{stem}.{repair['tosa']}"
            build.report["notices"] = [text.replace(old, repair["tosa"]) for text in build.report["notices"]]
    return files


def _costs(assemblies: Sequence[Assembly]) -> Costs:
    """The cycles are those of one call of each method."""
    if not all(assembly.costs for assembly in assemblies):
        return {}
    each = [assembly.costs for assembly in assemblies]
    costs: Costs = {
        "cycles": sum(own["cycles"] for own in each),
        "cpu_cycles": sum(own["cpu_cycles"] for own in each),
        "ram_bytes": max(own["ram_bytes"] for own in each),
        "flash_bytes": sum(own["flash_bytes"] for own in each),
        "cpu_flash_bytes": 0,
    }
    if schedules := [assembly.schedule for assembly in assemblies if assembly.schedule]:
        jobs = [task.step for schedule in schedules for task in schedule.tasks if isinstance(task.step, NpuStep)]
        stored = {content for job in jobs for content in (job.commands, job.weights)}
        costs["ram_bytes"] = max(x.arena_bytes for x in schedules) + max(x.cache_bytes for x in schedules)
        costs["cpu_flash_bytes"] = table_bytes(*schedules)
        costs["flash_bytes"] = sum(map(len, stored)) + costs["cpu_flash_bytes"]
    return costs


def _require_fit(costs: Costs, request: Request) -> None:
    needs = {"RAM": costs.get("ram_bytes", 0), "flash": costs.get("flash_bytes", 0)}
    for (memory, needed), budget in zip(needs.items(), request.recipe.options.budgets(), strict=True):
        if needed > budget:
            raise ArmpipeError(
                f"each method fits alone, but together they need {needed:,} bytes of {memory}, over the budget of "
                f"{size(math.floor(budget))}; leave one out with --method, or make their layers or their state smaller"
            )


def _verification(records: Sequence[Verification], of_all: str) -> Verification:
    return {
        "verified": all(record["verified"] for record in records),
        "samples": min(record["samples"] for record in records),
        "noise_samples": min(record["noise_samples"] for record in records),
        "repairs": [repair for record in records for repair in record["repairs"]],
        "digest": of_all,
    }


def _notices(reports: Mapping[str, Mapping[str, Any]], request: Request, costs: Costs) -> list[str]:
    """One that all methods have is given once. Those on size are for the whole."""
    review = request.board.review if request.board else None

    def on_size(own: Mapping[str, Any]) -> list[str]:
        return list(review(own.get("ram_bytes", 0), own.get("flash_bytes", 0))) if review else []

    notices = (
        text if all(text in other["notices"] for other in reports.values()) else f"{text} (in the method {name})"
        for name, own in reports.items()
        for text in own["notices"]
        if text not in on_size(own)
    )
    return [*dict.fromkeys(notices), *on_size(costs)]

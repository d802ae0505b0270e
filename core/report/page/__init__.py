"""report.html. It holds no timing, so that builds repeat byte for byte."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import jinja2

from ...artifact.firmware.feeding import about
from ...artifact.firmware.names import identifier
from ...artifact.manifest import system_of
from ...ir.ports import Port
from .. import costs
from ..summary import checked_on, estimate, milliseconds, size, verification

FILE = "report.html"
UNRENDERABLE = jinja2.TemplateError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError
_OPENING_ROWS = 40  # The page opens at the deepest level that has no more.
_NOISIEST = 10


@cache
def _template(name: str = "page") -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "size": size,
        "milliseconds": milliseconds,
        "estimate": estimate,
        "checked_on": checked_on,
        "grouped": "{:,}".format,
        "percent": "{:.1%}".format,
        "nbytes": lambda port: Port.from_json(port).nbytes,
    }
    return environment.get_template(f"{name}.html.jinja")


def pages(report: Mapping[str, Any]) -> dict[str, bytes]:
    """Of several methods, each has a page of its own, to which the build's leads."""
    if "methods" not in report:
        return {FILE: page(report)}
    files = {name: f"{identifier(name)}.{FILE}" for name in report["methods"]}
    own = {files[name]: page(each | {"name": f"{report['name']}: {name}"}) for name, each in report["methods"].items()}
    text = _template("methods").render(report=report, files=files, stream=verification(report))
    return own | {FILE: text.encode(errors="replace")}


def page(report: Mapping[str, Any]) -> bytes:
    modules = [costs.by_module(report, depth) for depth in range(1, costs.deepest(report) + 1)]
    levels = [*modules, costs.by_call(report)]
    rows: dict[costs.Cost, list[int]] = {}  # A row that is the same at several levels is written once.
    for level, level_costs in enumerate(levels):
        for cost in level_costs:
            rows.setdefault(cost, []).append(level)
    noisy = [cost for cost in modules[-1] if cost.noise_share]
    text = _template().render(
        report=report,
        system=system_of(report),
        about=about(report),
        evaluation=report.get("evaluation"),
        stream=verification(report),
        macs_per_cycle=costs.macs_per_cycle(report),
        rows=sorted(rows.items(), key=lambda row: (-row[0].cycles, -row[0].noise_share)),
        longest=[max((max(cost.cycles, cost.limit_cycles) for cost in level), default=0) for level in levels],
        opening=max((index for index, level in enumerate(modules) if len(level) <= _OPENING_ROWS), default=0),
        noisiest=sorted(noisy, key=lambda cost: -cost.noise_share)[:_NOISIEST],
    )
    return text.encode(errors="replace")

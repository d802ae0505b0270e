"""armpipe explain and armpipe diff"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from ..build import Build
from ..report.method_costs import by_method_and_module
from ..report.summary import summary
from ..runtime.methods import chosen
from .console import AsJson, print_json, print_table, results
from .difference import difference
from .methods import Method

Folder = Annotated[Path, typer.Argument(help="A build folder.")]
Top = Annotated[int, typer.Option(min=1, help="How many modules to list.")]
Depth = Annotated[int | None, typer.Option(min=1, help="Sum over module paths cut to this many parts.")]


def explain_command(
    build: Folder, method: Method = None, top: Top = 10, depth: Depth = None, as_json: AsJson = False
) -> None:
    """Show the modules that cost most cycles, and those that add most noise.

    Example: armpipe explain out --depth 2
    """
    report = Build.load(build).report
    report = chosen(report, method) if method else report
    costs = by_method_and_module(report, depth)
    slowest = sorted((cost for cost in costs if cost.cycles), key=lambda cost: -cost.cycles)[:top]
    noisiest = sorted((cost for cost in costs if cost.noise_share), key=lambda cost: -cost.noise_share)[:top]
    if as_json:
        print_json({"cycles": list(map(asdict, slowest)), "noise": list(map(asdict, noisiest))})
        return
    results().print(summary(report))
    if slowest:
        results().print()
        rows = [
            (
                f"{c.cycles:,}",
                f"{c.cycle_share:.1%}",
                f"{c.mac_use:.1%}" * bool(c.macs),
                c.limit,
                c.name,
                " ".join(c.ops[:4]),
            )
            for c in slowest
        ]
        print_table(("cycles", "share", "MAC use", "limit", "module", "operators"), rows, numbers=4)
    if noisiest:
        results().print()
        noise = [(f"{cost.noise_share:.1%}", cost.name, " ".join(cost.ops[:4])) for cost in noisiest]
        print_table(("noise", "module", "operators"), noise, numbers=1)


def diff_command(a: Folder, b: Folder, top: Top = 10, depth: Depth = None, as_json: AsJson = False) -> None:
    """Compare two builds: totals, settings, ports, layers on the CPU, and cycles by module.

    Example: armpipe diff out-int8 out-int16
    """
    sections = difference(Build.load(a), Build.load(b), depth)
    if as_json:
        print_json(sections)
        return
    rows = []
    for section, pairs in sections.items():
        listed = list(pairs.items())[: top if section == "cycles" else None]
        if section == "cpu_layers":
            listed = [(key, ["CPU" if reason else None for reason in pair]) for key, pair in listed]
        if listed:
            rows.append((section.replace("cpu_layers", "on the CPU"), "", "", ""))
        rows += [(f"  {key}", _shown(old), _shown(new), _change(key, old, new)) for key, (old, new) in listed]
        if len(pairs) > len(listed):
            rows.append((f"  and {len(pairs) - len(listed)} more", "", "", ""))
    print_table(("", str(a), str(b), "change"), rows)


def _shown(value: Any) -> str:
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    return "-" if value is None else f"{value:.7g}" if isinstance(value, float) else str(value)


def _change(key: str, old: Any, new: Any) -> str:
    if old == new or not {type(old), type(new)} <= {int, float}:
        return ""
    is_level = old <= 0 or key.endswith(("_db", "zero_point"))
    return f"{new - old:+,.6g}" if is_level else f"{new / old - 1:+.1%}"

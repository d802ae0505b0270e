"""The commands that say what armpipe can do."""

from typing import Annotated

import typer
from rich.table import Table

from ..config import targets
from ..extension import catalogue, registry
from .console import AsJson, print_json, results, target_names, warn


def list_ops(
    target: Annotated[
        str | None, typer.Option("--target", "-t", help="Show this target alone.", autocompletion=target_names)
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the operators, with their plugins, types and limits.

    Example: armpipe list-ops --target ethos-u55-128
    """
    plugins = registry.installed()
    warn(f"the plugin {name} is broken and was left out: {cause}" for name, cause in plugins.broken.items())
    chosen = plugins.target(target) if target else None
    entries, imported = catalogue.operators(plugins, chosen), catalogue.imported_operators(plugins)
    if as_json:
        print_json([*entries, *imported])
        return
    lines = []
    for entry in entries:
        lines.append(f"{entry['op']}  (plugin {entry['plugin']})")
        alike: dict[str, list[str]] = {}
        for name, support in entry["targets"].items():
            text = " ".join([f"{', '.join(support['types']) or 'by rewriting'}.", *support["limits"]])
            alike.setdefault(text, []).append(name)
        lines += [f"    {', '.join(names)}: {text}" for text, names in alike.items()]
    lines += ["", "Operators of model files, which are translated to those above:"] * bool(imported)
    lines += [f"{entry['op']}  (plugin {entry['plugin']})" for entry in imported]
    if limits := catalogue.tosa_limits(plugins, chosen):
        lines += ["", "Limits on the TOSA that any operator is lowered to:"]
        lines += [f"{ops}\n    {names}: {limit}" for ops, names, limit in limits]
    results().print("\n".join(lines))


def list_targets(as_json: AsJson = False) -> None:
    """List the targets: the NPUs with their MAC counts, the TOSA profiles, and VGF.

    Example: armpipe list-targets
    """
    plugins = registry.installed()
    warn(f"the plugin {name} is broken and was left out: {cause}" for name, cause in plugins.broken.items())
    entries = [catalogue.describe(plugins, target) for target in plugins.targets]
    if as_json:
        print_json(entries)
        return
    table = Table("target", "MACs", "quantises", "output", box=None, pad_edge=False)
    for entry in entries:
        table.add_row(*(str(entry[key] or "") for key in ("name", "macs", "quantises", "output")))
    results().print(table)
    results().print("".join(f"\n{note}." for note in targets.extension_notes(plugins.targets)))

"""The commands that say what armpipe can do."""

import json
from typing import Annotated

import typer

from .. import catalogue, registry, targets
from .console import diagnostics, results


def list_ops(
    target: Annotated[str | None, typer.Option("--target", "-t", help="Show this target alone.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """List the operators, with their plugins, types and limits.

    Example: armpipe list-ops --target ethos-u55-128
    """
    plugins = registry.installed()
    for name, cause in plugins.broken.items():
        diagnostics().print(f"warning: the plugin {name} is broken and was left out: {cause}", style="yellow")
    entries = catalogue.operators(plugins, targets.parse(target) if target else None)
    if as_json:
        print(json.dumps(entries, indent=1))
        return
    lines = []
    for entry in entries:
        lines.append(f"{entry['op']}  (plugin {entry['plugin']})")
        alike: dict[str, list[str]] = {}
        for name, support in entry["targets"].items():
            text = "; ".join([", ".join(support["types"]) or "by rewriting", *support["limits"]])
            alike.setdefault(text, []).append(name)
        lines += [f"    {', '.join(names)}: {text}" for text, names in alike.items()]
    results().print("\n".join(lines))

"""The commands for plugin authors."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from ..errors import ArmpipeError
from ..extension import registry
from .console import AsJson, Quiet, print_json, print_table, progress, results, target_names


def plugins_command(as_json: AsJson = False) -> None:
    """List the installed plugins, with their distributions, versions and hooks, and why any is left out.

    Example: armpipe plugins --json
    """
    plugins = registry.installed()
    entries: list[dict[str, Any]] = []
    for name, distribution in plugins.distributions.items():
        given = plugins.given.get(name, [])
        counts = {hook: sum(isinstance(record, kind) for record in given) for hook, kind in registry.HOOKS.items()}
        entries.append(
            {
                "name": name,
                "distribution": distribution.name,
                "version": distribution.version,
                "hooks": [hook for hook, count in counts.items() if count],
                "problem": plugins.broken.get(name),
            }
        )
    if as_json:
        print_json(entries)
        return
    rows = []
    for entry in entries:
        hooks = ", ".join(hook.removeprefix("armpipe_") for hook in entry["hooks"])
        state = f"LEFT OUT: {entry['problem']}" if entry["problem"] else hooks
        rows.append((entry["name"], entry["distribution"], entry["version"], state))
    print_table(("plugin", "distribution", "version", "hooks"), rows)


def new_plugin_command(
    name: Annotated[Path, typer.Argument(help="The new folder. Its name is the plugin's and the package's.")],
    op: Annotated[str, typer.Option(help="Such as aten.lgamma, or mylib.warp for a custom operator.")],
    imports: Annotated[str, typer.Option(metavar="MODULE", help="The module that defines a custom operator.")] = "",
    as_json: AsJson = False,
    quiet: Quiet = False,
) -> None:
    """Write a plugin for one operator, as a package with tests.

    Example: armpipe new-plugin snake --op audio.snake
    """
    with progress(quiet):
        from .scaffold import write_plugin

        paths = write_plugin(name, op, imports)
    if as_json:
        print_json(list(map(str, paths)))
    elif not quiet:
        folder = shlex.quote(str(name) if name.is_absolute() else f"./{name}")
        steps = [f"pip install -e {folder}", f"armpipe check-plugin {name.name}"]
        results().print("\n  ".join(["wrote", *map(str, paths)]) + "\n  ".join(["\nnext", *steps]))


def check_plugin_command(
    name: Annotated[str, typer.Argument(help="An installed plugin.")],
    examples: Annotated[Path | None, typer.Option(help="A Python file with EXAMPLES. Default: the plugin's.")] = None,
    target: Annotated[
        list[str] | None, typer.Option("--target", "-t", help="Check on these alone.", autocompletion=target_names)
    ] = None,
    vary: Annotated[bool, typer.Option(help="Also try other types, ranks and arguments.")] = True,
    as_json: AsJson = False,
    quiet: Quiet = False,
) -> None:
    """Check a plugin against PyTorch, the TOSA validator and Vela, on each target that it claims.

    Example: armpipe check-plugin snake
    """
    with progress(quiet):
        from ..testing import checking
        from ..testing import examples as sources

        outcomes = checking.check(name, sources.in_file(examples) if examples else None, target, vary)
    failed = [outcome for outcome in outcomes if outcome.status == checking.FAILED]
    if as_json:
        print_json(list(map(asdict, outcomes)))
    elif listed := failed if quiet else outcomes:
        print_table(("", "target", "call", ""), ((o.status, o.target, o.call, o.detail) for o in listed))
    if not (failed or as_json or quiet):
        declined = sum(outcome.status == checking.DECLINED for outcome in outcomes)
        results().print(
            f"\nthe plugin {name} passes: {len(outcomes) - declined} calls are right, and {declined} declined"
        )
    if failed:
        raise ArmpipeError(f"the plugin {name} fails {len(failed)} of {len(outcomes)} checks")

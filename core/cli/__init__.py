"""The command line. Nothing here imports torch until a model is loaded."""

import sys
from typing import Annotated

import typer

from .. import __version__
from ..errors import ArmpipeError
from . import compiling, emitting, listing, running
from .console import diagnostics

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)
app.command("compile")(compiling.compile_command)
app.command("run")(running.run_command)
app.command("emit")(emitting.emit_command)
app.command("list-ops")(listing.list_ops)
app.command("list-targets")(listing.list_targets)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"armpipe {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Compile PyTorch models for Arm's Ethos-U NPUs."""


def main() -> None:
    try:
        app()
    except ArmpipeError as error:
        diagnostics().print(f"error: {error}", style="red")
        sys.exit(1)

"""The command line. Nothing here imports torch until a model is loaded."""

import atexit
import gc
import sys
import traceback
from typing import Annotated

import typer

from .. import __version__
from ..errors import ArmpipeError
from . import (
    boards,
    compiling,
    emitting,
    evaluating,
    explaining,
    extending,
    listing,
    measuring,
    running,
    simulating,
    verifying,
)
from .console import diagnostics

_REFUSED, _BUG, _SYSTEM, _INTERRUPTED = 1, 3, 4, 130  # Typer gives 2 for a mistake in the command line.
_TRACEBACK = "--traceback"
_OBJECTS_BETWEEN_COLLECTIONS = 200_000

app = typer.Typer(
    no_args_is_help=True, pretty_exceptions_enable=False, context_settings={"help_option_names": ["--help", "-h"]}
)
app.command("check")(compiling.check_command)
app.command("compile")(compiling.compile_command)
app.command("run")(running.run_command)
app.command("eval")(evaluating.eval_command)
app.command("verify")(verifying.verify_command)
app.command("emit")(emitting.emit_command)
app.command("simulate")(simulating.simulate_command)
app.command("measure")(measuring.measure_command)
app.command("explain")(explaining.explain_command)
app.command("diff")(explaining.diff_command)
app.command("list-ops")(listing.list_ops)
app.command("list-targets")(listing.list_targets)
app.command("list-boards")(boards.list_boards)
app.command("plugins")(extending.plugins_command)
app.command("new-plugin")(extending.new_plugin_command)
app.command("check-plugin")(extending.check_plugin_command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"armpipe {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
    show_traceback: Annotated[bool, typer.Option(_TRACEBACK, help="With any command: show where it failed.")] = False,
) -> None:
    """Compile PyTorch models for Arm's Ethos-U NPUs.

    Example: armpipe compile model.pt2 --target ethos-u85-256 --calibration samples.npz -o out
    """


def main() -> None:
    # Importing torch makes a million objects that last. Searching them for cycles takes a second, and another at exit.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    try:
        app([word for word in sys.argv[1:] if word != _TRACEBACK], prog_name="armpipe")
    except BaseException as error:
        if isinstance(error, SystemExit) and error.code != _INTERRUPTED:
            raise
        if _TRACEBACK in sys.argv:
            traceback.print_exc()
        code, message = _ending(error)
        diagnostics().print("\n".join([f"error: {message}", *getattr(error, "__notes__", ())]), style="red")
        sys.exit(code)


def _ending(error: BaseException) -> tuple[int, str]:
    first_line = str(error).strip().partition("\n")[0]
    if isinstance(error, KeyboardInterrupt | SystemExit):  # Typer turns Ctrl-C into an exit.
        return _INTERRUPTED, "interrupted"
    if isinstance(error, ArmpipeError):
        return _REFUSED, str(error)
    if isinstance(error, MemoryError) or "can't allocate memory" in first_line:  # Torch's is a RuntimeError.
        return _SYSTEM, "out of memory; try fewer calibration samples, or a smaller input"
    if isinstance(error, OSError):
        return _SYSTEM, ": ".join(map(str, filter(None, (error.filename, error.strerror or first_line))))
    return _BUG, f"a bug in armpipe: {type(error).__name__}: {first_line}. Please report it, with {_TRACEBACK}"

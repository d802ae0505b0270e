"""armpipe emit"""

from pathlib import Path
from typing import Annotated

import typer

from ..artifact import folder
from ..build import Build
from ..errors import ArmpipeError
from ..extension.format_names import check_formats
from ..report.summary import requirements
from .console import AsJson, Quiet, diagnostics, print_json, results


def emit_command(
    build: Annotated[Path, typer.Argument(help="A build folder, which gets the files.")],
    formats: Annotated[list[str], typer.Option("--format", "-f", help="Such as c, tflite or pte; or several: c,pte.")],
    name: Annotated[str | None, typer.Option(help="What firmware calls the model, if not as before.")] = None,
    as_json: AsJson = False,
    quiet: Quiet = False,
) -> None:
    """Add the files that firmware links to a finished build.

    Example: armpipe emit out --format c,tflite,pte
    """
    chosen = check_formats(formats)
    if not chosen:
        raise ArmpipeError("--format names no format; give one such as c")
    with folder.locked(build):
        emitted = Build.load(build).emit(list(chosen), name=name)
        emitted.save(build)
    paths = [str(build / file) for key in chosen for file in emitted.report["emitted"][key]]
    if not quiet and (lines := requirements(emitted.report, chosen)):
        diagnostics().print("\n".join(lines))  # Scripts read the paths from standard output.
    if as_json:
        print_json(paths)
    elif not quiet:
        results().print("\n".join(paths))

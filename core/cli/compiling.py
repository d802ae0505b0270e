"""armpipe compile"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from .. import targets
from ..build import folder
from ..build.summary import summary
from ..options import Options
from ..progress import Progress
from .console import diagnostics, results

_LONG_SECONDS = 10.0


def compile_command(
    model: Annotated[Path, typer.Argument(help="A .pt2 file from torch.export.save.")],
    target: Annotated[str, typer.Option("--target", "-t", help="Such as ethos-u85-256 or TOSA-1.0+FP.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The build folder. An earlier build is replaced.")],
    calibration: Annotated[Path | None, typer.Option(help="Sample inputs: an .npz or .npy file, or a folder.")] = None,
    random_calibration: Annotated[bool, typer.Option("--random-calibration", help="Calibrate on noise.")] = False,
    quantize: Annotated[bool, typer.Option("--quantize", help="Quantise for a target that has floats too.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Fail if a layer would stay on the CPU.")] = False,
) -> None:
    """Compile a model.

    Example: armpipe compile model.pt2 --target ethos-u85-256 --calibration samples.npz -o out
    """
    targets.parse(target, quantize)  # Mistakes that need no torch to be found are reported at once.
    folder.check_replaceable(output)
    options = Options(quantize=quantize, strict=strict, random_calibration=random_calibration)
    with _progress() as progress:
        from ..pipeline import compile_model

        build = compile_model(model, None, target, calibration, options, progress)
    build.save(output)
    for notice in build.report["notices"]:
        diagnostics().print(f"warning: {notice}", style="yellow")
    results().print(summary(build.report))


@contextmanager
def _progress() -> Iterator[Progress]:
    """A spinner on a terminal. In a log, a line for each stage once the work has grown long."""
    console, began = diagnostics(), time.monotonic()
    if console.is_terminal:
        with console.status("starting") as status:
            yield Progress(status.update)
        return
    shown: set[str] = set()

    def show(doing: str) -> None:
        if time.monotonic() - began > _LONG_SECONDS and doing not in shown:
            shown.add(doing)
            console.print(f"{doing} ...")

    yield Progress(show)

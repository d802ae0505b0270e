"""armpipe run"""

import os
from pathlib import Path
from typing import Annotated

import typer

from ..build.result import Build
from ..errors import ArmpipeError
from ..frontend.samples import npz_bytes


def run_command(
    build: Annotated[Path, typer.Argument(help="A build folder.")],
    inputs: Annotated[Path, typer.Option(help="Samples, in any form that --calibration takes.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .npz file for the outputs.")],
) -> None:
    """Run a build on Arm's reference model, with the float model's own types and shapes.

    Example: armpipe run out --inputs x.npz -o y.npz
    """
    loaded = Build.load(build)
    names = [port["model_name"] for port in loaded.report["outputs"]]
    content = npz_bytes(dict(zip(names, loaded.run(inputs), strict=True)))
    partial = output.with_name(f".{output.name}.{os.getpid()}")
    try:
        partial.write_bytes(content)
        partial.replace(output)
    except OSError as error:
        raise ArmpipeError(f"cannot write {output}: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)

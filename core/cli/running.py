"""armpipe run"""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from ..artifact.manifest import model_outputs
from ..build import Build
from ..data.samples import Preprocessing, npz_bytes
from ..errors import ArmpipeError
from ..runtime.methods import chosen
from .console import AsJson, Quiet, print_json, results
from .methods import Method
from .preprocessing import with_preprocessing

Stream = Annotated[bool, typer.Option("--stream", help="Execute the command stream in place of the TOSA.")]
Reference = Annotated[bool, typer.Option("--reference", help="Use Arm's reference model: the same bits, but slower.")]


@with_preprocessing
def run_command(
    build: Annotated[Path, typer.Argument(help="A build folder.")],
    inputs: Annotated[Path, typer.Option(help="Samples, in any form that --calibration takes.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .npz file for the outputs.")],
    method: Method = None,
    stream: Stream = False,
    reference: Reference = False,
    as_json: AsJson = False,
    quiet: Quiet = False,
    **stated: Any,
) -> None:
    """Run a build on the host, with the float model's own types and shapes.

    Example: armpipe run out --inputs x.npz -o y.npz
    """
    if output.is_dir():
        raise ArmpipeError(f"{output} is a folder; give --output a file, such as {output / 'y.npz'}")
    loaded = Build.load(build)
    names = [port["model_name"] for port in model_outputs(chosen(loaded.report, method))]
    outputs = loaded.run(
        inputs, method=method, stream=stream, reference=reference, **Preprocessing.among(stated).to_json()
    )
    arrays = dict(zip(names, outputs, strict=True))
    partial = output.parent / f".{output.name}.{os.getpid()}"
    try:
        partial.write_bytes(npz_bytes(arrays))
        partial.replace(output)
    except OSError as error:
        raise ArmpipeError(f"cannot write {output}: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)
    written = [{"name": name, "dtype": str(array.dtype), "shape": list(array.shape)} for name, array in arrays.items()]
    if as_json:
        print_json(written)
    elif not quiet:
        results().print(f"{output}: {', '.join('{name} {dtype}{shape}'.format_map(entry) for entry in written)}")

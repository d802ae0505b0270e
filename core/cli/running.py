"""armpipe run"""

import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from ..artifact.folder import read_report
from ..artifact.manifest import model_outputs
from ..build import Build
from ..data.samples import Preprocessing, npz_bytes
from ..errors import ArmpipeError
from ..runtime.clipping import ClippingWarning
from ..runtime.methods import chosen
from .console import AsJson, Quiet, print_json, results, warn
from .methods import Method
from .preprocessing import with_preprocessing

Stream = Annotated[bool, typer.Option("--stream", help="Execute the command stream in place of the TOSA.")]
Reference = Annotated[bool, typer.Option("--reference", help="Use Arm's reference model: the same bits, but slower.")]


@with_preprocessing
def run_command(
    build: Annotated[Path, typer.Argument(help="A build folder.")],
    inputs: Annotated[Path, typer.Option(help="Samples, in any form that --calibration takes.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .npz file for the outputs, or .npy for one.")],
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
    _require_free(output, inputs)
    loaded = Build.load(build)
    names = [port["model_name"] for port in model_outputs(chosen(loaded.report, method))]
    if (is_bare := output.suffix.lower() == ".npy") and len(names) > 1:
        raise ArmpipeError(f"a .npy file holds one array, and the model gives {len(names)}; give --output a .npz file")
    with warnings.catch_warnings(record=True, action="always", category=ClippingWarning) as caught:
        how = Preprocessing.among(stated).to_json()
        outputs = loaded.run(inputs, method=method, stream=stream, reference=reference, **how)
    warn(str(each.message) for each in caught or () if each.category is ClippingWarning)
    arrays = dict(zip(names, outputs, strict=True))
    partial = output.parent / f".{output.name}.{os.getpid()}"
    try:
        with partial.open("wb") as file:
            if is_bare:
                np.save(file, outputs[0], allow_pickle=False)
            else:
                file.write(npz_bytes(arrays))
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


def _require_free(output: Path, inputs: Path) -> None:
    """The outputs may replace earlier outputs, but not the samples, a part of a build, or a file of another kind."""
    if output.is_dir():
        raise ArmpipeError(f"{output} is a folder; give --output a file, such as {output / 'y.npz'}")
    if output.suffix.lower() not in (".npz", ".npy") and (output.suffix or output.exists()):
        raise ArmpipeError(f"the outputs are NumPy arrays; give --output a .npz or .npy file, not {output}")
    real = output.resolve()
    if inputs.exists() and output.exists() and output.samefile(inputs):
        raise ArmpipeError(f"{output} holds the inputs; give --output another file")
    if inputs.resolve() in real.parents:
        raise ArmpipeError(f"{output} would be taken for one of the samples in {inputs}; give --output another place")
    owned: list[Path] = []
    with suppress(ArmpipeError):  # Most folders hold no build.
        owned = [real.parent / name for name in read_report(real.parent)["files"]]
    if output.exists() and any(path.exists() and output.samefile(path) for path in owned):
        raise ArmpipeError(f"{output} is a part of the build in {output.parent}; give --output another file")

"""armpipe verify"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from ..build import Build, backend_of, samples_for
from ..data.samples import Preprocessing
from ..runtime.methods import methods_of, sources_by_method
from ..runtime.stored import is_as_verified, require_right, require_stream, verify_build
from .console import AsJson, Quiet, print_json, progress, results, warn
from .methods import data_of
from .preprocessing import with_preprocessing


@with_preprocessing
def verify_command(
    build: Annotated[Path, typer.Argument(help="A build folder.")],
    inputs: Annotated[
        list[str] | None,
        typer.Option(help="Samples to try beside noise, as for --calibration.", metavar="[METHOD=]PATH"),
    ] = None,
    as_json: AsJson = False,
    quiet: Quiet = False,
    **stated: Any,
) -> None:
    """Execute a build's command streams, and check that they give the bits of their TOSA.

    Example: armpipe verify out --inputs x.npz
    """
    loaded = Build.load(build)
    require_stream(loaded.report, backend_of(loaded))
    methods, given = methods_of(loaded.report), data_of(inputs, "--inputs")
    sources = sources_by_method(given, methods) if given else {}
    data = {name: samples_for(methods[name], source, Preprocessing.among(stated)) for name, source in sources.items()}
    with progress(quiet) as shown, shown.stage("executing the command streams"):
        verdicts = verify_build(loaded.report, loaded.files, backend_of(loaded), data)
    if as_json:
        print_json([{key: x for key, x in asdict(each).items() if x or key != "method"} for each in verdicts])
    require_right(verdicts)
    if is_as_verified(loaded.report, loaded.files) is False:
        warn(["the files are not those that the compile verified; unless you changed them, compile again"])
    if not as_json and not quiet:
        lines = [
            f"{each.place} gives its TOSA's bits on {each.noise_samples} samples of noise"
            + f" and {each.samples} of yours" * bool(each.samples)
            for each in verdicts
        ]
        results().print("\n".join(lines) or "the whole model is on the CPU, so there is no stream to verify")

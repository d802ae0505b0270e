"""armpipe eval"""

import copy
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.progress import track

from ..artifact import folder
from ..build import Build, backend_of, dataset_for, evaluated
from ..data.samples import Preprocessing
from ..errors import ArmpipeError
from ..report.summary import evaluation
from ..runtime.clipping import clipping_notices
from ..runtime.execution import has_stream
from ..runtime.methods import chosen
from ..runtime.stored import is_as_verified
from .console import AsJson, Quiet, diagnostics, print_json, results, warn
from .methods import Method, function_named
from .preprocessing import with_preprocessing
from .running import Reference, Stream


@with_preprocessing
def eval_command(
    build: Annotated[Path, typer.Argument(help="A build folder, whose report gets the results.")],
    inputs: Annotated[Path, typer.Option(help="Samples, in any form that --calibration takes.")],
    labels: Annotated[Path | None, typer.Option(help="A class for each sample, as .npy or text.")] = None,
    model: Annotated[Path | None, typer.Option(help="The model's own file, to compare with.")] = None,
    metric: Annotated[str | None, typer.Option(help="Your own figure.", metavar="MODULE:FUNCTION")] = None,
    method: Method = None,
    stream: Stream = False,
    reference: Reference = False,
    as_json: AsJson = False,
    quiet: Quiet = False,
    **stated: Any,
) -> None:
    """Measure a build's task accuracy, and its error against the float model.

    Example: armpipe eval out --inputs x.npz --labels y.npy --model model.pt2
    """
    loaded, console = Build.load(build), diagnostics()
    before = copy.deepcopy(loaded.report)
    function = function_named(metric) if metric else None
    data = dataset_for(chosen(loaded.report, method), inputs, labels, Preprocessing.among(stated))
    shown = track(
        data, "evaluating", data.count, console=console, transient=True, disable=quiet or not console.is_terminal
    )
    result = evaluated(loaded, method, shown, model, function, stream, reference)
    if not stream and has_stream(loaded.report, backend_of(loaded)) and not is_as_verified(loaded.report, loaded.files):
        warn(["these are the TOSA's figures, and the command stream is not verified to match it; add --stream"])
    try:
        with folder.locked(build):
            if folder.read_report(build) != before:
                raise ArmpipeError(f"{build} has changed meanwhile")
            loaded.save(build)
    except ArmpipeError as error:
        warn([f"the results are not in the build's report: {error}"])
    warn(clipping_notices(result["clipped"]))
    if as_json:
        print_json({key: value for key, value in result.items() if key != "by_sample"})
    elif not quiet:
        results().print(evaluation(result))

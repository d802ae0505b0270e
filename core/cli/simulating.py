"""armpipe simulate"""

from pathlib import Path
from typing import Annotated

import typer

from ..build import Build
from .console import AsJson, Quiet, print_json, progress, results
from .simulation import DEFAULT_SECONDS, simulate

_DRIVER = "A checkout of Arm's Ethos-U core driver. Without one, a stand-in of armpipe's is linked."


def simulate_command(
    build: Annotated[Path, typer.Argument(help="A build folder. It is left as it is.")],
    driver: Annotated[Path | None, typer.Option(help=_DRIVER, envvar="ETHOSU_DRIVER", metavar="FOLDER")] = None,
    timeout: Annotated[float, typer.Option(help="The time limit.", metavar="SECONDS")] = DEFAULT_SECONDS,
    as_json: AsJson = False,
    quiet: Quiet = False,
) -> None:
    """Cross-compile a build's C, boot it in QEMU and run its self-test.

    Example: armpipe simulate out --driver ethos-u-core-driver
    """
    with progress(quiet) as shown, shown.stage("simulating", lowering=False):
        facts = simulate(Build.load(build), driver, timeout)
    if as_json:
        print_json(facts)
    elif not quiet:
        lines = [f"  {key:<12}{value}" for key, value in facts.items() if key != "target"]
        results().print("\n".join([f"{facts['target']}: the self-test passed", *lines]))

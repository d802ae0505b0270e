"""Running a build's C on a simulated board."""

import math
from pathlib import Path
from typing import Any

from ..artifact.firmware.reading import firmware_of
from ..build import Build, backend_of, with_formats_of
from ..errors import ArmpipeError
from ..extension import registry

DEFAULT_SECONDS = 600.0
_FORMAT = "c"


def simulate(build: Build, driver: Path | None = None, seconds: float = DEFAULT_SECONDS) -> dict[str, Any]:
    """What ran, if the self-test passes. The C is the build's own, or is written afresh if it has none."""
    backend, target = backend_of(build), build.report["target"]
    plugins = registry.installed()
    run = plugins.simulator(plugins.target(target)).simulate
    if not (run and (backend.step or backend.routine)):
        raise ArmpipeError(
            f"simulate needs a build for an Ethos-U or a Cortex-M, not {target}; `armpipe run` runs this one"
        )
    if not 0 < seconds < math.inf:
        raise ArmpipeError(f"--timeout must be a number of seconds above 0, not {seconds:g}")
    if _FORMAT not in build.report.get("emitted", {}):
        build = with_formats_of(plugins, build, _FORMAT)  # Even of a wrong stream: nothing is kept.
    sources = {name: build.files[name] for name in build.report["emitted"][_FORMAT] if name in build.files}
    firmware = firmware_of(build.report, build.files, backend, build.report["name"])
    return {"target": target, **run(firmware, sources, driver, seconds)}

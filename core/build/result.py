"""A finished build."""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ..backend.execution import execute
from ..frontend import samples
from ..ir.dtypes import Array
from . import folder, runner
from .ports import Port


@dataclass(frozen=True, repr=False)
class Build:
    """What `armpipe.compile` gives: `report` as in report.json, and the other `files` of the folder by name."""

    report: dict[str, Any]
    files: dict[str, bytes]

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Build":
        return cls(*folder.read(Path(path)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the build as a folder, in place of an earlier one."""
        folder.write(Path(path), self.report, self.files)

    def run(self, inputs: Any) -> list[Array]:
        """Run the emitted files on samples, in any form that calibration takes. Each output is stacked over them."""
        ports = map(Port.from_json, self.report["inputs"])
        data = samples.read(inputs, {port.name: (port.shape, port.model_dtype) for port in ports}, finite=False)
        return runner.run(self.report, self.files, data, partial(execute, self.report, self.files))

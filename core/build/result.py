"""A finished build."""

import os
from collections.abc import Iterable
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
        ports = {entry.get("model_name", entry["name"]): Port.from_json(entry) for entry in self.report["inputs"]}
        signature = {name: (port.model_shape, port.model_dtype) for name, port in ports.items()}
        data = samples.read(inputs, signature, finite=False)
        return runner.run(self.report, self.files, data, partial(execute, self.report, self.files))

    def emit(self, formats: str | Iterable[str], *, name: str | None = None) -> "Build":
        """This build with the files of output formats, such as "c,tflite". `name` is what firmware calls the model."""
        from ..firmware.formats import with_formats  # It imports this module.

        return with_formats(self, formats, name)

"""A finished build."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ..backend.execution import execute
from ..frontend import samples
from ..ir.dtypes import Array
from . import calling, folder, runner
from .summary import summary


@dataclass(frozen=True, repr=False)
class Build:
    """What `armpipe.compile` gives: `report` as in report.json, and the other `files` of the folder by name."""

    report: dict[str, Any]
    files: dict[str, bytes]
    _state: dict[str, Array] = field(default_factory=dict, init=False, compare=False)

    def __repr__(self) -> str:
        return f"<armpipe.Build {summary(self.report)}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run one sample as the model does: tensors give tensors, arrays give arrays, and state is carried on."""
        given = calling.bound(self.report, args, kwargs)
        sample = [column[0] for column in samples.read(given, calling.signature(self.report), finite=False)]
        on_target = partial(execute, self.report, self.files)
        (outputs,) = runner.calls(self.report, self.files, [sample], on_target, self._state)
        return calling.returned(self.report, outputs, any(hasattr(value, "detach") for value in given.values()))

    def reset(self) -> None:
        """Put the state that calls have carried back to its first value."""
        self._state.clear()

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Build":
        return cls(*folder.read(Path(path)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the build as a folder, in place of an earlier one."""
        folder.write(Path(path), self.report, self.files)

    def run(self, inputs: Any) -> list[Array]:
        """Run the emitted files on samples, in any form that calibration takes. Each output is stacked over them."""
        data = samples.read(inputs, calling.signature(self.report), finite=False)
        return runner.run(self.report, self.files, data, partial(execute, self.report, self.files))

    def emit(self, formats: str | Iterable[str], *, name: str | None = None) -> "Build":
        """This build with the files of output formats, such as "c,tflite". `name` is what firmware calls the model."""
        from ..firmware.formats import with_formats  # It imports this module.

        return with_formats(self, formats, name)

"""armpipe compiles PyTorch models for Arm's Ethos-U NPUs."""

import os
from importlib.metadata import version
from pathlib import Path
from typing import Any

from .build import Build
from .config.progress import Progress
from .errors import ArmpipeError
from .extension.request import Request

__all__ = ["ArmpipeError", "Build", "__version__", "compile"]
__version__ = version("armpipe")


def compile(
    model: Any,
    example_inputs: Any = None,
    *,
    target: str | None = None,
    calibration: Any = None,
    labels: Any = None,
    recipe: Any = None,
    **options: Any,
) -> Build:
    """Compile a module, an exported program or a .pt2 file; or a dict of them, which are the build's methods.

    Give a `target`, or a `board` by its name or its file.
    `example_inputs`, a tuple or a dict of keyword arguments, are needed to export a module. `calibration` is a
    file, a folder, arrays, or any iterable of samples or batches, and `labels` their classes. It may also be a dict
    of those by method, or a function that calls the float model's `methods` as they will be used.
    `recipe` is a TOML file or a dict of its tables.
    The other keywords are the flags of `armpipe compile`, and `plugins`, a list of modules or objects with hooks.
    Raises `ArmpipeError` with the cause and a remedy.
    """
    request = Request.of(target, recipe, options, Path(model).stem if isinstance(model, str | os.PathLike) else "model")
    request.start()
    from .delivery import deliver  # It imports torch, which takes seconds.

    return deliver(model, example_inputs, calibration, labels, request, Progress())

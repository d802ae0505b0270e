"""armpipe compiles PyTorch models for Arm's Ethos-U NPUs."""

from importlib.metadata import version
from typing import Any

from .build.result import Build
from .errors import ArmpipeError
from .options import Options
from .progress import Progress

__all__ = ["ArmpipeError", "Build", "__version__", "compile"]
__version__ = version("armpipe")


def compile(model: Any, example_inputs: Any = None, *, target: str, calibration: Any = None, **options: Any) -> Build:
    """Compile a module, an exported program or a .pt2 file.

    `example_inputs`, a tuple or a dict of keyword arguments, are needed to export a module. `calibration` is a
    file, a folder, arrays, or any iterable of samples or batches. The other keywords are those of the command
    `armpipe compile`. Raises `ArmpipeError` with the cause and a remedy.
    """
    from .pipeline import compile_model  # It imports torch, which takes seconds.

    return compile_model(model, example_inputs, target, calibration, Options(**options), Progress())

"""Getting an exported program from a file or a module."""

import logging
import os
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from ..errors import ArmpipeError
from .containers import unknown_containers_as_dicts

_HOW_TO_EXPORT = "write one with torch.export.save(torch.export.export(model.eval(), example_inputs), 'model.pt2')"


def exported_program(model: Any, example_inputs: Any = None) -> ExportedProgram:
    """`model` is a module, an exported program or the path of a .pt2 file."""
    if isinstance(model, ExportedProgram):
        return model
    if isinstance(model, str | os.PathLike):
        return _load(Path(model))
    if not isinstance(model, torch.nn.Module):
        raise ArmpipeError(f"expected a torch.nn.Module, an exported program or a path, not {type(model).__name__}")
    if example_inputs is None:
        raise ArmpipeError("a module needs example_inputs, to be exported with")
    if isinstance(example_inputs, dict):
        args, kwargs = (), example_inputs
    else:
        args, kwargs = tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,), {}
    try:
        return torch.export.export(model, args, kwargs)
    except Exception as error:
        raise ArmpipeError(f"torch.export cannot export the model: {error}") from error


def _load(path: Path) -> ExportedProgram:
    if not path.is_file():
        raise ArmpipeError(f"{path}: no such file")
    if not zipfile.is_zipfile(path):
        raise ArmpipeError(f"{path} is no .pt2 file; {_HOW_TO_EXPORT}")
    logging.getLogger("torch.export").setLevel(logging.ERROR)  # It logs a traceback before it raises.
    try:
        with warnings.catch_warnings(action="ignore"), unknown_containers_as_dicts(), path.open("rb") as file:
            return torch.export.load(file)
    except Exception as error:
        cause = str(error).strip().splitlines()[0][:200]
        raise ArmpipeError(f"{path} is no .pt2 file that torch can load ({cause}); {_HOW_TO_EXPORT}") from error

"""One script as an ONNX file, by PyTorch's exporter. What armpipe imports from it must pass the script's own checks."""

import re
import tempfile
import warnings
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from onnx_files import in_runtime

from armpipe import ArmpipeError
from armpipe.errors import PluginError
from armpipe.frontend.loading import loaded_model
from armpipe.frontend.program import import_program
from helpers import Function

from .checks import check
from .scripts import Run, drawn, in_pytorch


def check_imported(script, target, **options):
    """Where the exporter has no file for the script, or armpipe refuses the file, the script itself is checked."""
    stateless = script.replace("kept(", "given(")
    with tempfile.TemporaryDirectory() as folder:
        if not _is_exported(stateless, path := Path(folder, "script.onnx")):
            return check(script, target, **options)
        try:
            program = import_program(loaded_model(path))
        except PluginError:
            raise
        except ArmpipeError:
            return check(script, target, **options)._replace(form="refused as ONNX")
    return check(stateless, target, program=program, **options)._replace(form="imported")


def _is_exported(script, path):
    """Whether the file takes all the script's inputs, and gives its outputs in ONNX Runtime."""
    if "circular" in script:  # Torch's exporter corrupts its heap on that padding.
        return False
    inputs, outputs = ([x.numpy() for x in columns] for columns in in_pytorch(script))
    constants = [eval(call, {"fixed": drawn}) for call in re.findall(r"fixed\(.*?\)", script)]

    def forward(*tensors):
        given, fixed = iter(tensors), iter(constants)
        exec(script, names := Run().names | {"given": lambda *_: next(given), "fixed": lambda *_: next(fixed)})
        return tuple(names["outputs"])

    try:
        with warnings.catch_warnings(action="ignore"), patch.object(torch._C, "_jit_onnx_log"):
            torch.onnx.export(Function(forward), tuple(torch.tensor(x[0]) for x in inputs), path, dynamo=False)
        pairs = list(zip(outputs, in_runtime(path, inputs), strict=True))
    except Exception:  # Neither is under test.
        return False
    return all(
        (want.shape, want.dtype) == (got.shape, got.dtype) and np.allclose(got, want, 0, 1e-5 * np.abs(want * 1).max())
        for want, got in pairs
    )

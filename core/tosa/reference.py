"""Arm's own TOSA tools: the reference model, and the validator of profiles."""

import re
import signal
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from importlib.resources import files
from pathlib import Path

import numpy as np

from ..config.processes import WorkerEnded, Workers
from ..errors import ArmpipeError, Undefined
from ..ir.dtypes import Array

_WORKERS = Workers(Path(__file__).with_name("reference_worker.py"))
_SECONDS = 3600  # For one sample.
_DIVIDED_BY_ZERO = (-signal.SIGFPE, 0xC0000094)  # The exit status, and that on Windows.


def run(tosa: bytes, inputs: Sequence[Array]) -> list[Array]:
    """The outputs of a TOSA 1.0 file. The model checks only the byte count of each input."""
    buffers = [np.ascontiguousarray(values).view(f"u{values.itemsize}") for values in inputs]  # None holds bfloat16.
    outputs: list[Array]
    try:
        # It goes on after a fault that it has found, and may then write where it should not.
        outputs, status = _WORKERS.ask(tosa, buffers, seconds=_SECONDS, is_sound=lambda got: got[1] == "TOSA_VALID")
    except TimeoutError:
        raise ArmpipeError(f"the TOSA reference model did not finish one sample in {_SECONDS} seconds") from None
    except WorkerEnded as end:
        if end.status not in _DIVIDED_BY_ZERO:
            raise ArmpipeError(
                f"the TOSA reference model crashed (status {end.status}): an index may be out of range, as when a "
                "cache is full, or the file may be damaged"
            ) from None
        status = "TOSA_UNPREDICTABLE"
    if status == "TOSA_UNPREDICTABLE":
        raise Undefined(
            "TOSA leaves the result for this input undefined: an index is out of range, "
            "or integer arithmetic overflows or divides by zero"
        )
    if status != "TOSA_VALID":
        raise ArmpipeError(f"the TOSA reference model refused the graph: {status}")
    return outputs


def run_samples(tosa: bytes, inputs: Sequence[Array]) -> list[Array]:
    """The outputs of a TOSA 1.0 file on Arm's reference model. All arrays have a first axis of samples."""
    rows = [run(tosa, sample) for sample in (zip(*inputs, strict=True) if len(inputs) else [()])]
    return [np.stack(column) for column in zip(*rows, strict=True)]


def validate(tosa: bytes, features: Iterable[str]) -> None:
    """Have `tosa-opt` check a TOSA 1.0 file strictly against these profiles and extensions."""
    tools = files("tosa_tools") / "bin"
    features = sorted(features)
    profiles = [f"pro_{name.lower()}" for name in features if name.isupper()]
    extensions = [name for name in features if name.islower()]
    target = f"specification_version=1.0 level=8k profiles={','.join(profiles)}"
    target += f" extensions={','.join(extensions)}" if extensions else ""
    with tempfile.TemporaryDirectory(prefix="armpipe-tosa-") as scratch:
        binary, text = Path(scratch, "graph.tosa"), Path(scratch, "graph.mlir")
        binary.write_bytes(tosa)
        translate = [tools / "tosa-translate", "--deserialize", binary, "-o", text]
        check = [tools / "tosa-opt", f"--tosa-attach-target={target}", "--tosa-validate=strict-op-spec-alignment", text]
        for command in (translate, check):
            done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
            if done.returncode and not _only_int16_concats(done.stderr):
                raise ArmpipeError(f"invalid TOSA: {done.stderr[:600]}")


def _only_int16_concats(diagnostics: str) -> bool:
    """TOSA 1.0 has CONCAT on int16, and so have Vela and the reference model, but `tosa-opt` dates it to 1.1."""
    errors = re.findall(r"error: (.*)\n(.*)", diagnostics)
    known = "'tosa.concat' op illegal: requires specification version"
    return bool(errors) and all(error.startswith(known) and source.endswith("i16>") for error, source in errors)

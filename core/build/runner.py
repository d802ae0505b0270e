"""Running a build's steps on the host."""

import io
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..frontend.samples import Samples, stored_as
from ..ir.dtypes import Array, DType
from .ports import Port

CONSTANTS = "constants.npz"

Executor = Callable[[int, list[Array]], list[Array]]  # Runs the partition of that index on its own types.


def run(report: Mapping[str, Any], files: Mapping[str, bytes], samples: Samples, execute: Executor) -> Samples:
    """The model's outputs for each sample in turn. State starts afresh and is carried from sample to sample."""
    constants = _constants(report, files)
    state = {entry["name"]: constants[entry["name"]] for entry in report["state"]}
    names = [port["name"] for port in report["inputs"]]
    results = []
    for sample in zip(*samples, strict=True) if samples else [()]:
        values = constants | state | dict(zip(names, sample, strict=True))
        for step in report["steps"]:
            outputs = _run_step(step, report, [values[name] for name in step["inputs"]], execute)
            values |= {name: value for name, value in zip(step["outputs"], outputs, strict=True) if name}
        returned = [values[name] for name in report["results"]]
        state = dict(zip(state, returned[len(report["outputs"]) :], strict=True))
        results.append(returned[: len(report["outputs"])])
    types = [stored_as(DType(port["model_dtype"])) for port in report["outputs"]]
    return [np.stack(column).astype(dtype) for column, dtype in zip(zip(*results, strict=True), types, strict=True)]


def _constants(report: Mapping[str, Any], files: Mapping[str, bytes]) -> dict[str, Array]:
    if CONSTANTS not in files:
        return {}
    with np.load(io.BytesIO(files[CONSTANTS]), allow_pickle=False) as archive:
        return dict(archive)


def _run_step(step: dict[str, Any], report: Mapping[str, Any], inputs: list[Array], execute: Executor) -> list[Any]:
    if "op" in step:
        from . import cpu  # Only CPU work needs torch.

        return cpu.run(step, inputs)
    partition = report["partitions"][step["partition"]]
    before, after = ([Port.from_json(entry) for entry in partition[side]] for side in ("inputs", "outputs"))
    outputs = execute(step["partition"], [port.encode(values) for port, values in zip(before, inputs, strict=True)])
    return [port.decode(elements) for port, elements in zip(after, outputs, strict=True)]

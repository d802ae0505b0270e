"""Running a build's steps on the host."""

import io
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import ArmpipeError
from ..frontend.samples import Samples, stored_as
from ..ir.dtypes import Array, DType
from .ports import Port

CONSTANTS = "constants.npz"

Executor = Callable[[int, list[Array]], list[Array]]  # Runs the partition of that index on its own types.


def run(report: Mapping[str, Any], files: Mapping[str, bytes], samples: Samples, execute: Executor) -> Samples:
    """The model's outputs, each stacked over the samples, in the types that files hold them in."""
    rows = calls(report, files, zip(*samples, strict=True) if samples else [()], execute)
    types = [stored_as(DType(port["model_dtype"])) for port in report["outputs"]]
    return [np.stack(column).astype(dtype) for column, dtype in zip(zip(*rows, strict=True), types, strict=True)]


def calls(
    report: Mapping[str, Any],
    files: Mapping[str, bytes],
    samples: Iterable[Sequence[Array]],
    execute: Executor,
    carried: dict[str, Array] | None = None,
) -> Iterator[list[Array]]:
    """The outputs for each sample in turn. State starts afresh, or from `carried`, which then follows it."""
    fixed = constants(files)
    state = {} if carried is None else carried
    names = [port["name"] for port in report["inputs"]]
    for sample in samples:
        values = fixed | state | dict(zip(names, sample, strict=True))
        for step in report["steps"]:
            outputs = _run_step(step, report, [values[name] for name in step["inputs"]], execute)
            values |= {name: value for name, value in zip(step["outputs"], outputs, strict=True) if name}
        returned = [values[name] for name in report["results"]]
        state.update(zip((port["name"] for port in report["state"]), returned[len(report["outputs"]) :], strict=True))
        yield returned[: len(report["outputs"])]


def constants(files: Mapping[str, bytes]) -> dict[str, Array]:
    """The tensors that CPU work reads, and the first value of each state."""
    if CONSTANTS not in files:
        return {}
    try:
        with np.load(io.BytesIO(files[CONSTANTS]), allow_pickle=False) as archive:
            return dict(archive)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ArmpipeError(f"the build's {CONSTANTS} is damaged ({error}); compile it again") from None


def restored(argument: Any, operand: Callable[[int, DType], Any]) -> Any:
    """An argument of a stored call, with `operand(index, dtype)` for each tensor."""
    match argument:
        case {"input": index, "dtype": dtype}:
            return operand(index, DType(dtype))
        case {"dtype": dtype}:
            return DType(dtype)
        case {"float": number}:
            return float(number)
        case list():
            return [restored(item, operand) for item in argument]
    return argument


def _run_step(step: dict[str, Any], report: Mapping[str, Any], inputs: list[Array], execute: Executor) -> list[Any]:
    if "op" in step:
        from . import cpu  # Only CPU work needs torch.

        return cpu.run(step, inputs)
    partition = report["partitions"][step["partition"]]
    before, after = ([Port.from_json(entry) for entry in partition[side]] for side in ("inputs", "outputs"))
    encoded = [port.encode(values) for port, values in zip(before, inputs, strict=True)]
    # TOSA has no unsigned type: it takes the same bytes as int8.
    outputs = execute(step["partition"], [x.view(np.int8) if x.dtype == np.uint8 else x for x in encoded])
    return [port.decode(elements) for port, elements in zip(after, outputs, strict=True)]

"""Making the formats' view of a build from its report and Vela's archives."""

import io
import math
import zipfile
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from ..backend.execution import execute
from ..build import runner
from ..build.ports import Port
from ..errors import ArmpipeError
from ..ir.dtypes import Array, DType
from .view import CpuStep, Firmware, NpuStep, Output, Slot, State

_ARENA, _CACHE = 1, 2


def firmware_of(report: Mapping[str, Any], files: Mapping[str, bytes]) -> Firmware:
    inputs, outputs, state = (tuple(map(Port.from_json, report[key])) for key in ("inputs", "outputs", "state"))
    constants, results = runner.constants(files), report["results"]
    steps = tuple(
        _cpu_step(step, report) if "op" in step else _npu_step(report["partitions"][step["partition"]], files)
        for step in report["steps"]
    )
    firsts = [port.encode(constants.pop(port.name)) for port in state]
    return Firmware(
        name=report["name"],
        target=report["target"],
        inputs=inputs,
        outputs=tuple(map(Output, outputs, results)),
        state=tuple(map(State, state, firsts, results[len(outputs) :])),
        steps=steps,
        constants=constants,
        golden=cache(partial(_golden, report, files, inputs, outputs)),
    )


def _npu_step(partition: Mapping[str, Any], files: Mapping[str, bytes]) -> NpuStep:
    try:
        with np.load(io.BytesIO(files[partition["stream"]]), allow_pickle=False) as raw:
            return NpuStep(
                commands=raw["cmd_data"].tobytes(),
                weights=raw["weight_data"].tobytes(),
                arena_bytes=int(raw["scratch_size"]),
                cache_bytes=int(raw["scratch_fast_size"]) if raw["scratch_fast_region"] == _CACHE else 0,
                inputs=_slots(raw, "input", partition["inputs"], partition["unread"]),
                outputs=_slots(raw, "output", partition["outputs"], ()),
            )
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise ArmpipeError(f"the command stream of {partition['tosa']} is damaged ({error}); compile again") from None


def _slots(raw: Mapping[str, Array], side: str, entries: Sequence[Any], unread: Sequence[str]) -> tuple[Slot, ...]:
    """Vela lists tensors in the graph's order, without names, and leaves out the inputs that nothing reads."""
    ports = list(map(Port.from_json, entries))
    kept = [port for port in ports if port.name not in unread]
    sizes = [
        math.prod(shape) * size for shape, size in zip(raw[f"{side}_shape"], raw[f"{side}_elem_size"], strict=True)
    ]
    if sizes != [port.nbytes for port in kept] or any(raw[f"{side}_region"] != _ARENA):
        raise ArmpipeError(
            f"Vela's {side}s, of {list(map(int, sizes))} bytes, cannot be matched with the model's: "
            + ", ".join(f"{port.name} of {port.nbytes}" for port in kept)
        )
    offsets = dict(zip(kept, map(int, raw[f"{side}_offset"]), strict=True))
    return tuple(Slot(port, _ARENA, offsets.get(port)) for port in ports)


def _cpu_step(step: Mapping[str, Any], report: Mapping[str, Any]) -> CpuStep:
    inputs = tuple(Port.from_json(report["values"][name]) for name in step["inputs"])
    outputs = tuple(Port.from_json(report["values"][name]) if name else None for name in step["outputs"])
    arguments = {
        key: runner.restored(value, lambda index, _: inputs[index]) for key, value in step["arguments"].items()
    }
    return CpuStep(step["op"], step["layer"], arguments, inputs, outputs)


def _golden(
    report: Mapping[str, Any], files: Mapping[str, bytes], inputs: Sequence[Port], outputs: Sequence[Port], calls: int
) -> tuple[list[Array], list[Array]]:
    generator = np.random.default_rng(0)
    given = [_noise(generator, port, calls) for port in inputs]
    samples = [[port.decode(column[call]) for port, column in zip(inputs, given, strict=True)] for call in range(calls)]
    rows = list(runner.calls(report, files, samples, partial(execute, report, files)))
    return given, [np.stack([port.encode(row[index]) for row in rows]) for index, port in enumerate(outputs)]


def _noise(generator: np.random.Generator, port: Port, calls: int) -> Array:
    """Codes around the middle of a port's range. The model's own integers get 0 or 1, which any index can be."""
    shape = (calls, *port.shape)
    if port.dtype.is_float:
        return generator.normal(size=shape).astype(port.dtype.numpy)
    if port.scale is None and not (port.dtype is DType.UINT8 and len(port.shape) > 2):
        return generator.integers(0, 2, shape).astype(port.dtype.numpy)
    low, high = port.dtype.limits
    return generator.normal((low + high) / 2, (high - low) / 8, shape).clip(low, high).astype(port.dtype.numpy)

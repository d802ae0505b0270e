"""Running a build's steps on the host."""

import io
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from ..artifact.manifest import CONSTANTS, Manifest, Step, all_partitions, model_outputs, output_name, partition_index
from ..data.samples import Samples, Start, one_by_one, stored_as
from ..errors import ArmpipeError, Undefined
from ..ir.dtypes import Array, DType
from ..ir.guards import Term, first_violation
from ..ir.ports import Port

Executor = Callable[[int, list[Array]], list[Array]]  # Runs the partition of that index on its own types.


def run(manifest: Manifest, fixed: Mapping[str, Array], samples: Samples, execute: Executor) -> Samples:
    """The model's outputs, each stacked over the samples, in the types that files hold them in."""
    rows = calls(manifest, fixed, one_by_one(samples), execute)
    types = [stored_as(DType(port["model_dtype"])) for port in model_outputs(manifest)]
    return [np.stack(column).astype(dtype) for column, dtype in zip(zip(*rows, strict=True), types, strict=True)]


def calls(
    manifest: Manifest,
    fixed: Mapping[str, Array],
    samples: Iterable[Sequence[Array]],
    execute: Executor,
    carried: dict[str, Array] | None = None,
    joined: bool = True,
) -> Iterator[list[Array]]:
    """The outputs for each sample in turn. State starts afresh, or from `carried`, which then follows it.

    It is reset at each `Start`. An output that is split into ports is `joined` again.
    """
    state = {} if carried is None else carried

    def alone(index: int, inputs: list[Array]) -> list[Array]:
        return [x[None] for x in execute(index, [x[0, ...] for x in inputs])]

    for sample in samples:
        if isinstance(sample, Start):
            state.clear()
        yield together(manifest, fixed, [sample], alone, state, joined)[0]


def together(
    manifest: Manifest,
    fixed: Mapping[str, Array],
    samples: Sequence[Sequence[Array]],
    execute: Executor,
    state: dict[str, Array],
    joined: bool = True,
) -> list[list[Array]]:
    """Samples that do not depend on each other, step by step. `execute` takes them stacked."""
    inputs, results = (list(map(Port.from_json, side)) for side in (manifest["inputs"], manifest["outputs"]))
    has_calls, guard = bool(manifest.get("values")), Term.all_of(manifest.get("guard", ()))

    def passed(port: Port, x: Array) -> Array:
        """A partition quantises for itself. A PyTorch call does not."""
        plain = replace(port, channels=None)
        return plain.decode(plain.encode(x)) if has_calls and port.scale is not None else x

    def entered(sample: Sequence[Array]) -> dict[str, Array]:
        values = {**fixed, **state}
        for port, x in zip(inputs, sample, strict=True):
            values[port.name] = passed(port, port.channels.normalised(x) if port.channels else x)
        if guard and (violation := first_violation(guard, values)):
            raise Undefined(f"the build cannot run on this sample, as {violation}")
        return values

    def left(values: Mapping[str, Array]) -> list[Array]:
        returned = [values[name] for name in manifest["results"]]
        state.update(zip((port["name"] for port in manifest["state"]), returned[len(results) :], strict=True))
        own = list(map(passed, results, returned))
        own = [port.channels.restored(x) if port.channels else x for port, x in zip(results, own, strict=True)]
        return _joined(manifest, own) if joined else own

    rows = list(map(entered, samples))
    for step in manifest["steps"]:
        given = [[values[name] for name in step["inputs"]] for values in rows]
        for values, outputs in zip(rows, _run_step(step, manifest, given, execute), strict=True):
            values |= {name: value for name, value in zip(step["outputs"], outputs, strict=True) if name}
    return list(map(left, rows))


def singly(execute: Executor) -> Executor:
    """For one sample, from what takes them stacked."""
    return lambda index, inputs: [x[0, ...] for x in execute(index, [x[None] for x in inputs])]


def windows(
    manifest: Manifest, fixed: Mapping[str, Array], samples: Iterable[Sequence[Array]], execute: Executor
) -> Iterator[list[Array]]:
    """As `calls`, for samples as the model takes them. With a hop, each window goes in a few steps at a time."""
    if not (hop := manifest.get("hop")):
        yield from calls(manifest, fixed, samples, execute)
        return
    steps = np.arange(-(-hop["window"] % hop["step"]), hop["window"]).clip(0).reshape(-1, hop["step"])
    for window, *others in samples:
        *_, last = calls(manifest, fixed, ([window.take(each, hop["axis"]), *others] for each in steps), execute)
        yield last


def _joined(manifest: Manifest, outputs: Sequence[Array]) -> list[Array]:
    groups = [
        list(group)
        for _, group in groupby(zip(manifest["outputs"], outputs, strict=True), lambda pair: output_name(pair[0]))
    ]
    return [
        np.concatenate([x for _, x in group], group[0][0]["part_along"]) if len(group) > 1 else group[0][1]
        for group in groups
    ]


def constants(files: Mapping[str, bytes]) -> dict[str, Array]:
    """The tensors that CPU work reads, and the first value of each state."""
    if CONSTANTS not in files:
        return {}
    try:
        with np.load(io.BytesIO(files[CONSTANTS]), allow_pickle=False) as archive:
            return dict(archive)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ArmpipeError(f"the build's {CONSTANTS} is damaged ({error}); compile it again") from None


def _run_step(step: Step, manifest: Manifest, rows: list[list[Array]], execute: Executor) -> list[list[Any]]:
    if (index := partition_index(manifest, step)) is None:
        from . import cpu  # Only CPU work needs torch.

        return [cpu.run(step, inputs) for inputs in rows]
    partition = all_partitions(manifest)[index]
    before, after = (list(map(Port.from_json, side)) for side in (partition["inputs"], partition["outputs"]))
    encoded = [np.stack([port.encode(inputs[at]) for inputs in rows]) for at, port in enumerate(before)]
    # TOSA has no unsigned type: it takes the same bytes as int8.
    outputs = execute(index, [x.view(np.int8) if x.dtype == np.uint8 else x for x in encoded])
    # Without inputs there is one sample.
    return [[port.decode(x[at % len(x)]) for port, x in zip(after, outputs, strict=True)] for at in range(len(rows))]

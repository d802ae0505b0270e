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
    inputs, results = (list(map(Port.from_json, side)) for side in (manifest["inputs"], manifest["outputs"]))
    has_calls, guard = bool(manifest.get("values")), Term.all_of(manifest.get("guard", ()))

    def passed(port: Port, x: Array) -> Array:
        """A partition quantises for itself. A PyTorch call does not."""
        plain = replace(port, channels=None)
        return plain.decode(plain.encode(x)) if has_calls and port.scale is not None else x

    for sample in samples:
        if isinstance(sample, Start):
            state.clear()
        given = {
            port.name: passed(port, port.channels.normalised(x) if port.channels else x)
            for port, x in zip(inputs, sample, strict=True)
        }
        values = {**fixed, **state, **given}
        if guard and (violation := first_violation(guard, values)):
            raise Undefined(f"the build cannot run on this sample: {violation}")
        for step in manifest["steps"]:
            outputs = _run_step(step, manifest, [values[name] for name in step["inputs"]], execute)
            values |= {name: value for name, value in zip(step["outputs"], outputs, strict=True) if name}
        returned = [values[name] for name in manifest["results"]]
        state.update(
            zip((port["name"] for port in manifest["state"]), returned[len(manifest["outputs"]) :], strict=True)
        )
        own = list(map(passed, results, returned))
        own = [port.channels.restored(x) if port.channels else x for port, x in zip(results, own, strict=True)]
        yield _joined(manifest, own) if joined else own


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


def _run_step(step: Step, manifest: Manifest, inputs: list[Array], execute: Executor) -> list[Any]:
    if (index := partition_index(manifest, step)) is None:
        from . import cpu  # Only CPU work needs torch.

        return cpu.run(step, inputs)
    partition = all_partitions(manifest)[index]
    before, after = (list(map(Port.from_json, side)) for side in (partition["inputs"], partition["outputs"]))
    encoded = [port.encode(values) for port, values in zip(before, inputs, strict=True)]
    # TOSA has no unsigned type: it takes the same bytes as int8.
    outputs = execute(index, [x.view(np.int8) if x.dtype == np.uint8 else x for x in encoded])
    return [port.decode(elements) for port, elements in zip(after, outputs, strict=True)]

"""Verifying a build that is finished or stored."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..artifact.schema import Report
from ..data.samples import Samples
from ..errors import ArmpipeError
from ..extension.records.backends import Backend
from ..ir.dtypes import Array
from . import runner
from .execution import executor, has_stream, stored_partitions
from .methods import State, carried, files_of, in_turns, methods_of, with_state_as_ports
from .verification import Verdict, digest, verify_stored


def require_stream(report: Report, backend: Backend) -> None:
    if not has_stream(report, backend):
        raise ArmpipeError(f"a build for {report['target']} has no command stream; `armpipe run` runs its files")


def verify_build(
    report: Report, files: Mapping[str, bytes], backend: Backend, data: Mapping[str, Samples]
) -> list[Verdict]:
    """Every method, on noise and on its `data`. Methods take turns, and hand each other their state."""
    methods = methods_of(report)
    if len(methods) == 1:
        return verify_stored(report, files, backend, next(iter(data.values()), None))
    calls = _with_states(methods, files, backend, data)
    return [
        replace(verdict, method=name)
        for name, own in methods.items()
        for verdict in verify_stored(with_state_as_ports(own), files_of(own, files), backend, calls.get(name))
    ]


def _with_states(
    methods: Mapping[str, Report], files: Mapping[str, bytes], backend: Backend, data: Mapping[str, Samples]
) -> dict[str, Samples]:
    """Each method's samples, and the state that each meets."""
    fixed = {name: runner.constants(files_of(methods[name], files)) for name in data}
    rows: dict[str, list[list[Array]]] = {name: [] for name in data}
    for session in in_turns({name: len(columns[0]) for name, columns in data.items()}) if data else ():
        shared: State = {}
        for name, index in session:
            own, sample = methods[name], [column[index, ...] for column in data[name]]
            with carried(own, shared) as state:
                rows[name].append([*sample, *((fixed[name] | state)[port["name"]] for port in own["state"])])
                if own["state"]:
                    next(runner.calls(own, fixed[name], [sample], executor(own, files, backend), state))
    return {name: list(map(np.stack, zip(*each, strict=True))) for name, each in rows.items()}


def require_right(verdicts: Sequence[Verdict]) -> None:
    if faults := [f"\n  {each.place}: {each.fault}" for each in verdicts if each.fault]:
        raise ArmpipeError(
            f"the build's command stream does not verify:{''.join(faults)}\nDo not ship it. Compile the model again; "
            "--recipe with the build's recipe.toml gives the same settings"
        )


def is_as_verified(report: Report, files: Mapping[str, bytes]) -> bool | None:
    """Whether these are the bytes that the compile verified. None if it verified none."""
    record = report["verification"]
    return record["digest"] == digest(stored_partitions(report, files)) if record and record["verified"] else None

"""Making the formats' view of a build from its report and files."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from ...config import boards
from ...config.boards import BoardSpec
from ...errors import ArmpipeError
from ...extension import registry
from ...extension.records.backends import Backend, Partition
from ...extension.records.formats import CpuStep, Firmware, Method, NpuStep, Output, Schedule, State
from ...extension.registry import Registry
from ...ir.dtypes import Array
from ...ir.graph import Graph
from ...ir.guards import Term
from ...ir.ports import Port
from ...runtime import runner
from ...runtime.execution import stored_partitions
from ...runtime.methods import files_of, methods_of
from ..manifest import Manifest, partition_index, restored
from .driver import definitions
from .feeding import about
from .golden import golden_calls
from .host import Host
from .names import identifier
from .schedule import schedule


def firmware_of(
    report: Manifest, files: Mapping[str, bytes], backend: Backend, name: str, plugins: Registry | None = None
) -> Firmware:
    methods = methods_of(report)
    common: dict[str, Any] = {
        "driver": definitions(report, files, backend),
        "board": _board(report, files),
        "about": about(report),
    }
    fixed = {key: runner.constants(files_of(own, files)) for key, own in methods.items()}
    each = {
        key: steps_of(own, files, fixed[key], backend, plugins or registry.installed()) for key, own in methods.items()
    }
    if len(each) == 1:
        return replace(*each.values(), name=name, **common)
    golden = cache(partial(golden_calls, methods, files, fixed, backend))

    def method(key: str, entry: Mapping[str, Any]) -> Method:
        label, family = identifier(key), identifier(entry["family"]) if "family" in entry else ""
        own = replace(each[key], name=f"{name}_{label}", golden=lambda calls: golden(calls)[key], **common)
        return Method(key, label, own, family, tuple(entry.get("size", ())))

    state = {state.offset: state for firmware in each.values() for state in firmware.state}
    steps = tuple(step for firmware in each.values() for step in firmware.steps)
    whole = Firmware(name, report["target"], (), (), tuple(state.values()), steps, {}, lambda _: ([], []), **common)
    return replace(
        whole,
        schedule=lambda: _merged([own.schedule() for own in each.values()]),
        methods=tuple(map(method, methods, methods.values())),
    )


def _board(report: Mapping[str, Any], files: Mapping[str, bytes]) -> BoardSpec | None:
    text = files.get(boards.FILE)
    try:
        return (
            None
            if text is None
            else BoardSpec.parse(text.decode(errors="replace"), report["board"] if "system" in report else "board")
        )
    except ArmpipeError as error:
        raise ArmpipeError(f"the build's {boards.FILE} is damaged ({error}); compile it again") from None


def _merged(schedules: Sequence[Schedule]) -> Schedule:
    tasks = tuple(task for each in schedules for task in each.tasks)
    return Schedule(tasks, (), (), max(x.arena_bytes for x in schedules), max(x.cache_bytes for x in schedules))


def steps_of(
    report: Manifest, files: Mapping[str, bytes], fixed: Mapping[str, Array], backend: Backend, plugins: Registry
) -> Firmware:
    """All that needs no name and no board."""
    host = Host(plugins.target(report["cpu"]) if "cpu" in report else next(iter(plugins.cpus()), None), plugins)
    partitions = stored_partitions(report, files, with_cpu=True)
    inputs, outputs, state = (
        tuple(map(Port.from_json, entries)) for entries in (report["inputs"], report["outputs"], report["state"])
    )
    constants, results = dict(fixed), report["results"]
    firsts = [port.encode(constants.pop(port.name)) for port in state]

    def as_step(step: Mapping[str, Any]) -> NpuStep | CpuStep:
        if (index := partition_index(report, step)) is None:
            return _call(step, report, host, constants)
        if backend.step and "op" not in step:
            return backend.step(partitions[index])
        return _integer_step(step.get("layer", "the model"), partitions[index])

    firmware = Firmware(
        name="",
        target=report["target"],
        inputs=inputs,
        outputs=tuple(map(Output, outputs, results)),
        state=tuple(map(State, state, firsts, results[len(outputs) :], (x.get("offset") for x in report["state"]))),
        steps=tuple(map(as_step, report["steps"])),
        constants=constants,
        guard=Term.all_of(report.get("guard", ())),
        golden=cache(lambda calls: golden_calls({"": report}, files, {"": fixed}, backend, calls)[""]),
    )
    return replace(firmware, schedule=cache(partial(schedule, firmware, host, range(*report.get("state_span", [0])))))


def _integer_step(layer: str, partition: Partition) -> CpuStep:
    def read() -> Graph:
        from ...tosa import reader  # It imports the serialiser.

        return reader.read(partition.files["tosa"])

    return CpuStep(CpuStep.TOSA, layer, {}, partition.inputs, partition.outputs, cache(read))


def _call(step: Mapping[str, Any], report: Manifest, host: Host, constants: Mapping[str, Array]) -> CpuStep:
    inputs = tuple(Port.from_json(report["values"][name]) for name in step["inputs"])
    outputs = tuple(Port.from_json(report["values"][name]) if name else None for name in step["outputs"])
    arguments = {key: restored(value, lambda index, _: inputs[index]) for key, value in step["arguments"].items()}
    call = CpuStep(step["op"], step["layer"], arguments, inputs, outputs)
    return replace(call, tosa=cache(partial(host.lowered, step, call, constants)))

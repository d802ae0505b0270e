"""One place for each state in the arena that all methods share, and the back end's linked files."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from ..extension.records.backends import Backend
from ..extension.records.formats import Schedule
from ..extension.request import Request
from ..ir.allocation import aligned
from ..ir.graph import Node
from ..ir.ports import Port
from .assemble import Assembly, plain_port
from .firmware.names import identifier
from .firmware.schedule import form
from .manifest import Manifest, all_partitions, partition_index
from .resources import with_costs

_SHARED = "shared"  # The stem of a file that all partitions have.


def linked(given: Mapping[str, Assembly], request: Request) -> dict[str, Assembly]:
    """The same methods with files of their own names, and with an `offset` for each state."""
    backend, assemblies = request.backend, [_with_own_files(each, identifier(name)) for name, each in given.items()]
    ports, offsets, state_bytes, start = _stored_forms(assemblies), {}, 0, 0
    for buffer, port in ports.items():
        offsets[buffer], state_bytes = state_bytes, state_bytes + aligned(port.nbytes, Schedule.ALIGNMENT)
    partitions = [partition for assembly in assemblies for partition in assembly.partitions()]
    if backend.link and backend.step and partitions:
        places = [each for assembly in assemblies for each in _in_state(assembly.manifest, ports, offsets)]
        files = backend.link(partitions, places, state_bytes)
        start = (
            backend.step(replace(partitions[0], files={**partitions[0].files, **files[0]})).arena_bytes - state_bytes
        )
        _add_files(zip(given, assemblies, strict=True), files, backend.suffixes)
    elif backend.step:
        start = max((aligned(backend.step(x).arena_bytes, Schedule.ALIGNMENT) for x in partitions), default=0)
    for manifest in (assembly.manifest for assembly in assemblies):
        manifest["state_span"] = [start, start + state_bytes]
        manifest["state"] = [
            entry | replace(ports[buffer], name=entry["name"]).to_json() | {"offset": start + offsets[buffer]}
            for entry in manifest["state"]
            for buffer in [entry["model_name"]]
        ]
    assemblies = [_repriced(assembly, backend) for assembly in assemblies]
    return {name: with_costs(assembly, request) for name, assembly in zip(given, assemblies, strict=True)}


def _repriced(assembly: Assembly, backend: Backend) -> Assembly:
    """An estimate charges a SCATTER for all the rows that it gives. In place, only the share it writes counts."""
    if not (backend.link and backend.step):
        return assembly
    kept, new = {entry["offset"] for entry in assembly.manifest["state"]}, {}
    for part, partition, entry in zip(
        assembly.parts, assembly.partitions(), assembly.manifest["partitions"], strict=True
    ):
        if not (estimate := part.compiled.estimate):
            continue
        operations = list(estimate.operations)
        for node, slot in zip(part.compiled.graph.outputs, backend.step(partition).outputs, strict=True):
            source = _unshaped(node)
            own = [at for at, operation in enumerate(operations) if operation.origin == source.origin]
            if slot.offset in kept and own and source.op == "tosa.SCATTER" and not _unshaped(source.inputs[0]).inputs:
                at = max(own, key=lambda at: operations[at].cycles)
                operations[at] = replace(
                    operations[at], cycles=-(-operations[at].cycles * source.inputs[2].size // source.size)
                )
        saved = sum(old.cycles - now.cycles for old, now in zip(estimate.operations, operations, strict=True))
        entry["cycles"] = estimate.cycles - saved
        estimate = replace(estimate, cycles=entry["cycles"], operations=tuple(operations))
        new[id(part)] = replace(part, compiled=replace(part.compiled, estimate=estimate))
    return replace(assembly, steps=[new.get(id(step), step) for step in assembly.steps])


def _unshaped(node: Node) -> Node:
    return _unshaped(node.inputs[0]) if node.op == "tosa.RESHAPE" else node


def _with_own_files(assembly: Assembly, stem: str) -> Assembly:
    files = {f"{stem}.{name}": content for name, content in assembly.partition_files.items()}

    def renamed(entry: Mapping[str, Any]) -> dict[str, Any]:
        names = {kind: name for kind, name in entry.items() if isinstance(name, str)}
        return {**entry, **{kind: f"{stem}.{name}" for kind, name in names.items()}, "method": stem}

    manifest: dict[str, Any] = dict(assembly.manifest)
    manifest |= {key: list(map(renamed, manifest[key])) for key in ("partitions", "cpu_partitions") if key in manifest}
    return replace(assembly, manifest=cast(Manifest, manifest), partition_files=files)


def _stored_forms(assemblies: Iterable[Assembly]) -> dict[str, Port]:
    """The form in which each buffer is kept: its methods' if they agree, or else PyTorch's own."""
    ports: dict[str, Port] = {}
    for entry in (entry for assembly in assemblies for entry in assembly.manifest["state"]):
        port = Port.from_json(entry)
        if form(ports.setdefault(entry["model_name"], port)) != form(port):
            ports[entry["model_name"]] = plain_port(port.name, port.shape, port.model_dtype)
    return ports


def _in_state(manifest: Manifest, ports: Mapping[str, Port], offsets: Mapping[str, int]) -> list[dict[str, int]]:
    """For each of the target's partitions, the ports that may lie in the state, with their offsets there.

    A state is read where it lies. It may be written there if nothing needs its old value afterwards.
    """
    places: list[dict[str, int]] = [{} for _ in manifest["partitions"]]
    steps, results = manifest["steps"], manifest["results"]
    for entry, result in zip(manifest["state"], results[len(manifest["outputs"]) :], strict=True):
        name, stored = entry["name"], form(ports[entry["model_name"]])
        last_read = max((at for at, step in enumerate(steps) if name in step["inputs"]), default=0)
        for at, step in enumerate(steps):
            if (index := partition_index(manifest, step)) is None or index >= len(places):
                continue
            partition = all_partitions(manifest)[index]
            wanted = [port for port in partition["inputs"] if port["name"] == name]
            if at >= last_read and name not in results:
                wanted += [port for port in partition["outputs"] if port["name"] == result]
            for port in (port for port in map(Port.from_json, wanted) if form(port) == stored):
                places[index].setdefault(port.name, offsets[entry["model_name"]])
    return places


def _add_files(
    assemblies: Iterable[tuple[str, Assembly]], files: Sequence[Mapping[str, bytes]], suffixes: Mapping[str, str]
) -> None:
    remaining = iter(files)
    for name, assembly in assemblies:
        for index, entry in enumerate(cast(list[dict[str, Any]], assembly.manifest["partitions"])):
            for kind, content in next(remaining).items():
                is_shared = all(each.get(kind) is content for each in files)
                stem = _SHARED if is_shared else f"{identifier(name)}.partition{index}"
                entry[kind] = f"{stem}.{suffixes.get(kind, kind)}"
                assembly.partition_files[entry[kind]] = content

"""The part of a build's report that says how to run it. docs/build-folder.md describes each key."""

from collections.abc import Callable, Mapping
from itertools import groupby
from typing import Any, NotRequired, TypedDict

from ..ir.dtypes import DType

REPORT, CONSTANTS = "report.json", "constants.npz"

PortEntry = dict[str, Any]  # As `Port.to_json` gives it.
Step = dict[str, Any]  # A partition's index, or a CPU call.


class PartitionEntry(TypedDict):
    """It also names a file for each further kind that its back end writes."""

    vela_flags: list[str]
    inputs: list[PortEntry]
    outputs: list[PortEntry]
    unread: list[str]
    tosa: NotRequired[str]
    cycles: NotRequired[int]
    ram_bytes: NotRequired[int]
    flash_bytes: NotRequired[int]


class Hop(TypedDict):
    """Each call takes `step` new steps along an axis of the first input, and answers for the latest `window`."""

    axis: int
    step: int
    window: int
    share: float  # Of the window's multiplications, that a call makes.
    padded: NotRequired[str]  # The first layer that pads along that axis.


class Manifest(TypedDict):
    target: str
    quantised: bool
    inputs: list[PortEntry]
    outputs: list[PortEntry]
    state: list[PortEntry]
    partitions: list[PartitionEntry]
    steps: list[Step]
    results: list[str]
    values: dict[str, PortEntry]
    state_span: NotRequired[list[int]]  # Where the state of several methods starts and stops in their arena.
    guard: NotRequired[list[dict[str, Any]]]  # Each as a `Term`.
    hop: NotRequired[Hop]
    cpu: NotRequired[str]  # Where it is not the default.
    cpu_partitions: NotRequired[list[PartitionEntry]]


def all_partitions(manifest: Mapping[str, Any]) -> list[PartitionEntry]:
    """The target's, and then the CPU's."""
    return [*manifest["partitions"], *manifest.get("cpu_partitions", ())]


def files_named(manifest: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The kind and the name of each file of each partition."""
    entries = (pair for partition in all_partitions(manifest) for pair in partition.items())
    return [(kind, name) for kind, name in entries if isinstance(name, str) and kind != "method"]


def partition_index(manifest: Mapping[str, Any], step: Mapping[str, Any]) -> int | None:
    """A step's place in `all_partitions`. None for a PyTorch call."""
    if "cpu_partition" in step:
        return len(manifest["partitions"]) + int(step["cpu_partition"])
    return None if "op" in step else int(step["partition"])


def is_plain_name(name: object) -> bool:
    """Whether a build may have a file of this name. It may lie in one folder: zephyr/module.yml."""
    if not isinstance(name, str) or not set(name).isdisjoint("\\:\0"):
        return False
    parts = name.split("/")
    return len(parts) <= 2 and parts[0] != REPORT and all(part[:1] not in ("", ".") for part in parts)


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


def model_outputs(manifest: Mapping[str, Any]) -> list[PortEntry]:
    """A port for each of the model's own outputs: the first, where it is split into parts."""
    return [next(ports) for _, ports in groupby(manifest["outputs"], output_name)]


def output_name(port: PortEntry) -> str:
    return str(port.get("model_name", port["name"]))


def system_of(report: Mapping[str, Any]) -> Mapping[str, Any]:
    """What the back end says of the memories around the target."""
    system: Mapping[str, Any] = report.get("system", report.get("board", {}))
    return system

"""The type of report.json. docs/build-folder.md describes each key."""

from collections.abc import Mapping
from typing import Any, NotRequired, Required, TypedDict

from ..runtime.accuracy.errors import Figures, Worst
from .checksums import Checksums, checksums
from .firmware.driver import Driver
from .manifest import Manifest

FORMAT = 2  # The latest. A build is written in the first that can describe it.


class CpuLayer(TypedDict):
    layer: str
    op: str
    source: str
    reason: str
    advice: str


class Layer(TypedDict):
    name: str
    op: str
    module: str
    source: str
    layer: str
    cycles: int
    macs: int
    noise: float
    cpu_cycles: NotRequired[int]
    memory_cycles: NotRequired[int]
    sparse: NotRequired[bool]


class Turn(TypedDict):
    """Some work on one of the two processors."""

    processor: str
    work: str
    cycles: int


class Scheduled(TypedDict):
    layer: str
    cycles: int
    sram_bytes: int


class Accuracy(Figures):
    samples: int
    held_out: bool
    random_data: bool


class Evaluation(TypedDict, total=False):
    samples: Required[int]
    top1: float
    float_top1: float
    wrong: list[str]
    agreement: float | None  # None for an output that decides nothing.
    sqnr_db: float
    by_output: list[float]
    worst_part: Worst | None
    worst_samples: list[Worst]
    by_sample: list[float]
    clipped: dict[str, float]  # The share of each port's values, if any.
    metric: float
    stream: bool


class TrialEntry(TypedDict):
    """A compressed build that the search tried."""

    cycles: int
    flash_bytes: int
    score: float
    kept: bool
    chosen: bool


class SearchEntry(TypedDict):
    goal: float
    unit: str
    before: float
    after: float
    reached: bool
    widened: int
    cycles_before: NotRequired[int]  # With all weights in flash,
    cycles_in_flash: NotRequired[int]  # and so the build's own, if it keeps some in SRAM.
    rescue: NotRequired[bool]
    samples: NotRequired[int]
    trials: NotRequired[list[TrialEntry]]
    digest: str


class RepairEntry(TypedDict):
    layer: str
    op: str
    fault: str
    remedy: str
    tosa: str


class Verification(TypedDict):
    verified: bool
    samples: int
    noise_samples: int
    repairs: list[RepairEntry]
    digest: str


class Costs(TypedDict, total=False):
    """For a target with estimates."""

    cycles: int
    cpu_cycles: int
    ram_bytes: int
    flash_bytes: int
    cpu_flash_bytes: int
    resident_bytes: int  # The part of the RAM that holds weights.
    with_more_ram: dict[str, Any]  # The `ram_bytes` and `latency_ms` that all the board's SRAM would come to.
    latency_ms: float  # Where the clock is known.


class OnBoard(TypedDict, total=False):
    board: str | dict[str, Any]  # Its name, or the system if it has none.
    system: dict[str, Any]
    driver: Driver
    requirements: dict[str, str]
    measured: dict[str, Any]  # What `armpipe measure` found.


class AsMethod(TypedDict, total=False):
    """For a build of one named method, for each of several, and for the whole of those."""

    method: str
    family: str  # The method that this is one size of.
    size: list[int]
    constants: str  # Its file, where each method has its own.
    methods: dict[str, "Report"]  # Of the whole.


class Delivered(TypedDict, total=False):
    checksums: Checksums


class Report(Manifest, Costs, OnBoard, AsMethod, Delivered):
    """That of several methods has only the keys that are about all of them."""

    format: int
    name: str
    versions: dict[str, str]
    estimator: str
    profiles: list[str]
    extensions: list[str]
    operators: int
    cpu_ops: dict[str, int]
    cpu_layers: list[CpuLayer]
    layers: list[Layer]
    schedule: list[Scheduled]
    timeline: NotRequired[list[Turn]]
    notices: list[str]
    preprocessing: NotRequired[dict[str, Any]]
    output_parts: list[dict[str, Any]]  # As `OutputPart.to_json` gives them.
    input_limits: NotRequired[dict[str, list[float | None]]]  # Past these an input's value makes no difference.
    came_quantised: NotRequired[bool]
    accuracy: Accuracy | None
    evaluation: Evaluation | None
    search: SearchEntry | None
    verification: Verification | None
    seconds: dict[str, float]
    emitted: dict[str, list[str]]
    files: list[str]


def with_firmware(
    report: Report,
    name: str,
    emitted: dict[str, list[str]],
    files: Mapping[str, bytes],
    requirements: dict[str, str],
    driver: Driver | None,
) -> Report:
    """The keys that may change once a build is finished."""
    report = {**report, "name": name, "emitted": emitted, "files": sorted(files)}
    report["checksums"] = checksums(report, files)
    if driver:
        report["driver"] = driver
    if driver or any(requirements.values()):
        merged = {**report.get("requirements", {}), **requirements}
        report["requirements"] = {key: text for key, text in merged.items() if text}
    return report


def with_evaluation(report: Report, evaluation: Evaluation) -> Report:
    return {**report, "evaluation": evaluation}

"""armpipe measure"""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..artifact import folder
from ..artifact.firmware.reading import firmware_of
from ..build import Build, backend_of
from ..config.boards import BoardSpec
from ..errors import ArmpipeError
from ..extension import registry
from ..report import page
from ..report.summary import milliseconds
from ..runtime.methods import methods_of
from .console import AsJson, Quiet, print_json, progress, results, warn

_NO_COUNTS = "the board counted no cycles, as in a simulator such as QEMU, so only the outputs were checked"


def measure_command(
    build: Annotated[Path, typer.Argument(help="A build folder. Its report gets the result.")],
    port: Annotated[str, typer.Option(help="The serial port, such as /dev/ttyACM0 or COM3.", metavar="DEVICE")],
    baud: Annotated[int, typer.Option(help="Its speed.", min=1)] = 115200,
    calls: Annotated[int, typer.Option(help="How many inputs to send.", min=1, max=1000)] = 3,
    timeout: Annotated[float, typer.Option(help="For each answer.", metavar="SECONDS", min=0.01, max=1e6)] = 10,
    as_json: AsJson = False,
    quiet: Quiet = False,
) -> None:
    """Run a build on a board: compare its outputs with the host's, and read its cycles.

    Example: armpipe measure out --port /dev/ttyACM0
    """
    with progress(quiet) as shown, shown.stage("measuring", lowering=False):
        measured = measure(Build.load(build), port, baud, timeout, calls)
        with folder.locked(build):
            if Build.load(build).report.get("checksums") != measured.report.get("checksums"):
                raise ArmpipeError(f"{build} was compiled again meanwhile; measure it again")
            measured.save(build)
    reports: dict[str, Any] = dict(methods_of(measured.report))
    warn(
        [_NO_COUNTS] * (not any(own["measured"]["cycles"] + own["measured"]["call_cycles"] for own in reports.values()))
    )
    if as_json:
        print_json(measured.report.get("measured") or {name: own["measured"] for name, own in reports.items()})
    elif not quiet:
        lines = [line for name, own in reports.items() for line in _lines(name if len(reports) > 1 else "", own)]
        results().print("\n".join([f"{measured.report['target']}: the board's outputs are the host's", *lines]))


def measure(build: Build, port: str, baud: int, seconds: float, calls: int) -> Build:
    """The build with `measured` in the report of each method."""
    report, emitted = build.report, build.report.get("emitted", {})
    formats = [record for _, record in registry.installed().formats if record.name in emitted]
    if not (run := next((record.measure for record in formats if record.measure), None)):
        raise ArmpipeError("the build has no runner. Add it with `armpipe emit --format measure`, and flash that")
    firmware = firmware_of(report, build.files, backend_of(build), report["name"])
    for own, counts in zip(
        methods_of(report).values(), run(firmware, port, baud, seconds, calls).values(), strict=True
    ):
        own.update({"measured": _entry(counts["cycles"], counts["cpu_cycles"], calls, firmware.board)})
    build.files.update(page.pages(report))
    return build


def _entry(cycles: int, whole: int, calls: int, board: BoardSpec | None) -> dict[str, Any]:
    """The CPU counts the whole call, unless it sleeps while the NPU works."""
    times = (cycles / board.npu_mhz, whole / (board.cpu_mhz or board.npu_mhz)) if board else (0,)
    return {"calls": calls, "cycles": cycles, "call_cycles": whole, "latency_ms": max(times) / 1000 or None}


def _lines(method: str, report: dict[str, Any]) -> list[str]:
    measured, lines = report["measured"], [f"  method      {method}"] * bool(method)
    if measured["cycles"]:
        lines.append(f"  cycles      {measured['cycles']:,} measured, {report['cycles']:,} estimated")
    if measured["call_cycles"]:
        lines.append(f"  whole call  {measured['call_cycles']:,} cycles of the CPU")
    if measured["latency_ms"]:
        true, estimated = (milliseconds(each["latency_ms"]) for each in (measured, report))
        lines.append(f"  latency     {true} measured, {estimated} estimated")
    return lines

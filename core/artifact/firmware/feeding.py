"""What an integrator must know of a build, and cannot see from its ports."""

from collections.abc import Iterator, Mapping
from typing import Any

from ...ir.guards import Term, input_ranges


def about(report: Mapping[str, Any]) -> dict[str, str]:
    """Facts by their subjects."""
    board = f"{report['board']} ({report['target']})" if "system" in report else report["target"]
    release = report.get("versions", {}).get("armpipe")
    return {"Built for": board + f", by armpipe {release}" * bool(release), **dict(_facts(report))}


def _facts(report: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    stated = report.get("preprocessing", {})
    if "channels" in stated:
        yield "Channel order", stated["channels"].upper() if len(stated["channels"]) < 4 else stated["channels"]
    elif stated.keys() & {"resize", "mean", "std"}:
        yield "Channel order", "that of the picture files: grey, RGB or RGBA"
    if "resize" in stated:
        size = "x".join(map(str, stated["resize"]))
        side = "the shorter side " * (len(stated["resize"]) == 1)
        yield "Pictures", f"resize {side}to {size}" + ", then take the centre" * bool(stated.get("crop"))
    if stated.keys() & {"mean", "std"}:
        yield "Normalisation", f"real value = (pixel / 255 - {stated.get('mean', [0])}) / {stated.get('std', [1])}"
    if "sample_rate" in stated:
        yield "Sample rate", f"{stated['sample_rate']} Hz"
    if "columns" in stated:
        yield "Columns", ", ".join(stated["columns"])
    if "classes" in stated:
        yield "Classes", ", ".join(f"{index} {name}" for index, name in enumerate(stated["classes"]))
    for name, (low, high) in input_ranges(Term.all_of(report.get("guard", ()))).items():
        yield f"Range of {name}", f"{low} to {high}"

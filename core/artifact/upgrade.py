"""Bringing the report of an earlier release up to date, once, as it is loaded. No other code knows the old forms."""

from typing import Any

from ..ir.ports import Port
from ..runtime.accuracy.parts import OutputPart, Purpose
from .manifest import model_outputs


def upgraded(report: dict[str, Any]) -> dict[str, Any]:
    if "methods" in report:
        return {"search": None, **report, "methods": {name: upgraded(own) for name, own in report["methods"].items()}}
    report = {"estimator": "Vela", "preprocessing": {}, "evaluation": None, "search": None, **report}
    if "cycles" in report:
        report.setdefault("cpu_cycles", 0)
    # The first release executed no stream.
    never = {"verified": False, "samples": 0, "noise_samples": 0, "repairs": [], "digest": ""}
    report.setdefault("verification", never if "cycles" in report else None)
    report["layers"] = [{"cpu_cycles": 0, "memory_cycles": 0, "sparse": False, **each} for each in report["layers"]]
    if accuracy := report["accuracy"]:
        report["accuracy"] = {"held_out": False, "worst_part": None, "worst_sample": None, **accuracy}
    if "output_parts" not in report:
        report["output_parts"] = [
            _part(*each).to_json() for each in enumerate(map(Port.from_json, model_outputs(report)))
        ]
    return report


def _part(index: int, port: Port) -> OutputPart:
    """Without the graph, an output is taken for scores, along PyTorch's axis of channels if it is a map."""
    shape, whole = port.model_shape, (None,) * len(port.shape)
    if not port.model_dtype.is_float:
        return OutputPart(index, Purpose.CLASSES, whole)
    several = [axis for axis, size in enumerate(shape) if size > 1]
    axis = (1 if shape[1] > 1 else None) if len(shape) == 4 and len(several) > 1 else max(several, default=None)
    is_fraction = port.zero_point == port.dtype.limits[0] and 255 * (port.scale or 1) < 1.01
    return OutputPart(index, Purpose.PROBABILITIES if is_fraction else Purpose.LOGITS, whole, axis, is_bounded=True)

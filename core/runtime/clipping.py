"""Counting the values that a build's ports cannot hold. They show data that calibration did not cover."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..ir.dtypes import Array
from ..ir.ports import Port
from .accuracy.parts import OutputPart

_WORTH_TELLING = 1e-3  # A range is chosen to clip a few values of a large tensor.


class ClippingWarning(UserWarning):
    """Values lay outside the range of a port."""


class Clipping:
    def __init__(self, report: Mapping[str, Any]) -> None:
        self._inputs = [(entry["model_name"], Port.from_json(entry)) for entry in report["inputs"]]
        self._limits = report.get("input_limits", {})
        is_split = any("part_along" in entry for entry in report["outputs"])
        parts = () if is_split else map(OutputPart.from_json, report["output_parts"])
        # What the model itself bounds lies at the end of its range by right.
        self._parts = [(part, report["outputs"][part.output]) for part in parts if not (part.is_bounded or part.filler)]
        # The ranges of a quantised file are its own, and no calibration changes them.
        self._is_fixed = any(port.ties_away or port.coding for _, port in self._inputs)
        self._clipped, self._all = Counter[str](), Counter[str]()

    def add(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        for (name, port), values in zip(self._inputs, inputs, strict=True):
            if port.scale is not None:
                self._count(name, _beyond(port, values, *self._limits.get(name, ())) > 1)
        for part, entry in self._parts:
            if (port := Port.from_json(entry)).scale is not None:
                values = outputs[part.output]
                self._count(entry["model_name"], part.rows((_beyond(port, values) > -0.5) & (values != 0)))

    def _count(self, name: str, is_clipped: Array) -> None:
        self._clipped[name] += int(is_clipped.sum())
        self._all[name] += is_clipped.size

    def shares(self) -> dict[str, float]:
        return {name: count / self._all[name] for name, count in self._clipped.items() if count and not self._is_fixed}


def _beyond(port: Port, values: Array, least: float | None = None, most: float | None = None) -> Array:
    """How many steps each value lies past the nearer end of the port's range. The model ignores what passes a limit."""
    values = port.channels.normalised(values) if port.channels else values
    values = np.clip(values, -np.inf if least is None else least, np.inf if most is None else most)
    codes = values / (port.scale or 1) + (port.zero_point or 0)
    low, high = port.dtype.limits
    return np.asarray(np.maximum(low - codes, codes - high))


def clipping_notices(shares: Mapping[str, float]) -> list[str]:
    return [
        f"{share:.1%} of the values of {name} are clipped at the end of its range; calibrate on samples like these"
        for name, share in shares.items()
        if share >= _WORTH_TELLING
    ]

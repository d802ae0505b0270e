"""What each output is for. The graph says most of it, the float model's results the rest, and the user can overrule."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...errors import ArmpipeError
from ...ir.dtypes import Array
from ...ir.graph import Node
from .parts import OutputPart, Purpose, runs_of
from .tracing import FEW_CHANNELS, like_sizes, traced_parts

Stated = Mapping[str, tuple[str, int | None]]  # A purpose and an axis, by the output's name. "" is every output.

_UNLIKE_SPREADS = 6.0  # Logits of one classifier vary about alike.
_FEWEST_VALUES = 8  # Of a channel, to tell its spread from.
_OWN_MEANS = 8  # Up to so many results of a linear layer may be a regression, each about a mean of its own.
_DECISIVE_GAP = 0.7  # Between the best two logits, on average: odds of two to one.


def read_parts(outputs: Mapping[str, Node], results: Sequence[Sequence[Array]], stated: Stated) -> list[OutputPart]:
    """`outputs` are of the lowered graph, and `results` the float model's for some samples, if there are any."""
    parts = []
    for index, (name, node) in enumerate(outputs.items()):
        own, traced = [row[index] for row in results], traced_parts(index, node)
        if kind := stated.get(name, stated.get("")):
            parts += [_centred(part, own) for part in _overruled(name, node, traced, Purpose(kind[0]), kind[1])]
        else:
            parts += [_centred(each, own) for part in _gated(traced) for each in _told_apart(_checked(part, own), own)]
    return parts


def _gated(parts: list[OutputPart]) -> list[OutputPart]:
    """A detector joins one probability for each cell to that cell's box and classes."""

    def gate(part: OutputPart) -> int | None:
        for other in parts if part.axis is not None and len(part.runs) > 2 else ():
            differing = [axis for axis, runs in enumerate(other.runs) if runs != part.runs[axis]]
            if other.purpose is Purpose.PROBABILITIES and differing == [part.axis]:
                (start, stop), *more = other.runs[differing[0]] or ((0, 0),)
                if stop == start + 1 and not more:
                    return start
        return None

    return [replace(part, gate=gate(part)) for part in parts]


def _overruled(name: str, node: Node, traced: list[OutputPart], purpose: Purpose, axis: int | None) -> list[OutputPart]:
    if axis is not None and not -node.rank <= axis < node.rank:
        raise ArmpipeError(f"--output-kind gives {name} the axis {axis}, and its shape is {list(node.shape)}")
    if purpose in (Purpose.VALUES, Purpose.RELATIVE) and axis is None:
        return [replace(part, purpose=purpose) for part in traced]
    if axis is None and purpose is Purpose.LOGITS:
        axis = max((at for at, size in enumerate(node.shape) if size > 1), default=None)
    axis = traced[0].axis if axis is None else axis % node.rank
    return [OutputPart(traced[0].output, purpose, (None,) * node.rank, axis, filler=traced[0].filler, is_decisive=True)]


def _rows(part: OutputPart, results: Sequence[Array]) -> Any:
    """A masked array of all samples."""
    rows = np.concatenate([part.rows(result)[part.counted(result)] for result in results])
    return np.ma.masked_where(part.is_masked(rows) | ~np.isfinite(rows), rows)  # type: ignore[no-untyped-call]


def _checked(part: OutputPart, results: Sequence[Array]) -> OutputPart:
    """The graph's reading, less what the results refute."""
    if not results or not (rows := _rows(part, results)).count():
        return part
    if part.filler is not None and np.abs(rows).max() > abs(part.filler) / 4:
        return _checked(replace(part, filler=None), results)
    if part.purpose is Purpose.RELATIVE and rows.min() <= 0:
        return replace(part, purpose=Purpose.VALUES)
    if part.purpose is not Purpose.LOGITS:
        return replace(part, is_decisive=part.decides and (part.axis is not None or part.purpose is Purpose.CLASSES))
    if rows.shape[1] == 1:
        is_near_zero = abs(rows.mean()) <= 8 * rows.std()
        return part if is_near_zero else replace(part, purpose=Purpose.VALUES)
    ranked = np.sort(rows.filled(-np.inf), 1)
    with np.errstate(invalid="ignore"):
        gaps = np.nan_to_num(ranked[:, -1] - ranked[:, -2], posinf=_DECISIVE_GAP)
    is_varied = len(np.unique(rows.argmax(1))) > 1
    if not is_varied and rows.shape[1] <= _OWN_MEANS and len(rows) >= _FEWEST_VALUES:
        return replace(part, purpose=Purpose.VALUES)
    return replace(part, is_decisive=is_varied and bool(gaps.mean() >= _DECISIVE_GAP))


def _told_apart(part: OutputPart, results: Sequence[Array]) -> list[OutputPart]:
    """A few channels that vary by unlike amounts are quantities in unlike units, which the weights have scaled."""
    if not results or part.axis is None or part.purpose not in (Purpose.LOGITS, Purpose.VALUES):
        return [part]
    rows = _rows(part, results)
    if rows.shape[1] > FEW_CHANNELS or rows.count(0).min() < _FEWEST_VALUES:
        return [part]
    # A unit that a ReLU mostly holds at zero is no quantity.
    spreads = np.where((rows != 0).mean(0) > 0.9, rows.std(0).filled(0), 0)
    spreads = np.where(spreads > 1e-6 * np.abs(rows).max(0).filled(0), spreads, spreads.max() or 1)
    if len(groups := like_sizes(spreads, _UNLIKE_SPREADS)) == 1:
        return [part]
    along, size = part.index(results[0].shape)[part.axis].ravel(), results[0].shape[part.axis]
    cut = ((*part.runs[: part.axis], runs_of(np.sort(along[x]), size), *part.runs[part.axis + 1 :]) for x in groups)
    return [replace(part, purpose=Purpose.VALUES, runs=runs, is_decisive=False) for runs in cut]


def _centred(part: OutputPart, results: Sequence[Array]) -> OutputPart:
    if part.purpose not in (Purpose.VALUES, Purpose.LOGITS) or not results:
        return part
    rows = _rows(part, results)
    is_apart = rows.shape[1] <= _OWN_MEANS and rows.count(0).min() >= _FEWEST_VALUES
    centre = rows.mean(0).filled(0) if is_apart else np.array([rows.mean() if rows.count() else 0])
    # What never varies has nothing but its mean to be judged by.
    if rows.count() < 3 or np.abs(rows - centre).max() <= 1e-6 * np.abs(rows).max():
        return part
    return replace(part, centre=tuple(centre.tolist()))

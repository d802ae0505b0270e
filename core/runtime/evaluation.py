"""A finished build on data of the user's choice: top-1, agreement with the float model, SQNR and their own metric."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, repeat, tee

import numpy as np

from ..artifact.schema import Evaluation
from ..data.samples import Sample
from ..errors import ArmpipeError
from ..ir.dtypes import Array
from .accuracy.errors import Errors, decisions, is_right
from .accuracy.parts import find_parts

Runs = Callable[[Iterable[Sequence[Array]]], Iterator[list[Array]]]
Metric = Callable[..., float]

_FOR_PARTS = 16  # The first so many samples say what the outputs' parts are.
_LISTED = 5
_MOST_PLOTTED = 2000


def evaluate(
    data: Iterable[Sample], compiled: Runs, model: Runs | None, output_names: Sequence[str], metric: Metric | None
) -> Evaluation:
    """One pass over the data. Outputs are kept only for a metric."""
    samples, for_build, for_model = tee(data, 3)
    expected: Iterator[list[Array] | None] = model(each.inputs for each in for_model) if model else repeat(None)
    del for_model
    rows = zip(samples, compiled(each.inputs for each in for_build), expected, strict=False)
    first = list(islice(rows, _FOR_PARTS))
    errors = Errors(output_names, find_parts(stacked([want for _, _, want in first if want])))
    names, labels, right, float_right, agreeing, kept = [], [], [], [], [], []
    for sample, got, want in (row for some in (first, rows) for row in some):
        names.append(sample.name)
        if want:
            errors.add(want, got)
            agreeing.append(float(np.mean(decisions(want[0]) == decisions(got[0]))))
        if sample.label is not None:
            labels.append(sample.label)
        if sample.label is not None and (not metric or (decisions(got[0]).size == 1 and got[0].size > 1)):
            right.append(is_right(got[0], sample.label, sample.name))
            float_right += [is_right(want[0], sample.label, sample.name)] if want else []
        if metric:
            kept.append((want, got))
    if not model and not labels:
        raise ArmpipeError("there is nothing to judge the outputs by: give the labels, the float model, or both")
    result: Evaluation = {"samples": len(names)}
    if right:
        result["top1"] = float(np.mean(right))
        result["wrong"] = list(islice((name for name, is_so in zip(names, right, strict=False) if not is_so), _LISTED))
    if float_right:
        result["float_top1"] = float(np.mean(float_right))
    if model:
        figures, by_sample = errors.figures(names), errors.by_sample()
        result["agreement"] = float(np.mean(agreeing))
        result["sqnr_db"], result["by_output"] = figures["sqnr_db"], figures["by_output"]
        result["worst_part"] = figures["worst_part"]
        result["worst_samples"] = [{"name": names[i], "sqnr_db": by_sample[i]} for i in np.argsort(by_sample)[:_LISTED]]
        groups = np.array_split(by_sample, min(len(by_sample), _MOST_PLOTTED))
        result["by_sample"] = [float(group.min()) for group in groups]
    if metric:
        references = stacked([want for want, _ in kept if want]) if model else [np.array(labels)]
        result["metric"] = measured(metric, references, stacked([got for _, got in kept]), labels)
    return result


def stacked(rows: Sequence[Sequence[Array]]) -> list[Array]:
    return [np.stack(column) for column in zip(*rows, strict=True)]


def measured(metric: Metric, expected: list[Array], actual: list[Array], labels: Sequence[int] | None) -> float:
    """A metric that has a parameter `labels` is given them."""
    name = getattr(metric, "__name__", "metric")
    wants_labels = "labels" in list(inspect.signature(metric).parameters)[2:]
    if wants_labels and not labels:
        raise ArmpipeError(f"the metric {name} takes labels, and the data has none")
    try:
        value = float(metric(expected, actual, **({"labels": np.array(labels)} if wants_labels else {})))
    except Exception as error:
        raise ArmpipeError(
            f"the metric {name} failed: {type(error).__name__}: {error}. It is called with two lists of arrays, the "
            "expected and the compiled outputs, and must give a number"
        ) from error
    if math.isnan(value):
        raise ArmpipeError(f"the metric {name} gave NaN")
    return value

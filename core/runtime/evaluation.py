"""A finished build on data of the user's choice: top-1, agreement with the float model, SQNR and their own metric."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, repeat, tee

import numpy as np

from ..artifact.manifest import model_outputs, output_name
from ..artifact.schema import Evaluation, Report
from ..data.samples import Sample
from ..errors import ArmpipeError
from ..ir.dtypes import Array
from .accuracy.errors import Errors, is_right
from .accuracy.parts import OutputPart, Purpose
from .clipping import Clipping

Runs = Callable[[Iterable[Sequence[Array]]], Iterator[list[Array]]]
Metric = Callable[..., float]

_LISTED = 5
_MOST_PLOTTED = 2000


def evaluate(
    data: Iterable[Sample],
    compiled: Runs,
    model: Runs | None,
    report: Report,
    metric: Metric | None,
) -> Evaluation:
    """One pass over the data. Outputs are kept only for a metric."""
    samples, for_build, for_model = tee(data, 3)
    expected: Iterator[list[Array] | None] = model(each.inputs for each in for_model) if model else repeat(None)
    del for_model
    rows = zip(samples, compiled(each.inputs for each in for_build), expected, strict=False)
    parts = list(map(OutputPart.from_json, report["output_parts"]))
    errors, clipping = Errors(list(map(output_name, model_outputs(report))), parts), Clipping(report)
    names, labels, right, float_right, kept = [], [], [], [], []
    for sample, got, want in rows:
        names.append(sample.name)
        clipping.add(sample.inputs, got)
        if want:
            errors.add(want, got)
        if sample.label is not None:
            labels.append(sample.label)
        if sample.label is not None and (not metric or 1 < got[0].size == max(got[0].shape)):
            right.append(is_right(parts[0], got[0], sample.label, sample.name))
            if sample.among and got[0].dtype.kind != "f" and got[0].item() >= sample.among:
                raise ArmpipeError(
                    f"the data has {sample.among} classes, and the model picks class {got[0].item()}; "
                    "give all their names in the model's order, as in --classes a,b,c or --classes FILE"
                )
            float_right += [is_right(parts[0], want[0], sample.label, sample.name)] if want else []
        if metric:
            kept.append((want, got))
    if not model and not labels:
        raise ArmpipeError("there is nothing to judge the outputs by: give the labels, the float model, or both")
    result: Evaluation = {"samples": len(names), "clipped": clipping.shares()}
    if right:
        result["top1"] = float(np.mean(right))
        result["wrong"] = list(islice((name for name, is_so in zip(names, right, strict=False) if not is_so), _LISTED))
    if float_right:
        result["float_top1"] = float(np.mean(float_right))
    if model:
        figures, by_sample = errors.figures(names), errors.by_sample()
        first = [each for each in errors.parts if each.part.output == 0]
        deciding = [each for each in first if each.part.decides]
        is_ranked = len(first) == 1 and parts[0].axis is not None and parts[0].purpose is Purpose.VALUES
        result["agreement"] = min((each.agreement for each in (first if is_ranked else deciding)), default=None)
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

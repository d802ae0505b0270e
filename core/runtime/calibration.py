"""The data that a compile calibrates on and checks with."""

from collections.abc import Iterator, Sized
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ..config.preprocessing import Preprocessing
from ..data import samples
from ..data.classes import UnclearClasses, class_count
from ..data.dataset import sample_name
from ..data.holdout import Data, loud_samples
from ..data.labels import is_index
from ..data.sources import column_names, is_path
from ..errors import ArmpipeError
from ..extension.request import Request
from ..frontend.program import Program

ON_NOISE = "calibrated on random data: cycles and memory hold, but scales and accuracy do not"


def calibration_data(program: Program, source: Any, labels: Any, request: Request) -> Data | None:
    """What there is to say about it goes into the program's notices."""
    if source is not None:
        data = _read(program, source, labels, request)
        program.notices += loud_samples(data, program.input_names) if request.target.quantised else []
        return data
    if labels is not None:
        raise ArmpipeError("--labels are those of the calibration samples; give these with --calibration")
    if request.recipe.options.random_calibration:
        program.notices.append(ON_NOISE)
    elif not program.is_integer and not (
        request.target.quantised and any(n.dtype.is_float for n in program.graph.users())
    ):
        return None
    # Unless asked for, noise is only to check the build with.
    return Data(samples.random(program.signature, program.codings), is_random=True)


def with_column_names(request: Request, program: Program, source: Any, labels: Any = None) -> Request:
    """The request with a CSV file's header as its `columns` and the data's `classes`, to read later files by."""
    options, how = request.recipe.options, request.preprocessing
    if not options.columns and (names := column_names(source, program.signature, how)):
        options = replace(options, columns=names)
    is_listed = is_path(labels) or isinstance(labels, Sized)
    if not options.classes and (is_listed or (labels is None and is_path(source))):
        with suppress(ArmpipeError):  # Reading the samples reports what matters of that.
            names, count = _opened(program, source, labels, how).classes, _class_count(program)
            gives_index = not program.graph.outputs[0].dtype.is_float
            if len(names) == count or (gives_index and len(names) > 1 and not is_index(names[0])):
                options = replace(options, classes=names)
    return replace(request, recipe=replace(request.recipe, options=options))


def _class_count(program: Program) -> int | None:
    return class_count(program.graph.outputs[0].shape, program.graph.outputs[0].dtype)


def _opened(program: Program, source: Any, labels: Any, how: Preprocessing) -> samples.Dataset:
    count = _class_count(program)
    return samples.open_data(source, program.signature, labels=labels, preprocessing=how, class_count=count)


def _read(program: Program, source: Any, labels: Any, request: Request) -> Data:
    options, coding = request.recipe.options, program.codings.get(next(iter(program.input_names), ""))
    how = replace(request.preprocessing, has_state=bool(program.state), coding=coding)
    name, dataset = partial(sample_name, source, program.signature, how), None
    try:
        dataset = _opened(program, source, labels, how) if labels is not None or options.has_goal else None
    except UnclearClasses:
        if labels is not None or options.max_top1_drop is not None:
            raise
    if dataset is None:
        return Data(samples.read(source, program.signature, preprocessing=how), name=name)
    found: list[int] = []

    def chunks() -> Iterator[tuple[samples.Samples, list[int]]]:
        for sample in dataset:
            found.extend([] if sample.label is None else [sample.label])
            yield [x[None] for x in sample.inputs], [0] * isinstance(sample.inputs, samples.Start)

    return Data(samples.spooled(chunks(), program.signature), labels=found or None, name=name)

"""The data that a compile calibrates on and checks with."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from ..data import samples
from ..data.holdout import Data, loud_samples
from ..data.sources import column_names
from ..errors import ArmpipeError
from ..extension.request import Request
from ..frontend.program import Program
from ..ir.dtypes import Array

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
    elif not request.target.quantised or not any(
        n.dtype.is_float for n in (*program.graph.inputs, *program.graph.nodes())
    ):
        return None
    return Data(samples.random(program.signature), is_random=True)  # Unless asked for, only to check the build with.


def with_column_names(request: Request, program: Program, source: Any) -> Request:
    """The request with a CSV file's header as its `columns`, so that later files are read by name too."""
    options = request.recipe.options
    if options.columns or not (names := column_names(source, program.signature, request.preprocessing)):
        return request
    return replace(request, recipe=replace(request.recipe, options=replace(options, columns=names)))


def _read(program: Program, source: Any, labels: Any, request: Request) -> Data:
    opened = partial(samples.open_data, source, program.signature, preprocessing=request.preprocessing)

    def name(index: int) -> str:
        """Only files have names of their own, and only they can be read again."""
        return (
            next(islice(opened(), index, None)).name
            if isinstance(source, str | os.PathLike) and Path(source).is_dir()
            else str(index)
        )

    if labels is None and not request.recipe.options.has_goal:
        return Data(samples.read(source, program.signature, preprocessing=request.preprocessing), name=name)
    found: list[int] = []

    def inputs() -> Iterator[tuple[Array, ...]]:
        for sample in opened(labels=labels):
            found.extend([] if sample.label is None else [sample.label])
            yield tuple(x[None] for x in sample.inputs)

    return Data(samples.read(inputs(), program.signature), labels=found or None, name=name)

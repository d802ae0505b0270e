"""Measuring a build against the float model."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..frontend.program import Program
from ..frontend.samples import Samples
from ..ir.dtypes import Array
from ..ir.graph import Graph
from ..tosa.evaluate import to_numpy, to_torch
from ..tosa.interpret import interpret
from . import runner
from .result import Build

EXACT_DB = 150.0
_ELEMENTS = 1 << 24  # Of all tensors over all checked samples, which keeps the check to about a second.
_MOST_SAMPLES = 16
_POOR_DB = 15.0


def sqnr(expected: Array, actual: Array) -> float:
    """Signal to quantisation noise, in dB. Values that are equally infinite or undefined on both sides agree."""
    want, got = expected.astype(np.float64), actual.astype(np.float64)
    agree = (want == got) | (np.isnan(want) & np.isnan(got))
    with np.errstate(all="ignore"):
        noise = float(np.square(want - got)[~agree].sum())
        signal = float(np.square(want[np.isfinite(want)]).sum())
    if not noise:
        return EXACT_DB
    return min(10 * math.log10(signal / noise), EXACT_DB) if signal and math.isfinite(noise) else -EXACT_DB


@torch.no_grad()
def run_float(program: Program, samples: Samples) -> tuple[Samples, Samples]:
    """PyTorch's own outputs for each sample in turn, and the state that each began with."""
    state = [to_torch(first)[None] for first in program.state.values()]
    count, rows = len(program.output_names), []
    for index in range(len(samples[0]) if samples else 1):
        results = interpret(program.graph, [*(to_torch(column[index : index + 1]) for column in samples), *state])
        rows.append([*results[:count], *state])
        state = results[count:]
    columns = [to_numpy(torch.cat(column)) for column in zip(*rows, strict=True)]
    return columns[:count], columns[count:]


@torch.no_grad()
def run_graphs(build: Build, graphs: Sequence[Graph], samples: Samples) -> Samples:
    """The build's outputs, with its partitions evaluated in torch: on integers the same bits, and far sooner."""

    def execute(index: int, inputs: list[Array]) -> list[Array]:
        return [to_numpy(value[0]) for value in interpret(graphs[index], [to_torch(x)[None] for x in inputs])]

    return runner.run(build.report, build.files, samples, execute)


def few_of(samples: Samples, program: Program, at_least: int = 2) -> Samples:
    """As many samples as are quick to run, spread over the data unless state ties each to the one before."""
    work = sum(node.size for node in program.graph.nodes() if not node.is_constant)
    count = max(min(_ELEMENTS // max(work, 1), _MOST_SAMPLES), at_least)
    total = len(samples[0]) if samples else 1
    spread = np.linspace(0, total - 1, min(count, total)).round().astype(int)
    return [column[:count] if program.state else column[spread] for column in samples]


def record(build: Build, graphs: Sequence[Graph], program: Program, data: Samples | None, is_random: bool) -> None:
    """Add the build's accuracy to its report, with a warning if that is poor."""
    build.report["accuracy"] = None
    if data is None:
        return
    few = few_of(data, program)
    expected, actual = run_float(program, few)[0], run_graphs(build, graphs, few)
    decibels = [round(sqnr(want, got), 1) for want, got in zip(expected, actual, strict=True)]
    accuracy = {"sqnr_db": min(decibels), "by_output": decibels, "samples": len(actual[0]), "random_data": is_random}
    build.report["accuracy"] = accuracy
    if min(decibels) < _POOR_DB:
        warning = f"accuracy is poor: {min(decibels)} dB on {program.output_names[np.argmin(decibels)]}"
        if build.report["quantised"]:
            warning += f". Most noise comes from {noisiest(build.report)}; --min-sqnr widens the layers that matter"
        build.report["notices"].append(warning)


def noisiest(report: Mapping[str, Any]) -> str:
    layers = sorted(report["layers"], key=lambda layer: -layer["noise"])
    return ", ".join(list(dict.fromkeys(layer["layer"] for layer in layers))[:3]) or "no layer in particular"

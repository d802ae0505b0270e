"""Letting state saturate. A few cells of a trained LSTM count up behind their tanh, and would set the scale."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ..data.holdout import Data
from ..data.samples import Samples
from ..frontend.emitting import Emitter
from ..frontend.program import Program
from ..ir.dtypes import Array, DType
from ..ir.graph import Graph, Origin
from .accuracy.sqnr import sqnr
from .float_model import FloatFile, FloatProgram
from .recordings import NextState

Limits = Mapping[str, float]  # By the state's name.

_OUTLYING, _USUAL = 64.0, 0.9  # A peak is so many times this quantile of a state's sizes.
_CANDIDATES = (16, 64)  # Limits, as multiples of that quantile.
_CALLS, _WORTH_DB = 1024, 3.0


def state_limits(model: FloatProgram | FloatFile, program: Program, data: Data, states: Samples) -> Limits:
    """Where the float model, with its state rounded to 16 bits, does clearly better for a clamp."""
    named, steps = dict(zip(program.state, states, strict=True)), max(data.recordings, key=len)[-_CALLS:]
    sizes = {name: np.abs(x[x != 0]) for name, x in named.items() if x.dtype == np.float32 and x.any()}
    usual = {name: float(np.quantile(x, _USUAL)) for name, x in sizes.items()}
    peaks = {name: peak for name, x in sizes.items() if _OUTLYING * usual[name] < (peak := float(x.max())) < np.inf}
    if not peaks:
        return {}

    def outputs(stored: Callable[[str, Array], Array]) -> list[Array]:
        state, rows = {name: x[steps[0], ...] for name, x in named.items()}, []
        for index in steps:
            given = {name: stored(name, x) if name in peaks else x for name, x in state.items()}
            rows.append(model([column[index, ...] for column in data.samples], given))
            state = model.values_of(named)
        return list(map(np.stack, zip(*rows, strict=True)))

    def decibels(limits: Limits) -> float:
        def rounded(name: str, x: Array) -> Array:
            step = np.float32(limits[name] / DType.INT16.limits[1])
            return np.asarray(np.rint(x.clip(-limits[name], limits[name]) / step) * step)

        return min(map(sqnr, exact, outputs(rounded)))

    exact = outputs(lambda _, x: x)
    candidates = [{name: times * usual[name] for name in peaks} for times in _CANDIDATES]
    scores = [decibels(peaks) + _WORTH_DB, *map(decibels, candidates)]
    return [{}, *candidates][int(np.argmax(scores))]


def clamped(states: Sequence[Array], program: Program, limits: Limits) -> list[Array]:
    pairs = zip(program.state, states, strict=True)
    return [x.clip(-limits[name], limits[name]) if name in limits else x for name, x in pairs]


def clamping(step: NextState, program: Program, limits: Limits) -> NextState:
    return lambda sample, state: clamped(step(sample, state), program, limits)


def with_clamps(program: Program, limits: Limits) -> Graph:
    """On the next value of each state that has a limit."""
    outputs, first = list(program.graph.outputs), len(program.output_names)
    for at, name in enumerate(program.state, first):
        if name in limits:
            emit = Emitter(Origin(f"{name}.clamp", "aten.clamp"))
            outputs[at] = emit.call("aten.clamp.default", {"x": outputs[at], "min": -limits[name], "max": limits[name]})
    return Graph(program.graph.inputs, outputs)

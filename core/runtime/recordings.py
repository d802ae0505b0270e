"""Samples for what the given ones leave out: sound that is quieter, and state that has run for longer."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from ..config.options import Options
from ..data.arrays import Samples, Sequences
from ..data.holdout import Data, spread, taken
from ..data.signals import grid_of, is_waveform
from ..errors import ArmpipeError
from ..frontend.files import Imported
from ..frontend.loading import Loaded
from ..frontend.program import Program
from ..ir.dtypes import Array
from ..passes.interpret import interpret
from ..tosa.evaluate import to_numpy, to_torch
from .float_model import FloatFile
from .selfcheck import Calls

NextState = Callable[[Sequence[Array], Sequence[Array]], list[Array]]  # From one call's inputs and the state before it.

_QUIETER, _QUIET_SHARE = 0.1, 3  # 20 dB, for one sample or recording in so many.
_LONG, _BLOCK, _PROBE = 1024, 8, 24  # Calls: of a long run, of each piece that it is drawn from, and of a probe.
_GROWTH = 1.15
_DOUBLINGS = 14
_FAR = 64  # Times the growth of a long run, for state without a bound.


def with_quiet_copies(data: Data, has_state: bool) -> Data:
    """A microphone's level is not the calibration's."""
    sounds = [at for at, column in enumerate(data.samples) if is_waveform(column)]
    if not sounds:
        return data
    units = data.recordings if has_state else [range(at, at + 1) for at in range(len(data))]
    chosen = [list(units[at]) for at in spread(range(len(units)), -(-len(units) // _QUIET_SHARE))]
    more = _extended(data, [each[: -(-len(data) // _QUIET_SHARE)] for each in chosen], "20 dB quieter")
    for at in sounds:
        step, column = grid_of(data.samples[at]) or 1, more.samples[at]
        column[len(data) :] = np.rint(column[len(data) :] * (_QUIETER / step)) * step
    return more


def _extended(data: Data, recordings: Sequence[Sequence[int]], how: str) -> Data:
    """With more recordings, made of the samples at these indices."""
    indices = [*range(len(data)), *(index for recording in recordings for index in recording)]
    columns = Sequences(taken(column, indices) for column in data.samples)
    columns.starts = (*data.starts, *np.cumsum([len(data), *map(len, recordings[:-1])]).tolist())

    def name(index: int) -> str:
        return data.name(indices[index]) + f" ({how})" * (index >= len(data))

    return replace(data, samples=columns, name=name, labels=data.labels and [data.labels[at] for at in indices])


def next_state(program: Program, loaded: Loaded, options: Options) -> NextState:
    """By the file's own runtime where the state passes through its ports, since that is far quicker than the graph."""
    if isinstance(loaded, Imported) and program.state.keys() <= set(loaded.pairs.values()):
        model = FloatFile(loaded, options)

        def by_runtime(sample: Sequence[Array], state: Sequence[Array]) -> list[Array]:
            model(sample, dict(zip(program.state, state, strict=True)))
            after = zip(model.values_of(program.state).values(), state, strict=True)
            return [x.astype(before.dtype) for x, before in after]

        return by_runtime

    @torch.no_grad()
    def by_graph(sample: Sequence[Array], state: Sequence[Array]) -> list[Array]:
        results = interpret(program.graph, [to_torch(x)[None] for x in (*sample, *state)])
        return [to_numpy(x[0]) for x in results[-len(state) :]]

    return by_graph


def states(step: NextState, data: Data, steps: Sequence[int], first: Iterable[Array]) -> Samples:
    """The state before each of these calls in turn, and after the last."""
    rows = [[np.asarray(x) for x in first]]
    for index in steps:
        rows.append(step([column[index, ...] for column in data.samples], rows[-1]))
    return list(map(np.stack, zip(*rows, strict=True)))


def with_long_runs(calls: Calls, step: NextState, is_judged_far: bool) -> Calls:
    """Firmware runs for longer than calibration. State is run until it settles, or is bounded by its update rule.

    State without a bound gets a run from far out, which is never calibrated on, to show what a build makes of it.
    """
    program, data = calls.program, calls.data
    with suppress(ArmpipeError):  # A model that cannot run so long, as with a full cache, is reset by its caller.
        starts = np.random.default_rng(0).integers(len(data), size=min(_LONG, 4 * calls.affordable) // _BLOCK + 2)
        steps = ((starts[:, None] + np.arange(_BLOCK)).ravel() % len(data)).tolist()
        run = states(step, data, steps, program.state.values())
        growing = [at for at, x in enumerate(run) if _size(x) > _GROWTH * _size(x[: len(x) // 2]) or _drifts(x)]
        probe = steps[:_PROBE]
        settled = _settled(step, data, probe, run, growing) if growing else []
        if settled is not None:
            is_larger = any(_size(x) > _GROWTH * _size(own) for x, own in zip(run, calls.states, strict=True))
            is_longer = len(data.starts) == 1 and len(steps) > 2 * len(data)
            if is_larger or (is_longer and _remembers(step, data, probe, run)):
                calls = _with_run(calls, steps, run, "in a long run")
            return _with_run(calls, probe, settled, "once the state has settled") if settled else calls
        if is_judged_far and len(data.starts) == 1:
            far = states(step, data, probe, _scaled(run, growing, _FAR))
            names = " and ".join(list(program.state)[at] for at in growing)
            calls = _with_run(calls, probe, far, "far into a run")
            return replace(calls, unseen=range(len(data), len(calls.data)), unbounded=names)
    return calls


def _with_run(calls: Calls, steps: Sequence[int], run: Samples, how: str) -> Calls:
    more = [np.concatenate([own, x[:-1]]) for own, x in zip(calls.states, run, strict=True)]
    made_up = range(len(calls.data) - len(calls.made_up), len(calls.data) + len(steps))
    return replace(calls, data=_extended(calls.data, [steps], how), states=more, made_up=made_up)


def _remembers(step: NextState, data: Data, probe: Sequence[int], run: Samples) -> bool:
    """Whether runs from two states stay apart, so that rounding errors have time to gather."""
    ones, others = (states(step, data, probe, [x[at] for x in run]) for at in (1, -1))
    gaps = (x.astype(np.float64) - y for x, y in zip(ones, others, strict=True))
    return any(_size(gap[-1]) > _size(gap[0]) / 2 for gap in gaps)


def _size(x: Array) -> float:
    return float(np.abs(x.astype(np.float64)).max())


def _length(x: Array) -> float:
    return float(np.linalg.norm(x.astype(np.float64)))


def _drifts(x: Array) -> bool:
    """Whether it only ever moves one way, as a counter does that starts high."""
    steps = np.diff(x.astype(np.float64).reshape(len(x), -1)[len(x) // 2 :], axis=0)
    return bool(((steps > 0).all(0) | (steps < 0).all(0)).any())


def _scaled(run: Samples, growing: Sequence[int], factor: float) -> list[Array]:
    """The last state, with what has grown taken so many times as far."""
    return [(x[0] + (x[-1] - x[0]) * factor).astype(x.dtype) if at in growing else x[-1] for at, x in enumerate(run)]


def _settled(step: NextState, data: Data, probe: Sequence[int], run: Samples, growing: Sequence[int]) -> Samples | None:
    """A short run from so far out that the update rule pulls the state back. None if it never does."""
    inner = states(step, data, probe, _scaled(run, growing, 1))
    for doubling in range(1, _DOUBLINGS):
        outer = states(step, data, probe, _scaled(run, growing, 2**doubling))

        def is_pulled(x: Array, y: Array) -> bool:
            """By length, which does not swing as a resonator turns."""
            forgets = _length(x[-1] - y[-1]) < (1 - 1e-4) * _length(x[0] - y[0])
            return _length(x[-1]) <= _length(x[0]) * (1 if forgets else 0.9)

        if all(is_pulled(outer[at], inner[at]) for at in growing):
            return states(step, data, probe, [x[1] for x in outer])
        inner = outer
    return None

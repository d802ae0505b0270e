"""Seeded inputs for a self-test, and what the reference model makes of them."""

import math
from collections.abc import Mapping
from contextlib import suppress
from itertools import product

import numpy as np

from ...errors import ArmpipeError
from ...extension.records.backends import Backend
from ...ir.dtypes import Array, DType
from ...ir.guards import Term, input_ranges
from ...ir.ports import Port
from ...runtime import runner
from ...runtime.execution import executor
from ...runtime.methods import State, carried
from ..manifest import Manifest

_PERIOD = 1021  # Noise repeats, so that firmware stores little of it. No likely shape is a multiple of this prime.

Golden = tuple[list[Array], list[Array]]


def golden_calls(
    methods: Mapping[str, Manifest],
    files: Mapping[str, bytes],
    fixed: Mapping[str, Mapping[str, Array]],
    backend: Backend,
    calls: int,
) -> dict[str, Golden]:
    """The methods are called in turn, each so many times."""
    inputs = {name: list(map(Port.from_json, own["inputs"])) for name, own in methods.items()}

    def outputs_of(given: Mapping[str, list[Array]]) -> dict[str, list[Array]]:
        rows: dict[str, list[list[Array]]] = {name: [] for name in methods}
        shared: State = {}
        for call, (name, own) in product(range(calls), methods.items()):
            sample = [port.decode(column[call]) for port, column in zip(inputs[name], given[name], strict=True)]
            with carried(own, shared) as state:
                execute = executor(own, files, backend, "reference")
                (row,) = runner.calls(own, fixed[name], [sample], execute, state, joined=False)
            rows[name].append([Port.from_json(port).encode(x) for port, x in zip(own["outputs"], row, strict=True)])
        return {name: list(map(np.stack, zip(*each, strict=True))) for name, each in rows.items()}

    def attempt(integers: range | None) -> dict[str, Golden]:
        generator = np.random.default_rng(0)
        given = {name: [_noise(generator, port, calls, integers) for port in inputs[name]] for name in methods}
        for name, own in methods.items():
            ranges = input_ranges(Term.all_of(own.get("guard", ())))
            given[name] = [
                x.clip(*ranges[port.name]).astype(x.dtype) if port.name in ranges else x
                for port, x in zip(inputs[name], given[name], strict=True)
            ]
        return {name: (given[name], outputs) for name, outputs in outputs_of(given).items()}

    # An index may have only one row to choose, a divisor cannot be 0, and the positions in a cache must differ.
    for integers in (range(2), range(1), range(1, 2)):
        with suppress(ArmpipeError):
            return attempt(integers)
    return attempt(None)


def _noise(generator: np.random.Generator, port: Port, calls: int, integers: range | None) -> Array:
    """Codes around the middle of a port's range. The model's own integers are some of these, or count up."""
    shape = (calls, *port.shape)
    if port.dtype.is_float:
        return np.resize(generator.normal(size=_PERIOD), shape).astype(port.dtype.numpy)
    if port.scale is None and not (port.dtype is DType.UINT8 and len(port.shape) > 2):
        if integers or port.model_dtype is DType.BOOL:
            return np.resize(generator.choice(integers or range(2), _PERIOD), shape).astype(port.dtype.numpy)
        return np.resize(np.arange(math.prod(port.shape)), shape).astype(port.dtype.numpy)
    low, high = port.dtype.limits
    codes = generator.normal((low + high) / 2, (high - low) / 8, _PERIOD).clip(low, high)
    return np.resize(codes, shape).astype(port.dtype.numpy)

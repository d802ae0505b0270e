"""A routine while it is written: its steps, its constants and its buffers."""

import math
import re
from dataclasses import dataclass, field
from textwrap import indent

from armpipe import api

from .cost import Work
from .library import definitions
from .views import C_TYPES, Shape, View

_ALIGNMENT = 16
_ARRAY = re.compile(r"\b(?:t|k|in)\d+\b")


@dataclass(frozen=True)
class Code:
    """Some statements, and what it takes to run them."""

    text: str = ""
    work: Work = field(default_factory=Work)

    def __add__(self, other: "Code") -> "Code":
        return Code("\n".join(filter(None, (self.text, other.text))), self.work + other.work)

    def inside(self, head: str = "", times: float = 1) -> "Code":
        """As the block of a statement, which runs it so many times."""
        lines = indent(self.text, "    ", lambda line: not line.startswith("#"))
        return Code(f"{head} {{\n{lines}\n}}".lstrip(), self.work * times)


@dataclass(frozen=True)
class _Step:
    origin: api.Origin
    code: Code
    macs: int


class RoutineWriter:
    def __init__(self, helium: bool, inputs: int) -> None:
        self.helium = helium
        self._inputs = [f"in{index}" for index in range(inputs)]
        self._steps: list[_Step] = []
        self._constants: dict[str, api.Array] = {}
        self._buffers: dict[str, View] = {}

    def constant(self, values: api.Array, dtype: api.DType) -> View:
        name = f"k{len(self._constants)}"
        self._constants[name] = values.astype(dtype.numpy, order="C", copy=False)
        return View.of(name, dtype, values.shape)

    def buffer(self, dtype: api.DType, shape: Shape) -> View:
        """Scratch memory, which lives from the first step that names it to the last."""
        name = f"t{len(self._buffers)}"
        self._buffers[name] = View.of(name, dtype, shape)
        return self._buffers[name]

    def add(self, origin: api.Origin, code: Code, macs: int = 0) -> None:
        self._steps.append(_Step(origin, code, macs))

    @property
    def work(self) -> Work:
        return sum((step.code.work for step in self._steps), Work())

    def routine(self) -> api.Routine:
        lifetimes = self._lifetimes()
        offsets, size = api.allocate([[lifetime] for lifetime in lifetimes.values()], _ALIGNMENT)
        steps = "\n".join(step.code.inside().text for step in self._steps)
        named = set(_ARRAY.findall(steps))
        lines = [f"(void){name};" for name in (*self._inputs, "scratch") if name not in named]
        for name, offset in zip(lifetimes, offsets, strict=True):
            element = C_TYPES[self._buffers[name].dtype]
            lines.append(f"{element} *const {name} = ({element} *)(void *)(scratch + {offset});")
        return api.Routine(
            "\n".join([*lines, steps]),
            definitions=definitions(steps, self.helium),
            constants={name: values for name, values in self._constants.items() if name in named},
            scratch_bytes=size,
            cycles=round(self.work.cycles),
        )

    def estimate(self) -> api.Estimate:
        routine, lifetimes = self.routine(), self._lifetimes().values()
        rows = tuple(
            api.Operation(
                step.origin,
                round(step.code.work.cycles),
                step.macs,
                sum(each.nbytes for each in lifetimes if each.first <= index <= each.last),
            )
            for index, step in enumerate(self._steps)
        )
        flash = sum(values.nbytes for values in routine.constants.values())
        return api.Estimate(sum(row.cycles for row in rows), routine.scratch_bytes, flash, rows)

    def _lifetimes(self) -> dict[str, api.Lifetime]:
        lifetimes: dict[str, api.Lifetime] = {}
        for index, step in enumerate(self._steps):
            for name in _ARRAY.findall(step.code.text):
                if view := self._buffers.get(name):
                    first = lifetimes[name].first if name in lifetimes else index
                    lifetimes[name] = api.Lifetime(math.prod(view.shape) * view.dtype.numpy.itemsize, first, index)
        return lifetimes

"""The one memory plan: a build's steps as tasks, and a place for each value for as long as it lives."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from ...extension.records.formats import Buffer, CpuStep, Firmware, NpuStep, Routine, Schedule, Slot, State, Task
from ...ir.allocation import Lifetime, aligned, allocate
from ...ir.dtypes import Array
from ...ir.ports import Port
from .host import Host

# Estimates, from the instructions of the loops that firmware has for them.
_BYTES_A_CYCLE = 2  # Of a copy.
_CYCLES_A_CONVERSION = 16  # Of one element to another scale, type or order of axes.


def form(port: Port) -> Port:
    """What two ports must share for the bytes of one to serve as the other's."""
    return replace(port, name="", model_dtype=port.dtype, channels=None)


@dataclass(eq=False)
class _Place:
    """A buffer whose offset may still be open. It lives from one task to another."""

    port: Port
    first: int = -1
    last: int = -1
    offset: int | None = None  # Only that of an NPU's slot, or of state in the arena, is given.
    constant: Array | None = None
    is_state: bool = False

    @property
    def is_free(self) -> bool:
        return self.offset is None and self.constant is None and not self.is_state


def _kept(state: State) -> _Place:
    return _Place(state.port, offset=state.offset, is_state=True)


@dataclass
class _Task:
    step: NpuStep | CpuStep | None
    inputs: list[_Place | None]
    outputs: list[_Place | None]
    routine: Routine | None = None


@dataclass
class _Planner:
    """It first copies each value into and out of the NPU's slots. `_Layout` then leaves out the copies that it can."""

    firmware: Firmware
    host: Host
    tasks: list[_Task] = field(default_factory=list)
    places: dict[str, dict[Port, _Place]] = field(default_factory=lambda: defaultdict(dict))  # By value and form.

    def run(self) -> tuple[list[_Place], list[_Place]]:
        inputs = [self._written(port) for port in self.firmware.inputs]
        handed_on = {state.value for state in self.firmware.state if state.value != state.port.name}
        for state in self.firmware.state:  # All are read before any is written, as one may take another's value.
            if state.offset is None or state.port.name in handed_on:
                self._add(None, [_kept(state)], [self._written(state.port)])
            else:
                self.places[state.port.name][form(state.port)] = _kept(state)
        for step in self.firmware.steps:
            self._npu(step) if isinstance(step, NpuStep) else self._cpu(step)
        outputs = [self._in_arena(output.value, output.port) for output in self.firmware.outputs]
        for state in self.firmware.state:
            self._add(None, [self._source(state.value, state.port)], [_kept(state)])
        for place in outputs:
            place.last = len(self.tasks)
        return inputs, outputs

    def _add(
        self,
        step: NpuStep | CpuStep | None,
        inputs: Sequence[_Place | None],
        outputs: Sequence[_Place | None],
        routine: Routine | None = None,
    ) -> None:
        for place in filter(None, outputs):
            place.first = len(self.tasks)
        for place in filter(None, (*inputs, *outputs)):
            place.last = len(self.tasks)
        self.tasks.append(_Task(step, list(inputs), list(outputs), routine))

    def _written(self, port: Port) -> _Place:
        place = self.places[port.name][form(port)] = _Place(port)
        return place

    def _source(self, name: str, wanted: Port) -> _Place:
        """The value in the wanted form if it has that, or else as it was written. A constant is stored as is wanted."""
        forms = self.places[name]
        if name in self.firmware.constants and form(wanted) not in forms:
            forms[form(wanted)] = _Place(wanted, constant=wanted.encode(self.firmware.constants[name]))
        return forms.get(form(wanted)) or next(iter(forms.values()))

    def _converted(self, wanted: Port) -> _Place:
        if form((source := self._source(wanted.name, wanted)).port) == form(wanted):
            return source
        self._add(None, [source], [place := self._written(wanted)])
        return place

    def _in_arena(self, name: str, wanted: Port) -> _Place:
        if (source := self._source(name, wanted)).is_free and form(source.port) == form(wanted):
            return source
        self._add(None, [source], [place := _Place(wanted)])
        return place

    def _npu(self, step: NpuStep) -> None:
        def places(slots: Sequence[Slot]) -> list[_Place | None]:
            return [None if slot.offset is None else _Place(slot.port, offset=slot.offset) for slot in slots]

        inputs, outputs = places(step.inputs), places(step.outputs)
        for slot in filter(None, inputs):
            self._add(None, [self._source(slot.port.name, slot.port)], [slot])
        self._add(step, inputs, outputs)
        for slot in filter(None, outputs):
            if any(slot.offset == state.offset for state in self.firmware.state):  # It was updated in place.
                self.places[slot.port.name][form(slot.port)] = _Place(slot.port, offset=slot.offset, is_state=True)
            else:
                self._add(None, [slot], [self._written(slot.port)])

    def _cpu(self, step: CpuStep) -> None:
        def codes(port: Port) -> Port | None:
            """A table's rows are stored as their readers want them; any other values stay as they were written."""
            if port in step.inputs:
                forms = [] if port.name in self.firmware.constants else list(self.places[port.name])[:1]
            else:
                is_table = all(x.name in self.firmware.constants for x in step.inputs if x.dtype.is_float)
                forms = list(set(map(form, self._readers(port.name)))) if is_table else []
            return forms[0] if len(forms) == 1 and forms[0].scale is not None else None

        work = self.host.work(step, codes)
        inputs = [self._converted(port) if port else None for port in work.inputs]
        self._add(step, inputs, [self._written(port) if port else None for port in work.outputs], work.routine)

    def _readers(self, name: str) -> Iterator[Port]:
        for step in self.firmware.steps:
            ports = [slot.port for slot in step.inputs] if isinstance(step, NpuStep) else step.inputs
            yield from (port for port in ports if port.name == name)
        yield from (output.port for output in self.firmware.outputs if output.value == name)
        yield from (state.port for state in self.firmware.state if state.value == name)


class _ArenaLayout:
    """Offsets for the places. Each job of the NPU has the start of the arena, for as long as it runs."""

    def __init__(self, tasks: Sequence[_Task], ends: Sequence[_Place], in_slots: bool, kept: range) -> None:
        """The bytes that are `kept` hold the state of all methods."""
        self.tasks, self.offsets = tasks, dict[_Place, int]()
        # With each goes its job and side: the inputs of one job, or its outputs, never harm each other.
        self._pinned: list[tuple[Lifetime, tuple[int, bool] | None]] = []
        self._sides: dict[_Place, tuple[int, bool]] = {}
        self._pinned += [(Lifetime(len(kept), -1, len(tasks), kept.start), None)] if kept else []
        for time, task in enumerate(tasks):
            if isinstance(task.step, NpuStep):
                self._pin_job(time, task, aligned(task.step.arena_bytes, Schedule.ALIGNMENT))
        for task in tasks if in_slots else ():
            if not task.step:
                self._merge(*filter(None, (*task.inputs, *task.outputs)))
        everything = (*ends, *(place for task in tasks for place in (*task.inputs, *task.outputs) if place))
        free = [place for place in dict.fromkeys(everything) if place.is_free and place not in self.offsets]
        lifetimes = [Lifetime(place.port.nbytes, place.first, place.last) for place in free]
        lifetimes += [
            Lifetime(task.routine.scratch_bytes if task.routine else 0, at, at) for at, task in enumerate(tasks)
        ]
        pinned = [lifetime for lifetime, _ in self._pinned]
        starts, self.arena_bytes = allocate([[each] for each in lifetimes], Schedule.ALIGNMENT, pinned)
        self.offsets |= zip(free, starts, strict=False)
        self.scratch = starts[len(free) :]

    def _pin_job(self, time: int, task: _Task, nbytes: int) -> None:
        self._pinned.append((Lifetime(nbytes, time, time), None))
        for is_output, slots in enumerate((task.inputs, task.outputs)):
            for slot in filter(None, slots):
                assert slot.offset is not None
                self.offsets[slot], self._sides[slot] = slot.offset, (time, bool(is_output))
                span = (time + 1, slot.last) if is_output else (slot.first, time - 1)
                self._pinned.append((Lifetime(slot.port.nbytes, *span, slot.offset), self._sides[slot]))

    def _merge(self, source: _Place, copy: _Place) -> None:
        """Let a value live in the slot that it is copied to or from, unless something overwrites it there."""
        slot, value = (source, copy) if source in self._sides else (copy, source)
        if slot not in self._sides or not value.is_free or value in self.offsets or form(slot.port) != form(value.port):
            return
        own = Lifetime(value.port.nbytes, value.first, value.last, self.offsets[slot])
        if not any(side != self._sides[slot] and own.clashes(other) for other, side in self._pinned):
            self.offsets[value] = own.offset
            self._pinned.append((own, self._sides[slot]))

    def buffer(self, place: _Place) -> Buffer:
        return Buffer(place.port, self.offsets.get(place, place.offset), place.constant)

    def finished(self) -> Iterator[Task]:
        buffers: dict[_Place | None, Buffer | None] = {None: None}
        jobs = 0
        for task, scratch in zip(self.tasks, self.scratch, strict=True):
            buffers |= {x: self.buffer(x) for x in (*task.inputs, *task.outputs) if x and x not in buffers}
            inputs, outputs = (tuple(buffers[place] for place in side) for side in (task.inputs, task.outputs))
            if isinstance(task.step, NpuStep):
                cycles, jobs = task.step.hand_over_cycles * bool(jobs), jobs + 1  # Every model has the first.
            elif task.step:
                cycles = task.routine.cycles if task.routine else 0
            elif not (cycles := _copy_cycles(*filter(None, (*inputs, *outputs)))):
                continue
            yield Task(task.step, inputs, outputs, task.routine, scratch, cycles)


def _copy_cycles(source: Buffer, copy: Buffer) -> int:
    if form(source.port) != form(copy.port):
        return _CYCLES_A_CONVERSION * math.prod(copy.port.shape)
    is_needless = source.offset is not None and source.offset == copy.offset
    return 0 if is_needless else -(-copy.port.nbytes // _BYTES_A_CYCLE)


def schedule(firmware: Firmware, host: Host, kept: range) -> Schedule:
    planner = _Planner(firmware, host)
    inputs, outputs = planner.run()
    # Values that stay in slots save copies, but can leave the rest of the arena in pieces.
    layouts = (_ArenaLayout(planner.tasks, inputs + outputs, in_slots, kept) for in_slots in (True, False))
    layout = min(layouts, key=lambda each: each.arena_bytes)
    jobs = [step for step in firmware.steps if isinstance(step, NpuStep)]
    caches = (job.cache_bytes for job in jobs)
    return Schedule(
        tasks=tuple(layout.finished()),
        inputs=tuple(map(layout.buffer, inputs)),
        outputs=tuple(
            replace(layout.buffer(at), port=end.port) for at, end in zip(outputs, firmware.outputs, strict=True)
        ),
        arena_bytes=layout.arena_bytes,
        cache_bytes=aligned(max(caches, default=0), Schedule.ALIGNMENT),
        resident_bytes=sum(aligned(len(x.resident.copied), Schedule.ALIGNMENT) for x in jobs if x.resident),
    )

"""A schedule as C: the NPU's jobs, and the CPU's work before, between and after them."""

import textwrap
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from armpipe import api

from . import conversions
from .constants import Constant, Constants, c_type
from .guards import guard_source


@dataclass(frozen=True)
class StreamArrays:
    step: api.NpuStep
    commands: Constant
    weights: Constant
    copied: Constant | None  # More weights, which the NPU reads from a copy in SRAM.


@dataclass(frozen=True)
class Entry:
    """The model, or one of its methods."""

    method: api.Method
    schedule: api.Schedule
    first_turn: int


class CSource:
    def __init__(self, firmware: api.Firmware) -> None:
        self.firmware, self.schedule, self.constants = firmware, firmware.schedule(), Constants()
        self.entries: list[Entry] = []
        self.streams: dict[int, StreamArrays] = {}  # By the turn that they follow.
        self.definitions: dict[str, str] = {}
        self.functions: list[str] = []
        self.turns: list[list[str]] = []  # The CPU's statements before each job, and after an entry's last.
        for method in firmware.methods or [api.Method("", "", firmware)]:
            self._add_entry(Entry(method, method.firmware.schedule(), len(self.turns)))

    def _add_entry(self, entry: Entry) -> None:
        _require_expressible(entry.schedule)
        self.entries.append(entry)
        self.turns.append([])
        if guard := entry.method.firmware.guard:
            self._add_guard(entry, guard)
        for task in entry.schedule.tasks:
            if isinstance(task.step, api.NpuStep):
                self._add_job(task.step)
            else:
                self.turns[-1].append(self._call(task, task.routine) if task.routine else self._copy(task))

    def _add_guard(self, entry: Entry, guard: Sequence[api.Term]) -> None:
        state = (api.Buffer(x.port, x.offset, None) for x in entry.method.firmware.state)
        buffers = {buffer.port.name: buffer for buffer in (*entry.schedule.inputs, *state)}

        def element(name: str) -> str:
            port, offset = buffers[name].port, buffers[name].offset
            in_arena = f"((const {port.c_type} *)(const void *)((const uint8_t *)job->arena + {offset}))"
            return f"{f'job->state->{member(port)}' if offset is None else in_arena}[{conversions.position(port)}]"

        name, job = f"guard_{len(self.entries)}", f"{self.firmware.c_name}_job"
        self.functions.append(guard_source(guard, name, job, element, lambda x: self._table(x, c_type(x))))
        self.turns[-1].append(f"if ((status = {name}(job)) != 0) break;")

    @property
    def read_in_place(self) -> dict[Constant, int]:
        """The constants that the NPU reads where they are stored, with the driver's number for each."""
        pairs = (pair for x in self.streams.values() for pair in ((x.commands, -1), (x.weights, 0)))
        return {constant: region for constant, region in pairs if constant.elements.size}

    @property
    def copied(self) -> list[Constant]:
        return list(dict.fromkeys(stream.copied for stream in self.streams.values() if stream.copied))

    @property
    def identity(self) -> int:
        """A checksum of the whole build."""
        return zlib.crc32(self.constants.image(self.layout))

    @property
    def layout(self) -> int:
        """A checksum of all that a file of weights must agree with."""
        ends = [(end.port, end.offset) for x in self.entries for end in (*x.schedule.inputs, *x.schedule.outputs)]
        sizes = [
            (x.commands.index, x.weights.index, x.step.arena_bytes, x.step.cache_bytes) for x in self.streams.values()
        ]
        sizes += [(x.index, x.elements.nbytes, 0, 0) for x in self.copied]
        state = [(entry.port, entry.first.tobytes()) for entry in self.firmware.state]
        return zlib.crc32(repr((self.firmware.target, ends, sizes, state, self.functions, self.turns)).encode())

    def _add_job(self, step: api.NpuStep) -> None:
        job, add = step.resident or step, self.constants.add
        commands, weights = add("commands", "COMMANDS", job.commands), add("weights", "WEIGHTS", job.weights)
        copied = add("weights", "WEIGHTS", step.resident.copied) if step.resident else None
        self.streams[len(self.turns) - 1] = StreamArrays(step, commands, weights, copied)
        self.turns.append([])

    def _copy(self, task: api.Task) -> str:
        source, target = filter(None, (*task.inputs, *task.outputs))
        origin, destination = (self._pointer(end, end.port.c_type) for end in (source, target))
        return conversions.copy(source.port, origin, target.port, destination)

    def _call(self, task: api.Task, routine: api.Routine) -> str:
        assert isinstance(task.step, api.CpuStep)
        arguments = {"scratch": ("uint8_t", f"memory + {task.scratch_offset}")}
        for stem, prefix, buffers in (("in", "const ", task.inputs), ("out", "", task.outputs)):
            for at, buffer in enumerate(buffers):
                if not buffer:
                    arguments[f"{stem}{at}"] = f"{prefix}void", "NULL"
                    continue
                is_signed = task.step.op == api.CpuStep.TOSA and buffer.port.dtype is api.DType.UINT8  # As in TOSA.
                element = "int8_t" if is_signed else buffer.port.c_type
                arguments[f"{stem}{at}"] = prefix + element, self._pointer(buffer, element)
        declared = [f"(void){name};" for name in arguments]
        for name, elements in routine.constants.items():
            declared.append(f"const {c_type(elements)} *{name} = {self._table(elements, c_type(elements))};")
        name, self.definitions = f"cpu_{len(self.functions)}", self.definitions | dict(routine.definitions)
        parameters = ", ".join(f"{element} *{name}" for name, (element, _) in arguments.items())
        body = textwrap.indent("\n".join([*declared, routine.body.strip("\n"), "return 0;"]), "    ")
        self.functions.append(f"/* {task.step.op} */\nstatic int {name}({parameters})\n{{\n{body}\n}}")
        return f"if ((status = {name}({', '.join(pointer for _, pointer in arguments.values())})) != 0) break;"

    def _pointer(self, buffer: api.Buffer, element: str) -> str:
        if buffer.constant is not None:
            return self._table(buffer.constant, element)
        return f"state->{member(buffer.port)}" if buffer.offset is None else f"AT({element}, {buffer.offset})"

    def _table(self, elements: api.Array, element: str) -> str:
        return f"((const {element} *){self.constants.add('table', 'TABLES', elements).address})"


def member(port: api.Port) -> str:
    """A buffer's name in the state's struct. Its own could be a keyword or a macro."""
    return f"kept_{port.name}"


def _require_expressible(schedule: api.Schedule) -> None:
    buffers = (
        *schedule.inputs,
        *schedule.outputs,
        *(x for task in schedule.tasks for x in (*task.inputs, *task.outputs)),
    )
    for port in (buffer.port for buffer in buffers if buffer):
        if port.dtype in (api.DType.FP16, api.DType.BF16):
            raise api.ArmpipeError(f"the CPU would compute {port.name} in {port.dtype}; export the model in float32")
    steps = [task.step for task in schedule.tasks if isinstance(task.step, api.CpuStep) and not task.routine]
    if refused := "".join(f"\n  {step.layer} ({step.op})" for step in steps):
        raise api.ArmpipeError(
            "it has no C for this CPU work. Replace these layers, move them out of the model, or give them a visitor "
            f"or a kernel in a plugin:{refused}"
        )

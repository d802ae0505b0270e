"""Measuring a build against the user's own model."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product, starmap, zip_longest
from typing import cast

from ..artifact.assemble import Assembly
from ..artifact.schema import Accuracy
from ..data.holdout import Data, distinct, spread, taken
from ..data.samples import Samples
from ..frontend.program import Program
from ..ir.dtypes import Array
from ..ir.ports import Channels
from ..passes.interpret import evaluate_arrays
from . import runner
from .accuracy.errors import Errors
from .accuracy.parts import OutputPart
from .methods import Call, State, with_state_as_ports
from .verification import Probe

Probes = dict[int, list[Probe]]  # What each partition, by its index, was given and gave.
Rows = list[list[Array]]  # The outputs of each sample.
Indices = Mapping[str, Sequence[int]]  # Some calls of each method.

_ELEMENTS, _NODES = 1 << 25, 1 << 14  # Over all checked samples, which keeps a check to a second or two.
_MOST_PROBES, _MOST_USUAL, _SHORTEST_STRETCH = 16, 256, 24


@dataclass(eq=False)
class Calls:
    """The calls of one method that a compile knows, as the float model made them."""

    program: Program
    data: Data
    states: Samples  # Before each call.
    reference: Callable[["Calls", Sequence[int]], Rows]  # Runs the float model.
    made_up: Sequence[int] = ()  # Calls of long runs, which are there to be calibrated on.
    unseen: Sequence[int] = ()  # Calls far into a run, which only judge the state that is `unbounded`.
    unbounded: str = ""
    held: Sequence[int] = ()  # Kept from calibration.
    parts: Sequence[OutputPart] = ()
    _results: dict[int, list[Array]] = field(default_factory=dict, init=False)

    @cached_property
    def affordable(self) -> int:
        """How many calls one measurement may run."""
        sizes = [node.size for node in self.program.graph.nodes() if not node.is_constant]
        return max(min(_ELEMENTS // max(sum(sizes), 1), _NODES // max(len(sizes), 1)), 2)

    @cached_property
    def distinct(self) -> list[int]:
        """A sample that is given twice counts once."""
        return [index for index in distinct([*self.data.samples, *self.states]) if index not in self.unseen]

    @property
    def fitted(self) -> list[int]:
        return sorted(set(self.distinct) - set(self.held))

    def calibration(self, channels: Mapping[str, Channels]) -> Samples:
        """The samples that are not held out, each with its state, in the forms of the ports."""
        columns = [taken(column, self.fitted) for column in (*self.data.samples, *self.states)]
        for name, column in zip(self.program.input_names, columns, strict=False):
            for sample in column if name in channels else ():
                sample[...] = channels[name].normalised(sample)
        return columns

    def expected(self, indices: Sequence[int]) -> Rows:
        if missing := sorted(set(indices) - self._results.keys()):
            self._results |= zip(missing, self.reference(self, missing), strict=True)
        return [self._results[index] for index in indices]

    def usual(self) -> Rows:
        """Results from all over the data."""
        return self.expected(spread(self.distinct, min(max(self.affordable, 4), _MOST_USUAL)))

    @cached_property
    def _usual_errors(self) -> Errors:
        errors = Errors(self.program.output_names, self.parts)
        for row in self.usual():
            errors.add(row, row)
        return errors

    def errors(self, indices: Sequence[int], actual: Rows) -> Errors:
        errors = Errors(self.program.output_names, self.parts, self._usual_errors)
        for want, got in zip(self.expected(indices), actual, strict=True):
            errors.add(want, got)
        return errors

    def accuracy(self, indices: Sequence[int], actual: Rows, held_out: bool) -> Accuracy:
        figures = self.errors(indices, actual).figures(list(map(str, indices)))
        figures["worst_sample"]["name"] = self.data.name(int(figures["worst_sample"]["name"]))
        about = {"samples": len(indices), "held_out": held_out, "random_data": self.data.is_random}
        return cast(Accuracy, {**figures, **about})


@dataclass(frozen=True, eq=False)
class SelfCheck:
    """With state, a build replays whole sessions, and its methods hand each other their own state."""

    methods: Mapping[str, Calls]
    sessions: Sequence[Sequence[Call]]  # Each starts from a reset.
    buffers: Mapping[str, Collection[str]]  # The state of each method, also of those that are not compiled.

    @property
    def has_state(self) -> bool:
        return any(calls.program.state for calls in self.methods.values())

    @property
    def is_random(self) -> bool:
        return any(calls.data.is_random for calls in self.methods.values())

    @property
    def stretch(self) -> int:
        """How many calls in a row a search can afford to replay."""
        return max(min(each.affordable for each in self.methods.values()), _SHORTEST_STRETCH)

    @property
    def is_in_stretches(self) -> bool:
        return self.has_state and max(map(len, self.sessions), default=0) > self.stretch

    def some(self, name: str, indices: Sequence[int], count: int) -> list[int]:
        """So many of a method's calls. With state they come from few sessions, as each must be run from its start."""
        far = [index for index in indices if index in self.methods[name].unseen]
        wanted, found = set(indices) - set(far), list[int]()
        sessions = [[index for called, index in each if called == name and index in wanted] for each in self.sessions]
        sessions = list(filter(None, sessions)) if self.has_state else []
        while sessions and len(found) < min(
            8 * count, 4 * self.methods[name].affordable
        ):  # From both ends, where their kinds differ.
            found += sessions.pop(-(len(sessions) % 2))
        return [*spread(sorted(found or wanted), count), *far]

    def actual(
        self,
        assemblies: Mapping[str, Assembly],
        wanted: Indices,
        probes: Mapping[str, Probes] | None = None,
        patience: int = 1,
    ) -> dict[str, Rows]:
        """With the partitions evaluated in torch: on integers the reference model's bits, and far sooner.

        A long session of a large model is cut into stretches, which start from the float model's state and run side
        by side. They are `patience` times as long as a search can afford.
        """
        probes = defaultdict(dict) if probes is None else probes
        if not self.has_state:
            return {
                name: _call(self.methods[name], assemblies[name], [(at, {}) for at in own], probes[name])
                for name, own in wanted.items()
            }
        calls = {(name, index) for name, indices in wanted.items() for index in indices}
        longest = patience * self.stretch
        stretches = [stretch for session in self.sessions for stretch in _stretches(session, calls, longest)]
        rows, states = dict[Call, list[Array]](), [State() for _ in stretches]
        for step in zip_longest(*stretches):
            for name in dict.fromkeys(call[0] for call in step if call):
                own = [(call[1], state) for call, state in zip(step, states, strict=True) if call and call[0] == name]
                if name in assemblies:
                    outputs = _call(self.methods[name], assemblies[name], own, probes[name])
                    rows |= {(name, at): row for (at, _), row in zip(own, outputs, strict=True) if (name, at) in calls}
                    continue
                # Only the float model can make this call, so the next has its state.
                for (_, state), buffer in product(own, self.buffers[name]):
                    state.pop(buffer, None)
        return {name: [rows[name, index] for index in indices] for name, indices in wanted.items()}


def _stretches(session: Sequence[Call], wanted: Collection[Call], longest: int) -> Iterator[Sequence[Call]]:
    """Each ends with a wanted call, and together they hold all of those."""
    start = len(session)
    for at in reversed(range(len(session))):
        if at < start and session[at] in wanted:
            yield session[(start := max(at + 1 - longest, 0)) : at + 1]


def _call(calls: Calls, assembly: Assembly, given: Sequence[tuple[int, State]], probes: Probes) -> Rows:
    """Each call's state is updated. What it lacks is the float model's."""

    def execute(partition: int, inputs: list[Array]) -> list[Array]:
        graph = (assembly.parts + assembly.cpu_parts)[partition].compiled.graph
        outputs = evaluate_arrays(graph, inputs)
        own = [Probe([x[at, ...] for x in inputs], [y[at, ...] for y in outputs]) for at in range(len(outputs[0]))]
        probes[partition] = [*probes.get(partition, ()), *own][-_MOST_PROBES:]
        return outputs

    def sample(index: int, state: State) -> list[Array]:
        before = (state.get(name, x[index, ...]) for name, x in zip(buffers, calls.states, strict=True))
        return [*(column[index, ...] for column in calls.data.samples), *before]

    buffers, count = calls.program.state, len(calls.program.output_names)
    if "hop" in assembly.manifest:
        return list(
            runner.windows(assembly.manifest, assembly.constants, starmap(sample, given), runner.singly(execute))
        )
    manifest, rows = with_state_as_ports(assembly.manifest), []
    for start in range(0, len(given), calls.affordable):
        some = list(starmap(sample, given[start : start + calls.affordable]))
        rows += runner.together(manifest, assembly.constants, some, execute, {})
    for (_, state), row in zip(given, rows, strict=True):
        state.update(zip(buffers, row[count:], strict=True))
    return [row[:count] for row in rows]

"""Measuring methods against their float programs, with the state that the compiled ones hand each other."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from ..artifact.assemble import Assembly
from ..artifact.schema import Accuracy
from ..data.holdout import Data
from ..data.samples import Samples
from ..ir.dtypes import Array
from ..passes.lower.editor import Editor
from .methods import Call, State, with_state_as_ports
from .programs import Method
from .selfcheck import Rows, Seen, SelfCheck
from .use import Use

_SHARE = 8  # One session in so many is held out.


class MethodCheck(SelfCheck):
    """Each call has the state that the float model had before it. That is what searches go by."""

    def __init__(
        self, method: Method, columns: Samples, is_random: bool, held: list[int] | None, editor: Editor
    ) -> None:
        program, count = method.program, len(method.program.input_names)

        def calls(samples: Iterable[Sequence[Array]]) -> Iterator[list[Array]]:
            return (method.model(x[:count], dict(zip(program.state, x[count:], strict=True))) for x in samples)

        self._columns = columns
        super().__init__(program, calls, Data(columns, is_random), held is None, editor)
        if held is not None:
            self.held, self.fitted = held, sorted(set(self.fitted) - set(held))

    def actual(self, assembly: Assembly, indices: Sequence[int], seen: Seen | None = None) -> Rows:
        rows = self.outputs_of(_with_state_as_ports(assembly), self._samples(indices), seen)
        return [row[: len(self.program.output_names)] for row in rows]

    def carry(self, assembly: Assembly, index: int, state: State, seen: Seen) -> list[Array]:
        """The outputs of one call on the given state, which is updated. What that lacks is the float model's."""
        (inputs,), given = self._samples([index]), len(self.program.input_names)
        inputs[given:] = map(state.get, self.program.state, inputs[given:])
        (row,), count = self.outputs_of(_with_state_as_ports(assembly), [inputs], seen), len(self.program.output_names)
        state.update(zip(self.program.state, row[count:], strict=True))
        return row[:count]

    def _samples(self, indices: Sequence[int]) -> Iterator[list[Array]]:
        return ([column[index, ...] for column in self._columns] for index in indices)

    def _picked(self, rows: Iterable[list[Array]], indices: Sequence[int]) -> Rows:
        return list(rows)

    def _states(self) -> Samples:
        return []  # They are among the data.


def _with_state_as_ports(assembly: Assembly) -> Assembly:
    return replace(assembly, manifest=with_state_as_ports(assembly.manifest))


class JointCheck:
    """With state, whole sessions are held out of calibration, and are replayed to measure."""

    def __init__(self, methods: Mapping[str, Method], use: Use, hold_out: bool, editor: Editor) -> None:
        """The `methods` that have no samples in `use` are not compiled."""
        self._buffers = {name: list(method.program.state) for name, method in methods.items()}
        self._has_state = any(self._buffers[name] for name in use.samples)
        held = _held_out(use.sessions, use.samples.keys()) if hold_out and self._has_state else []
        self._sessions, self._is_held = held or use.sessions, bool(held)
        self.checks = {}
        for name, columns in use.samples.items():
            own = [index for session in held for called, index in session if called == name]
            is_free = hold_out and not self._has_state
            self.checks[name] = MethodCheck(methods[name], columns, use.is_random, None if is_free else own, editor)

    def measure(self, assemblies: Mapping[str, Assembly], is_calibrated: bool) -> dict[str, tuple[Accuracy, Seen]]:
        if not self._has_state:
            return {name: check.measure(assemblies[name], is_calibrated) for name, check in self.checks.items()}
        rows: dict[str, dict[int, list[Array]]] = {name: {} for name in self.checks}
        seen: dict[str, Seen] = {name: {} for name in self.checks}
        for session in self._sessions:
            state: State = {}
            last = {name: at for at, (name, _) in enumerate(session) if name in rows}
            for at, (name, index) in enumerate(session):
                if all(len(rows[each]) >= self.checks[each].affordable for each in last if last[each] >= at):
                    break
                if name in rows:
                    rows[name][index] = self.checks[name].carry(assemblies[name], index, state, seen[name])
                else:  # Only the float model can make this call, so the next one goes on from its state.
                    state = {buffer: x for buffer, x in state.items() if buffer not in self._buffers[name]}
        is_unseen = self._is_held or not is_calibrated
        return {
            name: (check.accuracy(list(rows[name]), list(rows[name].values()), is_unseen), seen[name])
            for name, check in self.checks.items()
        }


def _held_out(sessions: Sequence[list[Call]], compiled: Container[str]) -> list[list[Call]]:
    """The last ones, and any more that it takes to have every method. None unless the rest have them all too."""
    called = [{name for name, _ in session if name in compiled} for session in sessions]
    held = set(range(len(sessions))[-max(len(sessions) // _SHARE, 1) :])
    for at in reversed(range(len(sessions))):
        if called[at].difference(*(called[each] for each in held)):
            held.add(at)
    rest = set[str]().union(*(names for at, names in enumerate(called) if at not in held))
    return [sessions[at] for at in sorted(held)] if rest == rest.union(*called) else []

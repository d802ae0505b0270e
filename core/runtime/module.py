"""What a compile starts from: one or more methods over shared weights and state, and the data to check them with."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from ..artifact.hops import require_window
from ..artifact.schema import AsMethod
from ..config.options import require_known
from ..config.progress import Progress
from ..config.targets import Target
from ..data import samples
from ..data.holdout import Data
from ..data.sources import is_path
from ..errors import ArmpipeError
from ..extension.request import Request
from ..frontend import among
from ..frontend.program import Program
from ..frontend.sizes import Sized
from ..ir.dtypes import Array
from ..ir.graph import Graph
from ..ir.text import as_text
from ..passes.lower.visiting import lower
from ..passes.overflow import require_int32
from ..quantise.config import Schemes
from .accuracy.parts import OutputPart
from .accuracy.reading import read_parts
from .accuracy.tracing import tails
from .calibration import calibration_data, with_column_names
from .float_model import FloatFile, FloatProgram, started
from .holding import hold_out
from .methods import in_method, in_turns
from .programs import ImportedMethod, import_methods
from .recordings import next_state, states, with_long_runs, with_quiet_copies
from .saturation import clamped, clamping, state_limits, with_clamps
from .selfcheck import Calls, Rows, SelfCheck
from .use import RecordedCalls, record, sources_of

T = TypeVar("T")

_KEPT_RESULTS = 3  # Of each stage. A search goes back and forth between only a few.
_SATURATES = "the state {} saturates at ±{:.3g}, since on the samples its few larger values matter less than its step"
_STAYS_AS_IT_IS = (
    "the model is already quantised and keeps its results, so --activations, --weights and accuracy goals have no "
    "effect; compile the float model to use them"
)


@dataclass(frozen=True, eq=False)
class Module:
    """A plain model is a module of one method."""

    request: Request
    programs: Mapping[str, Program]
    about: Mapping[str, AsMethod]
    check: SelfCheck | None  # None without data.
    progress: Progress
    parts: dict[str, list[OutputPart]] = field(default_factory=dict)  # Of each method's outputs.
    _results: dict[str, OrderedDict[Hashable, Any]] = field(default_factory=dict)

    @property
    def has_data(self) -> bool:
        """Whether there are samples to calibrate on. Noise counts only if it was asked for."""
        return self.check is not None and (not self.check.is_random or self.request.recipe.options.random_calibration)

    @property
    def is_quantised_here(self) -> bool:
        """Not so for a float target, or for a model that came fully quantised."""
        return self.request.target.quantised and not all(program.is_integer for program in self.programs.values())

    @property
    def cpu(self) -> Target | None:
        """The CPU beside the target, if there are data to quantise its layers on."""
        is_able = self.has_data or all(program.is_integer for program in self.programs.values())
        return self.request.host if is_able and self.request.host != self.request.target else None

    def shown(self, stage: str, graph: Graph) -> Graph:
        if stage in self.request.recipe.options.dump:
            print(f"# after {stage}\n{as_text(graph)}\n")
        return graph

    def each(self, stage: Callable[[str], T]) -> dict[str, T]:
        """For every method, by its name."""
        results = {}
        for name in self.programs:
            with in_method(name, len(self.programs) > 1):
                results[name] = stage(name)
        return results

    def cached(self, stage: str, inputs: Hashable, run: Callable[[], T]) -> T:
        """A stage runs again only for other inputs."""
        results = self._results.setdefault(stage, OrderedDict())
        result: T = results.pop(inputs) if inputs in results else run()
        results[inputs] = result
        if len(results) > _KEPT_RESULTS:
            results.popitem(last=False)
        return result


def import_module(
    sized: Mapping[str, Sized], source: Any, labels: Any, request: Request, progress: Progress, holds_out: bool = True
) -> Module:
    """A calibration function may call methods that are not to be compiled."""
    progress.start_lowering()
    families = {name: each.family or name for name, each in sized.items()}
    wanted = among(list(dict.fromkeys(families.values())), request.recipe.options.method or ())
    methods = import_methods(sized, request.recipe.options)
    programs = {name: method.program for name, method in methods.items() if families[name] in wanted}
    options = request.recipe.options
    if options.has_goal or (options.activations, options.weights) != ("int8", "int8"):
        for program in (program for program in programs.values() if program.is_integer):
            program.notices.append(_STAYS_AS_IT_IS)
    if hop := options.hop_along():
        require_window(list(programs.values()), *hop)
    for program in programs.values() if len(programs) > 1 else ():
        for node in program.graph.inputs[len(program.input_names) :]:
            node.attrs["is_shared_state"] = True  # A visitor may update it in place.
    if len(methods) == 1 and not callable(source):
        ((name, method),) = methods.items()
        source = _samples_of(name, method, source)
        request = with_column_names(request, method.program, source, labels)
        check = _check_of_one(name, method, calibration_data(method.program, source, labels, request), request)
    else:
        with progress.stage("calling the float methods", lowering=False):
            check = _check_of_several(methods, list(programs), source, labels, request)
    module = Module(request, programs, {name: methods[name].about for name in programs}, check, progress)
    module.each(partial(_require_int32, module))
    Schemes(request.recipe, whole := _joined(list(programs.values()))).check(request.target)
    require_known(filter(None, request.recipe.options.output_kinds()), whole.output_names, "there is no output")
    module.parts.update(module.each(partial(_parts, module)))
    for name, calls in check.methods.items() if check else ():
        calls.parts = module.parts[name]
    if check and holds_out:
        hold_out(check)
    return module


def _samples_of(name: str, method: ImportedMethod, source: Any) -> Any:
    """A dict is by input or by method. One by method may have others that are not to be compiled."""
    if not isinstance(source, Mapping):
        return source
    has_paths = any(map(is_path, source.values()))
    own = next((key for key in (name, method.about.get("family")) if key in source), None)
    if own and (has_paths or name not in method.program.input_names):
        return source[own]
    if has_paths:
        raise ArmpipeError(
            f"there are samples for {', '.join(map(str, source))}, but the method is {name}; "
            "give --calibration one path, which holds all its inputs"
        )
    return source


def _check_of_one(name: str, method: ImportedMethod, data: Data | None, request: Request) -> SelfCheck | None:
    if not data:
        return None
    program, options = method.program, request.recipe.options
    is_extended = request.target.quantised and not data.is_random and not program.is_integer
    data = with_quiet_copies(data, bool(program.state)) if is_extended else data
    runs = []
    if program.state:
        step = next_state(program, method.exported, options)
        runs = [states(step, data, recording[:-1], program.state.values()) for recording in data.recordings]
    before = list(map(np.concatenate, zip(*runs, strict=True)))
    model = started(method.exported, options)
    if is_extended and program.state and (limits := state_limits(model, program, data, before)):
        program.graph, before = with_clamps(program, limits), clamped(before, program, limits)
        program.notices += [_SATURATES.format(*each) for each in limits.items()]
        step = clamping(step, program, limits)
    calls = Calls(program, data, before, partial(_replayed, model))
    if is_extended and program.state:
        calls = with_long_runs(
            calls, step, request.recipe.leaves_precision_open and (options.min_sqnr is None or options.has_goal)
        )
    sessions = [[(name, index) for index in recording] for recording in calls.data.recordings]
    return SelfCheck({name: calls}, sessions, {name: program.state})


def _replayed(model: FloatProgram | FloatFile, calls: Calls, indices: Sequence[int]) -> Rows:
    """With state, each recording is run from its start, and the model carries its own."""
    wanted, rows, data = set(indices), dict[int, list[Array]](), calls.data
    needed = (range(each.start, max(wanted.intersection(each), default=-1) + 1) for each in data.recordings)
    for steps in needed if calls.states else [indices]:
        for index in steps:
            state = {
                name: x[index, ...]
                for name, x in zip(calls.program.state, calls.states, strict=True)
                if index == steps[0]
            }
            row = model([column[index, ...] for column in data.samples], state)
            rows |= {index: row} if index in wanted else {}
    return [rows[index] for index in indices]


def _check_of_several(
    methods: Mapping[str, ImportedMethod], wanted: Sequence[str], source: Any, labels: Any, request: Request
) -> SelfCheck:
    options, given = request.recipe.options, dict[str, Data]()
    if callable(source) and labels is not None:
        raise ArmpipeError("labels go with samples, and a calibration function gives none; ask for --min-sqnr")
    for name, own in {} if callable(source) else sources_of(source, methods, request.preprocessing).items():
        with in_method(name):
            program = methods[name].program
            data = calibration_data(program, own, labels.get(name) if isinstance(labels, Mapping) else labels, request)
            given[name] = data or Data(samples.random(program.signature), is_random=True)
    columns = {name: data.samples for name, data in given.items()}
    if callable(source) or columns.keys() < methods.keys() or any(each.program.state for each in methods.values()):
        use = record(methods, wanted, source if callable(source) else columns, options)
    else:
        use = RecordedCalls(columns, in_turns({name: len(data) for name, data in given.items()}))
    calls = {}
    for name, recorded in use.samples.items():
        program, count = methods[name].program, len(methods[name].program.input_names)
        data = replace(given.get(name) or Data([]), samples=recorded[:count])
        calls[name] = Calls(program, data, recorded[count:], partial(_called, started(methods[name].exported, options)))
    return SelfCheck(calls, use.sessions, {name: method.program.state for name, method in methods.items()})


def _called(model: FloatProgram | FloatFile, calls: Calls, indices: Sequence[int]) -> Rows:
    """Each call has the state that was recorded before it."""
    state = dict(zip(calls.program.state, calls.states, strict=True))
    return [
        model([x[at, ...] for x in calls.data.samples], {key: x[at, ...] for key, x in state.items()}) for at in indices
    ]


def _require_int32(module: Module, name: str) -> None:
    program, calls = module.programs[name], module.check and module.check.methods[name]
    if calls and not calls.data.is_random:
        require_int32(
            program.graph, [x[: len(x) - len(calls.unseen)] for x in (*calls.data.samples, *calls.states)], []
        )
    elif program.examples is not None:
        require_int32(program.graph, program.examples, list(program.state.values()))


def _parts(module: Module, name: str) -> list[OutputPart]:
    program, request, calls = module.programs[name], module.request, module.check and module.check.methods[name]
    outputs = tails(program.graph, len(program.output_names))
    with suppress(ArmpipeError):  # The line will meet that too.
        outputs = lower(outputs, request.target, request.plugins, {})[0]
    named = dict(zip(program.output_names, outputs.outputs, strict=True))
    stated = {key: kind for key, kind in request.recipe.options.output_kinds().items() if key in ("", *named)}
    with module.progress.stage("reading the outputs", lowering=False):
        return read_parts(named, calls.usual() if calls and not calls.data.is_random else [], stated)


def _joined(programs: Sequence[Program]) -> Program:
    """A recipe's key need match in only one method."""
    graphs = [program.graph for program in programs]
    return Program(
        Graph([x for graph in graphs for x in graph.inputs], [y for graph in graphs for y in graph.outputs]),
        [name for program in programs for name in program.input_names],
        [name for program in programs for name in program.output_names],
    )

"""Calibration by use: the float methods are called as they will be, and each call is kept with the state before it."""

import tempfile
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..config.options import Options
from ..data import samples
from ..data.samples import Preprocessing, Samples
from ..data.sources import is_path, is_whole
from ..errors import ArmpipeError
from ..ir.dtypes import Array
from . import calling
from .float_model import started
from .methods import Call, Methods, State, in_method, in_turns, sources_by_method
from .programs import ImportedMethod


@dataclass(frozen=True)
class RecordedCalls:
    samples: dict[str, Samples]  # Of each method: its inputs, then its state.
    sessions: list[list[Call]]  # Each starts from a reset. They may also call methods that are not to be compiled.


class FloatMethods:
    """What a calibration function is given: PyTorch's own programs, behind a build's `methods` and `reset`."""

    def __init__(self, methods: Mapping[str, ImportedMethod], options: Options, stack: ExitStack) -> None:
        self._models = {name: started(method.exported, options) for name, method in methods.items()}
        self._methods, self._manifests = methods, {name: method.manifest for name, method in methods.items()}
        self.methods = Methods(self._manifests, self._call)
        self._state: State = {}
        self._sessions: list[list[Call]] = [[]]
        self._counts = dict.fromkeys(methods, 0)
        self._spools = {  # There may be more than memory holds.
            name: [stack.enter_context(tempfile.TemporaryFile()) for _ in method.program.graph.inputs]  # noqa: SIM115
            for name, method in methods.items()
        }

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.methods.call_among(list(self.methods), *args, **kwargs)

    def reset(self) -> None:
        self._state = {}
        self._sessions.append([])

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        with in_method(name):
            return calling.call(self._manifests[name], args, kwargs, lambda x: self._run(name, x), finite=True)

    def _run(self, name: str, sample: Sequence[Array]) -> list[Array]:
        method = self._methods[name]
        state = {buffer: self._state.get(buffer, first) for buffer, first in method.program.state.items()}
        outputs = self._models[name](sample, state)
        given = zip(self._spools[name], method.program.graph.inputs, (*sample, *state.values()), strict=True)
        for spool, node, values in given:
            spool.write(np.asarray(values, samples.stored_as(node.dtype)).tobytes())
            spool.flush()
        self._state |= self._models[name].values_of(state)
        self._sessions[-1].append((name, self._counts[name]))
        self._counts[name] += 1
        return outputs

    def _replay(self, given: Mapping[str, Samples]) -> None:
        for session in in_turns({name: max(map(len, columns), default=1) for name, columns in given.items()}):
            self.reset()
            for name, index in session:
                with in_method(name):
                    self._run(name, [column[index, ...] for column in given[name]])

    def _use(self, wanted: Collection[str]) -> RecordedCalls:
        if idle := [name for name in wanted if not self._counts[name]]:
            raise ArmpipeError(
                f"calibration has no call of {', '.join(idle)}; give every method samples, or choose with --method"
            )
        columns: dict[str, Samples] = {
            name: [
                np.memmap(spool, samples.stored_as(node.dtype), "r", shape=(self._counts[name], *node.shape))
                for spool, node in zip(self._spools[name], method.program.graph.inputs, strict=True)
            ]
            for name, method in self._methods.items()
            if name in wanted
        }
        sessions = [session for session in self._sessions if any(name in wanted for name, _ in session)]
        return RecordedCalls(columns, sessions)


def record(
    methods: Mapping[str, ImportedMethod],
    wanted: Collection[str],
    source: Callable[[FloatMethods], object] | Mapping[str, Samples],
    options: Options,
) -> RecordedCalls:
    """`source` is a function of the float model, or each method's samples, which then take turns."""
    with ExitStack() as stack:
        model = FloatMethods(methods, options, stack)
        _call_users(source, model) if callable(source) else model._replay(source)
        return model._use(wanted)


def _call_users(function: Callable[[FloatMethods], object], model: FloatMethods) -> None:
    try:
        function(model)
    except (ArmpipeError, MemoryError):
        raise
    except Exception as error:
        raise ArmpipeError(
            f"the calibration function failed: {type(error).__name__}: {error}. It is given the float model, and "
            "calls model.methods[name](...) and model.reset()"
        ) from error


def sources_of(source: Any, methods: Mapping[str, ImportedMethod], how: Preprocessing) -> dict[str, Any]:
    """Each method's own samples, from data by method or from samples of any of their shapes."""
    sources = sources_by_method(source, {name: method.about for name, method in methods.items()})
    given, listed = {}, dict[int, list[Any]]()
    for name, own in sources.items():
        signature = methods[name].program.signature
        is_shared = sum(each is own for each in sources.values()) > 1
        if is_shared and isinstance(own, Iterable) and not is_path(own) and not is_whole(own, signature):
            items = listed[id(own)] = listed.get(id(own)) or list(own)
            own = [item for item in items if _fits(item, signature, how)] or items
        given[name] = own
    return given


def _fits(item: Any, signature: samples.Signature, how: Preprocessing) -> bool:
    """Of samples that several methods share, each takes those of its own shapes."""
    try:
        samples.read([item], signature, finite=(), preprocessing=how)
    except ArmpipeError:
        return False
    return True

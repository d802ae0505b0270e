"""Running the file itself, in LiteRT or in TensorFlow Lite Micro."""

import copy
import itertools
import math
import threading
import weakref
from collections.abc import Collection, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from armpipe import api

from . import reading
from .model import FileTensor, Subgraph
from .walking import TfliteTranslator, called, variable_name

_WORKERS = api.Workers(Path(__file__).with_name("worker.py"))
_TURN = threading.Lock()  # So that there is one worker, which has all sessions.
_NUMBERS = itertools.count()
_ENDED: list[int] = []
_SECONDS = 600  # For one sample.
_ARENA_OVERHEAD = 1 << 20  # Bytes, for the interpreter's own records.


class _Session:
    """An interpreter in the worker."""

    def __init__(self, *opening: Any) -> None:
        self._number, self._opening, self.is_fresh = next(_NUMBERS), opening, True
        weakref.finalize(self, _ENDED.append, self._number)

    def run(self, inputs: Sequence[api.Array]) -> list[api.Array]:
        with _TURN:
            ended = [_ENDED.pop() for _ in range(len(_ENDED))]
            try:
                request = self._number, self._opening if self.is_fresh else (), inputs, ended
                answer: list[api.Array] | str = _WORKERS.ask(*request, seconds=_SECONDS)
            except api.WorkerEnded as end:
                answer = f"it crashed, and the file may be damaged. {end.printed[-200:]}"
        if isinstance(answer, str):
            raise api.ArmpipeError(answer[:300])
        self.is_fresh = False
        return answer


def micro(content: bytes, graph: Subgraph, variables: Collection[str]) -> api.Runner | None:
    """None if it is not installed, or lacks one of the file's kernels. Its variables can only be reset."""
    if not find_spec("tflite_micro"):
        return None
    arena = 8 * sum(math.prod(tensor.shape) for tensor in graph.tensors if tensor.value is None) + 4 * len(content)
    session = _Session("Micro", content, arena + _ARENA_OVERHEAD, len(graph.outputs))
    if not _runs(session, graph):
        return None

    def run(inputs: Sequence[api.Array], state: dict[str, api.Array]) -> list[api.Array]:
        session.is_fresh = bool([state.pop(name) for name in variables if name in state])
        return session.run(inputs)

    return run


def litert(content: bytes, graph: Subgraph, index: int, walk: TfliteTranslator) -> api.Runner:
    """A custom operator that it lacks is cut out, and computed by its translation between two runs."""
    variables = walk.variables()
    ends = {x.name: (at, at) for at, x in enumerate(graph.tensors) if x.is_variable and x.name in variables}
    if len(ends) < len(variables):
        content, exposed = _with_variables_as_ports(content, graph, index, variables)
        ends |= exposed
    # The reference kernels are nearest to a microcontroller's. The default ones know more operators.
    is_quantised = any(tensor.scale is not None and tensor.value is None for tensor in graph.tensors)
    kernels = "BUILTIN_REF" if is_quantised or ends else "AUTO"
    custom = [each for each in graph.operations if each.is_custom and not is_quantised]
    custom = [] if custom and _runs(_Session("LiteRT", content, kernels, index, graph.inputs, ()), graph) else custom
    unknown = {at: _zeros(graph.tensors[at]) for each in custom for at in each.outputs}
    takes = [*graph.inputs, *(before for before, _ in ends.values()), *unknown]
    gives = [*graph.outputs, *(after for _, after in ends.values())]
    gives += [at for each in custom for at in each.inputs if at >= 0]
    session = _Session(
        "LiteRT", _without_custom(content, index, takes, gives) if custom else content, kernels, index, takes, gives
    )

    def run(inputs: Sequence[api.Array], state: dict[str, api.Array]) -> list[api.Array]:
        given, known = [*inputs, *(np.array(state[name]) for name in ends)], dict(unknown)
        for each in custom:
            values = dict(zip(gives, session.run([*given, *known.values()]), strict=True))
            like = [graph.tensors[at] for at in each.outputs]
            options = each.options | {"shapes": [x.shape for x in like], "dtype": like[0].held_as}
            function = partial(called, walk.table[each.op], **options)
            known |= zip(each.outputs, walk.g.computed(function, list(map(values.get, each.inputs))), strict=True)
        results = session.run([*given, *known.values()])
        state.update(zip(ends, results[len(graph.outputs) :], strict=False))
        return results[: len(graph.outputs)]

    return run


def _zeros(tensor: FileTensor) -> api.Array:
    return np.zeros(tensor.shape, (tensor.dtype or tensor.held_as).numpy)


def _runs(session: _Session, graph: Subgraph) -> bool:
    try:
        session.run([_zeros(graph.tensors[at]) for at in graph.inputs])
    except api.ArmpipeError:
        return False
    return True


def _without_custom(content: bytes, index: int, takes: Sequence[int], gives: Sequence[int]) -> bytes:
    model = reading.unpacked(content)
    graph, codes = model.subgraphs[index], model.operatorCodes
    graph.operators = [each for each in graph.operators if not codes[each.opcodeIndex].customCode]
    graph.inputs, graph.outputs = list(takes), [at for at in dict.fromkeys(gives) if at not in takes]
    return reading.packed(model)


def _with_variables_as_ports(
    content: bytes, records: Subgraph, index: int, variables: Collection[str]
) -> tuple[bytes, dict[str, tuple[int, int]]]:
    """LiteRT cannot set a resource variable from outside, so the subgraph gets a tensor to write and to read each."""
    model = reading.unpacked(content)
    graph, first, last, ends = model.subgraphs[index], [], [], {}

    def operator(builtin: int, inputs: list[int], outputs: list[int]) -> Any:
        model.operatorCodes.append(schema.OperatorCodeT(min(builtin, 127), builtinCode=builtin))
        return schema.OperatorT(len(model.operatorCodes) - 1, inputs, outputs)

    handles = {each.outputs[0]: variable_name(each) for each in records.operations if each.op == "VAR_HANDLE"}
    for use in (each for each in records.operations if each.op in ("READ_VARIABLE", "ASSIGN_VARIABLE")):
        if (name := handles.get(use.inputs[0], "")) in variables and name not in ends:
            before, after = ends[name] = len(graph.tensors), len(graph.tensors) + 1
            like = copy.copy(graph.tensors[(*use.inputs, *use.outputs)[1]])
            like.buffer = 0
            graph.tensors += [like, like]
            graph.inputs, graph.outputs = [*reading.indices(graph.inputs), before], [*graph.outputs, after]
            first.append(operator(schema.BuiltinOperator.ASSIGN_VARIABLE, [use.inputs[0], before], []))
            last.append(operator(schema.BuiltinOperator.READ_VARIABLE, [use.inputs[0]], [after]))
    is_early = [each.op in ("CALL_ONCE", "VAR_HANDLE") for each in records.operations]
    late = (each for each, early in zip(graph.operators, is_early, strict=True) if not early)
    graph.operators = [*itertools.compress(graph.operators, is_early), *first, *late, *last]
    return reading.packed(model), ends

"""Running the file itself, in LiteRT or in TensorFlow Lite Micro."""

import copy
import itertools
import math
import threading
import weakref
from collections.abc import Collection, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from armpipe import api

from . import reading
from .model import Subgraph
from .walking import variable_name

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
    try:
        session.run(
            [np.zeros(x.shape, (x.dtype or x.held_as).numpy) for x in (graph.tensors[at] for at in graph.inputs)]
        )
    except api.ArmpipeError:
        return None

    def run(inputs: Sequence[api.Array], state: dict[str, api.Array]) -> list[api.Array]:
        session.is_fresh = bool([state.pop(name) for name in variables if name in state])
        return session.run(inputs)

    return run


def litert(content: bytes, graph: Subgraph, index: int, variables: Collection[str]) -> api.Runner:
    """The reference kernels are nearest to a microcontroller's. The default ones know more operators."""
    is_quantised = any(tensor.scale is not None and tensor.value is None for tensor in graph.tensors)
    ends = {x.name: (at, at) for at, x in enumerate(graph.tensors) if x.is_variable and x.name in variables}
    if len(ends) < len(variables):
        content, exposed = _with_variables_as_ports(content, graph, index, variables)
        ends |= exposed
    takes, gives = (
        [*ports, *(pair[side] for pair in ends.values())] for side, ports in enumerate((graph.inputs, graph.outputs))
    )
    session = _Session("LiteRT", content, "BUILTIN_REF" if is_quantised or ends else "AUTO", index, takes, gives)

    def run(inputs: Sequence[api.Array], state: dict[str, api.Array]) -> list[api.Array]:
        results = session.run([*inputs, *(np.array(state[name]) for name in ends)])
        state.update(zip(ends, results[len(graph.outputs) :], strict=True))
        return results[: len(graph.outputs)]

    return run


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

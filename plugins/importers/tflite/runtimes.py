"""Running the file itself, in LiteRT or in TensorFlow Lite Micro."""

import copy
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from armpipe import api

from . import reading
from .model import Subgraph
from .walking import variable_name

_ARENA_OVERHEAD = 1 << 20  # Bytes, for the interpreter's own records and each layer's multipliers.


@contextmanager
def _silent() -> Iterator[None]:
    """Both runtimes log to the process's standard error."""
    kept = os.dup(2)
    try:
        with open(os.devnull, "w") as sink:
            os.dup2(sink.fileno(), 2)
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)


def micro(content: bytes, graph: Subgraph) -> api.Runner | None:
    """None if it is not installed, or lacks one of the file's kernels. It trusts a file, so LiteRT checks it first."""
    if not find_spec("tflite_micro"):
        return None
    from tflite_micro import runtime

    def run(inputs: Sequence[api.Array], state: dict[str, api.Array]) -> list[api.Array]:
        for index, values in enumerate(inputs):
            interpreter.set_input(values, index)
        interpreter.invoke()
        return [interpreter.get_output(index).copy() for index in range(len(graph.outputs))]

    arena = 8 * sum(math.prod(tensor.shape) for tensor in graph.tensors if tensor.value is None) + 4 * len(content)
    ports = [graph.tensors[index] for index in graph.inputs]
    try:
        with _silent():
            _interpreter(content, OpResolverType.BUILTIN_REF).allocate_tensors()
            interpreter = runtime.Interpreter.from_bytes(content, arena_size=arena + _ARENA_OVERHEAD)
            run([np.zeros(port.shape, (port.dtype or port.held_as).numpy) for port in ports], {})
            interpreter = runtime.Interpreter.from_bytes(content, arena_size=arena + _ARENA_OVERHEAD)
    except (RuntimeError, ValueError):
        return None
    return run


def _interpreter(content: bytes, kernels: Any) -> Any:
    return Interpreter(model_content=content, experimental_op_resolver_type=kernels, num_threads=1)


def litert(content: bytes, graph: Subgraph, index: int, is_quantised: bool) -> api.Runner:
    """The reference kernels are nearest to a microcontroller's. The default ones know more operators."""
    kernels = OpResolverType.BUILTIN_REF if is_quantised else OpResolverType.AUTO
    with _silent():
        interpreter = _interpreter(content, kernels)
    return lambda inputs, state: _invoked(interpreter, index, graph.inputs, graph.outputs, inputs)


def _invoked(
    interpreter: Any, index: int, takes: Sequence[int], gives: Sequence[int], inputs: Sequence[api.Array]
) -> list[api.Array]:
    """The public class runs other subgraphs only by signature, which need not name every port."""
    native = interpreter._interpreter
    with _silent():
        for tensor, values in zip(takes, inputs, strict=True):
            if tuple(native.TensorSize(tensor, index)) != values.shape:
                native.ResizeInputTensor(tensor, np.array(values.shape, np.int32), False, index)
        native.AllocateTensors(index)
        for tensor, values in zip(takes, inputs, strict=True):
            native.SetTensor(tensor, values, index)
        native.Invoke(index)
    return [np.asarray(native.GetTensor(tensor, index)) for tensor in gives]


def with_shared_variables(content: bytes, index: int, variables: Mapping[str, api.Variable]) -> api.Runner:
    """LiteRT cannot set a variable from outside, so the signature gets a port to write and one to read each."""
    model = reading.unpacked(content)
    graph, records = model.subgraphs[index], reading.subgraphs(model)[index]
    handles = {variable_name(each): at for at, each in enumerate(records.operations) if each.op == "VAR_HANDLE"}
    names = [name for name in variables if name in handles]
    takes, gives, first, last = list(records.inputs), list(records.outputs), [], []

    def operator(builtin: int, inputs: list[int], outputs: list[int]) -> Any:
        code, made = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode, code.deprecatedBuiltinCode = builtin, min(builtin, 127)
        model.operatorCodes.append(code)
        made.opcodeIndex, made.inputs, made.outputs = len(model.operatorCodes) - 1, inputs, outputs
        return made

    for name in names:
        (handle,) = records.operations[handles[name]].outputs
        use = next(each for each in records.operations if each.inputs[:1] == (handle,))
        for ports in (takes, gives):
            ports.append(len(graph.tensors))
            graph.tensors.append(copy.copy(graph.tensors[(*use.inputs, *use.outputs)[1]]))
            graph.tensors[-1].buffer = 0
        first.append(operator(schema.BuiltinOperator.ASSIGN_VARIABLE, [handle, takes[-1]], []))
        last.append(operator(schema.BuiltinOperator.READ_VARIABLE, [handle], [gives[-1]]))
    is_early = [each.op in ("CALL_ONCE", "VAR_HANDLE") for each in records.operations]
    early, late = (
        [x for x, own in zip(graph.operators, is_early, strict=True) if own is side] for side in (True, False)
    )
    graph.operators, graph.inputs, graph.outputs = [*early, *first, *late, *last], takes, gives
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    with _silent():
        interpreter = _interpreter(bytes(builder.Output()), OpResolverType.BUILTIN_REF)

    def run(inputs: Sequence[api.Array], state: dict[str, api.Array]) -> list[api.Array]:
        results = _invoked(interpreter, index, takes, gives, [*inputs, *(state[name] for name in names)])
        state.update(zip(names, results[len(records.outputs) :], strict=True))
        return results[: len(records.outputs)]

    return run

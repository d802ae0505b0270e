"""A worker's script for LiteRT and TensorFlow Lite Micro, which print from C++ and stop the program on a bad file."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

_SESSIONS: dict[int, Any] = {}


class LiteRT:
    """The public class runs other subgraphs only by signature, and that need not name every port."""

    def __init__(self, content: bytes, kernels: str, index: int, takes: Sequence[int], gives: Sequence[int]) -> None:
        resolver = OpResolverType[kernels]
        self._interpreter = Interpreter(model_content=content, experimental_op_resolver_type=resolver, num_threads=1)
        self._index, self._takes, self._gives = index, takes, gives

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        native, index = self._interpreter._interpreter, self._index
        for tensor, values in zip(self._takes, inputs, strict=True):
            if tuple(native.TensorSize(tensor, index)) != values.shape:
                native.ResizeInputTensor(tensor, np.array(values.shape, np.int32), False, index)
        native.AllocateTensors(index)
        for tensor, values in zip(self._takes, inputs, strict=True):
            native.SetTensor(tensor, values, index)
        native.Invoke(index)
        return [np.asarray(native.GetTensor(tensor, index)) for tensor in self._gives]


class Micro:
    def __init__(self, content: bytes, arena: int, outputs: int) -> None:
        from tflite_micro import runtime

        self._interpreter, self._outputs = runtime.Interpreter.from_bytes(content, arena_size=arena), outputs

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        for index, values in enumerate(inputs):
            self._interpreter.set_input(values, index)
        self._interpreter.invoke()
        return [self._interpreter.get_output(index).copy() for index in range(self._outputs)]


def answer(session: int, opening: Sequence[Any], inputs: Sequence[Any], ended: Sequence[int]) -> list[Any] | str:
    """The outputs, or an error's text. An `opening` names a runtime and its arguments, and starts the session anew."""
    for each in ended:
        _SESSIONS.pop(each, None)
    try:
        if opening:
            _SESSIONS[session] = {"LiteRT": LiteRT, "Micro": Micro}[opening[0]](*opening[1:])
        return list(_SESSIONS[session].run(inputs))
    except Exception as error:
        return str(error) or type(error).__name__

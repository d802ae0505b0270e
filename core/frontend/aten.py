"""The core's side of `api.Aten`, with which an importer writes its graph."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from ..config import limits
from ..config.targets import TOSA_1_0, Target
from ..errors import ArmpipeError, PluginError
from ..ir.dtypes import Array, DType
from ..ir.graph import CONST, INPUT, Node, Origin, walk
from ..tosa import evaluate
from ..tosa.builder import Builder
from . import calls
from .emitting import Emitter, found_in
from .importer import constant

_INTEGER_TOSA = Target(f"{TOSA_1_0}+INT+int16", TOSA_1_0, frozenset({"INT", "int16"}))


class _Folding:
    """All that a builder needs for integer arithmetic."""

    def fold(self, node: Node) -> Array:
        limits.TENSOR.check(node.origin, node.size)
        return evaluate.fold(node)

    def call(self, op: str, /, *args: Any, **kwargs: Any) -> Any:
        raise PluginError("an importer calls PyTorch's operators itself, and not through the TOSA builder")

    def users(self, node: Node) -> list[Node]:
        raise PluginError("only a rewrite of TOSA can ask for a node's users")


class AtenWriter:
    def __init__(self) -> None:
        self.origin = Origin("the model")
        self._names: dict[str, int] = {}
        self._layers = self._calls = self._elements = 0

    @property
    def tosa(self) -> Builder:
        return Builder(_INTEGER_TOSA, _Folding(), self.origin)

    def enter(self, layer: str, op: str) -> None:
        """The layers of a loop come again, and a file may give two layers one name."""
        self._layers += 1
        limits.CALLS.check("the model", self._layers)
        uses = self._names[layer] = self._names.get(layer, 0) + 1
        self.origin = Origin(layer if uses == 1 else f"{layer}#{uses}", op, layer)

    def __getattr__(self, name: str) -> Callable[..., Node]:
        if name.startswith("__"):
            raise AttributeError(name)
        return partial(self.call, name)

    def call(self, op: str, /, *args: Any, **kwargs: Any) -> Any:
        op = op if op.count(".") == 2 else calls.choose_overload(op if "." in op else f"aten.{op}", args, kwargs)
        named = calls.normalise(op, args, kwargs)
        if op.startswith(("aten.unbind.", "aten.split.")):  # Each piece is a node.
            limits.CALLS.check("it", named["x"].shape[named["dim"]] // max(named.get("split_size", 1), 1))
        result = Emitter(self.origin).call(op, named)
        operands, arguments = calls.with_slots(named)
        # Other libraries' operators are left to their plugins, which may want to keep the codes of weights.
        if not op.startswith("aten.") or not all(operand.is_constant for operand in operands):
            self._calls += 1
            limits.CALLS.check("the model", self._calls)
            return result
        self._reserve(sum(node.size for node in found_in(result, Node)))
        values = calls.execute(op, arguments, [evaluate.to_torch(operand.value) for operand in operands])
        return calls.convert(values, torch.Tensor, lambda tensor: constant(tensor.contiguous(), self.origin))

    def const(self, values: ArrayLike, dtype: DType | None = None) -> Node:
        array = np.asarray(values)
        limits.TENSOR.check(self.origin, array.size)
        self._reserve(array.size)
        is_python = not isinstance(values, np.ndarray | np.generic) and array.dtype == np.float64
        dtype = dtype or (DType.FP32 if is_python else DType(array.dtype.name))
        return Node(CONST, (), array.shape, dtype, {"value": np.array(array, dtype.numpy, order="C")}, self.origin)

    def cast(self, x: Node, dtype: DType) -> Node:
        return x if x.dtype is dtype else self.to(x, dtype)

    def to(self, x: Node, dtype: DType) -> Node:
        result: Node = self.call("aten.to.dtype", x, dtype)
        return result

    def value(self, x: Node) -> Array:
        if x.is_constant:
            return x.value
        sources = [node for node in walk([x]) if node.op == INPUT]
        settings = [node.origin.name for node in sources if not node.dtype.is_float or node.size == 1]
        remedy = "export the model with a constant there, or up to that point"
        if settings and len(settings) == len(sources):
            remedy = f"give the value that it always has, with {' '.join(f'--fix-input {n}=VALUE' for n in settings)}"
        origin = f"the input {', '.join(node.origin.name for node in sources)}" if sources else "a quantised constant"
        raise ArmpipeError(f"it needs a value at compile time that depends on {origin}; {remedy}")

    def computed(self, function: Callable[..., Any], inputs: Sequence[Array | None]) -> list[Array]:
        g = AtenWriter()
        results = function(g, *(None if values is None else g.const(values) for values in inputs))
        return list(map(g.value, found_in(results, Node)))

    def _reserve(self, elements: int) -> None:
        self._elements += elements
        limits.CONSTANTS.check("the model", self._elements)

"""Writing one PyTorch call as several others, for what nodes cannot hold: complex tensors and run-time numbers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..config import limits
from ..ir.graph import CONST, PICK, Node, Origin
from ..tosa.evaluate import to_numpy, torch_type
from . import calls


class Emitter:
    """Makes the nodes of ATen calls, all with one origin. Torch works out their shapes and types."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin

    def __call__(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """`emit("add.Tensor", x, y)`. The overload is `default` unless one is named."""
        op = f"aten.{name}" if "." in name else f"aten.{name}.default"
        return self.call(op, calls.normalise(op, args, kwargs))

    def call(self, op: str, named: calls.Arguments) -> Any:
        operands, arguments = calls.with_slots(named)
        examples = [torch.empty(x.shape, dtype=torch_type(x.dtype), device="meta") for x in operands]
        result = calls.execute(op, arguments, examples)
        if isinstance(result, Tensor):
            return self._node(op, operands, result, arguments=arguments)
        call = self._node(op, operands, torch.tensor(True), arguments=arguments, results=len(result))
        return [self._node(PICK, (call,), x, index=index) for index, x in enumerate(result)]

    def constant(self, tensor: Tensor) -> Node:
        return self._node(CONST, (), tensor, value=to_numpy(tensor.contiguous()))

    def _node(self, op: str, operands: tuple[Node, ...], like: Tensor, **attrs: Any) -> Node:
        limits.TENSOR.check(self.origin, like.numel())
        return Node(op, operands, tuple(like.shape), calls.dtype_of(like.dtype, self.origin), attrs, self.origin)

    def add(self, x: Any, y: Any) -> Any:
        """Of nodes or numbers, as are `sub` and `mul`. A zero that is a number leaves no node."""
        return x if _is(y, 0) else y if _is(x, 0) else self._commuting("add", x, y, lambda: x + y)

    def sub(self, x: Any, y: Any) -> Any:
        return self("sub.Tensor", x, y) if isinstance(x, Node) and isinstance(y, Node) else self.add(x, self.mul(y, -1))

    def mul(self, x: Any, y: Any) -> Any:
        if _is(x, 0) or _is(y, 0):
            return 0
        return x if _is(y, 1) else y if _is(x, 1) else self._commuting("mul", x, y, lambda: x * y)

    def _commuting(self, name: str, x: Any, y: Any, of_numbers: Callable[[], Any]) -> Any:
        if isinstance(x, Node) or isinstance(y, Node):
            return self(f"{name}.Tensor", *((x, y) if isinstance(x, Node) else (y, x)))
        return of_numbers()


def _is(value: Any, number: int) -> bool:
    return not isinstance(value, Node) and value == number


def found_in(value: Any, kind: Any) -> list[Any]:
    found: list[Any] = []
    calls.convert(value, kind, found.append)
    return found

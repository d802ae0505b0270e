"""Making checked nodes: any operator, constants, and the reshaping that all else relies on."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from ...config.targets import Target, nearest_with
from ...errors import Declined, TosaError
from ...ir.dtypes import Array, DType
from ...ir.graph import CONST, Node, Origin
from .. import operators
from ..operators import INT8, INT16, INT32

Operand = Node | float
Axes = int | Iterable[int] | None
Pairs = Sequence[tuple[int, int]]


class Context(Protocol):
    """What a builder needs of the stage that it works for."""

    def fold(self, node: Node) -> Array:
        """The value of a node whose operands are constants."""

    def call(self, op: str, /, *args: Any, **kwargs: Any) -> Any:
        """Lower a call of an ATen operator."""

    def users(self, node: Node) -> list[Node]:
        """The nodes that read a node."""


class Nodes:
    def __init__(self, target: Target, context: Context, origin: Origin) -> None:
        self.target = target
        self._context = context
        self._origin = origin

    def op(self, name: str, *operands: Node, **attrs: Any) -> Node:
        """The TOSA operator `name`, such as "GATHER". Raises `Declined` if TOSA or the target forbids it."""
        op = name if "." in name else f"tosa.{name}"
        shape, dtype = operators.infer(op, operands, attrs)
        node = Node(op, operands, shape, dtype, attrs, self._origin)
        if not node.size:
            return self.const(np.zeros(shape), dtype)
        if all(operand.is_constant for operand in operands):
            return self.const(self._context.fold(node), dtype, steps=self._folded_steps(node))
        if not all(operand.size for operand in operands):
            raise TosaError(f"{name} cannot read a tensor without elements")
        self._check_profile(node)
        return node

    def _folded_steps(self, node: Node) -> Array | None:
        """Where the steps of quantised constants go when they are moved, or multiplied by another constant."""
        stepped = [operand for operand in node.inputs if "steps" in operand.attrs]
        is_moved = operators.kind_of(node) is operators.Kind.MOVEMENT or node.op in ("tosa.CONCAT", "tosa.PAD")
        is_scaled = node.op == "tosa.MUL" and node.inputs[0] in stepped and node.inputs[0] is not node.inputs[1]
        if not stepped or not (is_moved or is_scaled) or (node.op == "tosa.PAD" and node.attrs["value"]):
            return None
        if is_scaled:
            return np.asarray(node.inputs[0].attrs["steps"] * np.abs(node.inputs[1].value))
        if any(x.dtype.is_float and x not in stepped and x.value.any() for x in node.inputs):
            return None
        steps = tuple(self.const(x.attrs["steps"], x.dtype) if x in stepped else x for x in node.inputs)
        return self._context.fold(replace(node, inputs=steps))

    def _check_profile(self, node: Node) -> None:
        missing = operators.features_needed(node) - self.target.features
        types = {end.dtype for end in (node, *node.inputs)}
        if self.target.quantised:
            missing -= {"FP"}
        elif types.isdisjoint((INT8, INT16)):
            missing -= {"INT"}  # Indices and their arithmetic are taken on every target.
        if missing:
            dtype = node.inputs[operators.OPERATORS[node.op].typed_by].dtype
            name = node.op.partition(".")[2]
            raise TosaError(
                f"{name} on {dtype} is not in {self.target.name}; {nearest_with(self.target, missing)} has it"
            )

    def aten(self, op: str, /, *args: Any, **kwargs: Any) -> Any:
        """Another ATen operator, lowered by whichever plugin owns it: `b.aten("softmax", x, -1)`."""
        return self._context.call(op, *args, **kwargs)

    def users(self, node: Node) -> list[Node]:
        """For rewrites of TOSA: the nodes that read `node`. One more stands for the graph's outputs."""
        return self._context.users(node)

    def used_once(self, node: Node) -> bool:
        """Whether just one node reads `node`, so that replacing that one removes both."""
        return len(self.users(node)) <= 1

    def like(self, node: Node, *operands: Node, **attrs: Any) -> Node:
        """The operator of `node` again, on other operands or with some attributes changed."""
        builder = Nodes(self.target, self._context, node.origin)
        return builder.op(node.op, *(operands or node.inputs), **(node.attrs | attrs))

    def held_as(self, dtype: DType) -> DType:
        """The type that stands for a PyTorch type in TOSA."""
        if dtype is DType.FP64 or (dtype.is_float and self.target.quantised):
            return DType.FP32
        return {DType.INT64: INT32, DType.UINT8: INT16}.get(dtype, dtype)

    def const(self, values: ArrayLike, dtype: DType = DType.FP32, *, steps: ArrayLike | None = None) -> Node:
        """A constant. Integers must fit their type. Values that are already quantised keep their scales, `steps`."""
        array, dtype = np.asarray(values), self.held_as(dtype)
        if min(array.strides, default=0) < 0:  # Torch cannot read a reversed view.
            array = array.copy()
        low, high = dtype.limits
        if dtype.is_integer and array.size and not low <= array.min() <= array.max() <= high:
            raise Declined(f"a constant from {array.min()} to {array.max()} does not fit {dtype}")
        with np.errstate(over="ignore"):
            attrs = {"value": array.astype(dtype.numpy, copy=False)}
        if steps is not None and self.target.quantised:
            attrs["steps"] = np.broadcast_to(np.asarray(steps, np.float32), array.shape).copy()
        return Node(CONST, (), array.shape, dtype, attrs, self._origin)

    def full(self, shape: Iterable[int], value: float, dtype: DType = DType.FP32) -> Node:
        """A constant with one value throughout."""
        return self.const(np.full(tuple(shape), value), dtype)

    def reshape(self, x: Node, shape: Iterable[int]) -> Node:
        """One size may be -1."""
        sizes = tuple(map(int, shape))
        if -1 in sizes:
            rest = x.size // max(-math.prod(sizes), 1)
            sizes = tuple(rest if size == -1 else size for size in sizes)
        return x if sizes == x.shape else self.op("RESHAPE", x, shape=sizes)

    def tile(self, x: Node, multiples: Iterable[int]) -> Node:
        counts = tuple(map(int, multiples))
        x = self.reshape(x, (1,) * (len(counts) - x.rank) + x.shape)
        return x if set(counts) <= {1} else self.op("TILE", x, multiples=counts)

    def expand(self, x: Node, shape: Iterable[int]) -> Node:
        """x broadcast to `shape`."""
        sizes = tuple(shape)
        own = (1,) * (len(sizes) - x.rank) + x.shape
        return self.tile(x, [1 if size in (-1, have) else size for size, have in zip(sizes, own, strict=True)])

    def _equal_ranks(self, *operands: Node) -> list[Node]:
        rank = max(operand.rank for operand in operands)
        return [self.reshape(operand, (1,) * (rank - operand.rank) + operand.shape) for operand in operands]

"""A program for an interpreter: tensors, and calls of a few primitives that each runtime has kernels for."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from armpipe import api

Shape = tuple[int, ...]
Table = dict[int, Any]  # Of a FlatBuffer.
ALIGNMENT = 16  # Of what the NPU reads.
BOOL, INT32, FP32 = api.DType.BOOL, api.DType.INT32, api.DType.FP32

JOB, VIEW, COPY = "JOB", "VIEW", "COPY"  # A call of the NPU; the same bytes in another shape; other bytes.
_SMALL = 64  # Elements. A larger constant is widened when it is needed, so that it stays narrow in flash.


@dataclass(eq=False)
class Tensor:
    shape: Shape
    dtype: api.DType
    constant: api.Array | None = None
    base: "Tensor | None" = None  # The one whose bytes it shares.
    port: api.Port | None = None  # For its name and its scale.
    offset: int | None = None  # In the arena.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.numpy.itemsize


@dataclass(frozen=True)
class KernelCall:
    name: str
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    attrs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Runtime:
    name: str
    takes: Callable[[str, Sequence[Tensor]], bool]  # Whether it has a kernel for a primitive on these operands.
    wide: api.DType  # In which it does arithmetic of over 32 bits.
    checks_indices: bool = True  # Whether its lookups fail at an index outside their table.


class NoKernel(Exception):
    """The message names what a runtime lacks."""


def ints(values: Iterable[int]) -> api.Array:
    return np.array(list(values), np.int32)


class Listing:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.calls = runtime, list[KernelCall]()
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self.may_round = False  # Whether an int32 tensor may pass through float32, as a quantised sum may.
        self._casts: dict[tuple[Tensor, api.DType], Tensor] = {}

    def call(self, name: str, inputs: Sequence[Tensor], shape: Shape, dtype: api.DType, **attrs: Any) -> Tensor:
        """One result of a primitive. Integers that the runtime has no kernel for go through float32."""
        if self.runtime.takes(name, inputs):
            self.calls.append(KernelCall(name, inputs, [result := Tensor(shape, dtype)], attrs))
            return result
        kept = {"SELECT": 0, "ROWS": 1}.get(name)  # A condition, or indices.
        typed = inputs[kept == 0]
        if typed.dtype.is_float or name == "CAST" or (typed.dtype is INT32 and not self.may_round):
            raise NoKernel(f"{name} on {typed.dtype}{list(typed.shape)}")
        floats = [x if at == kept else self.cast(x, FP32) for at, x in enumerate(inputs)]
        if dtype is not typed.dtype or name in ("ARGMAX", "EQUAL"):
            return self.call(name, floats, shape, dtype, **attrs)
        result = self.call(name, floats, shape, FP32, **attrs)
        narrow = self.cast(result, dtype)
        self._casts[narrow, FP32] = result
        return narrow

    def each(self, name: str, x: Tensor, *others: Tensor | api.Array | float) -> Tensor:
        """An elementwise primitive whose result has the type of x."""
        operands = [x, *(y if isinstance(y, Tensor) else self.const(y, x.dtype, len(x.shape)) for y in others)]
        return self.call(name, operands, np.broadcast_shapes(*(y.shape for y in operands)), x.dtype)

    def const(self, values: Any, dtype: api.DType, rank: int = 0) -> Tensor:
        array = np.array(values, dtype.numpy, ndmin=rank)
        return Tensor(array.shape, dtype, array)

    def cast(self, x: Tensor, dtype: api.DType) -> Tensor:
        if x.dtype is dtype:
            return x
        if x.constant is not None and x.constant.size <= _SMALL:
            return self.const(x.constant.astype(dtype.numpy), dtype)
        if (x, dtype) not in self._casts:
            self._casts[x, dtype] = self._cast(x, dtype)
        return self._casts[x, dtype]

    def _cast(self, x: Tensor, dtype: api.DType) -> Tensor:
        if dtype is BOOL:
            x = x if x.dtype is INT32 else self.cast(x, FP32)
            return self.call("NOT_EQUAL", [x, self.const(0, x.dtype, len(x.shape))], x.shape, BOOL)
        if x.dtype is BOOL and not self.runtime.takes("CAST", [x]):
            ends = [self.const(end, FP32, len(x.shape)) for end in (1, 0)]
            return self.cast(self.call("SELECT", [x, *ends], x.shape, FP32), dtype)
        if not self.runtime.takes("CAST", [Tensor(x.shape, dtype)]):
            raise NoKernel(f"CAST to {dtype}")
        return self.call("CAST", [x], x.shape, dtype)

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        if x.constant is not None:
            return self.const(x.constant.reshape(shape), x.dtype)
        return x if x.shape == tuple(shape) else self.view(x, shape)

    def view(self, x: Tensor, shape: Shape) -> Tensor:
        self.calls.append(KernelCall(VIEW, [x], [view := Tensor(tuple(shape), x.dtype, base=x.base or x)]))
        return view

    def copy(self, x: Tensor) -> Tensor:
        self.calls.append(KernelCall(COPY, [x], [copy := Tensor(x.shape, x.dtype, port=x.port)]))
        return copy

    def transpose(self, x: Tensor, perms: Sequence[int]) -> Tensor:
        if x.constant is not None:
            return self.const(x.constant.transpose(perms), x.dtype)
        return self.call("TRANSPOSE", [x], tuple(x.shape[axis] for axis in perms), x.dtype, perms=perms)

    def rows(self, x: Tensor, axis: int, indices: Tensor) -> Tensor:
        """x[..., indices, ...], with the indices in a row."""
        count = math.prod(indices.shape)
        shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
        indices = self.reshape(self.cast(indices, INT32), (count,))
        if indices.constant is None and not self.runtime.checks_indices:
            indices = self.each("MINIMUM", self.each("MAXIMUM", indices, 0), x.shape[axis] - 1)
        return self.call("ROWS", [x, indices], shape, x.dtype, axis=axis)

    def prune(self) -> None:
        """Drop the calls whose results nothing reads."""
        needed, kept = set(self.outputs), []
        for call in reversed(self.calls):
            if not needed.isdisjoint(call.outputs):
                needed.update(call.inputs)
                kept.append(call)
        self.calls = kept[::-1]

    def plan(self) -> int:
        """Give each tensor that has no offset one, by its lifetime. The result is the arena's size."""
        spans: dict[Tensor, list[int]] = {}
        uses = [self.inputs, *((*call.inputs, *call.outputs) for call in self.calls), self.outputs]
        for time, tensors in enumerate(uses):
            for x in (x for x in tensors if x.constant is None):
                spans.setdefault(x.base or x, [time, time])[1] = time
        lifetimes = {x: api.Lifetime(x.nbytes, first, last, x.offset or 0) for x, (first, last) in spans.items()}
        free = [x for x in lifetimes if x.offset is None]
        pinned = [lifetime for x, lifetime in lifetimes.items() if x.offset is not None]
        starts, size = api.allocate([[lifetimes[x]] for x in free], ALIGNMENT, pinned)
        for x, start in zip(free, starts, strict=True):
            x.offset = start
        for x in (x for tensors in uses for x in tensors if x.base):
            x.offset = x.base.offset if x.base else None
        return size

"""Types, elementwise operators, reductions and the hints for quantisation."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...errors import Declined
from ...ir.dtypes import Array, DType
from ...ir.graph import Node
from .. import operators
from ..operators import BOOL, INT16, INT32
from .nodes import Axes, Nodes, Operand


class Arithmetic(Nodes):
    def cast(self, x: Operand, dtype: DType) -> Node:
        """x as another type, by PyTorch's rules: floats are truncated, narrow integers wrap."""
        if dtype is DType.UINT8:
            return self.cast(self.op("BITWISE_AND", *self.broadcast(self.cast(x, INT32), 0xFF)), INT16)
        dtype = self.held_as(dtype)
        if not isinstance(x, Node):
            return self.const(x, dtype)
        if x.dtype is dtype:
            return x
        if x.dtype is BOOL and dtype.is_float:
            return self.select(x, self.const(1, dtype), self.const(0, dtype))
        if x.dtype.is_float and dtype is BOOL:
            return self.logical_not(self.equal(x, 0))
        if x.dtype.is_float and dtype.is_integer:
            whole = self.select(self.greater(0, x), self.op("CEIL", x), self.op("FLOOR", x))
            return self.cast(self.op("CAST", whole, dtype=INT32), dtype)
        if {x.dtype, dtype} == {DType.FP16, DType.BF16}:
            x = self.op("CAST", x, dtype=DType.FP32)
        return self.op("CAST", x, dtype=dtype)

    def real(self, x: Operand) -> Node:
        """x if it is a float, and otherwise x as float32."""
        return x if isinstance(x, Node) and x.dtype.is_float else self.cast(x, DType.FP32)

    def promote(self, *operands: Operand) -> list[Node]:
        """The operands in the one type that PyTorch would compute them in."""
        dtype = _promoted(operands)
        return [self.cast(operand, dtype) for operand in operands]

    def broadcast(self, *operands: Operand) -> list[Node]:
        """The operands with one type and one rank, as TOSA's elementwise operators want them."""
        return self._equal_ranks(*self.promote(*operands))

    def elementwise(self, name: str, *operands: Operand, **attrs: Any) -> Node:
        """The elementwise operator `name` on broadcast operands, through a wider type where TOSA lacks theirs."""
        nodes = self.broadcast(*operands)
        dtype, types = nodes[0].dtype, operators.OPERATORS[f"tosa.{name}"].types
        if dtype in types and (name != "MUL" or dtype.is_float):
            return self.op(name, *nodes, **attrs)
        wider = INT32 if INT32 in types else BOOL if BOOL in types else DType.FP32
        result = self.op(name, *(self.cast(node, wider) for node in nodes), **attrs)
        return self.cast(result, dtype) if result.dtype is INT32 and not dtype.is_float else result

    def add(self, x: Operand, y: Operand) -> Node:
        return self.elementwise("ADD", x, y)

    def sub(self, x: Operand, y: Operand) -> Node:
        return self.elementwise("SUB", x, y)

    def mul(self, x: Operand, y: Operand) -> Node:
        return self.elementwise("MUL", x, y)

    def div(self, x: Operand, y: Operand) -> Node:
        """True division."""
        x, y = map(self.real, self.promote(x, y))
        return self.mul(x, self.op("RECIPROCAL", y))

    def polynomial(self, x: Node, coefficients: Sequence[float]) -> Node:
        """The constant term comes first."""
        total = self.const(coefficients[-1], x.dtype)
        for coefficient in reversed(coefficients[:-1]):
            total = self.add(self.mul(x, total), coefficient)
        return total

    def maximum(self, x: Operand, y: Operand) -> Node:
        return self.elementwise("MAXIMUM", x, y)

    def minimum(self, x: Operand, y: Operand) -> Node:
        return self.elementwise("MINIMUM", x, y)

    def equal(self, x: Operand, y: Operand) -> Node:
        return self.elementwise("EQUAL", x, y)

    def greater(self, x: Operand, y: Operand) -> Node:
        return self.elementwise("GREATER", x, y)

    def greater_equal(self, x: Operand, y: Operand) -> Node:
        return self.elementwise("GREATER_EQUAL", x, y)

    def logical_not(self, x: Operand) -> Node:
        return self.elementwise("LOGICAL_NOT", x)

    def select(self, condition: Node, x: Operand, y: Operand) -> Node:
        """x where the condition holds, and y elsewhere."""
        condition, x, y = self._equal_ranks(self.cast(condition, BOOL), *self.promote(x, y))
        if condition.scalar is not None:
            return self.expand(x if condition.scalar else y, np.broadcast_shapes(condition.shape, x.shape, y.shape))
        return self.op("SELECT", condition, x, y)

    def clamp(self, x: Node, low: float = -math.inf, high: float = math.inf) -> Node:
        if x.dtype.is_float:
            return self.op("CLAMP", x, low=float(min(low, high)), high=float(high))
        x = x if low == -math.inf else self.maximum(x, low)
        return x if high == math.inf else self.minimum(x, high)

    def rescale(self, x: Node, dtype: DType, factor: ArrayLike = 1, input_zp: int = 0, output_zp: int = 0) -> Node:
        """For integers: (x - input_zp) * factor + output_zp, rounded and saturated. `factor` may be per channel."""
        factors = np.atleast_1d(np.asarray(factor, np.float64))
        factors = factors[:1] if (factors == factors[0]).all() else factors
        if x.dtype is dtype and input_zp == output_zp and (factors == 1).all():
            return x
        bits = 15 if x.dtype is DType.INT48 else 31
        # Past this factor any code but zero saturates, and the shift would be smaller than TOSA allows.
        mantissas, exponents = np.frexp(np.minimum(factors, 2.0 ** min(dtype.bits + 1, bits - 3)))
        shifts = np.minimum(bits - exponents, 62)
        multipliers = np.minimum(np.rint(np.ldexp(mantissas, exponents + shifts)), (1 << bits) - 1)
        scaling = {"multiplier": tuple(map(int, multipliers)), "shift": tuple(map(int, shifts))}
        return self.op("RESCALE", x, dtype=dtype, input_zp=int(input_zp), output_zp=int(output_zp), **scaling)

    def reduce(self, how: str, x: Node, axes: Axes = None, keepdim: bool = True) -> Node:
        """The SUM, PRODUCT, MAX, MIN, ANY or ALL over `axes`; over all of them if there are none."""
        named = [axes] if isinstance(axes, int) else list(axes or range(x.rank))
        chosen = sorted({axis % x.rank for axis in named}) if x.rank else []
        types = operators.OPERATORS[f"tosa.REDUCE_{how}"].types
        if x.dtype not in types:
            x = self.cast(x, BOOL if BOOL in types else INT32)
        if longer := tuple(axis for axis in chosen if x.shape[axis] != 1):
            x = self.op(f"REDUCE_{how}", x, axes=longer)
        return x if keepdim else self.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in chosen])

    def mean(self, x: Node, axes: Axes = None, keepdim: bool = True) -> Node:
        if x.dtype in (DType.FP16, DType.BF16):  # The sum could overflow, or stall, where the mean does not.
            return self.cast(self.mean(self.cast(x, DType.FP32), axes, keepdim), x.dtype)
        total = self.reduce("SUM", self.real(x), axes, keepdim)
        return self.mul(total, total.size / x.size if x.size else math.nan)

    def table(self, x: Node, function: Callable[[Array], Array]) -> Node:
        """Any NumPy function of one element, for quantised targets. Chains of TOSA operators need no such help."""
        if not self.target.quantised:
            raise Declined("it is lowered as a table, which needs a quantised target")
        return self.op("prim.LOOKUP", self.real(x), function=function)

    def precise(self, x: Node) -> Node:
        """x, held in 16 bits if the model is quantised, as is the elementwise work that feeds or reads it."""
        return self.op("prim.PRECISE", x) if self.target.quantised and x.dtype.is_float else x

    def pin(self, x: Node, scale: float, zero_point: int, low: int, high: int) -> Node:
        """x rounded to (code - zero_point) * scale, for codes from `low` to `high`. Quantisation keeps that scale."""
        if not self.target.quantised:
            steps = self.aten("round", self.mul(x, 1 / scale))
            return self.mul(self.clamp(steps, low - zero_point, high - zero_point), scale)
        is_byte = (low >= -128 and high <= 127) or (low >= 0 and high <= 255)
        if not is_byte and (zero_point or high - low < 256 or low < -32768 or high > 32767):
            raise Declined(
                f"its codes run from {low} to {high} with zero point {zero_point}, "
                "and TOSA has 8 bits, or 16 with zero point 0"
            )
        return self.op("prim.PIN", x, scale=scale, zero_point=zero_point, low=low, high=high)

    def below_peak(self, x: Node, axis: int) -> Node:
        """x less an upper bound of its values along `axis`, for a result that is the same for any bound."""
        if self.target.quantised:
            return self.op("prim.BELOW_PEAK", x, axis=axis % x.rank)
        return self.sub(x, self.reduce("MAX", x, axis))


def _promoted(operands: Sequence[Operand]) -> DType:
    """PyTorch's rule: the highest category wins; within it, tensors outrank 0-D tensors, which outrank scalars."""

    def ranking(operand: Operand) -> tuple[int, int, DType]:
        if isinstance(operand, Node):
            dtype, standing = operand.dtype, 2 if operand.rank else 1
        else:
            dtype, standing = {"b": BOOL, "f": DType.FP32}.get(np.asarray(operand).dtype.kind, INT32), 0
        return 2 if dtype.is_float else int(dtype.is_integer), standing, dtype

    rankings = [ranking(operand) for operand in operands]
    best = max(entry[:2] for entry in rankings)
    types = {entry[2] for entry in rankings if entry[:2] == best}
    return DType.FP32 if {DType.FP16, DType.BF16} <= types else max(types, key=lambda dtype: dtype.bits)

"""The builder that visitors and rewrites make TOSA with."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from ..errors import Declined, TosaError
from ..ir.dtypes import Array, DType
from ..ir.graph import CONST, Node, Origin, Shape
from ..targets import Target
from . import operators
from .operators import BOOL, INT8, INT16, INT32, MAX_OPERANDS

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


class Builder:
    """Makes checked TOSA nodes over real numbers; quantisation comes later and is the core's work.

    `op` makes any operator exactly as TOSA defines it. The other methods add what PyTorch has and TOSA lacks:
    broadcasting across ranks, Python scalars, type promotion, negative axes and arithmetic on narrow integers.
    Operators on constants are folded, and those that would do nothing are left out.
    """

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
            return self.const(self._context.fold(node), dtype)
        if not all(operand.size for operand in operands):
            raise TosaError(f"{name} cannot read a tensor without elements")
        self._check_profile(node)
        return node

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
            raise TosaError(f"{name} on {dtype} is not in {self.target.name}; {self.target.name_with(missing)} has it")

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
        builder = Builder(self.target, self._context, node.origin)
        return builder.op(node.op, *(operands or node.inputs), **(node.attrs | attrs))

    # Constants and types

    def held_as(self, dtype: DType) -> DType:
        """The type that stands for a PyTorch type in TOSA."""
        if dtype is DType.FP64 or (dtype.is_float and self.target.quantised):
            return DType.FP32
        return {DType.INT64: INT32, DType.UINT8: INT16}.get(dtype, dtype)

    def const(self, values: ArrayLike, dtype: DType = DType.FP32) -> Node:
        """A constant. Integers must fit their type."""
        array, dtype = np.asarray(values), self.held_as(dtype)
        low, high = dtype.limits
        if dtype.is_integer and array.size and not low <= array.min() <= array.max() <= high:
            raise Declined(f"a constant from {array.min()} to {array.max()} does not fit {dtype}")
        with np.errstate(over="ignore"):
            return Node(CONST, (), array.shape, dtype, {"value": array.astype(dtype.numpy, copy=False)}, self._origin)

    def full(self, shape: Iterable[int], value: float, dtype: DType = DType.FP32) -> Node:
        """A constant with one value throughout."""
        return self.const(np.full(tuple(shape), value), dtype)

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

    def _equal_ranks(self, *operands: Node) -> list[Node]:
        rank = max(operand.rank for operand in operands)
        return [self.reshape(operand, (1,) * (rank - operand.rank) + operand.shape) for operand in operands]

    # Elementwise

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

    # Hints for quantisation

    def table(self, x: Node, function: Callable[[Array], Array]) -> Node:
        """Any NumPy function of one element, for quantised targets. Chains of TOSA operators need no such help."""
        if not self.target.quantised:
            raise Declined("it is lowered as a table, which needs a quantised target")
        return self.op("prim.LOOKUP", self.real(x), function=function)

    def precise(self, x: Node) -> Node:
        """x, held in 16 bits if the model is quantised, as is the elementwise work that feeds or reads it."""
        return self.op("prim.PRECISE", x) if self.target.quantised else x

    def below_peak(self, x: Node, axis: int) -> Node:
        """x less an upper bound of its values along `axis`, for a result that is the same for any bound."""
        if self.target.quantised:
            return self.op("prim.BELOW_PEAK", x, axis=axis % x.rank)
        return self.sub(x, self.reduce("MAX", x, axis))

    # Reductions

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

    # Movement

    def reshape(self, x: Node, shape: Iterable[int]) -> Node:
        """One size may be -1."""
        sizes = tuple(map(int, shape))
        if -1 in sizes:
            rest = x.size // max(-math.prod(sizes), 1)
            sizes = tuple(rest if size == -1 else size for size in sizes)
        return x if sizes == x.shape else self.op("RESHAPE", x, shape=sizes)

    def transpose(self, x: Node, perms: Iterable[int]) -> Node:
        order = tuple(int(axis) % x.rank for axis in perms)
        return x if order == tuple(range(x.rank)) else self.op("TRANSPOSE", x, perms=order)

    def move_axis(self, x: Node, source: int, destination: int) -> Node:
        order = list(range(x.rank))
        order.insert(destination % x.rank, order.pop(source))
        return self.transpose(x, order)

    def crop(self, x: Node, start: Iterable[int], size: Iterable[int]) -> Node:
        """The block of `size` that begins at `start`."""
        start, size = tuple(map(int, start)), tuple(map(int, size))
        return x if size == x.shape else self.op("SLICE", x, start=start, size=size)

    def slice(self, x: Node, axis: int, start: int | None = None, stop: int | None = None, step: int = 1) -> Node:
        """Python's `start:stop:step` on one axis, for a positive step."""
        axis %= x.rank
        taken = range(x.shape[axis])[start:stop:step]
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        if step == 1 or len(taken) <= 1:
            corner = [taken.start if i == axis else 0 for i in range(x.rank)]
            return self.crop(x, corner, (*before, len(taken), *after))
        first = max(min(taken.start, x.shape[axis] - len(taken) * step), taken.start - step + 1, 0)
        rows = self.slice(x, axis, first, first + len(taken) * step)
        rows = self.pad(rows, [(0, len(taken) * step - rows.shape[axis] if i == axis else 0) for i in range(x.rank)])
        rows = self.reshape(rows, (math.prod(before), len(taken), step, math.prod(after)))
        return self.reshape(self.slice(rows, 2, taken.start - first, taken.start - first + 1), (*before, -1, *after))

    def concat(self, parts: Iterable[Node], axis: int) -> Node:
        nodes = self.promote(*parts)
        nodes = [node for node in nodes if node.size] or nodes[:1]
        while len(nodes) > MAX_OPERANDS:
            nodes = [self.concat(nodes[i : i + MAX_OPERANDS], axis) for i in range(0, len(nodes), MAX_OPERANDS)]
        return nodes[0] if len(nodes) == 1 else self.op("CONCAT", *nodes, axis=axis % nodes[0].rank)

    def pad(self, x: Node, padding: Pairs, value: float = 0) -> Node:
        """`padding` holds (before, after) for each axis, first axis first. A negative amount crops."""
        start = [max(-before, 0) for before, _ in padding]
        stop = [size - max(-after, 0) for size, (_, after) in zip(x.shape, padding, strict=True)]
        value = float(value) if x.dtype.is_float else int(bool(value)) if x.dtype is BOOL else int(value)
        if any(first >= last for first, last in zip(start, stop, strict=True)):
            shape = [size + sum(pair) for size, pair in zip(x.shape, padding, strict=True)]
            return self.const(np.full(shape, value), x.dtype)
        x = self.crop(x, start, np.subtract(stop, start))
        grow = tuple((max(int(before), 0), max(int(after), 0)) for before, after in padding)
        return self.op("PAD", x, padding=grow, value=value) if any(map(any, grow)) else x

    def reverse(self, x: Node, axis: int) -> Node:
        return self.op("REVERSE", x, axis=axis % x.rank) if x.rank and x.shape[axis] > 1 else x

    def tile(self, x: Node, multiples: Iterable[int]) -> Node:
        counts = tuple(map(int, multiples))
        x = self.reshape(x, (1,) * (len(counts) - x.rank) + x.shape)
        return x if set(counts) <= {1} else self.op("TILE", x, multiples=counts)

    def expand(self, x: Node, shape: Iterable[int]) -> Node:
        """x broadcast to `shape`."""
        sizes = tuple(shape)
        own = (1,) * (len(sizes) - x.rank) + x.shape
        return self.tile(x, [1 if size in (-1, have) else size for size, have in zip(sizes, own, strict=True)])

    def gather(self, values: Node, indices: Node) -> Node:
        """Rows of values [N,K,C] at indices [N,W], as [N,W,C]."""
        if values.dtype is BOOL:
            return self.cast(self.gather(self.cast(values, INT8), indices), BOOL)
        return self.op("GATHER", values, self.cast(indices, INT32))

    def take(self, x: Node, axis: int, indices: Node | ArrayLike) -> Node:
        """NumPy's `take`: the axis is replaced by the axes of `indices`. Constant ones may be negative."""
        axis %= x.rank
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        index = indices if isinstance(indices, Node) else self.const(indices, INT32)
        shape = (*before, *index.shape, *after)
        if index.is_constant and index.size:
            if not -x.shape[axis] <= index.value.min() <= index.value.max() < x.shape[axis]:
                raise Declined(f"a constant index lies outside an axis of {x.shape[axis]}")
            positions = index.value.reshape(-1) % x.shape[axis]
            runs = np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)
            if len(runs) <= 4:
                pieces = [self.slice(x, axis, int(run[0]), int(run[-1]) + 1) for run in runs]
                return self.reshape(self.concat(pieces, axis), shape)
            index = self.const(positions, INT32)
        rows = self.reshape(x, (math.prod(before), x.shape[axis], math.prod(after)))
        index = self.tile(self.reshape(index, (1, index.size)), (rows.shape[0], 1))
        return self.reshape(self.gather(rows, index), shape)

    # Windows and products. All take channels last.

    def _fit_windows(
        self, x: Node, spans: Sequence[int], stride: Sequence[int], pad: Pairs
    ) -> tuple[Node, Shape, Shape]:
        """x, its stride and its flat padding, less the trailing cells that no window reaches, as TOSA demands."""
        flat: list[int] = []
        steps = []
        for axis, (span, step, (before, after)) in enumerate(zip(spans, stride, pad, strict=True), start=1):
            after -= (x.shape[axis] + before + after - span) % step
            if x.shape[axis] + after <= 0:  # The windows see padding alone.
                x = self.pad(x, [(before, after) if i == axis else (0, 0) for i in range(x.rank)])
                before = after = 0
            x = self.slice(x, axis, 0, x.shape[axis] + min(after, 0))
            flat += [int(before), int(max(after, 0))]
            steps.append(step if x.shape[axis] + sum(flat[-2:]) > span else 1)
        return x, tuple(steps), tuple(flat)

    def conv(
        self,
        x: Node,
        weight: Node,
        bias: Node | None = None,
        *,
        stride: Sequence[int] | None = None,
        pad: Pairs | None = None,
        dilation: Sequence[int] | None = None,
        depthwise: bool = False,
    ) -> Node:
        """A 2-D or 3-D convolution. Weights are [O,*kernel,I], or [H,W,C,multiplier] if depthwise."""
        axes = x.rank - 2
        kernel = weight.shape[:2] if depthwise else weight.shape[1:-1]
        stride, dilation = tuple(stride or (1,) * axes), tuple(dilation or (1,) * axes)
        dilation = tuple(gap if size > 1 else 1 for size, gap in zip(kernel, dilation, strict=True))
        spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilation, strict=True)]
        x, stride, flat = self._fit_windows(x, spans, stride, pad or [(0, 0)] * axes)
        outputs = weight.shape[2] * weight.shape[3] if depthwise else weight.shape[0]
        bias = bias or self.const(np.zeros(outputs), x.dtype)
        if self.target.quantised and not weight.is_constant:
            raise Declined("its weights are computed at run time, and a quantised convolution needs constant ones")
        name = "DEPTHWISE_CONV2D" if depthwise else f"CONV{axes}D"
        if not bias.is_constant:
            zeros = self.const(np.zeros(outputs), x.dtype)
            return self.add(self.op(name, x, weight, zeros, pad=flat, stride=stride, dilation=dilation), bias)
        return self.op(name, x, weight, bias, pad=flat, stride=stride, dilation=dilation)

    def pool(self, how: str, x: Node, kernel: Sequence[int], stride: Sequence[int], pad: Pairs | None = None) -> Node:
        """The MAX or AVG of 2-D windows. Padding never counts."""
        x, steps, flat = self._fit_windows(x, kernel, stride, pad or [(0, 0)] * 2)
        return self.op(f"{how}_POOL2D", x, kernel=tuple(kernel), stride=steps, pad=flat)

    def linear(self, x: Node, weight: Node, bias: Node | None = None) -> Node:
        """x [...,K] times the transpose of weight [O,K], plus bias [O]."""
        shape = (*x.shape[:-1], weight.shape[0])
        if weight.is_constant and x.dtype.is_float:
            rows = self.reshape(x, (1, 1, -1, x.shape[-1]))
            return self.reshape(self.conv(rows, self.reshape(weight, (shape[-1], 1, 1, -1)), bias), shape)
        product = self.matmul(self.reshape(x, (-1, x.shape[-1])), self.transpose(weight, (1, 0)))
        return self.reshape(self.add(product, bias) if bias else product, shape)

    def matmul(self, x: Node, y: Node) -> Node:
        """x [...,M,K] times y [...,K,N], with the leading axes broadcast."""
        x, y = self._equal_ranks(*self.promote(x, y))
        batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
        (rows, depth), columns = x.shape[-2:], y.shape[-1]
        shape = (*batch, rows, columns)
        if not depth or not math.prod(shape):
            return self.const(np.zeros(shape), x.dtype)
        if x.dtype not in (INT8, *operators.FLOATS):
            pairs_ = self.mul(self.reshape(x, (*x.shape, 1)), self.reshape(y, (*y.shape[:-2], 1, depth, columns)))
            return self.reduce("SUM", pairs_, -2, keepdim=False)
        if x.dtype.is_float and y.is_constant and y.size == depth * columns:
            return self.linear(x, self.transpose(self.reshape(y, (depth, columns)), (1, 0)))
        if x.dtype.is_float and x.is_constant and x.size == rows * depth:
            return self.move_axis(self.linear(self.move_axis(y, -1, -2), self.reshape(x, (rows, depth))), -1, -2)
        # Trailing batch axes that y lacks are more rows of x, so y need not be repeated for them.
        own = max((axis + 1 for axis, size in enumerate(y.shape[:-2]) if size > 1), default=0)
        count = math.prod(batch[:own])
        x = self.reshape(self.expand(x, (*batch, rows, depth)), (count, -1, depth))
        y = self.reshape(self.expand(y, (*batch[:own], *y.shape[own:])), (count, depth, columns))
        return self.reshape(self.op("MATMUL", x, y), shape)


def pairs(flat: Sequence[int]) -> list[tuple[int, int]]:
    """[a, b, c, d] as [(a, b), (c, d)]."""
    return list(zip(flat[::2], flat[1::2], strict=True))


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

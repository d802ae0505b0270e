"""Each TOSA operator, defined once: its operands, its types by profile, and the shape that it gives.

What TOSA 1.0 passes as constant operands (shapes, zero points, multipliers) are attributes here, and the
writers put them where their format wants them. A reduction may name several axes until it is written.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from ..errors import TosaError
from ..ir.dtypes import DType
from ..ir.graph import Node, Shape

BOOL, INT8, INT16, INT32, INT48 = DType.BOOL, DType.INT8, DType.INT16, DType.INT32, DType.INT48
Result = tuple[Shape, DType]
Types = Mapping[DType, str]  # An operand type, and the profile or extension that it needs; "" for none.

MAX_RANK, MAX_WINDOW, MAX_SCALE, MAX_OPERANDS = 6, 8192, 256, 64  # Level 8K.

FLOATS: Types = {DType.FP16: "FP", DType.FP32: "FP", DType.BF16: "bf16"}
INTEGERS: Types = dict.fromkeys((INT8, INT16, INT32), "INT")
NARROW: Types = {INT8: "INT", INT16: "int16"}
LOGIC: Types = {BOOL: ""}
WINDOWED: Types = {**NARROW, **FLOATS}
ORDERED: Types = {INT32: "INT", **FLOATS}
NUMBERS: Types = {**INTEGERS, **FLOATS}
ANYTHING: Types = {**LOGIC, **NUMBERS}


class Kind(Enum):
    ELEMENTWISE = auto()
    MOVEMENT = auto()  # Moves the elements of its first operand without changing them.
    REDUCTION = auto()
    CONVOLUTION = auto()
    OTHER = auto()


@dataclass(frozen=True)
class Operator:
    name: str
    arity: int | None  # None for any number of operands.
    types: Types
    infer: Callable[..., Result]
    kind: Kind
    typed_by: int = 0  # The operand whose type selects the profile.


OPERATORS: dict[str, Operator] = {}


def define(
    names: str, arity: int | None, types: Types, kind: Kind = Kind.OTHER, *, typed_by: int = 0, prefix: str = "tosa"
) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Define the operators `names` by the decorated shape function."""

    def register(infer: Callable[..., Result]) -> Callable[..., Result]:
        for name in names.split():
            OPERATORS[f"{prefix}.{name}"] = Operator(name, arity, types, infer, kind, typed_by)
        return infer

    return register


def kind_of(node: Node) -> Kind:
    return OPERATORS[node.op].kind if node.op in OPERATORS else Kind.OTHER


def infer(op: str, operands: Sequence[Node], attrs: Mapping[str, Any]) -> Result:
    """The shape and type that `op` gives, or a TosaError that names it."""
    if op not in OPERATORS:
        raise TosaError(f"{op} is no TOSA operator")
    operator = OPERATORS[op]
    try:
        require(operator.arity in (None, len(operands)), f"takes {operator.arity} operands, not {len(operands)}")
        require(operands, "takes at least one operand")
        dtype = operands[operator.typed_by].dtype
        require(dtype in operator.types, f"takes {', '.join(map(str, operator.types))}, not {dtype}")
        return operator.infer(*operands, **attrs)
    except TosaError as error:
        raise TosaError(f"{operator.name} {error}") from None


def features_needed(node: Node) -> frozenset[str]:
    """The profiles and extensions that a node needs, strictly read."""
    if node.op not in OPERATORS:
        return _with_profiles({{**ANYTHING, DType.INT4: "int4", INT48: "int16"}[node.dtype]})
    operator = OPERATORS[node.op]
    needs = {operator.types[node.inputs[operator.typed_by].dtype]}
    if operator.name == "CAST":
        floats = {FLOATS[end.dtype] for end in (node, *node.inputs) if end.dtype.is_float}
        needs = floats or {"INT"}
    if any(operand.dtype is DType.INT4 for operand in node.inputs):
        needs.add("int4")
    return _with_profiles(needs)


def _with_profiles(needs: set[str]) -> frozenset[str]:
    """An extension needs the profile that it extends."""
    extended = {"bf16": "FP", "int16": "INT", "int4": "INT"}
    return frozenset(needs | {extended.get(need, "") for need in needs}) - {""}


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise TosaError(complaint)


def _require_rank(rank: int, **operands: Node) -> None:
    for name, operand in operands.items():
        require(operand.rank == rank, f"needs {name} of rank {rank}, not {list(operand.shape)}")


def _require_one_type(*operands: Node) -> None:
    types = [str(operand.dtype) for operand in operands]
    require(len(set(types)) == 1, f"needs operands of one type, not {' and '.join(types)}")


def _require_axes(x: Node, *axes: int) -> None:
    require(all(0 <= axis < x.rank for axis in axes), f"has no axis {list(axes)} in {list(x.shape)}")


def _broadcast(*operands: Node) -> Shape:
    shapes = [operand.shape for operand in operands]
    require(len(set(map(len, shapes))) == 1, f"needs operands of equal rank, not {shapes}")
    extents = [set(sizes) - {1} for sizes in zip(*shapes, strict=True)]
    require(all(len(sizes) <= 1 for sizes in extents), f"cannot broadcast {shapes}")
    return tuple(max(sizes, default=1) for sizes in extents)


@define("CEIL COS ERF EXP FLOOR LOG RECIPROCAL RSQRT SIGMOID SIN TANH", 1, FLOATS, Kind.ELEMENTWISE)
@define("ABS", 1, ORDERED, Kind.ELEMENTWISE)
@define("NEGATE", 1, NUMBERS, Kind.ELEMENTWISE)
@define("BITWISE_NOT", 1, INTEGERS, Kind.ELEMENTWISE)
@define("CLZ", 1, {INT32: "INT"}, Kind.ELEMENTWISE)
@define("LOGICAL_NOT", 1, LOGIC, Kind.ELEMENTWISE)
@define("IDENTITY", 1, ANYTHING)
@define("ADD SUB", 2, {INT32: "", **FLOATS}, Kind.ELEMENTWISE)
@define("INTDIV", 2, {INT32: ""}, Kind.ELEMENTWISE)
@define("MAXIMUM MINIMUM", 2, ORDERED, Kind.ELEMENTWISE)
@define("POW", 2, FLOATS, Kind.ELEMENTWISE)
@define("BITWISE_AND BITWISE_OR BITWISE_XOR", 2, INTEGERS, Kind.ELEMENTWISE)
@define("LOGICAL_LEFT_SHIFT LOGICAL_RIGHT_SHIFT", 2, INTEGERS, Kind.ELEMENTWISE)
@define("LOGICAL_AND LOGICAL_OR LOGICAL_XOR", 2, LOGIC, Kind.ELEMENTWISE)
def _elementwise(*operands: Node) -> Result:
    _require_one_type(*operands)
    return _broadcast(*operands), operands[0].dtype


@define("ARITHMETIC_RIGHT_SHIFT", 2, INTEGERS, Kind.ELEMENTWISE)
def _shift(x: Node, amount: Node, *, round: bool) -> Result:
    return _elementwise(x, amount)


@define("MUL", 2, {**NUMBERS, INT32: ""}, Kind.ELEMENTWISE)
def _multiply(x: Node, y: Node, *, shift: int = 0) -> Result:
    require(shift == 0 or (x.dtype is INT32 and 0 < shift < 64), f"cannot shift {x.dtype} by {shift}")
    return _elementwise(x, y)[0], x.dtype if x.dtype.is_float else INT32


@define("EQUAL GREATER GREATER_EQUAL", 2, ORDERED, Kind.ELEMENTWISE)
def _compare(x: Node, y: Node) -> Result:
    return _elementwise(x, y)[0], BOOL


@define("SELECT", 3, ANYTHING, Kind.ELEMENTWISE, typed_by=1)
def _select(condition: Node, x: Node, y: Node) -> Result:
    require(condition.dtype is BOOL, f"needs a bool condition, not {condition.dtype}")
    _require_one_type(x, y)
    return _broadcast(condition, x, y), x.dtype


@define("CLAMP", 1, WINDOWED, Kind.ELEMENTWISE)
def _clamp(x: Node, *, low: float, high: float, low_in_8_bits: float = -math.inf) -> Result:
    """The last is for quantisation alone: a higher bound that is as good for a result in int8."""
    require(low <= high, f"needs low <= high, not {low} and {high}")
    return x.shape, x.dtype


@define("TABLE", 1, NARROW, Kind.ELEMENTWISE)
def _table(x: Node, *, table: Sequence[int]) -> Result:
    entries = 256 if x.dtype is INT8 else 513
    require(len(table) == entries, f"needs {entries} entries for {x.dtype}, not {len(table)}")
    return x.shape, INT8 if x.dtype is INT8 else INT32


@define("CAST", 1, ANYTHING, Kind.ELEMENTWISE)
def _cast(x: Node, *, dtype: DType, towards: int = 0) -> Result:
    """`towards` is not TOSA's. With -1 or 1 a real number is rounded down or up, and quantisation spells that out."""
    ends = {x.dtype, dtype}
    missing = ends == {DType.FP16, DType.BF16} or (BOOL in ends and any(end.is_float for end in ends))
    require(dtype in ANYTHING and len(ends) == 2 and not missing, f"cannot go from {x.dtype} to {dtype}")
    return x.shape, dtype


@define("RESCALE", 1, {**INTEGERS, INT48: "int16"})
def _rescale(
    x: Node,
    *,
    dtype: DType,
    multiplier: Sequence[int],
    shift: Sequence[int],
    input_zp: int = 0,
    output_zp: int = 0,
    input_unsigned: bool = False,
    double_round: bool = False,
) -> Result:
    require(not double_round or x.dtype is not INT48, "cannot round int48 twice")
    require(dtype in INTEGERS, f"cannot give {dtype}")
    require(len(multiplier) == len(shift) and len(shift) in (1, *x.shape[-1:]), "needs one scale, or one a channel")
    require(min(shift) >= 2 and max(shift) <= 62, "needs shifts from 2 to 62")
    require(input_zp == 0 or x.dtype is INT8, f"takes no zero point for {x.dtype}")
    require(output_zp == 0 or dtype is INT8, f"takes no zero point for {dtype}")
    return x.shape, dtype


@define("REDUCE_ALL REDUCE_ANY", 1, LOGIC, Kind.REDUCTION)
@define("REDUCE_MAX REDUCE_MIN", 1, NUMBERS, Kind.REDUCTION)
@define("REDUCE_PRODUCT", 1, FLOATS, Kind.REDUCTION)
@define("REDUCE_SUM", 1, ORDERED, Kind.REDUCTION)
def _reduce(x: Node, *, axes: Sequence[int]) -> Result:
    _require_axes(x, *axes)
    return tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)), x.dtype


@define("ARGMAX", 1, WINDOWED)
def _argmax(x: Node, *, axis: int) -> Result:
    _require_axes(x, axis)
    return x.shape[:axis] + x.shape[axis + 1 :], INT32


@define("RESHAPE", 1, ANYTHING, Kind.MOVEMENT)
def _reshape(x: Node, *, shape: Shape) -> Result:
    require(math.prod(shape) == x.size and min(shape, default=1) >= 0, f"cannot make {list(shape)} of {list(x.shape)}")
    return shape, x.dtype


@define("TRANSPOSE", 1, ANYTHING, Kind.MOVEMENT)
def _transpose(x: Node, *, perms: Sequence[int]) -> Result:
    require(sorted(perms) == list(range(x.rank)), f"needs a permutation of {x.rank} axes, not {list(perms)}")
    return tuple(x.shape[axis] for axis in perms), x.dtype


@define("REVERSE", 1, ANYTHING, Kind.MOVEMENT)
def _reverse(x: Node, *, axis: int) -> Result:
    _require_axes(x, axis)
    return x.shape, x.dtype


@define("SLICE", 1, ANYTHING, Kind.MOVEMENT)
def _slice(x: Node, *, start: Shape, size: Shape) -> Result:
    require(len(start) == len(size) == x.rank, f"needs a start and a size for each of {x.rank} axes")
    inside = all(0 <= first <= first + count <= whole for first, count, whole in zip(start, size, x.shape, strict=True))
    require(inside, f"cannot take {list(size)} at {list(start)} from {list(x.shape)}")
    return size, x.dtype


@define("TILE", 1, ANYTHING, Kind.MOVEMENT)
def _tile(x: Node, *, multiples: Shape) -> Result:
    require(len(multiples) == x.rank, f"needs a multiple for each of {x.rank} axes")
    return tuple(size * count for size, count in zip(x.shape, multiples, strict=True)), x.dtype


@define("PAD", 1, ANYTHING)
def _pad(x: Node, *, padding: Sequence[tuple[int, int]], value: float) -> Result:
    require(len(padding) == x.rank, f"needs a pair for each of {x.rank} axes")
    require(all(min(pair) >= 0 for pair in padding), f"takes no negative padding: {list(padding)}")
    low, high = x.dtype.limits
    require(x.dtype.is_float or low <= value <= high, f"cannot fill {x.dtype} with {value}")
    return tuple(size + sum(pair) for size, pair in zip(x.shape, padding, strict=True)), x.dtype


@define("CONCAT", None, ANYTHING)
def _concat(*parts: Node, axis: int) -> Result:
    _require_one_type(*parts)
    _require_axes(parts[0], axis)
    require(len(parts) <= MAX_OPERANDS, f"joins at most {MAX_OPERANDS} tensors")
    rests = {(part.shape[:axis], part.shape[axis + 1 :]) for part in parts}
    require(len(rests) == 1, f"cannot join {[list(part.shape) for part in parts]} on axis {axis}")
    ((before, after),) = rests
    return (*before, sum(part.shape[axis] for part in parts), *after), parts[0].dtype


@define("GATHER", 2, NUMBERS, Kind.MOVEMENT)
def _gather(values: Node, indices: Node) -> Result:
    _require_rank(3, values=values)
    _require_rank(2, indices=indices)
    require(indices.dtype is INT32, f"needs int32 indices, not {indices.dtype}")
    require(values.shape[0] == indices.shape[0], f"needs one N in values {values.shape} and indices {indices.shape}")
    return (*indices.shape, values.shape[2]), values.dtype


@define("SCATTER", 3, NUMBERS)
def _scatter(values: Node, indices: Node, updates: Node) -> Result:
    _require_one_type(values, updates)
    expected = _gather(values, indices)[0]
    require(updates.shape == expected, f"needs updates of {list(expected)}, not {list(updates.shape)}")
    require(indices.shape[1] <= values.shape[1], "cannot write more rows than there are")
    return values.shape, values.dtype


def _accumulator(x: Node) -> DType:
    return {INT8: INT32, INT16: INT48}.get(x.dtype, x.dtype)


@define("MATMUL", 2, WINDOWED)
def _matmul(x: Node, y: Node, *, a_zp: int = 0, b_zp: int = 0) -> Result:
    _require_rank(3, a=x, b=y)
    _require_one_type(x, y)
    require((x.shape[0], x.shape[2]) == y.shape[:2], f"cannot multiply {list(x.shape)} by {list(y.shape)}")
    return (*x.shape[:2], y.shape[2]), _accumulator(x)


def _windows(sizes: Shape, kernel: Shape, stride: Shape, pad: Shape, dilation: Shape) -> Shape:
    """How many windows fit on each axis. `pad` holds before and after for each axis in turn."""
    require(min(pad) >= 0 and min(*stride, *dilation, *kernel) >= 1, "needs positive steps and no negative padding")
    counts = []
    for axis, size in enumerate(sizes):
        span = (kernel[axis] - 1) * dilation[axis] + 1
        room = size + pad[2 * axis] + pad[2 * axis + 1] - span
        require(max(kernel[axis] * dilation[axis], stride[axis], *pad) <= MAX_WINDOW, f"stops at {MAX_WINDOW} cells")
        require(room >= 0 and room % stride[axis] == 0, f"needs windows of {span} at stride {stride[axis]} to fit")
        counts.append(room // stride[axis] + 1)
    return tuple(counts)


def _convolved(x: Node, weight: Node, bias: Node, sizes: Shape, inputs: int, outputs: int) -> Result:
    require(x.shape[-1] == inputs, f"has weights for {inputs} channels, not {x.shape[-1]}")
    require(bias.shape == (outputs,), f"needs a bias of [{outputs}], not {list(bias.shape)}")
    weights = (x.dtype,) if x.dtype.is_float else (INT8, DType.INT4) if x.dtype is INT8 else (INT8,)
    require(weight.dtype in weights, f"cannot apply {weight.dtype} weights to {x.dtype}")
    require(bias.dtype is _accumulator(x), f"needs a bias of {_accumulator(x)}, not {bias.dtype}")
    return (x.shape[0], *sizes, outputs), _accumulator(x)


@define("CONV2D CONV3D", 3, WINDOWED, Kind.CONVOLUTION)
def _conv(
    x: Node,
    weight: Node,
    bias: Node,
    *,
    pad: Shape,
    stride: Shape,
    dilation: Shape,
    input_zp: int = 0,
    weight_zp: int = 0,
) -> Result:
    _require_rank(len(stride) + 2, input=x, weight=weight)
    sizes = _windows(x.shape[1:-1], weight.shape[1:-1], stride, pad, dilation)
    return _convolved(x, weight, bias, sizes, weight.shape[-1], weight.shape[0])


@define("DEPTHWISE_CONV2D", 3, WINDOWED, Kind.CONVOLUTION)
def _depthwise(
    x: Node,
    weight: Node,
    bias: Node,
    *,
    pad: Shape,
    stride: Shape,
    dilation: Shape,
    input_zp: int = 0,
    weight_zp: int = 0,
) -> Result:
    _require_rank(4, input=x, weight=weight)
    sizes = _windows(x.shape[1:3], weight.shape[:2], stride, pad, dilation)
    return _convolved(x, weight, bias, sizes, weight.shape[2], weight.shape[2] * weight.shape[3])


@define("TRANSPOSE_CONV2D", 3, WINDOWED, Kind.CONVOLUTION)
def _transposed(x: Node, weight: Node, bias: Node, *, out_pad: Shape, stride: Shape, input_zp: int = 0) -> Result:
    _require_rank(4, input=x, weight=weight)
    kernel = weight.shape[1:3]
    require(all(pad > -kernel[side // 2] for side, pad in enumerate(out_pad)), "cannot crop a whole kernel")
    sizes = tuple((x.shape[1 + i] - 1) * stride[i] + sum(out_pad[2 * i : 2 * i + 2]) + kernel[i] for i in (0, 1))
    return _convolved(x, weight, bias, sizes, weight.shape[3], weight.shape[0])


@define("AVG_POOL2D MAX_POOL2D", 1, WINDOWED)
def _pool(x: Node, *, kernel: Shape, stride: Shape, pad: Shape, input_zp: int = 0, output_zp: int = 0) -> Result:
    _require_rank(4, input=x)
    require(all(size < kernel[side // 2] for side, size in enumerate(pad)), "needs less padding than its kernel")
    return (x.shape[0], *_windows(x.shape[1:3], kernel, stride, pad, (1, 1)), x.shape[3]), x.dtype


@define("RESIZE", 1, WINDOWED)
def _resize(x: Node, *, scale: Shape, offset: Shape, border: Shape, mode: str) -> Result:
    _require_rank(4, input=x)
    sizes = []
    for axis in (0, 1):
        up, down = scale[2 * axis : 2 * axis + 2]
        require(0 < up <= 2048 and 0 < down < 16 * up and up <= MAX_SCALE * down, f"cannot scale by {up}/{down}")
        require(-up <= offset[axis] < 16 * up and -16 * up <= border[axis] < up, "has its offset or border too far out")
        span = (x.shape[1 + axis] - 1) * up - offset[axis] + border[axis]
        require(span % down == 0, "needs its output to end on a sample")
        sizes.append(span // down + 1)
    require(max(*sizes, *x.shape[1:3]) < 16384, "stops at 16383 cells a side")
    return (x.shape[0], *sizes, x.shape[3]), _accumulator(x) if mode == "BILINEAR" else x.dtype


# Primitives: what quantisation needs to know and TOSA cannot say. None is left in a written graph.


@define("LOOKUP", 1, FLOATS, Kind.ELEMENTWISE, prefix="prim")
def _lookup(x: Node, *, function: Callable[..., Any]) -> Result:
    """Any function of one element. It becomes a TABLE."""
    return x.shape, x.dtype


@define("PRECISE", 1, FLOATS, Kind.ELEMENTWISE, prefix="prim")
def _precise(x: Node) -> Result:
    """x itself, to be held in 16 bits."""
    return x.shape, x.dtype


@define("PIN", 1, FLOATS, Kind.ELEMENTWISE, prefix="prim")
def _pin(x: Node, *, scale: float, zero_point: int, low: int, high: int) -> Result:
    """x rounded to the codes from `low` to `high` of a given scale, which quantisation must keep."""
    return x.shape, x.dtype


@define("QUANTISE", 1, FLOATS, prefix="prim")
def _quantise(x: Node, *, scale: float, zero_point: int, dtype: DType) -> Result:
    """The codes of x, for the integer arithmetic of a quantised file."""
    return x.shape, dtype


@define("DEQUANTISE", 1, NARROW, prefix="prim")
def _dequantise(x: Node, *, scale: float, zero_point: int) -> Result:
    """The real numbers that codes stand for."""
    return x.shape, DType.FP32


@define("BELOW_PEAK", 1, FLOATS, prefix="prim")
def _below_peak(x: Node, *, axis: int) -> Result:
    """x less an upper bound of its values along `axis`: the maximum, or a constant where that is as good."""
    _require_axes(x, axis)
    return x.shape, x.dtype

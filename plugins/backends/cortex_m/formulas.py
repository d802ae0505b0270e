"""TOSA's elementwise operators as C expressions: for one element, and for Helium's four lanes of 32 bits.

Narrow integers and truth values are held as int32 between operators.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from armpipe import api

from .program import RoutineWriter
from .views import View

INT8, INT16, INT32, INT48, FP32 = api.DType.INT8, api.DType.INT16, api.DType.INT32, api.DType.INT48, api.DType.FP32


@dataclass(frozen=True, eq=False)
class Formula:
    dtype: api.DType
    operands: tuple["Term", ...]
    scalar: str  # With {0}, {1} for the operands.
    instructions: float = 1
    vector: str = ""  # Empty if Helium has no form.
    vector_instructions: float = 1
    gathers: int = field(default=0, kw_only=True)  # How many of Helium's instructions load from scattered addresses.
    bounds: tuple[float, float] | None = field(default=None, kw_only=True)  # Of a clamp.


Term = View | Formula


# The fields of a Formula from `scalar` on. What overflows wraps, as C defines it for unsigned numbers.
# Lanes are compared and selected by arithmetic, since GCC 12 crashes on some uses of predicates.
_INTEGER: dict[str, tuple[Any, ...]] = {
    "ABS": ("({0} < 0 ? armpipe_sub(0, {0}) : {0})", 3, "vabsq_s32({0})"),
    "ADD": ("armpipe_add({0}, {1})", 1, "vaddq_s32({0}, {1})"),
    "SUB": ("armpipe_sub({0}, {1})", 1, "vsubq_s32({0}, {1})"),
    "MUL": ("armpipe_mul({0}, {1})", 1, "vmulq_s32({0}, {1})"),
    "NEGATE": ("armpipe_saturate(-(int64_t){0})", 4, "vqnegq_s32({0})"),
    "INTDIV": ("armpipe_divide({0}, {1})", 7),
    "MAXIMUM": ("(armpipe_greater({0}, {1}) ? {0} : {1})", 3, "vmaxq_s32({0}, {1})"),
    "MINIMUM": ("(armpipe_greater({1}, {0}) ? {0} : {1})", 3, "vminq_s32({0}, {1})"),
    "CLZ": ("armpipe_clz({0})", 16, "vclzq_s32({0})"),
    "BITWISE_NOT": ("~{0}", 1, "vmvnq_s32({0})"),
    "LOGICAL_NOT": ("{0} ^ 1", 1, "veorq_s32({0}, vdupq_n_s32(1))"),
    **dict.fromkeys(("BITWISE_AND", "LOGICAL_AND"), ("{0} & {1}", 1, "vandq_s32({0}, {1})")),
    **dict.fromkeys(("BITWISE_OR", "LOGICAL_OR"), ("{0} | {1}", 1, "vorrq_s32({0}, {1})")),
    **dict.fromkeys(("BITWISE_XOR", "LOGICAL_XOR"), ("{0} ^ {1}", 1, "veorq_s32({0}, {1})")),
    "LOGICAL_LEFT_SHIFT": ("(int32_t)((uint32_t){0} << ({1} & 31))", 2, "vshlq_s32({0}, {1})"),
    "LOGICAL_RIGHT_SHIFT": ("(int32_t)((uint32_t){0} >> ({1} & 31))", 2, "armpipe_shift_lanes({0}, {1})", 2),
    "ARITHMETIC_RIGHT_SHIFT": ("{0} >> ({1} & 31)", 2, "vshlq_s32({0}, vnegq_s32({1}))", 2),
    "ROUNDING_RIGHT_SHIFT": ("armpipe_round({0}, {1} & 31)", 6, "vrshlq_s32({0}, vnegq_s32({1}))", 2),
    "EQUAL": ("!({0} ^ {1})", 3, "vshrq_n_s32(vclzq_s32(veorq_s32({0}, {1})), 5)", 3),
    "GREATER": ("armpipe_greater({0}, {1})", 3, "vnegq_s32(vshrq_n_s32(vqsubq_s32({1}, {0}), 31))", 3),
    "GREATER_EQUAL": ("!armpipe_greater({1}, {0})", 3, "vaddq_n_s32(vshrq_n_s32(vqsubq_s32({0}, {1}), 31), 1)", 3),
    "SELECT": ("({0} ? {1} : {2})", 3, "veorq_s32({2}, vmulq_s32(veorq_s32({1}, {2}), {0}))", 3),
}
# The counts of the library's functions are newlib's.
_CALLS = {"CEIL": 1, "COS": 70, "ERF": 70, "EXP": 40, "FLOOR": 1, "LOG": 60, "SIN": 70, "TANH": 100}
_FLOAT: dict[str, tuple[Any, ...]] = {
    **{name: (f"{name.lower()}f({{0}})", count) for name, count in _CALLS.items()},
    "ABS": ("fabsf({0})",),
    "NEGATE": ("-{0}",),
    "ADD": ("{0} + {1}",),
    "SUB": ("{0} - {1}",),
    "MUL": ("{0} * {1}",),
    "POW": ("powf({0}, {1})", 200),
    "RECIPROCAL": ("1.0f / {0}",),
    "RSQRT": ("1.0f / sqrtf({0})", 5),
    "SIGMOID": ("1.0f / (1.0f + expf(-{0}))", 3 + _CALLS["EXP"]),
    "MAXIMUM": ("({0} > {1} || isnan({0}) ? {0} : {1})", 6),
    "MINIMUM": ("({0} < {1} || isnan({0}) ? {0} : {1})", 6),
    "EQUAL": ("{0} == {1}", 4),
    "GREATER": ("{0} > {1}", 4),
    "GREATER_EQUAL": ("{0} >= {1}", 4),
    "SELECT": ("({0} ? {1} : {2})", 4),
}
ELEMENTWISE = frozenset({*_INTEGER, *_FLOAT, "CAST", "CLAMP", "RESCALE", "TABLE"})


def literal(value: float, dtype: api.DType) -> Formula:
    if not dtype.is_float:
        text = "INT32_MIN" if value == -(1 << 31) else f"({int(value)})" if value < 0 else str(int(value))
        return Formula(dtype, (), text, 0, "" if dtype is INT48 else f"vdupq_n_s32({text})", 0)
    with np.errstate(over="ignore"):
        value = float(np.float32(value))
    text = f"{value!r}f" if math.isfinite(value) else "NAN" if math.isnan(value) else f"{value}INITY".upper()
    return Formula(dtype, (), f"({text})" if text.startswith("-") else text, 0)


def apply(op: str, *operands: Term, dtype: api.DType | None = None) -> Formula:
    """An operator without attributes."""
    last = operands[-1]
    if last.dtype is INT48:  # Only a bias is added in 48 bits.
        return Formula(INT48, operands, "{0} + {1}", 2)
    return Formula(dtype or last.dtype, operands, *(_FLOAT if last.dtype.is_float else _INTEGER)[op])


def formula(program: RoutineWriter, node: api.Node, *operands: Term) -> Term:
    """An elementwise node, applied to these operands in place of its own."""
    x, attrs, op = operands[0], node.attrs, node.op.removeprefix("tosa.")
    match op:
        case "RESCALE":
            return _rescale(program, x, **attrs)
        case "CLAMP":
            return _clamp(x, attrs["low"], attrs["high"], node.dtype)
        case "TABLE":
            return _table(program.constant(np.array(attrs["table"]), node.inputs[0].dtype), x)
        case "CAST":
            return _cast(x, node.dtype)
        case "MUL" if shift := attrs.get("shift"):
            forms = f"armpipe_mul_round({{0}}, {{1}}, {shift})", 6, f"armpipe_mul_round_lanes({{0}}, {{1}}, {shift})"
            return Formula(INT32, operands, *forms, 2 if shift > 32 else 7)
        case "ARITHMETIC_RIGHT_SHIFT" if attrs["round"]:
            op = "ROUNDING_RIGHT_SHIFT"
        case "NEGATE" if node.dtype in (INT8, INT16):
            return _clamp(apply("SUB", literal(0, INT32), x), *node.dtype.limits, node.dtype)
        case "LOGICAL_LEFT_SHIFT":
            return _cast(apply(op, *operands, dtype=INT32), node.dtype)
        case "LOGICAL_RIGHT_SHIFT":
            return _cast(apply(op, _unsigned(x), operands[1], dtype=INT32), node.dtype)
    return apply(op, *operands, dtype=node.dtype)


def _unsigned(x: Term) -> Term:
    return x if x.dtype is INT32 else apply("BITWISE_AND", x, literal((1 << x.dtype.bits) - 1, INT32))


def _plus(x: Term, number: int) -> Term:
    if not number:
        return x
    return Formula(INT32, (x,), f"armpipe_add({{0}}, {number})", 1, f"vaddq_n_s32({{0}}, {number})")


def _clamp(x: Term, low: float, high: float, dtype: api.DType) -> Formula:
    if isinstance(x, Formula) and x.bounds:
        low, high = [min(max(bound, low), high) for bound in x.bounds]
        x = x.operands[0]
    operands = (x, literal(low, dtype), literal(high, dtype))
    if dtype.is_float:
        return Formula(dtype, operands, "({0} < {1} ? {1} : {0} > {2} ? {2} : {0})", 7)
    forms = "armpipe_clamp({0}, {1}, {2})", 4, "vminq_s32(vmaxq_s32({0}, {1}), {2})", 2
    return Formula(dtype, operands, *forms, bounds=(low, high))


def _table(table: View, x: Term) -> Formula:
    if table.dtype is INT8:
        gather = f"vldrbq_gather_offset_s32({table}, vreinterpretq_u32_s32(vaddq_n_s32({{0}}, 128)))"
        return Formula(INT8, (x,), f"{table}[{{0}} + 128]", 2, gather, 2, gathers=1)
    forms = f"armpipe_interpolate({table}, {{0}})", 9, f"armpipe_interpolate_lanes({table}, {{0}})", 9
    return Formula(INT32, (x,), *forms, gathers=2)


def _cast(x: Term, dtype: api.DType) -> Formula:
    if dtype.is_float:
        return Formula(dtype, (x,), "(float){0}", 2)
    if x.dtype.is_float:
        whole = Formula(INT32, (x,), "armpipe_nearest({0})", 14)
        return whole if dtype is INT32 else _clamp(whole, *dtype.limits, dtype)
    if dtype is api.DType.BOOL:
        return Formula(dtype, (x,), "{0} != 0", 3, "vminq_s32(vqabsq_s32({0}), vdupq_n_s32(1))", 2)
    if dtype.bits >= x.dtype.bits:
        return Formula(dtype, (x,), "{0}", 0, "{0}", 0)
    spare = 32 - dtype.bits
    return Formula(dtype, (x,), f"({dtype}_t){{0}}", 1, f"vshrq_n_s32(vshlq_n_s32({{0}}, {spare}), {spare})", 2)


def _rescale(
    program: RoutineWriter,
    x: Term,
    dtype: api.DType,
    multiplier: tuple[int, ...],
    shift: tuple[int, ...],
    input_zp: int = 0,
    output_zp: int = 0,
    input_unsigned: bool = False,
    double_round: bool = False,
) -> Term:
    """The shift is held as the exponent of a Q31 multiplier, which is what Helium's shifts take."""
    x = _plus(_unsigned(x) if input_unsigned else x, -input_zp)
    exponents, uniform = 31 - np.array(shift), len(set(zip(multiplier, shift, strict=True))) == 1
    scale: tuple[Term, Term]
    if uniform:
        scale = literal(multiplier[0], INT32), literal(exponents[0], INT8)
    else:
        scale = program.constant(np.array(multiplier), INT32), program.constant(exponents, INT8)
    if double_round and max(shift) > 31:
        forms = "armpipe_scale_twice({0}, {1}, {2})", 14, "armpipe_scale_twice_lanes({0}, {1}, {2})", 8
        scaled = Formula(INT32, (x, *scale), *forms)
        return scaled if dtype is INT32 else _clamp(_plus(scaled, output_zp), *dtype.limits, dtype)
    if x.dtype is INT48:
        scaled = Formula(INT32, (x, *scale), "armpipe_scale_wide({0}, {1}, {2})", 14 if uniform else 30)
    elif uniform:
        scaled = Formula(
            INT32,
            (x, *scale),
            "armpipe_scale({0}, {1}, {2})",
            3 if shift[0] > 32 else 5,
            *_scale_lanes(multiplier[0], shift[0]),
        )
    else:
        lanes = ("vrshlq_s32(vqdmulhq_s32({0}, {1}), {2})", 2) if min(shift) > 31 else _ANY_SCALE
        scaled = Formula(INT32, (x, *scale), "armpipe_scale({0}, {1}, {2})", 11, *lanes)
    if dtype is INT32:
        return scaled
    right, spare = shift[0] - 31, 32 - dtype.bits
    if not (uniform and x.dtype is not INT48 and 0 < right < spare):
        return _clamp(_plus(scaled, output_zp), *dtype.limits, dtype)
    # The product's instruction adds the zero point and the half that rounds, and a saturating shift clamps.
    biased = f"vqdmlashq_n_s32({{0}}, {{1}}, {(2 * output_zp + 1) << (right - 1)})"
    lanes = f"vshrq_n_s32(vqshlq_n_s32({biased}, {spare - right}), {spare})", 3
    clamped = f"armpipe_clamp({scaled.scalar} + {output_zp}, INT{dtype.bits}_MIN, INT{dtype.bits}_MAX)"
    return Formula(dtype, scaled.operands, clamped, 7, *lanes)


_ANY_SCALE = "armpipe_scale_lanes({0}, {1}, {2})", 6


def _scale_lanes(multiplier: int, shift: int) -> tuple[str, int]:
    """See armpipe_scale, whose steps these are, less those that a known scale does not need."""
    if shift > 31:
        return f"vrshrq_n_s32(vqdmulhq_n_s32({{0}}, {multiplier}), {shift - 31})", 2
    return f"vrmulhq_s32(vqshlq_n_s32({{0}}, {32 - shift}), {{1}})", 2

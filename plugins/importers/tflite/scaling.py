"""TFLite's requantisation as TOSA's RESCALE."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from armpipe import api

from .fixed_point import multiplier_of

INT32, INT48 = api.DType.INT32, api.DType.INT48


def rescaled(
    b: api.Builder, x: api.Node, dtype: api.DType, factor: ArrayLike, input_zp: int = 0, output_zp: int = 0
) -> api.Node:
    """It rounds twice. Only a 48-bit sum is rounded once, with a multiplier of 16 bits."""
    multipliers, exponents = multiplier_of(factor)
    shifts = 31 - exponents
    if x.dtype is INT48:
        multipliers, shifts = np.minimum((multipliers + 2**15) >> 16, 2**15 - 1), shifts - 16
    if len(set(zip(multipliers, shifts, strict=True))) == 1:
        multipliers, shifts = multipliers[:1], shifts[:1]
    attrs = {"dtype": dtype, "multiplier": tuple(multipliers.tolist()), "shift": tuple(shifts.tolist())}
    rounding = {"double_round": True} if x.dtype is not INT48 and shifts.max() > 31 else {}
    stand_in = api.graph_input("", x.shape, x.dtype)  # A constant stays unfolded, so that an NPU scales it in passing.
    return replace(b.op("RESCALE", stand_in, input_zp=input_zp, output_zp=output_zp, **attrs, **rounding), inputs=(x,))


def widened(b: api.Builder, x: api.Node, zero_point: int = 0, factor: float = 1) -> api.Node:
    return rescaled(b, x, INT32, factor, zero_point)


def of_one_rank(b: api.Builder, *operands: api.Node) -> list[api.Node]:
    rank = max(x.rank for x in operands)
    return [b.reshape(x, (1,) * (rank - x.rank) + x.shape) for x in operands]


def combined(b: api.Builder, name: str, x: api.Node, y: api.Node, x_zp: int = 0, y_zp: int = 0) -> api.Node:
    """An elementwise operator on two tensors of codes, in int32."""
    x, y = of_one_rank(b, x, y)
    return b.op(name, widened(b, x, x_zp), widened(b, y, y_zp))

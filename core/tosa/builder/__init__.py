"""The builder that visitors and rewrites make TOSA with. Each module adds one kind of method to the one before."""

from collections.abc import Sequence

from .nodes import Context, Operand
from .products import Products

__all__ = ["Builder", "Context", "Operand", "pairs"]


class Builder(Products):
    """Makes checked TOSA nodes over real numbers; quantisation comes later and is the core's work.

    `op` makes any operator exactly as TOSA defines it. The other methods add what PyTorch has and TOSA lacks:
    broadcasting across ranks, Python scalars, type promotion, negative axes and arithmetic on narrow integers.
    Operators on constants are folded, and those that would do nothing are left out.
    """


def pairs(flat: Sequence[int]) -> list[tuple[int, int]]:
    """[a, b, c, d] as [(a, b), (c, d)]."""
    return list(zip(flat[::2], flat[1::2], strict=True))

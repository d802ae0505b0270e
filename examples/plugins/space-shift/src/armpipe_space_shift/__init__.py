"""example::space_shift, a custom operator that mixes neighbouring cells without any multiplication"""

from armpipe import api

ARMPIPE_API = 1
OP = "example.space_shift"


def lower_shift(b: api.Builder, x: api.Node, step: int) -> api.Node:
    half, same, moved = x.shape[1] // 2, (0, 0), (step, -step)
    down = b.pad(b.slice(x, 1, 0, half), [same, same, moved, same])
    right = b.pad(b.slice(x, 1, half), [same, same, same, moved])
    return b.concat([down, right], 1)


def why_not(x: api.Node, step: int) -> str | None:
    return None if 0 <= step < min(x.shape[2:]) else f"a step of {step} leaves the image"


@api.hookimpl
def armpipe_visitors() -> list[api.Visitor]:
    return [api.Visitor(OP, lower_shift, types=api.FLOATS, imports="armpipe_space_shift.ops")]


@api.hookimpl
def armpipe_support_checks() -> list[api.SupportCheck]:
    return [api.SupportCheck(OP, why_not, limit="The step is from 0 to less than the height and the width.")]

"""The largest and smallest elements, and where they lie"""

import math
from functools import partial

import numpy as np

from armpipe import api

INT32 = api.DType.INT32
MOST_PICKS = 128  # Each is a pass over the tensor.


def lower_extreme(
    b: api.Builder, x: api.Node, dim: int | list[int] | None = None, keepdim: bool = False, *, how: str
) -> api.Node:
    return b.reduce(how, x, dim, keepdim)


def lower_aminmax(b: api.Builder, x: api.Node, dim: int | None, keepdim: bool) -> list[api.Node]:
    return [b.reduce(how, x, dim, keepdim) for how in ("MIN", "MAX")]


def lower_position(b: api.Builder, x: api.Node, dim: int | None, keepdim: bool, *, how: str) -> api.Node:
    """The first, where several elements tie."""
    lines, axis = (b.reshape(x, [x.size]), 0) if dim is None or not x.rank else (x, dim % x.rank)
    if lines.dtype.is_float:
        first = b.op("ARGMAX", lines if how == "MAX" else b.op("NEGATE", lines), axis=axis)
    else:
        is_extreme = b.equal(lines, b.reduce(how, lines, axis))
        first = b.reduce("MIN", b.select(is_extreme, places(b, lines, axis), lines.shape[axis]), axis, keepdim=False)
    return b.reshape(first, [1 if dim is None or i == axis else n for i, n in enumerate(x.shape)]) if keepdim else first


def places(b: api.Builder, x: api.Node, axis: int) -> api.Node:
    return b.const(np.arange(x.shape[axis]).reshape(-1, *(1,) * (x.rank - 1 - axis % x.rank)), INT32)


def lower_with_position(b: api.Builder, x: api.Node, dim: int, keepdim: bool, *, how: str) -> list[api.Node]:
    return [b.reduce(how, x, dim, keepdim), lower_position(b, x, dim, keepdim, how=how)]


def ranking(b: api.Builder, x: api.Node, dim: int, largest: bool) -> tuple[api.Node, api.Operand]:
    """Keys that put the wanted elements highest, and a value below every key."""
    if not x.dtype.is_float:
        keys = b.cast(x, INT32)
        return b.clamp(keys if largest else b.sub(-1, keys), INT32.limits[0] + 1), int(INT32.limits[0])
    keys = x if largest else b.op("NEGATE", x)
    if b.target.quantised:  # An infinity would share the lowest code with real elements.
        low = b.reduce("MIN", keys, dim)
        return keys, b.sub(low, b.add(b.mul(b.sub(b.reduce("MAX", keys, dim), low), 0.25), 1e-6))
    lowest = api.DType.FP32.limits[0]  # Halving makes room below the numbers, for infinity and then for NaN.
    keys = b.clamp(b.mul(b.cast(keys, api.DType.FP32), 0.5), 0.75 * lowest)
    return keys if largest else b.select(b.equal(x, x), keys, lowest), -math.inf


def lower_topk(b: api.Builder, x: api.Node, k: int, dim: int, largest: bool, **_: object) -> list[api.Node]:
    """Take the highest key and strike it out, k times."""
    if not x.rank or not k:
        values = b.slice(x, dim, 0, 0) if x.rank else x
        return [values, b.full(values.shape, 0, INT32)]
    keys, struck = ranking(b, x, dim, largest)
    lowest = -math.inf if x.dtype.is_float else int(x.dtype.limits[0])
    picked, positions = [], []
    for _pick in range(k):
        positions.append(lower_position(b, keys, dim, keepdim=True, how="MAX"))
        is_picked = b.equal(positions[-1], places(b, x, dim))
        picked.append(b.reduce("MAX", b.select(is_picked, x, lowest), dim))
        keys = b.select(is_picked, struck, keys)
    return [b.concat(picked, dim), b.concat(positions, dim)]


def lower_sort(b: api.Builder, x: api.Node, dim: int, descending: bool, **_: object) -> list[api.Node]:
    return lower_topk(b, x, x.shape[dim] if x.rank else 1, dim, descending)


def too_many_picks(x: api.Node, dim: int, k: int | None = None) -> str | None:
    count = (x.shape[dim] if x.rank else 1) if k is None else k
    return f"it ranks {count} elements, and the limit is {MOST_PICKS}" if count > MOST_PICKS else None


@api.hookimpl
def armpipe_visitors() -> list[api.Visitor]:
    families = {
        "a{0} {0}.default": lower_extreme,
        "arg{0}": lower_position,
        "{0}.dim": lower_with_position,
    }
    return [
        *(
            api.Visitor(api.aten(names.format(how.lower())), partial(lower, how=how))
            for names, lower in families.items()
            for how in ("MAX", "MIN")
        ),
        api.Visitor("aten.aminmax", lower_aminmax),
        api.Visitor("aten.topk", lower_topk),
        api.Visitor("aten.sort", lower_sort),
    ]


@api.hookimpl
def armpipe_support_checks() -> list[api.SupportCheck]:
    return [api.SupportCheck(api.aten("topk sort"), too_many_picks, limit=f"It ranks at most {MOST_PICKS} elements.")]

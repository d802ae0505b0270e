"""Operators that make a tensor from a shape and a value"""

from functools import partial

from armpipe import api

FILLS = {"zeros": 0, "ones": 1, "empty": 0}


def lower_full(
    b: api.Builder, x: api.Node, fill_value: float, dtype: api.DType | None, size: list[int] | None = None
) -> api.Node:
    return b.full(x.shape if size is None else size, fill_value, dtype or x.dtype)


def lower_fill(b: api.Builder, x: api.Node, value: api.Operand = 0) -> api.Node:
    return b.expand(b.cast(value, x.dtype), x.shape)


def lower_unfolded(b: api.Builder, **_: object) -> api.Node:
    """On constants these operators are folded, so they get here only with an argument from run time."""
    raise api.Declined("it makes a constant, so its arguments must be known when compiling")


@api.hookimpl
def armpipe_visitors() -> list[api.Visitor]:
    folded = "arange empty empty_strided eye full linspace logspace ones scalar_tensor tril_indices triu_indices zeros"
    return [
        api.Visitor(api.aten("full_like new_full"), lower_full),
        *(
            api.Visitor(api.aten(f"{name}_like new_{name}"), partial(lower_full, fill_value=value))
            for name, value in FILLS.items()
        ),
        api.Visitor(api.aten("fill zero"), lower_fill),
        api.Visitor(api.aten(folded), lower_unfolded),
    ]

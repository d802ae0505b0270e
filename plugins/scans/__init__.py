"""Running sums and products"""

from functools import partial

import numpy as np

from armpipe import api

LONGEST_PRODUCT = 256  # Up to this length a quantised running sum is one product with a triangle of ones.


def lower_scan(b: api.Builder, x: api.Node, dim: int, dtype: api.DType | None, *, name: str, neutral: int) -> api.Node:
    """Each step joins every element to the one that lies twice as far back as before."""
    x = b.cast(x, dtype or (x.dtype if x.dtype.is_float else api.DType.INT32))
    length = x.shape[dim] if x.rank else 1
    if name == "ADD" and x.dtype.is_float and b.target.quantised and 1 < length <= LONGEST_PRODUCT:
        return b.move_axis(b.linear(b.move_axis(x, dim, -1), b.const(np.tri(length))), -1, dim)
    for step in range((length - 1).bit_length()):
        shift = [(1 << step, -(1 << step)) if axis == dim % x.rank else (0, 0) for axis in range(x.rank)]
        x = b.precise(b.elementwise(name, x, b.pad(x, shift, neutral)))
    return x


@api.hookimpl
def armpipe_visitors() -> list[api.Visitor]:
    return [
        api.Visitor("aten.cumsum", partial(lower_scan, name="ADD", neutral=0)),
        api.Visitor("aten.cumprod", partial(lower_scan, name="MUL", neutral=1)),
    ]

"""GELU as x * sigmoid(1.702 x) on float targets: three operators, within 0.021 of the exact function"""

from armpipe import api

ARMPIPE_API = 1


def lower_gelu(b: api.Builder, x: api.Node, approximate: str) -> api.Node:
    if approximate == "tanh":
        return b.aten("gelu", x, approximate=approximate)  # The visitor that this one overrides.
    return b.mul(x, b.aten("sigmoid", b.mul(x, 1.702)))


@api.hookimpl
def armpipe_visitors() -> list[api.Visitor]:
    # Quantised targets keep the built-in visitor, whose table is exact and costs no more.
    return [api.Visitor("aten.gelu", lower_gelu, targets=(api.FLOAT,), types=api.FLOATS, overrides=True)]

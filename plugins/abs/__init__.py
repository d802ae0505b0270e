"""torch.abs"""

from armpipe import api


def lower_abs(b: api.Builder, x: api.Node) -> api.Node:
    """Narrow integers go through int32. A quantised tensor needs one table, and the core makes it."""
    return b.elementwise("ABS", x)


@api.hookimpl
def armpipe_visitors() -> list[api.Visitor]:
    return [api.Visitor(api.aten("abs absolute"), lower_abs, types=api.FLOATS + api.INTEGERS)]

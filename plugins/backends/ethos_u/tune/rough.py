"""An estimate without Vela, for a layer of so many passes that Vela could take minutes over it."""

from armpipe import api

from ..hardware import MACS_A_BYTE

_MOST_PASSES = 300
_NO_PASS = ("tosa.RESHAPE", "tosa.RESCALE", "tosa.CLAMP")  # As a rule.


def rough_estimate(finished: api.Graph, target: api.Target) -> api.Estimate | None:
    """The time that the passes' bytes take."""
    passes = [node for node in finished.nodes() if not node.is_constant and node.op not in _NO_PASS]
    if len(passes) <= _MOST_PASSES:
        return None
    moved = [sum(x.size * x.dtype.bits // 8 for x in (node, *node.inputs)) for node in passes]
    # Comparisons, choices and reductions take about an element a cycle, however wide the ports are.
    elements = sum(max(x.size for x in (node, *node.inputs)) for node in passes)
    return api.Estimate(max(sum(moved) * MACS_A_BYTE // target.macs, elements), max(moved), 0)

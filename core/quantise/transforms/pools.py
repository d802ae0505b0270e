"""Taking 16 bits back from the averages that have too little need of them.

A pool rounds to its input's scale, so a plugin asks for 16 bits before an average, at three times the cycles or more.
"""

import numpy as np

from ...ir.dtypes import Array, DType
from ...ir.graph import Graph, Node
from ...passes.optimise.algebra import has_fixed_weights
from ..calibrate.observers import Statistics
from ..precision.assign import Precisions

POOL = "tosa.AVG_POOL2D"

_HARMLESS = 10**-3.5  # Noise from all plain pools together that alone would still leave the outputs 35 dB.
_NEGLIGIBLE = 16384  # Products for each element averaged. Past that, wide pools take well under 1% of the cycles.


def make_plain(graph: Graph, statistics: Statistics, gains: dict[Node, Array], precisions: Precisions) -> None:
    """pool(precise(pool(x))) -> pool(x), in place: each pool gives what it gave, so all that was measured holds."""
    users = graph.users()
    found = []
    for pool in (node for node in users if node.op == POOL and precisions.holds[node] is DType.INT8):
        if (precise := pool.inputs[0]).op == "prim.PRECISE" and pool.shape[1:3] == (1, 1):
            (x,) = precise.inputs
            if x.op == POOL and x.origin == pool.origin and len(users[x]) == 1 and _is_along_one_axis(x):
                (x,) = x.inputs
            step = (max(statistics[x].high, 0) - min(statistics[x].low, 0)) / 255
            found.append((step**2 / 12 * float(gains[pool].sum()), pool, x))
    products = sum(conv.size * conv.inputs[1].size // conv.shape[-1] for conv in filter(has_fixed_weights, users))
    if products > _NEGLIGIBLE * sum(x.size for _, _, x in found):
        return
    found.sort(key=lambda each: each[0])
    for total, (_, pool, x) in zip(np.cumsum([each[0] for each in found]), found, strict=True):
        if total < _HARMLESS and not any(pool.attrs["pad"]) and pool.attrs["kernel"] == pool.inputs[0].shape[1:3]:
            pool.inputs, pool.attrs = (x,), pool.attrs | {"kernel": x.shape[1:3]}


def _is_along_one_axis(pool: Node) -> bool:
    height, width = pool.inputs[0].shape[1:3]
    return (
        pool.attrs["kernel"] in ((height, 1), (1, width))
        and pool.attrs["stride"] == (1, 1)
        and not any(pool.attrs["pad"])
    )

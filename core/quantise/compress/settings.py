"""Which layers can be compressed, and which samples their fit may see."""

from collections import Counter
from collections.abc import Sequence

from ...data.holdout import spread, taken
from ...ir.dtypes import Array
from ...ir.graph import Graph, Node
from ...passes.optimise.algebra import has_fixed_weights
from ..sharing import only_picks

FEWEST_SAMPLES = 8
_JUDGED_SHARE, _MOST_JUDGED = 4, 1024  # One in so many, up to this.


def judged(count: int) -> list[int]:
    """The places among so many calibration samples that nothing is fitted to, so that they can judge a build."""
    return spread(range(count), min(count // _JUDGED_SHARE, _MOST_JUDGED))


def not_judged(samples: Sequence[Array]) -> list[Array]:
    count = len(samples[0]) if samples else 0
    return [taken(column, sorted(set(range(count)) - set(judged(count)))) for column in samples]


def free_layers(graph: Graph) -> list[Node]:
    """Those whose weights may change: they are no other layer's, and did not come quantised."""
    layers = [node for node in graph.nodes() if has_fixed_weights(node)]
    uses = Counter(node.inputs[1] for node in layers)
    own = (node for node in layers if uses[node.inputs[1]] == 1 and node.inputs[2].is_constant)
    return [node for node in own if "steps" not in node.inputs[1].attrs and not only_picks(node)]

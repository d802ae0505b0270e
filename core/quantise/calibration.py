"""Calibration: one pass over the data to adapt the graph to it, and one to measure the adapted graph."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..ir.dtypes import Array
from ..ir.graph import Graph, Node
from ..lower.rules import Editor
from ..optimise import movement
from ..optimise.algebra import has_fixed_weights
from ..optimise.tables import fuse_tables
from . import mixing, outliers, sensitivity, statistics, widths
from .equalise import Channels, is_rescalable, rescaled
from .peaks import resolve_peak
from .scheme import Schemes
from .statistics import Statistics
from .survey import take_survey
from .weights import Weights


@dataclass
class Calibrated:
    """A graph ready to be quantised, and what the data says about it. It holds for any choice of schemes."""

    graph: Graph
    statistics: Statistics
    gains: dict[Node, Array]
    weights: dict[Node, Weights]
    state_count: int


def calibrate(graph: Graph, samples: Sequence[Array], editor: Editor, schemes: Schemes, state_count: int) -> Calibrated:
    # What a search for accuracy sets must not change the graph, or its recipe would build another.
    general = replace(schemes.recipe, sections=schemes.recipe.sections | {"calls": {}, "inputs": {}, "outputs": {}})
    graph = _adapt_to_data(graph, samples, editor, Schemes(general, schemes.program))
    seen = statistics.gather(graph, samples)
    convolutions = {node.inputs[1]: node for node in graph.nodes() if has_fixed_weights(node)}
    weights = {weight: Weights(conv, seen.moments.get(weight)) for weight, conv in convolutions.items()}
    return Calibrated(graph, seen, sensitivity.measure(graph, samples), weights, state_count)


def _adapt_to_data(graph: Graph, samples: Sequence[Array], editor: Editor, schemes: Schemes) -> Graph:
    channels, sizes = Channels(graph), widths.assign(graph, schemes, editor.target)
    suspects = outliers.candidates(graph, channels, sizes) if "int16" in editor.target.features else {}
    bottlenecks = mixing.bottlenecks(graph)
    paired = {node for group in bottlenecks for node in group.tensors}
    survey = take_survey(graph, samples, channels.stored | suspects.keys(), suspects, paired)
    mixes = mixing.choose_mixes(bottlenecks, survey)
    factors = {node: factor for node, factor in channels.factors(survey).items() if node not in mixes}
    tamers = outliers.Tamers({x: convs for x, convs in suspects.items() if x not in mixes}, survey)

    def convert(node: Node, operands: tuple[Node, ...]) -> Node | None:
        b = editor.builder(node.origin)
        if node in survey.peaks:
            return resolve_peak(b, node, operands[0], survey.peaks[node], sizes.holds[node])
        if not is_rescalable(node):
            return None
        x, before = tamers.tamed(editor, node, operands[0]) or (operands[0], factors.get(node.inputs[0]))
        is_scaled = before is not None or node in factors
        new = rescaled(b, node, x, before, factors.get(node)) if is_scaled else b.like(node, *operands)
        return mixing.mixed(b, node, new, mixes) if node in mixes or node.inputs[0] in mixes else new

    graph = fuse_tables(graph.map(convert), editor)
    return editor.rewrite(graph, [*movement.TIDYING, *editor.plugin_rewrites(final=False)])

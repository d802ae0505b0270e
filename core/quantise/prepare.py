"""Preparing a graph for quantisation: one pass over the data to transform it, and one to calibrate the result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ..ir.dtypes import Array
from ..ir.graph import Graph, Node
from ..passes.lower.context import PassContext
from ..passes.optimise import movement
from ..passes.optimise.algebra import has_fixed_weights
from ..passes.optimise.tables import fuse_tables
from .calibrate import sensitivity
from .calibrate.channels import ChannelStatistics, observe_channels
from .calibrate.ends import mark_ends
from .calibrate.observers import Statistics, collect_statistics
from .config import Schemes
from .precision.assign import assign_precisions
from .precision.state import slow_loops
from .precision.wide import average_as_convolution
from .tied import TiedLayers
from .transforms import pools, smoothquant, standardisation
from .transforms.equalisation import ChannelLabels, is_rescalable, rescaled
from .transforms.ratios import Ratios
from .transforms.softmax import shifted_logits
from .weights.gptq import WeightQuantiser


@dataclass
class Calibrated:
    """A graph ready to be quantised, and what the data says about it. It holds for any choice of schemes."""

    graph: Graph
    statistics: Statistics
    gains: dict[Node, Array]
    weights: dict[Node, WeightQuantiser]
    state_count: int
    slow: frozenset[Node]  # The loops of slow state.
    samples: Sequence[Array]  # A few.


@dataclass(frozen=True)
class CalibrationInput:
    """A method's graph, and its data."""

    graph: Graph
    samples: Sequence[Array]
    schemes: Schemes
    state_count: int
    fillers: Mapping[int, float]  # Of the outputs that are masked.


def calibrate_together(subjects: Sequence[CalibrationInput], context: PassContext) -> list[Calibrated]:
    """A layer that several methods have is transformed alike in all, and has one `WeightQuantiser`."""
    transformed = zip(transform(subjects, context), subjects, strict=True)
    graphs, slow = zip(*(slow_loops(graph, each.samples, each.state_count) for graph, each in transformed), strict=True)
    seen = [collect_statistics(graph, each.samples) for graph, each in zip(graphs, subjects, strict=True)]
    tied = TiedLayers(graphs)
    tied.pool_statistics(seen)
    firsts = {weight: group[0] for group in tied.weights() for weight in group}
    hessians = {weight: hessian for each in seen for weight, hessian in each.hessians.items()}
    convs = [{node.inputs[1]: node for node in graph.nodes() if has_fixed_weights(node)} for graph in graphs]
    quantisers = {
        weight: WeightQuantiser(conv, hessians.get(weight))
        for own in convs
        for weight, conv in own.items()
        if firsts.get(weight, weight) is weight
    }
    results = []
    for graph, each, statistics, own, loops in zip(graphs, subjects, seen, convs, slow, strict=True):
        mark_ends(graph, each.samples, each.state_count, each.fillers, statistics)
        weights = {weight: quantisers[firsts.get(weight, weight)] for weight in own}
        few = sensitivity.few_of(graph, each.samples)
        gains = sensitivity.measure(graph, few)
        pools.make_plain(graph, statistics, gains, assign_precisions(graph, _general(each.schemes), context.target))
        results.append(Calibrated(graph, statistics, gains, weights, each.state_count, loops, few))
    return results


def transform(subjects: Sequence[CalibrationInput], context: PassContext) -> list[Graph]:
    graphs = [each.graph for each in subjects]
    tied = TiedLayers(graphs)
    whole = Graph([x for graph in graphs for x in graph.inputs], [y for graph in graphs for y in graph.outputs])
    channels = ChannelLabels(whole, tied.copies)
    transforms = [_Transform(each, channels, context) for each in subjects]
    tied.pool_channels(observed := [each.observed for each in transforms])
    lows = {node: low for each in observed for node, low in each.lows.items()}
    highs = {node: high for each in observed for node, high in each.highs.items()}
    factors = channels.factors(ChannelStatistics(lows, highs, samples=sum(each.samples for each in observed)))
    return [each.applied(factors) for each in transforms]


def _general(schemes: Schemes) -> Schemes:
    """What a search for accuracy sets must not change the graph, or its recipe would build another."""
    recipe = schemes.recipe
    return Schemes(
        replace(recipe, sections=recipe.sections | {"calls": {}, "inputs": {}, "outputs": {}}), schemes.program
    )


class _Transform:
    """The transforms that one graph could have, and what a pass over the data says of them."""

    def __init__(self, subject: CalibrationInput, channels: ChannelLabels, context: PassContext) -> None:
        graph = subject.graph
        precisions = assign_precisions(graph, _general(subject.schemes), context.target)
        self.graph, self.context, self.precisions = graph, context, precisions
        has_int16 = "int16" in context.target.features
        self.smoothable = smoothquant.candidates(graph, channels, precisions) if has_int16 else {}
        self.dense = standardisation.candidates(graph, precisions) if has_int16 else []
        self.ratios = Ratios(graph, precisions.wide_range)
        wanted = {*channels.stored, *self.smoothable, *self.ratios.observed(), *(conv.inputs[0] for conv in self.dense)}
        self.observed = observe_channels(graph, subject.samples, wanted, self.smoothable)

    def applied(self, factors: dict[Node, Array]) -> Graph:
        graph, context, precisions, ratios, observed = (
            self.graph,
            self.context,
            self.precisions,
            self.ratios,
            self.observed,
        )
        smoothing = smoothquant.Smoothing(self.smoothable, observed)
        standards = standardisation.choose(self.dense, observed, factors, smoothing.layers)

        def convert(node: Node, operands: tuple[Node, ...]) -> Node | None:
            b = context.builder(node.origin)
            if node in observed.row_maxima:
                return shifted_logits(b, node, operands[0], observed.row_maxima[node], precisions.holds[node])
            if node.op == "tosa.AVG_POOL2D" and node in precisions.wide_range.tensors:
                return average_as_convolution(b, node, operands[0])
            if not is_rescalable(node):
                return ratios.rewritten(b, node, operands, observed)
            x, before = smoothing.smoothed(context, node, operands[0]) or (operands[0], factors.get(node.inputs[0]))
            is_scaled = before is not None or node in factors
            layer = rescaled(b, node, x, before, factors.get(node)) if is_scaled else b.like(node, *operands)
            return standardisation.standardised(b, layer, standards[node]) if node in standards else layer

        graph = fuse_tables(graph.map(convert), context)
        return context.rewrite(graph, [*movement.TIDYING, *context.plugin_rewrites(final=False)])

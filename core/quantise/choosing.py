"""The plan for a recipe, with the default trade of accuracy for smaller weights."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce

from ..config.targets import Target
from ..ir.graph import Node
from .calibrate.observers import HistogramObserver
from .config import Schemes
from .encodings import Encodings
from .prepare import Calibrated
from .qparams import UNBOUNDED, QParams, choose_qparams
from .tied import groups
from .weights import rate_distortion
from .weights.gptq import WeightQuantiser


def _encodings(
    calibrated: Calibrated, schemes: Schemes, target: Target, shared: dict[Node, QParams] | None = None
) -> Encodings:
    encodings, decibels = Encodings(calibrated, schemes, target, shared), schemes.recipe.options.weight_loss_db
    if target.capabilities.compresses_weights and decibels > 0:
        encodings.coarsening = rate_distortion.allocate(encodings, decibels)
    return encodings


def choose_encodings(methods: Sequence[tuple[Calibrated, Schemes]], target: Target) -> list[Encodings]:
    """For methods that were calibrated together. A state has one scale, and a weight the finest step that any asks."""
    if len(methods) == 1:
        return [_encodings(*methods[0], target)]
    shared = _shared_state([Encodings(*method, target) for method in methods if method[0].state_count])
    methods_encodings = [_encodings(*method, target, shared) for method in methods]
    factors: dict[WeightQuantiser, list[float]] = defaultdict(list)
    for encodings in methods_encodings:
        for weight, quantiser in encodings.weights.items():
            factors[quantiser].append(encodings.coarsening.get(weight, 1.0))
    for encodings in methods_encodings:
        encodings.coarsening = {weight: min(factors[encodings.weights[weight]]) for weight in encodings.coarsening}
    return methods_encodings


def _shared_state(methods_encodings: Sequence[Encodings]) -> dict[Node, QParams]:
    """By the ends of each state. Those of one name are tied, and so are those that are copied into each other."""
    owners: dict[Node, Encodings] = {}
    pairs: list[tuple[Node, Node]] = []
    firsts: dict[str, Node] = {}
    passed: dict[Node, list[Node]] = {}
    for encodings in methods_encodings:
        names = list(encodings.schemes.program.state)
        ends = zip(names, encodings.graph.inputs[-len(names) :], encodings.graph.outputs[-len(names) :], strict=True)
        for name, before, after in (end for end in ends if end[1].dtype.is_float):
            owners |= dict.fromkeys((before, after), encodings)
            pairs += [(firsts.setdefault(name, before), before), (before, after)]
            passed[after] = encodings.state_path(before, after)
    shared: dict[Node, QParams] = {}
    for group in groups(pairs):
        types = [owners[end].precisions.ports[end] for end in group]
        types += [owners[end].precisions.holds[node] for end in group for node in passed.get(end, ())]
        pooled = reduce(HistogramObserver.merged, (owners[end].statistics[end] for end in group))
        shared |= dict.fromkeys(group, choose_qparams(pooled, UNBOUNDED, max(types, key=lambda dtype: dtype.bits)))
    return shared

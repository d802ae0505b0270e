"""The plan for a recipe, with the default trade of accuracy for smaller weights."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce

from ..config.targets import Target
from ..ir.graph import Node
from .calibrate.observers import HistogramObserver
from .config import Schemes
from .plan import Plan
from .prepare import Calibrated
from .qparams import UNBOUNDED, QParams, choose_qparams
from .twins import groups
from .weights import rate_distortion
from .weights.gptq import WeightQuantiser


def make_plan(
    calibrated: Calibrated, schemes: Schemes, target: Target, shared: dict[Node, QParams] | None = None
) -> Plan:
    plan, decibels = Plan(calibrated, schemes, target, shared), schemes.recipe.options.weight_loss_db
    if target.capabilities.compresses_weights and decibels > 0:
        plan.coarsening = rate_distortion.allocate(plan, decibels)
    return plan


def make_plans(methods: Sequence[tuple[Calibrated, Schemes]], target: Target) -> list[Plan]:
    """For methods that were calibrated together. A state has one scale, and a weight the finest step that any asks."""
    if len(methods) == 1:
        return [make_plan(*methods[0], target)]
    shared = _shared_state([Plan(*method, target) for method in methods if method[0].state_count])
    plans = [make_plan(*method, target, shared) for method in methods]
    factors: dict[WeightQuantiser, list[float]] = defaultdict(list)
    for plan in plans:
        for weight, quantiser in plan.weights.items():
            factors[quantiser].append(plan.coarsening.get(weight, 1.0))
    for plan in plans:
        plan.coarsening = {weight: min(factors[plan.weights[weight]]) for weight in plan.coarsening}
    return plans


def _shared_state(plans: Sequence[Plan]) -> dict[Node, QParams]:
    """By the ends of each state. Those of one name are tied, and so are those that are copied into each other."""
    owners: dict[Node, Plan] = {}
    pairs: list[tuple[Node, Node]] = []
    firsts: dict[str, Node] = {}
    passed: dict[Node, list[Node]] = {}
    for plan in plans:
        names = list(plan.schemes.program.state)
        ends = zip(names, plan.graph.inputs[-len(names) :], plan.graph.outputs[-len(names) :], strict=True)
        for name, before, after in (end for end in ends if end[1].dtype.is_float):
            owners |= dict.fromkeys((before, after), plan)
            pairs += [(firsts.setdefault(name, before), before), (before, after)]
            passed[after] = plan.state_path(before, after)
    shared: dict[Node, QParams] = {}
    for group in groups(pairs):
        types = [owners[end].precisions.ports[end] for end in group]
        types += [owners[end].precisions.holds[node] for end in group for node in passed.get(end, ())]
        pooled = reduce(HistogramObserver.merged, (owners[end].statistics[end] for end in group))
        shared |= dict.fromkeys(group, choose_qparams(pooled, UNBOUNDED, max(types, key=lambda dtype: dtype.bits)))
    return shared

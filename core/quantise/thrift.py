"""The default trade between accuracy and cost: smaller weights, and 16 bits where a poor model needs them most.

Vela compresses weights by their entropy, so doubling a layer's step saves a bit of each weight, in flash and in
every fetch. A layer's noise grows with the square of its step. For a given noise the most bits are saved when
each coarsened layer adds noise in proportion to its number of weights.
"""

from collections import defaultdict

import numpy as np

from ..ir.dtypes import DType
from ..ir.graph import Node
from ..optimise.algebra import has_fixed_weights
from ..targets import Target
from . import bargains
from .calibration import Calibrated
from .plan import Plan
from .scheme import Schemes

_POOR_DB = 20.0
_RESCUE_SHARE = 0.03  # Of the estimated work.
_WORTH_RESCUING = 0.2  # Of the noise: about a decibel.
_COARSEST = 6.0  # Leaves some forty codes, in case the estimate of a layer's effect is too low.
_SMALLEST_LAYER = 2048  # Weights. Fewer save nothing worth a risk.


def thrifty_plan(calibrated: Calibrated, schemes: Schemes, target: Target) -> Plan:
    plan, decibels = Plan(calibrated, schemes, target), schemes.recipe.options.weight_loss_db
    if target.is_npu and (rescue := _rescue(plan)):
        plan = Plan(calibrated, Schemes(bargains.widened(schemes.recipe, rescue), schemes.program), target)
    if target.is_npu and decibels > 0:
        plan.coarsening = _coarsening(plan, decibels)
    return plan


def _weight_noises(plan: Plan) -> dict[Node, float]:
    return {node: plan.weight_noise(node, plan.weight_scales(node)) for node in plan.users if has_fixed_weights(node)}


def _rescue(plan: Plan) -> list[bargains.Bargain]:
    """For a model that would come out poor: the few cheap layers that make most of its noise, to read 16 bits."""
    noise = sum(bargains.rounding_noises(plan).values()) + sum(_weight_noises(plan).values())
    if noise < 10 ** (-_POOR_DB / 10):
        return []
    free = {("calls", node.origin.name) for node in plan.users if not plan.schemes.names_activations(node.origin)}
    largest = max(node.size for node in plan.users if not node.is_constant)
    chosen: list[bargains.Bargain] = []
    for bargain in bargains.ranked(plan):
        is_affordable = sum(each.cost for each in (*chosen, bargain)) <= _RESCUE_SHARE
        keeps_peak = 2 * bargain.largest <= largest
        if bargain.noise > 0.03 * noise and is_affordable and keeps_peak and free.issuperset(bargain.places):
            chosen.append(bargain)
    return chosen if sum(bargain.noise for bargain in chosen) > _WORTH_RESCUING * noise else []


def _coarsening(plan: Plan, decibels: float) -> dict[Node, float]:
    """Factors on the weights' steps that cost about so much of the outputs' SQNR."""
    noise: dict[Node, float] = defaultdict(float)
    eligible = set()
    for conv, share in _weight_noises(plan).items():
        weight = conv.inputs[1]
        noise[weight] += share
        scheme = plan.schemes(conv.origin)
        is_free = plan.weights[weight].given_scales is None and scheme.weights is scheme.activations is DType.INT8
        if is_free and weight.size >= _SMALLEST_LAYER and share > 0:
            eligible.add(weight)
    total = sum(bargains.rounding_noises(plan).values())
    weights = [weight for weight in noise if weight in eligible]
    own, sizes = np.array([noise[weight] for weight in weights]), np.array([weight.size for weight in weights])
    allowed = (total + sum(noise.values())) * (10 ** (min(decibels, 60) / 10) - 1)
    low, high = 1e-30, 1.0
    for _ in range(50):  # Bisect on the noise that each weight may add.
        middle = (low * high) ** 0.5
        added = (middle * sizes).clip(own, own * _COARSEST**2).sum() - own.sum()
        low, high = (middle, high) if added <= allowed else (low, middle)
    return dict(zip(weights, np.sqrt(low * sizes / own).clip(1, _COARSEST).tolist(), strict=True))

"""Spending a little accuracy on smaller weights.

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
from ..tosa.operators import Kind, kind_of
from .calibration import Calibrated
from .plan import Plan
from .scheme import Schemes
from .windows import only_selects, positive_factor

_COARSEST = 6.0  # Leaves some forty codes, in case the estimate of a layer's effect is too low.
_SMALLEST_LAYER = 2048  # Weights. Fewer save nothing worth a risk.


def thrifty_plan(calibrated: Calibrated, schemes: Schemes, target: Target) -> Plan:
    plan, decibels = Plan(calibrated, schemes, target), schemes.recipe.options.weight_loss_db
    if target.is_npu and decibels > 0:
        plan.coarsening = _coarsening(plan, decibels)
    return plan


def _coarsening(plan: Plan, decibels: float) -> dict[Node, float]:
    """Factors on the weights' steps that cost about so much of the outputs' SQNR."""
    noise: dict[Node, float] = defaultdict(float)
    eligible = set()
    total = 0.0
    for node in (*plan.graph.inputs, *plan.graph.nodes()):
        if has_fixed_weights(node):
            weight = node.inputs[1]
            noise[weight] += plan.weight_noise(node, plan.weight_scales(node))
            is_free = plan.weights[weight].given_scales is None and plan.schemes(node.origin).weights is DType.INT8
            if is_free and weight.size >= _SMALLEST_LAYER and noise[weight] > 0:
                eligible.add(weight)
        if _is_rounded(node, plan):
            total += plan.rounding_noise(node, plan.grid(node))
    weights = [weight for weight in noise if weight in eligible]
    own, sizes = np.array([noise[weight] for weight in weights]), np.array([weight.size for weight in weights])
    allowed = (total + sum(noise.values())) * (10 ** (min(decibels, 60) / 10) - 1)
    low, high = 1e-30, 1.0
    for _ in range(50):  # Bisect on the noise that each weight may add.
        middle = (low * high) ** 0.5
        added = (middle * sizes).clip(own, own * _COARSEST**2).sum() - own.sum()
        low, high = (middle, high) if added <= allowed else (low, middle)
    return dict(zip(weights, np.sqrt(low * sizes / own).clip(1, _COARSEST).tolist(), strict=True))


def _is_rounded(node: Node, plan: Plan) -> bool:
    """Whether a tensor is put on an 8-bit grid of its own."""
    if not node.dtype.is_float or node.is_constant or only_selects(node) or positive_factor(node):
        return False
    stays_a_sum = any(kind_of(end) is Kind.REDUCTION for end in (node, *plan.users[node])) and node.op != "prim.LOOKUP"
    return plan.widths.holds[node] is DType.INT8 and not stays_a_sum

"""Rate-distortion allocation of weight steps between layers, by reverse water-filling.

Vela compresses weights by their entropy, so doubling a layer's step saves a bit of each weight, in flash and in
every fetch. A layer's noise grows with the square of its step. For a given noise the most bits are saved when
each coarsened layer adds noise in proportion to its number of weights.
"""

from collections import defaultdict

import numpy as np

from ...ir.dtypes import DType
from ...ir.graph import Node
from ..encodings import Encodings
from ..noise import activation_noises, weight_noises

_COARSEST = 6.0  # Leaves some forty codes, in case the estimate of a layer's effect is too low.
_SMALLEST_LAYER = 2048  # Weights. Fewer save nothing worth a risk.


def allocate(encodings: Encodings, decibels: float) -> dict[Node, float]:
    """Factors on the weights' steps that cost about so much of the outputs' SQNR."""
    noise: dict[Node, float] = defaultdict(float)
    eligible = set()
    for conv, share in weight_noises(encodings).items():
        weight = conv.inputs[1]
        noise[weight] += share
        scheme = encodings.schemes(conv.origin)
        is_free = encodings.weights[weight].given_scales is None and scheme.weights is scheme.activations is DType.INT8
        is_free = is_free and conv not in encodings.precisions.wide_range.filter_banks
        is_free = is_free and not encodings.schemes.sets("weight_step", conv.origin)
        if is_free and weight.size >= _SMALLEST_LAYER and share > 0:
            eligible.add(weight)
    total = sum(activation_noises(encodings).values())
    weights = [weight for weight in noise if weight in eligible]
    own, sizes = np.array([noise[weight] for weight in weights]), np.array([weight.size for weight in weights])
    allowed = (total + sum(noise.values())) * (10 ** (min(decibels, 60) / 10) - 1)
    # The noise that is added is piecewise linear in the level, with a corner where a layer starts or stops coarsening.
    corners = np.sort(np.concatenate([[0.0], own / sizes, own * _COARSEST**2 / sizes]))
    added = (corners[:, None] * sizes).clip(own, own * _COARSEST**2).sum(1) - own.sum()
    level = np.interp(allowed, added, corners)
    return dict(zip(weights, np.sqrt(level * sizes / own).clip(1, _COARSEST).tolist(), strict=True))

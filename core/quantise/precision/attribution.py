"""Attribution: what the actual rounding errors of each tensor and each weight add to the outputs' noise.

The plan's estimate takes errors to be independent. Where many positions hold one value, as padding and silence do,
their errors are one too, and add up in every average. Here each error is multiplied by its gradient (a first-order
Taylor expansion), and summed along rows or along channels before it is squared.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from ...ir.dtypes import DType
from ...ir.graph import Node
from ...passes.optimise.algebra import has_fixed_weights
from ...tosa.evaluate import evaluate, to_torch
from ..calibrate import sensitivity
from ..encodings import Encodings
from ..noise import activation_noises, noises_at_reductions
from ..sharing import only_picks


@dataclass(frozen=True)
class Noises:
    """Shares of the outputs' noise-to-signal ratio."""

    activations: dict[Node, float]  # Of the tensors that are rounded to 8 bits.
    weights: dict[Node, float]  # Of the convolutions with 8-bit weights.


def attribute(encodings: Encodings, views: sensitivity.Views, with_reductions: bool = False) -> Noises:
    estimates = activation_noises(encodings) | (noises_at_reductions(encodings) if with_reductions else {})
    activations: dict[Node, float] = defaultdict(float)
    weights: dict[Node, float] = defaultdict(float)

    def watch(node: Node, value: Tensor, operands: Sequence[Any]) -> sensitivity.Recorder | None:
        is_rounded, is_layer = node in estimates, has_fixed_weights(node) and _may_widen(encodings, node)
        result, x = value.detach(), operands[0].detach() if is_layer else value

        def record(gradient: Tensor, samples: int) -> None:
            if is_rounded:
                activations[node] += energy(gradient * _rounding_error(encodings, node, result)) / samples
            if is_layer:
                weights[node] += energy(gradient * _weight_error(encodings, node, x)) / samples

        return record if is_rounded or is_layer else None

    sensitivity.backpropagate(encodings.graph, encodings.samples, watch, views)
    # Few samples may miss what the histograms of all have seen.
    return Noises({node: max(activations[node], noise / 4) for node, noise in estimates.items()}, dict(weights))


def _may_widen(encodings: Encodings, conv: Node) -> bool:
    return encodings.weight_type(conv) is DType.INT8 and "steps" not in conv.inputs[1].attrs and not only_picks(conv)


def _rounding_error(encodings: Encodings, node: Node, value: Tensor) -> Tensor:
    qparams = encodings.qparams(node, DType.INT8)
    return (value / qparams.scale).round_().mul_(qparams.scale).clamp_(*qparams.span).sub_(value)


def _weight_error(encodings: Encodings, conv: Node, x: Tensor) -> Tensor:
    scales = np.maximum(encodings.weight_scales(conv), 1e-30)
    rounded = encodings.rounded_weights(conv, scales)
    errors = encodings.weights[conv.inputs[1]].errors(rounded), -rounded.mean_error
    return evaluate(conv, x, *(to_torch(error.astype(np.float32))[None] for error in errors))


def energy(effects: Tensor) -> float:
    rows = effects.nan_to_num_(0, 0, 0).reshape(len(effects), -1, effects.shape[-1] if effects.ndim > 1 else 1)
    return max(float(rows.sum(axis).double().square().sum()) for axis in (1, 2))

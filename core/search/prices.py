"""Rate-distortion allocation between all techniques: the order in which to take the steps of all techniques.

Cycles come from the back end, which compiles the model once with each technique on every layer. What techniques do
to one layer is taken to multiply. Flash follows from the entropy of the weights.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..passes.optimise.algebra import has_fixed_weights
from ..quantise.encodings import Encodings
from .techniques import ACTIVATIONS, CHANNELS, INT4_STEP, RANK, SPARSITY, STEP, Technique

Choices = dict[Technique, Any]  # The value of each setting that is made.
Cycles = Mapping[str, int]  # By call.

FLASH_EXPONENT = 0.5  # How much flash weighs against cycles: half the flash is worth 29% of them.
_PER_CHANNEL = 10  # Bytes of bias and scale.
_PROBED = {STEP: INT4_STEP, CHANNELS: 0.5, RANK: 0.25}


@dataclass
class _Weights:
    count: int = 0
    channels: int = 0
    bits: float = 0.0  # Of each, by entropy.


def probes(techniques: list[Technique]) -> dict[str, Choices]:
    """For each technique, a middling value on every layer."""
    found: dict[str, Choices] = defaultdict(dict)
    for each in techniques:
        near = _PROBED.get(each.setting)
        found[each.setting][each] = min(each.noises, key=lambda value: abs(value - near) if near else 0)
    return found


class Prices:
    def __init__(
        self,
        methods: Sequence[Encodings],
        techniques: list[Technique],
        before: Cycles,
        probed: Mapping[str, Cycles],
        flash: int,
    ) -> None:
        self._techniques, self._before, self._probed, self._probes = techniques, before, probed, probes(techniques)
        self._touching: dict[str, list[Technique]] = defaultdict(list)
        for each in techniques:
            for call in _calls(each):
                self._touching[call].append(each)
        self._weights: dict[str, _Weights] = defaultdict(_Weights)
        layers = ((encodings, node) for encodings in methods for node in encodings.users if has_fixed_weights(node))
        for encodings, conv in {
            encodings.weights[node.inputs[1]]: (encodings, node) for encodings, node in layers
        }.values():
            own, codes = self._weights[conv.origin.name], encodings.weights[conv.inputs[1]].matrix
            spread = float(np.std(codes / np.maximum(encodings.weight_scales(conv), 1e-30)[:, None]))
            own.count, own.channels = own.count + codes.size, own.channels + conv.shape[-1]
            own.bits = math.log2(1 + spread * math.sqrt(2 * math.pi * math.e))
        self._totals = np.array([sum(before.values()), flash], float)

    def path(self) -> list[Choices]:
        """Ever cheaper choices. Each step saves the most for the noise that it adds."""
        choices: Choices = {}
        path, totals = [choices], self._totals
        offers = {each: self._offers(choices, each) for each in self._techniques}
        while True:
            worth = np.array([1, FLASH_EXPONENT]) / np.maximum(totals, 1)
            rated = [
                (float(saved @ worth) / noise, each, value, saved)
                for each in offers
                for value, saved, noise in offers[each]
            ]
            rate, taken, value, saved = max(rated, key=lambda offer: offer[0], default=(0, None, None, 0))
            if not taken or rate <= 0:
                return path
            choices, totals = choices | {taken: value}, totals - saved
            path.append(choices)
            for each in dict.fromkeys(each for call in _calls(taken) for each in self._touching[call]):
                offers[each] = self._offers(choices, each)

    def _offers(self, choices: Choices, technique: Technique) -> list[tuple[Any, Any, float]]:
        """The harsher values of a setting, each with the cycles and bytes that it saves and the noise that it adds."""
        values = list(technique.noises)
        harsher = values[values.index(choices[technique]) + 1 :] if technique in choices else values
        noise, calls = technique.noises[choices[technique]] if technique in choices else 0, _calls(technique)
        now = sum(self._cost(call, choices) for call in calls)
        return [
            (
                value,
                now - sum(self._cost(call, choices | {technique: value}) for call in calls),
                max(technique.noises[value] - noise, 1e-12),
            )
            for value in harsher
        ]

    def _cost(self, call: str, choices: Choices) -> Any:
        """Cycles and bytes."""
        made = {each: choices[each] for each in self._touching[call] if each in choices}
        own, cycles = {each.setting: value for each, value in made.items()}, float(self._before.get(call, 0))
        probed = {each.setting: self._probes[each.setting][each] for each in self._touching[call]}
        ratios = {key: (self._probed[key].get(call, 0) + 1) / (self._before.get(call, 0) + 1) for key in own}
        outputs, inputs = _shares(call, made)
        if STEP in own:
            cycles *= min(ratios[STEP], 1) ** (math.log(own[STEP]) / math.log(probed[STEP]))
        if CHANNELS in own:
            halved = math.prod(_shares(call, self._probes[CHANNELS]))
            cycles *= min(ratios[CHANNELS], 1) ** (math.log(outputs * inputs) / math.log(halved))
        if RANK in own:
            cycles *= ratios[RANK] * (own[RANK] / probed[RANK]) ** 0.7  # Some of its cost is the same at any rank.
        cycles *= math.prod(ratios[key] for key in (SPARSITY, ACTIVATIONS) if key in own)

        weights = self._weights[call]
        count, channels = weights.count * inputs * outputs, weights.channels * outputs
        if RANK in own:
            rank = own[RANK] * weights.channels
            count, channels = own[RANK] * weights.count * inputs + rank * channels, channels + rank
        bits = math.log2(1 + 2**weights.bits / own.get(STEP, 1))
        return np.array([cycles, count * (bits / 2 + 0.9 if SPARSITY in own else bits) / 8 + channels * _PER_CHANNEL])


def _calls(technique: Technique) -> list[str]:
    return list(dict.fromkeys((technique.call, *technique.writes, *technique.reads)))


def _shares(call: str, choices: Choices) -> tuple[float, float]:
    """Of a call's output channels and of its input channels."""
    shares = [(each, share) for each, share in choices.items() if each.setting == CHANNELS]
    return (
        min((share for each, share in shares if call in each.writes), default=1.0),
        min((share for each, share in shares if call in each.reads), default=1.0),
    )

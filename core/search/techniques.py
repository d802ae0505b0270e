"""The ways in which each layer can be made cheaper, and the noise that each would add to the outputs, by estimate."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..config.recipe import COMPRESSION, Settings
from ..ir.dtypes import DType
from ..ir.graph import Node
from ..passes.optimise.algebra import has_fixed_weights
from ..quantise.calibrate import sensitivity
from ..quantise.compress import channels, regression
from ..quantise.compress.fitting import Compressor
from ..quantise.config import Schemes
from ..quantise.encodings import Encodings
from ..quantise.precision.attribution import attribute, energy
from ..tosa.evaluate import evaluate, to_torch

STEP, SPARSITY, CHANNELS, RANK, ACTIVATIONS = "weight_step", "sparsity", "channel_share", "rank_share", "activations"
INT4_STEP = 16.0  # About how much coarser int4 is, since it clips the largest weights.

_STEPS = (1.5, 2.0, 3.0, 4.0, 5.5, 7.0, 9.0, 12.0, INT4_STEP, 20.0, 26.0, 32.0)
_SHARES = [share / 16 for share in (14, 12, 10, 8, 6, 4, 3, 2)]
_FEWEST_WEIGHTS = 256  # Fewer save nothing worth a risk.

Error = Callable[[Tensor, Tensor], Tensor]  # What a change adds to a layer's output, given its input and output.


@dataclass(eq=False)
class Technique:
    """One setting of one call, and its values from the mildest to the harshest."""

    call: str
    setting: str
    noises: dict[Any, float] = field(default_factory=lambda: defaultdict(float))  # By value.
    writes: list[str] = field(default_factory=list)  # For channels: the calls that work on fewer,
    reads: list[str] = field(default_factory=list)  # and the layers that read fewer.

    def settings(self, value: Any, has_int4: bool) -> Settings:
        if self.setting == STEP and value >= INT4_STEP and has_int4:
            return {"weights": "int4", STEP: value / INT4_STEP}
        return {self.setting: value}


def of(in_8_bits: Encodings, schemes: Schemes, compressor: Compressor | None) -> list[Technique]:
    """A layer for which the recipe has any setting of its weights is left as it is."""
    origins = dict.fromkeys(node.origin for node in in_8_bits.graph.nodes() if has_fixed_weights(node))
    free = {
        origin.name
        for origin in origins
        if origin.op and not any(schemes.sets(setting, origin) for setting in ("weights", *COMPRESSION))
    }
    found = [*_of_precision(in_8_bits, schemes), *(_of_structure(compressor.for_estimates()) if compressor else ())]
    return [each for each in found if each.noises and each.call in free and set(each.reads) <= free]


def _of_precision(encodings: Encodings, schemes: Schemes) -> Iterator[Technique]:
    noises = attribute(encodings, lambda *_: [])
    found: dict[tuple[str, str], Technique] = {}
    for conv, noise in noises.weights.items():
        name, scheme = conv.origin.name, schemes(conv.origin)
        if conv.inputs[1].size >= _FEWEST_WEIGHTS and conv not in encodings.precisions.wide_range.filter_banks:
            for step in _STEPS if scheme.weights is DType.INT8 else ():
                found.setdefault((name, STEP), Technique(name, STEP)).noises[step] += noise * (step**2 - 1)
        if scheme.activations is DType.INT16 and not schemes.sets(ACTIVATIONS, conv.origin):
            technique = found.setdefault((name, ACTIVATIONS), Technique(name, ACTIVATIONS))
            technique.noises["int8"] += noises.activations.get(conv.inputs[0], 0)
    yield from found.values()


def _of_structure(compressor: Compressor) -> list[Technique]:
    """Each change is tried alone, and its error in the layer's output is weighed by the gradient there."""
    found: dict[tuple[str, str], Technique] = {}
    errors: dict[Node, list[tuple[Technique, Any, Error]]] = defaultdict(list)

    def technique(conv: Node, setting: str) -> Technique:
        return found.setdefault((conv.origin.name, setting), Technique(conv.origin.name, setting))

    for conv, error in _sparse_errors(compressor).items():
        errors[conv].append((technique(conv, SPARSITY), "2:4", error))
    for conv in compressor.layers:
        outputs, inputs = conv.shape[-1], conv.inputs[1].size // conv.shape[-1]
        for share in _distinct_shares(compressor, outputs):
            rank = compressor.count(outputs, share)
            if rank * (inputs + outputs) < 0.8 * inputs * outputs:
                errors[conv].append((technique(conv, RANK), share, _rank_error(compressor, conv, rank)))
    for group in compressor.groups:
        own = technique(group.writers[0], CHANNELS)
        own.writes += dict.fromkeys(node.origin.name for node in group.tensors if node.origin.name not in own.writes)
        own.reads += dict.fromkeys(conv.origin.name for conv in group.readers if conv.origin.name not in own.reads)
        for share in _distinct_shares(compressor, group.width):
            for conv in group.readers:
                errors[conv].append((own, share, _channel_error(compressor, conv, compressor.kept(group, share))))

    def watch(conv: Node, value: Tensor, operands: Sequence[Any]) -> sensitivity.Recorder | None:
        def record(gradient: Tensor, samples: int) -> None:
            for each, setting, error in errors[conv]:
                each.noises[setting] += energy(gradient * error(operands[0].detach(), value.detach())) / samples

        return record if conv in errors else None

    sensitivity.backpropagate(compressor.graph, compressor.few, watch)
    return list(found.values())


def _distinct_shares(compressor: Compressor, width: int) -> list[float]:
    counts = dict.fromkeys(compressor.count(width, share) for share in _SHARES)
    return [math.ceil(1e4 * count / width) / 1e4 for count in counts if count < width]


@torch.no_grad()
def _sparse_errors(compressor: Compressor) -> dict[Node, Error]:
    errors: dict[Node, Error] = {}
    wanted = {conv for conv in compressor.layers if conv.inputs[1].size >= _FEWEST_WEIGHTS}

    def observe(conv: Node, value: Tensor, operands: Sequence[Any]) -> None:
        if conv in wanted and regression.can_be_sparse(conv):
            rows = regression.input_rows(conv, operands[0]), regression.output_rows(conv, value)
            weight, bias = regression.refit(*rows, operands[1][0], sparse=True)
            errors[conv] = lambda x, y: evaluate(conv, x, weight[None], bias[None]) - y

    compressor.run(compressor.graph, observe)
    return errors


def _rank_error(compressor: Compressor, conv: Node, rank: int) -> Error:
    (into, back), mean = compressor.axes(conv), compressor.rows[conv][1].mean(0)
    return lambda x, y: (y - mean) @ into[:, rank:] @ back[rank:]


def _channel_error(compressor: Compressor, conv: Node, kept: list[int]) -> Error:
    def error(x: Tensor, y: Tensor) -> Tensor:
        missed = (x - compressor.rows[conv][0].mean(0)) @ channels.unexplained(compressor.covariance(conv), kept)
        return evaluate(conv, missed, to_torch(conv.inputs[1].value)[None], torch.zeros(1, conv.shape[-1]))

    return error

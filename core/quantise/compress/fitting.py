"""Making a graph smaller as a recipe says, with each layer refitted to make up for those before it."""

from collections.abc import Sequence
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...data.holdout import spread
from ...ir.dtypes import Array
from ...ir.graph import Graph, Node
from ...passes.interpret import Observer, interpret
from ...passes.lower.context import PassContext
from ...tosa.evaluate import evaluate, to_numpy, to_torch
from ..calibrate import sensitivity
from ..config import Schemes
from . import channels, regression
from .channels import DENSE, Group
from .settings import free_layers

_ELEMENTS = 1 << 24  # Of the largest tensor over all samples, which go through the graph together.


class Choices(NamedTuple):
    """The settings that change a graph."""

    channel_shares: tuple[tuple[Group, float], ...]
    rank_shares: tuple[tuple[Node, float], ...]
    sparse: frozenset[Node]


class Compressor:
    """What the data says of a graph's layers. It holds for any choice of settings, and is found on first use."""

    def __init__(self, graph: Graph, samples: Sequence[Array], context: PassContext) -> None:
        self.graph, self.context = graph, context
        self.block = context.target.capabilities.channel_block
        self.layers = [node for node in free_layers(graph) if node.op == DENSE]
        self.groups = channels.groups(graph)
        largest = max((node.size for node in graph.users() if not node.is_constant), default=1)
        chosen = spread(range(len(samples[0])), max(_ELEMENTS // max(largest, 1), 2)) if samples else []
        self.samples = [column[chosen] for column in samples]
        self.few = sensitivity.few_of(graph, self.samples)
        self.order, self.axes = cache(self._order), cache(self._axes)

    def for_estimates(self) -> "Compressor":
        """Its `few` samples are not among those that it fits to. On those, ten samples make any rank of ten exact."""
        count = len(self.samples[0]) if self.samples else 0
        if not (few := spread(range(count), min(len(self.few[0]), count // 4)) if count else []):
            return self
        other = Compressor(self.graph, [np.delete(column, few, 0) for column in self.samples], self.context)
        other.few = [column[few] for column in self.samples]
        return other

    def count(self, width: int, share: float) -> int:
        """So large a share of some channels, in whole blocks."""
        return min(max(round(width * share / self.block), 1) * self.block, width)

    def kept(self, group: Group, share: float) -> list[int]:
        return sorted(self.order(group)[: self.count(group.width, share)])

    @cached_property
    def gains(self) -> dict[Node, Tensor]:
        measured = sensitivity.measure(self.graph, self.few)
        return {conv: torch.tensor(measured[conv]).float().expand(conv.shape[-1]) for conv in self.layers}

    @cached_property
    @torch.no_grad()
    def rows(self) -> dict[Node, tuple[Tensor, Tensor]]:
        """Some of each layer's input, pixel by pixel, and of its output."""
        rows, wanted = {}, set(self.layers)

        def observe(node: Node, value: Tensor, operands: Sequence[Any]) -> None:
            if node in wanted:
                x = operands[0]
                rows[node] = regression.output_rows(node.inputs[0], x), regression.output_rows(node, value)

        self.run(self.graph, observe)
        return rows

    def run(self, graph: Graph, observe: Observer) -> None:
        interpret(graph, list(map(to_torch, self.samples)), observe)

    def covariance(self, conv: Node) -> Tensor:
        return torch.cov(self.rows[conv][0].T, correction=0)

    def _order(self, group: Group) -> list[int]:
        taps = (
            to_torch(conv.inputs[1].value).flatten(1, 2) * self.gains[conv].sqrt()[:, None, None]
            for conv in group.readers
        )
        effects = [each.flatten(0, 1).T @ each.flatten(0, 1) for each in taps]
        return channels.ranked(list(map(self.covariance, group.readers)), effects)

    def _axes(self, conv: Node) -> tuple[Tensor, Tensor]:
        return regression.principal_axes(self.rows[conv][1], self.gains[conv])

    def choices(self, schemes: Schemes) -> Choices:
        """A group of tensors keeps the most channels that any of its writers names."""
        given = {conv: schemes.settings(conv.origin) for conv in self.layers}
        shares = {
            group: max(
                (given[conv]["channel_share"] for conv in group.writers if "channel_share" in given[conv]), default=1
            )
            for group in self.groups
        }
        return Choices(
            tuple((group, share) for group, share in shares.items() if self.count(group.width, share) < group.width),
            tuple((conv, own["rank_share"]) for conv, own in given.items() if own.get("rank_share", 1) < 1),
            frozenset(conv for conv, own in given.items() if own.get("sparsity") == "2:4"),
        )

    @torch.no_grad()
    def compressed(self, choices: Choices) -> Graph:
        shares, ranks, sparse = dict(choices.channel_shares), dict(choices.rank_shares), choices.sparse
        if not any(choices):
            return self.graph
        kept = {x: np.array(self.kept(group, share)) for group, share in shares.items() for x in group.tensors}
        targets: dict[Node, tuple[Tensor, bool]] = {}
        changed, layers = set[Node](), set(self.layers)

        def convert(node: Node, operands: tuple[Node, ...]) -> Node | None:
            b = self.context.builder(node.origin)
            if node in kept or node in ranks or node in sparse or not changed.isdisjoint(node.inputs):
                changed.add(node)
            if node not in layers or node not in changed:
                return channels.narrowed(b, node, operands, kept[node]) if node in kept else None
            outputs = kept.get(node, slice(None))
            weight = to_torch(node.inputs[1].value[..., kept.get(node.inputs[0], slice(None))])
            x, y, like = operands[0], self.rows[node][1], node.attrs

            def layer(x: Node, weight: Tensor, wanted: Tensor, **attrs: Any) -> Node:
                conv = b.like(node, x, b.const(to_numpy(weight)), b.full([len(weight)], 0), **attrs)
                targets[conv] = wanted, node in sparse and regression.can_be_sparse(conv)
                return conv

            if node in ranks:
                rank = self.count(node.shape[-1], ranks[node])
                into, back = self.axes(node)
                x = layer(x, torch.tensordot(into[:, :rank].T, weight, 1), y @ into[:, :rank])
                weight, like = back[:rank].T[:, None, None], {"pad": (0,) * 4, "stride": (1, 1), "dilation": (1, 1)}
            return layer(x, weight[outputs], y[:, outputs], **like)

        graph = self.graph.map(convert)
        self.run(graph, partial(_refit, targets))
        return graph


def _refit(targets: dict[Node, tuple[Tensor, bool]], conv: Node, value: Tensor, operands: Sequence[Any]) -> None:
    """A layer gets its weights as the data reaches it, and passes on what it then gives."""
    if conv in targets:
        (wanted, sparse), (x, weight, _) = targets[conv], operands
        fitted = regression.refit(regression.input_rows(conv, x), wanted, weight[0], sparse=sparse)
        for constant, values in zip(conv.inputs[1:], fitted, strict=True):
            constant.attrs["value"] = to_numpy(values)
        value.copy_(evaluate(conv, x, *(values[None] for values in fitted)))

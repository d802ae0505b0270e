"""Channel pruning: the tensors that must lose the same channels, and the order in which to keep those."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...ir.dtypes import Array
from ...ir.graph import Graph, Node
from ...passes.optimise.algebra import is_reshape_of_rows
from ...passes.optimise.regions import connected
from ...tosa.builder import Builder
from ...tosa.operators import Kind, kind_of
from .settings import free_layers

DENSE, DEPTHWISE = "tosa.CONV2D", "tosa.DEPTHWISE_CONV2D"
_WINDOWED = ("tosa.AVG_POOL2D", "tosa.MAX_POOL2D", "tosa.RESIZE")
_WIDEST = 2048  # Ranking takes the cube of the channels.


@dataclass(eq=False)
class Group:
    """Tensors that only dense layers write and read, and between which each channel is on its own."""

    tensors: list[Node]
    writers: list[Node]
    readers: list[Node]

    @property
    def width(self) -> int:
        return self.writers[0].shape[-1]


def groups(graph: Graph) -> list[Group]:
    free, users = set(free_layers(graph)), graph.users()

    def carried(node: Node) -> list[Node]:
        """The operands whose channels are the node's own."""
        same = [x for x in node.inputs if not x.is_constant and node.rank and x.shape[-1:] == node.shape[-1:]]
        is_apart = kind_of(node) in (Kind.ELEMENTWISE, Kind.REDUCTION) or is_reshape_of_rows(node)
        is_apart |= node.op in (*_WINDOWED, "tosa.SLICE", "tosa.PAD") or (node.op == DEPTHWISE and node in free)
        return same if is_apart else []

    def is_layer(node: Node) -> bool:
        return node.op == DENSE and node in free

    found = []
    for tensors in connected([node for node in users if not node.is_constant], carried):
        inside = set(tensors)
        writers = [node for node in tensors if not carried(node)]
        readers = list(dict.fromkeys(user for node in tensors for user in users[node] if node not in carried(user)))
        if all(map(is_layer, [*writers, *readers])) and inside.isdisjoint(graph.outputs):
            found.append(Group(tensors, writers, readers))
    return [group for group in found if 1 < group.width <= _WIDEST]


def ranked(covariances: Sequence[Tensor], effects: Sequence[Tensor]) -> list[int]:
    """Forward selection: next comes the channel that explains most of what the readers still lack.

    For each reader, `covariances` is that of its input, and `effects` what errors in two channels do to the outputs.
    """
    left = torch.stack(list(covariances)).double()
    floor = 1e-3 * left.diagonal(dim1=1, dim2=2).mean(1, keepdim=True) + 1e-30
    felt = torch.stack(list(effects)).double() @ left
    order: list[int] = []
    for _ in range(left.shape[1]):
        variances = left.diagonal(dim1=1, dim2=2).clamp(min=0) + floor
        gains = ((left * felt).sum(1) / variances).sum(0)
        gains[order] = -torch.inf
        order.append(best := int(gains.argmax()))
        row = (left[:, best] / variances[:, best, None])[:, None]
        felt -= felt[:, :, best, None] * row
        left -= left[:, :, best, None] * row
    return order


def unexplained(covariance: Tensor, kept: Sequence[int]) -> Tensor:
    """The matrix that takes a centred input to what a regression on its kept channels misses of it."""
    own = covariance[kept][:, kept]
    damped = own + (1e-3 * own.diagonal().mean() + 1e-30) * torch.eye(len(own))
    missed = torch.eye(len(covariance))
    missed[kept] -= torch.linalg.solve(damped, covariance[kept])
    missed[:, kept] = 0
    return missed


def narrowed(b: Builder, node: Node, operands: Sequence[Node], kept: Array) -> Node:
    """An operator that works on each channel alone, for the kept channels only."""
    width, shape = node.shape[-1], (*node.shape[:-1], len(kept))

    def cut(x: Node) -> Node:
        axis = 2 if node.op == DEPTHWISE and x.rank == 4 else -1
        return b.const(x.value.take(kept, axis), x.dtype) if x.is_constant and x.shape[axis] == width else x

    return b.like(node, *map(cut, operands), **{key: shape for key in ("shape", "size") if key in node.attrs})

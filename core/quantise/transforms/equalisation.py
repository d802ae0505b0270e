"""Cross-layer equalisation: a scale for each channel of a tensor, hidden in the weights on either side.

A tensor has one scale, so its small channels get few codes. Where convolutions write and read a channel, and
all between commutes with scaling, the writer can enlarge it and the reader shrink it again at no cost.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ...ir.dtypes import Array
from ...ir.graph import Graph, Node
from ...passes.optimise.algebra import has_fixed_weights, per_channel, scale_inputs, scale_outputs
from ...tosa.builder import Builder
from ..calibrate.channels import ChannelStatistics
from ..sharing import only_picks

_MOST_ENLARGED = 32.0
# How much of the gap to the largest channel is closed. A dense reader pays with coarser weights for that channel.
_FOR_DEPTHWISE, _FOR_DENSE = 0.8, 0.5
# An upper bound, as of ReLU6, would clip an enlarged channel once unseen data is larger. With no margin that holds
# mobilenet_v2 to 26 dB in any precision, and with 2 or more to 38.
_BELOW_BOUND = 3.0
_DOUBT = 4.0  # Values of a channel.
_FIXED = 0  # The label of every channel that must keep its scale.


class ChannelLabels:
    """Labels on the last axis of each tensor. Channels with one label must be scaled alike."""

    def __init__(self, graph: Graph, copies: Iterable[Sequence[Node]] = ()) -> None:
        """Each of the `copies` is one layer in several methods, whose weights must stay equal."""
        self._parents = [_FIXED]
        self._raw: dict[Node, Array] = {}
        self._dense: list[Array] = []
        for node in graph.nodes():
            labels = self._labels_of(node)
            if labels is not None:
                self._raw[node] = labels
        for node in graph.outputs:
            self._fix(node)
        for first, *others in copies:
            for other in others:
                self._join(self._of(first), self._of(other))
                self._join(self._of(first.inputs[0]), self._of(other.inputs[0]))
        roots = np.array([self._find(label) for label in range(len(self._parents))])
        self.labels = {node: roots[raw] for node, raw in self._raw.items() if roots[raw].any()}
        self.strength = np.full(len(roots), _FOR_DEPTHWISE)
        for raw in self._dense:
            self.strength[roots[raw]] = _FOR_DENSE
        users = graph.users()
        # What a clamp cuts off takes no codes, so only the tensors that are stored count.
        self.stored = {node for node in self.labels if [user.op for user in users[node]] != ["tosa.CLAMP"]}

    def factors(self, observed: ChannelStatistics) -> dict[Node, Array]:
        """For each tensor, what its channels are multiplied by. No tensor's range grows."""
        room = np.full(len(self.strength), np.inf)
        for node in self.stored:
            sizes = observed.absmax(node)
            # A channel that was seen only a few times may yet get as large as the others.
            sizes = np.minimum(
                sizes + (sizes > 0) * sizes.max() * _DOUBT * len(sizes) / (observed.samples * node.size), sizes.max()
            )
            bound = node.attrs["high"] / _BELOW_BOUND if node.op == "tosa.CLAMP" else np.inf
            np.minimum.at(room, self.labels[node], min(sizes.max(), bound) / np.maximum(sizes, 1e-30))
        by_label = enlargement(room, self.strength)
        by_label[_FIXED] = 1
        return {node: by_label[labels] for node, labels in self.labels.items()}

    def _find(self, label: int) -> int:
        while self._parents[label] != label:
            self._parents[label] = self._parents[self._parents[label]]
            label = self._parents[label]
        return label

    def _join(self, first: Array, second: Array) -> None:
        for pair in zip(first.tolist(), second.tolist(), strict=True):
            low, high = sorted(map(self._find, pair))
            self._parents[high] = low

    def _fix(self, node: Node) -> None:
        if node in self._raw:
            self._join(self._raw[node], np.zeros_like(self._raw[node]))

    def _of(self, node: Node) -> Array:
        return self._raw[node] if node in self._raw else np.zeros(node.shape[-1], np.int64)

    def _labels_of(self, node: Node) -> Array | None:
        if is_rescalable(node):
            if node.op != "tosa.DEPTHWISE_CONV2D" and node.op != "tosa.MUL" and node.inputs[0] in self._raw:
                self._dense.append(self._raw[node.inputs[0]])
            first = len(self._parents)
            self._parents += range(first, first + node.shape[-1])
            return np.arange(first, first + node.shape[-1])
        carried = list(_carried_operands(node)) if node.rank and any(x in self._raw for x in node.inputs) else []
        for operand in Counter(node.inputs) - Counter(carried):  # In y @ y, y is read both ways.
            self._fix(operand)
        if not carried:
            return None
        if node.op == "tosa.CONCAT" and node.attrs["axis"] == node.rank - 1:
            return np.concatenate([self._of(part) for part in carried])
        if node.op == "tosa.SLICE":
            return self._of(carried[0])[node.attrs["start"][-1] :][: node.shape[-1]]
        for other in carried[1:]:
            self._join(self._of(carried[0]), self._of(other))
        return self._of(carried[0])


def enlargement(room: Array, strength: Array | float) -> Array:
    """The factors for channels that could grow by `room`. One that stayed silent may get any size, and stays."""
    return np.where((room < 1e6) & (room > 1), np.minimum(room**strength, _MOST_ENLARGED), 1.0)


def is_rescalable(node: Node) -> bool:
    """Whether a node's constants can absorb a factor on each of its input and output channels."""
    if node.op == "tosa.MUL":
        return per_channel(node, node.op) is not None and node.inputs[1].size > 1
    return has_fixed_weights(node) and "steps" not in node.inputs[1].attrs and not only_picks(node)


def rescaled(b: Builder, node: Node, x: Node, before: Array | None, after: Array | None) -> Node:
    """A rescalable node on its new input x, undoing that one's factors and applying its own."""
    before = np.ones(x.shape[-1]) if before is None else before
    after = np.ones(node.shape[-1]) if after is None else after
    if node.op == "tosa.MUL":
        return b.like(node, x, b.const(node.inputs[1].value * (after / before)))
    undone = b.like(node, x, b.const(scale_inputs(node, 1 / before)), node.inputs[2])
    return b.like(node, x, b.const(scale_outputs(undone, after)), b.const(node.inputs[2].value * after))


def _carried_operands(node: Node) -> Iterator[Node]:
    """The operands whose channels pass through a node, such that scaling them scales the result alike."""
    x, last, attrs = node.inputs[0], node.rank - 1, node.attrs
    keeps_channels = x.shape[-1:] == node.shape[-1:]
    match node.op.partition(".")[2]:
        case "CLAMP" if attrs["low"] == 0 < attrs["high"]:
            yield x  # An upper bound stays where it is: no enlarged channel comes near it.
        case "CONCAT":
            yield from node.inputs
        case "SLICE" | "AVG_POOL2D" | "MAX_POOL2D" | "RESIZE" | "PRECISE":
            yield x
        case "RESHAPE" | "TILE" | "REDUCE_SUM" | "REDUCE_MAX" if keeps_channels:
            yield x
        case "PAD" if keeps_channels and attrs["value"] == 0:
            yield x
        case "TRANSPOSE" if attrs["perms"][-1] == last:
            yield x
        case "ADD" | "SUB" if keeps_channels and node.inputs[1].shape[-1] == x.shape[-1]:
            yield from node.inputs
        case "MUL" if keeps_channels and x is not node.inputs[1]:
            yield x
        case "MATMUL":
            yield node.inputs[1]
        case "LOOKUP" if _is_homogeneous(attrs["function"]):
            yield x


def _is_homogeneous(function: object) -> bool:
    """Whether f(k x) = k f(x) for k > 0, as for a leaky ReLU."""
    assert callable(function)
    points = np.geomspace(1e-4, 1e4, 97) * [[-1], [1]]
    with np.errstate(all="ignore"):
        slopes = function(points) / points
    return bool(np.allclose(slopes, slopes[:, :1], rtol=1e-5, atol=0))

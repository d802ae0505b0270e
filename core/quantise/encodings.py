"""Everything that is decided before a graph becomes integers: precisions, qparams and the scales of weights."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from ..config.targets import Target
from ..ir.dtypes import Array, DType
from ..ir.graph import Graph, Node, Origin, runs_on_cpu, walk
from ..passes.optimise.algebra import has_fixed_weights
from .config import Schemes
from .precision.assign import assign_precisions
from .prepare import Calibrated
from .prequantised import qparams_of_constant
from .qparams import UNBOUNDED, QParams, choose_qparams, mean_square_error
from .ranges import propagate_ranges
from .sharing import only_selects, positive_factor
from .weights.gptq import HIGHEST, Rounded

_ALIKE = 1.5  # Scales that differ by less than this may as well be one.
_KEPT = 2.5  # Values that are on a grid gain nothing from a finer one, so theirs may be so much coarser.


class Encodings:
    def __init__(
        self, calibrated: Calibrated, schemes: Schemes, target: Target, shared: Mapping[Node, QParams] | None = None
    ) -> None:
        """`shared` has the qparams of state that other methods read and write too."""
        self.graph, self.statistics, self.weights = calibrated.graph, calibrated.statistics, calibrated.weights
        self.gains, self.samples, self.schemes = calibrated.gains, calibrated.samples, schemes
        self.users, self._outputs = self.graph.users(), set(self.graph.outputs)
        self.precisions = assign_precisions(self.graph, schemes, target, calibrated.slow)
        self.clip_ranges = propagate_ranges(self.graph, self.statistics, self.precisions)
        self.forced: dict[Node, QParams] = {}  # Those that must be met exactly.
        self._qparams: dict[tuple[Node, DType], QParams] = {}
        self.coarsening: dict[Node, float] = {}  # For a weight, how much larger its step is than it could be.
        self._tie_state(calibrated.state_count, shared or {})
        self._tie_reused_layers()
        for node in reversed([*self.graph.inputs, *self.graph.nodes()]):
            if node.dtype.is_float and not node.is_constant and (qparams := self._adopted(node)):
                self._qparams.setdefault((node, qparams.dtype), qparams)

    def qparams(self, node: Node, dtype: DType | None = None) -> QParams:
        """The best qparams for a tensor, in the type that it is held in or in another."""
        key = node, dtype or self.precisions.holds[node]
        if key not in self._qparams:
            seen, clip_range = self.statistics[node], self.clip_ranges.get(node, UNBOUNDED)
            if node.is_constant:
                low, high = np.clip([seen.low, seen.high], *clip_range)
                self._qparams[key] = qparams_of_constant(*key) or QParams.spanning(low, high, key[1])
            else:
                self._qparams[key] = choose_qparams(seen, clip_range, key[1])
        return self._qparams[key]

    def is_private(self, node: Node) -> bool:
        """Whether one operator alone reads a tensor."""
        return len(self.users[node]) == 1 and node not in self._outputs

    def _tie(self, nodes: Sequence[Node], dtype: DType) -> QParams:
        pooled = self.statistics[nodes[0]]
        for node in nodes[1:]:
            pooled = pooled.merged(self.statistics[node])
        lows, highs = zip(*(self.clip_ranges.get(node, UNBOUNDED) for node in nodes), strict=True)
        return choose_qparams(pooled, (min(lows), max(highs)), dtype)

    def state_path(self, before: Node, after: Node) -> list[Node]:
        """The nodes through which a state's elements pass unchanged to its next value, as those of a cache do."""
        path = {before: None}
        for node in walk([after]):
            if only_selects(node) and node.op != "prim.PIN" and not path.keys().isdisjoint(node.inputs):
                path[node] = None
        kept = {after}
        for node in reversed(path):
            kept.update(node.inputs if node in kept else ())
        return [node for node in path if node in kept and node is not before]

    def _tie_state(self, count: int, shared: Mapping[Node, QParams]) -> None:
        """State keeps its codes from one call to the next. Buffers that are copied into each other share qparams."""
        groups: list[list[Node]] = []
        for ends in zip(self.graph.inputs[::-1][:count], self.graph.outputs[::-1], strict=False):
            if qparams := shared.get(ends[0]):
                for node in self.state_path(*ends):
                    self.precisions.reads[node] = self.precisions.holds[node] = qparams.dtype
                    self.forced[node] = self._qparams[node, qparams.dtype] = qparams
            if ends[0].dtype.is_float:
                joined = [group for group in groups if any(end in group for end in ends)]
                groups = [group for group in groups if group not in joined]
                groups.append(list(dict.fromkeys([*ends, *(end for group in joined for end in group)])))
        for group in groups:
            dtype = max((self.precisions.ports[end] for end in group), key=lambda dtype: dtype.bits)
            qparams = shared.get(group[0]) or self._tie(group, dtype)
            for end in group:
                self.forced[end] = self._qparams[end, qparams.dtype] = qparams
                self.precisions.ports[end] = qparams.dtype
                if end in self.graph.inputs:
                    self.precisions.holds[end] = qparams.dtype

    def _tie_reused_layers(self) -> None:
        """Uses of a layer with the same scales share one copy of its biases and multipliers in flash."""
        uses = defaultdict(list)
        for node in filter(has_fixed_weights, self.graph.nodes()):
            if self.weights[node.inputs[1]].given_scales is None:
                uses[node.inputs[1]].append(node)
        for convs in (convs for convs in uses.values() if len(convs) > 1):
            inputs = [conv.inputs[0] for conv in convs]
            for nodes, dtype in ((inputs, self.precisions.reads[convs[0]]), (convs, self.precisions.holds[convs[0]])):
                shared = self._tie(nodes, dtype)
                for node in nodes:
                    if node not in self.forced and shared.scale <= 2 * _ALIKE * self.qparams(node, dtype).scale:
                        self._qparams[node, dtype] = shared

    def _adopted(self, node: Node) -> QParams | None:
        """The qparams of a reader that only selects from this tensor, which then needs no requantisation."""
        if node.op == "prim.PIN":
            dtype = self.precisions.holds[node]
            shift = dtype.limits[0] if node.attrs["high"] > dtype.limits[1] else 0  # Unsigned codes.
            self.forced[node] = QParams(dtype, node.attrs["scale"], int(node.attrs["zero_point"] + shift))
            return self.forced[node]
        dtype = self.precisions.holds[node]
        is_exact = self.statistics[node].grid is not None
        for user in self.users[node]:
            if (
                (is_exact and user.op != "prim.PIN")
                or not user.dtype.is_float
                or user.op == "tosa.GATHER"
                or runs_on_cpu(user)
            ):
                continue
            if self.is_private(node) and (factor := positive_factor(user)):
                theirs = self.qparams(user, dtype)
                return QParams(dtype, theirs.scale / factor, theirs.zero_point)
            if self.is_private(node) and only_selects(user):
                return self.qparams(user, dtype)
            if user.op == "tosa.CONCAT" and self.is_as_good(self.qparams(user, dtype), node, self._own(node)):
                return self.qparams(user, dtype)
            # Interpolation rounds off the very peaks that a slightly narrower range would clip.
            is_resized = user.op == "tosa.RESIZE" and self.is_private(node) and node not in self.graph.inputs
            if is_resized and self.is_as_good(self.qparams(user, dtype), node, self._own(node), 0.9):
                return self.qparams(user, dtype)
        return self._kept(node)

    def _kept(self, node: Node) -> QParams | None:
        """The qparams of x for max(x, f(x)), as in a PReLU. The codes of x then need no pass of their own."""
        if node.op not in ("tosa.MAXIMUM", "tosa.MINIMUM"):
            return None
        for x, other in (node.inputs, node.inputs[::-1]):
            if x in other.inputs and not x.is_constant and self.precisions.holds[x] is self.precisions.holds[node]:
                theirs, own = self._own(x), self._own(node)
                if theirs.covers(own) and theirs.scale <= _KEPT * own.scale:
                    return theirs
        return None

    def _own(self, node: Node) -> QParams:
        return choose_qparams(self.statistics[node], self.clip_ranges.get(node, UNBOUNDED), self.precisions.holds[node])

    def is_as_good(self, qparams: QParams, node: Node, wanted: QParams, share: float = 0.97) -> bool:
        """Room past the values seen is a rough estimate, so half of it will do if that saves a requantisation."""
        (low, high), seen = wanted.span, self.statistics[node]
        low, high = max(share * low, (low + min(seen.low, 0)) / 2), min(share * high, (high + max(seen.high, 0)) / 2)
        reaches = qparams.covers(QParams.spanning(low, high, wanted.dtype))
        return qparams.dtype is wanted.dtype and reaches and qparams.scale <= _ALIKE * wanted.scale

    def rounding_noise(self, node: Node, qparams: QParams) -> float:
        """The share of noise in the outputs that comes from quantising a tensor so."""
        error = mean_square_error(self.statistics[node], self.clip_ranges.get(node, UNBOUNDED), qparams)
        return error * float(self.gains[node].sum())

    def weight_type(self, conv: Node) -> DType:
        """Weights that came quantised have no more bits to keep."""
        dtype = self.schemes(conv.origin).weights
        return DType.INT8 if dtype is DType.INT16 and "steps" in conv.inputs[1].attrs else dtype

    def kept_scales(self, conv: Node) -> Array | None:
        """The scales that a layer's weights came with, if their codes can stay as they are."""
        weights, (low, high) = self.weights[conv.inputs[1]], self.weight_type(conv).limits
        if (given := weights.given_scales) is None:
            return None
        exact = weights.matrix / np.maximum(given, 1e-30)[:, None].astype(np.float32)
        codes = np.rint(exact)
        fit = low <= codes.min() and codes.max() <= high  # Not so if they had a zero point, or more bits.
        return np.asarray(given) if fit and np.abs(exact - codes).max() < 0.01 else None  # Nor if they had groups.

    def requantised(self, part: Graph) -> list[Origin]:
        given = (node for node in part.nodes() if has_fixed_weights(node) and "steps" in node.inputs[1].attrs)
        return [conv.origin for conv in given if self.kept_scales(conv) is None]

    def weight_scales(self, conv: Node) -> Array:
        weights, scheme = self.weights[conv.inputs[1]], self.schemes(conv.origin)
        dtype = self.weight_type(conv)
        if (kept := self.kept_scales(conv)) is not None:
            return kept
        factor = scheme.weight_step * self.coarsening.get(conv.inputs[1], 1.0)
        scales = weights.scales_for(HIGHEST[dtype], scheme.per_channel) * factor
        is_searched = (
            scheme.per_channel and dtype is not DType.INT16 and conv not in self.precisions.wide_range.filter_banks
        )
        return weights.search_scales(scales, HIGHEST[dtype]) if is_searched else scales

    def rounded_weights(self, conv: Node, scales: Array) -> Rounded:
        """GPTQ would give a filter bank's zeros values, and so let loud bands into quiet ones."""
        weights, dtype = self.weights[conv.inputs[1]], self.weight_type(conv)
        is_plain = conv in self.precisions.wide_range.filter_banks
        return weights.round_plainly(scales, dtype) if is_plain else weights.round(scales, dtype)

    def weight_noise(self, conv: Node, scales: Array) -> float:
        return float((self.weights[conv.inputs[1]].unit_noise() * scales**2 * self.gains[conv]).sum())

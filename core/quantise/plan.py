"""Everything that is decided before a graph becomes integers: widths, grids and the steps of weights."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ..ir.dtypes import Array, DType
from ..ir.graph import Node, runs_on_cpu
from ..optimise.algebra import has_fixed_weights
from ..targets import Target
from . import grids, widths
from .calibration import Calibrated
from .given import grid_of_constant
from .grids import EVERYTHING, Grid
from .scheme import Schemes
from .windows import find_windows, only_selects, positive_factor

_ALIKE = 1.5  # Grids whose steps differ by less than this may as well be one.


class Plan:
    def __init__(self, calibrated: Calibrated, schemes: Schemes, target: Target) -> None:
        self.graph, self.statistics, self.weights = calibrated.graph, calibrated.statistics, calibrated.weights
        self.gains, self.schemes = calibrated.gains, schemes
        self.users, self._outputs = self.graph.users(), set(self.graph.outputs)
        self.widths = widths.assign(self.graph, schemes, target)
        self.windows = find_windows(self.graph, self.statistics, self.widths)
        self.forced: dict[Node, Grid] = {}  # Grids that must be met exactly.
        self._grids: dict[tuple[Node, DType], Grid] = {}
        self.coarsening: dict[Node, float] = {}  # For a weight, how much larger its step is than it could be.
        self._tie_state(calibrated.state_count)
        self._tie_reused_layers()
        for node in reversed([*self.graph.inputs, *self.graph.nodes()]):
            if node.dtype.is_float and not node.is_constant and (grid := self._adopted(node)):
                self._grids.setdefault((node, grid.dtype), grid)

    def grid(self, node: Node, dtype: DType | None = None) -> Grid:
        """The best grid for a tensor, in the type that it is held in or in another."""
        key = node, dtype or self.widths.holds[node]
        if key not in self._grids:
            seen, window = self.statistics[node], self.windows.get(node, EVERYTHING)
            if node.is_constant:
                low, high = np.clip([seen.low, seen.high], *window)
                self._grids[key] = grid_of_constant(*key) or Grid.spanning(low, high, key[1])
            else:
                self._grids[key] = grids.choose(seen, window, key[1])
        return self._grids[key]

    def is_private(self, node: Node) -> bool:
        """Whether one operator alone reads a tensor."""
        return len(self.users[node]) == 1 and node not in self._outputs

    def _tie(self, nodes: Sequence[Node], dtype: DType) -> Grid:
        pooled = self.statistics[nodes[0]]
        for node in nodes[1:]:
            pooled = pooled.merged(self.statistics[node])
        lows, highs = zip(*(self.windows.get(node, EVERYTHING) for node in nodes), strict=True)
        return grids.choose(pooled, (min(lows), max(highs)), dtype)

    def _tie_state(self, count: int) -> None:
        """State keeps its codes from one call to the next. Buffers that are copied into each other share a grid."""
        groups: list[list[Node]] = []
        for ends in zip(self.graph.inputs[::-1][:count], self.graph.outputs[::-1], strict=False):
            if ends[0].dtype.is_float:
                joined = [group for group in groups if any(end in group for end in ends)]
                groups = [group for group in groups if group not in joined]
                groups.append(list(dict.fromkeys([*ends, *(end for group in joined for end in group)])))
        for group in groups:
            dtype = max((self.widths.ports[end] for end in group), key=lambda dtype: dtype.bits)
            grid = self._tie(group, dtype)
            for end in group:
                self.forced[end] = self._grids[end, dtype] = grid
                self.widths.ports[end] = dtype
                if end in self.graph.inputs:
                    self.widths.holds[end] = dtype

    def _tie_reused_layers(self) -> None:
        """Uses of a layer with the same scales share one copy of its biases and multipliers in flash."""
        uses = defaultdict(list)
        for node in filter(has_fixed_weights, self.graph.nodes()):
            if self.weights[node.inputs[1]].given_scales is None:
                uses[node.inputs[1]].append(node)
        for convs in (convs for convs in uses.values() if len(convs) > 1):
            inputs = [conv.inputs[0] for conv in convs]
            for nodes, dtype in ((inputs, self.widths.reads[convs[0]]), (convs, self.widths.holds[convs[0]])):
                shared = self._tie(nodes, dtype)
                for node in nodes:
                    if node not in self.forced and shared.scale <= 2 * _ALIKE * self.grid(node, dtype).scale:
                        self._grids[node, dtype] = shared

    def _adopted(self, node: Node) -> Grid | None:
        """The grid of a reader that only selects from this tensor, which then needs no rescale."""
        if node.op == "prim.PIN":
            dtype = self.widths.holds[node]
            shift = dtype.limits[0] if node.attrs["high"] > dtype.limits[1] else 0  # Unsigned codes.
            self.forced[node] = Grid(dtype, node.attrs["scale"], int(node.attrs["zero_point"] + shift))
            return self.forced[node]
        dtype = self.widths.holds[node]
        for user in self.users[node]:
            if not user.dtype.is_float or user.op == "tosa.GATHER" or runs_on_cpu(user):
                continue
            if self.is_private(node) and (factor := positive_factor(user)):
                theirs = self.grid(user, dtype)
                return Grid(dtype, theirs.scale / factor, theirs.zero_point)
            if self.is_private(node) and only_selects(user):
                return self.grid(user, dtype)
            if user.op == "tosa.CONCAT" and self.is_as_good(self.grid(user, dtype), self._own(node)):
                return self.grid(user, dtype)
        return None

    def _own(self, node: Node) -> Grid:
        return grids.choose(self.statistics[node], self.windows.get(node, EVERYTHING), self.widths.holds[node])

    @staticmethod
    def is_as_good(grid: Grid, wanted: Grid) -> bool:
        low, high = wanted.span
        reaches = grid.covers(Grid.spanning(0.97 * low, 0.97 * high, wanted.dtype))
        return grid.dtype is wanted.dtype and reaches and grid.scale <= _ALIKE * wanted.scale

    def rounding_noise(self, node: Node, grid: Grid) -> float:
        """The share of noise in the outputs that comes from putting a tensor on a grid."""
        error = grids.mean_square_error(self.statistics[node], self.windows.get(node, EVERYTHING), grid)
        return error * float(self.gains[node].sum())

    def weight_scales(self, conv: Node) -> Array:
        weights, scheme = self.weights[conv.inputs[1]], self.schemes(conv.origin)
        if (given := weights.given_scales) is not None:
            low, high = scheme.weights.limits
            codes = np.rint(weights.matrix / np.maximum(given, 1e-30)[:, None].astype(np.float32))
            if low <= codes.min() and codes.max() <= high:  # Not so if they had a zero point, or more bits.
                return np.asarray(given)
        finest = weights.scales_for(int(scheme.weights.limits[1]), scheme.per_channel)
        scales = finest * self.coarsening.get(conv.inputs[1], 1.0)
        return weights.luckiest(scales, int(scheme.weights.limits[1])) if scheme.per_channel else scales

    def weight_noise(self, conv: Node, scales: Array) -> float:
        return float((self.weights[conv.inputs[1]].unit_noise() * scales**2 * self.gains[conv]).sum())

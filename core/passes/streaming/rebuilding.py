"""The graph of one call. Every column gets the arithmetic that it had in the window, so no bit changes."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ...errors import ArmpipeError
from ...ir.dtypes import Array
from ...ir.graph import INPUT, Graph, Node, Origin
from ..interpret import evaluate_arrays
from ..lower.context import PassContext
from .demand import Demand, cheapest, is_stored, macs_of
from .timing import WINDOWS, timings

_BUSY = 0.4  # The share of an NPU's multipliers that small layers keep at work, while it copies an element a cycle.
_FEWEST_MACS = 4  # In the time that a CPU copies an element.


@dataclass(frozen=True)
class StreamingGraph:
    graph: Graph  # Each history follows the window's own inputs, and again its outputs.
    histories: list[Array]  # Their first values, which are those after a long silence.
    share: float  # Of the window's multiplications.
    padded: Origin | None  # The first layer that pads along time, and so has its edges computed in every call.


def as_stream(graph: Graph, source: Node, axis: int, hop: int, silence: int, context: PassContext) -> StreamingGraph:
    """`source` is the input that moves by `hop` steps along an axis, and `silence` is its code for zero."""
    moving = timings(graph, source, axis)
    unit = math.lcm(*(each.shift.denominator for each in moving.values()))
    if hop % unit:
        at = next(node.origin for node, each in moving.items() if (each.shift * hop).denominator > 1)
        hops = [str(each) for each in range(unit, source.shape[axis], unit)]
        listed = (
            f"give {', '.join(hops[:4])}{' and so on' * (len(hops) > 4)}" if hops else "no hop within the window does"
        )
        raise ArmpipeError(f"--hop must be a multiple of the model's strides, and {hop} fails at {at}; {listed}")
    demand = cheapest(graph, moving, hop, max(context.target.macs * _BUSY, _FEWEST_MACS))
    quiet = [np.full((1, *x.shape), silence * (x is source), x.dtype.numpy) for x in graph.inputs]
    values = evaluate_arrays(Graph(graph.inputs, list(demand.histories)), quiet)
    firsts = [
        x[0].take(own, moving[node].axis) for x, (node, own) in zip(values, demand.histories.items(), strict=True)
    ]
    edges = (
        node.origin
        for node, each in moving.items()
        if (read := each.reach.of(range(node.shape[each.axis]))) and node.op in (*WINDOWS, "tosa.PAD")
        if read.start < 0 or read.stop > node.inputs[0].shape[each.axis]
    )
    share = demand.macs / max(sum(map(macs_of, graph.nodes())), 1)
    return StreamingGraph(_Rebuilder(demand, source, hop, context).run(graph), firsts, share, next(edges, None))


class _Rebuilder:
    def __init__(self, demand: Demand, source: Node, hop: int, context: PassContext) -> None:
        self.demand, self.timings, self.source, self.hop, self.context = demand, demand.timings, source, hop, context
        self.new: dict[Node, Node] = {}
        self.pieces: dict[Node, list[tuple[range, Node]]] = {}  # Of the tensors that are stored.
        self.known: dict[tuple[Node, range], Node] = {}

    def run(self, graph: Graph) -> Graph:
        states = {node: self._port(node, len(history)) for node, history in self.demand.histories.items()}
        frames, length = self._port(self.source, self.hop), self.source.shape[self.timings[self.source].axis]
        for node in (*graph.inputs, *graph.nodes()):
            if node not in self.timings:
                self.new[node] = replace(node, inputs=tuple(map(self._whole, node.inputs)))
            elif is_stored(node):
                runs = self.demand.computed[node] if node.inputs else ()
                pieces = [(run, self._computed(node, run)) for run in runs]
                pieces += [(range(length - self.hop, length), frames)] * (node is self.source)
                pieces += [(self.demand.histories[node], states[node])] if node in states else []
                self.pieces[node] = sorted(pieces, key=lambda piece: piece[0].start)
        outputs, later = list(map(self._whole, graph.outputs)), []
        for node, history in self.demand.histories.items():
            shift = int(self.timings[node].shift * self.hop)
            later.append(self._kept(node, range(history.start + shift, history.stop + shift)))
        inputs = [frames if node is self.source else self.new[node] for node in graph.inputs]
        return Graph([*inputs, *states.values()], [*outputs, *later])

    def _kept(self, node: Node, wanted: range) -> Node:
        """From a reader's input, if one holds them. The layer before then has one reader, and writes that in place."""
        b, axis = self.context.builder(node.origin), self.timings[node].axis
        is_one_piece = any(own == wanted for own, _ in self.pieces[node])
        for (other, own), joined in self.known.items():
            if (
                other is node
                and joined.op == "tosa.CONCAT"
                and wanted[0] in own
                and wanted[-1] in own
                and not is_one_piece
            ):
                return b.slice(b.op("IDENTITY", joined), axis, wanted.start - own.start, wanted.stop - own.start)
        return self._columns(node, wanted)

    def _shape(self, node: Node, columns: int) -> tuple[int, ...]:
        axis = self.timings[node].axis
        return *node.shape[:axis], columns, *node.shape[axis + 1 :]

    def _port(self, node: Node, columns: int) -> Node:
        return Node(INPUT, (), self._shape(node, columns), node.dtype, origin=node.origin)

    def _whole(self, node: Node) -> Node:
        return self.new.get(node) or self._columns(node, range(node.shape[self.timings[node].axis]))

    def _columns(self, node: Node, wanted: range) -> Node:
        if (node, wanted) not in self.known:
            b, axis = self.context.builder(node.origin), self.timings[node].axis
            parts = [
                b.slice(piece, axis, max(wanted.start - own.start, 0), wanted.stop - own.start)
                for own, piece in self.pieces.get(node, ())
                if own.start < wanted.stop and wanted.start < own.stop
            ]
            self.known[node, wanted] = b.concat(parts, axis) if is_stored(node) else self._computed(node, wanted)
        return self.known[node, wanted]

    def _computed(self, node: Node, wanted: range) -> Node:
        b, timing, attrs = self.context.builder(node.origin), self.timings[node], dict(node.attrs)
        x, axis, shape = (
            next(filter(self.timings.__contains__, node.inputs)),
            timing.axis,
            self._shape(node, len(wanted)),
        )
        read = timing.reach.of(wanted)
        inside = range(max(read.start, 0), min(read.stop, x.shape[self.timings[x].axis]))
        padding = inside.start - read.start, read.stop - inside.stop
        if not inside:  # Padding alone.
            if node.op == "tosa.PAD":
                return b.full(shape, attrs["value"], node.dtype)
            blank = b.full(self._shape(x, len(read)), attrs.get("input_zp", 0), x.dtype)
            padding, operands = (0, 0), [blank, *(self.new[each] for each in node.inputs[1:])]
        else:
            operands = [self.new.get(each) or self._columns(each, inside) for each in node.inputs]
        if node.op == "tosa.RESHAPE":
            repeats = timing.reach.repeats
            columns = b.reshape(operands[0], self._shape(node, -1))
            return b.slice(columns, axis, wanted.start % repeats, wanted.start % repeats + len(wanted))
        if node.op == "tosa.SLICE":
            return b.crop(operands[0], (*attrs["start"][:axis], 0, *attrs["start"][axis + 1 :]), shape)
        if node.op == "tosa.PAD":
            return b.pad(
                operands[0], [*attrs["padding"][:axis], padding, *attrs["padding"][axis + 1 :]], attrs["value"]
            )
        if node.op in WINDOWS and axis:
            attrs["pad"] = (*attrs["pad"][: 2 * axis - 2], *padding, *attrs["pad"][2 * axis :])
            if len(wanted) == 1:
                attrs["stride"] = (*attrs["stride"][: axis - 1], 1, *attrs["stride"][axis:])
        return Node(node.op, tuple(operands), shape, node.dtype, attrs, node.origin)

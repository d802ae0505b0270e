"""LSTM, GRU and plain recurrent layers, unrolled"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from armpipe import api

CHUNK, U55_CHUNK = 8, 4  # Steps. More would save few fetches, and hold all their gates in RAM: on a U55, in SRAM.
MOST_STEPS = 4096  # Over all layers and directions. Each becomes a dozen operators.

State = list[api.Node]


@dataclass
class RecurrentLayer:
    """One direction of one layer."""

    input_weight: api.Node
    hidden_weight: api.Node
    input_bias: api.Node | None = None
    hidden_bias: api.Node | None = None
    projection: api.Node | None = None


Cell = Callable[[api.Builder, RecurrentLayer, api.Node, State], State]


def lstm(b: api.Builder, layer: RecurrentLayer, driven: api.Node, state: State) -> State:
    hidden, memory = state
    size = memory.shape[-1]
    gates = b.add(driven, b.linear(hidden, layer.hidden_weight, layer.hidden_bias))
    opened = b.op("SIGMOID", gates)
    enter, keep, half, show = (b.slice(opened, -1, i * size, (i + 1) * size) for i in range(4))
    if b.target.quantised:
        fresh = b.mul(b.mul(enter, b.sub(half, 0.5)), 2.0)
    else:
        fresh = b.mul(enter, b.op("TANH", b.slice(gates, -1, 2 * size, 3 * size)))
    memory = b.precise(fresh if memory.scalar == 0 else b.add(b.mul(keep, memory), fresh))
    hidden = b.mul(show, b.op("TANH", memory))
    return [b.linear(hidden, layer.projection) if layer.projection else hidden, memory]


def gru(b: api.Builder, layer: RecurrentLayer, driven: api.Node, state: State) -> State:
    (hidden,), size = state, state[0].shape[-1]
    recalled = b.linear(hidden, layer.hidden_weight, layer.hidden_bias)
    valves = b.op("SIGMOID", b.add(b.slice(driven, -1, 0, 2 * size), b.slice(recalled, -1, 0, 2 * size)))
    reset, keep = b.slice(valves, -1, 0, size), b.slice(valves, -1, size)
    fresh = b.op("TANH", b.add(b.slice(driven, -1, 2 * size), b.mul(reset, b.slice(recalled, -1, 2 * size))))
    return [b.add(fresh, b.mul(keep, b.sub(hidden, fresh)))]


def rnn(b: api.Builder, layer: RecurrentLayer, driven: api.Node, state: State, *, relu: bool) -> State:
    total = b.add(driven, b.linear(state[0], layer.hidden_weight, layer.hidden_bias))
    return [b.clamp(total, 0) if relu else b.op("TANH", total)]


def layer_of(b: api.Builder, cell: Cell, parameters: list[api.Node | None]) -> RecurrentLayer:
    """A quantised LSTM has one table for its four gates: tanh(x) = 2 sigmoid(2x) - 1, with the 2 in the weights."""

    def doubled(node: api.Node) -> api.Node:
        factors = np.repeat([1, 1, 2, 1], node.shape[0] // 4)
        return b.mul(node, b.const(factors.reshape(-1, *(1,) * (node.rank - 1))))

    is_changed = cell is lstm and b.target.quantised
    nodes = [doubled(node) if node and is_changed and i < 4 else node for i, node in enumerate(parameters)]
    assert nodes[0] and nodes[1]
    return RecurrentLayer(nodes[0], nodes[1], *nodes[2:])


def lower_sequence(
    b: api.Builder,
    x: api.Node,
    hx: api.Node | State,
    params: list[api.Node],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    *,
    cell: Cell,
) -> State:
    if train and dropout:
        raise api.ArmpipeError("a recurrent layer is in training mode; call model.eval() before torch.export.export")
    directions = 1 + bidirectional
    each = len(params) // (num_layers * directions)
    sequence = b.move_axis(x, int(batch_first), 0)
    steps, batch = sequence.shape[:2]
    if (total := steps * num_layers * directions) > MOST_STEPS:
        raise api.ArmpipeError(
            f"a recurrent layer has {total:,} steps to unroll, and the limit is {MOST_STEPS:,}; "
            "export a few steps, with the state in buffers, and call the model repeatedly"
        )
    finals, together = [], U55_CHUNK if b.target.matches((api.U55,)) else CHUNK
    for depth in range(num_layers):
        outputs = []
        for index in range(depth * directions, (depth + 1) * directions):
            own = params[index * each : (index + 1) * each]
            layer = layer_of(b, cell, [*own] if has_biases else [*own[:2], None, None, *own[2:]])
            state = [
                b.reshape(b.slice(first, 0, index, index + 1), (batch, -1))
                for first in (hx if isinstance(hx, list) else [hx])
            ]
            # The input's share of several steps is one product, so its weights are fetched once for them all.
            driven = [
                b.linear(b.reshape(chunk, (-1, chunk.shape[-1])), layer.input_weight, layer.input_bias)
                for chunk in (b.slice(sequence, 0, first, first + together) for first in range(0, steps, together))
            ]
            hidden = {}
            for step in range(steps)[:: -1 if index % directions else 1]:
                row = step % together * batch
                state = cell(b, layer, b.slice(driven[step // together], 0, row, row + batch), state)
                hidden[step] = b.reshape(state[0], (1, batch, -1))
            outputs.append(b.concat([hidden[step] for step in range(steps)], 0))
            finals.append([b.reshape(part, (1, batch, -1)) for part in state])
        sequence = b.concat(outputs, -1)
    return [b.move_axis(sequence, 0, int(batch_first)), *(b.concat(parts, 0) for parts in zip(*finals, strict=True))]


def lower_step(
    b: api.Builder,
    x: api.Node,
    hx: api.Node | State,
    w_ih: api.Node,
    w_hh: api.Node,
    b_ih: api.Node | None,
    b_hh: api.Node | None,
    *,
    cell: Cell,
) -> api.Node | State:
    layer = layer_of(b, cell, [w_ih, w_hh, b_ih, b_hh])
    state = cell(b, layer, b.linear(x, layer.input_weight, layer.input_bias), hx if isinstance(hx, list) else [hx])
    if isinstance(hx, list):
        return state
    return b.precise(state[0]) if cell is gru else state[0]  # A cell may be run without end, and its rounding adds up.


@api.hookimpl
def armpipe_visitors() -> list[api.Visitor]:
    cells: dict[str, Cell] = {
        "lstm": lstm,
        "gru": gru,
        "rnn_tanh": partial(rnn, relu=False),
        "rnn_relu": partial(rnn, relu=True),
    }
    return [
        api.Visitor(f"aten.{name}{suffix}", partial(lower, cell=cell), types=api.FLOATS)
        for name, cell in cells.items()
        for suffix, lower in ((".input", lower_sequence), ("_cell", lower_step))
    ]

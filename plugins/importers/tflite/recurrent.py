"""Layers that keep state in variable tensors. After its output, each gives the next values of those."""

from collections.abc import Callable
from typing import Any

from armpipe import api
from armpipe.api import Aten, Node

from .operators import activated


def lstm(
    g: Aten,
    x: Node,
    *inputs: Any,
    fused_activation_function: int,
    time_major: bool = False,
    cell_clip: float = 0,
    proj_clip: float = 0,
) -> list[Node]:
    """The gates come in the order input, forget, cell, output."""
    weights, recurrent, peepholes, biases = inputs[:4], inputs[4:8], inputs[8:11], inputs[11:15]
    (projection, projection_bias, hidden, memory), norms = inputs[15:19], inputs[19:]
    if any(peepholes) or any(norms) or not all(weights):
        raise api.ArmpipeError("it has peepholes, layer norms or coupled gates; convert the layer with unroll=True")
    weight, feedback, bias = g.cat(weights, 0), g.cat(recurrent, 0), g.cat(biases, 0)
    outputs = []
    for driven in g.call("unbind", g.linear(x, weight, bias), 1 - time_major):
        enter, keep, fresh, show = g.call("chunk", g.add(driven, g.linear(hidden, feedback)), 4, -1)
        fresh = g.mul(g.sigmoid(enter), activated(g, fresh, fused_activation_function))
        memory = g.add(g.mul(g.sigmoid(keep), memory), fresh)
        memory = g.hardtanh(memory, -cell_clip, cell_clip) if cell_clip > 0 else memory
        hidden = g.mul(g.sigmoid(show), activated(g, memory, fused_activation_function))
        if projection:
            hidden = g.linear(hidden, projection, projection_bias)
            hidden = g.hardtanh(hidden, -proj_clip, proj_clip) if proj_clip > 0 else hidden
        outputs.append(hidden)
    return [g.stack(outputs, 1 - time_major), hidden, memory]


def rnn(g: Aten, x: Node, *inputs: Node, fused_activation_function: int, time_major: bool = False) -> list[Node]:
    (weight, feedback, bias, hidden), outputs = inputs, []
    for driven in g.call("unbind", g.linear(x, weight, bias), 1 - time_major):
        outputs.append(hidden := activated(g, g.add(driven, g.linear(hidden, feedback)), fused_activation_function))
    return [g.stack(outputs, 1 - time_major), hidden]


def svdf(
    g: Aten,
    x: Node,
    features: Node,
    times: Node,
    bias: Node | None,
    kept: Node,
    *,
    rank: int,
    fused_activation_function: int,
) -> list[Node]:
    """Each filter keeps its last few features, and weighs them over time."""
    history = g.slice(g.reshape(kept, [x.shape[0], *times.shape]), 2, 1)
    history = g.cat([history, g.unsqueeze(g.linear(x, features), 2)], 2)
    sums = g.sum(g.reshape(g.mul(history, times), [x.shape[0], -1, rank * times.shape[1]]), [2])
    return [
        activated(g, g.add(sums, bias) if bias else sums, fused_activation_function),
        g.reshape(history, kept.shape),
    ]


TABLE: dict[str, Callable[..., Any]] = {
    "SVDF": svdf,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": lstm,
    "UNIDIRECTIONAL_SEQUENCE_RNN": rnn,
}

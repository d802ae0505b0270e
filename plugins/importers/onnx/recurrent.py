"""LSTM, GRU and plain recurrent layers: as PyTorch's where it has that form, and otherwise step by step."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from armpipe import api
from armpipe.api import Aten, Node

from . import elementwise
from .shared import Table, numbers

Activation = Callable[[Node], Node]

_TORCH_ORDER = {"lstm": (0, 2, 3, 1), "gru": (1, 0, 2), "rnn_tanh": (0,)}  # Of ONNX's gates.
_USUAL = {"lstm": ["Sigmoid", "Tanh", "Tanh"], "gru": ["Sigmoid", "Tanh"], "rnn_tanh": ["Tanh"]}
_PARAMETERS = {"LeakyRelu": ["alpha"], "ThresholdedRelu": ["alpha"], "Elu": ["alpha"], "HardSigmoid": ["alpha", "beta"]}


@dataclass(frozen=True)
class Direction:
    """Its weights and biases are for the input, then for the hidden state."""

    g: Aten
    weights: Sequence[Node]
    biases: Sequence[Node]
    activations: Sequence[Activation]
    peepholes: Node | None
    linear_before_reset: bool

    def lstm(self, driven: Node, hidden: Node, memory: Node) -> list[Node]:
        g, (valve, squash, reveal) = self.g, self.activations
        enter, show, keep, fresh = g.call(
            "chunk", g.add(driven, g.linear(hidden, self.weights[1], self.biases[1])), 4, -1
        )
        peeps = g.call("chunk", self.peepholes, 3) if self.peepholes else None
        if peeps:
            enter, keep = g.addcmul(enter, peeps[0], memory), g.addcmul(keep, peeps[2], memory)
        memory = g.add(g.mul(valve(keep), memory), g.mul(valve(enter), squash(fresh)))
        return [g.mul(valve(g.addcmul(show, peeps[1], memory) if peeps else show), reveal(memory)), memory]

    def gru(self, driven: Node, hidden: Node) -> list[Node]:
        g, (valve, squash), sizes = self.g, self.activations, [2 * hidden.shape[-1], hidden.shape[-1]]
        weights, biases = (g.call("split_with_sizes", x, sizes) for x in (self.weights[1], self.biases[1]))
        valves, fresh = g.call("split_with_sizes", driven, sizes, -1)
        keep, reset = g.call("chunk", valve(g.add(valves, g.linear(hidden, weights[0], biases[0]))), 2, -1)
        if self.linear_before_reset:
            recalled = g.mul(reset, g.linear(hidden, weights[1], biases[1]))
        else:
            recalled = g.linear(g.mul(reset, hidden), weights[1], biases[1])
        fresh = squash(g.add(fresh, recalled))
        return [g.add(fresh, g.mul(keep, g.sub(hidden, fresh)))]

    def rnn_tanh(self, driven: Node, hidden: Node) -> list[Node]:
        return [self.activations[0](self.g.add(driven, self.g.linear(hidden, self.weights[1], self.biases[1])))]

    def unrolled(self, kind: str, x: Node, state: list[Node]) -> list[Node]:
        outputs = []
        for driven in self.g.call("unbind", self.g.linear(x, self.weights[0], self.biases[0])):
            state = getattr(self, kind)(driven, *state)
            outputs.append(state[0])
        return [self.g.stack(outputs), *state]

    def in_torch_order(self, kind: str) -> list[Node]:
        order = _TORCH_ORDER[kind]
        gates = (self.g.call("chunk", x, len(order)) for x in (*self.weights, *self.biases))
        return [self.g.cat([each[at] for at in order]) for each in gates]


def _activation(g: Aten, name: str, clip: float, given: dict[str, Iterator[float]]) -> Activation:
    known = {key.lower(): key for key in elementwise.TABLE}
    if name.lower() not in known:
        raise api.ArmpipeError(f"its activation {name} cannot be imported")
    name = known[name.lower()]
    own = {key: value for key in _PARAMETERS.get(name, ()) if (value := next(given[key], None)) is not None}
    return lambda x: elementwise.TABLE[name](g, g.hardtanh(x, -clip, clip) if clip else x, **own)


def layer(
    kind: str,
    g: Aten,
    x: Node,
    weight: Node,
    feedback: Node,
    bias: Node | None = None,
    lengths: Node | None = None,
    first_hidden: Node | None = None,
    first_memory: Node | None = None,
    peepholes: Node | None = None,
    *,
    activation_alpha: Any = (),
    activation_beta: Any = (),
    activations: Any = None,
    clip: float = 0,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Node]:
    def time_first(y: Node) -> Node:
        return g.transpose(y, 0, 1) if layout else y

    x, count, size, usual = time_first(x), weight.shape[0], feedback.shape[2], _USUAL[kind]
    if input_forget or (lengths and set(numbers(g, lengths)) != {x.shape[0]}):
        raise api.ArmpipeError("it has coupled gates, or sequences that end early; export it without those")
    api.limits.CALLS.check("it", x.shape[0])
    firsts = [first_hidden, first_memory][: 1 + (kind == "lstm")]
    state = [time_first(y) if y else g.expand(g.const(0, x.dtype), [count, x.shape[1], size]) for y in firsts]
    bias = bias or g.expand(g.const(0, x.dtype), [count, 2 * weight.shape[1]])
    names = (activations or usual * count)[: count * len(usual)]
    given = {"alpha": iter(activation_alpha), "beta": iter(activation_beta)}
    functions = [_activation(g, name, clip, given) for name in names]
    directions = [
        Direction(
            g,
            [g.select(weight, 0, at), g.select(feedback, 0, at)],
            g.call("chunk", g.select(bias, 0, at), 2),
            functions[at * len(usual) : (at + 1) * len(usual)],
            peepholes and g.select(peepholes, 0, at),
            bool(linear_before_reset),
        )
        for at in range(count)
    ]
    x = g.flip(x, [0]) if direction == "reverse" else x
    has_peepholes = peepholes and peepholes.scalar != 0
    if names == usual * count and not (clip or has_peepholes) and (kind != "gru" or linear_before_reset):
        parameters = [each for own in directions for each in own.in_torch_order(kind)]
        settings = True, 1, 0.0, False, count == 2, False
        y, *finals = g.call(f"aten.{kind}.input", x, state if kind == "lstm" else state[0], parameters, *settings)
        y = g.transpose(g.reshape(y, [*x.shape[:2], count, size]), 1, 2)
    else:
        results = []
        for at, own in enumerate(directions):
            sequence, *last = own.unrolled(kind, g.flip(x, [0]) if at else x, [g.select(each, 0, at) for each in state])
            results.append([g.flip(sequence, [0]) if at else sequence, *last])
        y, *finals = (g.stack(column, int(not at)) for at, column in enumerate(zip(*results, strict=True)))
    y = g.flip(y, [0]) if direction == "reverse" else y
    return [g.permute(y, [2, 0, 1, 3]) if layout else y, *map(time_first, finals)]


TABLE: Table = {"GRU": partial(layer, "gru"), "LSTM": partial(layer, "lstm"), "RNN": partial(layer, "rnn_tanh")}

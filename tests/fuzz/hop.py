"""A random network over a window of time. Its stream must give the bits of its windowed build."""

import random

import numpy as np
import torch
from torch import nn

from helpers import compiled, normal

from .checks import Fault, Outcome

_ELEMENTWISE = ("nn.ReLU()", "nn.Tanh()", "nn.GELU()", "nn.Hardswish()", "nn.Sigmoid()")
_ENDS = ("nn.Flatten()", "nn.AdaptiveAvgPool1d(1)", "nn.AdaptiveMaxPool1d(1)", "nn.Softmax(1)", "nn.Softmax(2)")


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def network(seed):
    """A script that sets `layers`, the `shape` of their input, and a `hop` that their strides allow."""
    draw = random.Random(f"hop {seed}")
    channels, steps = draw.randint(1, 12), draw.randint(30, 90)
    shape, hop, layers = (1, channels, steps), 1, []
    for _ in range(draw.randint(1, 5)):
        kernel, gap, stride = draw.randint(1, 5), draw.choice((1, 1, 2, 3)), draw.choice((1, 1, 1, 2, 3))
        kind, pad = draw.choice(("conv", "conv", "depthwise", "pool", "residual")), draw.randint(0, kernel // 2)
        reach = (kernel - 1) * (1 if kind == "pool" else gap)
        if steps - reach < 4 * stride or hop * stride > 6:
            continue
        if kind == "residual":
            before = draw.choice((reach, reach // 2))
            conv = f"nn.Conv1d({channels}, {channels}, {kernel}, dilation={gap})"
            layers.append(f"Residual(nn.ZeroPad1d(({before}, {reach - before})), {conv})")
            continue
        if kind == "pool":
            layers.append(f"nn.{draw.choice(('Max', 'Avg'))}Pool1d({kernel}, {stride}, {pad})")
        else:
            wide, groups = (channels, channels) if kind == "depthwise" else (draw.randint(1, 20), 1)
            layers.append(f"nn.Conv1d({channels}, {wide}, {kernel}, {stride}, {pad}, {gap}, {groups})")
            channels = wide
        layers += draw.sample(_ELEMENTWISE, draw.randint(0, 1))
        steps, hop = (steps + 2 * pad - reach - 1) // stride + 1, hop * stride
    layers += [f"nn.Conv1d({channels}, 8, 2)", *draw.sample(_ENDS, draw.randint(0, 1))]
    return f"layers = [{', '.join(layers)}]\nshape, hop = {shape}, {hop * draw.randint(1, 2)}"


def check_hop(script, target, as_c=False, **options):
    torch.manual_seed(0)
    exec(script, names := {"nn": nn, "Residual": Residual})
    model, shape, hop = nn.Sequential(*names["layers"]), names["shape"], names["hop"]
    x, calls = normal(*shape, samples=8), -(-shape[2] // hop)
    stream, whole = (compiled(model, x, target=target, hop=each, **options) for each in (f"2:{hop}", None))
    signal = torch.randn(*shape[:2], (calls + 2) * hop)
    (answers,) = stream.run(torch.stack(signal.split(hop, 2)), stream=True)
    windows = torch.stack([signal.narrow(2, at * hop - shape[2], shape[2]) for at in range(calls, calls + 3)])
    if not np.array_equal(answers[-3:], whole.run(windows)[0]):
        raise Fault("the hop", "its codes differ from the windowed build's")
    return Outcome(stream, False, False, "with a hop")

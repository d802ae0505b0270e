"""Models with state and with awkward inputs and outputs, which the tests of builds and of formats share."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch import nn

from armpipe.extension.registry import Registry


@contextmanager
def left_to_the_cpu(*prefixes):
    """Hide the plugins' records for some operators, so that a test has CPU work however much they can lower."""
    find = Registry.find

    def hiding(self, kind, op, target):
        return [] if op.startswith(prefixes) else find(self, kind, op, target)

    with mock.patch.object(Registry, "find", hiding):
        yield


class Gru(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(8, 16, batch_first=True), nn.Linear(16, 4)
        self.register_buffer("hidden", torch.zeros(1, 1, 16))

    def forward(self, x):
        y, hidden = self.gru(x, self.hidden)
        self.hidden.copy_(hidden)
        return self.head(y)


class History(nn.Module):
    """A causal convolution, a delay of two samples that starts from a ramp, and a counter."""

    def __init__(self, after=lambda y: y):
        super().__init__()
        self.conv, self.after = nn.Conv1d(4, 6, 3), after
        self.register_buffer("past", torch.zeros(1, 4, 2))
        self.register_buffer("newer", torch.linspace(-1, 1, 4).reshape(1, 4, 1))
        self.register_buffer("older", torch.ones(1, 4, 1))
        self.register_buffer("count", torch.zeros(1, dtype=torch.int32))

    def forward(self, x):
        window, delayed = torch.cat([self.past, x], 2), self.older.clone()
        self.past.copy_(window[..., 1:])
        self.older.copy_(self.newer)
        self.newer.copy_(x)
        self.count.add_(1)
        return self.after(self.conv(window)), delayed, self.count.clone()


class Awkward(nn.Module):
    """An unused input, outputs that are an input, a constant or repeated, and names that are no identifiers."""

    def __init__(self, after=lambda y: y):
        super().__init__()
        self.linear, self.after = nn.Linear(12, 12), after

    def forward(self, int, unused, x):
        y = self.linear(int)
        return {"a */ b": y, "A/B": x, "a b": y, "??/": self.after(y + int), "ones": torch.ones(3)}

"""Channels that are shuffled, padded or dead cost nothing, and give the same results."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from armpipe.passes.legalise import finishing
from armpipe.tosa import reader
from helpers import NPUS, U55, U85, Function, check, compiled, expected, normal, sqnr


def nodes(build, op):
    (partition,) = build.report["partitions"]
    return [node for node in reader.read(build.files[partition["tosa"]]).nodes() if node.op == f"tosa.{op}"]


def on_fresh_data(model, shape, target, db):
    build, fresh = check(model, normal(*shape), target=target, effort=0, db=db), normal(*shape, samples=2) * 0.8
    for want, got in zip(expected(model, fresh), build.run(fresh, stream=True), strict=True):
        assert sqnr(want, got) > db
    return build


def by_transpose(x):
    n, c, h, w = x.shape
    return x.view(n, 2, c // 2, h, w).transpose(1, 2).reshape(n, c, h, w).chunk(2, 1)


def by_permute(x):
    n, c, h, w = x.shape
    return x.reshape(n * c // 2, 2, h * w).permute(1, 0, 2).reshape(2, -1, c // 2, h, w).unbind()


@pytest.mark.parametrize(("target", "halves"), [(U55, by_transpose), (U85, by_permute)])
def test_shuffles_are_folded_into_the_weights(target, halves):
    def model(stem, first, second, third, depthwise, last, x):
        x = stem(x).relu()
        for branch in (first, second, third):
            kept, changed = halves(x)
            x = torch.cat([kept, branch(changed).relu()], 1)
        x = torch.cat(halves(x), 1)
        return last(depthwise(x)), torch.cat(halves(x), 1)

    branches = [nn.Conv2d(16, 16, 3, padding=1) for _ in range(3)]
    layers = nn.Conv2d(4, 32, 1), *branches, nn.Conv2d(32, 32, 3, groups=32), nn.Conv2d(32, 8, 1)
    build = on_fresh_data(Function(model, *layers), (1, 4, 6, 5), target, 25)
    assert len(nodes(build, "TRANSPOSE")) == 3  # One for each port.


@pytest.mark.parametrize(("target", "padding"), [(U55, (0, 8)), (U85, (4, 4))])
def test_a_shortcut_is_not_padded(target, padding):
    def model(first, second, x):
        x = first(x)
        return (F.pad(x, (0, 0, 0, 0, *padding)) + second(x)).relu()

    build = on_fresh_data(Function(model, nn.Conv2d(4, 16, 1), nn.Conv2d(16, 24, 1)), (1, 4, 6, 6), target, 28)
    assert not nodes(build, "PAD")


@pytest.mark.parametrize("activations", ["int8", "int16"])
@pytest.mark.parametrize("target", NPUS)
def test_dead_channels_go_and_no_bit_changes(target, activations, monkeypatch):
    first, depthwise, second = nn.Conv2d(4, 32, 1), nn.Conv2d(32, 32, 3, padding=1, groups=32), nn.Conv2d(32, 24, 1)
    last = nn.Conv2d(24, 8, 3, padding=1)
    with torch.no_grad():
        first.weight[:8], first.bias[:4], first.bias[4:8] = 0, -1, 0.5  # The second four show at the border.
        depthwise.weight[4:8], depthwise.bias[4:8] = 0.1, 0.1
        second.weight[:, 8:12] = 0
        second.weight[:6], second.bias[:3], second.bias[3:6] = 0, -1, 0.5
    model, x = nn.Sequential(first, nn.ReLU(), depthwise, nn.ReLU(), second, nn.ReLU(), last), normal(1, 4, 6, 6)
    build = compiled(model, x, target=target, activations=activations, effort=0)
    assert [conv.shape[3] for conv in nodes(build, "CONV2D")] == [32 - 4 - 4, 24 - 3, 8]
    monkeypatch.setattr(finishing, "without_dead_channels", lambda graph, _: graph)
    whole, fresh = (
        compiled(model, x, target=target, activations=activations, effort=0),
        normal(1, 4, 6, 6, samples=4) * 9,
    )
    np.testing.assert_array_equal(build.run(fresh, stream=True)[0], whole.run(fresh, reference=True)[0])


def test_a_channel_that_only_a_shortcut_reads_is_alive():
    first, second = nn.Conv2d(4, 16, 1), nn.Conv2d(16, 16, 1)
    second.weight.data[:, :8] = 0
    model = Function(lambda f, g, h, x: h((y := f(x)) + g(y)), first, second, nn.Conv2d(16, 4, 1))
    assert nodes(on_fresh_data(model, (1, 4, 3, 3), U55, 28), "CONV2D")[0].shape[3] == 16

"""--hop: a stream gives the bits of the windowed build, for less work."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from armpipe import ArmpipeError, Build
from helpers import FP, U55, U85, Function, compiled, expected, normal, sqnr


def valid():
    layers = nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 25 * 3, 6)), (1, 1, 61, 16), 2, 4


def padded():
    def forward(first, depthwise, second, head, x):
        x = first(x).relu()
        x = x + second(depthwise(x).relu())
        return head(F.avg_pool2d(x, 3, 1, 1).mean((2, 3)))

    layers = (
        nn.Conv2d(1, 64, (10, 4), 2, (5, 1)),
        nn.Conv2d(64, 64, 3, padding=1, groups=64),
        nn.Conv2d(64, 64, 5, padding=2),
    )
    return Function(forward, *layers, nn.Linear(64, 6)), (1, 1, 49, 10), -2, 2


def causal():
    def forward(first, second, third, x):
        x = first(x).mT
        x = x + second(F.pad(x, (4, 0))).tanh()
        return x[..., 6:] + third(x), x[..., -1]

    layers = nn.Linear(8, 48), nn.Conv1d(48, 48, 3, dilation=2), nn.Conv1d(48, 48, 3, dilation=3)
    return Function(forward, *layers), (1, 40, 8), 1, 3


def waveform():
    return (
        nn.Sequential(nn.Conv1d(1, 32, 32, 16), nn.GELU(), nn.Conv1d(32, 32, 5), nn.AdaptiveMaxPool1d(1)),
        (1, 1, 640),
        2,
        32,
    )


def streamed(build, shape, axis, hop, **engine):
    """Its answers to a long signal once a whole window has gone in, and those windows."""
    count = -(-shape[axis] // hop)
    signal = torch.randn(*shape[:axis], (count + 2) * hop, *shape[axis:][1:])
    outputs = build.run(torch.stack(signal.split(hop, axis)), **engine)
    windows = [signal.narrow(axis, calls * hop - shape[axis], shape[axis]) for calls in range(count, count + 3)]
    return [output[-3:] for output in outputs], torch.stack(windows)


@pytest.mark.parametrize(("case", "target"), [(valid, U55), (padded, U85), (causal, U55), (waveform, U85)])
def test_a_stream_gives_the_bits_of_the_window(case, target):
    model, shape, axis, hop = case()
    x = normal(*shape, samples=16)
    build, whole = (compiled(model, x, target=target, effort=0, hop=each) for each in (f"{axis}:{hop}", None))
    actual, windows = streamed(build, shape, axis, hop, stream=True)
    for got, bits, want in zip(actual, whole.run(windows), expected(model, windows), strict=True):
        np.testing.assert_array_equal(got, bits)
        assert sqnr(want, got) > 20
    assert build.report["accuracy"] == whole.report["accuracy"] and build.report["hop"]["share"] < 0.6
    assert ("padded" in build.report["hop"]) == (case in (padded, causal))


@pytest.mark.parametrize("case", [valid, padded, causal, waveform])
def test_a_stream_in_float(case):
    model, shape, axis, hop = case()
    actual, windows = streamed(
        compiled(model, normal(*shape, samples=1), target=FP, hop=f"{axis}:{hop}"), shape, axis, hop
    )
    for got, want in zip(actual, expected(model, windows), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4)


def test_eval_takes_windows_and_firmware_takes_steps(tmp_path):
    model, shape, _, _ = valid()
    x = normal(*shape, samples=8)
    compiled(model, x, target=U85, effort=0, hop="2:4", io_layout="nhwc", emit="c").save(tmp_path)
    build = Build.load(tmp_path)
    assert build.report["inputs"][0]["shape"] == [1, 4, 16, 1] and build.evaluate(x, model=model)["sqnr_db"] > 25


@pytest.mark.parametrize(
    ("hop", "message"),
    [
        ("2:3", r"3 fails at 2 \(aten.max_pool2d.*give 2, 4, 6, 8 and so on"),
        ("1:1", "axis of time"),
        ("8", "as in 1:8"),
    ],
)
def test_a_hop_that_cannot_work_is_refused(hop, message):
    model, shape, _, _ = valid()
    with pytest.raises(ArmpipeError, match=message):
        compiled(model, normal(*shape, samples=2), target=U55, hop=hop)

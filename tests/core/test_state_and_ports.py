import copy

import numpy as np
import pytest
import torch
from streaming import Awkward, Gru, History, left_to_the_cpu

from armpipe.ir.dtypes import DType
from armpipe.ir.ports import Port
from armpipe.runtime.accuracy.sqnr import sqnr
from helpers import FP, INT, NPUS, U55, U85, check, compiled, expected, normal

TARGETS = [*NPUS, INT, FP]


@pytest.fixture(autouse=True)
def without_sort():
    with left_to_the_cpu("aten.sort"):
        yield


def sorted_on_cpu(y):
    return y.sort(1).values


def tracked(model, x, target):
    """The build, and its outputs and PyTorch's for 50 samples in a row that it was not calibrated on."""
    build = compiled(copy.deepcopy(model), x[50:], target=target)
    return build, build.run(x[:50]), expected(copy.deepcopy(model), x[:50])


@pytest.mark.parametrize("target", TARGETS)
def test_a_streaming_gru_tracks_pytorch_for_50_steps(target):
    x = normal(1, 1, 8, samples=250)
    build, (got,), (want,) = tracked(Gru(), x, target)
    assert not build.report["cpu_ops"]
    assert min(sqnr(want, got), sqnr(want[40:], got[40:])) > 30
    (state,), partition = build.report["state"], build.report["partitions"][0]
    for end in (partition["inputs"][-1], partition["outputs"][-1]):
        assert [end[key] for key in ("dtype", "scale", "zero_point")] == [
            state[key] for key in ("dtype", "scale", "zero_point")
        ]
    assert (state["scale"] is None) == (target == FP)
    np.testing.assert_array_equal(build.run(x[:2])[0], got[:2])  # Each run starts afresh.


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("on_cpu", [False, True])
def test_history_delays_and_counters_are_carried(target, on_cpu):
    model = History(sorted_on_cpu) if on_cpu else History()
    build, got, want = tracked(model, normal(1, 4, 1, samples=250), target)
    assert bool(build.report["cpu_ops"]) == on_cpu
    assert [port["model_name"] for port in build.report["state"]] == ["past", "newer", "older", "count"]
    assert min(map(sqnr, want[:2], got[:2])) > 28
    np.testing.assert_array_equal(got[2], want[2])


class Cache(torch.nn.Module):
    """Attention over the last eight keys."""

    def __init__(self):
        super().__init__()
        self.key = torch.nn.Linear(8, 8)
        self.register_buffer("keys", torch.zeros(1, 8, 8), persistent=False)

    def forward(self, x):
        self.keys[:, :-1] = self.keys[:, 1:].clone()
        self.keys[:, -1:] = self.key(x)
        return torch.nn.functional.scaled_dot_product_attention(x, self.keys, self.keys)


@pytest.mark.parametrize("target", NPUS)
def test_a_key_value_cache_is_state(target):
    build, (got,), (want,) = tracked(Cache(), normal(1, 1, 8, samples=250), target)
    assert not build.report["cpu_ops"]
    assert sqnr(want, got) > 25


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("on_cpu", [False, True])
def test_ports_keep_their_order_and_names(target, on_cpu):
    model = Awkward(sorted_on_cpu) if on_cpu else Awkward()
    columns = normal(1, 12), normal(1, 12), 5 * normal(1, 12)
    build = check(model, *columns, target=target, whole=not on_cpu)
    assert [port["model_name"] for port in build.report["inputs"]] == ["int", "unused", "x"]
    assert [port["model_name"] for port in build.report["outputs"]] == ["a */ b", "A/B", "a b", "??/", "ones"]
    by_name = dict(reversed(list(zip(("int", "unused", "x"), columns, strict=True))))
    np.testing.assert_array_equal(build.run(by_name)[1], build.run(columns)[1])


@pytest.mark.parametrize("target", [U55, U85])
def test_an_input_that_the_cpu_reads_too_is_not_quantised(target):
    build = check(lambda x: (x.sigmoid(), sorted_on_cpu(x)), normal(1, 12), target=target, whole=False)
    assert [port["dtype"] for port in build.report["inputs"] + build.report["outputs"]] == [
        "float32",
        "int8",
        "float32",
    ]


def test_a_port_with_axes_speaks_the_models_shape():
    port = Port("x", (1, 4, 5, 3), DType.INT8, 0.5, 3, DType.FP32, axes=(0, 2, 3, 1))
    values = np.arange(60, dtype=np.float32).reshape(1, 3, 4, 5) / 2
    assert port.model_shape == values.shape
    assert port.encode(values)[0, 0, 1].tolist() == [4, 24, 44]
    np.testing.assert_array_equal(Port.from_json(port.to_json()).decode(port.encode(values)), values)


def test_the_state_of_a_half_float_model_keeps_its_codes():
    port, codes = Port("h", (1000,), DType.INT16, 1e-4, 0, DType.BF16), np.arange(30000, 31000, dtype=np.int16)
    np.testing.assert_array_equal(port.encode(port.decode(codes)), codes)

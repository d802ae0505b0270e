"""Models that are easy to compile wrongly with a healthy report, against PyTorch."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import armpipe
from armpipe import ArmpipeError
from armpipe.runtime.accuracy.sqnr import sqnr
from helpers import FP, INT, NPUS, U55, U85, Function, check, compiled, expected, normal


def test_a_tensor_that_is_both_operands_of_a_product():
    f, g = nn.Linear(16, 16), nn.Linear(16, 16)
    f.weight.data *= torch.logspace(-1, 0, 16)[:, None]
    model, unseen = Function(lambda f, g, x: g((y := f(x)) @ y), f, g), normal(16, 16)
    build = compiled(model, normal(16, 16, samples=64), target=U85, effort=0)
    assert sqnr(expected(model, unseen)[0], build.run(unseen)[0]) >= 28


class Pair(nn.Module):
    def forward(self, left, right):
        return left - 2 * right


class Batch(nn.Module):
    def forward(self, batch):
        return batch["left"] - 2 * batch["right"]


def test_arrays_go_to_inputs_by_name(tmp_path):
    left, right = normal(3), normal(3)
    build = armpipe.compile(Pair(), (left[0], right[0]), target=FP)
    np.savez(tmp_path / "x.npz", Right=right, LEFT=left)
    for data in (tmp_path / "x.npz", {"x1": right, "x0": left}):
        np.testing.assert_allclose(build.run(data)[0], Pair()(left, right), atol=1e-6)
    with pytest.raises(ArmpipeError, match=r"\['r', 'l'\], but the model's inputs are \['left', 'right'\]"):
        build.run({"r": right, "l": left})


def test_a_dict_input_may_list_its_keys_in_any_order():
    left, right = normal(3), normal(3)
    build = armpipe.compile(Batch(), ({"left": left[0], "right": right[0]},), target=FP)
    batch, want = {"right": right, "left": left}, Pair()(left, right)
    rows = [{"right": y, "left": x} for x, y in zip(left, right, strict=True)]
    for data in (batch, {"batch": batch}, rows, [(row, 0) for row in rows]):
        np.testing.assert_allclose(build.run(data)[0], want, atol=1e-6)
    for result in (build(rows[0]), build(batch=rows[0])):
        np.testing.assert_allclose(result, want[0], atol=1e-6)


def scores(x):
    return x @ x.mT / 4


MASKS = {  # A model, and its mask from the positions that are padding.
    "key_padding_mask": (lambda a, x, m: a(x, x, x, key_padding_mask=m)[0], lambda pad: pad),
    "sdpa": (lambda a, x, m: F.scaled_dot_product_attention(x, x, x, m[:, None]), lambda pad: ~pad),
    "masked_fill": (lambda a, x, m: scores(x).masked_fill(m[:, None] == 0, -1e9).softmax(-1) @ x, lambda p: 1.0 * ~p),
    "ones": (lambda a, x, m: (scores(x) + (1.0 - m[:, None]) * -1e4).softmax(-1) @ x, lambda pad: (~pad).long()),
    "added": (lambda a, x, m: (scores(x) + m[:, None]).softmax(-1) @ x, lambda pad: pad * -1e9),
    "mean": (lambda a, x, m: (x * m[..., None]).sum(1) / m.sum(1, keepdim=True), lambda pad: (~pad).long()),
}


@pytest.mark.parametrize("kind", MASKS)
def test_a_mask_that_calibration_never_uses(kind):
    forward, mask_of = MASKS[kind]
    model = Function(forward, nn.MultiheadAttention(16, 2, batch_first=True))
    unused = torch.zeros(32, 1, 12, dtype=torch.bool)
    build = compiled(model, normal(1, 12, 16), mask_of(unused), target=U85, effort=0, verify=False)
    assert "taken for a mask" in build.report["notices"][0]
    for padding in (unused, torch.arange(12) >= torch.randint(2, 12, (32, 1, 1)), torch.rand(32, 1, 12) < 0.3):
        data = normal(1, 12, 16)[:8], mask_of(padding)[:8]
        assert sqnr(expected(model, *data)[0], build.run(data)[0]) >= 20


def test_a_mask_beside_a_causal_one_needs_no_made_up_padding():
    def forward(x, mask):
        return F.scaled_dot_product_attention(x, x, x, mask[:, None] & torch.ones(12, 12, dtype=torch.bool).tril())

    x, mask = normal(1, 12, 16), torch.ones(32, 1, 12, dtype=torch.bool)
    build = compiled(forward, x, mask, target=U85, effort=0, verify=False)
    assert not build.report["notices"]
    mask[..., 5:] = False
    assert sqnr(expected(forward, x, mask)[0], build.run((x, mask))[0]) >= 20


@pytest.mark.parametrize("target", NPUS)
def test_integers_against_real_numbers_need_no_scale(target):
    edges = torch.tensor([-math.inf, -2.5, 3.0, math.nan, 70000.5, math.inf])

    def forward(x):
        return x > 2.5, x <= -2.5, x == 3.0, x != 2.5, x.float() < 70000.5, x >= edges, edges > x, x < 1e30

    x = torch.tensor([-70001, -3, -2, 2, 3, 4, 70000, 70001], dtype=torch.int32)[:, None].expand(8, 6).contiguous()
    build = armpipe.compile(Function(forward), (x,), target=target, strict=True, effort=0)
    for got, want in zip(build.run(x, stream=True), forward(x), strict=True):
        np.testing.assert_array_equal(got[0], want)


def test_floats_inside_an_integer_operator_ask_for_data():
    x = torch.ones(4, dtype=torch.int32)
    with pytest.raises(ArmpipeError, match="needs calibration data"):
        armpipe.compile(Function(lambda x: torch.isclose(x, x * 2, atol=1.5)), (x,), target=U55)


@pytest.mark.parametrize(
    ("forward", "layer"),
    [
        (lambda x: x * 100000 * 100000, "mul_1"),
        (lambda x: (x * 2_000_000_000) % 7, "mul"),
        (lambda x: (x * 100_000_000).sum().float(), "sum_1"),
        (lambda x: (x * 1e9).long(), "to"),
    ],
)
def test_int64_past_int32_is_refused_by_layer(forward, layer):
    x = torch.full((8, 4), 9)
    for target, calibration in ((U85, x), (FP, None)):
        with pytest.raises(ArmpipeError, match=rf"^{layer} \(.*gives [\d,]+ on sample 0.*int32"):
            armpipe.compile(Function(forward), (x[0],), target=target, calibration=calibration)


def test_int64_within_int32_is_exact():
    check(lambda x: x * 10000 * 10000, torch.randint(-21, 22, (8, 4)), target=INT)


@pytest.mark.parametrize("target", [*NPUS, INT])
def test_uint8_outputs_take_one_byte(target):
    x = torch.randperm(256).to(torch.uint8).reshape(4, 1, 2, 4, 8)
    forward = lambda x: (255 - x, x, x.to(torch.int16))  # noqa: E731
    report = check(forward, x, target=target, effort=0, io_layout="nhwc").report
    assert [port["dtype"] for port in (*report["inputs"], *report["outputs"])] == ["uint8"] * 3 + ["int16"]


THREADS = """
import ctypes, os, sys
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import armpipe
from armpipe import api

build, x, before = armpipe.Build.load(sys.argv[1]), np.arange(4, dtype=np.int32)[None], os.fstat(1)

def work(index):
    for step in range(10):
        print(f"python {index} {step}\\n", end="", flush=True)
        ctypes.CDLL(None).printf(b"c %d %d\\n", index, step)
        for outputs in (build.run(x), build.run(x, reference=True), api.run_tosa(build.files["partition0.tosa"], [x])):
            assert (outputs[0] == x * 3).all()

with ThreadPoolExecutor(8) as pool:
    list(pool.map(work, range(8)))
assert os.path.samestat(before, os.fstat(1))
"""


def test_threads_leave_standard_output_as_it_was(tmp_path):
    compiled(lambda x: x * 3, torch.ones(1, 4, dtype=torch.int32), target=INT).save(tmp_path)
    done = subprocess.run([sys.executable, "-c", THREADS, tmp_path], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    printed = [f"{by} {index} {step}" for by in ("python", "c") for index in range(8) for step in range(10)]
    assert sorted(done.stdout.splitlines()) == sorted(printed)

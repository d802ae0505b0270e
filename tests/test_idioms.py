"""What users write, in the forms that cost least."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch._higher_order_ops import map as mapped
from torch._higher_order_ops import scan, while_loop
from torch.nn import functional as F

import armpipe
from armpipe import ArmpipeError
from armpipe.tosa import reader
from helpers import FP, NPUS, U55, U85, Function, check, compiled, expected, normal


@pytest.mark.parametrize("target", NPUS)
def test_distances_to_a_bank_are_a_matrix_product(target):
    bank = torch.randn(96, 32) + 3
    for model in (lambda x: torch.cdist(x, bank).amin(1), lambda x: (x[:, None] * (bank - 3)).sum(-1)):
        build = check(model, normal(24, 32) + 3, target=target, effort=0, db=28)
        assert max(node.size for node in reader.read(build.files["partition0.tosa"]).nodes()) <= 96 * 32


def test_pairs_of_two_inputs_in_any_order_of_axes():
    def model(x, y):
        return (x[:, :, :, None] * y[:, :, None]).sum(1), (x[:, :, None] - y[..., None]).square().sum(1)

    check(model, normal(2, 16, 6), normal(2, 16, 5), target=U85, effort=0, db=25)


def test_transposed_convolutions_by_phases():
    shapes = itertools.product((1, 2, 3, 4, 5), (2, 3), (0, 1, 2), (0, 1))
    layers = [
        nn.ConvTranspose3d(4, outputs, (k, 2, k), (s, 1, 2), (p, 0, p // 2), (extra, 0, 0), groups)
        for (k, s, p, extra), (outputs, groups) in zip(
            shapes, itertools.cycle([(2, 1), (4, 2), (20, 1), (4, 4), (6, 1)])
        )
    ]
    model, x = Function(lambda *given: [f(given[-1]) for f in given[:-1]], *layers), normal(1, 4, 4, 2, 3, samples=1)
    for want, got in zip(expected(model, x), compiled(model, x, target=FP).run(x), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.parametrize("target", NPUS)
def test_a_volume_is_upsampled_without_inserted_zeros(target):
    build = check(nn.ConvTranspose3d(16, 4, 4, 2, 1), normal(1, 16, 4, 8, 8), target=target, effort=0)
    assert build.report["ram_bytes"] < 16 * 11 * 19 * 19  # The input with its zeros.


def test_writes_to_slices_store_no_copies_of_the_whole():
    def model(x):
        volume = x.new_zeros(1, 8, 16, 32)
        for shift in range(8):
            volume[:, shift, :, shift:] = x[..., shift:] * x[..., : 32 - shift]
        return volume

    assert check(model, normal(1, 16, 32), target=U55, effort=0, db=25).report["ram_bytes"] < 3 * 8 * 16 * 32


@pytest.mark.parametrize("count", [1, 2])
def test_a_u55_looks_up_a_place_on_a_grid(count):
    x, index = torch.randint(-100, 100, (8, 3, 48 * 48), dtype=torch.int8), torch.randint(48 * 48, (8, 3, count))
    index[0, :2, 0] = torch.tensor([0, 48 * 48 - 1])
    check(lambda x, index: x.gather(1, index), x, index, target=U55, effort=0)


def loops(layer, x):
    def step(state, row):
        state = 0.8 * state + layer(row).tanh()
        return state, state.clone()

    last, states = scan(step, torch.zeros(1, 4), x, reverse=True)
    _, halved = while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y / 2 + i), (torch.tensor(0), last))
    return states, mapped(lambda row, other: row.relu() * other, x, last), halved


def test_loops_of_a_known_count_are_unrolled(tmp_path):
    model, x = Function(loops, nn.Linear(4, 4).requires_grad_(False)), normal(5, 1, 4, samples=1)
    torch.export.save(torch.export.export(model, (x[0],)), tmp_path / "m.pt2")
    with torch.compiler.set_stance("force_eager"):
        wanted = torch.export.load(tmp_path / "m.pt2").module()(x[0])
    for want, got in zip(wanted, armpipe.compile(tmp_path / "m.pt2", target=FP)(x[0]), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-6)


def test_a_loop_that_its_data_end_is_refused():
    with pytest.raises(ArmpipeError, match="ends when its data say so"):
        compiled(lambda x: while_loop(lambda y: y.abs().sum() > 1, lambda y: (y / 2,), (x,)), normal(4), target=FP)


def test_an_argmax_is_not_charged_to_the_resize_before_it():
    build = compiled(lambda x: F.interpolate(x, scale_factor=2).argmax(1), normal(1, 12, 8, 8), target=U55, effort=0)
    cycles = {layer["op"].partition(".")[2][:6]: layer["cycles"] for layer in build.report["layers"]}
    assert cycles["argmax"] > 2 * cycles["upsamp"]


def test_a_long_ranking_goes_to_the_cpu():
    x = torch.stack([torch.linspace(0, 1, 1000)[torch.randperm(1000)] for _ in range(8)])[:, None]
    build = check(lambda x: (x * 2).topk(60).values, x, target=U85, effort=0, whole=False)
    assert build.report["cpu_ops"] == {"aten.topk": 1}


@pytest.mark.parametrize(("value", "is_folded"), [(-torch.inf, True), (0, True), (0.5, False)])
def test_a_maximum_takes_in_padding_that_cannot_win(value, is_folded):
    def model(layer, x):
        return F.max_pool2d(F.pad(layer(x).relu(), (1, 1, 0, 2), value=value), 3, 2)

    build = check(Function(model, nn.Conv2d(4, 8, 1)), normal(1, 4, 8, 8), target=U55, effort=0)
    assert is_folded != any(node.op == "tosa.PAD" for node in reader.read(build.files["partition0.tosa"]).nodes())


def test_an_argmax_over_few_channels_is_taken_over_planes_on_a_u85():
    x = torch.rand(8, 1, 32, 32, 12).argsort(-1).float()
    tuned, plain = (check(lambda x: x.argmax(-1), x, target=U85, effort=effort).report["cycles"] for effort in (1, 0))
    assert tuned < 0.7 * plain


def test_patches_are_read_from_dram_in_long_runs():
    system = {"system_config": "Ethos_U85_SYS_DRAM_Mid", "memory_mode": "Dedicated_Sram_384KB"}
    model, x = nn.Conv2d(3, 16, 16, 16), normal(1, 3, 96, 96, samples=8)
    assert check(model, x, target=U85, **system).report["cycles"] < 4 * x[0].numel()

"""Squares in 32 bits, functions of them by normalisation, and weights in two terms."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from armpipe.ir.dtypes import DType
from armpipe.quantise.calibrate.observers import HistogramObserver
from armpipe.quantise.convert import tables
from armpipe.quantise.qparams import QParams
from armpipe.runtime.accuracy.sqnr import sqnr
from helpers import INT, NPUS, U55, U85, Function, check, expected, normal

WIDE = {"activations": "int16", "effort": 0}


def levels(*shape, decibels=50):
    """Noise whose level falls along the second axis from the end."""
    return normal(*shape) * torch.logspace(0, -decibels / 20, shape[-2])[:, None]


def is_sound(build):
    """The stream needed no repair, and TOSA defines the result for inputs at full scale."""
    ports = build.report["inputs"]
    extremes = [np.random.default_rng(0).choice([-1e9, 0, 1e9], (2, *port["shape"])) for port in ports]
    extremes = [np.concatenate([x, np.full_like(x[:1], -1e9)]).astype(np.float32) for x in extremes]
    results = build.run(extremes)
    if verification := build.report["verification"]:
        np.testing.assert_array_equal(results[0], build.run(extremes, stream=True)[0])
        return verification["repairs"] == []
    return np.isfinite(results[0]).all()


def power(x):
    return x[..., :16] ** 2 + x[..., 16:] ** 2


def bands(x):
    triangles = (1 - (torch.arange(16)[:, None] - 3 * torch.arange(1, 5)).abs() / 3).relu()
    return x @ triangles


FUNCTIONS = {
    "log_of_bands": lambda x: (bands(power(x)) + 1e-9).log(),
    "decibels": lambda x: 10 * bands(power(x).sqrt() ** 2).clamp(min=1e-8).log10(),
    "log_of_magnitudes": lambda x: (bands(power(x).sqrt()) + 1e-6).log(),
    "compressed": lambda x: (power(x) + 1e-9) ** 0.15,
    "frames": lambda x: (F.avg_pool1d(x**2, 16, 8) + 1e-9).log(),
    "mean_power": lambda x: power(x).mean(-1).log(),
    "pairs": lambda x: (x.unflatten(-1, (-1, 2)).square().sum(-1) + 1e-8).log(),
    "weighted": lambda x: (F.pad(power(x) * torch.linspace(0.1, 2, 16), (1, 1)).mT.flip(1) + 1e-8).log(),
    "joined": lambda x: (torch.cat([power(x), torch.maximum(power(x), 3 * x[..., :16] ** 2)], 1) + 1e-8).log(),
    "frame_energy": lambda x: (x.square().sum(-1) + 1e-9).log(),
    "signed": lambda x: x.sign() * x.abs() ** 0.3,
}


@pytest.mark.parametrize("target", NPUS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_quiet_rows_survive_beside_loud_ones(name, target):
    assert is_sound(check(FUNCTIONS[name], levels(1, 8, 32), target=target, db=42, **WIDE))


@pytest.mark.parametrize("target", NPUS)
@pytest.mark.parametrize(
    "ratio",
    [lambda x: x[..., :16] / (power(x) + 1e-9).sqrt(), lambda x: power(x) / (power(x).mean(-1, keepdim=True) + 1e-9)],
    ids=["phase", "share_of_power"],
)
def test_a_ratio_holds_for_loud_rows_and_quiet_ones(ratio, target):
    assert is_sound(check(ratio, levels(1, 8, 32), target=target, db=33, **WIDE))


@pytest.mark.parametrize("target", [INT, f"{INT}+int16"])
def test_plain_tosa_has_the_wide_forms_too(target):
    def quieter(x):
        return FUNCTIONS["log_of_bands"](x * torch.logspace(0, -2.5, 8)[:, None])

    assert is_sound(check(quieter, normal(1, 8, 32), target=target, db=35))


@pytest.mark.parametrize("target", NPUS)
def test_a_norm_in_16_bits_holds_for_an_input_five_times_quieter(target):
    norm, quiet = nn.LayerNorm(64), normal(8, 64, samples=4) / 5
    build = check(norm, normal(8, 64), target=target, db=55, **WIDE)
    assert sqnr(expected(norm, quiet)[0], build.run([quiet], stream=True)[0]) > 50 and is_sound(build)


@pytest.mark.parametrize("target", [U55, U85, f"{INT}+int16"])
def test_weights_in_two_terms_keep_a_loud_tone_out_of_quiet_bands(target):
    angles = 2 * math.pi * torch.outer(torch.arange(1, 17), torch.arange(64)) / 64
    fourier = nn.Conv1d(1, 32, 64, 32, bias=False)
    fourier.weight.data = (torch.cat([angles.cos(), angles.sin()]) * torch.hann_window(64))[:, None]
    model = Function(lambda fourier, x: (power(fourier(x).mT) + 1e-9).log(), fourier)
    x = torch.sin(torch.arange(256) * torch.rand(32, 1, 1, 1)) + 2e-3 * normal(1, 1, 256)
    assert is_sound(check(model, x, target=target, db=33, weights="int16", **WIDE))


@pytest.mark.parametrize("target", [U55, INT])
def test_weights_in_two_terms_serve_int8_activations_and_depthwise_layers(target):
    layer = nn.Conv2d(4, 4, 3, groups=4, padding=1)
    layer.weight.data[:, :, 0, 0] = 100  # It meets zeros alone, and leaves the others no codes of 8 bits.
    x = normal(1, 4, 1, 16)
    assert is_sound(check(layer, x, target=target, db=33, recipe={"operators": {"conv2d": {"weights": "int16"}}}))


@pytest.mark.parametrize("target", NPUS)
def test_a_massive_activation_leaves_a_residual_block_its_other_values(target):
    def block(up, down, norm, x):
        return norm(x + down(F.gelu(up(x))))

    up, down, x = nn.Linear(16, 32), nn.Linear(32, 16), normal(8, 16)
    x[:, :, 0] = 0
    x[:, 0, 0] = 4  # The first token alone sets off one unit, which writes one channel.
    up.weight.data[0], up.weight.data[0, 0], up.bias.data[0] = 0, 50, -8
    down.weight.data[:, 0], down.weight.data[0, 0] = 0, 1
    model = Function(block, up, down, nn.LayerNorm(16))
    assert is_sound(check(model, x, target=target, db=46, weights="int16", **WIDE))


def test_a_logarithm_far_below_one_step_of_16_bits_is_tabled_by_octaves():
    seen, result = HistogramObserver.of(np.geomspace(1e-4, 1e-2, 99)), QParams(DType.INT16, 2.0**-10)
    assert tables.suits_octaves(tables.entries_16(np.log, 1.0, seen, result), np.log, 1.0, seen, result)

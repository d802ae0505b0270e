"""Each way of keeping accuracy, on a model that is poor without it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from armpipe.data.holdout import Data
from armpipe.runtime import selfcheck
from helpers import INT, NPUS, U55, U85, Function, check, compiled, normal


def test_unequal_channels_are_equalised():
    first, second = nn.Conv2d(4, 16, 1, bias=False), nn.Conv2d(16, 16, 3, groups=16, bias=False)
    sizes = torch.logspace(0, -2, 16)[:, None, None, None]
    first.weight.data *= sizes
    second.weight.data /= sizes
    check(nn.Sequential(first, nn.ReLU(), second), normal(1, 4, 8, 8), target=U85, db=27)


def test_an_upper_bound_stays_in_place_when_the_largest_values_are_negative():
    first, second = nn.Conv2d(2, 2, 1, bias=False), nn.Conv2d(2, 2, 1, groups=2, bias=False)
    first.weight.data = torch.tensor([[-20.0, 0], [0, 3]])[..., None, None]
    second.weight.data = torch.tensor([0.1, 1])[:, None, None, None]
    model = Function(lambda first, second, x: second(first(x).clamp(max=4)), first, second)
    check(model, torch.rand(32, 1, 2, 8, 8), target=U85)


def test_rounding_errors_are_made_up_for_where_inputs_are_correlated():
    x = normal(16, 4, samples=64) @ torch.randn(4, 64)
    check(nn.Linear(64, 32), x, target=U85, weights="int4", db=30)  # Plain rounding to 4 bits gives 23 dB.


@pytest.mark.parametrize("target", NPUS)
def test_a_norms_outlying_channel_does_not_drown_the_others(target):
    x = normal(16, 64)
    x[..., 3] += 60
    reader = nn.Linear(64, 512, bias=False)
    reader.weight.data[:, 3] *= 0.02
    check(
        nn.Sequential(nn.LayerNorm(64), reader),
        x,
        target=target,
        recipe={"inputs": {"input": {"activations": "int16"}}},
        db=31,
    )


@pytest.mark.parametrize("target", [*NPUS, INT])
def test_a_norm_holds_for_rows_of_very_different_sizes(target):
    def norm_of_scaled(x):
        return F.rms_norm(x * torch.logspace(0, -2, 16)[:, None], [48])

    check(norm_of_scaled, normal(16, 48), target=target, db=32)


@pytest.mark.parametrize("target", NPUS)
@pytest.mark.parametrize("low", [-torch.inf, torch.finfo(torch.float32).min, -1e4])
def test_a_mask_sets_no_scale_and_still_gives_zeros(target, low):
    mask = torch.zeros(16, 16).masked_fill(torch.ones(16, 16).triu(1).bool(), low)
    x = normal(2, 16, 16)
    build = check(lambda x: (x + mask).softmax(-1), x, target=target, db=33)
    assert not build.run(x)[0][..., mask.numpy() < 0].any()


def test_dead_channels_and_tiny_weights_keep_their_bias():
    layer = nn.Linear(8, 8)
    layer.weight.data[:3] = 0
    layer.weight.data[3:6] *= 1e-12
    check(layer, normal(4, 8), target=U55, db=35)


def test_noise_is_charged_to_the_layer_that_makes_it_and_a_poor_result_warns():
    def cancel(first, second, x):
        y = first(x)
        return second(y - y.flip(0))

    first, second = nn.Linear(8, 8), nn.Linear(8, 8, bias=False)
    first.bias.data += 200
    report = compiled(Function(cancel, first, second), normal(4, 8), target=U85, activations="int8").report
    assert report["accuracy"]["sqnr_db"] < 15
    assert "accuracy is poor" in report["notices"][0] and "Most noise comes from layers.0" in report["notices"][0]


def everything(conv, depthwise, up, norm, x, ids):
    y = F.avg_pool2d(F.hardswish(conv(x)), 3, 2, 1, count_include_pad=False)
    y = up(F.max_pool2d(depthwise(y) + y, 2, 1))
    y = F.interpolate(y, scale_factor=2, mode="bilinear") * y.mean((2, 3), keepdim=True).sigmoid()
    tokens = norm(y.flatten(2).transpose(1, 2)[:, :40])
    mixed = F.scaled_dot_product_attention(tokens, tokens, tokens, is_causal=True)
    return torch.maximum(mixed, tokens.abs()).log_softmax(-1), mixed.argmax(-1), ids * 3 - 1 > 4


@pytest.mark.parametrize(("target", "activations"), [(U55, "int8"), (U85, "int8"), (U85, "int16"), (INT, "int8")])
def test_the_self_check_has_the_reference_models_bits(target, activations, monkeypatch):
    seen, actual = [], selfcheck.SelfCheck.actual
    monkeypatch.setattr(selfcheck.SelfCheck, "actual", lambda *args: seen.append(args[:2]) or actual(*args))
    layers = nn.Conv2d(3, 8, 3, 2), nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=8), nn.ConvTranspose2d(8, 8, 3, 2)
    columns = normal(1, 3, 17, 17), torch.randint(9, (32, 5))
    build = compiled(Function(everything, *layers, nn.LayerNorm(8)), *columns, target=target, activations=activations)
    unseen = [normal(1, 3, 17, 17, samples=4).numpy() * 1.5, columns[1][:4].numpy()]
    ((check, assemblies),) = seen
    check.methods["model"].data = Data(unseen)
    rows = zip(*check.actual(assemblies, {"model": range(4)})["model"], strict=True)
    for ours, fast, theirs in zip(rows, build.run(unseen), build.run(unseen, reference=True), strict=True):
        np.testing.assert_array_equal(np.stack(ours), theirs)
        np.testing.assert_array_equal(fast, theirs)


@pytest.mark.parametrize("target", NPUS)
@pytest.mark.parametrize("offset", [0, 40])
def test_features_in_unlike_units_are_standardised_before_their_layer(target, offset):
    spreads = torch.logspace(0, 2, 8)
    means = offset * spreads.flip(0) / 10
    model = Function(lambda layer, x: layer((x - means) / spreads), nn.Linear(8, 16))
    x, unseen = (normal(1, 8, samples=128) * spreads + means for _ in range(2))
    check(model, x, target=target, recipe={"inputs": {"inputs_0": {"activations": "int16"}}}, unseen=(unseen,), db=34)


def test_unlike_features_that_a_model_joins_need_no_setting():
    def join(layer, x, y):
        return layer(torch.cat([x.tanh(), 500 * y], -1) / torch.tensor([1.0] * 4 + [500.0] * 4))

    check(Function(join, nn.Linear(8, 16)), normal(4, 4), normal(4, 4), target=U55, db=33)


def test_a_pixel_shuffle_does_not_round_again():
    layer, x = nn.Conv2d(4, 12, 3, padding=1), normal(1, 4, 8, 8)
    plain, shuffled = (compiled(nn.Sequential(layer, *more), x, target=U85) for more in ([], [nn.PixelShuffle(2)]))
    np.testing.assert_array_equal(
        F.pixel_shuffle(torch.from_numpy(plain.run(x[:2])[0]), 2), shuffled.run(x[:2], stream=True)[0]
    )

"""Zeros are kept, and --compress spends accuracy as far as its goal allows."""

import tomllib
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from armpipe import ArmpipeError
from armpipe.quantise.compress.regression import refit
from armpipe.report.summary import summary
from armpipe.runtime.accuracy.sqnr import sqnr
from helpers import INT, NPUS, U55, U85, Function, check, compiled, expected, normal


def pruned(layer):
    """2:4 along the input channels."""
    groups = layer.weight.data.movedim(1, -1)
    smallest = groups.abs().unflatten(-1, (-1, 4)).argsort(-1).argsort(-1).flatten(-2) < 2
    groups.masked_fill_(smallest, 0)
    return layer


def stack(change=lambda layer: layer):
    return nn.Sequential(*(part for _ in range(2) for part in (change(nn.Conv2d(64, 64, 3, padding=1)), nn.ReLU())))


def sparse_layers(build):
    return [layer["layer"] for layer in build.report["layers"] if layer["sparse"]]


def test_pruned_weights_stay_pruned_and_the_u85_skips_their_zeros():
    x = normal(1, 64, 16, 16, samples=8)
    dense, sparse = (check(model, x, target=U85, effort=0) for model in (stack(), stack(pruned)))
    assert sparse.report["cycles"] < 0.65 * dense.report["cycles"]
    assert (sparse_layers(dense), sparse_layers(sparse)) == ([], ["0", "2"])
    assert "2:4 zeros of 0, 2" in summary(sparse.report)
    assert sparse_layers(compiled(stack(pruned), x, target=U55, effort=0)) == []


def test_a_change_of_layout_leaves_the_pattern_of_a_linear_layer():
    model = nn.Sequential(nn.Conv2d(4, 16, 1), nn.ReLU(), nn.Flatten(), pruned(nn.Linear(256, 64)))
    assert sparse_layers(check(model, normal(1, 4, 4, 4), target=U85)) == ["3"]


def test_a_refit_prunes_better_than_dropping_the_smallest_weights():
    x = (torch.randn(2000, 12) @ torch.randn(12, 32) + 0.1 * torch.randn(2000, 32))[:, None]
    layer = nn.Linear(32, 8).requires_grad_(False)
    y = layer(x[:, 0])
    weight, bias = refit(x[:1000], y[:1000], layer.weight[:, None, None], sparse=True)
    assert (weight.reshape(-1, 4) != 0).sum(1).max() == 2
    errors = [
        (z - y[1000:]).norm() for z in (F.linear(x[1000:, 0], weight.flatten(1), bias), pruned(layer)(x[1000:, 0]))
    ]
    assert errors[0] < errors[1] / 4


def redundant():
    """A residual block and a gated depthwise block, far wider than their few inputs need."""

    def forward(stem, inner, outer, wide, depthwise, gate, head, x):
        x = stem(x).relu()
        x = depthwise(wide(x + outer(inner(x).relu())).relu())
        return head((x * gate(x.mean((2, 3), keepdim=True)).sigmoid()).relu()).flatten(2)

    layers = [nn.Conv2d(2, 32, 1), nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 32, 1), nn.Conv2d(32, 64, 1)]
    return Function(forward, *layers, nn.Conv2d(64, 64, 1, groups=64), nn.Conv2d(64, 64, 1), nn.Conv2d(64, 8, 1))


def macs(build):
    return sum(layer["macs"] for layer in build.report["layers"])


@pytest.mark.parametrize(
    ("settings", "cost", "share"),
    [
        ({"channel_share": 0.5}, macs, 0.35),
        ({"rank_share": 0.25}, macs, 0.5),
        ({"sparsity": "2:4"}, lambda build: build.report["cycles"], 0.9),
        ({"weight_step": 16}, lambda build: build.report["flash_bytes"], 0.8),
    ],
)
def test_each_setting_of_a_recipe_saves_and_is_made_up_for(settings, cost, share):
    model, x = redundant(), normal(1, 2, 8, 8)
    plain = compiled(model, x, target=U85, effort=0, verify=False, weight_loss_db=0)
    recipe = {"modules": {f"layers.{index}": settings for index in (0, 1, 2, 3, 5)}}
    if "rank_share" in settings:
        del recipe["modules"]["layers.0"]
    assert cost(check(model, x, target=U85, effort=0, recipe=recipe, db=20)) < share * cost(plain)


@pytest.mark.parametrize("target", NPUS)
def test_compress_keeps_a_stated_sqnr_on_unseen_data_and_its_recipe_repeats(target):
    model, x, unseen = redundant(), normal(1, 2, 8, 8), normal(1, 2, 8, 8, samples=8)
    build = compiled(model, x, target=target, compress=True, min_sqnr=22, effort=0, output_kind="values")
    assert sqnr(expected(model, unseen)[0], build.run(unseen, stream=True)[0]) > 21
    first = build.report["search"]["trials"][0]
    assert build.report["cycles"] < 0.75 * first["cycles"] and build.report["flash_bytes"] < 0.6 * first["flash_bytes"]
    again = compiled(model, x, target=target, recipe=tomllib.loads(build.files["recipe.toml"].decode()), min_sqnr=None)
    assert {name: again.files[name] for name in again.files} == {k: x for k, x in build.files.items() if "/" not in k}
    assert build.files["report.html"].count(b"<circle") == len(build.report["search"]["trials"])


@cache
def classifier():
    torch.manual_seed(0)
    labels = torch.randint(6, (1500,))
    x = torch.randn(6, 16)[labels] + 1.2 * torch.randn(1500, 16)
    model = nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 6))
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(40):
        optimiser.zero_grad()
        F.cross_entropy(model(x), labels).backward()
        optimiser.step()
    return model.eval(), x[:, None], labels


@pytest.mark.parametrize("goal", ["none", "top-1", "metric"])
def test_compress_keeps_a_classifiers_decisions(goal):
    model, x, labels = classifier()
    options = {
        "none": {},
        "top-1": {"max_top1_drop": 1, "labels": labels[:256].numpy()},
        "metric": {"metric": lambda want, got: -np.abs(want[0] - got[0]).mean(), "min_metric": -0.2},
    }[goal]
    build = compiled(model, x[:256], target=U55, compress=True, effort=0, **options)
    (want,), (got,) = expected(model, x[500:]), build.run(x[500:])
    assert np.mean(want.argmax(-1) == got.argmax(-1)) > 0.945
    assert build.report["flash_bytes"] < 0.7 * build.report["search"]["trials"][0]["flash_bytes"]
    assert goal != "none" or "% of decisions, for a goal of 97.3; the estimate rests on 88 unseen" in summary(
        build.report
    )


def test_compress_narrows_activations_and_leaves_what_a_recipe_sets():
    model, x, _ = classifier()
    recipe = {"modules": {"2": {"weights": "int8"}}}
    build = compiled(
        model,
        x[:64],
        target=U85,
        compress=True,
        effort=0,
        activations="int16",
        recipe=recipe,
        memory_mode="Dedicated_Sram_384KB",
    )
    calls = tomllib.loads(build.files["recipe.toml"].decode())["calls"]
    assert "linear_1" not in calls and "int8" in {settings.get("activations") for settings in calls.values()}


def test_few_samples_do_not_make_a_low_rank_look_exact():
    model, x = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)), normal(1, 64, samples=12)
    report = compiled(model, x, target=U55, compress=True, min_sqnr=18, output_kind="values").report
    assert report["flash_bytes"] < 0.9 * report["search"]["trials"][0]["flash_bytes"]


def test_a_search_that_finds_nothing_says_so():
    def is_plain(expected, actual):
        return float(np.array_equal(plain.setdefault("outputs", actual[0]), actual[0]))

    plain = {}
    build = compiled(nn.Linear(64, 64), normal(1, 64), target=U55, compress=True, metric=is_plain, min_metric=1)
    assert any("found nothing cheaper" in notice for notice in build.report["notices"])


def test_a_goal_that_8_bits_miss_is_widened_for():
    build = check(nn.Linear(32, 32), normal(8, 32), target=U85, compress=True, min_sqnr=48, db=47)
    assert build.report["search"]["widened"] and "trials" not in build.report["search"]


def test_what_cannot_be_compressed_says_why():
    model = nn.Linear(8, 8)
    with pytest.raises(ArmpipeError, match="8 samples at least"):
        compiled(model, normal(1, 8, samples=4), target=U85, compress=True)
    with pytest.raises(ArmpipeError, match="needs an NPU"):
        compiled(model, normal(1, 8), target=INT, compress=True)
    for settings in ({"sparsity": "1:4"}, {"weight_step": 0.5}, {"rank_share": "half"}, {"channel_share": 2}):
        with pytest.raises(ArmpipeError, match=f"{next(iter(settings))} must be"):
            compiled(model, normal(1, 8), target=U85, recipe={"operators": {"*": settings}})
    assert check(torch.tanh, normal(8), target=U85, compress=True).report["search"]["reached"]

"""That the optimisations happen, and change no result. Cycles are Vela's estimate."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import armpipe
from armpipe import ArmpipeError
from armpipe.passes.lower.context import PassContext
from armpipe.runtime.accuracy.sqnr import sqnr
from armpipe_plugins.backends.ethos_u.tune.search import tune
from graphs import INT8, builder, convolved, graph_of, job, tensor
from helpers import FP, NPUS, U55, U85, Function, check, compiled, expected, normal


def operators(capsys):
    return [name for name in re.findall(r"= tosa\.(\w+)\(", capsys.readouterr().out) if name != "RESHAPE"]


def unit(inputs, outputs, kernel=3, **keywords):
    norm = nn.BatchNorm2d(outputs)
    norm.running_mean.normal_(0, 0.1), norm.running_var.uniform_(0.2, 0.5)
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, **keywords), norm, nn.ReLU())


def image_model():
    return nn.Sequential(unit(3, 8, stride=2), unit(8, 32, 1), unit(32, 32, groups=32), unit(32, 8, 1, stride=2))


def test_no_transpose_is_left_between_convolutions(capsys):
    def forward(first, second, gate, last, head, x):
        x = first(x)
        x = x + second(x) * gate(x.mean((2, 3), keepdim=True)).sigmoid()
        x = torch.cat([F.interpolate(F.max_pool2d(x, 2), scale_factor=2), x[:, 2:6]], 1)
        return head(last(F.pad(x, (1, 1, 1, 1), "reflect")).flatten(1))

    model = Function(forward, unit(3, 8), unit(8, 8), nn.Conv2d(8, 8, 1), unit(12, 4), nn.Linear(400, 5))
    check(model, normal(1, 3, 8, 8), target=FP, dump="finish")
    assert operators(capsys).count("TRANSPOSE") == 1


def test_norms_activations_and_constants_fold_into_their_layer(capsys):
    model = Function(lambda layer, x: layer(x * 2 - 1)[:, :, 0, 0] * 3, unit(4, 8, 1))
    check(model, normal(1, 4, 1, 1), target=U85, dump="quantise")
    assert operators(capsys) == ["CONV2D", "RESCALE"]


def test_a_chain_of_functions_is_one_table(capsys):
    check(lambda x: F.gelu(x * 2).tanh() * x.sigmoid() + 1, normal(64), target=U55, dump="quantise")
    assert operators(capsys) == ["TABLE"]


def test_what_is_sliced_away_is_not_computed():
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32), nn.LayerNorm(32))
    x = normal(1, 50, 32)
    whole, first = (check(Function(f, model), x, target=U85) for f in (lambda m, x: m(x), lambda m, x: m(x)[:, 0]))
    macs = [sum(layer["macs"] for layer in build.report["layers"]) for build in (whole, first)]
    assert macs[1] < macs[0] / 20


@pytest.mark.parametrize("target", NPUS)
def test_tuning_saves_cycles_and_changes_no_bit(target):
    model, x = image_model(), normal(1, 3, 64, 64, samples=8)
    quick, tuned = (check(model, x, target=target, effort=effort, db=25) for effort in (0, 1))
    assert tuned.report["cycles"] < 0.99 * quick.report["cycles"]
    np.testing.assert_array_equal(tuned.run(x[:2])[0], quick.run(x[:2])[0])


def patches(x):
    return x.reshape(3, 8, 8, 8, 8).permute(1, 3, 2, 4, 0).reshape(64, -1)


def padded_average():
    return nn.Sequential(nn.Conv2d(16, 16, 1), nn.AvgPool2d(3, 1, 1), nn.Conv2d(16, 16, 1))


@pytest.mark.parametrize(
    ("rewrite", "make", "shape", "target"),
    [
        ("transpose_in_steps", lambda: patches, (3, 64, 64), U55),
        ("slice_after_transpose", lambda: nn.AvgPool2d(3), (1, 16, 32, 32), U85),
        ("join_whole_rows", lambda: nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), (1, 3, 64, 64), U55),
        ("padded_average_as_convolution", padded_average, (1, 16, 32, 32), U85),
    ],
)
def test_a_rewrite_that_the_benchmarks_barely_use_saves_cycles(rewrite, make, shape, target, monkeypatch):
    model, x, find = make(), normal(*shape, samples=8), PassContext.plugin_rewrites
    system = {"memory_mode": "Dedicated_Sram_384KB"} if target == U85 else {}
    cycles = check(model, x, target=target, db=28, **system).report["cycles"]

    def others(context, **kind):
        return [each for each in find(context, **kind) if not each.name.endswith(rewrite)]

    monkeypatch.setattr(PassContext, "plugin_rewrites", others)
    assert cycles < 0.8 * compiled(model, x, target=target, **system).report["cycles"]


def test_a_mask_of_one_channel_takes_no_room_for_sixteen():
    model = nn.Sequential(nn.ConvTranspose2d(4, 1, 2, 2), nn.Sigmoid())
    build = check(model, normal(1, 4, 64, 64, samples=8), target=U55, db=40, activations="int16")
    in_bricks = 128 * 64 * 16 * 2  # Both phases of a row, padded to 16 channels of 16 bits.
    assert build.report["ram_bytes"] < in_bricks


@pytest.mark.parametrize(
    ("target", "mode", "factor"), [(U55, "bilinear", 4), (U55, "nearest", 4), (U85, "bilinear", 8), (U85, "nearest", 2)]
)
def test_enlarged_scores_are_ranked_in_strips(target, mode, factor):
    scores = nn.Sequential(nn.Conv2d(8, 32, 1), nn.Upsample(scale_factor=factor, mode=mode))
    model, x = Function(lambda scores, x: scores(x).argmax(1), scores), normal(1, 8, 96 // factor, 96 // factor)
    small, whole = (compiled(model, x, target=target, **how) for how in ({"optimise": "size"}, {"effort": 0}))
    assert small.report["ram_bytes"] < 96 * 96 * 32 < whole.report["ram_bytes"]
    fresh = normal(*x.shape[1:], samples=2)
    classes = small.run(fresh, stream=True)[0]
    np.testing.assert_array_equal(classes, whole.run(fresh)[0])
    assert (classes == expected(model, fresh)[0]).mean() > 0.93


def test_an_average_keeps_16_bits_where_they_cost_little(capsys):
    def widths(channels):
        layers = nn.Conv2d(channels, channels, 9, padding=4), nn.Conv2d(channels, 16, 1), nn.ReLU()
        model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1))
        check(model, normal(1, channels, 4, 4), target=U85, effort=0, dump="quantise")
        return set(re.findall(r"(int\d+)\[.*= tosa\.AVG_POOL2D", capsys.readouterr().out))

    assert (widths(4), widths(64)) == ({"int8"}, {"int16"})


def test_a_little_accuracy_buys_smaller_weights():
    model, x = nn.Sequential(nn.Linear(16, 128), nn.Tanh(), nn.Linear(128, 256)), normal(16, 16)
    exact, coarse = (compiled(model, x, target=U55, weight_loss_db=loss).report for loss in (0, 1))
    assert coarse["flash_bytes"] < 0.92 * exact["flash_bytes"]
    assert coarse["accuracy"]["sqnr_db"] > exact["accuracy"]["sqnr_db"] - 1.5


def test_budgets_trade_speed_for_memory_or_name_the_tensors():
    model, x = image_model(), normal(1, 3, 96, 96, samples=4)
    free = compiled(model, x, target=U55, effort=0).report
    small = compiled(model, x, target=U55, effort=0, optimise="size").report
    assert small["ram_bytes"] < 0.8 * free["ram_bytes"]
    fitted = compiled(model, x, target=U55, effort=0, ram=int(0.8 * free["ram_bytes"])).report
    assert fitted["ram_bytes"] <= 0.8 * free["ram_bytes"]
    with pytest.raises(
        ArmpipeError, match=r"over the budget of 8.0 KiB. At the peak it holds .*int8\[1, 48, 48, 3\d\]"
    ):
        compiled(model, x, target=U55, effort=0, ram="8KiB")
    with pytest.raises(ArmpipeError, match="of flash, over the budget"):
        compiled(model, x, target=U55, effort=0, flash="1 kib")


@pytest.mark.parametrize("target", NPUS)
def test_channels_last_ports_need_no_transpose(target, capsys):
    report = check(unit(3, 8), normal(1, 3, 10, 12), target=target, io_layout="nhwc", dump="finish").report
    assert [port["shape"] for port in report["inputs"] + report["outputs"]] == [[1, 10, 12, 3], [1, 10, 12, 8]]
    assert "TRANSPOSE" not in operators(capsys)


@pytest.mark.parametrize(("target", "layout"), [(U55, "model"), (U85, "nhwc")])
def test_raw_pixels_can_be_the_input(target, layout):
    mean, std = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    model, pixels = unit(3, 8).eval(), torch.randint(256, (8, 1, 3, 10, 12), dtype=torch.uint8)
    floats = (pixels / 255 - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]
    options = {"image_mean": mean, "image_std": std, "io_layout": layout}
    build = armpipe.compile(model, (floats[0],), target=target, calibration=pixels, **options)
    assert (build.report["inputs"][0]["dtype"], build.report["cpu_ops"]) == ("uint8", {})
    assert sqnr(expected(model, floats)[0], build.run(pixels)[0]) > 35


def test_a_pad_of_the_zero_point_becomes_the_convolutions_own():
    b = builder()
    padded = b.pad(tensor(INT8, 1, 32, 32, 3), [(0, 0), (1, 1), (1, 1), (0, 0)], 5)
    own = job(graph_of(convolved(b, padded, 16, (3, 3))), U55)
    built = tune(own)
    assert "tosa.PAD" not in {node.op for node in built.graph.nodes()}
    x = np.random.default_rng(0).integers(-128, 128, (2, 1, 32, 32, 3), np.int8)
    np.testing.assert_array_equal(own.evaluate(built.graph, [x])[0], own.evaluate(own.graph, [x])[0])

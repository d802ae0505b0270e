import tomllib
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

import armpipe
from armpipe import ArmpipeError
from armpipe.runtime.accuracy.sqnr import sqnr
from helpers import INT, NPUS, U55, U85, Function, check, compiled, expected, normal


def network():
    torch.manual_seed(0)
    body = nn.Sequential(nn.Conv2d(8, 16, 3, padding=1), nn.GELU(), nn.Conv2d(16, 16, 3, groups=16), nn.ReLU())
    return nn.Sequential(OrderedDict(stem=nn.Conv2d(3, 8, 1), body=body, flat=nn.Flatten(), head=nn.Linear(256, 40)))


def data():
    return normal(1, 3, 6, 6, samples=128)


def without_timings(build):
    return {key: value for key, value in build.report.items() if key != "seconds"}, build.files


def convolutions(capsys):
    """The types of each convolution's input and weights, from the dumped graph."""
    lines = [line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("%")]
    types = {words[0].rstrip(":"): words[1].partition("[")[0] for words in lines}
    return {
        words[-1]: (types[words[3].partition("(")[2].rstrip(",")], types[words[4].rstrip(",")])
        for words in lines
        if "CONV2D(" in words[3]
    }


@pytest.mark.parametrize("target", NPUS)
def test_schemes_mix_in_one_graph(target, capsys):
    recipe = {
        "operators": {"linear": {"weights": "int4", "per_channel": False}},
        "modules": {"b*": {"activations": "int16"}, "body": {"2": {"activations": "int8"}}},
    }
    check(network(), data(), target=target, recipe=recipe, dump="quantise", db=15)
    wanted = {
        "stem": ("int8", "int8"),
        "body.0": ("int16", "int8"),
        "body.2": ("int8", "int8"),
        "head": ("int8", "int4"),
    }
    assert convolutions(capsys) == wanted


@pytest.mark.parametrize("target", NPUS)
def test_int16_activations_reach_the_ports(target):
    report = check(network(), data(), target=target, activations="int16", db=42).report
    assert [(port["dtype"], port["zero_point"]) for port in report["inputs"] + report["outputs"]] == [("int16", 0)] * 2


def test_scales_can_be_pinned_and_layers_kept_on_the_cpu():
    pins = {"inputs": {"input": {"scale": 0.03125, "zero_point": 3}}, "modules": {"head": {"scale": 0.005}}}
    report = check(network(), data(), target=U85, recipe=pins, db=25).report
    ports = [(port["scale"], port["zero_point"]) for port in report["inputs"] + report["outputs"]]
    assert ports == [(0.03125, 3), (0.005, 0)]
    report = check(
        network(), data(), target=U85, recipe={"operators": {"aten.gelu": {"cpu": True}}}, whole=False
    ).report
    assert [(layer["layer"], layer["reason"]) for layer in report["cpu_layers"]] == [("body.1", "the recipe says so")]


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"modules": {"haed": {"cpu": True}}}, "matches nothing; did you mean 'head'"),
        ({"operators": {"aten.conv": {"cpu": True}}}, "did you mean 'aten.conv2d'"),
        ({"modules": {"head": {"activation": "int16"}}}, "did you mean 'activations'"),
        ({"module": {}}, "did you mean 'modules'"),
        ({"options": {"effort": 7}}, "effort must be 0 or 1 or 2"),
        ({"modules": {"head": {"scale": -1}}}, "above zero"),
        ({"options": {"activations": "int16"}}, r"use TOSA-1\.0\+INT\+int16"),
        ({"format": 2}, "format 2"),
    ],
)
def test_mistakes_in_a_recipe_are_named(recipe, message):
    with pytest.raises(ArmpipeError, match=message):
        compiled(network(), data(), target=INT, recipe=recipe)


def test_min_sqnr_widens_what_it_must_and_its_recipe_repeats_the_build(tmp_path):
    model, x, unseen = network(), data(), data()[:32]
    plain = compiled(model, x, target=U55)
    goal = plain.report["accuracy"]["sqnr_db"] + 3
    build = compiled(model, x, target=U55, min_sqnr=goal)
    search = build.report["search"]
    assert search["reached"] and 0 < search["widened"] < 6
    assert search["cycles_before"] == plain.report["cycles"]
    assert sqnr(expected(model, unseen)[0], build.run(unseen)[0]) > goal - 1

    # As Windows editors save it.
    (tmp_path / "recipe.toml").write_bytes(b"\xef\xbb\xbf" + build.files["recipe.toml"].replace(b"\n", b"\r\n"))
    again = compiled(model, x, target=U55, recipe=tmp_path / "recipe.toml", min_sqnr=None)
    assert without_timings(again) == without_timings(build)


@pytest.mark.parametrize(
    "forward",
    [lambda layer, x: layer(x).mean(1), lambda layer, x: layer(nn.functional.layer_norm(x, (16,)))],
    ids=["mean", "norm"],
)
def test_min_sqnr_widens_around_reductions(forward):
    check(Function(forward, nn.Linear(16, 16)), normal(1, 6, 16, samples=64), target=U85, min_sqnr=55, db=55, effort=0)


def test_an_unreachable_goal_says_how_close_it_came_and_whom_to_blame():
    report = compiled(network(), data(), target=U85, min_sqnr=90).report
    assert not report["search"]["reached"]
    (notice,) = report["notices"]
    assert f"the closest is {report['search']['after']}" in notice
    assert f"noise comes from {max(report['layers'], key=lambda layer: layer['noise'])['layer']}" in notice


def test_the_user_may_judge_by_their_own_metric():
    def closeness(wanted, actual):
        return -np.abs(wanted[0] - actual[0]).max()

    model, x = network(), data()[:16]
    plain = closeness(expected(model, x), compiled(model, x, target=U85).run(x))
    build = compiled(model, x, target=U85, metric=closeness, min_metric=float(plain) * 0.6)
    assert closeness(expected(model, x), build.run(x)) >= plain * 0.6


def test_a_recipe_on_another_target_forgets_the_cycles_of_its_search():
    model, x = nn.Linear(32, 4), normal(1, 32)
    recipe = tomllib.loads(compiled(model, x, target=U85, min_sqnr=20, effort=0).files["recipe.toml"].decode())
    for target in (U85, "ethos-u85-2048", f"{INT}+int16"):
        build = compiled(model, x, target=target, recipe=recipe)
        assert ("cycles_before" in build.report["search"]) == ("% cycles" in repr(build)) == (target == U85)


def test_options_may_be_numpys_numbers_or_none():
    model, x = nn.Linear(32, 4), normal(1, 32)
    given = compiled(model, x, target=U85, ram=np.int64(9000), effort=np.int32(0), weight_loss_db=None, emit=None)
    assert given.files == compiled(model, x, target=U85, ram=9000, effort=0).files


def test_an_unknown_keyword_gets_a_suggestion():
    with pytest.raises(ArmpipeError, match="did you mean 'optimise'"):
        armpipe.compile(network(), target=U85, optimize="size")

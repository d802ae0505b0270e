"""A default build that is ruined spends cycles to be usable, and the search for an accuracy may widen weights."""

import tomllib

import pytest
import torch
from torch import nn

from armpipe.extension.registry import installed
from armpipe.frontend.program import import_program
from armpipe.passes.lower.editor import Editor
from armpipe.report.summary import summary
from armpipe.runtime.accuracy.heads import Head, head_of
from helpers import NPUS, U55, U85, Function, check, compiled, normal


def ruined():
    """A large offset takes the codes of a tensor, and then cancels."""

    def cancel(first, second, x):
        y = first(x)
        return second(y - y.flip(0))

    first = nn.Linear(8, 8)
    first.bias.data += 200
    return Function(cancel, first, nn.Linear(8, 8, bias=False))


@pytest.mark.parametrize("target", NPUS)
def test_a_ruined_build_is_rescued_behind_its_int8_ports_and_says_what_that_cost(target):
    report = check(ruined(), normal(4, 8), target=target, db=21).report
    search = report["search"]
    assert search["rescue"] and search["before"] < 15 and search["cycles_before"] < report["cycles"]
    assert {port["dtype"] for port in report["inputs"] + report["outputs"]} == {"int8"}
    assert f"cycles (+{report['cycles'] - search['cycles_before']:,})" in summary(report)
    assert "--activations int8" in report["notices"][0]


def test_a_rescued_builds_recipe_gives_the_same_bytes():
    model, x = ruined(), normal(4, 8)
    first = compiled(model, x, target=U85)
    again = compiled(model, x, target=U85, recipe=tomllib.loads(first.files["recipe.toml"].decode()))
    tosa = first.report["partitions"][0]["tosa"]
    assert again.files[tosa] == first.files[tosa] and again.report["search"] == first.report["search"]


@pytest.mark.parametrize(
    "choice",
    [
        {"activations": "int8"},
        {"recipe": {"options": {"activations": "int8"}}},
        {"recipe": {"operators": {"*": {"activations": "int8"}}}},
    ],
)
def test_precisions_that_were_chosen_stay(choice):
    report = compiled(ruined(), normal(4, 8), target=U85, **choice).report
    assert report["search"] is None and report["accuracy"]["sqnr_db"] < 15


def test_a_budget_outranks_a_rescue():
    model, x = ruined(), normal(256, 8)
    narrow = compiled(model, x, target=U55, activations="int8", optimise="size").report
    report = compiled(model, x, target=U55, ram=narrow["ram_bytes"], optimise="size").report
    assert report["search"] is None and "accuracy is poor" in report["notices"][0]


def test_no_cycles_are_spent_where_the_port_is_what_ruins_a_build():
    report = compiled(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8)), normal(4, 8) + 300, target=U85).report
    assert report["search"] is None and report["accuracy"]["sqnr_db"] < 15


@pytest.mark.parametrize(
    ("tail", "head"),
    [
        (lambda linear, x: linear(x)[:, -1].float(), Head.LOGITS),
        (lambda linear, x: linear(x).log_softmax(-1), Head.LOGITS),
        (lambda linear, x: torch.dropout(linear(x), 0.5, False).flatten(0, 1).clone(), Head.LOGITS),
        (lambda linear, x: torch.addmm(linear.bias, x[0], linear.weight.t()), Head.LOGITS),
        (lambda linear, x: x @ linear.weight.T, Head.LOGITS),
        (lambda linear, x: linear(x).softmax(-1), Head.PROBABILITIES),
        (lambda linear, x: linear(x).relu(), Head.OTHER),
        (lambda linear, x: linear(x).mT, Head.OTHER),
        (lambda linear, x: linear(x) + linear(x * x), Head.OTHER),
        (lambda linear, x: torch.conv1d(x.mT, linear.weight[..., None]), Head.OTHER),
        (lambda linear, x: nn.functional.scaled_dot_product_attention(x, x, linear(x)), Head.OTHER),
        (lambda linear, x: x[0], Head.OTHER),
    ],
)
def test_a_head_is_known_by_its_tosa(tail, head):
    program = import_program(torch.export.export(Function(tail, nn.Linear(8, 40)), (torch.ones(1, 3, 8),)))
    assert head_of(program.graph.outputs[0], Editor(installed().target(U85), installed())) is head


def test_logits_are_rescued_for_their_order_though_their_sqnr_is_good():
    def logits(first, head, x):
        y = first(x)
        return head(y - y.flip(0))

    first, head = nn.Linear(16, 16), nn.Linear(16, 64)
    first.bias.data += 110
    head.bias.data -= 8  # It changes no order, and is most of the signal.
    model, x = Function(logits, first, head), normal(16, 16, samples=64)
    narrow = compiled(model, x, target=U85, activations="int8").report
    assert narrow["accuracy"]["by_output"][0] > 25 and "order of the largest logits" in narrow["notices"][0]
    assert check(model, x, target=U85).report["accuracy"]["order_db"] > narrow["accuracy"]["order_db"] + 5


@pytest.mark.parametrize("target", NPUS)
def test_the_search_widens_the_weights_that_bound_it_and_no_others(target):
    exact, layer = nn.Linear(32, 32), nn.Linear(32, 32)
    exact.weight.data = torch.randint(-1, 2, (32, 32)).float()
    build = check(nn.Sequential(exact, layer), normal(8, 32), target=target, min_sqnr=60, db=59)
    calls = tomllib.loads(build.files["recipe.toml"].decode())["calls"]
    assert {name: settings.get("weights") for name, settings in calls.items()} == {"linear": None, "linear_1": "int16"}
    assert build.report["verification"]["repairs"] == []


def test_16_bits_are_not_bounded_by_equalised_channels_that_meet_relu6():
    first, second = nn.Conv2d(4, 8, 1), nn.Conv2d(8, 8, 1, groups=8)
    first.weight.data *= torch.logspace(1, 0, 8)[:, None, None, None]
    model, x = nn.Sequential(first, nn.ReLU6(), second), normal(1, 4, 4, 4)
    build = compiled(model, x, target=U85, activations="int16", weights="int16")
    louder = x.clamp(-2, 2) * 2
    torch.testing.assert_close(
        torch.from_numpy(build.run(louder, stream=True)[0]), torch.vmap(model)(louder), atol=0.01, rtol=0
    )


def test_an_order_that_the_port_ruins_gets_a_notice():
    head = nn.Linear(16, 64)
    head.bias.data -= 65
    report = compiled(head, normal(16, 16, samples=64), target=U85).report
    assert report["search"] is None and 8 < report["accuracy"]["order_db"] < 11
    assert "order of the largest logits" in report["notices"][0]

"""Goals compose: with each other, with every technique, and with several methods."""

import random
import re
import tomllib

import numpy as np
import pytest
import torch
from torch import nn

import armpipe
from armpipe import ArmpipeError
from armpipe.config.progress import Progress
from armpipe.delivery import deliver
from armpipe.extension.request import Request
from armpipe.runtime import preparing
from armpipe.runtime.accuracy.sqnr import sqnr
from helpers import NPUS, U55, Function, as_module, compiled, expected, normal
from mixed import refusing


def drawn(seed):
    """A few convolutions with a branch. Every third has a layer on the CPU."""
    draw = random.Random(seed)
    widths, size = [draw.choice([8, 16, 32]) for _ in range(3)], draw.choice([24, 40])

    def forward(first, second, third, x):
        y = first(x).relu()
        return third(torch.cat([second(y).tanh(), y], 1))

    layers = (
        nn.Conv2d(3, widths[0], 3, padding=1),
        nn.Conv2d(*widths[:2], 3, padding=1),
        nn.Conv2d(sum(widths[:2]), 4, 3, 2),
    )
    options = {"target": NPUS[seed % 2], "verify": False, "plugins": [refusing("aten.tanh")] * (seed % 3 == 2)}
    return Function(forward, *layers), normal(1, 3, size, size, samples=6), options


@pytest.mark.parametrize("seed", range(4))
def test_budgets_keep_their_three_rules(seed):
    model, x, options = drawn(seed)

    def ram(**more):
        try:
            return compiled(model, x, min_sqnr=None, **options, **more).report["ram_bytes"]
        except ArmpipeError as error:
            assert "over the budget" in str(error)
            return None

    default = ram()
    assert ram(ram=default) == default and ram(optimise="size") <= default
    budgets = sorted((int(default * random.Random(seed + at).uniform(0.3, 1)) for at in range(3)), reverse=True)
    sizes = [ram(ram=budget) for budget in budgets]
    built = [size for size in sizes if size]
    assert sizes[: len(built)] == sorted(built, reverse=True) and all(map(int.__le__, built, budgets))


def cancelling():
    def cancel(first, second, x):
        y = first(x)
        return second(y - y.flip(0))

    first = nn.Linear(8, 8)
    first.bias.data += 60
    return Function(cancel, first, nn.Linear(8, 8, bias=False))


def test_accuracy_is_sought_within_the_budget_and_a_conflict_gives_the_best_of_each():
    model, x = cancelling(), normal(256, 8)
    narrow, wide = (compiled(model, x, target=U55, min_sqnr=goal, optimise="size").report for goal in (0, 30))
    assert (
        compiled(model, x, target=U55, min_sqnr=None, ram=narrow["ram_bytes"]).report["ram_bytes"]
        <= narrow["ram_bytes"]
    )
    with pytest.raises(ArmpipeError, match="the accuracy and the budget conflict") as raised:
        compiled(model, x, target=U55, min_sqnr=30, ram=narrow["ram_bytes"])
    reached, within = map(float, re.findall(r"(\d+\.\d) dB", str(raised.value)))
    assert reached > 30 > within and f"{wide['ram_bytes']:,} bytes of RAM" in str(raised.value)
    assert "smaller input" not in str(raised.value)


def test_a_search_calibrates_once_and_shows_its_trials(monkeypatch):
    calls, calibrate, shown, x = [], preparing.calibrate_together, [], normal(4, 8)
    monkeypatch.setattr(preparing, "calibrate_together", lambda *args: calls.append(1) or calibrate(*args))
    request = Request.of(U55, None, {"activations": "int8", "min_sqnr": 30}, "m")
    build = deliver(as_module(cancelling()), (x[0],), x, None, request, Progress(shown.append))
    assert build.report["search"]["widened"] and len(calls) == 1 and "trial 3: quantising" in shown


def wide_mlp():
    return nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 12)).eval()


def test_a_latency_is_met_with_the_least_loss_or_the_best_is_named(tmp_path):
    model, x, fresh = wide_mlp(), normal(16, 4), normal(16, 4, samples=8)

    def built(**options):
        return armpipe.compile(model, (x[0],), board="himax-we2", calibration=x, effort=0, **options)

    default, in_flash = built(), built(sram_weights=0)
    assert built(latency=default.report["latency_ms"]).files["partition0.tosa"] == default.files["partition0.tosa"]
    budget = 0.8 * in_flash.report["latency_ms"]
    build = built(latency=f"{budget * 1000:.1f}us", sram_weights=0)
    assert 0.7 * budget < build.report["latency_ms"] <= budget
    assert sqnr(expected(model, fresh)[0], build.run(fresh, stream=True)[0]) > 25
    with pytest.raises(
        ArmpipeError, match=r"fastest build found needs [\d.]+ ms by estimate, over the budget of 0.0001"
    ):
        built(latency="0.1us")
    build.save(tmp_path)
    trial = build.report["search"]["trials"][1]
    again = armpipe.compile(model, (x[0],), calibration=x, recipe=tmp_path / "trials/1.toml", min_sqnr=0)
    assert again.report["cycles"] + again.report["cpu_cycles"] == trial["cycles"]


@pytest.mark.parametrize(
    ("latency", "message"), [("soon", "a time such as 30ms"), ("0ms", "a time"), (5, "needs a clock")]
)
def test_a_latency_that_cannot_be_judged_is_refused(latency, message):
    with pytest.raises(ArmpipeError, match=message):
        compiled(nn.Linear(4, 4), normal(1, 4), target="TOSA-1.0+INT", latency=latency)


@pytest.mark.parametrize("goal", ["compress", "top-1", "metric"])
def test_every_goal_works_with_several_methods(goal):
    models, x = {"first": wide_mlp(), "second": cancelling().eval()}, {"first": normal(1, 4), "second": normal(2, 8)}
    if goal == "top-1":
        models["second"] = Function(lambda f, x: f(x)[:1], cancelling()).eval()
    labels = {name: expected(model, x[name])[0].argmax(-1).ravel() for name, model in models.items()}
    options = {
        "compress": {"compress": True, "min_sqnr": 20, "output_kind": "values"},
        "top-1": {"max_top1_drop": 0, "labels": labels},
        "metric": {"metric": lambda want, got: sqnr(want[0], got[0]), "min_metric": 27},
    }[goal]
    examples = {name: (own[0],) for name, own in x.items()}
    build = armpipe.compile(models, examples, target=U55, calibration=x, effort=0, **options)
    search = build.report["search"]
    assert search["reached"] and search["widened"]
    for name, model in models.items():
        (want,), (got,) = expected(model, x[name]), build.run(x[name], method=name, stream=True)
        assert np.array_equal(want.argmax(-1), got.argmax(-1)) if goal == "top-1" else sqnr(want, got) > 19
    if goal == "compress":
        assert build.report["flash_bytes"] < 0.7 * search["trials"][0]["flash_bytes"]
        recipe = tomllib.loads(build.files["recipe.toml"].decode())
        again = armpipe.compile(models, examples, target=U55, calibration=x, recipe=recipe)
        assert again.files["shared.weights"] == build.files["shared.weights"]


def test_compression_keeps_a_classifiers_decisions_whatever_its_sqnr():
    model, fresh = wide_mlp(), normal(16, 4, samples=32)
    model[-1].bias.data -= 3
    build = compiled(model, normal(16, 4), target=U55, compress=True, min_sqnr=12, effort=0)
    assert np.mean(expected(model, fresh)[0].argmax(-1) == build.run(fresh, stream=True)[0].argmax(-1)) >= 0.93


def test_compression_keeps_each_output_of_a_regression():
    model, fresh = nn.Sequential(*wide_mlp()[:-1], nn.Linear(128, 4)), normal(16, 4, samples=8)
    model[-1].weight.data[2:] /= 30
    build = compiled(model, normal(16, 4), target=U55, compress=True, effort=0)
    (want,), (got,) = expected(model, fresh), build.run(fresh, stream=True)
    assert min(sqnr(want[..., at], got[..., at]) for at in range(4)) > 25

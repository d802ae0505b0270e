"""The report's accuracy can be believed: each of these once had a wrong answer and a healthy figure."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import armpipe
from armpipe import api
from armpipe.frontend import importer
from armpipe.report.summary import summary
from armpipe.runtime import preparing
from armpipe.runtime.accuracy.sqnr import sqnr
from helpers import FP, INT, NPUS, U55, U85, Function, check, compiled, expected, normal


def notices(build):
    return "\n".join(build.report["notices"])


def test_a_fault_of_the_importer_shows(monkeypatch):
    constant = importer.constant
    monkeypatch.setattr(importer, "constant", lambda tensor, origin: constant(-tensor, origin))
    build = compiled(nn.Linear(8, 8), normal(1, 8), target=FP)
    assert build.report["accuracy"]["sqnr_db"] < 0 and "accuracy is poor" in notices(build)


def test_the_check_leaves_the_users_model_as_it_was():
    model = Leaky(0.5)
    armpipe.compile(model, (torch.ones(1, 4),), target=INT, calibration=normal(1, 4))
    assert not model.h.any()


def test_the_checked_samples_are_not_calibrated_on(monkeypatch):
    seen, calibrate, x = [], preparing.calibrate_together, normal(1, 8, samples=40)
    monkeypatch.setattr(
        preparing, "calibrate_together", lambda own, *rest: seen.extend(own[0].samples) or calibrate(own, *rest)
    )
    model = nn.Linear(8, 8)
    build = compiled(model, x, target=INT)
    unseen = torch.stack([sample for sample in x if not (seen[0] == sample.numpy()).all((1, 2)).any()])
    accuracy = build.report["accuracy"]
    assert (accuracy["held_out"], accuracy["samples"], len(unseen)) == (True, 5, 5)
    assert accuracy["by_output"][0] == pytest.approx(sqnr(*expected(model, unseen), *build.run(unseen)), abs=0.06)
    assert "5 held-out samples" in summary(build.report) and not notices(build)


def test_one_sample_is_said_to_mean_little():
    build = compiled(nn.Linear(8, 8), normal(1, 8, samples=1), target=INT)
    assert not build.report["accuracy"]["held_out"] and "means little" in notices(build)


def detector():
    return Function(
        lambda f, g, x: torch.cat([f(x).sigmoid() * 640, g(x).sigmoid()], 1), nn.Linear(16, 4), nn.Linear(16, 8)
    )


@pytest.mark.parametrize("target", NPUS)
def test_a_lost_part_is_named_and_a_goal_mends_it(target):
    model, x, unseen = detector(), normal(1, 16, samples=64), normal(1, 16)
    build = compiled(model, x, target=target)
    assert build.report["accuracy"]["by_output"][0] > 35 > 10 > build.report["accuracy"]["sqnr_db"]
    assert "accuracy is poor" in notices(build) and "output[:, 4:12]" in notices(build)
    mended = compiled(model, x, target=target, min_sqnr=30)
    (want,), (got,) = expected(model, unseen), mended.run(unseen, stream=True)
    assert sqnr(want[..., 4:], got[..., 4:]) > 29 and not notices(mended)


def test_one_bad_sample_among_good_ones_is_named():
    def inverse_spread(x):
        return x.new_ones(1) / (x - x.mean(-1, keepdim=True)).abs().mean(-1)

    x, held = torch.rand(64, 1, 256) + 1, np.random.default_rng(0).permutation(64)[0]
    x[held] = 1.5  # Nearly no spread, so that the model's result is far outside what the others give.
    x[held, 0, ::2] += 0.003
    build = compiled(inverse_spread, x, target=U85)
    worst = build.report["accuracy"]["worst_sample"]
    assert worst["name"] == str(held) and worst["sqnr_db"] < 5 and "accuracy is poor" in notices(build)


class Leaky(nn.Module):
    def __init__(self, keep, after=lambda h: h.clone()):
        super().__init__()
        self.keep, self.after = keep, after
        self.register_buffer("h", torch.zeros(1, 4))

    def forward(self, x):
        self.h.copy_(self.keep * self.h + (1 - self.keep) * x)
        return self.after(self.h)


@pytest.mark.parametrize("target", NPUS)
@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_slow_state_gets_16_bits_and_holds_over_a_long_sequence(target, offset):
    x = normal(1, 4, samples=1000) + offset
    build = compiled(Leaky(0.999), x, target=target, effort=0)
    report = build.report
    assert [report[key][0]["dtype"] for key in ("inputs", "outputs", "state")] == ["int8", "int8", "int16"]
    measured = sqnr(*expected(Leaky(0.999), x), *build.run(x, stream=True))
    assert measured > 25 and report["accuracy"]["sqnr_db"] < measured + 3


def test_quick_state_stays_in_8_bits_and_drift_is_reported():
    assert compiled(Leaky(0.5), normal(1, 4), target=U55).report["state"][0]["dtype"] == "int8"
    x = normal(1, 4, samples=1000) + 1
    build = compiled(Leaky(0.999), x, target=INT)  # It has no int16.
    assert build.report["accuracy"]["sqnr_db"] < sqnr(*expected(Leaky(0.999), x), *build.run(x)) + 3 < 25


@pytest.mark.parametrize("index", [0, 7, 31])
def test_a_far_louder_sample_is_named_and_the_default_has_room_for_the_others(index):
    model, x, unseen = nn.Linear(16, 16), normal(1, 16), normal(1, 16)
    x[index] *= 255
    plain, default = (compiled(model, x, target=U55, min_sqnr=goal) for goal in (0, None))
    assert f"calibration sample {index} is" in notices(plain) and "accuracy is poor" in notices(plain)
    assert sqnr(*expected(model, unseen), *default.run(unseen, stream=True)) > 25


@pytest.mark.parametrize("function", [lambda y: torch.igamma(y.sigmoid(), y.abs()), lambda y: (4 * y).floor()])
def test_noise_is_charged_ahead_of_an_operator_without_a_gradient(function):
    model = Function(lambda f, g, x: g(function(f(x))), nn.Linear(8, 8), nn.Linear(8, 8))
    layers = compiled(model, normal(1, 8), target=U85).report["layers"]
    assert {"layers.0", "layers.1"} <= {layer["layer"] for layer in layers if layer["noise"] > 0}


def two_linears():
    return nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16))


def test_a_goal_moves_nothing_off_a_target_without_int16():
    build = check(two_linears(), normal(1, 16), target=INT, min_sqnr=45)
    assert "was not reached" in notices(build) and "TOSA-1.0+INT+int16" in notices(build)


def test_a_layer_that_is_refused_in_16_bits_keeps_its_8():
    def too_wide(conv):
        return "too wide" if conv.inputs[0].dtype.bits > 8 and conv.origin.module == "2" else None

    limit = api.SupportCheck("tosa.CONV2D", too_wide, limit="8 bits.")
    plugin = SimpleNamespace(armpipe_support_checks=api.hookimpl(lambda: [limit]))
    search = check(two_linears(), normal(1, 16), target=U55, min_sqnr=60, plugins=[plugin]).report["search"]
    assert search["widened"] and search["after"] > search["before"]

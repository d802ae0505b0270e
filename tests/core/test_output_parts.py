"""What an output is for is read from the graph, and `eval` judges by the same reading."""

import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from armpipe import ArmpipeError
from armpipe.runtime.accuracy.errors import Errors
from armpipe.runtime.accuracy.parts import OutputPart, Purpose
from helpers import FP, INT, Function, cli, compiled, expected, normal


def reading(model, x, **options):
    parts = map(OutputPart.from_json, compiled(model, x, target=FP, **options).report["output_parts"])
    return sorted((part.name(["y"]), str(part.purpose), part.axis) for part in parts)


@pytest.mark.parametrize(
    ("tail", "purpose", "axis"),
    [
        (lambda f, x: f(x)[:, -1].float(), "logits", 1),
        (lambda f, x: f(x).log_softmax(-1), "logits", 2),
        (lambda f, x: f(x).mT / 2, "logits", 1),
        (lambda f, x: f(x).mean(1), "logits", 1),
        (lambda f, x: x @ f.weight.T, "logits", 2),
        (lambda f, x: f(x).softmax(1), "probabilities", 1),
        (lambda f, x: f(x).sigmoid(), "probabilities", None),
        (lambda f, x: 5 / (1 + f(x).exp()), "relative", 2),
        (lambda f, x: f(x).relu(), "values", 2),
        (lambda f, x: f(x).flatten(), "values", None),
        (lambda f, x: f(x).argmax(-1), "classes", None),
        (lambda f, x: torch.stack([f(x[:, t]).tanh() for t in range(3)], 1), "values", 2),
    ],
)
def test_a_purpose_is_read_from_the_graph(tail, purpose, axis):
    assert reading(Function(tail, nn.Linear(8, 40)), normal(1, 3, 8)) == [("y", purpose, axis)]


def test_parts_are_where_the_model_joins_them_and_not_where_classes_are_rare():
    def head(objects, boxes, classes, x):
        return torch.cat([objects(x).sigmoid(), boxes(x), classes(x).softmax(1)], 1)

    classes = nn.Conv2d(4, 20, 1)
    classes.bias.data -= torch.arange(20.0)
    model, x = Function(head, nn.Conv2d(4, 1, 1), nn.Conv2d(4, 4, 1), classes), normal(1, 4, 5, 5)
    assert [(name, axis) for name, _, axis in reading(model, x)] == [
        ("y[:, 0:1]", None),
        ("y[:, 1:5]", 1),
        ("y[:, 5:25]", 1),
    ]
    ports = compiled(model, x, target=INT, split_outputs=True).report["outputs"]
    assert [port["shape"][1] for port in ports] == [1, 4, 20]


def test_a_regression_head_has_a_part_for_each_unit():
    head = nn.Linear(8, 4)
    head.weight.data[2:] *= 100
    assert reading(head, normal(1, 8)) == [("y[:, 0:2]", "values", 1), ("y[:, 2:4]", "values", 1)]


def test_the_user_can_overrule_the_reading():
    model, x = Function(lambda f, x: f(x).relu(), nn.Linear(8, 5)), normal(1, 3, 8)
    assert reading(model, x, output_kind="output=logits:1") == [("y", "logits", 1)]
    assert reading(model, x, output_kind="relative") == [("y", "relative", 2)]
    for kind, message in (("scores", "must be values"), ("outpt=values", "did you mean"), ("logits:3", "its shape is")):
        with pytest.raises(ArmpipeError, match=message):
            reading(model, x, output_kind=kind)


@pytest.mark.parametrize("tail", [lambda y: y, torch.sigmoid])
def test_a_single_score_decides_by_its_threshold(tail):
    layer, x = nn.Linear(8, 1), normal(1, 8, samples=600)
    model = Function(lambda f, x: tail(f(x)), layer)
    build = compiled(model, x, target=INT)
    labels = (expected(layer, x)[0].ravel() > 0).astype(int)
    assert build.evaluate(x, model=Function(lambda f, x: tail(-f(x)), layer))["agreement"] < 0.05
    result = build.evaluate(x, model=model, labels=labels)
    assert result["agreement"] > 0.95 and result["top1"] > 0.95 and result["float_top1"] == 1


def test_a_segmenter_decides_along_its_channels():
    def upsampled(f, x):
        return F.interpolate(f(x), scale_factor=2, mode="bilinear")

    model, other, x = *(Function(upsampled, nn.Conv2d(2, 4, 1)) for _ in range(2)), normal(1, 2, 8, 8, samples=8)
    build = compiled(model, x, target=INT)
    agreeing = np.mean(expected(other, x)[0].argmax(2) == build.run(x)[0].argmax(2))
    assert build.evaluate(x, model=other)["agreement"] == pytest.approx(agreeing) and agreeing < 0.7


def test_a_regression_has_no_agreement():
    model, x = Function(lambda f, x: f(x) + 1013, nn.Linear(8, 1)), normal(1, 8)
    result = compiled(model, x, target=INT).evaluate(x, model=model)
    assert result["agreement"] is None and result["sqnr_db"] < 10 < 50 < result["by_output"][0]


def test_run_and_eval_count_what_clips(tmp_path):
    model, x = Function(lambda f, x: (f(x), (9 * x).clamp(-1, 1)), nn.Linear(8, 8)), normal(1, 8, samples=64)
    build = compiled(model, x, target=INT)
    port = build.report["inputs"][0]
    codes = (5 * x / port["scale"] + port["zero_point"]).numpy()
    assert build.evaluate(x / 2, model=model)["clipped"] == {}
    clipped = build.evaluate(5 * x, model=model)["clipped"]
    assert clipped["inputs_0"] == np.mean((codes < -129) | (codes > 128)) and clipped.keys() == {"inputs_0", "output_0"}
    build.save(tmp_path / "out")
    np.save(tmp_path / "x.npy", 5 * x.numpy())
    done = cli("run", tmp_path / "out", "--inputs", tmp_path / "x.npy", "-o", tmp_path / "y.npz")
    assert done.returncode == 0 and f"warning: {clipped['inputs_0']:.1%} of the values of inputs_0" in done.stderr


def test_what_the_model_ignores_does_not_count_as_clipped():
    def model(x, y):
        return x.relu() * (8 * y).sigmoid()

    x, y = normal(1, 64), normal(1, 64)
    build = compiled(model, x, y, target=INT)
    with warnings.catch_warnings(action="error"):
        build.run((x / 2, y))
    with pytest.warns(UserWarning, match="inputs_0 are clipped"):
        build.run((5 * x, y))


def test_expected_agreement_is_what_many_samples_count():
    scores = 3 * np.random.default_rng(0).standard_normal((20000, 10))
    noisy = scores + 0.2 * np.random.default_rng(1).standard_normal(scores.shape)
    parts = [OutputPart(0, Purpose.LOGITS, (None, None), 1)]
    (usual := Errors(["y"], parts)).add([scores[:1000]], [scores[:1000]])
    (errors := Errors(["y"], parts, usual)).add([scores[:64]], [noisy[:64]])
    counted = np.mean(scores.argmax(1) == noisy.argmax(1))
    assert errors.parts[0].expected_agreement == pytest.approx(counted, abs=0.015)

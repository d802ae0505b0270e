"""armpipe eval, goals in top-1, and the fast path that both use."""

import json
import shutil

import numpy as np
import pytest
import torch
from torch import nn

import armpipe
from armpipe import ArmpipeError, Build
from armpipe.errors import TosaError, Undefined
from armpipe.runtime import fast
from armpipe.runtime.accuracy.sqnr import sqnr
from armpipe.tosa import reader, reference
from graphs import INT8, INT32, builder, convolved, graph_of, samples, tensor, written
from helpers import U55, U85, Function, cli, compiled, expected, normal


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    torch.manual_seed(0)
    folder, model, x = tmp_path_factory.mktemp("case"), nn.Linear(16, 5).eval(), normal(1, 16, samples=200)
    labels = (model(x) + 0.2 * torch.randn(200, 1, 5)).argmax(-1).ravel().numpy()
    torch.export.save(torch.export.export(model, (x[0],)), folder / "model.pt2")
    np.savez(folder / "x.npz", x.numpy())
    np.save(folder / "y.npy", labels)
    compiled(model, normal(1, 16), target=U55, weights="int4").save(folder / "out")
    return folder, model, x, labels


def test_the_figures_are_those_of_pytorch_and_run(case):
    folder, model, x, labels = case
    build = Build.load(folder / "out")
    (want,), (got,) = expected(model, x), build.run(x, reference=True)
    picked, in_float = got.argmax(-1).ravel(), want.argmax(-1).ravel()
    for source, stream in ((model, False), (folder / "model.pt2", True)):
        result = build.evaluate(x, labels=labels, model=source, stream=stream)
        assert (result["samples"], result["top1"]) == (200, np.mean(picked == labels))
        assert (result["float_top1"], result["agreement"]) == (np.mean(in_float == labels), np.mean(picked == in_float))
        assert result["by_output"] == [round(sqnr(want, got), 1)] and result["agreement"] < 1
        assert result["wrong"] == list(map(str, np.flatnonzero(picked != labels)[:5]))
        worst = int(result["worst_samples"][0]["name"])
        assert sqnr(want[worst], got[worst]) < result["by_output"][0]
        assert result["worst_samples"][0]["sqnr_db"] < result["sqnr_db"] <= result["by_output"][0]
    assert build.report["evaluation"] == result


def test_the_command_gives_the_keys_that_its_arguments_allow_and_fills_the_page(case, tmp_path):
    folder, out = case[0], shutil.copytree(case[0] / "out", tmp_path / "out")
    (tmp_path / "mine.py").write_text("def hits(want, got, labels): return (got[0].argmax(-1).ravel() == labels).sum()")
    command = ["eval", out, "--inputs", folder / "x.npz"]
    labelled = json.loads(
        cli(*command, "--labels", folder / "y.npy", "--metric", "mine:hits", "--json", cwd=tmp_path).stdout
    )
    assert labelled["metric"] == round(200 * labelled["top1"]) and "sqnr_db" not in labelled
    done = cli(*command, "--model", folder / "model.pt2")
    assert "agreement" in done.stdout and "top-1" not in done.stdout and not done.stderr
    page = (out / "report.html").read_text()
    assert page.partition('id="errors"')[2].partition("</svg>")[0].count("<rect") == 200
    assert Build.load(out).report["evaluation"]["samples"] == 200


def test_data_is_streamed(case):
    folder, model, x, _ = case
    build, ahead, calls = Build.load(folder / "out"), [], []
    execute = build._executor()
    object.__setattr__(build, "_executor", lambda *_: lambda *args: calls.append(1) or execute(*args))

    def data():
        for index, sample in enumerate(x):
            ahead.append(index - len(calls))
            yield sample

    assert build.evaluate(data(), model=model)["samples"] == 200 and max(ahead) < 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "nothing to judge the outputs by"),
        ({"labels": [0] * 199}, "199 labels.*200 samples"),
        ({"labels": [5] * 200}, "the label 5, but the model's classes are 0 to 4"),
        ({"model": nn.Linear(16, 6)}, "outputs of shapes"),
        ({"model": torch.export.export(nn.Linear(8, 5), (torch.ones(1, 8),))}, r"inputs of shapes \[\[1, 8\]\]"),
        ({"labels": [0] * 200, "metric": lambda want, got: 1 / 0}, "the metric <lambda> failed: ZeroDivisionError"),
        ({"labels": [0] * 200, "stream": True, "reference": True}, "give one of them"),
    ],
)
def test_mistakes_are_named(case, arguments, message):
    with pytest.raises(ArmpipeError, match=message):
        Build.load(case[0] / "out").evaluate(case[2], **arguments)


def test_a_goal_in_top1_widens_until_it_holds():
    model, x = Function(lambda f, x: f(x) + 150, nn.Linear(16, 5)), normal(1, 16, samples=400)
    labels = model(x).argmax(-1).ravel().tolist()
    assert compiled(model, x, target=U85).evaluate(x, labels=labels)["top1"] < 0.9
    build = compiled(model, x, target=U85, labels=labels, max_top1_drop=2)
    assert (build.report["search"]["goal"], build.report["search"]["reached"]) == (98, True)
    assert build.evaluate(x, labels=labels, stream=True)["top1"] > 0.96
    with pytest.raises(ArmpipeError, match="needs labels"):
        compiled(model, x, target=U85, max_top1_drop=2)


def test_a_model_of_pixels_is_compared_after_its_normalisation():
    model, pixels = nn.Conv2d(3, 4, 3).eval(), torch.randint(256, (16, 1, 3, 6, 6), dtype=torch.uint8)
    options = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2]}
    build = armpipe.compile(model, (torch.ones(1, 3, 6, 6),), target=U55, calibration=pixels, **options)
    assert min(build.report["accuracy"]["sqnr_db"], build.evaluate(pixels, model=model)["sqnr_db"]) > 30


@pytest.mark.parametrize(
    ("operator", "operands"),
    [
        ("ADD", [2**31 - 1, 1]),
        ("INTDIV", [1, 0]),
        ("LOGICAL_LEFT_SHIFT", [1, 32]),
        ("ABS", [-(2**31)]),
    ],
)
def test_the_fast_path_refuses_what_the_reference_model_does(operator, operands):
    tosa = written(graph_of(builder().op(operator, *(tensor(INT32, 1) for _ in operands))))
    assert fast.run(tosa, [np.ones(1, np.int32) for _ in operands])
    for run in (fast.run, reference.run):
        with pytest.raises(Undefined):
            run(tosa, [np.array([value], np.int32) for value in operands])


@pytest.mark.parametrize(("target", "engine"), [("TOSA-1.0+INT", {"reference": True}), ("TOSA-1.0+FP", {})])
def test_a_division_by_zero_is_an_error_that_the_next_run_survives(target, engine):
    x, y = torch.tensor([[7, 9]]), torch.tensor([[2, 4]])
    build = compiled(torch.floor_divide, x, y, target=target)
    with pytest.raises(Undefined, match="divides by zero"):
        build.run((x, y * 0), **engine)
    assert build.run((x, y), **engine)[0].tolist() == [[3, 2]]


def test_a_damaged_file_is_refused_by_the_reader_or_gives_a_checked_graph():
    graph = graph_of(convolved(builder(), tensor(INT8, 1, 5, 5, 2), 3, (3, 3)))
    tosa, random, refused = written(graph), np.random.default_rng(0), 0
    np.testing.assert_array_equal(fast.run(b"", samples(graph), reader.read(tosa)), reference.run(tosa, samples(graph)))
    for position in random.integers(len(tosa), size=400):
        try:
            reader.read(tosa[:position] + bytes([tosa[position] ^ 0xFF]) + tosa[position + 1 :])
        except TosaError:
            refused += 1
    assert refused > 100

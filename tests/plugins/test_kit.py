"""armpipe.testing, plugins as objects, and the starts that new-plugin writes."""

import importlib
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import armpipe
from armpipe import ArmpipeError, api
from armpipe.cli.scaffold import write_plugin
from armpipe.testing import Example, check_plugin
from helpers import FP, MANY, U55, U85, Function, compiled, normal

X = torch.linspace(-2, 2, 24).reshape(4, 6)
INDEX = torch.arange(12).reshape(4, 3) % 4


def plugin(op, function, *checks, **keywords):
    return SimpleNamespace(
        __name__="mine",
        armpipe_visitors=api.hookimpl(lambda: [api.Visitor(op, function, **{"overrides": True} | keywords)]),
        armpipe_support_checks=api.hookimpl(lambda: [api.SupportCheck(op, c, limit="Some limit.") for c in checks]),
    )


@pytest.mark.parametrize(
    ("name", "examples"),
    [
        ("abs", None),
        ("pad", [Example(F.pad, X, (1, 2), mode="reflect")]),
        (
            "gather",
            [
                Example(torch.gather, X, 1, INDEX),
                Example(torch.gather, torch.randn(4, MANY), 1, INDEX, declined=(api.U55, api.U65)),
            ],
        ),
    ],
)
def test_our_own_plugins_pass(name, examples):
    outcomes = check_plugin(name, examples)
    assert len({outcome.target for outcome in outcomes}) == 7
    assert sum(outcome.status == "ok" for outcome in outcomes) > 10


@pytest.mark.parametrize(
    ("faulty", "example", "target", "complaint"),
    [
        (plugin("aten.neg", lambda b, x: b.mul(x, -1.2)), Example(torch.neg, X), U85, "differs from PyTorch"),
        (
            plugin("aten.flip", lambda b, x, dims: b.reverse(x, 0)),
            Example(torch.flip, X, [0]),
            FP,
            r"flip\(float32\[4, 6\], \[1\]\) on .* differs",
        ),
        (
            plugin("aten.exp", lambda b, x: b.op("EXP", x)),
            Example(torch.exp, X),
            FP,
            r"exp\(int32\[4, 6\]\).* promise too much",
        ),
        (
            plugin("aten.gather", lambda b, x, dim, index: b.reshape(b.take(x, 0, index), index.shape)),
            Example(torch.gather, torch.linspace(-2, 2, MANY), 0, INDEX.flatten(), declined=True),
            U55,
            "promise too much",
        ),
        (plugin("aten.neg", lambda b, x: x, lambda x: "never"), Example(torch.neg, X), FP, "it is declined: never"),
        (plugin("aten.neg", lambda b, x: b.mul(x, -1)), Example(torch.neg, X, declined=True), FP, "no support check"),
        (plugin("aten.neg", lambda b, x: x), Example(torch.abs, X), FP, "aten.abs, which the plugin does not claim"),
    ],
)
def test_a_faulty_plugin_fails(faulty, example, target, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check_plugin(faulty, [example], targets=[target], vary=target == FP)


def test_plugins_are_chosen_for_one_compile():
    def result(**options):
        return armpipe.compile(Function(torch.abs), (X,), target=FP, **options)

    doubled = plugin("aten.abs", lambda b, x: b.mul(b.aten("abs", x), 2))
    torch.testing.assert_close(result(plugins=[doubled])(X), 2 * X.abs())
    without = result(disable_plugins="abs")
    assert without.report["cpu_ops"] == {"aten.abs": 1} and b'"abs"' in without.files["recipe.toml"]
    torch.testing.assert_close(result()(X), X.abs())
    for options, message in [
        ({"disable_plugins": ["abz"]}, "no plugin 'abz'; did you mean 'abs'"),
        ({"plugins": ["abs"]}, "modules or instances"),
        ({"plugins": [object()]}, "implements no hook"),
        (
            {"plugins": [plugin("aten.abs", abs, overrides=False)]},
            "mine cannot be used: it conflicts with the plugin abs",
        ),
        ({"plugins": [plugin("aten.abs", abs, targets=api.U85)]}, "give a tuple of tags"),
        (
            {"plugins": [plugin("aten.abs", lambda b, x: 1 / 0)]},
            r"plugin mine failed on abs_1 \(aten.abs.*ZeroDivision",
        ),
    ]:
        with pytest.raises(ArmpipeError, match=message):
            result(**options)


def test_a_declined_layer_is_told_the_limit_and_the_command():
    build = compiled(torch.neg, normal(4), target=U85, effort=0, plugins=[plugin("aten.neg", abs, lambda x: "too odd")])
    assert re.search(r"too odd\n.*Some limit\. .*armpipe new-plugin NAME --op aten\.neg", repr(build))


@pytest.mark.parametrize(
    ("op", "start", "statuses"),
    [("torch.lgamma", "b.table(", {"ok"}), ("aten::softmax", "b.aten(", {"ok"}), ("median", "b.aten(", {"declined"})],
)
def test_a_new_plugin_for_a_known_operator_works_as_written(op, start, statuses, tmp_path, monkeypatch):
    name = "my_" + re.split("[.:]", op)[-1]
    write_plugin(tmp_path / name, op, "")
    monkeypatch.syspath_prepend(tmp_path / name / "src")
    written = importlib.import_module(name)
    assert start in Path(written.__file__).read_text()
    compile((tmp_path / name / "tests" / "test_plugin.py").read_text(), "test", "exec")
    assert {outcome.status for outcome in check_plugin(written, targets=[U85], vary=False)} == statuses


@pytest.mark.parametrize(
    ("name", "op", "message"),
    [
        ("my plugin", "mylib.warp", "cannot name a Python package"),
        ("numpy", "mylib.warp", "installed already"),
        ("taken", "mylib.warp", "exists"),
        ("fresh", "aten.erfinf", "did you mean 'aten.erf"),
        ("fresh", 'mylib.w"arp', "no operator's name"),
        ("fresh", "aten.relu_", "works in place"),
    ],
)
def test_a_bad_name_writes_nothing(name, op, message, tmp_path):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "notes").touch()
    with pytest.raises(ArmpipeError, match=message):
        write_plugin(tmp_path / name, op, "")
    assert [path.name for path in tmp_path.rglob("*")] == ["taken", "notes"]


def test_the_reference_names_every_method_of_the_builder():
    text = (Path(__file__).parents[2] / "docs" / "api.md").read_text()
    assert [name for name in dir(api.Builder) if name[0] != "_" and f"`{name}(" not in text] == []

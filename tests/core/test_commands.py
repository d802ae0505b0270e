"""check, explain and diff, the conventions of every command, and calling a build."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import typer
from torch import nn

import armpipe
from armpipe import ArmpipeError, Build
from armpipe.cli import app, main
from helpers import FP, MANY, U55, U85, Function, cli, compiled, normal


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """The command in this process: its exit code, standard output and standard error."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["armpipe", *line.split()])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def lookup(tmp_path):
    model = Function(lambda layer, x, index: layer(x).gather(1, index), nn.Linear(6, MANY))
    torch.export.save(torch.export.export(model, (torch.ones(2, 6), torch.ones(2, 3).long())), tmp_path / "m.pt2")


def test_check_needs_no_data_and_saves_nothing(command, lookup):
    code, out, err = command(f"check m.pt2 -t {U55}")
    assert (code, err, os.listdir()) == (0, "", ["m.pt2"])
    for words in ("1 of 2 operators", "run time", "must be small", "armpipe new-plugin NAME --op aten.gather"):
        assert words in out
    assert command(f"check m.pt2 -t {U55} --strict --quiet")[:2] == (1, "")
    assert json.loads(command(f"check m.pt2 -t {U85} --strict --json")[1])["cpu_ops"] == {}
    assert "aten.gather" in json.loads(command(f"check m.pt2 -t {U85} --disable-plugin gather --json")[1])["cpu_ops"]


def test_check_leaves_out_a_recipes_compression(command, lookup):
    Path("r.toml").write_text("[options]\ncompress = true\n")
    assert "2 of 2 operators" in command(f"check m.pt2 -t {U85} --recipe r.toml")[1]


def test_paths_of_the_wrong_kind_are_refused(command, lookup):
    for line, words in (
        ("run out --inputs x.npz -o .", "is a folder"),
        (f"compile m.pt2 -t {U85} -o out --calibration inputs_0=x.npz", "samples for inputs_0, but the method is"),
    ):
        code, _, err = command(line)
        assert code == 1 and words in err


def test_compile_keeps_results_apart_and_a_refused_format_loses_nothing(command, lookup):
    line = f"compile m.pt2 -t {U55} --random-calibration --effort 0 -o out"
    code, out, err = command(f"{line} --json --dump lower")
    assert (code, json.loads(out)) == (0, Build.load("out").report)
    assert "# after lower" in err and "warning: calibrated on random data" in err
    page = Path("out/report.html").read_bytes()
    assert command(f"{line} --quiet")[:2] == (0, "")
    assert Path("out/report.html").read_bytes() == page
    code, _, err = command(f"{line} --emit corstone-300 -t {U85} --name other")
    assert code == 1 and "Leave that format out of --emit" in err
    assert Build.load("out").report["name"] == "m"


def test_explain_ranks_costs_and_diff_finds_what_changed(command):
    model, x = nn.Sequential(nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 512)), normal(8, 16)
    reports = []
    for width in ("int8", "int16"):
        build = compiled(model, x, target=U55, effort=0, activations=width)
        build.save(width)
        reports.append(build.report)
    costs = json.loads(command("explain int8 --json")[1])["cycles"]
    assert (costs[0]["name"], costs[0]["macs"]) == ("2", 8 * 8 * 512)
    assert sum(cost["cycles"] for cost in costs) == reports[0]["cycles"]
    table = command("explain int8 --top 1")[1]
    assert f"{costs[0]['cycles']:,}" in table and f"{costs[0]['memory_cycles']:,} (memory)" in table

    changes = json.loads(command("diff int8 int16 --json")[1])
    assert changes["totals"]["cycles"] == [report["cycles"] for report in reports]
    assert changes["settings"] == {"options.activations": ["int8", "int16"]}
    assert changes["ports"]["inputs.input.dtype"] == ["int8", "int16"]
    assert f"{reports[1]['cycles'] / reports[0]['cycles'] - 1:+.1%}" in command("diff int8 int16")[1]
    assert [key for key, pairs in json.loads(command("diff int8 int8 --json")[1]).items() if pairs] == ["totals"]

    for damage in ({"layers": None}, {"layers": [{}]}, {"accuracy": 3}):
        Path("int8/report.json").write_text(json.dumps(reports[0] | damage))
        for line in ("explain int8", "diff int8 int16"):
            code, _, err = command(line)
            assert code == 1 and "damaged" in err


@pytest.mark.parametrize(
    ("error", "code", "words"),
    [
        (ArmpipeError("no such [b]thing"), 1, "no such [b]thing"),
        (KeyError("cycles\nand more"), 3, "a bug in armpipe: KeyError"),
        (OSError(28, "No space left on device", "scratch"), 4, "scratch: No space left on device"),
        (MemoryError(), 4, "out of memory"),
        (KeyboardInterrupt(), 130, "interrupted"),
    ],
)
def test_any_failure_is_one_line_with_its_code(command, monkeypatch, error, code, words):
    def fail(_):
        raise error

    monkeypatch.setattr(Build, "load", fail)
    ending, out, err = command("explain out")
    assert (ending, out, len(err.splitlines())) == (code, "", 1) and words in err
    assert "Traceback" in command("explain out --traceback")[2]


def test_every_command_has_an_example_and_json(command):
    commands = typer.main.get_command(app).commands
    for name in commands:
        code, out, _ = command(f"{name} --help")
        assert code == 0 and f"Example: armpipe {name}" in out and "--json" in out
    assert command("compile")[0] == 2


def test_targets_complete_and_colour_can_be_turned_off():
    words = {"_ARMPIPE_COMPLETE": "complete_bash", "COMP_WORDS": "armpipe check -t ethos-u6", "COMP_CWORD": "3"}
    assert cli(env=os.environ | words).stdout.split() == ["ethos-u65-256", "ethos-u65-512"]
    terminal = os.environ | {"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": ""}
    assert "\x1b[31m" in cli("explain", "absent", env=terminal).stderr
    assert "\x1b[" not in cli("explain", "absent", env=terminal | {"NO_COLOR": "1"}).stderr


def test_a_build_is_called_like_its_model():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x, gain):
            self.total.add_(x)
            return {"total": self.total * gain, "sign": x > 0}

    x, gain = torch.randn(3), torch.tensor(2.0)
    build, model = armpipe.compile(Counter(), (x, gain), target=FP), Counter()
    for _ in range(2):
        torch.testing.assert_close(build(x, gain=gain), model(x, gain))
    build.reset()
    np.testing.assert_allclose(build(x.numpy(), gain.numpy())["total"], 2 * x.numpy(), strict=True)
    with pytest.raises(ArmpipeError, match="takes the tensors x, gain"):
        build(x)
    with pytest.raises(ArmpipeError, match=r"shape \[2, 3\], but the build takes \[3\]"):
        build(torch.ones(2, 3), gain)
    pair = armpipe.compile(Function(lambda x: (x + 1, x * 2)), (x,), target=FP)
    torch.testing.assert_close(pair(x), (x + 1, x * 2))
    assert repr(pair).startswith(f"<armpipe.Build {FP}: 2 of 2 operators")

"""Plugins as packages: scaffolded, installed with pip, used and uninstalled, in an environment of their own."""

import ast
import json
import os
import re
import shutil
import site
import subprocess
import venv
from pathlib import Path

import numpy as np
import pytest

from armpipe.runtime.accuracy.sqnr import sqnr

ROOT = Path(__file__).parents[2]
USE_EXAMPLES = """
import armpipe, torch
from armpipe_space_shift.ops import space_shift

class Model(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.gelu(space_shift(x, 2))

x = torch.randn(8, 1, 4, 6, 6)
torch.export.save(torch.export.export(Model(), (x[0],)), "model.pt2")
errors = []
for disabled in ([], ["fast-gelu"], ["fast-gelu", "space-shift"]):
    build = armpipe.compile("model.pt2", target="TOSA-1.0+FP", disable_plugins=disabled)
    assert build.report["cpu_ops"] == ({"example.space_shift": 1} if "space-shift" in disabled else {})
    errors.append((build(x[0]) - Model()(x[0])).abs().max())
assert 0.01 < errors[0] < 0.021 and max(errors[1:]) < 1e-4, errors
"""


@pytest.fixture
def shell(tmp_path):
    """Runs commands in a new environment that borrows this one's packages, without a network."""
    venv.create(tmp_path / "env")
    (own,) = (tmp_path / "env").glob("lib/*/site-packages")
    (own / "borrowed.pth").write_text("\n".join(f"import site; site.addsitedir({p!r})" for p in site.getsitepackages()))
    tools = "".join(f'{tool}() {{ python -m {tool} "$@"; }}\n' for tool in ("armpipe", "pip", "pytest"))
    variables = {"PATH": f"{tmp_path}/env/bin:{os.environ['PATH']}", "PIP_NO_BUILD_ISOLATION": "0", "PIP_NO_DEPS": "1"}

    def run(script, code=0):
        command = ["bash", "-ec", tools + script]
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stderr if code else done.stdout

    run.packages = own
    return run


def write_block(folder, block):
    """A block names its file in its first line. In a file that exists, it replaces the function of its name."""
    comment, code = block.split("\n", 1)
    path = folder / comment.removeprefix("# ")
    if path.exists():
        name, lines = ast.parse(code).body[0].name, path.read_text().splitlines(keepends=True)
        (old,) = (node for node in ast.parse("".join(lines)).body if getattr(node, "name", "") == name)
        code = "".join([*lines[: old.lineno - 1], code, *lines[old.end_lineno :]])
    path.write_text(code)


def test_the_tutorial_puts_a_custom_operator_on_the_u85(shell, tmp_path):
    blocks = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / "docs" / "plugins.md").read_text(), re.DOTALL)
    assert sum(block.count("\n") for language, block in blocks if language == "python") < 30
    shell(blocks[0][1])
    assert "2 passed" in shell("pytest snake")
    for language, block in blocks[1:]:
        shell(block) if language == "sh" else write_block(tmp_path, block)
    report = json.loads((tmp_path / "out" / "report.json").read_text())
    assert (report["operators"], report["cpu_ops"]) == (2, {})
    assert report["accuracy"]["sqnr_db"] > 30
    for name, old, new in (
        ("model.py", "2.0", "200.0"),
        ("snake/src/snake/__init__.py", "OP, why_not,", "OP, why_not, targets=(api.ETHOS_U,),"),
    ):
        (tmp_path / name).write_text((tmp_path / name).read_text().replace(old, new))
    shell("python model.py")
    printed = shell("armpipe compile model.pt2 --target ethos-u85-256 --calibration samples.npz --emit c -o mixed")
    assert "its scale is over 100" in printed and (tmp_path / "mixed" / "model.c").exists()


def test_the_example_plugins_install_work_and_uninstall(shell, tmp_path):
    def owners():
        return {entry["op"]: entry["plugin"] for entry in json.loads(shell("armpipe list-ops --json"))}

    shutil.copytree(ROOT / "examples" / "plugins", tmp_path / "copies")
    shell("pip install ./copies/space-shift ./copies/fast-gelu")
    assert owners().items() >= {("example.space_shift", "space-shift"), ("aten.gelu", "fast-gelu")}
    listed = {entry["name"]: entry for entry in json.loads(shell("armpipe plugins --json"))}
    assert listed["fast-gelu"] == {
        "name": "fast-gelu",
        "distribution": "armpipe-fast-gelu",
        "version": "0.1.0",
        "hooks": ["armpipe_visitors"],
        "problem": None,
    }
    (tmp_path / "use.py").write_text(USE_EXAMPLES)
    shell("armpipe check-plugin space-shift -t ethos-u55-128 -t ethos-u85-256")
    shell("armpipe check-plugin fast-gelu; python use.py")
    shell("pip uninstall --yes armpipe-space-shift armpipe-fast-gelu")
    assert owners()["aten.gelu"] == "activations" and "example.space_shift" not in owners()
    assert "example.space_shift" in shell("armpipe check model.pt2 -t ethos-u85-256", code=1)


def test_faulty_plugins_are_named_while_the_rest_work(shell):
    hook = "from armpipe import api\n@api.hookimpl\ndef {}(): return [api.Visitor({!r}, lambda b, x: x)]\n".format
    faults = {
        "crashes": ("import absent_module", "No module named 'absent_module'"),
        "exits": ("raise SystemExit('no licence')", "no licence"),
        "future": ("ARMPIPE_API = 2", "written for API version 2"),
        "misspelt": (hook("armpipe_vistors", "aten.erfinv"), "armpipe_vistors"),
        "colons": (hook("armpipe_visitors", "aten::erfinv"), "name operators as in"),
        "rival": (hook("armpipe_visitors", "aten.abs.default"), "conflicts with the plugin abs"),
        "left": (hook("armpipe_visitors", "mylib.warp"), "conflicts with the plugin right"),
        "right": (hook("armpipe_visitors", "mylib.warp"), "conflicts with the plugin left"),
    }
    record = shell.packages / "faulty-1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: faulty\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text("\n".join(["[armpipe]", *(f"{name} = {name}" for name in faults)]))
    for name, (code, _) in faults.items():
        (shell.packages / f"{name}.py").write_text(code)
    problems = {
        each["name"]: each["problem"] for each in json.loads(shell("armpipe plugins --json")) if each["problem"]
    }
    assert problems.keys() == faults.keys()
    for name, (_, cause) in faults.items():
        assert cause in problems[name]
    assert "aten.abs  (plugin abs)" in shell("armpipe list-ops")


USE_BACKEND = """
import numpy as np, torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4), nn.AvgPool1d(2))
x = torch.randn(64, 1, 8)
torch.export.save(torch.export.export(model, (x[0],)), "model.pt2")
np.savez("x.npz", x.numpy())
np.save("expected.npy", model(x).detach().numpy())
"""


def test_the_example_back_end_installs_compiles_and_runs(shell, tmp_path):
    shutil.copytree(ROOT / "examples" / "plugins" / "dense-engine", tmp_path / "dense-engine")
    (tmp_path / "model.py").write_text(USE_BACKEND)
    shell("pip install ./dense-engine; python model.py")
    assert {"dense-64", "ethos-u55-128"} <= {each["name"] for each in json.loads(shell("armpipe list-targets --json"))}
    report = json.loads(shell("armpipe compile model.pt2 -t dense-64 --calibration x.npz -o out --json"))
    assert report["verification"]["verified"] and report["cycles"] > 0
    assert list(report["cpu_ops"]) == ["aten.avg_pool1d"]
    shell("armpipe verify out; armpipe run out --stream --inputs x.npz -o y.npz")
    assert sqnr(np.load(tmp_path / "expected.npy"), np.load(tmp_path / "y.npz")["output"]) > 30
    shell("pip uninstall --yes armpipe-dense-engine")
    assert "unknown target 'dense-64'" in shell("armpipe run out --inputs x.npz -o y.npz", code=1)

"""armpipe as users install it: outside the checkout, from a wheel or from git."""

import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import onnx_files
import pytest

from tflite_files import Net, options

ROOT = Path(__file__).parents[1]
COMPILE = """
import armpipe, torch
assert armpipe.__file__.startswith(__import__("sys").prefix), armpipe.__file__
samples = torch.randn(32, 8)
build = armpipe.compile(torch.nn.Linear(8, 4), (samples[:1],), target="ethos-u85-256", calibration=samples)
assert not build.report["cpu_ops"] and not build.report["notices"] and build.report["cycles"]
torch.export.save(torch.export.export(torch.nn.Linear(8, 4), (samples[:1],)), "model.pt2")
for file in ("model.pt2", "model.onnx", "model.tflite"):
    build = armpipe.compile(file, board="alif-e7", calibration=samples, emit="c")
    assert build.report["verification"]["verified"] and build.report["accuracy"]["sqnr_db"] > 25, file
"""


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_compiles_a_model(way, tmp_path):
    source = tmp_path / "source"
    for folder in ("core", "plugins"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    if way == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=source)
        (package,) = (source / "dist").iterdir()
    else:
        run("git", "init", cwd=source), run("git", "add", ".", cwd=source)
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "copy", cwd=source)
        package = f"git+{source.as_uri()}"

    # The new environment borrows the dependencies. A path in a .pth file does not bring the editable install.
    venv.create(tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    (own,) = (tmp_path / "env").glob("lib/*/site-packages")
    (own / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    run(
        python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed", package, cwd=tmp_path
    )
    shutil.rmtree(source)
    onnx_files.written(tmp_path, "g (float[1, 8] x) => (float[1, 4] y) { y = MatMul(x, w) }", w=(8, 4))
    x = (net := Net()).input(1, 8)
    net.out("FULLY_CONNECTED", [x, *net.weights(x, (4, 8))], (1, 4), options("FullyConnected"))
    net.save(tmp_path / "model.tflite")
    run(python, "-c", COMPILE, cwd=tmp_path)
    assert "aten.abs" in run(tmp_path / "env" / "bin" / "armpipe", "list-ops", cwd=tmp_path)


def test_the_audio_example_is_whole_on_a_u55_and_keeps_its_accuracy(tmp_path):
    lines = run(sys.executable, ROOT / "examples" / "whistles.py", cwd=tmp_path).splitlines()
    in_float, compiled = (float(line.split()[1].rstrip("%")) for line in lines[-2:])
    assert "ethos-u55-128" in lines[1] and lines[-1].endswith("the executed stream")
    assert in_float > 93 and compiled >= in_float - 1.5


def test_the_digits_example_keeps_its_accuracy(tmp_path):
    lines = run(sys.executable, ROOT / "examples" / "digits.py", cwd=tmp_path).splitlines()
    in_float, in_int8 = (float(line.split()[1].rstrip("%")) for line in lines[-2:])
    assert lines[-1].endswith("the executed stream")
    assert in_float > 97 and in_int8 >= in_float - 0.6

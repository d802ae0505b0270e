import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import armpipe
from armpipe.runtime.accuracy.sqnr import sqnr
from helpers import MANY, U55, U85, Function, cli, expected, normal


def save(folder, model, *columns):
    program = torch.export.export(model.eval(), tuple(column[0] for column in columns))
    torch.export.save(program, folder / "model.pt2")
    np.savez(folder / "data.npz", *(column.numpy() for column in columns))
    return folder / "model.pt2", folder / "data.npz"


@pytest.fixture(scope="module")
def cnn(tmp_path_factory):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4))
    x = normal(1, 3, 8, 8)
    return *save(tmp_path_factory.mktemp("cnn"), model, x), expected(model, x)[0]


def test_compile_and_run_keep_the_contract(cnn, tmp_path):
    model, data, wanted = cnn
    done = cli(
        "compile", model, "--target", U85.upper(), "--calibration", data, "-o", tmp_path / "out", "--dump", "finish"
    )
    assert done.returncode == 0, done.stderr
    for words in ("5 of 5 operators", "Vela's estimate", "RAM", "dB", "# after finish", "tosa.CONV2D"):
        assert words in done.stdout
    report = json.loads((tmp_path / "out" / "report.json").read_text())
    assert (report["format"], report["target"], report["cpu_ops"], report["state"]) == (1, U85, {}, [])
    assert [(port["shape"], port["dtype"]) for port in report["inputs"]] == [([1, 3, 8, 8], "int8")]
    assert 0 < report["seconds"]["lowering"] <= report["seconds"]["total"]
    assert sum(layer["cycles"] for layer in report["layers"]) == report["cycles"]
    (partition,) = report["partitions"]
    assert (tmp_path / "out" / partition["tosa"]).is_file()

    assert cli("run", tmp_path / "out", "--inputs", data, "-o", tmp_path / "y.npz").returncode == 0
    (actual,) = np.load(tmp_path / "y.npz").values()
    assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
    assert sqnr(wanted, actual) > 30


def test_cpu_work_is_reported_runs_from_the_folder_and_fails_strict(tmp_path):
    model = Function(
        lambda first, second, x, index: second(first(x).gather(1, index)), nn.Linear(6, MANY), nn.Linear(3, 4)
    )
    columns = normal(2, 6), torch.randint(8, (32, 2, 3))
    path, data = save(tmp_path, model, *columns)
    done = cli("compile", path, "-t", U55, "--calibration", data, "-o", tmp_path / "out")
    assert "on the CPU" in done.stdout and "aten.gather" in done.stdout and "run time" in done.stdout
    build = armpipe.Build.load(tmp_path / "out")
    assert (build.report["cpu_ops"], len(build.report["partitions"])) == ({"aten.gather": 1}, 2)
    assert sqnr(expected(model, *columns)[0], build.run(data)[0]) > 30
    with pytest.raises(armpipe.ArmpipeError, match=r"(?s)--strict.*aten\.gather"):
        armpipe.compile(path, target=U55, calibration=data, strict=True)


def test_a_mistake_gets_one_line_and_no_traceback(cnn, tmp_path):
    done = cli("compile", cnn[0], "--target", "ethos-u85-257", "-o", tmp_path / "out")
    assert (done.returncode, done.stdout) == (1, "")
    assert "Did you mean ethos-u85-256?" in done.stderr and len(done.stderr.splitlines()) == 1
    assert not (tmp_path / "out").exists()


def test_each_mistake_names_its_cause(cnn, tmp_path):
    model, data, _ = cnn
    np.savez(tmp_path / "wrong.npz", np.zeros((4, 1, 3, 9, 9), np.float32))
    for path, calibration, message in [
        (tmp_path / "absent.pt2", data, "absent.pt2: no such file"),
        (data, data, r"no \.pt2 file"),
        (model, None, "needs calibration data"),
        (model, tmp_path / "absent.npz", "absent.npz: no such file"),
        (model, tmp_path / "wrong.npz", r"has shape \[4, 1, 3, 9, 9\].*\[1, 3, 8, 8\]"),
    ]:
        with pytest.raises(armpipe.ArmpipeError, match=message):
            armpipe.compile(path, target=U85, calibration=calibration)


@pytest.mark.parametrize("arguments", [["list-ops", "--json"], ["--help"], ["--version"]])
def test_listing_imports_no_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "armpipe", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "armpipe.cli" in imported and "torch" not in imported
    if "list-ops" in arguments:
        assert {entry["op"]: entry["plugin"] for entry in json.loads(done.stdout)}["aten.gather"] == "gather"

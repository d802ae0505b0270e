"""Each kind of bad input gets one message with its cause and a remedy, and costs the user nothing."""

import io
import os
import pickle
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

import armpipe
from armpipe import ArmpipeError
from armpipe.data import samples
from armpipe.ir.dtypes import DType
from helpers import FP, INT, U55, Function, cli, compiled, normal

X = np.ones((4, 2, 8), np.float32)


def written(write, *things, **keywords):
    buffer = io.BytesIO()
    write(*things, buffer, **keywords)
    return buffer.getvalue()


def numpy_file(save, *arrays):
    return written(lambda buffer: save(buffer, *arrays))


def flipped(data, position):
    return data[:position] + bytes([data[position] ^ 0x55]) + data[position + 1 :]


@pytest.fixture(scope="module")
def layer():
    return nn.Linear(8, 4).eval()


@pytest.fixture(scope="module")
def pt2(layer):
    return written(torch.export.save, torch.export.export(layer, (torch.randn(2, 8),)))


MODELS = {
    "it is empty": lambda pt2, layer: b"",
    "it is cut short": lambda pt2, layer: pt2[: len(pt2) // 2],
    "Bad CRC": lambda pt2, layer: flipped(pt2, pt2.index(layer.weight.detach().numpy().tobytes())),
    "of another format": lambda pt2, layer: b"GGUF" + bytes(100),
    "git lfs pull": lambda pt2, layer: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
    "a state dict": lambda pt2, layer: written(torch.save, layer.state_dict()),
    "a pickle": lambda pt2, layer: written(torch.save, layer, _use_new_zipfile_serialization=False),
    "a TorchScript model": lambda pt2, layer: written(torch.jit.save, torch.jit.trace(layer, torch.ones(8))),
    "an .npz file": lambda pt2, layer: numpy_file(np.savez, X),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("cause", MODELS)
def test_a_file_that_is_no_model_is_named_for_what_it_is(tmp_path, pt2, layer, cause):
    (tmp_path / "model.pt2").write_bytes(MODELS[cause](pt2, layer))
    with pytest.raises(ArmpipeError, match=rf"^\S*model.pt2 is no .pt2 file.*{cause}.*; write one with torch.export"):
        armpipe.compile(tmp_path / "model.pt2", target=FP)


@pytest.mark.filterwarnings("ignore")
def test_an_object_that_is_no_model(tmp_path, layer):
    example = (torch.ones(8),)
    for model, cause in [
        (layer.state_dict(), "expected a torch.nn.Module.*not OrderedDict"),
        (torch.jit.trace(layer, example), "TorchScript"),
        (tmp_path, "is a folder"),
    ]:
        with pytest.raises(ArmpipeError, match=cause):
            armpipe.compile(model, example, target=FP)
    with pytest.raises(ArmpipeError, match="has a shape but no values"):
        armpipe.compile(nn.Linear(8, 4, device="meta"), (torch.ones(8, device="meta"),), target=FP)


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm1d(4)], ids=["dropout", "batch norm"])
def test_a_file_saved_in_training_mode(tmp_path, layer):
    torch.export.save(torch.export.export(layer.train(), (torch.randn(2, 4),)), tmp_path / "model.pt2")
    with pytest.raises(ArmpipeError, match=r"training mode; call model.eval\(\)"):
        armpipe.compile(tmp_path / "model.pt2", target=FP)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("0.weight", np.nan, "0.weight hold NaN"),
        ("0.bias", np.inf, "0.bias hold infinity"),
        ("1.running_var", np.nan, "1.running_var hold NaN"),
    ],
)
def test_weights_that_are_no_numbers(name, value, cause):
    model = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4))
    model.state_dict()[name][1] = value
    with pytest.raises(ArmpipeError, match=cause):
        compiled(model, normal(2, 8), target=INT)


def test_frozen_infinite_weights():
    model = nn.Linear(8, 4).requires_grad_(False)
    model.weight[0, 0] = np.inf
    with pytest.raises(ArmpipeError, match=r"aten.linear.*hold NaN or infinity"):
        compiled(model, normal(2, 8), target=INT)


def test_tensors_without_elements():
    with pytest.raises(ArmpipeError, match="has no elements"):
        armpipe.compile(nn.Linear(8, 4), (torch.ones(0, 8),), target=FP)
    build = compiled(Function(lambda x: torch.cat([x[:, :0] * 2, x], 1)), normal(2, 8), target=FP)
    np.testing.assert_array_equal(build.run(X)[0], X)


def lying_header():
    header = {"descr": "<f4", "fortran_order": False, "shape": (1 << 40, 2, 8)}
    return written(lambda buffer: np.lib.format.write_array_header_1_0(buffer, header)) + bytes(64)


def zipped(data):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("x.npy", data)
    return buffer.getvalue()


NPY, NPZ = numpy_file(np.save, X), numpy_file(np.savez, X)
DATA = {
    "empty": (b"", "empty or cut short"),
    "half an npz": (NPZ[:200], "cut short"),
    "half an npy": (NPY[:200], "cut short"),
    "a changed byte": (flipped(NPZ, 250), "Bad CRC"),
    "a broken header": (NPY.replace(b"(4, 2, 8)", b"(4, 2, 8 "), ""),
    "an npy that claims terabytes": (lying_header(), "cut short"),
    "an npz that claims terabytes": (zipped(lying_header()), ""),
    "text": (b"0.5,0.25,0.125,0.5,0.25\n", "another format"),
    "from torch.save": (written(torch.save, torch.ones(3)), "another format"),
    "a pickle": (pickle.dumps(X), "another format"),
    "objects in an npy": (numpy_file(np.save, np.array([{}, None])), "Python objects"),
    "objects in an npz": (numpy_file(np.savez, np.array([{}, None])), "Python objects"),
}


@pytest.mark.parametrize("kind", DATA)
def test_a_damaged_calibration_file(tmp_path, kind):
    data, cause = DATA[kind]
    (tmp_path / "data.npz").write_bytes(data)
    with pytest.raises(ArmpipeError, match=rf"data.npz is no .npz or .npy file.*{cause}.*write it with numpy.savez"):
        samples.read(tmp_path / "data.npz", {"x": ((2, 8), DType.FP32)})


RECIPE = '[options]\nactivations = "int16"\n\n[modules."head"]\ncpu = true\n'


@pytest.mark.parametrize(
    ("option", "data", "cause"),
    [
        ("recipe", RECIPE[:28].encode(), "no valid TOML"),
        ("recipe", RECIPE.encode("utf-16"), "save it as UTF-8"),
        ("recipe", (RECIPE * 2).encode(), r"no valid TOML.*line 6"),
        ("recipe", b"options = 3", "must be a table"),
        ("recipe", b'{"options": {}}', "no valid TOML"),
        ("recipe", NPZ, "UTF-8|TOML"),
        ("vela_config", b"", r"has no \[System_Config.NAME\] section"),
        ("vela_config", b"[System_Config.A]\ncore_clock=1e9\n[Memory_Mo", "no valid .ini file"),
        (
            "vela_config",
            b"[System_Config.A]\ncore_clock=fast\n[Memory_Mode.B]\n",
            "core_clock=fast, which must be a number",
        ),
        ("vela_config", NPZ, "UTF-8|no valid .ini"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_recipe_or_ini_file(tmp_path, layer, option, data, cause):
    (tmp_path / "settings").write_bytes(data)
    with pytest.raises(ArmpipeError, match=f"settings.*({cause})"):
        armpipe.compile(layer, (torch.ones(8),), target=U55, **{option: tmp_path / "settings"})


def test_a_recipe_may_have_a_byte_order_mark_and_crlf(tmp_path, layer):
    (tmp_path / "recipe.toml").write_bytes('[options]\r\nname = "mine" \r\n'.encode("utf-8-sig"))
    assert compiled(layer, normal(8), target=FP, recipe=tmp_path / "recipe.toml").report["name"] == "mine"


# Python imports this at its start, so it kills each of Vela's processes as a crash in its native code would.
CRASH = """
import os, sys
if sys.orig_argv[-1].endswith("vela/worker.py"):
    sys.stdin.buffer.read(1)
    os.kill(os.getpid(), 9)
"""


def test_a_crash_of_vela_leaves_the_previous_build_whole(tmp_path, pt2):
    (tmp_path / "model.pt2").write_bytes(pt2)
    (tmp_path / "sitecustomize.py").write_text(CRASH)
    out = tmp_path / "out"
    armpipe.compile(tmp_path / "model.pt2", target=U55, calibration=X, effort=0).save(out)
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    search = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    arguments = ["compile", tmp_path / "model.pt2", "--target", U55, "--random-calibration", "-o", out]
    done = cli(*arguments, env=os.environ | {"PYTHONPATH": search})
    assert done.returncode == 1
    assert "Vela crashed" in done.stderr and "Traceback" not in done.stderr
    assert {path.name: path.read_bytes() for path in out.iterdir()} == before

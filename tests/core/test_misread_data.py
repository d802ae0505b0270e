"""Files as people really save them, classes that could be numbered in two ways, sequences, and files not to lose."""

import errno
import json
import os
import struct
import sys
import tempfile

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image
from torch import nn

import armpipe
from armpipe import ArmpipeError, Build
from armpipe.cli import main
from helpers import FP, U55, Function, check, compiled, expected, normal, sqnr


def identity(*shape, **options):
    return armpipe.compile(Function(lambda x: x * 1), (torch.ones(shape),), target=FP, **options)


@pytest.fixture(scope="module")
def two():
    return identity(1, 2)


@pytest.fixture(scope="module")
def three():
    return identity(1, 3)


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["armpipe", *line.split()])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, " ".join(capsys.readouterr().err.split())

    return run


def written(folder, **texts):
    for name, text in texts.items():
        path = folder / name.replace("__", "/").replace("_", ".")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


# Rows


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("1,125;2,250\n", [[1.125, 2.25]]),
        ("1;2\n" * 30 + "1,5;2\n", [[1, 2]] * 30 + [[1.5, 2]]),
        ("1\t2\n" * 30 + "1,5\t2\n", [[1, 2]] * 30 + [[1.5, 2]]),
        ("t (°C),p (µbar)\r\n1.5,2\r\n".encode("cp1252"), [[1.5, 2]]),
        ("# a b\n1.500000000000000000e+00 -2.000000000000000000e+00\n", [[1.5, -2]]),
        ("a  b\n 1.5   2\n-3.0  4\n", [[1.5, 2], [-3, 4]]),
    ],
)
@pytest.mark.parametrize("name", ["x_csv", "x_txt"])
def test_ordinary_rows(two, tmp_path, text, rows, name):
    assert two.run(written(tmp_path, **{name: text}))[0][:, 0].tolist() == rows


@pytest.mark.parametrize("header", ["400,410,420", "400.5,401.25,402.75", "900,700,650"])
def test_a_header_of_numbers_is_asked_about(three, tmp_path, header):
    file = written(tmp_path, x_csv=f"{header}\n0.5,0.25,0.75\n0.25,0.5,0\n0.5,0,0.25\n")
    with pytest.raises(ArmpipeError, match=r"line 1 .*--header"):
        three.run(file)
    assert (len(three.run(file, header=True)[0]), len(three.run(file, header=False)[0])) == (3, 4)


def test_the_files_of_a_folder_are_aligned_by_their_headers(three, tmp_path):
    written(tmp_path, a_csv="x,y,°z\n1,2,3\n", b_csv="°z,x,Y\n3,1,2\n".encode("cp1252"), c_csv="1,2,3\n")
    assert three.run(tmp_path)[0][:, 0].tolist() == [[1, 2, 3]] * 3
    written(tmp_path, d_csv="x,y,w\n1,2,3\n")
    with pytest.raises(ArmpipeError, match=r"d\.csv has the columns x, y, w"):
        three.run(tmp_path)


# Pictures and sound


def test_no_picture_or_sound_in_a_folder_is_dropped(tmp_path):
    for name in ("a.png", "b.jfif", "c.jpe"):
        Image.new("L", (4, 4), 255).save(tmp_path / name, "PNG" if name == "a.png" else "JPEG")
    assert identity(1, 1, 4, 4).run(tmp_path, mean=0)[0].sum() == 3 * 16
    (sounds := tmp_path / "sounds").mkdir()
    for name in ("a.wav", "b.mp3", "c.ogg"):
        soundfile.write(sounds / name, np.sin(np.arange(8000) / 5) / 2, 16000)
    build = identity(1, 8000)
    np.testing.assert_allclose(build.run(sounds, sample_rate=16000, crop=True)[0].std((1, 2)), [0.354] * 3, atol=0.03)
    written(sounds, d_m4a="sound")
    with pytest.raises(ArmpipeError, match=r"cannot decode .*d\.m4a"):
        build.run(sounds, sample_rate=16000, crop=True)


@pytest.mark.parametrize("claimed", [0, 200])
def test_a_wav_file_whose_header_was_never_finished(tmp_path, claimed):
    wave = np.sin(np.arange(800) / 5) / 2
    soundfile.write(tmp_path / "a.wav", wave, 16000, "PCM_16")
    content = bytearray((tmp_path / "a.wav").read_bytes())
    struct.pack_into("<I", content, 4, 36 + claimed)
    struct.pack_into("<I", content, 40, claimed)
    (got,) = identity(1, 800).run(written(tmp_path, a_wav=bytes(content)), sample_rate=16000, crop=True)
    np.testing.assert_allclose(got[0, 0], wave, atol=1e-4)


def test_nan_is_refused_where_it_has_no_code():
    x, model = normal(1, 4), lambda x: x.nan_to_num(3) * 2
    spoilt = torch.tensor([[torch.nan, 1, 1, 1]])
    assert compiled(model, x, target=FP)(spoilt).tolist() == [[6, 2, 2, 2]]
    build = compiled(model, x, target=U55, effort=0)
    for run in (build, build.run, lambda x: build.evaluate(x, labels=[0])):
        with pytest.raises(ArmpipeError, match=r"holds NaN.*nan_to_num"):
            run(spoilt)


def test_writes_through_a_mask_are_selections():
    def model(x, m):
        y, z = x * 2, x * 3
        y[:, m] = 0.5
        y[:, m, [1]] = -1
        z[:, m] = torch.arange(4.0)
        return y, z, torch.ops.aten.index_put(x, [None, m, None], torch.tensor(1.0))

    check(model, normal(2, 6, 4), normal(6) > 0, target=U55, effort=0)


# Sequences


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1, 8))

    def forward(self, x):
        return self.total.add_(x) * 1


@pytest.mark.parametrize("crop", [None, True])
def test_recordings_are_cut_into_frames_and_each_starts_afresh(tmp_path, crop):
    waves = [torch.rand(count, 1, 8) - 0.5 for count in (40, 25, 3)]
    for index, wave in enumerate(waves):
        soundfile.write(tmp_path / f"{index}.wav", wave.flatten(), 8000, "FLOAT")
    build = armpipe.compile(Total(), (waves[0][0],), target=U55, calibration=tmp_path, sample_rate=8000, crop=crop)
    want = torch.cat([wave.cumsum(0) for wave in waves]).numpy()
    assert sqnr(want, build.run(tmp_path, stream=True)[0]) > 20


def test_arrays_mark_their_sequences(tmp_path):
    x, build = normal(1, 8, samples=5), armpipe.compile(Total(), (torch.ones(1, 8),), target=FP)
    want = torch.cat([x[:3].cumsum(0), x[3:].cumsum(0)])
    np.savez(tmp_path / "x.npz", x=x, sequence=[7, 7, 7, 2, 2])
    for source in (tmp_path / "x.npz", [{"x": x[:2], "sequence": 0}, {"x": x[2:], "sequence": [0, 1, 1]}]):
        np.testing.assert_allclose(build.run(source)[0], want, atol=1e-6)
    with pytest.raises(ArmpipeError, match="5 samples, but its array 'sequence' has 2"):
        build.run({"x": x, "sequence": [0, 3]})


# Classes


def folder_of(root, names, order):
    """A sample for each name, on which the identity is a perfect classifier of the classes `order`."""
    for name in names:
        (root / name).mkdir(parents=True)
        np.save(root / name / "x.npy", np.eye(len(order), dtype=np.float32)[None, order.index(name.split("/")[-1])])
    return root


def test_a_class_that_the_test_data_lacks(three, tmp_path):
    order = ["ant", "bee", "cat"]
    some = folder_of(tmp_path / "some", order[1:], order)
    with pytest.raises(ArmpipeError, match=r"has 2 classes .* tells 3 apart.*--classes"):
        three.evaluate(some)
    assert three.evaluate(some, classes="ant,bee,cat")["top1"] == 1
    assert three.evaluate(some, labels=written(tmp_path, labels_txt="ant\nbee\ncat\n"))["top1"] == 1
    identity(1, 3, calibration=folder_of(tmp_path / "all", order, order)).save(tmp_path / "out")
    table = written(tmp_path, x_csv="a,b,c,kind\n0,1,0,bee\n0,0,1,cat\n")
    build = Build.load(tmp_path / "out")
    assert build.evaluate(some)["top1"] == build.evaluate(table, label_column="kind")["top1"] == 1
    with pytest.raises(ArmpipeError, match="the class 'dog'"):
        build.evaluate(folder_of(tmp_path / "other", ["dog"], ["", "", "dog"]))


def test_the_root_of_a_data_set_is_not_its_classes(two, tmp_path):
    for parts in (("train", "val"), ("monday", "tuesday")):
        root = folder_of(tmp_path / parts[0], [f"{part}/{name}" for part in parts for name in "ab"], ["a", "b"])
        with pytest.raises(ArmpipeError, match="parts of a data set"):
            two.evaluate(root)
        assert two.evaluate(root / parts[1])["top1"] == 1
        assert len(identity(1, 2, calibration=root).run(root)[0]) == 4


def test_numbered_folders_that_sort_otherwise_as_text(three, tmp_path):
    order, build = sorted(map(str, range(12))), identity(1, 12)
    with pytest.raises(ArmpipeError, match=f"ImageFolder.*--classes {','.join(order)};"):
        build.evaluate(root := folder_of(tmp_path / "twelve", order, order))
    assert build.evaluate(root, classes=",".join(order))["top1"] == 1
    assert build.evaluate(root, classes="0-11")["top1"] == 2 / 12
    assert three.evaluate(folder_of(tmp_path / "from 1", "123", list("123")))["top1"] == 1


@pytest.mark.parametrize("text", ["False\nTrue\nTrue\n", "no\nyes\nyes\n", "label\nnot this\nthis\nthis\n"])
def test_labels_of_truth_values_and_names(two, tmp_path, text):
    x = torch.eye(2)[[0, 1, 1], None]
    assert two.evaluate(x, labels=written(tmp_path, y_txt=text))["top1"] == 1
    table = written(tmp_path, x_csv="a,b,ok\n1,0,False\n0,1,True\n")
    assert two.evaluate(table, label_column="ok")["top1"] == 1


# Files that are not to be lost


def test_an_edited_file_is_never_replaced_or_deleted(tmp_path):
    x, model = normal(1, 4), nn.Linear(4, 2)
    build = compiled(model, x, target=U55, effort=0)
    build.emit("corstone-300").save(tmp_path)
    (edited := tmp_path / "corstone-300" / "main.c").write_text("mine")
    Build.load(tmp_path).save(tmp_path)  # As eval and emit do.
    for new in (build, build.emit("corstone-300")):
        with pytest.raises(ArmpipeError, match=r"main\.c: changed since"):
            new.save(tmp_path)
    report = json.loads((tmp_path / "report.json").read_text())
    del report["checksums"]["written"]  # As the first releases saved it.
    (tmp_path / "report.json").write_text(json.dumps(report))
    os.utime(edited, (0, edited.stat().st_mtime + 60))
    with pytest.raises(ArmpipeError, match=r"main\.c: changed since"):
        build.save(tmp_path)
    assert edited.read_text() == "mine"
    edited.unlink()
    build.save(tmp_path)
    (tmp_path / "recipe.toml").write_text("# mine")
    build.save(tmp_path)
    assert (tmp_path / "recipe.toml.edited").read_text() == "# mine"


def test_run_replaces_nothing_but_outputs(command, tmp_path):
    x, model = normal(1, 4), nn.Linear(4, 2)
    compiled(model, x, target=U55, effort=0).save("out")
    np.savez("x.npz", x)
    os.link("x.npz", "linked.npz")
    written(tmp_path, model_pt2="model")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for output in ("x.npz", "out/../linked.npz", next(tmp_path.glob("out/*.vela.npz")), "out/report.json", "model.pt2"):
        code, said = command(f"run out --inputs x.npz -o {output}")
        assert code == 1 and "give --output" in said
    assert all(path.read_bytes() == content for path, content in before.items())
    assert not command("run out --inputs x.npz -o y.npy")[0]
    assert sqnr(expected(model, x)[0], np.load("y.npy", mmap_mode="r")) > 30


def test_no_samples_are_written_through_a_map_which_a_full_disk_answers_with_sigbus(monkeypatch):
    mapped, real = [], np.memmap.__new__

    def watched(kind, file, dtype, mode, **rest):
        mapped.append(mode)
        return real(kind, file, dtype, mode, **rest)

    monkeypatch.setattr(np.memmap, "__new__", watched)
    compiled(nn.Linear(4, 2), normal(1, 4), target=U55, effort=0)
    assert mapped and set(mapped) <= {"r", "c"}
    if os.path.exists("/dev/full"):
        monkeypatch.setattr(tempfile, "TemporaryFile", lambda: open("/dev/full", "r+b"))  # noqa: SIM115
        with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
            compiled(nn.Linear(4, 2), normal(1, 4), target=U55, effort=0)

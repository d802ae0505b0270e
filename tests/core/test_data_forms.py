"""Images, sound, rows, files of tensors and labels, against the same steps in PyTorch."""

import json
import tomllib
import wave
from itertools import count, islice

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import armpipe
from armpipe import ArmpipeError
from armpipe.data.samples import Preprocessing, open_data, read
from armpipe.ir.dtypes import DType
from helpers import U85, cli, expected, sqnr

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def takes(*shape, dtype=DType.FP32):
    return {"x": (shape, dtype)}


def values(source, signature, **stated):
    return read(source, signature, preprocessing=Preprocessing.of(stated))[0]


def labelled(source, signature, labels=None, **stated):
    return [
        (s.name, s.label) for s in open_data(source, signature, labels=labels, preprocessing=Preprocessing.of(stated))
    ]


def pixels(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def picture(path, channels_first, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(channels_first.permute(1, 2, 0).squeeze(2).numpy()).save(path, **options)
    return path


def normalised(x):
    return (x / 255 - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]


# Images


def test_resize_crop_and_normalise(tmp_path):
    x = pixels(3, 20, 30)
    small = F.interpolate(x[None].float(), (10, 15), mode="bilinear", antialias=True)[..., 1:9, 4:12]
    got = values(picture(tmp_path / "a.png", x), takes(1, 3, 8, 8), resize=10, crop=True, mean=MEAN, std=STD)
    np.testing.assert_allclose(got[0], normalised(small), atol=1.01 / 255 / min(STD))


def test_channel_orders_and_layouts(tmp_path):
    x, file = pixels(3, 6, 5), tmp_path / "a.png"
    picture(file, x)
    for signature, stated, want in [
        (takes(1, 3, 6, 5), {"channels": "BGR", "std": "1/255"}, x.flip(0)),
        (takes(1, 6, 5, 3, dtype=DType.UINT8), {}, x.permute(1, 2, 0)),
        (takes(1, 90), {"mean": 0}, x.flatten() / 255),
        (takes(1, 3, 8, 5, dtype=DType.UINT8), {"crop": True}, F.pad(x, (0, 0, 1, 1))),
    ]:
        np.testing.assert_allclose(values(file, signature, **stated)[0, 0], want, atol=1e-4)
    grey = values(file, takes(1, 1, 6, 5, dtype=DType.UINT8), channels="gray")
    np.testing.assert_allclose(
        grey[0, 0, 0], x.permute(1, 2, 0).float() @ torch.tensor([0.299, 0.587, 0.114]), atol=0.51
    )


def test_images_as_cameras_and_editors_save_them(tmp_path):
    x, signature = pixels(3, 6, 5), takes(3, 6, 5, dtype=DType.UINT8)
    exif = Image.Exif()
    exif[0x0112] = 6  # To be turned clockwise.
    picture(tmp_path / "turned.PNG", x.rot90(1, (1, 2)), exif=exif)
    picture(tmp_path / "opaque.png", F.pad(x, (0, 0, 0, 0, 0, 1), value=255))
    palette = Image.fromarray(np.arange(30, dtype=np.uint8).reshape(6, 5))
    palette.putpalette(x.permute(1, 2, 0).flatten().tolist())
    palette.save(tmp_path / "palette.png")
    for stray in (".DS_Store", "Thumbs.db", "._turned.PNG", "notes.txt"):
        (tmp_path / stray).write_text("stray")
    np.testing.assert_array_equal(values(tmp_path, signature), x.expand(3, 3, 6, 5))
    deep = torch.randint(65536, (6, 5))
    Image.fromarray(deep.numpy().astype(np.uint16)).save(tmp_path / "deep.png")
    np.testing.assert_allclose(
        values(tmp_path / "deep.png", takes(1, 1, 6, 5), mean=0)[0, 0, 0], deep / 65535, atol=1e-6
    )


@pytest.mark.parametrize(
    ("shape", "stated", "message", "cure"),
    [
        ((3, 9, 7), {"mean": 0}, "is 9x7 .* takes 6x5; give --resize 6x5", {"resize": "6x5"}),
        ((3, 9, 7), {"mean": 0}, "--resize 6 --crop", {"resize": 6, "crop": True}),
        (
            (1, 6, 5),
            {"mean": 0},
            r"has 1 channel \(grey\), but input x takes 3; give --channels rgb",
            {"channels": "rgb"},
        ),
        ((4, 6, 5), {"mean": 0}, r"has 4 channels \(RGBA\), but input x takes 3", {"channels": "rgb"}),
        ((3, 6, 5), {}, "takes floats, so say how.*--mean 0 --std 1", {"mean": "0", "std": "1"}),
    ],
)
def test_a_refused_image_names_the_flag_that_cures_it(tmp_path, shape, stated, message, cure):
    file = picture(tmp_path / "a.png", pixels(*shape))
    with pytest.raises(ArmpipeError, match=message):
        values(file, takes(1, 3, 6, 5), **stated)
    assert values(file, takes(1, 3, 6, 5), **stated, **cure).shape == (1, 1, 3, 6, 5)


def test_images_fill_a_batch(tmp_path):
    x = pixels(4, 3, 6, 5)
    for index, each in enumerate(x):
        picture(tmp_path / f"{index}.png", each)
    np.testing.assert_array_equal(values(tmp_path, takes(2, 3, 6, 5, dtype=DType.UINT8)), x.reshape(2, 2, 3, 6, 5))
    with pytest.raises(ArmpipeError, match=r"batches of 3.*leave 1 over"):
        values(tmp_path, takes(3, 3, 6, 5, dtype=DType.UINT8))


@pytest.mark.parametrize("options", [{"mean": MEAN, "std": STD}, {"image_mean": MEAN, "image_std": STD}])
def test_a_build_records_how_its_images_are_read(tmp_path, options):
    x, model = pixels(12, 1, 3, 10, 8), nn.Conv2d(3, 4, 3)
    for index, each in enumerate(x):
        picture(tmp_path / "images" / f"{index}.png", each[0].flip(0))
    stated = {"crop": True, "channels": "bgr", "effort": 0, **options}
    build = armpipe.compile(model, (torch.ones(1, 3, 8, 8),), target=U85, calibration=tmp_path / "images", **stated)
    assert build.report["inputs"][0]["dtype"] == ("uint8" if "image_mean" in options else "int8")
    assert tomllib.loads(build.files["recipe.toml"].decode())["options"]["channels"] == "bgr"
    build.save(tmp_path / "out")
    done = cli("run", tmp_path / "out", "--inputs", tmp_path / "images", "-o", tmp_path / "y.npz")
    assert done.returncode == 0, done.stderr
    assert sqnr(expected(model, normalised(x[..., 1:9, :]))[0], np.load(tmp_path / "y.npz")["output"]) > 30


def test_flags_state_what_a_build_has_not_recorded(tmp_path):
    x, model = pixels(3, 8, 8), nn.Conv2d(3, 4, 3)
    armpipe.compile(model, (x[None].float(),), target="TOSA-1.0+FP").save(tmp_path / "out")
    assert json.loads((tmp_path / "out" / "report.json").read_text())["preprocessing"] == {}
    command = ["run", tmp_path / "out", "--inputs", picture(tmp_path / "a.png", x), "-o", tmp_path / "y.npz"]
    refused = cli(*command)
    assert refused.returncode == 1 and "--mean 0 --std 1" in refused.stderr and "Traceback" not in refused.stderr
    assert cli(*command, "--mean", "0", "--std", "1").returncode == 0
    np.testing.assert_allclose(
        np.load(tmp_path / "y.npz")["output"], expected(model, x[None, None] / 255)[0], atol=1e-5
    )


# Sound


def tone(rate, frames):
    return torch.sin(torch.arange(frames) * (2 * torch.pi * 440 / rate)) / 2


def test_sound_of_any_depth(tmp_path):
    x = tone(16000, 800)
    for subtype in ("PCM_24", "PCM_32", "FLOAT"):
        soundfile.write(tmp_path / f"{subtype}.WAV", x, 16000, subtype)
    with wave.open(str(tmp_path / "plain.wav"), "w") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((x * 32768).round().short().numpy().tobytes())
    np.testing.assert_allclose(values(tmp_path, takes(1, 800), sample_rate=16000), x.expand(4, 1, 800), atol=2e-5)
    codes = values(tmp_path, takes(1, 1, 800, dtype=DType.INT16), sample_rate=16000)
    np.testing.assert_allclose(codes, x.expand(4, 1, 1, 800) * 32768, atol=0.51)


def test_a_refused_sound_names_both_values_and_the_cure(tmp_path):
    x = tone(44100, 4410)
    soundfile.write(tmp_path / "a.wav", torch.stack([x * 1.5, x * 0.5], 1), 44100)
    stated = {}
    for message, cure in [
        ("44100 Hz.*--sample-rate", {"sample_rate": 16000}),
        ("44100 Hz, but the model takes 16000 Hz; give --resample", {"resample": True}),
        ("2 channels, but input x takes 1; give --channels mono", {"channels": "mono"}),
        ("1600 samples long at 16000 Hz, but input x takes 2000; give --crop", {"crop": True}),
    ]:
        with pytest.raises(ArmpipeError, match=message):
            values(tmp_path, takes(1, 2000), **stated)
        stated |= cure
    got = values(tmp_path, takes(1, 2000), **stated)[0, 0]
    np.testing.assert_allclose(got[100:1500], tone(16000, 1600)[100:1500], atol=1e-3)
    assert not got[1600:].any()
    stereo = values(tmp_path, takes(1, 2, 4410), sample_rate=44100)
    np.testing.assert_allclose(stereo[0, 0], torch.stack([x * 1.5, x * 0.5]), atol=1e-4)
    with pytest.raises(ArmpipeError, match="spectrogram"):
        values(tmp_path, takes(1, 1, 49, 40), **stated)


# Rows

ROWS = torch.tensor([[[1.5, -2, 3000]], [[4, 0.25, 6]]])


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2,3000\n4,0.25,6\n",
        "\ufeffa, b, c\r\n1.5, -2, 3e3\r\n\r\n4, .25, 6\r\n,,\r\n",
        '"a";"b";"c"\n"1.5";-2;3000\n4;0.25;6',
        "sep=;\na;b;c;\n1,5;-2;3000;\n4;0,25;6;",
        "# a b c\n1.5\t-2\t3000\n4\t0.25\t6\n",
        ",0,1,2\n0,1.5,-2,3000\n1,4,0.25,6\n",
    ],
)
def test_rows_as_people_save_them(tmp_path, text):
    (tmp_path / "x.CSV").write_bytes(text.encode())
    np.testing.assert_array_equal(values(tmp_path / "x.CSV", takes(1, 3)), ROWS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,c,kind\n1,2,3,0\n", "4 columns, but the model takes 3 values.*--label-column kind"),
        ("#DIV/0!,2,3\n4,5,6\n", "line 1, column 1"),
        ("Run 7,,\na,b,c\n4,5,6\n", "line 2 has 3 columns.*no title"),
        ("1,2,3\n4,5\n", "line 2 has 2 columns"),
        ("1,N/A,3\n4,5,6\n", "line 1, column 2: 'N/A' is no number"),
        ("1,2,3\n4,,6\n", "line 2, column 2: an empty cell"),
        ("1\t2\t3\n4\t1,234\t6\n", "line 2, column 2: '1,234'"),
        ("0,1,2\n0.5,1.5,2.5\n", "pandas"),
        ("1,2,3\n1,nan,3\n", "line 2.*NaN"),
        ("a,b,c\n", "holds no samples"),
    ],
)
def test_bad_rows_are_refused_by_line(tmp_path, text, message):
    (tmp_path / "x.csv").write_text(text)
    with pytest.raises(ArmpipeError, match=message):
        values(tmp_path / "x.csv", takes(1, 3))


def test_a_label_column_and_columns_named_for_inputs(tmp_path):
    file = tmp_path / "x.csv"
    file.write_text("a,Kind,b,c\n1.5,walk,-2,3000\n4,run,0.25,6\n")
    for column in ("kind", 2):
        np.testing.assert_array_equal(values(file, takes(1, 3), label_column=column), ROWS)
        assert labelled(file, takes(1, 3), label_column=column) == [("x.csv:2", 1), ("x.csv:3", 0)]
    file.write_text("time,c,b,a,kind\n10:00,3000,-2,1.5,3\n10:01,6,0.25,4,4\n")
    np.testing.assert_array_equal(values(file, takes(1, 3), columns="a,b,c"), ROWS)
    np.testing.assert_array_equal(values(file, takes(1, 3), columns="2-4"), ROWS.flip(2))
    assert labelled(file, takes(1, 3), columns=["a", "b", 2], label_column=-1) == [("x.csv:2", 3), ("x.csv:3", 4)]
    file.write_text("right,left_0,left_1\n1,2,3\n")
    left, right = read(file, {"left": ((1, 2), DType.FP32), "right": ((1,), DType.INT64)})
    assert (left.tolist(), right.tolist()) == ([[[2, 3]]], [[1]])


def test_a_build_finds_its_columns_by_the_calibration_header(tmp_path):
    file, model = tmp_path / "x.csv", nn.Linear(3, 2)
    file.write_text("a,b,c,kind\n1.5,-2,3000,0\n")
    build = armpipe.compile(model, (ROWS[0],), target="TOSA-1.0+FP", calibration=file, label_column="kind")
    for text in ("id,c,a,B\nx,3000,1.5,-2\ny,6,4,0.25\n", "1.5,-2,3000\n4,0.25,6\n"):
        file.write_text(text)
        np.testing.assert_allclose(build.run(file)[0], expected(model, ROWS)[0], rtol=1e-5)
    file.write_text("a,b,z\n1,2,3\n")
    with pytest.raises(ArmpipeError, match=r"no column c; give --columns by name \(a, b, z\)"):
        build.run(file)


# Files of tensors


def test_files_of_tensors(tmp_path):
    x = torch.randn(5, 1, 3).bfloat16()
    for content in (x, list(x), {"x": x, "y": x}, (x, torch.arange(5)), [(row, 1) for row in x]):
        torch.save(content, tmp_path / "x.pt")
        np.testing.assert_array_equal(values(tmp_path / "x.pt", takes(1, 3)), x.float())
    for content in (x, x.float()):
        save_file({"inputs": content}, tmp_path / "x.safetensors")
        np.testing.assert_array_equal(values(tmp_path / "x.safetensors", takes(1, 3)), x.float())


def test_a_pt_file_runs_no_code(tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save(Marker(), tmp_path / "x.pt")
    with pytest.raises(ArmpipeError, match="more than tensors"):
        values(tmp_path / "x.pt", takes(1, 3))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("suffix", ["png", "jpg", "wav", "pt", "safetensors", "csv"])
@pytest.mark.parametrize("content", [b"", b"\x89PNG\r\n\x1a\n\xff\xfe"])
def test_a_damaged_file_is_named(tmp_path, suffix, content):
    (tmp_path / f"x.{suffix}").write_bytes(content)
    with pytest.raises(ArmpipeError, match=f"x.{suffix} "):
        values(tmp_path, takes(1, 64), sample_rate=8000)


# Labels

BYTES = takes(1, 1, 6, 5, dtype=DType.UINT8)


@pytest.mark.parametrize(("names", "labels"), [(["Zebra", "ant", "bee"], [0, 1, 2]), (["10", "2", "7"], [10, 2, 7])])
def test_subfolders_are_classes(tmp_path, names, labels):
    for name in (*names, ".ipynb_checkpoints"):
        picture(tmp_path / name / "a.png", pixels(1, 6, 5))
    assert labelled(tmp_path, BYTES) == [(f"{name}/a.png", label) for name, label in zip(names, labels, strict=True)]
    dataset = open_data(tmp_path, BYTES)
    assert (dataset.count, set(dataset.classes)) == (3, set(names))


def test_every_form_of_labels(tmp_path):
    for name in ("1", "2", "10"):
        picture(tmp_path / "images" / f"{name}.png", pixels(1, 6, 5))
    want = torch.tensor([2, 0, 11])
    (
        np.save(tmp_path / "l.npy", want[:, None]),
        np.savez(tmp_path / "l.npz", y=want),
        torch.save(want, tmp_path / "l.pt"),
    )
    np.savetxt(tmp_path / "l.txt", want)
    (tmp_path / "l.csv").write_text("file,label\n10.png,11\n1.png,2\n2.png,0\n")
    for labels in (*tmp_path.glob("l.*"), want, want.tolist()):
        assert labelled(tmp_path / "images", BYTES, labels) == [("1.png", 2), ("2.png", 0), ("10.png", 11)]
    for labels, message in [([1, 2], "2 labels, but .* 3 samples"), (torch.eye(3), "argmax"), ([0, 1.5, 2], "1.5")]:
        with pytest.raises(ArmpipeError, match=message):
            open_data(tmp_path / "images", BYTES, labels=labels)


def test_a_dataset_streams_and_counts_its_labels_at_the_end():
    endless = (torch.full((1, 3), float(index)) for index in count())
    assert [sample.inputs[0][0, 0] for sample in islice(open_data(endless, takes(1, 3)), 3)] == [0, 1, 2]
    loader = DataLoader(TensorDataset(torch.zeros(3, 3), torch.tensor([5, 6, 7])), batch_size=2)
    assert labelled(loader, takes(1, 3)) == [("0", 5), ("1", 6), ("2", 7)]
    for labels, message in [([1] * 4, "4 labels, but the data has 3"), ([1], "1 labels, but the data has 3")]:
        with pytest.raises(ArmpipeError, match=message):
            labelled(loader, takes(1, 3), labels)

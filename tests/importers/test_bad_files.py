"""Files that are damaged, foreign or too large get one message, and no other exception."""

import json
import sys
from contextlib import suppress

import numpy as np
import onnx
import pytest
from onnx_files import in_runtime, noise, written
from typer.testing import CliRunner

import armpipe
from armpipe.cli import app
from tflite_files import Net, options

FLOAT, INTEGER = "TOSA-1.0+FP", "TOSA-1.0+INT"
LINEAR = "m (float[1,64] x) => (float[1,8] y) { y = MatMul (x, w) }"


def onnx_file(folder):
    graph = """m (float[1,2,6,6] x) => (float[] y) {
        a = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (x, w)
        b = Resize <mode = "linear"> (a, "", "", sizes)
        c = Pad <mode = "reflect"> (b, sides)
        d = Reshape (c, shape)
        y = Softmax (d) }"""
    return written(folder, graph, w=(2, 2, 3, 3), sizes=[1, 2, 4, 4], sides=[0, 0, 1, 1] * 2, shape=[2, -1])


def tflite_file(folder):
    net = Net("int8")
    x, window = net.input(1, 4, 4, 2), options("Conv2D", strideH=2, strideW=2)
    y = net.op("CONV_2D", [x, *net.weights(x, (2, 3, 3, 2))], (1, 2, 2, 2), window)
    y = net.op("PAD", [y, net.const([[0, 0], [1, 1], [1, 1], [0, 0]])], (1, 4, 4, 2), like=y)
    net.out(
        "MEAN", [net.op("ADD", [x, y], (1, 4, 4, 2), options("Add")), net.const([1, 2])], (1, 2), options("Reducer")
    )
    return net.save(folder / "model.tflite")


def refusal(path, target=FLOAT):
    with pytest.raises(armpipe.ArmpipeError) as caught:
        armpipe.compile(path, target=target)
    return str(caught.value)


@pytest.mark.parametrize("make", [onnx_file, tflite_file])
def test_files_that_are_not_what_they_are_called(tmp_path, make):
    whole = (path := make(tmp_path)).read_bytes()
    for content, message in [
        (whole[: len(whole) // 2], "cut short"),
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html><html></html>", "another format"),
    ]:
        path.write_bytes(content)
        assert message in refusal(path)


def test_a_tflite_file_is_known_by_its_content(tmp_path):
    assert (
        armpipe.compile(tflite_file(tmp_path).rename(tmp_path / "model.bin"), target=INTEGER).report["operators"] == 4
    )


def test_a_quantised_file_needs_an_integer_profile(tmp_path):
    assert "TOSA-1.0+INT" in refusal(tflite_file(tmp_path))


def test_all_unknown_operators_are_listed_at_once(tmp_path):
    graph = "m (float[2,2] x) => (float[] z) { y = local.Warp (x) z = Det (y) }"
    assert "imports: Det, local.Warp." in refusal(written(tmp_path, graph))
    net = Net()
    net.out("Warp", [net.op("UNIQUE", [net.input(4)], (4,))], (4,))
    assert "imports: UNIQUE, Warp." in refusal(net.save(tmp_path / "model.tflite"))


def test_a_file_from_vela_is_named_as_that(tmp_path):
    net = Net("int8")
    net.out("ethos-u", [net.input(4)], (4,))
    assert "Vela has already compiled it" in refusal(net.save(tmp_path / "model.tflite"))


def test_external_data_must_lie_in_the_files_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    path, inputs = written(folder, LINEAR, w=(64, 8)), noise(1, (1, 64))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin")
    assert np.allclose(armpipe.compile(path, target=FLOAT).run(inputs)[0], in_runtime(path, inputs)[0], atol=1e-5)
    (folder / "weights.bin").rename(tmp_path / "weights.bin")
    assert "which is missing" in refusal(path)
    (folder / "link.bin").symlink_to(tmp_path / "weights.bin")
    (folder / "short.bin").write_bytes(bytes(8))
    model = onnx.load(path, load_external_data=False)
    for location in ("../weights.bin", str(tmp_path / "weights.bin"), "link.bin", "short.bin"):
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        assert ("cut short" if location == "short.bin" else "outside its folder") in refusal(path)


@pytest.mark.parametrize(
    "body",
    [
        "z = ConstantOfShape (huge) y = Add (x, z)",
        "y = Tile (x, huge)",
        'y = Pad <mode = "edge"> (x, sides)',
        'y = Resize (x, "", "", huge)',
        "z = Range (first, last, first) y = Gather (x, z)",
    ],
)
def test_sizes_are_checked_before_memory_is_taken(tmp_path, body):
    graph = f"m (float[1,1] x) => (float[] y) {{ {body} }}"
    assert "the limit is" in refusal(
        written(tmp_path, graph, huge=[1 << 29, 1 << 10], sides=[0, 1 << 27, 0, 0], first=1, last=1 << 40)
    )


def test_an_endless_loop_is_refused(tmp_path):
    graph = (
        'm (float[1] x) => (float[] y) { y = Loop ("", "", x) <body = b (int64 i, bool on, float[] z) => (on, z) {}> }'
    )
    assert "the limit is" in refusal(written(tmp_path, graph))


@pytest.mark.parametrize(
    ("make", "library", "extra"), [(onnx_file, "onnxruntime", "onnx"), (tflite_file, "ai_edge_litert", "tflite")]
)
def test_without_its_extra_an_importer_says_what_to_install(tmp_path, monkeypatch, make, library, extra):
    path = make(tmp_path)
    monkeypatch.setitem(sys.modules, library, None)
    assert f"pip install 'armpipe[{extra}]'" in refusal(path)


def test_list_ops_shows_the_operators_of_files():
    owners = {
        entry["op"]: entry["plugin"] for entry in json.loads(CliRunner().invoke(app, ["list-ops", "--json"]).stdout)
    }
    assert [owners[op] for op in ("onnx.Loop", "tflite.CONV_2D", "tflite.Convolution2DTransposeBias")] == [
        "onnx",
        "tflite",
        "mediapipe",
    ]


def damaged(content, seed):
    random, changed = np.random.default_rng(seed), bytearray(content)
    for place in random.integers(len(content), size=random.integers(1, 4)):
        changed[place] = random.choice([0, 1, 0x7F, 0xFF, changed[place] ^ 1 << random.integers(8)])
    return bytes(changed)


@pytest.mark.parametrize(("make", "target"), [(onnx_file, FLOAT), (tflite_file, INTEGER)])
def test_damaged_files_compile_or_are_refused(tmp_path, make, target, seeds=range(60)):
    whole, compiled = (path := make(tmp_path)).read_bytes(), 0
    for seed in seeds:
        path.write_bytes(damaged(whole, seed))
        with suppress(armpipe.ArmpipeError):
            compiled += bool(armpipe.compile(path, target=target))
    assert 0 < compiled < len(seeds)

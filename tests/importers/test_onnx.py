"""ONNX files against ONNX Runtime, and against the standard's own tests."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx_files import decibels, in_runtime, noise, session, written
from onnxruntime import quantization

import armpipe
import armpipe.api

U55, U85, FLOAT = "ethos-u55-128", "ethos-u85-256", "TOSA-1.0+FP"


def same_as_runtime(path, *shapes, **options):
    inputs = noise(2, *shapes)
    build = armpipe.compile(path, target=FLOAT, strict=True, **options)
    for want, got in zip(in_runtime(path, inputs), build.run(inputs), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-4, strict=True)
    return build


def standard_tests():
    """The first of each operator, and all of those whose attributes vary most."""
    chosen = {}
    for folder in sorted(Path(onnx.__file__).parent.glob("backend/test/data/node/test_*")):
        graph = onnx.load(folder / "model.onnx").graph
        types = [port.type.tensor_type.elem_type for port in (*graph.input, *graph.output)]
        if len(graph.node) == 1 and graph.input and types[0] == 1 and set(types) <= {1, 6, 7, 9}:
            op = graph.node[0].op_type
            chosen.setdefault(folder if op in ("Resize", "ConvTranspose", "AveragePool", "Slice") else op, folder)
    return list(chosen.values())


def test_the_standards_tests_are_right_or_refused(tmp_path):
    right = 0
    for folder in standard_tests():
        model, inputs = onnx.load(folder / "model.onnx"), []
        given, expected = (
            [numpy_helper.to_array(onnx.load_tensor(x)) for x in sorted(folder.glob(f"test_data_set_0/{side}_*.pb"))]
            for side in ("input", "output")
        )
        for at, (port, value) in enumerate(zip(list(model.graph.input), given, strict=True)):
            if at and (value.dtype.kind == "i" or not value.ndim or port.name in ("scales", "roi")):
                model.graph.initializer.append(numpy_helper.from_array(value, port.name))
            else:
                inputs.append(value[None])
        onnx.save(model, tmp_path / "model.onnx")
        try:
            actual = armpipe.compile(tmp_path / "model.onnx", target=FLOAT).run(inputs)
        except armpipe.ArmpipeError:
            continue
        for want, got in zip(expected, actual, strict=True):
            np.testing.assert_allclose(got[0], want, rtol=1e-3, atol=1e-5, err_msg=folder.name)
        right += 1
    assert right >= 185


@pytest.mark.parametrize(
    ("op", "gates", "attributes"),
    [
        ("LSTM", 4, 'direction = "bidirectional"'),
        ("LSTM", 4, 'direction = "reverse", clip = 0.5'),
        ("LSTM", 4, 'activations = ["HardSigmoid", "Tanh", "Tanh"], activation_alpha = [0.3], activation_beta = [0.5]'),
        ("GRU", 3, 'direction = "bidirectional"'),
        ("GRU", 3, 'direction = "reverse", linear_before_reset = 1'),
        ("RNN", 1, 'activations = ["Relu"]'),
    ],
)
def test_recurrent_layers(tmp_path, op, gates, attributes):
    count = 1 + ("bidi" in attributes)
    graph = f"""m (float[3,2,4] x, float[{count},2,5] first) => (float[] y, float[] last) {{
        y, last = {op} <hidden_size = 5, {attributes}> (x, w, r, b, "", first) }}"""
    path = written(tmp_path, graph, w=(count, 5 * gates, 4), r=(count, 5 * gates, 5), b=(count, 10 * gates))
    same_as_runtime(path, (3, 2, 4), (count, 2, 5))


def test_control_flow_functions_and_computed_shapes(tmp_path):
    graph = """m (float[batch,4,6] x) => (float[] flat, float[] looped, float[] rows, float[] sums, float[] picked) {
        shape = Shape (x)
        batch = Gather (shape, zeros)
        wanted = Concat <axis = 0> (batch, rest)
        single = Equal (batch, ones)
        flat = If (single) <
            then_branch = a () => (float[] y) { y = Reshape (x, wanted) },
            else_branch = b () => (float[] y) { y = Abs (x) } >
        looped, rows = Loop (three, "", x) <
            body = c (int64 i, bool on, float[] y) => (bool go, float[] z, float[] row) {
            go = Identity (on)
            z = local.Leak <slope = 0.5> (y)
            row = Gather <axis = 1> (z, i) }>
        first = ReduceMean <axes = [1], keepdims = 0> (x)
        last, sums = Scan (first, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            body = d (float[] total, float[] row) => (float[] next, float[] out) {
                next = Add (total, row)
                out = Neg (next) }>
        mean = ReduceMean <keepdims = 0> (x)
        positive = Greater (mean, nought)
        picked = If (positive) <
            then_branch = e () => (float[] y) { y = Sin (x) }, else_branch = f () => (float[] y) { y = Cos (x) } >
    }
    <domain: "local", opset_import: ["": 17]> Leak <slope> (p) => (q) { q = LeakyRelu <alpha: float = @slope> (p) }"""
    path = written(tmp_path, graph, zeros=[0], ones=[1], rest=[-1], three=3, nought=np.float32(0))
    same_as_runtime(path, (1, 4, 6))


def test_assignment_to_a_slice_stays_on_a_u55(tmp_path):
    graph = "m (float[2,4,8] x, float[1,2,8] y) => (float[2,4,8] z) { z = ScatterND (x, places, y) }"
    path, shapes = written(tmp_path, graph, places=[[[1, 1], [1, 2]]]), ((2, 4, 8), (1, 2, 8))
    build, inputs = (
        armpipe.compile(path, target=U55, calibration=noise(32, *shapes, seed=2), strict=True),
        noise(2, *shapes),
    )
    assert decibels(in_runtime(path, inputs)[0], build.run(inputs, stream=True)[0]) > 30


NETWORK = """m (float[1,3,8,8] image) => (float[1,5] scores) {
    a = Conv <pads = [1, 1, 1, 1]> (image, w, b)
    c = Relu (a)
    d = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (c)
    e = Conv <auto_pad = "SAME_UPPER"> (d, v)
    f = Add (d, e)
    h = Flatten (f)
    scores = MatMul (h, u) }"""


def network(folder):
    return written(folder, NETWORK, w=(8, 3, 3, 3), b=(8,), v=(8, 8, 2, 2), u=(128, 5))


class Reader(quantization.CalibrationDataReader):
    def __init__(self):
        self.samples = ({"image": x} for x in noise(16, (1, 3, 8, 8), seed=2)[0])

    def get_next(self):
        return next(self.samples, None)


@pytest.mark.parametrize(("form", "codes"), [("QDQ", "QInt8"), ("QDQ", "QUInt8"), ("QOperator", "QUInt8")])
def test_a_quantised_file_keeps_its_scales_and_needs_no_data(tmp_path, form, codes):
    path, settings = tmp_path / "int8.onnx", {"activation_type": quantization.QuantType[codes], "per_channel": True}
    quantization.quantize_static(network(tmp_path), path, Reader(), quantization.QuantFormat[form], **settings)
    build, inputs = armpipe.compile(path, target=U55, strict=True), noise(8, (1, 3, 8, 8))
    (scale,) = (numpy_helper.to_array(x) for x in onnx.load(path).graph.initializer if x.name == "scores_scale")
    assert build.report["outputs"][0]["scale"] == scale
    assert abs(in_runtime(path, inputs)[0] - build.run(inputs, stream=True)[0]).max() < 1.5 * scale


def test_a_dynamically_quantised_file_is_calibrated(tmp_path):
    quantization.quantize_dynamic(
        network(tmp_path), path := tmp_path / "dynamic.onnx", weight_type=quantization.QuantType.QUInt8
    )
    build = armpipe.compile(path, target=U85, calibration=noise(32, (1, 3, 8, 8), seed=2), strict=True)
    inputs = noise(4, (1, 3, 8, 8))
    assert decibels(in_runtime(path, inputs)[0], build.run(inputs, stream=True)[0]) > 25
    assert any("scales at run time" in notice for notice in build.report["notices"])


STREAM = """m (float[batch,steps] sound, float[batch,4] memory, int64 rate) => (float[] level, float[] next) {
    usual = Equal (rate, known)
    heard = If (usual) <
        then_branch = a () => (float[] y) { y = MatMul (sound, w) },
        else_branch = b () => (float[] y) { y = ReduceMean <axes = [1]> (sound) } >
    kept = Mul (memory, share)
    next = Add (kept, heard)
    level = Tanh (next) }"""


@pytest.fixture
def stream(tmp_path):
    return written(tmp_path, STREAM, w=(8, 4), known=16000, share=np.float32(0.75))


def test_state_through_ports(stream):
    (seen,), (unseen,) = noise(128, (1, 8), seed=2), noise(32, (1, 8))
    build = armpipe.compile(stream, target=U55, calibration=seen, fix_input={"rate": 16000}, state={"next": "memory"})
    names = [[port["name"] for port in build.report[side]] for side in ("inputs", "outputs", "state")]
    assert names == [["sound"], ["level"], ["memory"]]
    runtime, memory, levels = session(stream), np.zeros((1, 4), np.float32), []
    for sound in unseen:
        level, memory = runtime.run(None, {"sound": sound, "memory": memory, "rate": np.array(16000)})
        levels.append(level)
    assert decibels(np.array(levels), build.run(unseen, stream=True)[0]) > 25
    assert build.evaluate(unseen, model=stream)["sqnr_db"] > 25


def test_evident_state_is_suggested(stream):
    given = {"target": FLOAT, "fix_input": "rate=16000", "input_shape": "sound=1x8"}
    assert any("--state next=memory" in notice for notice in armpipe.compile(stream, **given).report["notices"])
    assert [port["name"] for port in armpipe.compile(stream, state="auto", **given).report["state"]] == ["memory"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_shape": None}, "--input-shape sound=SHAPE"),
        ({"fix_input": None}, "--fix-input rate=VALUE"),
        ({"fix_input": "rat=1"}, "did you mean 'rate'"),
        ({"fix_input": "rate=0.5"}, "cannot hold 0.5"),
        ({"input_shape": ["sound=1x8", "memory=1x5"]}, "cannot be 1x5"),
        ({"state": "next=sound"}, "one shape and type"),
        ({"state": "next"}, "OUTPUT=INPUT"),
    ],
)
def test_what_the_file_leaves_open_is_asked_for(stream, options, message):
    with pytest.raises(armpipe.ArmpipeError, match=message):
        armpipe.compile(stream, target=FLOAT, **{"fix_input": "rate=16000", "input_shape": "sound=1x8"} | options)


def test_sizes_make_methods(tmp_path):
    path = written(tmp_path, "m (float[batch,2,steps] x) => (float[] y) { y = Conv (x, w) }", w=(3, 2, 3))
    methods = armpipe.compile(path, target=FLOAT, sizes="5,9").report["methods"]
    assert [(name, own["outputs"][0]["shape"]) for name, own in methods.items()] == [
        ("size_5", [1, 3, 3]),
        ("size_9", [1, 3, 7]),
    ]


def test_the_self_check_runs_the_file_and_not_its_translation(tmp_path):
    class Wrong:
        @armpipe.api.hookimpl
        def armpipe_importers(self):
            return [armpipe.api.Translation("ONNX", "Relu", lambda g, x: g.abs(x))]

    build = armpipe.compile(
        network(tmp_path), target=U85, calibration=noise(16, (1, 3, 8, 8)), plugins=[Wrong()], min_sqnr=0
    )
    assert build.report["accuracy"]["sqnr_db"] < 10


@pytest.mark.parametrize("mode", ["edge", "reflect", "wrap"])
def test_padding(tmp_path, mode):
    graph = f'm (float[3,5] x) => (float[] y) {{ y = Pad <mode = "{mode}"> (x, sides) }}'
    same_as_runtime(written(tmp_path, graph, opset=19, sides=[2, 0, 1, 4]), (3, 5))


def test_an_output_that_is_listed_twice_keeps_both_places(tmp_path):
    graph = "m (float[2,3] x) => (float[2,3] y, float[2,3] y, float[2,3] z) { y = Relu(x) z = Neg(x) }"
    build = same_as_runtime(written(tmp_path, graph), (2, 3))
    assert [port["name"] for port in build.report["outputs"]] == ["y", "y_1", "z"]

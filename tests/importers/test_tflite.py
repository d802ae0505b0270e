"""TFLite files against LiteRT, and quantised ones against TensorFlow Lite Micro in every bit."""

import struct

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import OpResolverType
from PIL import Image

import armpipe
from armpipe.tosa import reader, reference
from tflite_files import SAME, VALID, Net, in_litert, in_micro, options, samples

U55, U85, FLOAT = "ethos-u55-128", "ethos-u85-256", "TOSA-1.0+FP"


def steps(down, across=None, padding=SAME, **more):
    return {"strideH": down, "strideW": across or down, "padding": padding} | more


def layers(net):
    x = net.input(1, 9, 8, 4)
    relu6 = {"fusedActivationFunction": 3}
    net.out("CONV_2D", [x, *net.weights(x, (6, 3, 3, 4))], (1, 5, 4, 6), options("Conv2D", **steps(2), **relu6))
    net.out("CONV_2D", [x, *net.weights(x, (3, 4, 4, 4))], (1, 2, 2, 3), options("Conv2D", **steps(4, padding=VALID)))
    gaps = {"dilationHFactor": 3, "dilationWFactor": 2}
    net.out("CONV_2D", [x, *net.weights(x, (2, 3, 2, 4))], (1, 9, 8, 2), options("Conv2D", **steps(1), **gaps))
    padded = net.op("PAD", [x, net.const([[0, 0], [1, 2], [0, 1], [0, 0]])], (1, 12, 9, 4), like=x)
    twice = options("DepthwiseConv2D", **steps(1, padding=VALID), depthMultiplier=2)
    net.out("DEPTHWISE_CONV_2D", [padded, *net.weights(x, (1, 3, 3, 8), 3)], (1, 10, 7, 8), twice)
    for per_channel in (False, True):
        net.out("FULLY_CONNECTED", [x, *net.weights(x, (5, 32), 0, per_channel)], (9, 5), options("FullyConnected"))
    for padding, kernel, shape in ((SAME, 3, (1, 18, 16, 3)), (VALID, 2, (1, 18, 16, 3)), (SAME, 5, (1, 17, 16, 3))):
        weight, bias = net.weights(x, (3, kernel, kernel, 4))
        net.out(
            "TRANSPOSE_CONV",
            [net.const(shape), weight, x, bias],
            shape,
            options("TransposeConv", **steps(2, 2, padding)),
        )
    for op in ("AVERAGE_POOL_2D", "MAX_POOL_2D"):
        net.out(op, [x], (1, 5, 4, 4), options("Pool2D", **steps(2), filterHeight=3, filterWidth=3), like=x)
        net.out(op, [x], (1, 2, 2, 4), options("Pool2D", **steps(4, 4, VALID), filterHeight=4, filterWidth=4), like=x)


def arithmetic(net):
    x, y = net.input(1, 16, 16, 8), net.input(1, 16, 16, 8)
    shape, twin = (1, 16, 16, 8), net.input(1, 16, 16, 8, like=x)
    for op in ("Add", "Sub", "Mul"):
        for other in (y, twin, net.noise(8)):
            net.out(op.upper(), [x, other], shape, options(op), scale=0.1)
    net.out("ADD", [y, x], shape, options("Add", fusedActivationFunction=1))
    net.out("SQUARED_DIFFERENCE", [x, y], shape, options("SquaredDifference"), scale=0.5)
    net.out("MAXIMUM", [x, twin], shape, like=x)
    net.out("LEAKY_RELU", [x], shape, options("LeakyRelu", alpha=0.1))
    net.out("RELU", [x], shape)
    net.out("RELU6", [x], shape, like=x)
    for axes, kept in (([1, 2], (1, 8)), ([3], (1, 16, 16)), ([1], (1, 16, 8)), ([1, 3], (1, 16))):
        net.out("MEAN", [x, net.const(axes)], kept, options("Reducer"), scale=0.01)
    net.out("SUM", [x, net.const([-1])], (1, 16, 16, 1), options("Reducer", keepDims=True), scale=0.2)
    is_wide = net.dtype == "int16"
    fixed = {} if net.dtype.kind == "f" else {"scale": 2.0 ** (-15 if is_wide else -8), "zero": -128 * (not is_wide)}
    net.out("SOFTMAX", [x], shape, options("Softmax", beta=1.0), **fixed)
    net.out("LOGISTIC", [x], shape, **fixed)
    net.out("TANH", [x], shape, **({"scale": 2.0 ** (1 - 8 * net.dtype.itemsize), "zero": 0} if fixed else {}))
    if not is_wide:
        net.out("HARD_SWISH", [x], shape)
        net.out("PRELU", [x, net.noise(1, 1, 8)], shape, scale=0.1)
        net.out("REDUCE_MAX", [x, net.const([1])], (1, 16, 8), options("Reducer"), like=x)
        net.out("BATCH_MATMUL", [x, y], (1, 16, 16, 16), options("BatchMatMul", adjY=True), scale=0.5)


def resizes(net):
    x = net.input(1, 4, 5, 3)
    for height, width in ((8, 10), (16, 20), (7, 6)):
        for corners, centres in ((False, False), (False, True), (True, False)):
            for op, kind in (("BILINEAR", "Bilinear"), ("NEAREST_NEIGHBOR", "NearestNeighbor")):
                given = options(f"Resize{kind}", alignCorners=corners, halfPixelCenters=centres)
                net.out(f"RESIZE_{op}", [x, net.const([height, width])], (1, height, width, 3), given, like=x)


def moves(net):
    x, const = net.input(1, 4, 6, 8), net.const

    def out(op, inputs, shape, given=None):
        return net.out(op, inputs, shape, given, like=x)

    masks = options("StridedSlice", beginMask=1, endMask=9, shrinkAxisMask=2)
    out("STRIDED_SLICE", [x, const([0, -1, 5, 1]), const([0, 0, 0, 0]), const([1, 1, -2, 3])], (1, 3, 3), masks)
    out("SLICE", [x, const([0, 1, 2, 0]), const([1, 2, -1, 4])], (1, 2, 4, 4), options("Slice"))
    out("TRANSPOSE", [x, const([0, 3, 1, 2])], (1, 8, 4, 6))
    out("SPACE_TO_DEPTH", [x], (1, 2, 3, 32), options("SpaceToDepth", blockSize=2))
    out("DEPTH_TO_SPACE", [x], (1, 8, 12, 2), options("DepthToSpace", blockSize=2))
    out("GATHER", [x, const([5, 0, 2])], (1, 4, 3, 8), options("Gather", axis=2))
    out("PACK", [x, x], (1, 4, 2, 6, 8), options("Pack", valuesCount=2, axis=2))
    for mode in (0, 1):
        out("MIRROR_PAD", [x, const([[0, 0], [2, 1], [0, 3], [0, 0]])], (1, 7, 9, 8), options("MirrorPad", mode=mode))
    margin = int(net.dtype.kind == "f")  # TensorFlow Lite Micro pads with a code that nothing has set.
    batches = out("SPACE_TO_BATCH_ND", [x, const([2, 2]), const([[margin] * 2, [0, 0]])], (4, 2 + margin, 3, 8))
    out("BATCH_TO_SPACE_ND", [batches, const([2, 2]), const([[0, 1], [1, 0]])], (1, 3 + 2 * margin, 5, 8))
    parts = [net.tensor((1, 4, 6, size), like=x) for size in (3, 5)]
    net.call("SPLIT_V", [x, const([3, 5]), const(3)], parts, options("SplitV", numSplits=2))
    out("CONCATENATION", parts[::-1], (1, 4, 6, 8), options("Concatenation", axis=-1))
    net.out("ARG_MAX", [x, const(3)], (1, 4, 6), options("ArgMax", outputType=2), dtype="int32")


def written(folder, make, dtype="float32"):
    make(net := Net(dtype))
    return net.save(folder / "model.tflite")


def differing(build, expected, actual, same=np.array_equal):
    outputs = zip(build.report["outputs"], expected, actual, strict=True)
    return [port["name"] for port, want, got in outputs if want.shape != got.shape or not same(want, got)]


def close(want, got):
    return np.allclose(want, got, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("make", [layers, arithmetic, resizes, moves])
def test_float_operators(tmp_path, make):
    path = written(tmp_path, make)
    build, inputs = armpipe.compile(path, target=FLOAT, strict=True), samples(path, 1)
    assert not differing(build, in_litert(path, inputs), build.run(inputs), close)


@pytest.mark.parametrize("target", [U55, U85])
@pytest.mark.parametrize(
    ("make", "dtype"),
    [*((make, "int8") for make in (layers, arithmetic, resizes, moves)), (layers, "int16"), (arithmetic, "int16")],
)
def test_quantised_operators_give_the_bits_of_micro(tmp_path, make, dtype, target):
    path = written(tmp_path, make, dtype)
    build, inputs = armpipe.compile(path, target=target, strict=True, effort=0), samples(path)
    assert not differing(build, in_micro(path, inputs), build.run(inputs, stream=True))
    assert not build.report["notices"]


@pytest.mark.parametrize(("make", "dtype"), [(layers, "int8"), (arithmetic, "int8"), (arithmetic, "int16")])
def test_arms_reference_model_agrees(tmp_path, make, dtype):
    path = written(tmp_path, make, dtype)
    build, inputs = armpipe.compile(path, target="TOSA-1.0+INT+int16"), samples(path, 1)
    assert not differing(build, in_micro(path, inputs), build.run(inputs, reference=True))
    assert "doubleround" in build.report["extensions"]
    reference.validate(build.files["partition0.tosa"], build.report["profiles"] + build.report["extensions"])


def test_a_sum_is_exact_for_every_pair_of_codes(tmp_path):
    net = Net("int8")
    x, y = net.input(1, 256, 1, 1), [net.input(1, 1, 256, 1, scale=scale) for scale in np.geomspace(0.004, 0.2, 12)]
    for other in y:
        net.out("ADD", [x, other], (1, 256, 256, 1), options("Add"), scale=0.04)
    path, codes = net.save(tmp_path / "model.tflite"), np.arange(-128, 128, dtype=np.int8)
    inputs = [codes.reshape(1, 1, -1, 1, 1), *[codes.reshape(1, 1, 1, -1, 1)] * len(y)]
    build = armpipe.compile(path, target=U55, effort=0)
    assert not differing(build, in_micro(path, inputs), build.run(inputs, stream=True))


@pytest.mark.parametrize("target", [U55, U85])
def test_uint8_files_keep_their_ports_and_weights(tmp_path, target):
    net = Net("uint8")
    x = net.input(1, 6, 6, 4, name="pixels")
    y = net.op("CONV_2D", [x, *net.weights(x, (8, 3, 3, 4))], (1, 6, 6, 8), options("Conv2D", **steps(1)), scale=0.1)
    single = options("DepthwiseConv2D", **steps(2), depthMultiplier=1)
    net.out("DEPTHWISE_CONV_2D", [y, *net.weights(y, (1, 3, 3, 8), 3)], (1, 3, 3, 8), single, scale=0.2)
    path = net.save(tmp_path / "model.tflite")
    build, inputs = armpipe.compile(path, target=target, strict=True), samples(path)
    written_ops = [node.op for node in reader.read(build.files["partition0.tosa"]).nodes()]
    assert sum(op.endswith("CONV2D") for op in written_ops) == 2
    assert not differing(build, in_litert(path, inputs), build.run(inputs, stream=True))
    assert [(port["name"], port["dtype"]) for port in build.report["inputs"]] == [("pixels", "uint8")]


def test_a_float_port_becomes_the_int8_port_behind_it(tmp_path):
    net = Net("int8")
    x = net.op("QUANTIZE", [net.input(1, 64, dtype="float32")], (1, 64), scale=0.25, zero=3)
    y = net.op(
        "FULLY_CONNECTED", [x, *net.weights(x, (32, 64))], (1, 32), options("FullyConnected"), scale=0.125, zero=-9
    )
    net.out("DEQUANTIZE", [y], (1, 32), dtype="float32")
    path = net.save(tmp_path / "model.tflite")
    build, halves = armpipe.compile(path, target=U85), [np.round(samples(path)[0] * 32) / 8]
    ports = [
        (port["dtype"], port["scale"], port["zero_point"]) for port in build.report["inputs"] + build.report["outputs"]
    ]
    assert ports == [("int8", 0.25, 3), ("int8", 0.125, -9)]
    assert not differing(build, in_micro(path, halves), build.run(halves, stream=True))


def test_the_header_gives_the_scale_of_an_integer_port(tmp_path):
    net = Net("int8")
    net.out("RELU", [net.input(1, 8, scale=0.25, zero=3, name="x")], (1, 8))
    build = armpipe.compile(net.save(tmp_path / "model.tflite"), target=U55, emit="c")
    (header,) = (text.decode() for name, text in build.files.items() if name.endswith("model.h"))
    assert "_SCALE 0.25f" in header and "_ZERO_POINT (3)" in header


def test_an_operator_without_an_exact_form_is_named(tmp_path):
    net = Net("int8")
    x = net.input(1, 4, 16)
    net.out("ELU", [x], (1, 4, 16), name="soft")
    unit = net.op("L2_NORMALIZATION", [x], (1, 4, 16), options("L2Norm"), scale=1 / 128, zero=0, name="unit")
    net.out("RELU", [unit], (1, 4, 16), like=unit)
    path = net.save(tmp_path / "model.tflite")
    build, inputs = armpipe.compile(path, target=U85, calibration=samples(path, 32, seed=2)), samples(path)
    notices = [notice for notice in build.report["notices"] if "no exact integer form" in notice]
    assert [(notice.split()[0], notice.split()[-1]) for notice in notices] == [
        ("ELU", "soft"),
        ("L2_NORMALIZATION", "unit"),
    ]
    assert not differing(
        build, in_litert(path, inputs), build.run(inputs, stream=True), lambda a, b: abs(a - b.astype(int)).max() <= 2
    )


def ring(net):
    """A variable of four rows, which each call shifts by one."""
    x, handle = net.input(1, 8, scale=0.5, zero=None if net.dtype.kind == "f" else 0), net.handle("rows")
    rows = net.op("READ_VARIABLE", [handle], (4, 8), like=x)
    kept = net.op("SLICE", [rows, net.const([1, 0]), net.const([3, 8])], (3, 8), options("Slice"), like=x)
    rows = net.op("CONCATENATION", [kept, x], (4, 8), options("Concatenation"), like=x)
    net.call("ASSIGN_VARIABLE", [handle, rows], [])
    net.out("MEAN", [rows, net.const([0])], (8,), options("Reducer"), like=x)


def started(net, like):
    """A subgraph that gives the variable its first value."""
    main = net.graph
    net.call("CALL_ONCE", [], [], options("CallOnce", initSubgraphIndex=len(net.model.subgraphs)))
    main.operators.insert(0, main.operators.pop())
    net.subgraph()
    first = net.const(np.arange(32).reshape(4, 8), net.dtype)
    net.graph.tensors[first].quantization = main.tensors[like].quantization
    net.call("ASSIGN_VARIABLE", [net.handle("rows"), first], [])


def test_resource_variables_are_state(tmp_path):
    ring(net := Net("int8"))
    started(net, 0)
    path = net.save(tmp_path / "model.tflite")
    build, inputs = armpipe.compile(path, target=U55), samples(path, 6)
    assert [port["name"] for port in build.report["state"]] == ["rows"]
    assert build.report["accuracy"]["sqnr_db"] > 100
    assert not differing(build, in_micro(path, inputs), build.run(inputs, stream=True))


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_signatures_are_methods_that_share_variables(tmp_path, dtype):
    ring(net := Net(dtype))
    net.sign("push")
    started(net, 0)
    net.subgraph()
    net.call("CALL_ONCE", [], [], options("CallOnce", initSubgraphIndex=1))
    x = net.input(4, 8, scale=0.5, zero=None if dtype == "float32" else 0)
    net.out("MAXIMUM", [net.op("READ_VARIABLE", [net.handle("rows")], (4, 8), like=x), x], (4, 8), like=x)
    net.sign("peek")
    build = armpipe.compile(net.save(tmp_path / "model.tflite"), target=FLOAT if dtype == "float32" else U85)
    methods, row = build.methods, np.full((1, 8), 100, dtype)
    methods["push"](row)
    assert np.array_equal(
        methods["peek"](np.zeros((4, 8), dtype))["y0"], np.vstack([np.arange(8, 32).reshape(3, 8), row])
    )


def test_weights_as_converters_store_them(tmp_path):
    """In float16, in int8 beside float activations, sparse, and after the flatbuffer."""
    net, plain = Net(), options("FullyConnected")
    x, values = net.input(1, 8), np.random.default_rng(0).integers(-9, 9, (4, 8))
    net.out("FULLY_CONNECTED", [x, net.op("DEQUANTIZE", [net.const(values, "float16")], (4, 8)), -1], (1, 4), plain)
    net.out("FULLY_CONNECTED", [x, net.const(values * 2, "int8", scale=0.5, zero=0), -1], (1, 4), plain)
    sparse = net.const(values[values != 0], "float32")
    lists = (
        schema.Int32VectorT(each.tolist()) for each in (np.cumsum([0, *(values != 0).sum(1)]), values.nonzero()[1])
    )
    rows = schema.DimensionMetadataT(1, 0, 1, next(lists), 1, next(lists))
    net.graph.tensors[sparse].shape = [4, 8]
    net.graph.tensors[sparse].sparsity = schema.SparsityParametersT(
        [0, 1], None, [schema.DimensionMetadataT(0, 4), rows]
    )
    net.out("FULLY_CONNECTED", [x, net.op("DENSIFY", [sparse], (4, 8)), -1], (1, 4), plain)
    net.out("FULLY_CONNECTED", [x, net.const(values, "float32"), -1], (1, 4), plain)
    net.model.buffers[-1] = schema.BufferT(None, 4096, 4 * values.size)
    path = net.save(tmp_path / "model.tflite")
    path.write_bytes(path.read_bytes().ljust(4096, b"\0") + values.astype("<f4").tobytes())
    inputs = np.random.default_rng(1).normal(size=(2, 1, 8)).astype(np.float32)
    assert all(close(inputs @ values.T, y) for y in armpipe.compile(path, target=FLOAT).run([inputs]))


def test_a_loop_with_a_fixed_count_and_an_lstm(tmp_path):
    net = Net()
    x = net.input(1, 3, 4)
    hidden, memory = (net.tensor((1, 5)) for _ in range(2))
    net.graph.tensors[hidden].isVariable = net.graph.tensors[memory].isVariable = True
    gates = [*(net.noise(5, size) for size in [4] * 4 + [5] * 4), -1, -1, -1, *(net.noise(5) for _ in range(4)), -1, -1]
    given = options("UnidirectionalSequenceLSTM", fusedActivationFunction=4, cellClip=1.5)
    net.out("UNIDIRECTIONAL_SEQUENCE_LSTM", [x, *gates, hidden, memory, -1, -1, -1, -1], (1, 3, 5), given)
    results = [net.tensor((), "int32"), net.tensor((1, 3, 4))]
    net.call("WHILE", [net.const(0), x], results, options("While", condSubgraphIndex=1, bodySubgraphIndex=2))
    net.graph.outputs.append(results[1])
    net.subgraph()
    count, _ = net.input(dtype="int32"), net.input(1, 3, 4)
    net.out("LESS", [count, net.const(3)], (), dtype="bool")
    net.subgraph()
    count, x = net.input(dtype="int32"), net.input(1, 3, 4)
    net.out("ADD", [count, net.const(1)], (), options("Add"), dtype="int32")
    net.out("SIN", [x], (1, 3, 4))
    path = net.save(tmp_path / "model.tflite")
    build, inputs = armpipe.compile(path, target=FLOAT, calibration=samples(path, 8, seed=2)), samples(path)
    assert build.report["accuracy"]["sqnr_db"] > 80
    assert not differing(build, in_litert(path, inputs), build.run(inputs), close)


@pytest.mark.parametrize("target", [U55, U85])
def test_a_quantised_lstm_needs_no_data(tmp_path, target):
    net = Net("int8")
    x, hidden, memory = net.input(1, 2, 8), net.tensor((1, 16), scale=0.008), net.tensor((1, 16), "int16", 2.0**-11, 0)
    net.graph.tensors[hidden].isVariable = net.graph.tensors[memory].isVariable = True
    weights, biases = zip(*(net.weights(x, (16, size), 0, False) for size in [8] * 4 + [16] * 4), strict=True)
    given = options("UnidirectionalSequenceLSTM", fusedActivationFunction=4, cellClip=1.5)
    inputs = [x, *weights, -1, -1, -1, *biases[:4], -1, -1, hidden, memory, -1, -1, -1, -1]
    net.out("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, (1, 2, 16), given, like=hidden)
    net.graph.operators[0].intermediates = [net.tensor((0,), like=hidden) for _ in range(5)]
    path = net.save(tmp_path / "model.tflite")
    build, inputs = armpipe.compile(path, target=target, effort=0), samples(path)
    assert not differing(build, in_micro(path, inputs), build.run(inputs, stream=True))


def test_mediapipes_transposed_convolution(tmp_path):
    net = Net()
    x = net.input(1, 4, 4, 3)
    net.out("Convolution2DTransposeBias", [x, *net.weights(x, (2, 2, 2, 3))], (1, 8, 8, 2), struct.pack("<3i", 1, 2, 2))
    path = net.save(tmp_path / "model.tflite")
    build, inputs = armpipe.compile(path, target=FLOAT), samples(path)
    assert not differing(build, in_litert(path, inputs, OpResolverType.AUTO), build.run(inputs), close)


def test_pictures_become_the_codes_of_an_int8_input(tmp_path):
    net = Net("int8")
    x = net.input(1, 6, 6, 3, scale=1 / 255, zero=-128)
    net.out("MAX_POOL_2D", [x], (1, 3, 3, 3), options("Pool2D", **steps(2), filterHeight=2, filterWidth=2), like=x)
    pixels = np.random.default_rng(0).integers(0, 256, (6, 6, 3), np.uint8)
    (folder := tmp_path / "pictures").mkdir()
    Image.fromarray(pixels).save(folder / "one.png")
    build = armpipe.compile(net.save(tmp_path / "model.tflite"), target=U55, calibration=folder, mean=0, std=1)
    assert np.array_equal(build.run(folder)[0][0, 0], pixels.reshape(3, 2, 3, 2, 3).max((1, 3)).astype(int) - 128)


def test_a_layer_on_the_cpu_keeps_the_bits(tmp_path):
    net = Net("int8")
    x = net.input(1, 6, 6, 4)
    for name in ("first", "second", "third"):
        x = net.op(
            "CONV_2D", [x, *net.weights(x, (4, 3, 3, 4))], (1, 6, 6, 4), options("Conv2D", **steps(1)), name=name
        )
    net.graph.outputs.append(x)
    path = net.save(tmp_path / "model.tflite")
    build, inputs = armpipe.compile(path, target=U55, recipe={"modules": {"second": {"cpu": True}}}), samples(path)
    assert [layer["layer"] for layer in build.report["cpu_layers"]] == ["second"]
    assert not differing(build, in_micro(path, inputs), build.run(inputs, stream=True))


def test_a_quantised_file_says_that_it_takes_no_other_precision(tmp_path):
    path = written(tmp_path, resizes, "int8")
    plain, asked = (armpipe.compile(path, target=U85, effort=0, activations=x) for x in ("int8", "int16"))
    assert not plain.report["notices"] and "have no effect" in asked.report["notices"][0]

"""One model on every kind of target: each NPU, floats, TOSA 0.80 and VGF."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from armpipe import ArmpipeError
from armpipe.extension import registry
from armpipe.ir.ports import Port
from armpipe.tosa import reference, writer
from armpipe_plugins.backends.tosa_files import legacy
from armpipe_plugins.backends.vgf import tools as vgf
from graphs import BOOL, INT8, INT16, INT32, DType, builder, convolved, graph_of, parse, samples, tensor, written
from helpers import FP, U55, check, cli, compiled, normal


def outside_tool(variable, what):
    """Users may lack these tools. CI installs them, so there a missing one is a failure."""
    if not os.environ.get(variable) and not os.environ.get("CI"):
        pytest.skip(f"set {variable} to {what}, as .ci/run does")
    return os.environ[variable]


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU6(), nn.Conv2d(8, 8, 3, padding=1, groups=8)),
        *(nn.Hardswish(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 1), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(32, 10)),
    )


def images():
    return normal(1, 3, 16, 16)


def three_operators(x, index):
    return x.abs(), F.pad(x, (1, 2), value=0.5), x.gather(1, index)


def operands():
    return normal(3, 8), torch.randint(8, (32, 3, 5))


@pytest.mark.parametrize("target", [each.name for each in registry.installed().targets if each.name != "vgf"])
def test_a_cnn_runs_whole_on_every_target(target):
    report = check(cnn(), images(), target=target.upper()).report
    assert report["target"] == target
    estimated = [bool(report.get(key)) for key in ("cycles", "cpu_cycles")]
    assert estimated == [target.startswith("ethos"), target.startswith("cortex")]


@pytest.mark.parametrize("target", ["TOSA-1.0+INT+FP", "TOSA-0.80+MI"])
def test_a_target_with_both_profiles_quantises_on_request(target):
    assert check(cnn(), images(), target=target, quantize=True).report["inputs"][0]["dtype"] == "int8"


@pytest.mark.parametrize("target", [f"{FP}+bf16", "TOSA-0.80+MI"])
@pytest.mark.parametrize(("dtype", "db"), [(torch.float16, 50), (torch.bfloat16, 33)])
def test_narrow_floats_stay_as_they_are(target, dtype, db):
    report = check(cnn().to(dtype), images().to(dtype), target=target, db=db).report
    assert f"torch.{report['inputs'][0]['dtype']}" == str(dtype)


@pytest.mark.parametrize(
    ("function", "dtype", "target", "remedy"),
    [
        (torch.abs, torch.bfloat16, FP, "TOSA-1.0+FP+bf16 has it"),
        (torch.abs, torch.int8, FP, "TOSA-1.0+INT+FP has it"),
        (torch.sin, torch.float32, "TOSA-0.80+MI", "TOSA-1.0+FP has it"),
    ],
)
def test_what_a_profile_lacks_is_declined_with_the_target_that_has_it(function, dtype, target, remedy):
    report = check(function, (normal(4) * 9).to(dtype), target=target, whole=False).report
    assert remedy in report["cpu_layers"][0]["reason"]


@pytest.mark.parametrize(
    ("text", "advice"), [("ethos-u85-265", "Did you mean"), ("TOSA-1.0+bf16", "TOSA-1.0\\+FP"), ("", "ethos-u55-32")]
)
def test_an_unknown_target_is_answered_with_the_known_ones(text, advice):
    with pytest.raises(ArmpipeError, match=advice):
        parse(text)


def test_list_targets():
    macs = {entry["name"]: entry["macs"] for entry in json.loads(cli("list-targets", "--json").stdout)}
    assert (macs["ethos-u65-512"], macs["vgf"], len(macs)) == (512, None, 20)
    assert "ethos-u85-2048" in cli("list-targets").stdout


def test_list_ops_shows_the_limits_of_tosa_operators():
    assert "tosa.INTDIV\n    ethos-u55-128: The divisor must be one constant." in cli("list-ops", "-t", U55).stdout


def test_a_0_80_file_reads_back_as_the_graph_that_was_written():
    b = builder()
    x, real = tensor(INT8, 1, 4, 4, 3), tensor(DType.FP16, 1, 4, 4, 3)
    nibbles = b.const(np.arange(9).reshape(3, 1, 1, 3) - 7, DType.INT4)
    kernel, bias = b.const(np.arange(24).reshape(2, 2, 2, 3), INT8), b.const([1, -2], INT32)
    graph = graph_of(
        convolved(b, tensor(INT16, 1, 5, 5, 2), 3, (3, 2), stride=(2, 1), dilation=(1, 2), pad=[(1, 1), (0, 2)]),
        b.conv(x, nibbles, b.const([0, 1, 2], INT32)),
        b.op("TRANSPOSE_CONV2D", x, kernel, bias, out_pad=(0, 1, -1, 0), stride=(2, 3), input_zp=-3),
        b.op("RESIZE", x, scale=(4, 2, 2, 1), offset=(-1, 0), border=(1, 0), mode="BILINEAR"),
        b.op("MATMUL", tensor(INT8, 1, 2, 3), tensor(INT8, 1, 3, 2), a_zp=4, b_zp=-9),
        b.op("TABLE", b.op("NEGATE", x), table=tuple(range(127, -129, -1))),
        b.op("ARITHMETIC_RIGHT_SHIFT", x, b.const([[[[1, 2, 3]]]], INT8), round=True),
        b.op("ARGMAX", b.reverse(b.tile(b.slice(x, 1, 1), (1, 2, 1, 1)), 2), axis=1),
        b.reduce("SUM", b.pad(b.clamp(real, low=-0.25), [(0, 0), (1, 2), (0, 0), (3, 0)], 1.5), 2),
        b.select(b.const([True, False, True], BOOL), real, b.reshape(b.reduce("MAX", tensor(DType.FP16, 3)), ())),
    )
    back = writer.write(*legacy.read(written(graph, "TOSA-0.80+MI")))
    for want, got in zip(*(reference.run(tosa, samples(graph)) for tosa in (written(graph), back)), strict=True):
        np.testing.assert_array_equal(got, want)


def test_vela_4_3_compiles_our_0_80_file(tmp_path):
    vela = outside_tool("ARMPIPE_TEST_VELA_4_3", "the program of ethos-u-vela 4.3")
    build = compiled(cnn(), images(), target="TOSA-0.80+BI")
    (tmp_path / "cnn.tosa").write_bytes(build.files[build.report["partitions"][0]["tosa"]])
    flags = ["--accelerator-config=ethos-u85-256", "--output-format=raw", f"--output-dir={tmp_path}"]
    subprocess.run([vela, *flags, tmp_path / "cnn.tosa"], check=True)
    with np.load(tmp_path / "cnn_vela.npz") as stream:
        assert stream["cmd_data"].nbytes > 100
        assert np.prod(stream["output_shape"]) == 10


@pytest.mark.parametrize("quantize", [False, True])
@pytest.mark.parametrize("model", ["cnn", "three operators"])
def test_vgf_runs_and_agrees_with_the_reference_model(model, quantize):
    outside_tool(vgf.VULKAN_PREFIX, "a folder with a Vulkan driver")
    model, columns = (cnn(), [images()]) if model == "cnn" else (three_operators, operands())
    build = compiled(model, *columns, target="vgf", quantize=quantize)
    (partition,) = build.report["partitions"]
    inputs = [Port.from_json(port).encode(x[0].numpy()) for port, x in zip(partition["inputs"], columns, strict=True)]
    wanted = reference.run(build.files[partition["tosa"]], inputs)
    for port, want, got in zip(partition["outputs"], wanted, build.run(tuple(x[:1] for x in columns)), strict=True):
        np.testing.assert_allclose(got[0], Port.from_json(port).decode(want), atol=0 if quantize else 1e-6)


def test_vgf_carries_every_type_of_port():
    outside_tool(vgf.VULKAN_PREFIX, "a folder with a Vulkan driver")

    def gathers(unused, truth, narrow, half, scalar, index):
        return *(x.gather(1, index) for x in (truth, narrow, half, index)), scalar.abs()

    x, index = (column[:1] for column in operands())
    check(gathers, x, x > 0, (x * 20).to(torch.int8), x.half(), x[:, 0, 0], index % 5, target="vgf")


def test_vgf_says_how_to_install_what_is_missing(monkeypatch, tmp_path):
    if vgf.find_spec("scenario_runner"):
        monkeypatch.setenv(vgf.VULKAN_PREFIX, str(tmp_path))
        with pytest.raises(ArmpipeError, match="mesa-lavapipe"):
            compiled(torch.abs, normal(4), target="vgf").run((normal(4, samples=1),))
    monkeypatch.setitem(sys.modules, "model_converter", None)
    with pytest.raises(ArmpipeError, match=r"pip install 'armpipe\[vgf\]'"):
        compiled(torch.abs, normal(4), target="vgf")

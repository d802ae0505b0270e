"""Mixed models as .tflite and .pte files, on Arm's built runners in QEMU, and as C on its driver."""

from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from runners import on_runner
from streaming import History
from torch import nn

import armpipe
from armpipe.cli.simulation import simulate
from armpipe.ir.ports import Port
from armpipe.runtime.accuracy.sqnr import sqnr
from helpers import MANY, U55, Function, compiled, expected, normal
from mixed import FLOAT_LAYERS, attention, refusing, text_model

FILES = ["m.tflite", "m.pte"]
ALL_IN_FLOAT = {"operators": {"*": {"cpu": True}}}


def outputs(runners, folder, build, file, *columns):
    """What the runtime makes of the first sample, and how many jobs it gave the NPU."""
    build = build.emit(file.partition(".")[2], name="m")
    inputs, results = (list(map(Port.from_json, build.report[side])) for side in ("inputs", "outputs"))
    given = b"".join(port.encode(column[0].numpy()).tobytes() for port, column in zip(inputs, columns, strict=True))
    given += build.files.get(f"{file}.state", b"")
    outcome, console, got = on_runner(runners, folder, build, file, given, sum(port.nbytes for port in results))
    assert (outcome.jobs, outcome.faults) == (len(build.report["partitions"]), []), console[-1000:]
    assert "ERROR" not in console, console[-1000:]
    pieces = np.split(np.frombuffer(got, np.uint8), np.cumsum([port.nbytes for port in results])[:-1])
    return [port.decode(piece)[None] for port, piece in zip(results, pieces, strict=True)]


@cache
def text():
    model, tokens = text_model()
    return compiled(model, tokens, target=U55, recipe=FLOAT_LAYERS, effort=0), tokens


@pytest.mark.parametrize("file", FILES)
def test_float_layers_between_jobs(runners, tmp_path, file):
    build, tokens = text()
    np.testing.assert_allclose(outputs(runners, tmp_path, build, file, tokens)[0], build.run(tokens[:1])[0], atol=1e-6)


def test_the_same_model_as_c(qemu):
    assert simulate(text()[0])["jobs"] == 2


def test_each_build_lists_its_kernels():
    build = text()[0].emit("tflite,pte")
    needs = build.report["requirements"]
    assert {"AddEthosU", "AddGather", "AddSoftmax", "AddQuantize"} < set(needs["tflite"].replace(",", "").split())
    assert "aten::_softmax.out, aten::index_select.out, aten::native_layer_norm.out" in needs["pte"]
    assert sum(len(build.files[name]) for name in build.files if name.endswith((".tflite", ".pte"))) < 3 * MANY * 32


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.depthwise = nn.Conv2d(4, 6, (3, 2), (2, 1), 1), nn.Conv2d(4, 8, 3, 1, 2, (2, 1), groups=4)

    def forward(self, x, index):
        y = x[0].flatten(1)
        return (
            *(self.dense(x).relu(), self.depthwise(x), F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)),
            *(F.max_pool2d(x, (2, 3), 2, (0, 1)), y @ y.T, y.tanh() * y - y.sigmoid(), y.amin(1), y.sum(0), -y.abs()),
            *(torch.where(y > 0.5, y, y.flip(0)), y[1:3, 2:9].repeat(2, 1), F.pad(y, (1, 2), value=1.0)),
            *(torch.cat([y, 2 * y]), y.softmax(0), (y * y + 1).rsqrt(), y.argmax(1), (index * 3 - 1).clamp(0, 7)),
            *((index > 1) & (index != 3), y[index], (index > 2).any(0, keepdim=True)),
        )


@cache
def everything(in_float):
    torch.manual_seed(0)
    model, columns = Everything(), (normal(1, 4, 6, 5), torch.randint(0, 4, (32, 3)))
    options = {"target": U55, "recipe": ALL_IN_FLOAT} if in_float else {"target": U55, "plugins": [refusing(*OPS)]}
    return model, compiled(model, *columns, effort=0, **options), columns


OPS = [f"aten.{name}" for name in "conv2d avg_pool2d max_pool2d matmul tanh sigmoid amin sum neg abs flip".split()]  # noqa: SIM905
OPS += ["aten.repeat", "aten.pad", "aten.cat", "aten.softmax", "aten.slice", "aten.clamp", "aten.any"]


@pytest.mark.parametrize("file", FILES)
def test_each_kind_of_float_work_agrees_with_pytorch(runners, tmp_path, file):
    model, build, columns = everything(in_float=True)
    wanted = expected(model, *(column[:1] for column in columns))
    for index, (got, want) in enumerate(zip(outputs(runners, tmp_path, build, file, *columns), wanted, strict=True)):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5, err_msg=str(index))


@pytest.mark.parametrize("file", FILES)
def test_each_kind_of_integer_work_agrees_with_run(runners, tmp_path, file):
    """TensorFlow Lite Micro rescales in float32, which can be a step off."""
    _, build, columns = everything(in_float=False)
    results = zip(outputs(runners, tmp_path, build, file, *columns), build.run([x[:1] for x in columns]), strict=True)
    for port, (got, want) in zip(build.report["outputs"], results, strict=True):
        steps = 1.01 if file == "m.tflite" else 0
        np.testing.assert_allclose(got, want, rtol=1e-6, atol=steps * (port["scale"] or 0), err_msg=port["name"])


@pytest.mark.parametrize("file", FILES)
def test_state_and_moved_work(runners, tmp_path, file):
    x = normal(1, 4, 1)
    build = compiled(
        History(lambda y: y.cumsum(1)), x, target=U55, effort=0, recipe={"operators": {"cumsum": {"cpu": True}}}
    )
    for got, want in zip(outputs(runners, tmp_path, build, file, x), build.run(x[:1]), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-6)
    model, x = attention()
    build = compiled(model, x, target=U55, effort=0, cpu="cortex-m55")
    assert build.report["cpu_partitions"]
    assert sqnr(build.run(x[:1])[0], outputs(runners, tmp_path, build, file, x)[0]) > 45


def test_what_a_runtime_has_no_kernel_for_is_refused_with_a_format_that_works(runners, tmp_path):
    model, x = Function(lambda f, x: f(x).topk(200).values, nn.Linear(8, 256)), normal(2, 8)
    build = compiled(model, x, target=U55, effort=0)
    with pytest.raises(armpipe.ArmpipeError, match=r"TensorFlow Lite Micro cannot run topk .*The format c can"):
        build.emit("tflite")
    assert build.emit("c").report["emitted"]["c"]
    np.testing.assert_allclose(outputs(runners, tmp_path, build, "m.pte", x)[0], build.run(x[:1])[0], atol=1e-6)
    build = compiled(nn.GELU(), x, target=U55, recipe=ALL_IN_FLOAT)
    with pytest.raises(armpipe.ArmpipeError, match=r"has no kernel for ERF on float32\[2, 8\], which gelu"):
        build.emit("tflite")

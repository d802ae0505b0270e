""".tflite against the official schema and Vela's own output; .pte against ExecuTorch, where that is at hand."""

import json
import struct
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import tflite
import torch
from streaming import Awkward, History
from torch import nn

from armpipe.api import write_flatbuffer
from armpipe.config.options import Options
from armpipe_plugins.backends.ethos_u.board import VelaBoard
from armpipe_plugins.formats.interpreters.listing import ints
from graphs import parse
from helpers import NPUS, U55, U85, compiled, firmware_of, normal


@cache
def awkward(target):
    columns = normal(1, 12), normal(1, 12), normal(1, 12)
    return compiled(Awkward(), *columns, target=target).emit("tflite, pte, pte-float", name="m")


def vela_tflite(folder, name, content, target, flags=()):
    (folder / name).write_bytes(content)
    arguments = VelaBoard.choose(parse(target), Options()).vela_arguments()
    command = [
        sys.executable,
        "-m",
        "ethosu.vela",
        *arguments,
        *flags,
        "--output-format=tflite",
        "--output-dir=.",
        name,
    ]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return next(folder.glob("*_vela.tflite")).read_bytes()


def described(content):
    """All that TensorFlow Lite Micro reads of a model with one operator."""
    assert tflite.Model.ModelBufferHasIdentifier(content, 0)
    model = tflite.Model.GetRootAs(content)
    graph, code, metadata = model.Subgraphs(0), model.OperatorCodes(0), model.Metadata(0)
    operator, plan = graph.Operators(0), model.Buffers(metadata.Buffer()).DataAsNumpy().view(np.int32).tolist()
    assert (model.SubgraphsLength(), graph.OperatorsLength(), len(plan)) == (1, 1, 3 + graph.TensorsLength())

    def tensors(indices):
        for index in indices.tolist():
            tensor = graph.Tensors(index)
            buffer, grid = model.Buffers(tensor.Buffer()), tensor.Quantization()
            data = buffer.DataAsNumpy().tobytes() if buffer.DataLength() else None
            assert not data or content.index(data) % 16 == 0 or len(data) < 16
            yield {
                "name": tensor.Name().decode(),
                "form": (tensor.Type(), tensor.ShapeAsNumpy().tolist()),
                "grid": grid and grid.ScaleLength() and (grid.Scale(0), grid.ZeroPoint(0)),
                "data": data,
                "offset": plan[3 + index],
            }

    return {
        "header": (model.Version(), metadata.Name(), plan[:2]),
        "code": (code.BuiltinCode(), code.DeprecatedBuiltinCode(), code.CustomCode(), code.Version()),
        "options": (operator.CustomOptionsAsNumpy().tolist(), operator.CustomOptionsFormat()),
        "operands": list(tensors(operator.InputsAsNumpy())),
        "results": sorted(tensors(operator.OutputsAsNumpy()), key=lambda tensor: tensor["name"]),
        "inputs": list(tensors(graph.InputsAsNumpy())),
        "outputs": list(tensors(graph.OutputsAsNumpy())),
    }


@pytest.mark.parametrize("target", NPUS)
def test_a_tflite_file_is_what_vela_writes_for_the_same_tflite_model(tmp_path, target):
    build = compiled(torch.sigmoid, normal(1, 4, 4, 16), target=target).emit("tflite", name="m")
    ours = described(build.files["m.tflite"])
    tensors = [
        {0: ints(end["form"][1]), 1: np.int8(end["form"][0]), 3: end["name"]}
        | {4: {2: np.array(end["grid"][:1], np.float32), 3: np.array(end["grid"][1:], np.int64)}}
        for end in ours["inputs"] + ours["outputs"]
    ]
    logistic = tflite.BuiltinOperator.LOGISTIC
    graph = {0: tensors, 1: ints([0]), 2: ints([1]), 3: [{1: ints([0]), 2: ints([1])}]}
    source = write_flatbuffer(
        {0: np.uint32(3), 1: [{0: np.int8(logistic), 3: np.int32(logistic)}], 2: [graph], 4: [{}]}, b"TFL3"
    )
    theirs = described(vela_tflite(tmp_path, "m.tflite", source, target))
    for model in (ours, theirs):
        # The two schedules need not be the same. With shared SRAM, Vela lists the arena again as the cache.
        assert model["operands"].pop(0)["data"].startswith(b"COP1")
        model["operands"][0]["data"] = None
        assert model["operands"].pop(2)["offset"] == 0
        arena_bytes = model["operands"][1]["form"][1].pop()
        for tensor in (model["operands"][-1], *model["results"], *model["inputs"], *model["outputs"]):
            assert 0 <= tensor.pop("offset") <= arena_bytes - 256
    assert ours == theirs


@pytest.mark.parametrize("target", NPUS)
def test_ports_lie_where_vela_says_by_name(tmp_path, target):
    build = awkward(target)
    ours, partition = described(build.files["m.tflite"]), build.report["partitions"][0]
    theirs = described(vela_tflite(tmp_path, "m.tosa", build.files[partition["tosa"]], target, partition["vela_flags"]))
    assert ours["operands"][:3] == theirs["operands"][:3]
    offsets = {tensor["name"]: tensor["offset"] for tensor in theirs["operands"] + theirs["results"]}
    for side in ("inputs", "outputs"):
        assert [(tensor["name"], tensor["offset"], tensor["grid"]) for tensor in ours[side]] == [
            (port["name"], offsets.get(port["name"], -1), (np.float32(port["scale"]), port["zero_point"]))
            for port in build.report[side]
        ]
    assert ours["inputs"][1]["offset"] == -1


def blocks(content):
    """The delegate's payload in a .pte, by block."""
    found, at = {}, content.index(b"vela_bin_stream")
    assert at % 16 == 0
    while "vela_end_stream" not in found:
        name, size = struct.unpack_from("<16sI", content, at)
        found[name.rstrip(b"\0").decode()] = content[at + 32 : at + 32 + size]
        at += 32 + size + -size % 16
    return found


def test_a_ptes_payload_has_the_stream_and_only_the_inputs_that_it_reads():
    build = awkward(U85)
    step, payload = firmware_of(build).only_step(), blocks(build.files["m.pte"])
    assert payload == blocks(build.files["m_float.pte"])
    assert (payload["cmd_data"], payload["weight_data"]) == (step.commands, step.weights)
    assert np.frombuffer(payload["inputs"], np.int32).tolist() == [
        2,
        *(1, 1, 1, 1, 1, 12, 1, step.inputs[0].offset, 1),
        *(1, 1, 1, 1, 1, 12, 1, step.inputs[2].offset, 1),
    ]


def test_executorch_reads_a_pte_that_has_the_form_of_its_own(executorch, tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU())
    build = compiled(model, normal(1, 3, 8, 8), target=U85).emit("pte-float", name="conv")
    (tmp_path / "conv.pte").write_bytes(build.files["conv_float.pte"])
    (tmp_path / "awkward.pte").write_bytes(awkward(U85).files["m.pte"])
    script = Path(__file__).with_name("executorch_check.py")
    done = subprocess.run([executorch, script], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    read = json.loads((tmp_path / "read.json").read_text())
    assert read["conv"] == read["theirs"]
    assert [len(read["awkward"][key]) for key in ("inputs", "outputs")] == [3, 5]
    assert [len(arguments) for _, arguments in read["awkward"]["calls"]] == [2 + 5]
    ours, theirs = (blocks((tmp_path / f"{name}.pte").read_bytes()) for name in ("conv", "theirs"))
    assert list(ours) == list(theirs)
    assert ours["cmd_data"][:16] == theirs["cmd_data"][:16]
    for side in ("inputs", "outputs"):  # But for the offset, which depends on the schedule.
        assert ours[side][:-8] + ours[side][-4:] == theirs[side][:-8] + theirs[side][-4:]


def test_state_follows_the_ports_and_its_first_values_come_beside_the_model():
    build = compiled(History(), normal(1, 4, 1), target=U55).emit(["tflite", "pte"], name="m")
    model = described(build.files["m.tflite"])
    assert [tensor["name"] for tensor in model["inputs"]] == ["x", "past", "newer", "older", "count"]
    assert [end["grid"] for end in model["inputs"][1:]] == [end["grid"] for end in model["outputs"][3:]]
    past, newer, *_ = firmware_of(build).state
    assert build.files["m.tflite.state"] == build.files["m.pte.state"]
    ramp = np.frombuffer(build.files["m.pte.state"], newer.port.dtype.numpy, 4, past.port.nbytes)
    np.testing.assert_allclose(newer.port.decode(ramp).ravel(), np.linspace(-1, 1, 4), atol=newer.port.scale)

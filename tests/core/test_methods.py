"""Several methods in one build: one state, one set of weights, and a method for each size."""

import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from decoding import WORDS, decoder, generated, read, use
from torch import nn
from torch.export import Dim, export
from torch.export.pt2_archive._package import package_pt2

import armpipe
from armpipe import ArmpipeError, Build
from armpipe.build import backend_of
from armpipe.cli import main
from armpipe.runtime.accuracy.sqnr import sqnr
from armpipe.runtime.execution import stored_partitions
from armpipe.runtime.stored import verify_build
from armpipe_plugins.backends.ethos_u.link.accesses import accesses
from armpipe_plugins.backends.ethos_u.link.editing import EditedStream
from helpers import FP, INT, U55, U85, firmware_of, normal

PROMPT = torch.tensor([3, 141, 59, 26, 5, 35, 89, 79])


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line):
        monkeypatch.setattr(sys, "argv", ["armpipe", *line.split()])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, *capsys.readouterr()

    return run


class Writer(nn.Module):
    def __init__(self, shape=(1, 16), dtype=torch.float32):
        super().__init__()
        self.layer = nn.Linear(8, shape[1])
        self.register_buffer("memory", torch.zeros(shape, dtype=dtype))

    def forward(self, x):
        self.memory.copy_(self.layer(x))
        return x.sum(1)


class Reader(nn.Module):
    """It never writes `memory`, and has a state of its own."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 4)
        self.register_buffer("memory", torch.zeros(1, 16))
        self.register_buffer("last", torch.zeros(1, 4))

    def forward(self, query):
        before = self.last.clone()
        self.last.copy_(self.layer(self.memory * query))
        return self.last + before


def pair():
    torch.manual_seed(0)
    return {"encode": export(Writer(), (torch.ones(1, 8),)), "ask": export(Reader(), (torch.ones(1, 16),))}


def conversation(model):
    for x, queries in zip(normal(1, 8), normal(3, 1, 16), strict=True):
        model.reset()
        model.methods["encode"](x)
        for query in queries:
            model.methods["ask"](query)


@pytest.mark.parametrize(("target", "shape"), [(U85, {}), (U55, {"depth": 1})])
def test_a_decoder_generates_as_pytorch_does(target, shape):
    eager, _, build = decoder(target, **shape)
    tokens = generated(build, PROMPT, 12)
    assert sqnr(read(eager, tokens).numpy(), read(build, tokens).numpy()) >= 22
    assert build.report["verification"]["verified"] and not build.report["cpu_ops"]
    assert all(own["accuracy"]["held_out"] for own in build.report["methods"].values())


def test_two_methods_take_little_more_flash_than_one():
    _, programs, build = decoder(U85)
    alone = armpipe.compile(programs, target=U85, calibration=use, method="decode", effort=0, verify=False)
    assert list(alone.methods) == ["decode"] and alone.report["format"] == 1
    assert build.report["flash_bytes"] <= 1.3 * alone.report["flash_bytes"]


def test_a_decode_step_writes_one_row_of_each_cache_and_copies_none():
    build = decoder(U85)[2]
    (firmware,) = (method.firmware for method in firmware_of(build).methods if method.name == "decode")
    (task,) = firmware.schedule().tasks
    stream, start = EditedStream(task.step.commands), min(state.offset for state in firmware.state)
    written = [
        operation.registers["DMA0_LEN"] * (operation.registers["DMA0_SIZE1"] if access.layout == () else 1)
        for operation in stream.operations
        for access in accesses(stream, operation)
        if access.writes and access.region == 1 and access.start >= start and operation.kind == "DMA"
    ]
    assert 4 * 64 <= sum(written) <= 4 * (64 + 16)
    assert build.report["ram_bytes"] < 2 * sum(state.port.nbytes for state in firmware.state) + 8192


def test_a_wide_layer_is_stored_once_though_vela_blocks_it_by_its_rows():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 1024)).eval()
    programs = {"many": export(model, (torch.ones(8, 256),)), "one": export(model, (torch.ones(1, 256),))}
    data = {"many": normal(8, 256), "one": normal(1, 256)}
    for target in (U85, U55):
        build = armpipe.compile(programs, target=target, calibration=data, effort=0)
        raw = [
            np.load(io.BytesIO(x.files["stream"]))["weight_data"] for x in stored_partitions(build.report, build.files)
        ]
        assert target == U55 or raw[0].tobytes() != raw[1].tobytes()
        assert len(build.files["shared.weights"]) <= max(each.nbytes for each in raw)
        for name, x in data.items():
            assert sqnr(model(x[:2]).detach().numpy(), build.run(x[:2], method=name, stream=True)[0]) > 30


@pytest.mark.parametrize("target", [U85, U55, INT, FP])
def test_what_one_method_writes_another_reads(target, tmp_path):
    programs = pair()
    armpipe.compile(programs, target=target, calibration=conversation, effort=0).save(tmp_path)
    build, x, queries = Build.load(tmp_path), torch.randn(1, 8), normal(1, 16, samples=3)
    writer, reader = (program.module() for program in pair().values())
    writer(x)
    reader.memory.copy_(writer.memory)
    build(x)  # Only `encode` takes this shape.
    assert (
        sqnr(
            torch.cat([reader(query) for query in queries]).detach().numpy(),
            torch.cat([build(query) for query in queries]).numpy(),
        )
        > 25
    )
    build.reset()
    np.testing.assert_allclose(build.methods["ask"](queries[0])[0], reader.layer.bias.detach(), atol=0.02)
    ports = [port for own in build.report["methods"].values() for port in own["state"] if port["name"] == "memory"]
    assert len(ports) == 2 and ports[0] == ports[1]


def test_a_method_is_judged_on_the_state_that_one_left_out_gave_it():
    torch.manual_seed(0)
    build = armpipe.compile(pair(), target=INT, calibration=conversation, method="ask")
    assert build.report["accuracy"]["sqnr_db"] > 20 and build.report["accuracy"]["held_out"]


def test_methods_with_state_can_have_a_scale_for_each_channel(capsys):
    programs, sizes = pair(), torch.logspace(-2, 0, 8)
    data = {"encode": normal(1, 8) * sizes, "ask": normal(1, 16)}
    build = armpipe.compile(programs, target=INT, calibration=data, io_scales="channel", dump="calibrate")
    assert "channels" in build.report["methods"]["encode"]["inputs"][0]
    assert sqnr(data["encode"].sum(2).numpy(), build.run(data["encode"], method="encode")[0]) > 25
    assert capsys.readouterr().out.count("# after calibrate") == 2


class Rotating(nn.Module):
    """Each state is read after the other's next value is known, and one shifts along itself."""

    def __init__(self, gain):
        super().__init__()
        self.gain = gain
        for name in ("a", "b", "line"):
            self.register_buffer(name, torch.zeros(4, 16))

    def forward(self, x):
        a, b = self.a.clone(), self.b.clone()
        self.a.copy_(b + x)
        self.b.copy_(a * self.gain)
        self.line.copy_(torch.cat([x[:1], self.line[:-1]]))
        return self.line + a


@pytest.mark.parametrize("target", [U85, U55])
def test_state_that_cannot_be_written_in_place_is_still_right(target):
    programs = {name: export(Rotating(gain), (torch.ones(4, 16),)) for name, gain in (("half", 0.5), ("minus", -0.5))}
    data = {name: normal(4, 16) for name in programs}
    build = armpipe.compile(programs, target=target, calibration={"half": data["half"][:4], "minus": data["minus"]})
    model = Rotating(-0.5)
    wanted = torch.stack([model(x) for x in data["minus"][:6]]).numpy()
    assert sqnr(wanted, build.run(data["minus"][:6], method="minus", stream=True)[0]) > 25


def test_a_goal_widens_a_layer_in_every_method():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)).eval()
    programs = {"many": export(model, (torch.ones(8, 64),)), "one": export(model, (torch.ones(1, 64),))}
    data = {"many": normal(8, 64), "one": normal(1, 64)}
    build = armpipe.compile(programs, target=U85, calibration=data, min_sqnr=42, effort=0)
    assert build.report["accuracy"]["sqnr_db"] >= 41
    assert len(build.files["shared.weights"]) < 1.1 * build.report["methods"]["one"]["flash_bytes"]


def test_sizes_are_methods_that_the_build_chooses_among(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3, 2), nn.AdaptiveAvgPool2d(1)).eval()
    program = export(
        model, (torch.ones(1, 3, 20, 24),), dynamic_shapes=({2: Dim.DYNAMIC(min=8, max=64), 3: Dim.DYNAMIC},)
    )
    torch.export.save(program, tmp_path / "camera.pt2")
    pictures = [*normal(1, 3, 16, 16), *normal(1, 3, 24, 32)]
    build = armpipe.compile(tmp_path / "camera.pt2", target=U85, sizes=[16, "24x32"], calibration=pictures, effort=0)
    assert list(build.methods) == ["size_16", "size_24x32"]
    assert build.report["flash_bytes"] < 1.2 * build.report["methods"]["size_16"]["flash_bytes"]
    for x in (pictures[0], pictures[-1]):
        assert sqnr(model(x).detach().numpy(), build(x).numpy()) > 30
    assert build.evaluate(pictures[:4], method="size_16", model=tmp_path / "camera.pt2", stream=True)["sqnr_db"] > 30
    with pytest.raises(ArmpipeError, match=r"no method takes such inputs: size_16 takes input \[1, 3, 16, 16\]"):
        build(torch.ones(1, 3, 20, 20))
    for sizes, words in (
        ([128], "from 8 to 64, and 128 is none"),
        (["8x8x8"], "2 dynamic axes"),
        (["big"], "such as 96"),
    ):
        with pytest.raises(ArmpipeError, match=words):
            armpipe.compile(program, target=U85, sizes=sizes, random_calibration=True)
    with pytest.raises(ArmpipeError, match="needs a dynamic axis"):
        armpipe.compile(model, (pictures[0],), target=U85, sizes=[16])


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (Writer((1, 12)), r"memory is float32\[1, 16\] in the method encode and float32\[1, 12\] in other"),
        (Writer(dtype=torch.float16), r"float32\[1, 16\] in the method encode and float16\[1, 16\] in other"),
        (
            Writer().apply(lambda module: [x.fill_(1) for x in module.buffers()]),
            "other values in the method encode than in other",
        ),
    ],
)
def test_methods_that_disagree_on_a_buffer_are_refused(other, words):
    with pytest.raises(ArmpipeError, match=words):
        armpipe.compile(pair() | {"other": export(other, (torch.ones(1, 8),))}, target=U85, random_calibration=True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"calibration": lambda model: model.methods["encode"](torch.ones(1, 8))}, "no call of ask"),
        ({"calibration": lambda model: model.methods["ast"]}, "no method 'ast'; did you mean 'ask'"),
        ({"calibration": lambda model: model.methods["ask"](torch.ones(2))}, r"in the method ask: .* shape \[2\]"),
        ({"calibration": lambda model: 1 / 0}, "calibration function failed: ZeroDivisionError"),
        ({"calibration": {"encode": normal(1, 8), "asks": normal(1, 16)}}, "samples for no method 'asks'"),
        ({"calibration": conversation, "max_top1_drop": 1}, "--max-top1-drop needs labels"),
        ({"calibration": {"encod": "x.npz"}}, "samples for no method 'encod'; did you mean 'encode'"),
        ({"calibration": conversation, "method": "encod"}, "no method 'encod'; did you mean 'encode'"),
        ({"calibration": conversation, "flash": 1200, "effort": 0}, "of flash, over the budget"),
        ({"calibration": conversation, "ram": 64, "effort": 0}, "over the budget of 0.1 KiB"),
        ({}, "--calibration"),
    ],
)
def test_bad_requests_are_refused(options, words):
    with pytest.raises(ArmpipeError, match=words):
        armpipe.compile(pair(), target=U85, **options)


def test_names_stay_text(tmp_path):
    encode, ask = pair().values()
    with pytest.raises(ArmpipeError, match="one name in files and in C"):
        armpipe.compile({"a-b": encode, "A b": ask}, target=U85, random_calibration=True)
    build = armpipe.compile({"../<b>*/": encode, "é": ask}, target=U85, random_calibration=True, effort=0, emit="c")
    build.save(tmp_path)
    assert list(Build.load(tmp_path).methods) == ["../<b>*/", "é"]
    assert not any(b"<b>" in build.files[name] for name in build.files if name.endswith((".html", ".c", ".h")))


def test_the_commands_take_methods(command):
    package_pt2("m.pt2", exported_programs=pair())
    package_pt2("one.pt2", exported_programs={"encode": pair()["encode"]})
    np.savez("x.npz", x=normal(1, 8, samples=8)), np.savez("q.npz", query=normal(1, 16))
    files, line = "encode=x.npz --calibration ask=q.npz", f"compile -t {U85} --effort 0"
    code, out, err = command(f"{line} m.pt2 --calibration {files} -o out")
    assert code == 0 and "encode" in out and "ask" in out, err
    assert all(f'href="{name}.report.html"' in Path("out/report.html").read_text() for name in ("encode", "ask"))
    verdicts = json.loads(command("verify out --json --inputs encode=x.npz --inputs ask=q.npz")[1])
    assert [(each["method"], each["samples"], each["fault"]) for each in verdicts] == [
        ("encode", 8, None),
        ("ask", 32, None),
    ]
    code, _, err = command("run out --inputs q.npz -o y.npz")
    assert code == 1 and "has the methods encode, ask; choose one with --method" in err
    assert command("run out --method ask --inputs q.npz -o y.npz --stream")[0] == 0
    assert np.load("y.npz")["output"].shape == (32, 1, 4)
    figures = json.loads(command("eval out --method encode --inputs x.npz --model m.pt2 --json")[1])
    assert figures["sqnr_db"] == Build.load("out").report["methods"]["encode"]["evaluation"]["sqnr_db"] > 25
    assert "ask: layer" in command("explain out")[1] and "encode" not in command("explain out --method ask")[1]
    assert json.loads(command(f"check m.pt2 -t {U85} --json")[1])["partitions"] == 2

    Path("loop.py").write_text("import torch\ndef use(model):\n    for _ in range(9): model(torch.randn(1, 8))\n")
    for source, folder in (("one.pt2 --calibration loop:use", "a"), ("m.pt2 --method encode --calibration x.npz", "b")):
        assert command(f"{line} {source} -o {folder}")[0] == 0
        alone = Build.load(folder)
        assert list(alone.methods) == ["encode"] and "partition0.vela.npz" in alone.files
    assert json.loads(command("diff out b --json")[1])["totals"]["partitions"] == [2, 1]


def test_verify_executes_the_shared_weights():
    build = decoder(U85)[2]
    weights = bytearray(build.files["shared.weights"])
    weights[len(weights) // 2 :] = bytes(len(weights) - len(weights) // 2)
    for files, is_right in ((build.files, True), (build.files | {"shared.weights": bytes(weights)}, False)):
        verdicts = verify_build(build.report, files, backend_of(build), {})
        assert [(each.method, not each.fault) for each in verdicts] == [("prefill", is_right), ("decode", is_right)]


def test_a_model_from_transformers_needs_three_lines():
    transformers = pytest.importorskip("transformers")
    from armpipe import language

    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=WORDS, n_positions=32, n_embd=32, n_layer=1, n_head=1)
    model, texts = transformers.GPT2LMHeadModel(config).eval(), torch.randint(WORDS, (9, 24)).tolist()
    build = armpipe.compile(
        language.export(model, context=24), target=U85, calibration=language.reading(texts[1:]), effort=0
    )
    wanted = model(torch.tensor([texts[0][:19]])).logits[0, -1].detach()
    assert sqnr(wanted.numpy(), language.feed(build, texts[0][:19]).numpy()) > 22
    head = [
        layer["macs"]
        for own in build.report["methods"].values()
        for layer in own["layers"]
        if "lm_head" in layer["layer"]
    ]
    assert head[0] == head[-1] > 0  # A prefill computes the last position's logits alone.
    with pytest.raises(ArmpipeError):
        language.feed(build, texts[0][:8])  # The cache is full.
    with pytest.raises(ArmpipeError, match="out of range"):
        build.run(torch.zeros(4, 1, 8).long(), method="prefill", reference=True)

"""Nothing ships that was not executed: the compile's check, its repairs, and the check of a stored build."""

import io
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from armpipe import ArmpipeError, Build, api
from armpipe.extension import registry
from armpipe.report.summary import summary
from armpipe.runtime.accuracy.sqnr import sqnr
from armpipe.tosa import reference
from armpipe_plugins.backends.ethos_u import hardware
from armpipe_plugins.backends.ethos_u.faults import repair, rules
from helpers import FP, U55, U65, U85, Function, check, cli, compiled, expected, normal

STORED = Path(__file__).parents[1] / "fixtures" / "format_1" / "build"


@pytest.fixture
def no_rules(monkeypatch):
    """Vela's known faults stand in for those that nobody knows yet."""
    monkeypatch.setattr(rules, "RULES", [])
    monkeypatch.setattr(rules, "chained_tables", lambda *_: False)


@pytest.fixture
def wrong_additions(monkeypatch):
    """The form of addition that the first release gave the U55, which no fence or flag puts right."""
    plain = [replace(each, capabilities=replace(each.capabilities, addend_shift=14)) for each in hardware.TARGETS]
    monkeypatch.setattr(registry.installed(), "targets", plain)


def cnn():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 4))


def residual():
    return Function(lambda f, g, x: g(x + 0.3 * f(x).tanh()), nn.Linear(16, 16), nn.Linear(16, 8))


@pytest.mark.parametrize("target", [U55, U65, U85])
@pytest.mark.parametrize("activations", ["int8", "int16"])
def test_a_compile_says_what_it_verified(target, activations):
    build = check(cnn(), normal(1, 3, 8, 8), target=target, activations=activations)
    record = build.report["verification"]
    assert (record["verified"], record["samples"], record["noise_samples"], record["repairs"]) == (True, 4, 12, [])
    assert "verified: executed on the host" in summary(build.report)
    assert b"The command stream is verified" in build.files["report.html"]


def test_no_verify_is_reported_and_not_kept_in_the_recipe(tmp_path):
    torch.export.save(torch.export.export(cnn().eval(), (torch.ones(1, 3, 8, 8),)), tmp_path / "m.pt2")
    done = cli("compile", tmp_path / "m.pt2", "-t", U55, "--random-calibration", "--no-verify", "-o", tmp_path / "out")
    assert "not verified; `armpipe verify` executes it" in done.stdout
    build = Build.load(tmp_path / "out")
    assert not build.report["verification"]["verified"] and b"verify" not in build.files["recipe.toml"]


def test_a_target_without_a_stream_says_so(tmp_path):
    build = compiled(cnn(), normal(1, 3, 8, 8), target=FP)
    assert build.report["verification"] is None and "stream" not in summary(build.report)
    with pytest.raises(ArmpipeError, match="has no command stream"):
        build.run(normal(1, 3, 8, 8), stream=True)


def test_an_unknown_fault_in_every_block_is_found_and_fenced(no_rules):
    def blocks(*layers_and_input):
        *layers, x = layers_and_input
        for layer in layers:
            x = layer(x[..., 4:12] @ x[..., :8].mT.tanh()[..., :8, :])
        return x

    model = Function(blocks, *(nn.Linear(8, 16) for _ in range(3)))
    build = check(model, normal(1, 8, 16), target=U55, db=15)
    first, *_ = repairs = build.report["verification"]["repairs"]
    assert (first["op"], first["layer"]) == ("aten.matmul", "matmul") and "fence" in first["remedy"]
    assert len(repairs) < 3
    assert any("fault0.tosa" in notice for notice in build.report["notices"])
    assert len(build.files["fault0.tosa"]) < len(build.files["partition0.tosa"]) / 3
    reference.validate(build.files["fault0.tosa"], ["INT"])


def test_a_flag_is_tried_after_the_fences_and_is_recorded(no_rules, monkeypatch):
    monkeypatch.setattr(repair, "places_for_fences", lambda _: [])
    build = check(lambda x, y: (x.tanh() * y).sigmoid(), normal(1, 64), normal(1, 64), target=U85, activations="int16")
    assert build.report["verification"]["repairs"][0]["remedy"] == "Vela was given --disable-chaining"
    assert "--disable-chaining" in build.report["partitions"][0]["vela_flags"]


def test_the_last_resort_is_the_cpu_and_strict_refuses_it(wrong_additions, monkeypatch):
    monkeypatch.setattr(repair, "places_for_fences", lambda _: [])
    build = check(residual(), normal(1, 16), target=U55, whole=False)
    (layer,), (done,) = build.report["cpu_layers"], build.report["verification"]["repairs"]
    assert layer["op"] == "aten.add" and "wrong in every form tried" in layer["reason"]
    assert done["remedy"] == "it was moved to the CPU" and done["tosa"] in build.files
    with pytest.raises(ArmpipeError, match=r"(?s)--strict.*add.*wrong in every form") as caught:
        compiled(residual(), normal(1, 16), target=U55, strict=True)
    kept = Path(re.search(r"is in (\S+);", caught.value.__notes__[0])[1])
    assert kept.read_bytes()[4:8] == b"TOSA"
    shutil.rmtree(kept.parent)


def faulty_backend(spoil):
    def compile_partition(job):
        graph, names = job.named(job.graph)
        return api.Compiled(graph, {"tosa": api.write_tosa(graph, names)})

    def execute(partition, inputs):
        return [spoil(inputs[0], y) for y in api.run_tosa(partition.files["tosa"], inputs)]

    backend = api.Backend([api.Target("toy", "toy", frozenset({"INT"}))], compile_partition, execute)
    return SimpleNamespace(armpipe_backends=api.hookimpl(lambda: [backend]))


def test_noise_finds_what_calibration_does_not_reach():
    def wrong_at_the_ends(x, y):
        return np.where((np.abs(x.astype(int)) >= 127).all((1, 2), keepdims=True), y ^ 1, y)

    build = compiled(nn.Linear(16, 16), normal(1, 16), target="toy", plugins=[faulty_backend(lambda x, y: y)])
    assert build.run(normal(1, 16), stream=True)[0].shape == (32, 1, 16)
    with pytest.raises(ArmpipeError, match=r"files for toy are wrong.*16 of the 16 elements"):
        compiled(nn.Linear(16, 16), normal(1, 16), target="toy", plugins=[faulty_backend(wrong_at_the_ends)])


def test_indices_that_noise_would_push_out_of_range_are_no_fault():
    model = Function(lambda table, x, ids: table(ids) + x.gather(1, ids)[..., None], nn.Embedding(6, 4))
    report = check(model, normal(1, 6), torch.randint(6, (32, 1, 5)), target=U85).report
    assert report["verification"]["noise_samples"] == 12 and not report["verification"]["repairs"]


def with_archive(build, **changes):
    with np.load(io.BytesIO(build.files["partition0.vela.npz"]), allow_pickle=True) as raw:
        arrays = {name: changes.get(name, lambda x: x)(raw[name]) for name in raw.files}
    np.savez(archive := io.BytesIO(), **arrays)
    return Build(build.report, build.files | {"partition0.vela.npz": archive.getvalue()})


def flipped(stored):
    weights = np.frombuffer(stored.tobytes(), np.uint8).copy()
    weights[len(weights) // 2 :][:16] ^= 0x55
    return weights


@pytest.fixture(scope="module")
def healthy():
    torch.manual_seed(0)
    return compiled(cnn(), normal(1, 3, 8, 8), target=U55)


@pytest.mark.parametrize(
    "damage",
    [
        {"weight_data": flipped},
        {"scratch_size": lambda size: size // 2},
        {"cmd_data": lambda commands: np.array(commands.tobytes()[:-64])},
        {"output_offset": lambda offsets: offsets + 16},
    ],
    ids=lambda damage: next(iter(damage)),
)
def test_verify_and_emit_refuse_a_damaged_build(healthy, damage, tmp_path):
    with_archive(healthy, **damage).save(tmp_path)
    before = sorted(tmp_path.iterdir())
    for done in (cli("verify", tmp_path), cli("emit", tmp_path, "--format", "c")):
        assert done.returncode == 1 and "Traceback" not in done.stderr
        assert "partition 0" in done.stderr and "Compile the model again" in done.stderr
    assert sorted(tmp_path.iterdir()) == before


def test_a_stream_for_another_npu_is_refused(healthy):
    with pytest.raises(ArmpipeError, match="is for ethos-u55-128, not ethos-u55-64"):
        Build({**healthy.report, "target": "ethos-u55-64", "verification": None}, healthy.files).emit("c")


def test_verify_takes_samples_and_run_takes_the_stream(healthy, tmp_path):
    healthy.save(tmp_path / "out")
    np.savez(tmp_path / "x.npz", normal(1, 3, 8, 8, samples=20).numpy())
    done = cli("verify", tmp_path / "out", "--inputs", tmp_path / "x.npz", "--json")
    assert json.loads(done.stdout) == [{"partition": 0, "samples": 20, "noise_samples": 6, "fault": None}]
    assert not done.stderr
    cli("run", tmp_path / "out", "--stream", "--inputs", tmp_path / "x.npz", "-o", tmp_path / "y.npz")
    np.testing.assert_array_equal(np.load(tmp_path / "y.npz")["output"], healthy.run(tmp_path / "x.npz")[0])


def test_a_wrong_stream_that_was_never_verified_is_caught_later(wrong_additions):
    model, x = residual(), normal(1, 16)
    build = compiled(model, x, target=U55, verify=False)
    (want,) = expected(model, x)
    assert sqnr(want, build.run(x)[0]) > 30 > 10 > sqnr(want, build.run(x, stream=True)[0])
    with pytest.raises(ArmpipeError, match=r"does not verify:\n  partition 0: \d+ of the 8 elements"):
        build.emit("tflite")

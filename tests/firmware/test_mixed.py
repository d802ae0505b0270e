"""Models that need both processors: where their layers go, what they cost, and their C."""

import re
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from streaming import History
from torch import nn

import armpipe
import piped
from armpipe import api
from armpipe.runtime.accuracy.sqnr import sqnr
from helpers import INT, MANY, U55, U85, Function, check, cli, compiled, expected, normal
from mixed import FLOAT_LAYERS, attention, refusing, text_model

BAD_INDEX, BAD_WEIGHTS = -3, -5


def assert_c_gives_the_bits_of_run(build, *columns, how=piped.INVOKE):
    few = [column[:3].numpy() for column in columns]
    with piped.firmware(build) as firmware:
        for got, want in zip(firmware.run(few, how), build.run(few), strict=True):
            np.testing.assert_array_equal(got, want)
        assert firmware.selftest() == 0
        assert firmware.arena_bytes + firmware.cache_bytes <= build.report["ram_bytes"]


@cache
def sandwich(target=U55):
    """A convolution on the CPU, between two on the NPU, and a value that outlives all three."""
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.Conv1d(8, 8, 3, padding=1), nn.Conv2d(8, 3, 1)
    model = Function(lambda a, b, c, x: c(b(a(x).relu().flatten(2)).view(1, 8, 6, 6).tanh()) + x, *layers)
    x = normal(1, 3, 6, 6)
    return check(model, x, target=target, whole=False, plugins=[refusing("aten.conv1d")], db=25), x


@pytest.mark.parametrize("target", [U55, U85])
def test_a_refused_layer_runs_on_the_cpu_in_integers(target):
    build, x = sandwich(target)
    report = build.report
    assert (report["cpu_ops"], len(report["partitions"]), report["format"]) == ({"aten.conv1d": 1}, 2, 2)
    (part,) = report["cpu_partitions"]
    assert part["inputs"] == report["partitions"][0]["outputs"]
    assert part["outputs"][0] in report["partitions"][1]["inputs"]
    assert part["inputs"][0]["dtype"] == "int8"
    assert not re.search(r"\b(float|double)\b", build.emit("c", name="m").files["m.c"].decode())
    assert_c_gives_the_bits_of_run(build, x)


def test_the_report_has_the_cpus_cycles_and_a_timeline(tmp_path):
    build, x = sandwich()
    report = build.report
    assert [turn["processor"] for turn in report["timeline"] if turn["work"] != "hand-over"] == ["npu", "cpu", "npu"]
    for processor, key in (("npu", "cycles"), ("cpu", "cpu_cycles")):
        assert sum(turn["cycles"] for turn in report["timeline"] if turn["processor"] == processor) == report[key]
    (layer,) = (layer for layer in report["layers"] if layer["op"] == "aten.conv1d")
    assert 36 * 8 * 8 * 3 <= layer["cpu_cycles"] < report["cpu_cycles"]
    assert "cpu cycles" in repr(build)
    assert re.findall(r'<rect class="(\w+)"', build.files["report.html"].decode()) == [
        turn["processor"] for turn in report["timeline"]
    ]
    build.save(tmp_path / "out")
    np.savez(tmp_path / "x.npz", x.numpy())
    assert cli("verify", tmp_path / "out", "--inputs", tmp_path / "x.npz").returncode == 0
    np.testing.assert_array_equal(armpipe.Build.load(tmp_path / "out").run(x, stream=True)[0], build.run(x)[0])


@pytest.mark.parametrize("how", [piped.START_AND_FINISH, piped.START_AND_POLL])
def test_a_call_can_be_started_and_finished_later(how):
    assert_c_gives_the_bits_of_run(*sandwich(), how=how)


def test_a_cpu_is_a_target_by_itself():
    x = normal(1, 4, 1)
    build = check(History(), x, target="cortex-m55", db=25)
    assert (build.report["cycles"], build.report["format"]) == (0, 1)
    assert build.report["cpu_cycles"] > 0
    assert "ethosu_driver" not in build.emit("c", name="m").files["m.c"].decode()
    assert_c_gives_the_bits_of_run(build, x, how=piped.START_AND_FINISH)
    with pytest.raises(armpipe.ArmpipeError, match="of RAM"):
        compiled(History(), x, target="cortex-m55", ram=build.report["ram_bytes"] - 1)


def test_layers_that_a_recipe_keeps_in_float_have_c():
    model, tokens = text_model()
    build = check(model, tokens, target=U55, whole=False, recipe=FLOAT_LAYERS)
    assert list(build.report["cpu_ops"]) == ["aten.embedding", "aten.layer_norm", "aten.softmax"]
    assert build.report["format"] == 1
    with piped.firmware(build) as firmware:
        (got,) = firmware.run([tokens[:8]])
        assert sqnr(build.run(tokens[:8])[0], got) > 60
        assert (firmware.selftest(), firmware.jobs) == (0, 2 * 9)
        assert firmware.run([torch.full_like(tokens[:1], MANY)]) == BAD_INDEX


@torch.library.custom_op("mixed::odd_places", mutates_args=())
def odd_places(x: torch.Tensor, gain: float) -> torch.Tensor:
    return gain * x[..., 1::2].clone()


odd_places.register_fake(lambda x, gain: x[..., 1::2].clone())


def test_a_plugin_brings_a_kernel_of_its_own():
    def kernel(step):
        count, gain = np.prod(step.outputs[0].shape), step.arguments["gain"]
        return api.Routine(f"for (int i = 0; i < {count}; i++) out0[i] = {gain}f * in0[2 * i + 1];", cycles=777)

    model, x = Function(lambda a, b, x: b(odd_places(a(x), 0.5)), nn.Linear(8, 8), nn.Linear(4, 4)), normal(2, 8)
    without = compiled(model, x, target=U55)
    assert any("there is no C for" in notice for notice in without.report["notices"])
    with pytest.raises(armpipe.ArmpipeError, match=r"(?s)a kernel in a plugin.*odd_places"):
        without.emit("c")
    plugin = SimpleNamespace(armpipe_kernels=api.hookimpl(lambda: [api.Kernel("mixed.odd_places", kernel)]))
    build = compiled(model, x, target=U55, plugins=[plugin], emit="c", name="m")
    assert 777 in [turn["cycles"] for turn in build.report["timeline"]]
    assert_c_gives_the_bits_of_run(build, x)


def test_the_budget_of_ram_counts_the_cpus_tensors():
    model = Function(lambda f, g, x: g((y := f(x)).gather(1, y.argsort(-1))), nn.Linear(256, 256), nn.Linear(256, 256))
    x = normal(16, 256)
    build = compiled(model, x, target=U55, effort=0, activations="int8")
    assert build.report["ram_bytes"] > 16 * 256 * (4 + 1)  # The indices, and what they index.
    assert_c_gives_the_bits_of_run(build, x)
    with pytest.raises(armpipe.ArmpipeError, match=r"over the budget of 20,480.*argsort \(int32"):
        compiled(model, x, target=U55, effort=0, activations="int8", ram="20KiB")


def test_values_that_are_dead_give_their_memory_to_others():
    def forward(x):
        for _ in range(6):
            x = x.sort(-1).values.flip(-1) * 0.9
        return x

    build = compiled(forward, normal(8, 256), target=U55, effort=0)
    assert len(build.report["partitions"]) == 6
    assert build.report["ram_bytes"] <= 256 * 4 * (8 + 8 + 1)  # The first sort's floats, in and out, and its heap.


def test_a_ranking_moves_to_the_cpu_and_leaves_the_ports_as_they_were():
    model, x = Function(lambda x: (x * 2).topk(16).values), normal(8, 256, samples=8)
    kept, moved = (
        check(model, x, target=U55, cpu="cortex-m55", strict=strict, whole=strict, effort=0) for strict in (True, False)
    )
    assert "cheaper there" in moved.report["cpu_layers"][0]["reason"]
    assert [moved.report[side] for side in ("inputs", "outputs")] == [
        kept.report[side] for side in ("inputs", "outputs")
    ]
    assert moved.report["cycles"] + moved.report["cpu_cycles"] < kept.report["cycles"]
    assert moved.report["ram_bytes"] < kept.report["ram_bytes"] / 4
    assert_c_gives_the_bits_of_run(moved, x)
    fitted = compiled(model, x, target=U55, effort=0, ram=moved.report["ram_bytes"])
    assert fitted.report["cpu_ops"] == {"aten.topk": 1}


def test_the_cpu_looks_up_a_tensor_by_itself_and_one_without_axes():
    model = Function(lambda order: (order.gather(0, order), order[0].index_select(0, order[1] * 0)))
    orders = torch.rand(8, 6).argsort(1)
    build = check(model, orders, target=U55, whole=False, plugins=[refusing("aten.gather", "aten.index_select")])
    assert build.report["cpu_ops"].keys() >= {"aten.gather", "aten.index_select"}
    assert_c_gives_the_bits_of_run(build.emit("c,pte", name="m"), orders)


def test_products_go_where_they_are_cheaper():
    model, x = attention()
    plain, moved = (
        check(model, x, target=U55, cpu=cpu, whole=not cpu, effort=0, db=25) for cpu in (None, "Cortex-M55")
    )
    assert list(moved.report["cpu_ops"]) == ["aten.scaled_dot_product_attention"]
    assert moved.report["cycles"] + moved.report["cpu_cycles"] < 0.7 * plain.report["cycles"]
    assert not re.search(
        r"\bfloat\b", moved.emit("c", name="m").files["m.c"].decode()
    )  # No scale changes between steps.
    assert_c_gives_the_bits_of_run(moved, x)
    check(model, x, target=U85, cpu="cortex-m55", effort=0, db=25)


@pytest.mark.parametrize(("target", "cpu", "words"), [(U55, "m55", "cortex-m55"), (INT, "cortex-m55", "beside an NPU")])
def test_a_cpu_that_cannot_be_is_refused(target, cpu, words):
    with pytest.raises(armpipe.ArmpipeError, match=words):
        compiled(torch.relu, normal(4), target=target, cpu=cpu)


@pytest.mark.parametrize(
    ("function", "integer"), [(lambda x, i: x.index_select(0, i), 0), (lambda x, i: (x, 100 // i), 3)]
)
def test_the_self_test_has_integers_that_the_model_can_take(function, integer):
    columns = normal(1, 4), torch.full((32, 2), integer)
    assert_c_gives_the_bits_of_run(compiled(function, *columns, target=U55, effort=0), *columns)


def test_weights_come_from_a_file_whose_checksum_is_right():
    build, x = sandwich()
    file = build.emit("weights", name="m").files["m.bin"]
    assert "c" in build.emit("weights").report["emitted"]
    damaged = bytearray(file)
    damaged[-40] ^= 1
    with piped.firmware(build, "-DM_EXTERNAL_WEIGHTS") as firmware:
        assert firmware.run([x[:1]]) == BAD_WEIGHTS
        others = bytes(damaged), file[:-32], file[:8], sandwich(U85)[0].emit("weights", name="m").files["m.bin"]
        assert [firmware.load_weights(other) for other in others] == [BAD_WEIGHTS] * 4
        assert firmware.load_weights(file + b"\xff" * 100) == 0
        np.testing.assert_array_equal(firmware.run([x[:2]])[0], build.run(x[:2])[0])


def test_new_weights_serve_the_old_firmware():
    """With the ports' scales pinned, that is."""
    x, pins = normal(1, 16), {"inputs": {"inputs_0": {"scale": 0.03}}, "outputs": {"output": {"scale": 0.02}}}
    models = nn.Linear(16, 8), nn.Linear(16, 8)
    old, new = (compiled(Function(lambda f, x: f(x), f), x, target=U55, recipe=pins, effort=0) for f in models)
    with piped.firmware(old, "-DM_EXTERNAL_WEIGHTS") as firmware:
        assert firmware.load_weights(new.emit("weights", name="m").files["m.bin"]) == 0
        assert sqnr(expected(models[1], x[:4])[0], firmware.run([x[:4]])[0]) > 30


def test_large_constants_are_strings_with_the_same_bytes():
    model = Function(lambda table, f, tokens: f(table(tokens)), nn.Embedding(MANY, 300), nn.Linear(300, 300))
    tokens = torch.randint(0, MANY, (8, 2))
    build = compiled(model, tokens, target=U55, effort=0, activations="int16")
    assert len(re.findall(r"\] PLACED\(\w+\) =\n\"", build.emit("c", name="m").files["m.c"].decode())) == 2
    assert_c_gives_the_bits_of_run(build, tokens)

""".tflite and .pte files on Arm's built runners, which hold the real runtimes and the real driver, in QEMU."""

from functools import cache

import numpy as np
import pytest
import torch
from decoding import decoder
from runners import on_runner
from streaming import Awkward, History
from torch import nn

import armpipe
from armpipe.ir.ports import Port
from armpipe_plugins.backends.ethos_u.simulator.npu import SimulatedNpu
from helpers import MANY, U55, U65, U85, Function, compiled, firmware_of, normal

FAST_MEMORY_BYTES = 384 * 1024  # What the U65's runner gives the driver.
CASES = {
    "cnn": lambda: (nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 4, 3)), normal(1, 3, 16, 16)),
    "residual": lambda: (  # Its input is still in the arena while the cache is written.
        Function(lambda first, second, x: second(first(x).relu()) + x, nn.Linear(64, 64), nn.Linear(64, 64)),
        normal(32, 64),
    ),
    "awkward": lambda: (Awkward(), normal(1, 12), normal(1, 12), 5 * normal(1, 12)),
    "history": lambda: (History(), normal(1, 4, 1)),
    "large": lambda: (torch.sigmoid, normal(1, 400, 64, 16, samples=2)),
}


@cache
def case(name, target):
    torch.manual_seed(0)
    model, *columns = CASES[name]()
    build = compiled(model, *columns, target=target, effort=0).emit("tflite,pte,pte-float", name="m")
    return build, [column[:1].numpy() for column in columns]


def codes(build):
    """The bytes of seeded inputs, and of what the reference model makes of them."""
    given, wanted = firmware_of(build).golden(1)
    return b"".join(x.tobytes() for x in given), b"".join(y.tobytes() for y in wanted)


def assert_same(got, wanted):
    """pytest would take minutes to show how long strings of bytes differ."""
    np.testing.assert_array_equal(np.frombuffer(got, np.int8), np.frombuffer(wanted, np.int8))


@pytest.mark.parametrize("name", ["cnn", "awkward", "history"])
@pytest.mark.parametrize(
    ("file", "target"), [("m.tflite", U55), ("m.tflite", U65), ("m.pte", U55), ("m.tflite", U85), ("m.pte", U85)]
)
def test_a_runner_gives_the_reference_models_bits(runners, tmp_path, name, file, target):
    build, _ = case(name, target)
    given, wanted = codes(build)
    given += build.files.get(f"{file}.state", b"")
    outcome, console, got = on_runner(runners, tmp_path, build, file, given, len(wanted))
    assert (outcome.jobs, outcome.faults) == (1, []), console
    assert_same(got, wanted)


def test_executorch_quantises_and_dequantises_for_a_float_pte(runners, tmp_path):
    build, (x,) = case("cnn", U55)
    (wanted,) = build.run([x])
    _, console, got = on_runner(runners, tmp_path, build, "m_float.pte", x.tobytes(), wanted.nbytes)
    np.testing.assert_allclose(np.frombuffer(got, np.float32), wanted.ravel(), rtol=1e-6, err_msg=console)


def test_a_tflite_without_a_cache_runs_beside_fast_memory_smaller_than_its_arena(runners, tmp_path):
    build, _ = case("large", U65)
    assert build.report["driver"]["fast_memory_bytes"] == 0
    assert build.report["ram_bytes"] > FAST_MEMORY_BYTES
    given, wanted = codes(build)
    outcome, console, got = on_runner(runners, tmp_path, build, "m.tflite", given, len(wanted))
    assert outcome.jobs == 1, console
    assert_same(got, wanted)


@pytest.mark.parametrize("change", [0, -16, None])
def test_a_tflite_needs_just_the_fast_memory_that_it_asks_for(runners, tmp_path, change):
    build, _ = case("residual", U65)
    size = build.report["driver"]["fast_memory_bytes"]
    assert f"{size:,} bytes" in build.report["requirements"]["tflite"]

    class OtherFastMemory(SimulatedNpu):
        def _attach(self):
            registers = self._machine.registers()
            registers[2:4] = (0, 0) if change is None else (registers[2], size + change)
            self._machine.set_registers(registers)
            super()._attach()

    given, wanted = codes(build)
    outcome, console, got = on_runner(runners, tmp_path, build, "m.tflite", given, len(wanted), OtherFastMemory)
    assert (got == wanted) == (change != -16)
    assert outcome.jobs == (change != -16), console  # The driver refuses to start with too little.
    assert outcome.faults == []


def test_a_pte_with_a_cache_runs_without_fast_memory(runners, tmp_path):
    build, _ = case("residual", U65)
    given, wanted = codes(build)
    assert build.report["driver"]["fast_memory_bytes"] and "emit pte-cached" in build.report["requirements"]["pte"]
    assert_same(on_runner(runners, tmp_path, build, "m.pte", given, len(wanted))[2], wanted)
    with pytest.raises(armpipe.ArmpipeError, match="region 2"):
        on_runner(runners, tmp_path, build.emit("pte-cached"), "m_cached.pte", given, len(wanted))


def test_the_default_u85_suits_the_drivers_own_defaults():
    """They are in its ethosu_config_u85.h."""
    ports = {"NPU_QCONFIG": 2, "NPU_REGIONCFG_0": 3, "NPU_REGIONCFG_1": 0, "NPU_REGIONCFG_2": 1}
    assert case("cnn", U85)[0].report["driver"] == {"definitions": ports, "fast_memory_bytes": 0}


def test_a_tflite_lookup_stays_in_its_table(runners, tmp_path):
    build = compiled(nn.Embedding(MANY, 8), torch.randint(MANY, (8, 4)), target=U55, emit="tflite", name="m")
    (port,) = map(Port.from_json, build.report["outputs"])
    given = np.array([-(10**6), -1, MANY, 10**6], np.int32)
    got = on_runner(runners, tmp_path, build, "m.tflite", given.tobytes(), port.nbytes)[2]
    assert_same(got, port.encode(build.run([given.clip(0, MANY - 1)[None]])[0][0]).tobytes())


@pytest.mark.parametrize("order", [1, -1])
def test_a_pte_of_several_methods_runs_on_a_runtime_that_cannot_share_weights(runners, tmp_path, order):
    """The runner calls the first method."""
    layer, data = nn.Linear(32, 32), {"one": normal(1, 32), "four": normal(4, 32)}
    programs = {name: torch.export.export(layer, (x[0],)) for name, x in list(data.items())[::order]}
    build = armpipe.compile(programs, target=U55, calibration=data, effort=0, emit="pte", name="m")
    given, wanted = (b"".join(x.tobytes() for x in side) for side in firmware_of(build).methods[0].firmware.golden(1))
    assert_same(on_runner(runners, tmp_path, build, "m.pte", given, len(wanted))[2], wanted)


def test_each_method_has_a_tflite_file_that_takes_the_state_from_the_last(runners, tmp_path):
    build = decoder(U55, depth=1)[2].emit("tflite")
    state = build.files["lm_prefill.tflite.state"]
    for method in firmware_of(build).methods:
        given, wanted = (b"".join(x.tobytes() for x in side) for side in method.firmware.golden(1))
        (folder := tmp_path / method.name).mkdir()
        outcome, console, got = on_runner(
            runners, folder, build, f"lm_{method.name}.tflite", given + state, len(wanted + state)
        )
        assert (outcome.faults, got[: len(wanted)]) == ([], wanted), console
        state = got[len(wanted) :]

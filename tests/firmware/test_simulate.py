"""armpipe simulate: the emitted C on QEMU's Cortex-M55, with the executor as its NPU."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import pytest
import torch
from streaming import Gru
from torch import nn

import armpipe
from armpipe.cli.simulation import simulate
from helpers import INT, MANY, U55, U65, U85, Function, cli, compiled, normal

STORED = Path(__file__).parents[1] / "fixtures/format_1/build"
CASES = {
    "cnn": lambda: (nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 4, 3)), normal(1, 3, 16, 16)),
    "gru": lambda: (Gru(), normal(1, 1, 8)),
    "cpu": lambda: (lambda x: x.cumsum(0), torch.randint(0, 50, (32, 6))),
    "text": lambda: (
        Function(lambda table, linear, x: linear(table(x)).cumsum(2), nn.Embedding(MANY, 16), nn.Linear(16, 10)),
        torch.randint(0, 50, (32, 1, 6)),
    ),
}
RUNS = [
    *(("cnn", target, None) for target in (U55, U65, U85, "ethos-u65-512", "ethos-u85-2048")),
    ("cnn", U55, "Sram_Only"),
    ("cnn", U85, "Dedicated_Sram_384KB"),
    ("gru", U85, None),
    ("text", U55, None),
    ("cpu", U55, None),
]


@cache
def case(name, target, mode=None):
    torch.manual_seed(0)
    return compiled(*CASES[name](), target=target, memory_mode=mode, effort=0).emit("c", name="m")


def edited(build, file, pattern, replacement):
    text, count = re.subn(pattern, replacement, build.files[file].decode(), count=1)
    assert count
    return armpipe.Build(build.report, build.files | {file: text.encode()})


def hanging():
    return edited(case("cnn", U55), "m.c", r"\(void\)memory;", "for (;;) {}")


def command(*arguments, **variables):
    environment = {key: value for key, value in os.environ.items() if key != "ETHOSU_DRIVER"}
    return cli("simulate", *arguments, env=environment | variables)


@pytest.mark.parametrize(("name", "target", "mode"), RUNS)
def test_the_self_test_passes_with_the_stand_in(qemu, name, target, mode):
    result = simulate(case(name, target, mode))
    assert "stand-in" in result["driver"]
    assert result["jobs"] == (3 if name == "gru" else len(case(name, target, mode).report["partitions"]))


@pytest.mark.parametrize(("name", "target", "mode"), RUNS)
def test_the_self_test_passes_with_arms_driver(qemu, arms_driver, name, target, mode):
    assert simulate(case(name, target, mode), Path(arms_driver))["driver"].startswith("Arm's core driver")


def test_a_build_without_c_or_the_newer_keys_is_simulated_and_left_as_it_was(qemu, tmp_path):
    build, folder = compiled(*CASES["gru"](), target=U85, effort=0), tmp_path / "a build, $(false)"
    report = {key: value for key, value in build.report.items() if key not in ("driver", "requirements")}
    armpipe.Build(report, build.files).save(folder)
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    done = command(folder)
    assert done.returncode == 0, done.stderr
    assert "the self-test passed" in done.stdout and "stand-in" in done.stdout
    assert json.loads(command(folder, "--json").stdout)["jobs"] == 3
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


def test_the_first_releases_wrong_addition_is_caught(qemu, tmp_path):
    """The stored build adds tensors of unlike scales on a U55, which that release got wrong."""
    done = command(shutil.copytree(STORED, tmp_path / "build"))
    assert done.returncode == 1
    assert re.search("an output differs.*compile again", done.stderr)


def test_names_that_the_c_changes_or_that_the_board_uses_are_simulated(qemu):
    for name in ("math", "main", "model", "ethosu_driver"):
        assert simulate(case("cnn", U55).emit("c", name=name).emit("tflite", name="other"))["jobs"] == 1


@pytest.mark.parametrize(
    ("file", "pattern", "replacement", "message"),
    [
        ("m_selftest.c", r"(golden_output\[\] = \{\s+)(-?\d+)", r"\1\2 ^ 1", "an output differs"),
        ("m.c", r"(region_bytes\[1\] = )\d+", r"\g<1>32", r"(?s)reported an error.*NPU: "),
        ("m.c", r"(67,79,80,49(,\d+){4}),7,", r"\1,8,", "the stream is for another NPU"),
        ("m.c", r"\(void\)memory;", "__builtin_trap();", "HardFault"),
        ("m.c", r"\(void\)memory;", "(void)memory", r"(?s)cannot build the C.*m\.c:\d+"),
    ],
)
def test_wrong_c_fails_with_its_cause(qemu, file, pattern, replacement, message):
    with pytest.raises(armpipe.ArmpipeError, match=message):
        simulate(edited(case("cnn", U55), file, pattern, replacement))


def test_a_driver_that_chooses_the_wrong_port_fails(qemu, tmp_path):
    stand_in = Path(sys.modules["armpipe_plugins.backends.ethos_u"].__file__).parent / "simulator/stand_in"
    for folder, file, name in (
        ("include", "ethosu_driver.h", "ethosu_driver.h"),
        ("src", "driver.c", "ethosu_driver.c"),
    ):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / name).write_text((stand_in / file).read_text().replace("NPU_REGIONCFG_1", "0"))
    assert simulate(case("cnn", U55), tmp_path)["jobs"] == 1
    with pytest.raises(armpipe.ArmpipeError, match="NPU_REGIONCFG_1=0, which is another port"):
        simulate(case("cnn", U65), tmp_path)


def working_in(folder):
    """The processes whose working folder is inside this one."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if folder in (process / "cwd").readlink().parents:
                found[int(process.name)] = (process / "comm").read_text()
        except OSError:
            continue
    return found


def eventually(condition):
    end = time.monotonic() + 60
    while not condition() and time.monotonic() < end:
        time.sleep(0.05)
    return condition()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("ending", ["timeout", signal.SIGINT, signal.SIGKILL])
def test_no_qemu_is_left_behind(qemu, tmp_path, ending):
    hanging().save(tmp_path / "out")
    arguments = ["simulate", tmp_path / "out", "--timeout", "4" if ending == "timeout" else "100"]
    with subprocess.Popen(
        [sys.executable, "-m", "armpipe", *arguments],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        if ending == "timeout":
            assert "did not end within 4 s" in process.communicate()[1]
        else:
            assert eventually(lambda: any("qemu" in name for name in working_in(tmp_path).values()))
            process.send_signal(ending)
            process.communicate()
    assert process.returncode == {"timeout": 1, signal.SIGINT: 130, signal.SIGKILL: -9}[ending]
    assert eventually(lambda: not working_in(tmp_path))


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        ([], {"PATH": ""}, "apt install gcc-arm-none-eabi libnewlib-arm-none-eabi .*qemu-system-arm"),
        (["--driver", "nowhere"], {}, "nowhere is no checkout"),
        ([], {"ETHOSU_DRIVER": "elsewhere"}, "elsewhere is no checkout"),
        (["--timeout", "nan"], {}, "--timeout must be"),
    ],
)
def test_a_mistake_is_named(tmp_path, flags, variables, message):
    case("cnn", U55).save(tmp_path)
    done = command(tmp_path, *flags, **variables)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert re.search(message, done.stderr)


@pytest.mark.parametrize("target", ["cortex-m", "cortex-m55", "cortex-m85"])
def test_a_build_without_an_npu_is_simulated(qemu, target):
    build = case("cnn", target)
    assert set(simulate(build)) == {"target", "cpu"}
    with pytest.raises(armpipe.ArmpipeError, match="the self-test failed: an output differs"):
        simulate(edited(build, "m_selftest.c", "TOLERANCE 0", "TOLERANCE (-1)"))


def test_helium_runs_between_an_npus_jobs(qemu):
    layer = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True)
    build = compiled(layer, normal(1, 40, 32, samples=4), target=U55, cpu="cortex-m55", effort=0).emit("c", name="m")
    assert simulate(build)["jobs"] > 1
    with pytest.raises(armpipe.ArmpipeError, match="an output differs"):  # So it was Helium's form that ran.
        simulate(edited(build, "m.c", r"vmladav\.s8 %\[sum\], q0", "vmladav.s8 %[sum], q6"))


def test_a_tosa_build_cannot_be_simulated():
    with pytest.raises(armpipe.ArmpipeError, match="needs a build for an Ethos-U"):
        simulate(compiled(torch.sigmoid, normal(1, 8), target=INT))

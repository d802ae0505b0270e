"""--board: a board's file, its budgets and milliseconds, and weights in its spare SRAM."""

import csv
import json
import re
import subprocess
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import armpipe
from armpipe import ArmpipeError, api
from armpipe.extension import registry
from helpers import U85, cli, firmware_of, normal
from piped import firmware

BOARDS = registry.installed().boards
OWN = """
target = "ethos-u55-32"
npu_mhz = 100
cpu_mhz = 50
[sram]
size = "64KiB"
timing = { clock_scale = 1 }
[flash]
size = "16KiB"
timing = { clock_scale = 0.1 }
"""


def network():
    torch.manual_seed(0)
    layers = nn.Conv2d(8, 32, 3), nn.Sigmoid(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(1024, 48)
    return nn.Sequential(*layers).eval(), normal(1, 8, 8, 8)


@cache
def built(board, **options):
    model, x = network()
    return armpipe.compile(model, (x[0],), board=board, calibration=x, min_sqnr=0, effort=0, **options)


def small(**options):
    x = normal(1, 16)
    return armpipe.compile(nn.Linear(16, 16), (x[0],), calibration=x, effort=0, **options)


@pytest.mark.parametrize("name", BOARDS)
def test_every_board_compiles_without_a_doubt(name):
    report, board = small(board=name).report, BOARDS[name]
    assert (report["board"], report["target"], report["notices"]) == (name, board.target, [])
    assert report["latency_ms"] == pytest.approx(report["cycles"] / board.npu_mhz / 1000)
    assert board.source and board.sram.source and board.weights.source


def test_a_users_file_gives_the_clocks_and_the_budgets_and_the_recipe_finds_it_again(tmp_path):
    (path := tmp_path / "my kit.toml").write_bytes(b"\xef\xbb\xbf" + OWN.replace("\n", "\r\n").encode())
    x = torch.randint(9, (8, 4))
    build = armpipe.compile(nn.Embedding(9, 8), (x[0],), calibration=x, board=path)
    report = build.report
    assert report["cpu_cycles"] and report["board"] == "my-kit"
    assert report["latency_ms"] == pytest.approx(report["cycles"] / 1e5 + report["cpu_cycles"] / 5e4)
    build.save(tmp_path / "out")
    again = armpipe.compile(nn.Embedding(9, 8), (x[0],), calibration=x, recipe=tmp_path / "out/recipe.toml")
    assert again.report["board"] == "my-kit"
    with pytest.raises(ArmpipeError, match=r"flash.*16\.0 KiB|16,384"):
        built(path)
    path.unlink()
    assert (
        "Built for: my-kit (ethos-u55-32)" in armpipe.Build.load(tmp_path / "out").emit("c").files["model.h"].decode()
    )


def test_a_plugin_brings_a_board():
    plugin = SimpleNamespace(armpipe_boards=api.hookimpl(lambda: [api.BoardSpec.parse(OWN, "kit")]))
    assert small(board="KIT", plugins=[plugin]).report["target"] == "ethos-u55-32"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("npu_mhz", "npu_hz", "no key 'npu_hz'; did you mean 'npu_mhz'"),
        ("100", "100e6", "npu_mhz must be a clock in MHz"),
        ('size = "64KiB"', "", "must give sram.size"),
        ('size = "64KiB"', 'size = "64KiB"\nsection = "\\" */"', "sram.section must be a name"),
        ("clock_scale = 0.1", "clock_scale = 0", "must be a number above 0"),
        ("u55-32", "u56-32", "unknown target"),
        ("[flash]", "[flash", "no valid TOML"),
    ],
)
def test_a_mistake_in_a_boards_file_is_named(tmp_path, old, new, message):
    (path := tmp_path / "kit.toml").write_text(OWN.replace(old, new))
    with pytest.raises(ArmpipeError, match=message):
        small(board=path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give a --board"),
        ({"board": "himax"}, "did you mean 'himax-we2'"),
        ({"board": "himax-we2", "target": U85}, "has ethos-u55-64, not"),
        ({"board": "himax-we2", "memory_mode": "Sram_Only"}, "has its own memories"),
        ({"board": "vendor.ini"}, "give vendor.ini to --vela-config"),
    ],
)
def test_a_mistake_in_the_options_is_named(options, message):
    with pytest.raises(ArmpipeError, match=message):
        small(**options)


@pytest.mark.parametrize("board", ["himax-we2", "alif-e8"])
def test_more_ram_buys_fewer_cycles_and_the_same_bits(board):
    none, whole = built(board, sram_weights=0), built(board, ram="1MiB")
    some = built(board, ram=(budget := none.report["ram_bytes"] + 30_000))
    assert none.report["cycles"] > some.report["cycles"] > whole.report["cycles"]
    assert none.report["ram_bytes"] < some.report["ram_bytes"] <= budget
    x = normal(1, 8, 8, 8, samples=2).numpy()
    for build in (some, whole):
        (job,), header = firmware_of(build).steps, build.emit("c").files["model.h"].decode()
        assert bool(job.resident.weights) == (build is some)
        assert sum(map(int, re.findall(r"_(?:ARENA|RESIDENT)_SIZE (\d+)", header))) == build.report["ram_bytes"]
        np.testing.assert_array_equal(build.run([x], stream=True)[0], none.run([x], reference=True)[0])
        with firmware(build) as c:
            np.testing.assert_allclose(c.run([x])[0], none.run([x])[0], rtol=1e-6)


def test_with_all_weights_in_sram_the_cycles_are_velas_own(tmp_path):
    (build := built("himax-we2", ram="1MiB")).save(tmp_path)
    (partition,), system = build.report["partitions"], build.report["system"]
    flags = [
        f"--config={tmp_path / 'board.ini'}",
        f"--system-config={system['system_config']}",
        *partition["vela_flags"],
    ]
    command = [
        Path(sys.executable).with_name("vela"),
        "--accelerator-config=ethos-u55-64",
        "--output-format=raw",
        *flags,
    ]
    subprocess.run([*command, partition["tosa"]], cwd=tmp_path, capture_output=True, text=True, check=True)
    (summary,) = csv.DictReader(next(tmp_path.glob("output/*summary*.csv")).read_text().splitlines())
    assert float(summary["cycles_total"]) == build.report["cycles"]


def test_a_file_of_weights_is_copied_when_it_is_loaded():
    build = built("himax-we2", ram="1MiB").emit("weights", name="m")
    with firmware(build, "-DM_EXTERNAL_WEIGHTS") as c:
        assert (c.selftest(), c.load_weights(build.files["m.bin"]), c.selftest()) == (-5, 0, 0)


def test_without_a_budget_most_of_the_sram_is_left_and_the_offer_holds(tmp_path):
    (path := tmp_path / "kit.toml").write_text(OWN.replace("64KiB", "160KiB").replace("16KiB", "1MiB"))
    build = built(path)
    offer = build.report["with_more_ram"]
    assert build.report["ram_bytes"] <= 40 * 1024 < offer["ram_bytes"]
    (flag,) = re.findall(r"--ram (\w+) would keep more weights there", repr(build))
    assert built(path, ram=flag).report["latency_ms"] <= 1.02 * offer["latency_ms"] < build.report["latency_ms"]


def test_a_format_that_cannot_copy_says_so_or_gets_a_build_that_suits_it():
    assert "cannot copy weights" in built("himax-we2", ram="1MiB").emit("tflite").report["requirements"]["tflite"]
    assert built("himax-we2", emit="tflite").report["cycles"] == built("himax-we2", sram_weights=0).report["cycles"]


def test_the_header_and_the_page_say_what_to_feed(tmp_path):
    x, classes = normal(1, 3, 4, 4), ["cat */ #error", "<b>dog\\"]
    stated = {"channels": "bgr", "mean": 0.5, "std": 0.25, "sample_rate": 16000, "classes": classes}
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 2))
    build = armpipe.compile(model, (x[0],), calibration=x, board="alif-e7", emit="c", **stated)
    for file in ("model.h", "report.html"):
        text = build.files[file].decode()
        facts = (
            "BGR",
            "(pixel / 255 - [0.5]) / [0.25]",
            "16000 Hz",
            "0 cat",
            f"alif-e7 (ethos-u55-256), by armpipe {armpipe.__version__}",
        )
        assert all(fact in text for fact in facts)
    assert "<b>dog" not in text
    subprocess.run(["cc", "-Wall", "-Werror", "-fsyntax-only", "-xc", "-"], input=build.files["model.h"], check=True)


def test_the_commands_list_the_boards_and_say_which_fit(tmp_path):
    listed = {entry["name"]: entry for entry in json.loads(cli("list-boards", "--json").stdout)}
    assert listed["himax-we2"]["ram_bytes"] == 2**21 - 0x1F000
    torch.export.save(torch.export.export(nn.Linear(1200, 1200), (torch.ones(1, 1200),)), tmp_path / "m.pt2")
    fits = {x["name"]: x["fits"] for x in json.loads(cli("check", tmp_path / "m.pt2", "--json").stdout)["boards"]}
    assert (fits.keys(), fits["alif-e8"], fits["renesas-ra8p1"]) == (listed.keys(), True, False)


def test_each_of_several_methods_has_its_milliseconds():
    layer, data = nn.Linear(16, 16), {"one": normal(1, 16), "four": normal(4, 16)}
    programs = {name: torch.export.export(layer, (x[0],)) for name, x in data.items()}
    build = armpipe.compile(programs, board="alif-e7", calibration=data, effort=0, emit="c")
    assert build.report["board"] == "alif-e7" and b"nn_model" in build.files["model.c"]
    for own in build.report["methods"].values():
        assert own["latency_ms"] == pytest.approx(own["cycles"] / 4e5)
        assert f"{own['latency_ms']:.3g} ms" in build.files["report.html"].decode()

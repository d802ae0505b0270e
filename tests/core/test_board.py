import csv
import io
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from armpipe import ArmpipeError
from armpipe.config.options import Options
from armpipe_plugins.backends.ethos_u.board import VelaBoard
from armpipe_plugins.backends.ethos_u.board.ini import ARM_CONFIG, MODE, SYSTEM, Config
from armpipe_plugins.backends.ethos_u.hardware import ACCELERATORS
from graphs import parse
from helpers import INT, U55, U65, U85, compiled, normal

INI = """; A vendor's board
[System_Config.Base]
core_clock=400e6
axi0_port=Sram
axi1_port=Dram
Sram_clock_scale=1.0
Dram_clock_scale=0.5

[System_Config.Slow]
inherit=System_Config.Base
Dram_clock_scale=0.01

[Memory_Mode.Split]
const_mem_area=Axi1
arena_mem_area=Axi1
cache_mem_area=Axi0

[Memory_Mode.Small]
inherit=Memory_Mode.Split
arena_cache_size=65536
"""


def board(path, text=INI, target=U85, **options):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    names = {"system_config": "Slow", "memory_mode": "Small"}
    return VelaBoard.choose(parse(target), Options(vela_config=path, **names | options))


def test_a_vendors_file_reaches_vela_by_a_relative_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my boards").mkdir()
    (tmp_path / "my boards/kit.ini").write_bytes(b"\xef\xbb\xbf" + INI.replace("\n", "\r\n").encode())
    model, x = nn.Conv2d(8, 8, 3), normal(1, 8, 16, 16)
    fast, slow = (
        compiled(model, x, target=U85, vela_config="my boards/kit.ini", system_config=name, memory_mode="Small")
        for name in ("Base", "Slow")
    )
    assert slow.report["cycles"] > 5 * fast.report["cycles"]
    assert slow.report["board"] == {
        "config": "kit.ini",
        "system_config": "Slow",
        "memory_mode": "Small",
        "cache_bytes": 65536,
        "margin": 0.35,
    }
    assert b"Dram_clock_scale=0.01" in slow.files["board.ini"]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + INI,
        INI.replace("\n", "\r\n"),
        INI.replace("=", " = ").rstrip(),
        INI.replace("\naxi", "\n    axi"),
        INI.replace("65536", "65536  ; 100% of 64 KiB"),
        INI.replace("Dram_clock", "dram_clock"),
        INI.replace("=Sram", "=SRAM").replace("=Axi1", "=AXI1"),
        INI.replace("65536", "65_536"),
        INI + "[architecture]\nmacs=256",
    ],
)
def test_a_file_as_people_save_it_is_the_same_board(tmp_path, text):
    assert board(tmp_path / "kit.INI", text) == board(tmp_path / "kit.INI")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (INI, {"system_config": "slow"}, "give --system-config one of Base, Slow"),
        (INI, {"memory_mode": None}, "give --memory-mode one of Split, Small"),
        (INI.replace("=System_Config.Base", "=System_Config.Gone"), {}, "Gone.*not in the file"),
        (INI.replace("core_clock=400e6", "inherit=System_Config.Slow"), {}, "circle"),
        (INI.replace("=Dram", "=Tape"), {}, "Tape"),
        (INI.replace("65536", "64K"), {}, "64K"),
        (INI.replace("cache_mem_area=Axi0", "cache_mem_area=Axi1"), {}, "cache_mem_area"),
        (INI.replace("=0.01", "=0,01"), {}, "Dram_clock_scale=0,01.*a number above 0"),
        (INI.replace("=0.01", "=nan"), {}, "a number above 0"),
        (INI.replace("=0.01", "=0.01\nDram_max_reads=eight"), {}, "Dram_max_reads=eight.*whole number"),
        (INI.replace("const_mem_area=Axi1", ""), {}, "must give const_mem_area"),
        (INI.replace("axi1_port=Dram", ""), {}, "must give axi1_port"),
        (INI.replace("Sram_clock_scale=1.0", ""), {}, "how fast Sram is"),
        (INI.replace("arena_cache", "arena_cash"), {}, "did you mean arena_cache_size"),
        (INI, {"memory_mode": "Split"}, "without arena_cache_size"),
        (INI.replace("65536", "4294967296"), {}, "no SRAM has arena_cache_size=4294967296"),
        (INI.replace("65536", "0"), {}, "no SRAM has arena_cache_size=0"),
        (INI, {"target": U55}, "only reads. Use --memory-mode Shared_Sram"),
        (INI.replace("Dram", "OffChipFlash"), {}, "cannot write. Use --memory-mode Shared_Sram"),
        (INI.replace("=400e6", "=400e6\nmacs=128"), {}, "macs=128, but ethos-u85-256"),
        (INI + "[architecture]\nmacs=512", {}, "macs=512, but ethos-u85-256"),
        (INI.encode("utf-16"), {}, "UTF-8"),
        ("core_clock=1", {}, "no valid .ini"),
        ("", {}, r"no \[System_Config"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, options, message):
    with pytest.raises(ArmpipeError, match=f"(?s)kit.ini.*{message}"):
        board(tmp_path / "kit.ini", text, **options)


def test_arms_own_names_need_no_file():
    assert VelaBoard.choose(parse(U85), Options(memory_mode="Dedicated_Sram_512KB")).cache_bytes == 512 * 1024
    assert VelaBoard.choose(parse(U55), Options(memory_mode="Sram_Only")).cache_bytes == 0
    with pytest.raises(ArmpipeError, match="Shared_Sram"):
        VelaBoard.choose(parse(U55), Options(memory_mode="Shared"))


def test_a_missing_file_or_a_target_without_a_board_is_refused(tmp_path):
    with pytest.raises(ArmpipeError, match=r"gone\.ini: No such file"):
        VelaBoard.choose(parse(U55), Options(vela_config=tmp_path / "gone.ini"))
    with pytest.raises(ArmpipeError, match="for an Ethos-U"):
        compiled(nn.ReLU(), normal(4), target=INT, memory_mode="Shared_Sram")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (INI.replace("=0.01", "=0.01\nDram_read_latncy=9"), "no key Dram_read_latncy.*did you mean Dram_read_latency"),
        (
            INI.replace("Dram_clock_scale", "Dram_read_latency").replace("0.01", "9").replace("0.5", "9"),
            "no Dram_clock",
        ),
        (INI.replace("=400e6", "=400e6\narena_cache_size=1"), "ignores arena_cache_size.*move it to the Memory_Mode"),
        (INI.replace("=0.01", "=8"), "Dram_clock_scale=8.*too few"),
        (INI.replace("=0.01", "=0.01\nDram_ports_used=2"), "Dram_ports_used=2, but ethos-u85-256 has 1"),
        (INI.replace("65536", "384"), "arena_cache_size=384.*unlikely"),
        (INI.replace("65536", "1073741824"), "unlikely"),
    ],
)
def test_a_doubtful_board_gets_a_warning(tmp_path, text, message):
    assert board(tmp_path / "kit.ini").notices == ()
    assert re.search(f"kit.ini.*{message}", board(tmp_path / "kit.ini", text).notices[0])


@pytest.mark.parametrize("target", ACCELERATORS)
def test_the_default_board_is_the_same_by_name_and_raises_no_doubt(target):
    default = VelaBoard.choose(parse(target), Options())
    named = VelaBoard.choose(parse(target), Options(memory_mode=default.memory_mode))
    assert replace(named, sections="") == default


@pytest.mark.parametrize(
    ("target", "system", "mode", "advised", "notice"),
    [
        (U55, "Ethos_U65_High_End", "Dedicated_Sram_384KB", "Shared_Sram", "named for an Ethos-U65"),
        (U65, "Ethos_U65_High_End", "Dedicated_Sram", "Dedicated_Sram_384KB", ""),
        (U85, "Ethos_U85_SYS_Flash_High", "Dedicated_Sram_384KB", "Shared_Sram", ""),
    ],
)
def test_the_advice_for_an_impossible_board_works(target, system, mode, advised, notice):
    with pytest.raises(ArmpipeError, match=f"--memory-mode {advised}"):
        linear(target, system_config=system, memory_mode=mode)
    notices = linear(target, system_config=system, memory_mode=advised).report["notices"]
    assert [notice in text for text in notices] == [True] * bool(notice)


def linear(target, **options):
    torch.manual_seed(0)
    return compiled(nn.Linear(256, 256), normal(1, 256), target=target, effort=0, **options)


def commands(archive):
    with np.load(io.BytesIO(archive)) as raw:
        return raw["cmd_data"].tobytes()


def renamed(path, target, name, more=""):
    """A file with the target's default board, whose system has another name."""
    npu, config = ACCELERATORS[target].npu, Config(ARM_CONFIG)
    system, mode = config.choose(SYSTEM, npu.system_config, ""), config.choose(MODE, npu.memory_mode, "")
    path.write_text(replace(system, name=name).text() + more + mode.text(), encoding="utf-8")
    return path


@pytest.mark.parametrize(("target", "name"), [(U55, "Kit"), (U55, 'Ethos_U55 "é"/2'), (U85, "Ethos_U55_like")])
def test_a_systems_name_changes_nothing_and_the_flags_rebuild_its_stream(tmp_path, target, name):
    default, kit = linear(target), linear(target, vela_config=renamed(tmp_path / "kit.ini", target, name))
    (partition,), names = kit.report["partitions"], kit.report["board"]
    assert (kit.report["cycles"], names["system_config"]) == (default.report["cycles"], name)
    assert kit.files[partition["stream"]] == default.files[partition["stream"]]

    kit.save(tmp_path / "out")
    board_file = tmp_path / "out/board.ini"
    flags = [f"--config={board_file}", f"--system-config={name}", f"--memory-mode={names['memory_mode']}"]
    flags += [f"--accelerator-config={target}", *partition["vela_flags"], "--output-format=raw", "--output-dir=."]
    command = [sys.executable, "-m", "ethosu.vela", *flags, f"out/{partition['tosa']}"]
    printed = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    assert commands((tmp_path / "partition0_vela.npz").read_bytes()) == commands(kit.files[partition["stream"]]), (
        printed
    )
    (row,) = csv.DictReader(next(tmp_path.glob("*summary*.csv")).read_text().splitlines())
    assert int(float(row["cycles_total"])) == kit.report["cycles"]
    assert linear(target, vela_config=board_file).report["cycles"] == kit.report["cycles"]


def test_a_key_that_vela_cannot_parse_does_not_hide_those_after_it(tmp_path):
    path = renamed(tmp_path / "kit.ini", U55, "Kit")
    path.write_text(path.read_text().replace("Sram_clock", "board name=EVK\nSram_clock"))
    assert linear(U55, vela_config=path).report["cycles"] == linear(U55).report["cycles"]


def test_an_arena_beyond_the_boards_sram_gets_a_warning_whose_advice_works(tmp_path):
    model = nn.Sequential(nn.Conv2d(4, 32, 3, padding=1), nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 4, 3))
    x = normal(1, 4, 256, 256, samples=2)
    large = compiled(model, x, target=U55, effort=0).report
    assert large["ram_bytes"] > 2 << 20
    assert re.search("reference board has 2,097,152.*--ram 2097152", large["notices"][0])
    fitted = compiled(model, x, target=U55, effort=0, ram=2097152).report
    assert (fitted["ram_bytes"] <= 2 << 20, fitted["notices"]) == (True, [])


@pytest.mark.parametrize(("mode", "message"), [("Axi1", None), ("Axi0", "the arena and the constants need")])
def test_a_shared_size_counts_the_constants_if_they_are_in_sram(tmp_path, mode, message):
    path = renamed(tmp_path / "kit.ini", U55, "Kit")
    path.write_text(path.read_text().replace("const_mem_area=Axi1", f"const_mem_area={mode}\narena_cache_size=32768"))
    notices = linear(U55, vela_config=path).report["notices"]
    assert [message in text for text in notices] == [True] * bool(message)


@pytest.mark.parametrize(
    ("target", "mode", "ports"),
    [(U55, None, [1, 1, 0, 0]), (U55, "Sram_Only", [0, 0, 0, 0]), (U85, "Dedicated_Sram_384KB", [1, 1, 1, 0])],
)
def test_each_region_gets_the_port_of_its_memory(target, mode, ports):
    definitions = linear(target, memory_mode=mode).report["driver"]["definitions"]
    assert list(definitions) == ["NPU_QCONFIG", "NPU_REGIONCFG_0", "NPU_REGIONCFG_1", "NPU_REGIONCFG_2"]
    assert [value // 2 for value in definitions.values()] == ports


def test_a_board_with_one_memory_needs_only_one_port(tmp_path):
    path = renamed(tmp_path / "kit.ini", U55, "Kit")
    path.write_text(path.read_text().replace("axi1_port=OffChipFlash", "").replace("=Axi1", "=Axi0"))
    assert linear(U55, vela_config=path).report["cycles"] == linear(U55, memory_mode="Sram_Only").report["cycles"]

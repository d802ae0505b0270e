"""The formats for firmware projects: a Zephyr module, a CMSIS-Toolbox layer and a Corstone-300 application."""

import json
import os
import re
import subprocess
from dataclasses import replace
from functools import cache
from pathlib import Path

import kconfiglib
import pytest
import torch
import yaml
from streaming import Gru
from torch import nn

import armpipe
from armpipe_plugins.backends.ethos_u import simulator
from armpipe_plugins.backends.ethos_u.hardware import ACCELERATORS
from armpipe_plugins.backends.ethos_u.simulator.npu import SimulatedNpu, run_to_exit
from armpipe_plugins.backends.ethos_u.simulator.qemu import booted
from armpipe_plugins.backends.ethos_u.simulator.tools import Deadline
from armpipe_plugins.formats.projects import corstone
from helpers import U55, U65, U85, compiled, firmware_of, normal

HERE = Path(__file__).parent
M55 = "cortex-m55"
STAND_IN = f"-DETHOSU_DRIVER={HERE / 'pmu_driver'}", f"-DSTAND_IN={Path(simulator.__file__).parent / 'stand_in'}"
BOARDS = [(U55, None), (U55, "Sram_Only"), (U65, None), (M55, None)]
# What a module may call, as Zephyr's extensions.cmake has it, cut down to what shows the module's effect.
ZEPHYR = """
cmake_minimum_required(VERSION 3.20)
project(application C)
macro(zephyr_library_named name)
  add_library(${name} STATIC "")
  set(current ${name})
endmacro()
macro(zephyr_library_sources)
  target_sources(${current} PRIVATE ${ARGN})
endmacro()
macro(zephyr_library_sources_ifdef option)
  if(${option})
    zephyr_library_sources(${ARGN})
  endif()
endmacro()
macro(zephyr_include_directories)
  include_directories(${ARGN})
endmacro()
macro(zephyr_linker_sources)
  message(STATUS "linker: ${ARGN}")
endmacro()
macro(zephyr_compile_definitions)
  add_compile_definitions(${ARGN})
  message(STATUS "definitions: ${ARGN}")
endmacro()
include_directories(${STAND_IN})
add_subdirectory(${MODULE} module)
"""


@cache
def case(target, mode=None):
    """The Cortex-M's model has state."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 4, 3)), normal(1, 3, 16, 16)
    return compiled(*((Gru(), normal(1, 1, 8)) if target == M55 else model), target=target, memory_mode=mode, effort=0)


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    return done.returncode, done.stdout + done.stderr


def cmake_build(cmake, source, folder, *flags):
    """What it printed."""
    status, configured = run(cmake, "-S", source, "-B", folder, *flags)
    assert status == 0, configured
    status, built = run(cmake, "--build", folder)
    assert (status, "warning" in built) == (0, False), built
    return configured


def booted_application(cmake, folder, build, *flags):
    """Its exit code and its console. The files that a board loads must hold the image, and its RAM starts dirty."""
    build.save(folder / "a build")
    cmake_build(cmake, folder / "a build/corstone-300", folder / "firmware", *flags)
    image, target = folder / "firmware/application.elf", build.report["target"]
    with booted(image, folder, Deadline(60)) as machine:
        for address, file in ((0x10000000, "itcm.bin"), (0x70000000, "ddr.bin")):
            content = (folder / "firmware" / file).read_bytes()
            assert machine.read(address, len(content)) == content
        for address in (0x30000000, 0x31000000):
            machine.write(address, b"\xa5" * 32768)
        if target in ACCELERATORS:
            vector = machine.words(0x10000000 + 4 * (16 + 56), 1)[0]
            assert vector == machine.address_of("NPU_Handler") | 1 != machine.address_of("HardFault_Handler") | 1
            outcome = SimulatedNpu(machine, ACCELERATORS[target], firmware_of(build).driver).serve()
        else:
            outcome = run_to_exit(machine)
        return outcome.status, machine.console()


@pytest.mark.parametrize(("target", "mode"), BOARDS)
def test_the_corstone_application_boots_and_passes(cmake, qemu, tmp_path, target, mode):
    status, console = booted_application(cmake, tmp_path, case(target, mode).emit("corstone-300"), *STAND_IN)
    assert status == 0
    assert console.count("call: ") == (3 if target == M55 else 1)
    assert "the self-test passed" in console


@pytest.mark.parametrize(("target", "mode"), BOARDS[:3])
def test_it_does_with_arms_driver(cmake, qemu, arms_driver, tmp_path, target, mode):
    build = case(target, mode).emit("corstone-300", name="math")
    status, console = booted_application(cmake, tmp_path, build, f"-DETHOSU_DRIVER={arms_driver}")
    assert (status, "the self-test passed" in console) == (0, True)


def test_it_reports_a_failed_self_test(cmake, qemu, tmp_path):
    build = case(M55).emit("corstone-300", name="m")
    strict = b"#define M_SELFTEST_TOLERANCE (-1)\n" + build.files["m_selftest.c"]
    status, console = booted_application(
        cmake, tmp_path, armpipe.Build(build.report, build.files | {"m_selftest.c": strict})
    )
    assert (status, "the self-test failed with -4" in console) == (-4, True)


def test_it_asks_for_the_driver(cmake, cross_compiler, tmp_path, monkeypatch):
    monkeypatch.delenv("ETHOSU_DRIVER", raising=False)
    case(U55).emit("corstone-300").save(tmp_path / "out")
    status, printed = run(cmake, "-S", tmp_path / "out/corstone-300", "-B", tmp_path / "firmware")
    assert status and "Set -DETHOSU_DRIVER" in printed


def test_what_the_board_cannot_run_is_refused():
    with pytest.raises(armpipe.ArmpipeError, match=f"a Corstone-300 has .* and no {U85}"):
        case(U85).emit("corstone-300")
    firmware = firmware_of(case(U55))
    large = replace(firmware, schedule=lambda: replace(firmware.schedule(), arena_bytes=3 << 20))
    with pytest.raises(armpipe.ArmpipeError, match="needs 3,145,728 bytes of SRAM"):
        corstone(large)


def test_a_project_follows_its_c_to_a_new_name():
    renamed = case(U55).emit("zephyr", name="old").emit("c", name="kws")
    assert renamed.files == case(U55).emit("zephyr", name="kws").files


@pytest.mark.parametrize("target", [U55, M55])
def test_the_zephyr_module_is_configured_and_built(cmake, tmp_path, target):
    case(target).emit("zephyr", name="kws").save(tmp_path / "out")
    module = yaml.safe_load((tmp_path / "out/zephyr/module.yml").read_text())["build"]
    symbols = "".join(
        f'config {name}\n\tbool "{name}"\n' for name in ("ETHOS_U", "FPU", "REQUIRES_FULL_LIBC", "SOC_SERIES_MPS3")
    )
    (tmp_path / "Kconfig").write_text(f'{symbols}source "{tmp_path / "out" / module["kconfig"]}"\n')
    config = kconfiglib.Kconfig(str(tmp_path / "Kconfig"))
    for name in ("ARMPIPE_KWS", "ARMPIPE_KWS_SELFTEST"):
        config.syms[name].set_value("y")
    assert config.syms["ARMPIPE_KWS"].str_value == ("n" if target == U55 else "y")
    config.syms["ETHOS_U"].set_value("y")
    config.syms["SOC_SERIES_MPS3"].set_value("y")
    assert not config.warnings
    if target == U55:  # The driver calls k_malloc.
        assert int(config.syms["HEAP_MEM_POOL_SIZE"].str_value) > 0
    flags = [f"-DCONFIG_{name}=y" for name, symbol in config.syms.items() if symbol.str_value == "y"]
    flags += [f"-DMODULE={tmp_path / 'out' / module['cmake']}", STAND_IN[1]]
    (tmp_path / "CMakeLists.txt").write_text(ZEPHYR)
    printed = cmake_build(cmake, tmp_path, tmp_path / "firmware", *flags, f"-DCONFIG_ETHOS_U_NPU_NAME={U55}")
    assert ("NPU_REGIONCFG_0=3" in printed) == (target == U55)
    assert "T kws_selftest" in run("nm", tmp_path / "firmware/module/libarmpipe_kws.a")[1]
    if target == U55:
        sections = run("objdump", "-h", tmp_path / "firmware/module/libarmpipe_kws.a")[1]
        script = (tmp_path / "out/zephyr/placement.ld").read_text()
        assert "linker: SECTIONS;placement.ld" in printed and ".rodata.kws" not in sections
        for part in ("COMMANDS", "WEIGHTS", "SELFTEST"):
            assert f"armpipe_kws_{part}" in sections and re.search(f"armpipe_kws_{part}.*> DDR4", script)
        assert re.search("armpipe_kws_ARENA.*> ARMPIPE_SRAM", script)
    status, printed = run(cmake, tmp_path / "firmware", f"-DCONFIG_ETHOS_U_NPU_NAME={U65}")
    assert (status != 0) == ("Zephyr is configured for" in printed) == (target == U55)


@pytest.mark.parametrize(("target", "mode"), [(U55, None), (U85, "Dedicated_Sram_384KB"), (M55, None)])
def test_the_cmsis_layer_names_the_builds_files_and_leaves_the_driver_to_the_board(target, mode):
    build = case(target, mode).emit("cmsis", name="math")
    document = yaml.safe_load(build.files["model_math.clayer.yml"])
    (group,) = document["layer"]["groups"]
    assert {Path(entry["file"]).name for entry in group["files"]} < set(build.report["emitted"]["c"])
    assert "components" not in document["layer"]
    assert document["layer"].get("define") == ([{"NPU_REGIONCFG_1": 2}] if mode else None)


@pytest.mark.skipif("CMSIS_SCHEMAS" not in os.environ, reason="no package has them; set CMSIS_SCHEMAS to their folder")
@pytest.mark.parametrize("target", [U55, M55])
def test_the_cmsis_layer_follows_the_toolboxs_schema(target):
    import jsonschema

    definitions = json.loads(Path(os.environ["CMSIS_SCHEMAS"], "common.schema.json").read_text())["definitions"]
    layer = yaml.safe_load(case(target).emit("cmsis", name="m").files["m.clayer.yml"])["layer"]
    jsonschema.Draft7Validator({"$ref": "#/definitions/LayerDescType", "definitions": definitions}).validate(layer)

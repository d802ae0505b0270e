from types import SimpleNamespace

import pytest
import torch

import armpipe
from armpipe import api
from armpipe.errors import PluginError
from armpipe.extension import registry
from armpipe.extension.format_names import check_formats
from helpers import INT, U85, cli, compiled, firmware_of, normal


@pytest.fixture(scope="module")
def build():
    return compiled(torch.sigmoid, normal(1, 8), target=U85)


def install(monkeypatch, **functions):
    """A plugin for each function, all of which call their format "vendor"."""
    plugins = {
        name: SimpleNamespace(armpipe_formats=api.hookimpl(lambda *, f=function: [api.Format("vendor", f)]))
        for name, function in functions.items()
    }
    monkeypatch.setattr(registry, "installed", lambda: registry.Registry(plugins))


def test_a_vendor_can_add_a_format(build, monkeypatch):
    install(monkeypatch, acme=lambda firmware: {f"{firmware.name}.bin": firmware.only_step().commands})
    emitted = build.emit("vendor", name="wake word")
    assert emitted.files["wake_word.bin"].startswith(b"COP1")
    assert "wake_word.bin" not in build.files
    assert emitted.emit("vendor", name="other").files.keys() == {*build.files, "other.bin"}


@pytest.mark.parametrize(
    "function",
    [
        lambda _: 1 / 0,
        lambda _: {"../x": b""},
        lambda _: {"x/..": b""},
        lambda _: {"/x": b""},
        lambda _: {"x": b"", "x/y": b""},
        lambda _: {"partition0.tosa/x": b""},
        lambda _: {"report.json": b""},
        lambda _: {"partition0.tosa": b""},
        lambda _: {"x": "text"},
    ],
)
def test_a_faulty_format_is_blamed(build, monkeypatch, function):
    install(monkeypatch, acme=function)
    with pytest.raises(PluginError, match="the plugin acme"):
        build.emit("vendor")


def test_two_formats_of_one_name_conflict(monkeypatch):
    install(monkeypatch, one=dict, other=dict)
    with pytest.raises(PluginError, match="one and other"):
        check_formats("vendor")


def test_names_are_read_as_people_type_them():
    assert list(check_formats([" C, .tflite,", "pte", "c"])) == ["c", "tflite", "pte"]
    with pytest.raises(armpipe.ArmpipeError, match=r"'onnx'; the formats are c, .*pte, .*tflite"):
        check_formats("c,onnx")


def test_formats_need_an_npu():
    with pytest.raises(armpipe.ArmpipeError, match="need an Ethos-U"):
        compiled(torch.sigmoid, normal(1, 8), target=INT).emit("c")


def test_the_command_adds_files_to_a_finished_build(build, tmp_path):
    build.save(tmp_path)
    done = cli("emit", tmp_path, "--format", "c,tflite", "-f", "pte", "--name", "kws")
    assert done.returncode == 0, done.stderr
    names = ["kws.c", "kws.cmake", "kws.h", "kws_selftest.c", "kws.tflite", "kws.pte"]
    assert done.stdout.splitlines() == [str(tmp_path / name) for name in names]
    assert armpipe.Build.load(tmp_path).files == build.emit("c,tflite,pte", name="kws").files
    build.save(tmp_path)  # A new build leaves no firmware of the old one.
    assert not list(tmp_path.glob("kws*"))


def test_what_firmware_must_provide_is_told_with_each_build(tmp_path):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 16, 3), torch.nn.ReLU(), torch.nn.Conv2d(16, 4, 3))
    build = compiled(model, normal(1, 3, 16, 16), target=U85, memory_mode="Dedicated_Sram_384KB", effort=0)
    size = firmware_of(build).only_step().cache_bytes
    assert build.report["driver"]["fast_memory_bytes"] == size > 0
    assert f"NPU_REGIONCFG_1=2 NPU_REGIONCFG_2=1, and {size:,} bytes of fast memory" in repr(build)

    earlier = {key: value for key, value in build.report.items() if key not in ("driver", "requirements")}
    armpipe.Build(earlier, build.files).save(tmp_path)
    told = cli("emit", tmp_path, "--format", "c,tflite,pte-cached", "--name", "m").stderr
    emitted = armpipe.Build.load(tmp_path)
    for text in (told, repr(emitted)):
        assert "NPU_REGIONCFG_1=2" in text
        assert f"give ethosu_init {size:,} bytes" in text
        assert f"ethosu_fast_scratch_size for {size:,} bytes" in text
    assert b"#define M_NPU_REGIONCFG_1 2" in emitted.files["m.h"]
    assert b"NPU_REGIONCFG_1=2" in emitted.files["m.cmake"]

"""The generated C, compiled and run on the host. The reference model stands where the NPU would."""

import ctypes
import math
import os
import re
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from streaming import Awkward, Gru, History, left_to_the_cpu
from torch import nn

import armpipe
from armpipe.extension.records.formats import NpuStep
from armpipe.ir.ports import Port
from armpipe.tosa import reference
from helpers import MANY, U55, U65, U85, Function, compiled, expected, firmware_of, normal

HERE = Path(__file__).parent
STRICT = "-std=c99 -O2 -Wall -Wextra -Wpedantic -Wshadow -Wcast-align -Wdouble-promotion -Werror".split()  # noqa: SIM905
DRIVER = os.environ.get("ETHOSU_DRIVER")  # A checkout of Arm's core driver.
DEDICATED = {U85: "Dedicated_Sram_384KB"}  # So that it has a cache.
OK, FAILED, BAD_MEMORY, BAD_INDEX, MISMATCH = 0, -1, -2, -3, -4
JOB = ctypes.CFUNCTYPE(
    ctypes.c_int,
    ctypes.c_void_p,
    ctypes.c_int,
    ctypes.POINTER(ctypes.c_uint64),
    ctypes.POINTER(ctypes.c_size_t),
    ctypes.c_int,
)


def text_model():
    def forward(table, linear, tokens):
        scores = linear(table(tokens).relu()).mean(1)
        return scores, scores.argsort(descending=True)

    return Function(forward, nn.Embedding(MANY, 16), nn.Linear(16, 10)), torch.randint(0, MANY, (32, 1, 6))


def sandwich():
    """NPU, CPU and NPU again, with a value that must outlive the second stream."""

    def forward(first, second, x):
        y = first(x)
        return second(y.sort().values) + x, y

    return Function(forward, nn.Linear(12, 12), nn.Linear(12, 12)), normal(2, 12)


def lookups():
    def forward(x, index):
        return x.sigmoid(), x.gather(1, index), x.index_select(1, index[0]), x[:, index], x.sort(0).indices

    return forward, normal(3, MANY), torch.randint(0, MANY, (32, 2, 4))


CASES = {
    "cnn": lambda: (nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3)), normal(1, 3, 10, 10)),
    "awkward": lambda: (Awkward(), normal(1, 12), normal(1, 12), 5 * normal(1, 12)),
    "awkward_cpu": lambda: (Awkward(lambda y: y.sort().values), normal(1, 12), normal(1, 12), 5 * normal(1, 12)),
    "gru": lambda: (Gru(), normal(1, 1, 8, samples=64)),
    "history_cpu": lambda: (History(lambda y: y.sort(1).values), normal(1, 4, 1)),
    "masks": lambda: (lambda x, mask: (x > 0, x * mask), normal(2, 6), normal(2, 6) > 0),
    "text": text_model,
    "sandwich": sandwich,
    "lookups": lookups,
}


@cache
def case(name, target):
    torch.manual_seed(0)
    model, *columns = CASES[name]()
    with left_to_the_cpu("aten.sort", "aten.argsort"):
        build = compiled(model, *columns, target=target, memory_mode=DEDICATED.get(target)).emit("c", name=name)
    assert bool(build.report["cpu_ops"]) == (name not in ("cnn", "awkward", "gru", "masks"))
    return build, [column.numpy() for column in columns]


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def sources(folder, *builds):
    for build in builds:
        for name in build.report["emitted"]["c"]:
            (folder / name).write_bytes(build.files[name])
    return sorted(folder.glob("*.c"))


def memory(size):
    """Aligned bytes that are not zero."""
    block = np.full(size + 32, 0x5A, np.uint8)
    return block[-block.ctypes.data % 32 :][:size]


def pointer(array):
    return ctypes.c_void_p(array.ctypes.data if array.size else None)


class Board:
    """Models linked into one library, with one arena and one cache between them."""

    def __init__(self, folder, *builds, driver=(f"-I{HERE / 'stand_in'}", HERE / "stand_in/driver.c"), flags=STRICT):
        run("cc", *flags, "-shared", "-fPIC", *driver, *sources(folder, *builds), "-lm", "-o", folder / "board.so")
        self.library = ctypes.CDLL(str(folder / "board.so"))
        self.headers = "".join(path.read_text() for path in folder.glob("*.h"))
        self.arena, self.cache = (memory(max(self.macros(f"{part}_SIZE"))) for part in ("ARENA", "CACHE"))
        self.streams = {}
        for build in builds:
            steps = [step for step in firmware_of(build).steps if isinstance(step, NpuStep)]
            for step, partition in zip(steps, build.report["partitions"], strict=True):
                self.streams[step.commands, step.weights] = step, build.files[partition["tosa"]]
        self.tamper = lambda: 0
        self._job = JOB(self._npu)
        ctypes.c_void_p.in_dll(self.library, "npu").value = ctypes.cast(self._job, ctypes.c_void_p).value

    def macros(self, ending):
        return [int(number) for number in re.findall(rf"#define \w*{ending} (\d+)", self.headers)]

    def _npu(self, payload, payload_bytes, regions, sizes, count):
        """Run a job as the NPU would, and leave nothing but its outputs in the scratch memory."""
        commands = ctypes.string_at(payload, payload_bytes)
        found = [
            job
            for (own, weights), job in self.streams.items()
            if own == commands and ctypes.string_at(regions[0], len(weights)) == weights
        ]
        if len(found) != 1:
            return -1
        step, tosa = found[0]
        wanted = [(self.arena, step.arena_bytes), (self.cache, step.cache_bytes)][: 1 + bool(step.cache_bytes)]
        right = count == 1 + len(wanted) and payload % 16 == regions[0] % 16 == 0
        for index, (block, size) in enumerate(wanted, 1):
            right = right and regions[index] == block.ctypes.data and size <= sizes[index] <= block.size
        inputs = [self.read(slot.port, slot.offset or 0) for slot in step.inputs]
        self.arena[: step.arena_bytes] = 0x77
        for slot, elements in zip(step.outputs, reference.run(tosa, inputs), strict=True):
            self.write(slot.offset, elements)
        return self.tamper() if right else -1

    def read(self, port, offset):
        return np.resize(self.arena[offset:][: port.nbytes], port.nbytes).view(port.dtype.numpy).reshape(port.shape)

    def write(self, offset, elements):
        self.arena[offset : offset + elements.nbytes] = np.frombuffer(elements.tobytes(), np.uint8)

    def call(self, function, *more):
        return getattr(self.library, function)(pointer(self.arena), pointer(self.cache), *more)

    def run(self, build, columns):
        """The outputs for each sample in turn, by the header's offsets."""
        name, rows = build.report["name"], []
        inputs, outputs = (list(map(Port.from_json, build.report[side])) for side in ("inputs", "outputs"))
        state = [pointer(kept := memory(4096))] if build.report["state"] else []
        if state:
            getattr(self.library, f"{name}_reset")(pointer(kept))
        for sample in zip(*columns, strict=True):
            for port, offset, values in zip(inputs, self.macros(r"_INPUT\w*_OFFSET"), sample, strict=True):
                self.write(offset, port.encode(values))
            if status := self.call(f"{name}_invoke", *state):
                return status
            offsets = self.macros(r"_OUTPUT\w*_OFFSET")
            rows.append([port.decode(self.read(port, at)) for port, at in zip(outputs, offsets, strict=True)])
        return [np.stack(column) for column in zip(*rows, strict=True)]


@pytest.mark.parametrize(
    ("name", "target"), [*((name, U55) for name in CASES), *((name, U85) for name in ("cnn", "gru", "text", "masks"))]
)
def test_c_gives_what_run_gives(tmp_path, name, target):
    build, columns = case(name, target)
    board, columns = Board(tmp_path, build), [column[:8] for column in columns]
    results, wanted = board.run(build, columns), build.run(columns)
    for got, want in zip(results, wanted, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-6)
    assert board.call(f"{name}_selftest") == OK


@pytest.mark.parametrize("on_cpu", [False, True])
def test_a_channels_last_uint8_image(tmp_path, on_cpu):
    def forward(conv, x):
        y = conv(x)
        return (y, y.sort(1).values) if on_cpu else y

    pixels = torch.randint(0, 256, (16, 1, 3, 6, 5), dtype=torch.uint8)
    model, example = Function(forward, nn.Conv2d(3, 4, 3)).eval(), (torch.zeros(1, 3, 6, 5),)
    options = {"image_mean": [0.5], "image_std": [0.25], "io_layout": "nhwc"}
    with left_to_the_cpu("aten.sort"):
        build = armpipe.compile(model, example, target=U55, calibration=(pixels,), **options).emit("c", name="m")
    header = build.files["m.h"].decode()
    assert re.search(r"_TYPE uint8_t\n.*\n.*_SHAPE \{1, 6, 5, 3\}", header)
    board = Board(tmp_path, build)
    for got, want in zip(board.run(build, [pixels.numpy()]), expected(model, (pixels / 255 - 0.5) / 0.25), strict=True):
        np.testing.assert_allclose(got, want, atol=0.06)
    assert board.call("m_selftest") == OK


@pytest.mark.parametrize("on_cpu", [False, True])
def test_a_uint8_output(tmp_path, on_cpu):
    def forward(x):
        y = (x * 255).to(torch.uint8)
        return (y, torch.maximum(y, y.sort(1).values)) if on_cpu else y

    x = torch.rand(16, 2, 8)
    with left_to_the_cpu("aten.sort"):
        build = armpipe.compile(Function(forward), (x[0],), target=U55, calibration=x, effort=0).emit("c", name="m")
    assert set(re.findall(r"_TYPE (\w+)", build.files["m.h"].decode())[1:]) == {"uint8_t"}
    board = Board(tmp_path, build)
    for got, want in zip(board.run(build, [x.numpy()]), expected(forward, x), strict=True):
        np.testing.assert_allclose(got.astype(int), want, atol=4)
    assert board.call("m_selftest") == OK


def every_kernel(x, y, index):
    return (
        *(x.argmax(), x.argmin(1, keepdim=True), *x.max(0), x.min(-1).indices, *x.topk(2, 0, largest=False)),
        *(*x.sort(1, descending=True), x.argsort(0), x.cumsum(1), index.cumsum(0)),
        *(x.gather(1, index), x.index_select(1, index.max(0).values), x[:, index - 5]),
        *(x == y, index != 2, x < 0.5, x <= y, x > y, index >= 3, x * y, x.add(y, alpha=2), x - 1.5),
        *(torch.logical_and(x, index.max(0).values.max(0).values), torch.logical_or(x > 0, y < 0)),
        *((x > 0).logical_not(), torch.where(x > 0, x, y), x.masked_fill(y > 0, -math.inf), (x * 4).to(torch.int32)),
    )


def test_every_kernel_agrees_with_pytorch(tmp_path):
    columns = normal(3, 5), normal(5), torch.randint(0, 5, (32, 2, 4))
    build = compiled(every_kernel, *columns, target=U55, recipe={"operators": {"*": {"cpu": True}}})
    build = build.emit("c", name="kernels")
    assert not build.report["partitions"]
    board = Board(tmp_path, build)
    results = board.run(build, [column.numpy() for column in columns])
    for got, want in zip(results, expected(every_kernel, *columns), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-6)
    assert board.call("kernels_selftest") == OK


def test_an_embedding_table_is_stored_quantised_and_its_indices_are_checked(tmp_path):
    build, _ = case("text", U55)
    assert "aten.embedding" in build.report["cpu_ops"]
    (bits,) = re.findall(r"const int(8|16)_t table_0", build.files["text.c"].decode())
    assert build.report["cpu_flash_bytes"] == MANY * 16 * int(bits) // 8
    assert build.report["flash_bytes"] == sum(
        (build.report["cpu_flash_bytes"], *(partition["flash_bytes"] for partition in build.report["partitions"]))
    )
    board = Board(tmp_path, build)
    for token in (MANY, -1):
        assert board.run(build, [np.full((1, 1, 6), token)]) == BAD_INDEX


def test_two_models_share_a_program_and_an_arena(tmp_path):
    board = Board(tmp_path, case("cnn", U85)[0], case("gru", U85)[0])
    assert [board.call(f"{name}_selftest") for name in ("cnn", "gru", "cnn")] == [OK] * 3


def test_faults_are_reported(tmp_path):
    board = Board(tmp_path, case("cnn", U85)[0])
    assert board.library.cnn_invoke(pointer(board.arena[8:]), pointer(board.cache)) == BAD_MEMORY
    assert board.library.cnn_invoke(pointer(board.arena), None) == BAD_MEMORY
    board.tamper = lambda: -1
    assert board.call("cnn_selftest") == FAILED
    (offset,) = board.macros("OUTPUT_OFFSET")
    board.tamper = lambda: board.write(offset + 5, board.arena[offset + 5 : offset + 6] ^ 1) or 0
    assert board.call("cnn_selftest") == MISMATCH


def test_the_drivers_fast_memory_serves_as_the_cache(tmp_path):
    board = Board(tmp_path, case("cnn", U85)[0])
    assert board.library.cnn_selftest(pointer(board.arena), None) == BAD_MEMORY
    ctypes.c_uint64.in_dll(board.library, "only").value = board.cache.ctypes.data
    assert board.library.cnn_selftest(pointer(board.arena), None) == OK
    run("cc", *STRICT, "-fsyntax-only", "-DOPAQUE_DRIVER", f"-I{HERE / 'stand_in'}", tmp_path / "cnn.c")


@pytest.mark.parametrize(("target", "other", "product", "macs"), [(U55, U85, 0, 128), (U85, U55, 2, 256)])
def test_a_driver_of_several_variants_is_asked_for_the_models_own(tmp_path, target, other, product, macs):
    flags = [*STRICT, "-DETHOSU_MULTI_VARIANT", f"-DPRODUCT={product}", f"-DMACS={macs}"]
    board = Board(tmp_path, case("cnn", target)[0], case("gru", other)[0], flags=flags)
    assert (board.call("cnn_selftest"), board.call("gru_selftest")) == (OK, FAILED)


def test_any_name_makes_valid_c(tmp_path):
    names = ["2 fast.v1", "模型", "int", "math", "ethosu", '*/ "\\\n#error', "../up", "x" * 300, "commands", "stream"]
    names.append("golden")
    builds = [case("awkward", U55)[0].emit("c", name=name) for name in names]
    files = sources(tmp_path, *builds)
    assert len(files) == 2 * len(names)
    run("cc", *STRICT, "-fsyntax-only", f"-I{tmp_path}", f"-I{HERE / 'stand_in'}", *files)


def test_cpu_work_without_c_is_refused_by_layer():
    model = Function(lambda linear, x: linear(x).kthvalue(2).values, nn.Linear(8, 8))
    with left_to_the_cpu("aten.kthvalue"), pytest.raises(armpipe.ArmpipeError, match=r"(?s)cannot emit c.*kthvalue"):
        compiled(model, normal(1, 8), target=U55).emit("c")


def test_the_cmake_fragments_link_two_models(cmake, tmp_path):
    folder = tmp_path / "a folder"
    folder.mkdir()
    sources(folder, case("cnn", U55)[0], case("text", U55)[0])
    (tmp_path / "main.c").write_text(
        '#include "cnn.h"\n#include "text.h"\n'
        "#if NPU_QCONFIG != CNN_NPU_QCONFIG || NPU_REGIONCFG_0 != CNN_NPU_REGIONCFG_0 || !NPU_QCONFIG\n#error\n#endif\n"
        "int main(void) { return cnn_selftest(0, 0) != CNN_BAD_MEMORY || text_invoke(0, 0) != TEXT_BAD_MEMORY; }\n"
    )
    (tmp_path / "CMakeLists.txt").write_text(
        f"""cmake_minimum_required(VERSION 3.15)
        project(app C)
        add_library(ethosu_core_driver STATIC "{HERE}/stand_in/driver.c")
        target_include_directories(ethosu_core_driver PUBLIC "{HERE}/stand_in")
        include("a folder/cnn.cmake")
        include("a folder/text.cmake")
        target_compile_definitions(ethosu_core_driver PUBLIC ${{CNN_DRIVER_DEFINITIONS}})
        add_executable(app main.c)
        target_link_libraries(app armpipe::cnn_selftest armpipe::text)"""
    )
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build")
    run("cmake", "--build", tmp_path / "build")
    run(tmp_path / "build/app")


def test_it_compiles_for_a_cortex_m55_without_warnings(cross_compiler, tmp_path):
    files = sources(tmp_path, *(case(name, U55)[0] for name in CASES))
    include = f"-I{DRIVER}/include" if DRIVER else f"-I{HERE / 'stand_in'}"
    machine = ["-mcpu=cortex-m55", "-mthumb", "-mfloat-abi=hard", '-DCNN_WEIGHTS_SECTION=".ospi"']
    run("arm-none-eabi-gcc", *machine, *STRICT, include, "-r", "-nostdlib", *files, "-o", tmp_path / "all.o")
    sections = run("arm-none-eabi-objdump", "-h", tmp_path / "all.o")
    for section in (".ospi", ".rodata.cnn_commands", ".rodata.text_tables"):
        assert re.search(rf" {section} .* 2\*\*5", sections)


@pytest.mark.parametrize(("target", "product"), [(U55, 0), (U65, 1), (U85, 2)])
def test_arms_driver_accepts_the_streams_and_gets_the_regions(arms_driver, tmp_path, target, product):
    _, family, macs = target.split("-")
    device = "ethosu_device_u85.c" if target == U85 else "ethosu_device_u55_u65.c"
    driver = [
        *(f"-I{folder}" for folder in (HERE / "registers", f"{DRIVER}/include", f"{DRIVER}/src")),
        *(f"-DETHOS{family.upper()}", f"-DETHOSU_ARCH={family}", f"-DETHOSU_MACS={macs}", "-DETHOSU_LOG_ENABLE=1"),
        *(f"{DRIVER}/src/ethosu_driver.c", f"{DRIVER}/src/{device}", HERE / "registers/registers.c"),
    ]
    names = ("cnn", "gru", "sandwich")
    board = Board(tmp_path, *(case(name, target)[0] for name in names), driver=driver, flags=[])
    log2_macs = int(math.log2(int(macs)))
    assert board.library.start_npu(product, log2_macs) == 0
    assert [board.call(f"{name}_selftest") for name in names] == [OK] * len(names)
    if board.cache.size:
        assert board.library.cnn_selftest(pointer(board.arena), None) == BAD_MEMORY
        board.library.give_fast_memory(pointer(board.cache), ctypes.c_size_t(board.cache.size))
        assert board.library.cnn_selftest(pointer(board.arena), None) == OK
    assert board.library.start_npu(product, log2_macs + 1) == 0
    assert board.call("cnn_selftest") == FAILED  # The driver does check the stream against the NPU.

"""The C beside a write-back data cache, and beside memory that the NPU cannot reach."""

import ctypes
import re
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from streaming import History, left_to_the_cpu
from torch import nn

import armpipe
from armpipe.cli.simulation import simulate
from armpipe_plugins.backends.ethos_u.executor import CommandStream
from helpers import U55, U65, Function, compiled, firmware_of, normal

HERE, LINE = Path(__file__).parent, 32
HOOKS = """
#include <stddef.h>
__attribute__((weak)) void (*maintain)(int cleans, const void *address, size_t bytes);
#define M_CLEAN_DCACHE(address, bytes) maintain(1, address, bytes)
#define M_INVALIDATE_DCACHE(address, bytes) maintain(0, address, bytes)
"""
ADDRESSES, SIZES = ctypes.POINTER(ctypes.c_uint64), ctypes.POINTER(ctypes.c_size_t)
JOB = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ADDRESSES, SIZES, ctypes.c_int)
MAINTAIN = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t)


@cache
def mixed(target):
    """Two jobs, with state, and with work for the CPU between them."""
    torch.manual_seed(0)
    with left_to_the_cpu("aten.sort"):
        model = Function(
            lambda history, linear, x: linear(history(x)[0].flatten(1)),
            History(lambda y: y.sort(1).values),
            nn.LazyLinear(64),
        )
        model(torch.zeros(1, 4, 1))
        return compiled(model, normal(1, 4, 1), target=target, effort=0, emit="c,weights", name="m")


class Cached:
    """The process's memory is what the CPU sees, through a cache that holds every line. The NPU sees `behind`."""

    def __init__(self, folder, build, ignored=None):
        for name in build.report["emitted"]["c"]:
            (folder / name).write_bytes(build.files[name])
        (folder / "hooks.h").write_text(HOOKS)
        sources = [folder / "m.c", folder / "m_selftest.c", HERE / "stand_in/driver.c"]
        flags = ["-DM_EXTERNAL_WEIGHTS", f"-I{HERE / 'stand_in'}", "-include", folder / "hooks.h", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, *sources, "-lm", "-o", folder / "m.so"], check=True)
        self.library, self.ignored = ctypes.CDLL(str(folder / "m.so")), ignored
        self.jobs = [step for step in firmware_of(build).steps if hasattr(step, "commands")]
        block = np.zeros(3 * 65536 + LINE, np.uint8)
        self.seen = block[-block.ctypes.data % LINE :][: 3 * 65536]
        self.behind, self.clean = self.seen.copy(), self.seen.copy()  # And each line as it was when it was clean.
        self.arena, self.cache, self.file = (self.seen.ctypes.data + 65536 * at for at in range(3))
        self.maintained, self.walked = [], []
        self._callbacks = {"npu": JOB(self._run), "maintain": MAINTAIN(self._maintain)}
        for name, callback in self._callbacks.items():
            ctypes.c_void_p.in_dll(self.library, name).value = ctypes.cast(callback, ctypes.c_void_p).value
        image = np.frombuffer(build.files["m.bin"], np.uint8)
        self.seen[2 * 65536 :][: image.size] = image
        assert self.library.m_load_weights(ctypes.c_void_p(self.file), ctypes.c_size_t(image.size)) == 0

    def selftest(self):
        return self.library.m_selftest(ctypes.c_void_p(self.arena), ctypes.c_void_p(self.cache))

    def _write_back(self, lines):
        seen, behind, clean = (x.reshape(-1, LINE)[lines] for x in (self.seen, self.behind, self.clean))
        dirty = (seen != clean).any(1)
        behind[dirty] = clean[dirty] = seen[dirty]

    def _maintain(self, cleans, address, count):
        self.maintained.append(address)
        start = address - self.arena
        if self.ignored not in ("all", ("invalidate", "clean")[cleans], "file" * (address >= self.file)):
            lines = slice(start // LINE, -(-(start + count) // LINE))
            if cleans:
                self._write_back(lines)
            for view in (self.seen, self.clean):
                view.reshape(-1, LINE)[lines] = self.behind.reshape(-1, LINE)[lines]

    def _run(self, payload, payload_bytes, regions, sizes, count):
        self.walked.append(sizes[0])
        memory = {at: self.behind[None, regions[at] - self.arena :][:, :65536] for at in range(count)}
        try:
            CommandStream(self.behind[payload - self.arena :][:payload_bytes].tobytes()).run(memory)
        except armpipe.ArmpipeError:
            return -1
        self._write_back(slice(None))  # A cache may evict a line at any time.
        return 0


@pytest.mark.parametrize("target", [U55, U65])
def test_the_c_is_right_behind_a_write_back_cache(tmp_path, target):
    board = Cached(tmp_path, mixed(target))
    loading = len(board.maintained)
    assert (board.selftest(), len(board.jobs)) == (0, 2)
    assert max(board.maintained[loading:]) < board.file  # The weights are cleaned once,
    assert set(board.walked) == {LINE}  # and the driver's hooks are shown one line of them.


@pytest.mark.parametrize("ignored", ["all", "clean", "invalidate", "file"])
def test_it_is_wrong_without_each_part_of_its_maintenance(tmp_path, ignored):
    assert Cached(tmp_path, mixed(U55), ignored).selftest() != 0


@pytest.mark.parametrize(("cpu", "has_cache"), [("cortex-m55", True), ("cortex-m7", True), ("cortex-m0", False)])
def test_it_maintains_the_cache_by_default(cross_compiler, tmp_path, cpu, has_cache):
    for name in ("m.c", "m.h"):
        (tmp_path / name).write_bytes(mixed(U55).files[name])
    command = [cross_compiler, f"-mcpu={cpu}", "-mthumb", f"-I{HERE / 'stand_in'}", "-S", "-o", "-", tmp_path / "m.c"]
    assembly = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    dccimvac, dcimvac = (str(address - 2**32) for address in (0xE000EF70, 0xE000EF5C))
    assert (dccimvac in assembly, dcimvac in assembly, "dsb" in assembly) == (has_cache,) * 3


@pytest.mark.parametrize("part", ["COMMANDS", "WEIGHTS"])
@pytest.mark.parametrize(
    ("where", "message"),
    [({"target": U55}, r"NPU: it cannot reach .* in a TCM"), ({"board": "nuvoton-m55m1"}, "memory is where the NPU")],
)
def test_constants_in_a_tcm_fail(qemu, part, where, message):
    """The C itself finds it out if it knows the board's addresses."""
    x = normal(1, 8)
    build = armpipe.compile(nn.Linear(8, 8), (x[0],), calibration=x, sram_weights=0, emit="c", name="m", **where)
    source = f'#define M_{part}_SECTION ".vectors.m"\n'.encode() + build.files["m.c"]
    with pytest.raises(armpipe.ArmpipeError, match=message):
        simulate(armpipe.Build(build.report, build.files | {"m.c": source}))


def test_the_self_test_is_small_has_a_section_and_sees_every_element(qemu):
    x = normal(1, 3, 96, 96, samples=2)
    build = compiled(nn.Conv2d(3, 4, 1), x, target=U55, effort=0, emit="c", name="m")
    text = build.files["m_selftest.c"].decode()
    assert len(text) < 16_000 and '".rodata.m_selftest"' in text
    assert simulate(build)["jobs"] == 1
    spoilt = re.sub(r"(if \(status != M_OK\) return status;)", r"\1 m_output(arena)[1] ^= 1;", text)
    with pytest.raises(armpipe.ArmpipeError, match="an output differs"):
        simulate(armpipe.Build(build.report, build.files | {"m_selftest.c": spoilt.encode()}))

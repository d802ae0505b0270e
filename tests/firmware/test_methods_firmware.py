"""Several methods as C in QEMU, as a .pte, and as a .tflite for each."""

import json
import struct
import subprocess

import numpy as np
import pytest
import torch
from decoding import PREFILL, decoder, generated, read
from torch import nn
from torch.export import Dim, export

import armpipe
from armpipe import Build
from armpipe.cli.simulation import simulate
from armpipe.ir.ports import Port
from helpers import MANY, U55, U85, firmware_of, normal

PROMPT, COUNT = torch.tensor([3, 141, 59, 26, 5, 35, 89, 79]), 6

GENERATING = """
#include "lm.h"
#include <string.h>
static const int32_t tokens[] = {TOKENS};
static const int8_t logits[][LM_DECODE_OUTPUT_COUNT] = {LOGITS};

int lm_selftest(void *arena, void *cache)
{
    lm_reset(arena);
    for (int32_t at = 0; at < LM_PREFILL_INPUT_TOKENS_COUNT; at++) {
        lm_prefill_input_tokens(arena)[at] = tokens[at];
        lm_prefill_input_positions(arena)[at] = at;
    }
    int status = lm_prefill_invoke(arena, cache);
    const int8_t *scores = lm_prefill_output(arena);
    for (int32_t at = 8; status == LM_OK; at++) {
        if (memcmp(scores, logits[at - 8], sizeof *logits) != 0) return LM_MISMATCH;
        if (at == sizeof tokens / sizeof *tokens) break;
        int32_t best = 0;
        for (int32_t word = 0; word < LM_DECODE_OUTPUT_COUNT; word++) best = scores[word] > scores[best] ? word : best;
        memset(arena, 0x5A, LM_STATE_OFFSET);
        *lm_decode_input_tokens(arena) = best;
        *lm_decode_input_positions(arena) = at;
        status = lm_decode_invoke(arena, cache);
        scores = lm_decode_output(arena);
    }
    return status;
}
"""


def numbers(rows):
    return str(np.asarray(rows).tolist()).replace("[", "{").replace("]", "}")


def with_main(build, source):
    """The simulator runs whatever stands in the self-test's place."""
    return Build(build.report, build.files | {f"{build.report['name']}_selftest.c": source.encode()})


@pytest.mark.parametrize(("target", "shape"), [(U85, {}), (U55, {"depth": 1})])
def test_the_c_generates_what_the_python_build_does(qemu, target, shape):
    build = decoder(target, **shape)[2].emit("c")
    tokens = generated(build, PROMPT, COUNT)
    ports = [Port.from_json(own["outputs"][0]) for own in build.report["methods"].values()]
    codes = [ports[min(at, 1)].encode(row.numpy()) for at, row in enumerate(read(build, tokens))]
    source = GENERATING.replace("{TOKENS}", numbers(tokens)).replace("{LOGITS}", numbers(codes))
    assert simulate(with_main(build, source))["jobs"] == 1 + COUNT
    assert len(tokens) == PREFILL + COUNT and build.files["lm.c"].count(b"_WEIGHTS_SECTION) =") == 1


class Mixed(nn.Module):
    """On a U55 its lookup is the CPU's. One state is written in place, one is moved on, and one takes another's."""

    def __init__(self, writes):
        super().__init__()
        self.writes, self.table, self.layer = writes, nn.Embedding(MANY, 16), nn.Linear(16, 16)
        for name, first in (("total", 0.0), ("older", 0.5), ("line", -0.25)):
            self.register_buffer(name, torch.full((3, 16), first))

    def forward(self, x, words):
        y = self.layer(x + self.table((x.sum(1) > 0) + words)) + self.older + self.line
        if self.writes:
            self.older.copy_(self.total)
            self.total.copy_(self.total / 2 + y.tanh())
            self.line.copy_(torch.cat([x[:1], self.line[:-1]]))
        return y + self.total


@pytest.mark.parametrize("target", [U55, U85])
def test_the_self_test_carries_state_between_methods_and_processors(qemu, target):
    example, data = (torch.ones(3, 16), torch.ones(3).long()), (normal(3, 16), torch.randint(MANY - 1, (32, 3)))
    programs = {}
    for name in ("write", "look"):
        torch.manual_seed(0)
        programs[name] = export(Mixed(name == "write"), example)
    calibration = {"write": tuple(x[:4] for x in data), "look": data}
    build = armpipe.compile(programs, target=target, calibration=calibration, effort=0, emit="c,weights", name="m")
    assert bool(build.report["cpu_ops"]) == (target == U55)
    assert simulate(build)["jobs"] >= 6
    assert abs(len(build.files["m.bin"]) - build.report["flash_bytes"]) < 512


def test_the_c_chooses_among_sizes(qemu):
    torch.manual_seed(0)
    program = export(nn.Linear(8, 8), (torch.ones(4, 8),), dynamic_shapes=({0: Dim("rows")},))
    data = {"size_1": normal(1, 8), "size_6": normal(6, 8)}
    build = armpipe.compile(program, target=U85, sizes="1,6", calibration=data, effort=0, emit="c", name="m")
    ((given,), (wanted,)) = firmware_of(build).methods[1].firmware.golden(1)
    source = f"""
        #include "m.h"
        #include <string.h>
        static const int8_t given[] = {numbers(given.ravel())}, wanted[] = {numbers(wanted.ravel())};
        int m_selftest(void *arena, void *cache)
        {{
            const m_sized *six = m_for_size(6);
            if (m_for_size(2) || m_for_size(1)->inputs->bytes != 8) return M_MISMATCH;
            if (six->outputs->scale != M_SIZE_6_OUTPUT_SCALE) return M_MISMATCH;
            memcpy((char *)arena + six->inputs->offset, given, six->inputs->bytes);
            if (six->invoke(arena, cache) != M_OK) return M_FAILED;
            return memcmp((char *)arena + six->outputs->offset, wanted, sizeof wanted) ? M_MISMATCH : M_OK;
        }}"""
    assert simulate(with_main(build, source))["jobs"] == 1


READING = """
import json, pathlib
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.runtime import Runtime, Verification
stored = deserialize_pte_binary(pathlib.Path("lm.pte").read_bytes())
loaded = Runtime.get().load_program(pathlib.Path("lm.pte"), verification=Verification.InternalConsistency)
program = stored.program
payloads = [program.backend_delegate_data[x.delegates[0].processed.index].data for x in program.execution_plan]
for index, payload in enumerate(payloads):
    pathlib.Path(f"payload{index}").write_bytes(payload)
print(json.dumps({"inputs": {name: loaded.metadata(name).num_inputs() for name in loaded.method_names}}))
"""


def test_executorch_finds_both_methods_and_one_copy_of_the_weights(executorch, tmp_path):
    build = decoder(U85)[2].emit("pte")
    (tmp_path / "lm.pte").write_bytes(build.files["lm.pte"])
    done = subprocess.run([executorch, "-c", READING], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    assert found["inputs"] == {"prefill": 6, "decode": 6}
    for index, step in enumerate(firmware_of(build).steps):
        read, rest = [], (tmp_path / f"payload{index}").read_bytes()
        while rest:
            name, size, is_named = struct.unpack_from("<16sI?", rest)
            read.append((name.rstrip(b"\0"), rest[32 : 32 + size]))
            rest = rest[32 + size + -size % 16 :]
            assert not is_named  # Up to 1.4.1, the runtime would take the name for the data.
        blocks = dict(read)
        assert (len(blocks), blocks[b"cmd_data"], blocks[b"weight_data"]) == (len(read), step.commands, step.weights)
        assert blocks[b"scratch_size"][:4] == struct.pack("<I", step.arena_bytes)
    assert len(build.files["lm.pte"]) < build.report["flash_bytes"] + 8192

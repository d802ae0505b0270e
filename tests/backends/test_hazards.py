"""Races in a command stream, which give the right bits when its operations run one after another."""

import struct

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import export
from torch.nn import functional

import armpipe
from armpipe_plugins.backends.ethos_u.executor import CommandStream, StreamError
from armpipe_plugins.backends.ethos_u.executor.commands import announced, unframed
from armpipe_plugins.backends.ethos_u.executor.registers import DMA_WAIT, KERNEL_WAIT, PAYLOAD
from armpipe_plugins.backends.ethos_u.link.editing import EditedStream
from helpers import U55, U85, Function, compiled, firmware_of, normal

BLOCKDEP = 303


def execute(job, commands):
    regions = [
        np.frombuffer(job.weights, np.uint8),
        *(np.zeros(x, np.uint8) for x in (job.arena_bytes, job.cache_bytes)),
    ]
    CommandStream(commands).run({number: region[None] for number, region in enumerate(regions)})


def with_commands(payload, change):
    """`change` gives a list of words for each command without a payload."""
    words, kept = unframed(payload)[1], []
    remaining = iter(words)
    for word in remaining:
        kept += [word, next(remaining)] if word & PAYLOAD else change(word)
    return payload[: -4 * len(words) - 4] + announced(len(kept)) + struct.pack(f"<{len(kept)}I", *kept)


def pooled(conv, x):
    y = conv(x)
    return y, functional.max_pool2d(x, 3, 1, 1) + y


def test_the_linker_gives_a_chain_one_block_dependency():
    model, sizes = Function(pooled, nn.Conv2d(144, 144, 1)).eval(), {"small": 4, "large": 12}
    data = {name: normal(1, 144, size, size, samples=4) for name, size in sizes.items()}
    programs = {name: export(model, (x[0],)) for name, x in data.items()}
    build = armpipe.compile(programs, target=U85, calibration=data, memory_mode="Dedicated_Sram_384KB")
    chains = [(job, chain) for job in firmware_of(build).steps for chain in EditedStream(job.commands).chains()]
    kernels = [(job, [x for x in chain if x.kind != "DMA"]) for job, chain in chains]
    assert all(len({x.registers["BLOCKDEP"] for x in chain}) <= 1 for _, chain in kernels)

    job = next(job for job, chain in kernels if len(chain) > 1)
    stream = EditedStream(job.commands)
    last = next(chain for chain in stream.chains() if sum(x.kind != "DMA" for x in chain) > 1)[-1]
    last.changes["BLOCKDEP"] = last.registers["BLOCKDEP"] ^ 1
    with pytest.raises(StreamError, match="BLOCKDEP changes in the middle of a chain"):
        execute(job, stream.payload())


@pytest.mark.parametrize("target", [U55, U85])
def test_a_missing_wait_and_too_large_a_block_dependency_are_found(target):
    torch.manual_seed(0)
    convolutions = nn.Sequential(*(nn.Conv2d(64, 64, 3, padding=1) for _ in range(4)))
    job = firmware_of(compiled(convolutions, normal(1, 64, 16, 16, samples=2), target=target, effort=0)).only_step()
    execute(job, job.commands)
    for wait, other in ((DMA_WAIT, "transfer"), (KERNEL_WAIT, "kernel")):
        with pytest.raises(StreamError, match=f"does not wait for a {other}"):
            execute(job, with_commands(job.commands, lambda word, wait=wait: [word] * (word & 0xFFFF != wait)))

    layers = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16))
    job = firmware_of(compiled(layers, normal(1, 16), target=target, effort=0)).only_step()
    eager = with_commands(job.commands, lambda word: [BLOCKDEP | 3 << 16 if word & 0xFFFF == BLOCKDEP else word])
    with pytest.raises(StreamError, match="BLOCKDEP of 3"):
        execute(job, eager)


def test_a_kernel_may_start_while_the_last_channels_of_its_input_are_written():
    def forward(wide, narrow, depthwise, x):
        return depthwise(torch.cat([wide(x).relu(), narrow(x).relu()], 1))

    model = Function(forward, nn.Conv2d(16, 80, 1), nn.Conv2d(16, 8, 1), nn.Conv2d(88, 88, 3, groups=88))
    build = compiled(model, normal(1, 16, 7, 7, samples=2), target="ethos-u55-256", effort=0, io_layout="nhwc")
    assert build.report["verification"]["repairs"] == []

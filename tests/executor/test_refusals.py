"""Damage and the unknown end in a StreamError that says where and why."""

import io
import tracemalloc
from functools import cache

import numpy as np
import pytest

from armpipe_plugins.backends.ethos_u.executor import CommandStream, StreamError, run_archive

from . import cases
from .compiling import arrays, compiled
from .networks import Network

ACCELERATORS = ["ethos-u55-128", "ethos-u85-256"]
HEADER_WORDS, PAYLOAD = 8, 0x4000
STOP, POOL, ELEMENTWISE, OFM_REGION, ACTIVATION, IFM_BASE0 = 0, 5, 6, 287, 293, PAYLOAD
IFM_PAD_TOP, IFM_DEPTH_M1, OFM_HEIGHT_M1, OFM_DEPTH_M1, KERNEL_WIDTH_M1 = 256, 260, 274, 275, 288

pytestmark = pytest.mark.parametrize("accelerator", ACCELERATORS)


def mixed(n):
    x = n.input(1, 6, 5, 12)
    y = n.convolution(n.convolution(x, 20, (3, 3), kind="pruned"), None, (3, 3))
    y = n.arithmetic("ADD", n.convolution(n.pool("MAX", y, (2, 2), (1, 1), "same"), 12, (1, 1)), x)
    return [n.apply("TANH", [y], n.tensor(y.shape, scale=1 / 128))]


@cache
def built(accelerator, case=mixed):
    network = Network("int8")
    return arrays(compiled(network.finish(case(network)), accelerator)), network.samples(2)


def packed(entries):
    file = io.BytesIO()
    np.savez(file, **entries)
    return file.getvalue()


def run(accelerator, case=mixed, **changes):
    entries, inputs = built(accelerator, case)
    return run_archive(packed(entries | changes), inputs)


def stored(accelerator, name, case=mixed):
    return np.frombuffer(built(accelerator, case)[0][name].tobytes(), np.uint8).copy()


def with_command(accelerator, code, word):
    """The stream, with another word for its first command of this code."""
    words, at = stored(accelerator, "cmd_data").view("<u4"), HEADER_WORDS
    while words[at] & 0xFFFF != code:
        at += 2 if words[at] & PAYLOAD else 1
    words[at] = word
    return words


@pytest.mark.parametrize(
    ("code", "word", "message"),
    [
        (POOL, 4, r"unknown command 0x0004 before operation \d+"),
        (IFM_BASE0, PAYLOAD + 256, "unknown command 0x4100"),  # A branch.
        (POOL, POOL | 9 << 16, r"operation \d+ \(POOL\): unknown pooling mode 9"),
        (ELEMENTWISE, ELEMENTWISE | 12 << 16, r"\(ELEMENTWISE\): unknown elementwise mode 12"),
        (ACTIVATION, ACTIVATION | 3 << 16, r"\(CONV\): unknown activation function 3"),
        (OFM_REGION, OFM_REGION, r"\(CONV\): it writes to region 0, which holds the weights"),
        (OFM_REGION, OFM_REGION | 5 << 16, "it writes region 5, which does not exist"),
        (IFM_BASE0, IFM_BASE0 | 1 << 16, r"\(CONV\): it reads out of bounds: bytes 4294\d+ to \d+ of region 1"),
        (STOP, 1, "without a STOP"),
        (POOL, STOP, "commands follow the STOP"),
    ],
)
def test_a_wrong_command_is_named(accelerator, code, word, message):
    with pytest.raises(StreamError, match=message):
        run(accelerator, cmd_data=with_command(accelerator, code, word))


def test_an_arena_that_is_too_small(accelerator):
    entries, _ = built(accelerator)
    program = CommandStream(entries["cmd_data"].tobytes())
    assert program.accelerator == accelerator
    weights, arena = stored(accelerator, "weight_data")[None], np.zeros((1, entries["scratch_size"]), np.uint8)
    program.run({0: weights, 1: arena})
    with pytest.raises(StreamError, match=r"operation \d+ .* out of bounds"):
        program.run({0: weights, 1: arena[:, :-64]})
    with pytest.raises(StreamError, match=r"reads out of bounds: .* of region 0"):
        program.run({0: weights[:, :-16], 1: arena})


def test_every_truncated_stream(accelerator):
    commands = stored(accelerator, "cmd_data").tobytes()
    for length in range(len(commands)):
        with pytest.raises(StreamError):
            CommandStream(commands[:length])


def test_a_damaged_archive(accelerator):
    entries, inputs = built(accelerator)
    with pytest.raises(StreamError, match="cannot be read"):
        run_archive(packed(entries)[:-100], inputs)
    with pytest.raises(StreamError, match="output 0 is out of bounds"):
        run(accelerator, output_offset=[entries["scratch_size"]])
    with pytest.raises(StreamError, match="impossible size"):
        run(accelerator, scratch_size=1 << 40)
    with pytest.raises(StreamError, match="scratch has a size of 1073741824 and a shape of"):
        run(accelerator, scratch_size=1 << 30)


def test_inputs_that_do_not_fit(accelerator):
    entries, (x,) = built(accelerator)
    with pytest.raises(StreamError, match="has 1 inputs, and 2 were given"):
        run_archive(packed(entries), [x, x])
    with pytest.raises(StreamError, match="2 samples of 360 bytes, not int16"):
        run_archive(packed(entries), [x.astype(np.int16)])


def test_unwritten_memory_is_noise_that_follows_the_seed(accelerator):
    entries, inputs = built(accelerator)
    end = entries["scratch_size"]
    archive = packed(entries | {"scratch_size": end + 400, "scratch_shape": [end + 400], "output_offset": [end]})
    (first,), (again,), (other,) = (run_archive(archive, inputs, seed) for seed in (1, 1, 2))
    assert (first == again).all()
    assert (first != other).mean() > 0.9
    assert (first[0] != first[1]).mean() > 0.9


@pytest.mark.parametrize("name", ["cmd_data", "weight_data"])
def test_a_flipped_bit_raises_nothing_else(accelerator, name):
    (healthy,), random, refused, changed = run(accelerator), np.random.default_rng(0), 0, 0
    for _ in range(100):
        damaged = stored(accelerator, name)
        damaged[random.integers(len(damaged))] ^= 1 << random.integers(8)
        try:
            changed += (run(accelerator, **{name: damaged})[0] != healthy).any()
        except StreamError:
            refused += 1
    assert refused > 10
    assert changed > 5


@pytest.mark.parametrize("code", [IFM_PAD_TOP, IFM_DEPTH_M1, OFM_HEIGHT_M1, OFM_DEPTH_M1, KERNEL_WIDTH_M1])
def test_a_huge_size_is_refused_before_memory_is_taken(accelerator, code):
    commands = with_command(accelerator, code, code | 0xFFFF << 16)
    tracemalloc.start()
    try:
        with pytest.raises(StreamError, match=r"operation \d+ \(CONV\)"):
            run(accelerator, cmd_data=commands)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("filler", [0, 0x55, 0xFF])
def test_overwritten_weights(accelerator, filler):
    weights = stored(accelerator, "weight_data", cases.weight_codings)
    weights[len(weights) // 3 :] = filler
    with pytest.raises(StreamError, match=r"operation \d+ \(CONV\): its weights are damaged"):
        run(accelerator, cases.weight_codings, weight_data=weights)

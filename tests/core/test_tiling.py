"""Large tensors are worked on in blocks of rows, and masked blocks of attention are skipped."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from armpipe.config.options import Options
from armpipe_plugins.backends.ethos_u.board import VelaBoard
from armpipe_plugins.backends.ethos_u.vela import fragmentation
from graphs import INT8, builder, convolved, graph_of, job, parse, tensor
from helpers import NPUS, U55, U85, Function, check, compiled, normal

CACHED = {"target": U85, "memory_mode": "Dedicated_Sram_384KB"}


def attention(width, heads, **keywords):
    def forward(query, key, value, last, x):
        q, k, v = (layer(x).view(1, x.shape[1], heads, -1).transpose(1, 2) for layer in (query, key, value))
        return last(F.scaled_dot_product_attention(4 * q, k, v, **keywords).transpose(1, 2).reshape(x.shape))

    return Function(forward, *(nn.Linear(width, width) for _ in range(4)))


def by_hand(query, key, value, x):
    return (query(x) @ key(x).mT).softmax(-1) @ value(x)


def mlp(width):
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 16 * width), nn.GELU(), nn.Linear(16 * width, width))


def same_bits(first, second, x):
    np.testing.assert_array_equal(first.run(x[:1], stream=True)[0], second.run(x[:1])[0])


@pytest.mark.parametrize(
    "model", [lambda: attention(32, 2), lambda: Function(by_hand, *(nn.Linear(32, 32) for _ in "qkv"))]
)
def test_long_attention_in_blocks_is_faster_and_smaller_with_the_same_bits(model):
    model, x = model(), normal(1, 700, 32, samples=4)
    whole, tiled = compiled(model, x, effort=0, verify=False, **CACHED), check(model, x, db=20, **CACHED)
    assert tiled.report["cycles"] < 0.6 * whole.report["cycles"]
    assert tiled.report["ram_bytes"] < 0.6 * whole.report["ram_bytes"]
    assert tiled.report["verification"]["repairs"] == []
    same_bits(tiled, whole, x)


@pytest.mark.parametrize("target", NPUS)
@pytest.mark.parametrize("model", [lambda: attention(16, 2), lambda: mlp(16)])
def test_blocks_meet_a_budget_that_whole_tensors_break(model, target):
    model, x = model(), normal(1, 202, 16, samples=4)
    whole = compiled(model, x, target=target, effort=0, verify=False)
    tiled = check(model, x, target=target, effort=0, ram=whole.report["ram_bytes"] * 2 // 3, db=20)
    assert tiled.report["verification"]["repairs"] == []
    same_bits(tiled, whole, x)


def test_a_block_that_is_joined_does_not_also_wait_for_a_later_layer():
    b = builder()

    def wide_inside(x):
        return convolved(b, convolved(b, x, 128, (1, 1)), 8, (1, 1))

    first = wide_inside(tensor(INT8, 1, 1, 64, 8))
    graph = graph_of(first, wide_inside(first))
    tiled = job(graph, U85).tiled(graph, 4096, 2048)
    blocks = [x for node in tiled.nodes() if node.op == "tosa.CONCAT" for x in node.inputs]
    assert len(blocks) == 8 and all(len(tiled.users()[x]) == 1 for x in blocks)


def test_the_placement_that_is_foreseen_is_velas():
    build = compiled(attention(32, 2), normal(1, 700, 32, samples=4), verify=False, **CACHED)
    (partition,), board = (
        build.report["partitions"],
        VelaBoard.choose(parse(U85), Options(memory_mode=CACHED["memory_mode"])),
    )
    lifetimes = fragmentation.lifetimes(build.files[partition["tosa"]], board, partition["vela_flags"])
    assert fragmentation.first_placement(lifetimes) == build.report["driver"]["fast_memory_bytes"] > 0


def test_tensors_that_fit_by_size_may_not_fit_by_place():
    assert fragmentation.first_placement(np.array([[0, 1, 32], [2, 3, 32]])) == 32
    assert fragmentation.first_placement(np.array([[0, 2, 16], [1, 3, 16], [1, 1, 16], [3, 3, 32]])) == 64


def products(build):
    return sum(layer["macs"] for layer in build.report["layers"] if "attention" in layer["op"])


@pytest.mark.parametrize(("target", "tokens"), [(U55, 100), (U85, 400)])
def test_blocks_that_a_mask_removes_are_skipped(target, tokens):
    x, near = normal(1, tokens, 16, samples=4), (torch.arange(tokens) - torch.arange(tokens)[:, None]).abs() < 9
    masks = {}, {"is_causal": True}, {"attn_mask": near}
    full, causal, window = (
        products(check(attention(16, 1, **mask), x, target=target, effort=0, db=25)) for mask in masks
    )
    assert window < causal < 0.8 * full


def test_a_graph_that_is_written_in_pieces_is_the_same_to_vela_and_the_reference_model(monkeypatch):
    model, x = attention(16, 2), normal(1, 12, 16)
    whole = compiled(model, x, target=U85, effort=0)
    monkeypatch.setattr("armpipe.tosa.writer._NODES_IN_A_PIECE", 7)
    pieces = check(model, x, target=U85, effort=0, db=20)
    tosa, stream = (whole.report["partitions"][0][kind] for kind in ("tosa", "stream"))
    assert pieces.files[tosa] != whole.files[tosa] and pieces.files[stream] == whole.files[stream]
    np.testing.assert_array_equal(pieces.run(x[:1], reference=True)[0], whole.run(x[:1])[0])

"""The three plugins that others copy, in every type and on every kind of target."""

import contextlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from armpipe.api import SupportCheck
from armpipe.extension import registry
from armpipe.passes.legalise.finishing import finish
from armpipe.tosa import reference
from armpipe_plugins.backends.ethos_u.executor import StreamError, run_archive
from armpipe_plugins.backends.ethos_u.vela.process import VelaError
from armpipe_plugins.backends.tosa_files import legacy
from graphs import (
    INT8,
    INT32,
    builder,
    context,
    convolved,
    graph_of,
    parse,
    samples,
    stream_is_right,
    tensor,
    through_vela,
    written,
)
from helpers import FP, INT, MANY, NPUS, U55, U65, U85, Function, check, compiled, normal

EXACT = 140  # dB
BI, MI = "TOSA-0.80+BI", "TOSA-0.80+MI"
FLOAT_TYPES = [
    (target, dtype) for target in (f"{FP}+bf16", MI) for dtype in (torch.float32, torch.float16, torch.bfloat16)
]


def every_type(*integer_targets):
    types = (torch.float32, torch.int32, torch.int16, torch.int8, torch.bool)
    cases = [*FLOAT_TYPES, (FP, torch.int32), *((target, dtype) for target in integer_targets for dtype in types)]
    return pytest.mark.parametrize(("target", "dtype"), cases, ids=str)


def values(dtype, *shape):
    x = normal(*shape, samples=8)
    return x > 0 if dtype is torch.bool else (x if dtype.is_floating_point else (x * 40).clamp(-127, 127)).to(dtype)


def indices(limit, *shape):
    return torch.randint(limit, (8, *shape))


def agree(model, *columns, target, **options):
    return check(model, *columns, target=target, db=None if parse(target).quantised else EXACT, **options)


def operators(model, *columns):
    """The nodes of the emitted file, by operator."""
    build = compiled(model, *columns, target=MI)
    graph, _ = legacy.read(build.files[build.report["partitions"][0]["tosa"]])
    return [node for node in graph.nodes() if not node.is_constant]


@every_type(INT, BI, U85)
def test_gather(target, dtype):
    def gathers(x, index):
        ranks = x[0, 0].gather(1, index[0, 0]), x[0].gather(1, index[0]), x[0, 0, 0].gather(0, index[0, 0, 0])
        return *ranks, *(x.gather(dim, index) for dim in (0, 2, -1))

    agree(gathers, values(dtype, 3, 4, 5, 6), indices(3, 2, 4, 3, 5), target=target)


@pytest.mark.parametrize("spread", [lambda index: index.expand(2, 3, 7), lambda index: index.repeat(1, 1, 7)])
def test_an_index_repeated_over_the_channels_is_one_direct_gather(spread):
    def rows(x, index):
        return x.gather(1, spread(index))

    columns = values(torch.float32, 2, 5, 7), indices(5, 2, 3, 1)
    agree(rows, *columns, target=FP)
    (gather,) = (node for node in operators(rows, *columns) if node.op != "tosa.RESHAPE")
    assert (gather.op, [x.shape for x in gather.inputs]) == ("tosa.GATHER", [(2, 5, 7), (2, 3)])


@pytest.mark.parametrize("target", [U55, U65])
def test_the_small_npus_gather_by_constant_indices_or_among_few(target):
    x, index = values(torch.float32, 4, 9), indices(9, 4, 6)
    fixed = index[0].clone()
    agree(lambda x: x.gather(1, fixed), x, target=target)
    agree(lambda x, index: x.gather(1, index), x, index, target=target)
    x = values(torch.float32, 4, MANY)
    report = check(lambda x, index: x.gather(1, index), x, index, target=target, whole=False, db=EXACT).report
    assert report["partitions"] == []
    assert "computed at run time" in report["cpu_layers"][0]["reason"]


@pytest.mark.parametrize(("dtype", "remedy"), [(torch.bfloat16, f"{FP}+bf16"), (torch.int8, f"{INT}+FP")])
def test_gather_is_declined_where_its_type_is_missing(dtype, remedy):
    columns = values(dtype, 4, 9), indices(9, 4, 6)
    report = agree(lambda x, index: x.gather(1, index), *columns, target=FP, whole=False).report
    assert remedy in report["cpu_layers"][0]["reason"]


@every_type(INT, BI, *NPUS)
def test_pad(target, dtype):
    def pads(x):
        constant = F.pad(x, (1, 2)), F.pad(x, (0, 1, 2, 0, 1, 1, 1, 0), value=1), F.pad(x, (-1, 2, 1, -2))
        modes = ["circular"] if dtype is torch.bool else ["reflect", "replicate", "circular"]
        return *constant, *(F.pad(x, pad, mode) for mode in modes for pad in ((2, 1, 0, 3), (-1, 2, 1, -1)))

    agree(pads, values(dtype, 1, 2, 4, 5), target=target)


@pytest.mark.parametrize("target", [f"{INT}+int16", *NPUS])
def test_pad_in_16_bits(target):
    def pads(x):
        return F.pad(x, (1, 2)), F.pad(x, (0, 1, 2, 0), value=-20.0), F.pad(x, (2, 1, 0, 3), "reflect")

    build = check(pads, normal(1, 2, 4, 5), target=target, activations="int16", db=65)
    assert {port["dtype"] for port in build.report["outputs"]} == {"int16"}


@pytest.mark.parametrize("value", [-3.0, 2.5])
def test_a_pad_value_outside_the_inputs_range_survives_quantisation(value):
    x = torch.rand(8, 3, 4)
    build = check(lambda x: F.pad(x, (1, 0), value=value), x, target=U55)
    assert build.run((x[:1],))[0][0, :, 0] == pytest.approx(value, abs=build.report["outputs"][0]["scale"])


@pytest.mark.parametrize(("value", "pads"), [(0.0, 0), (1.0, 1)])
def test_zero_padding_folds_into_a_convolution(value, pads):
    model = Function(lambda conv, x: conv(F.pad(x, (0, 1, 2, 0), value=value)), nn.Conv2d(2, 3, 3, padding=1))
    check(model, normal(1, 2, 5, 5), target=U85)
    assert [node.op for node in operators(model, normal(1, 2, 5, 5))].count("tosa.PAD") == pads


@every_type(INT, BI, *NPUS)
def test_abs(target, dtype):
    x = values(dtype, 3, 50)
    agree(torch.abs, x.to(torch.uint8) if dtype is torch.bool else x, target=target)


LIMITED = {
    "aten.abs": (torch.abs, lambda b, x: b.op("ABS", x), {}),
    "aten.pad": (
        lambda x: F.pad(x, (1, 0)),
        lambda b, x: b.pad(x, [(0, 0)] * (x.rank - 1) + [(1, 0)]),
        {"pad": [0, 0]},
    ),
    "aten.gather": (
        lambda x: x.gather(0, torch.ones(x.shape, dtype=torch.long)),
        lambda b, x: b.take(x, 0, tensor(INT32, 1)),
        {"index": tensor(INT32, 1, 1)},
    ),
}


@pytest.mark.parametrize("op", LIMITED)
@pytest.mark.parametrize("target", NPUS)
def test_six_axes_compile_and_seven_are_declined_as_vela_would(op, target):
    function, in_tosa, _ = LIMITED[op]
    agree(function, values(torch.int32, *[2] * 6), target=target)
    report = agree(function, values(torch.int32, *[2] * 7), target=target, whole=False).report
    assert any("At most 6 axes" in layer["reason"] for layer in report["cpu_layers"])
    with pytest.raises(VelaError, match="rank"):
        through_vela(graph_of(in_tosa(builder(), tensor(INT32, *[2] * 7))), target)


@pytest.mark.parametrize("op", LIMITED)
@pytest.mark.parametrize(("rows", "fits"), [(16383, True), (16384, False)])
def test_the_size_limit_is_where_vela_loses_count_of_the_bytes(op, rows, fits):
    _, in_tosa, arguments = LIMITED[op]
    x = tensor(INT32, rows, 32768)
    (support,) = (each for each in registry.installed().find(SupportCheck, op, parse(U85)) if "GiB" in each.limit)
    assert (support.function(x=x, **arguments) is None) == fits
    ram_bytes = 0
    with contextlib.suppress(VelaError):
        ram_bytes = through_vela(graph_of(in_tosa(builder(), x)), U85).ram_bytes
    assert (ram_bytes >= x.size * 4) == fits


@pytest.mark.parametrize(
    ("lines", "count", "fits"), [(1, 65535, True), (1, 65536, False), (65535, 1, True), (65536, 1, False)]
)
def test_one_transfer_of_the_u85_has_16_bit_counts_and_more_are_split(lines, count, fits):
    x, index = values(torch.int8, lines, 5)[:2], indices(5, lines, count)[:2]
    graph = graph_of(builder().op("GATHER", tensor(INT8, lines, 5, 1), tensor(INT32, lines, count)))
    assert stream_is_right(graph, U85, [x[0].numpy(), index[0].int().numpy()]) == fits
    report = agree(lambda x, index: x.gather(1, index), x, index, target=U85, effort=0).report
    assert not report["verification"]["repairs"]


@pytest.mark.parametrize(("lines", "count"), [(1, 65537), (65537, 1)])
def test_a_long_scatter_is_split_too(lines, count):
    graph = graph_of(
        builder().op(
            "SCATTER", tensor(INT8, lines, count + 1, 1), tensor(INT32, lines, count), tensor(INT8, lines, count, 1)
        )
    )
    x, _, updates = samples(graph)
    inputs = [x, np.tile(np.arange(count, 0, -1, np.int32), (lines, 1)), updates]
    assert not stream_is_right(graph, U85, inputs)
    split = finish(graph, context(U85))
    assert stream_is_right(split, U85, inputs)
    np.testing.assert_array_equal(*(reference.run(written(each), inputs) for each in (graph, split)))


@pytest.mark.parametrize(("last", "fits"), [(7, True), (8, False)])
def test_an_index_past_the_axis_stops_the_u85(last, fits):
    b, x = builder(), tensor(INT8, 1, 8, 1)
    index = b.const([[0, last]], INT32)
    (support,) = (
        each for each in registry.installed().find(SupportCheck, "aten.gather", parse(U85)) if "DMA" in each.limit
    )
    assert (support.function(x=x, dim=1, index=index) is None) == fits
    with contextlib.nullcontext() if fits else pytest.raises(StreamError, match="index"):
        run_archive(through_vela(graph_of(b.op("GATHER", x, index)), U85).archive, [np.zeros((1, 8), np.int8)])


@pytest.mark.parametrize(("rows", "fits"), [(127, True), (128, False)])
def test_a_convolution_adds_up_to_127_zeros_by_itself(rows, fits):
    graph = graph_of(convolved(builder(), tensor(INT8, 1, 4, 4, 2), 2, (130, 1), pad=[(rows, rows), (0, 0)]))
    assert stream_is_right(graph, U85) == fits
    model = Function(lambda conv, x: conv(F.pad(x, (0, 0, rows, rows))), nn.Conv2d(2, 2, (130, 1)))
    assert not agree(model, normal(1, 2, 4, 4), target=U85, effort=0).report["verification"]["repairs"]


def test_a_constant_border_takes_its_size_in_flash_and_few_commands():
    report = agree(lambda x: F.pad(x, (0, 15), value=1.0), normal(500, 2, 4, 2), target=U85, effort=0).report
    assert 0 < report["flash_bytes"] - 500 * 2 * 4 * 15 < 1000


@pytest.mark.parametrize(("cells", "passes"), [(65536, 1), (65537, 2)])
def test_abs_is_split_past_the_longest_axis(cells, passes):
    graph = graph_of(builder().op("ABS", tensor(INT32, cells)))
    assert stream_is_right(graph, U85) and len(through_vela(graph, U85).operations) == passes

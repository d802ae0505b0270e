"""Each limit of the NPUs, held against Vela from both sides."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from armpipe.errors import Rejected
from armpipe.passes.legalise.finishing import finish
from armpipe.tosa import reference
from armpipe_plugins.backends.ethos_u.tune import search
from armpipe_plugins.backends.ethos_u.vela.process import VelaError
from graphs import (
    BOOL,
    INT8,
    INT16,
    INT32,
    builder,
    context,
    convolved,
    graph_of,
    job,
    samples,
    stream_is_right,
    tensor,
    through_vela,
    written,
)
from helpers import NPUS, U55, U65, U85, Function, check, normal

b = builder()
RANDOM = np.random.default_rng(0)


def pair(dtype):
    return tensor(dtype, 4, 50), tensor(dtype, 1, 50)


def gather(dtype, shape, index):
    return b.gather(tensor(dtype, *shape), b.const(index, INT32))


def shift(name, dtype, **attrs):
    return b.op(name, tensor(dtype, 9, 8), b.const([range(8)], dtype), **attrs)


def masked(dtype, fill, mask=None):
    return b.select(mask or b.const(np.tri(8), BOOL), tensor(dtype, 2, 8, 8), b.const(fill, dtype))


def divided(divisor):
    return b.elementwise("INTDIV", tensor(INT32, 2000), divisor)


def exactly_the_same(graph, target):
    """Finish a graph for a target, hold its results against the original's, and give what Vela makes of it."""
    finished, inputs = finish(graph, context(target)), samples(graph)
    reference.validate(written(finished), ["INT", "int16"])
    for want, got in zip(*(reference.run(written(form), inputs) for form in (graph, finished)), strict=True):
        np.testing.assert_array_equal(got, want)
    return through_vela(finished, target)


U55_LACKS = {
    "gather of a few runs": lambda: gather(INT8, (2, 9, 3), [[4, 5, 0, 8]] * 2),
    "gather, shuffled": lambda: gather(INT8, (3, 40, 2), [RANDOM.permutation(40)] * 3),
    "gather, shuffled int16": lambda: gather(INT16, (3, 40, 1), [RANDOM.permutation(40)] * 3),
    "gather, strided": lambda: gather(INT8, (1, 40, 2), [range(1, 40, 3)]),
    "gather, repeating": lambda: gather(INT8, (1, 12, 2), [np.arange(12).repeat(3)]),
    "gather by batch": lambda: gather(INT8, (40, 30, 1), RANDOM.integers(0, 30, (40, 20))),
    "gather of int32": lambda: gather(INT32, (3, 9, 2), RANDOM.integers(0, 9, (3, 7))),
    "scatter": lambda: b.op("SCATTER", tensor(INT8, 2, 5, 3), b.const([[4, 0], [1, 2]], INT32), tensor(INT8, 2, 2, 3)),
    "reversed channels": lambda: b.reverse(tensor(INT8, 1, 3, 4, 5), 3),
    "reversed int32 vector": lambda: b.reverse(tensor(INT32, 7), 0),
    "int32 maximum": lambda: b.reduce("MAX", tensor(INT32, 3, 11, 5), 1),
    "int32 minimum": lambda: b.reduce("MIN", tensor(INT32, 13, 2), 0),
    "argmax of 128": lambda: b.op("ARGMAX", tensor(INT8, 5, 128), axis=1),
    "argmax of int16": lambda: b.op("ARGMAX", tensor(INT16, 3, 10, 4), axis=1),
    "argmax of an inner axis": lambda: b.op("ARGMAX", tensor(INT8, 2, 10, 4, 3), axis=1),
    "and": lambda: b.op("BITWISE_AND", *pair(INT32)),
    "and with a mask": lambda: b.elementwise("BITWISE_AND", tensor(INT32, 99), 0xFF),
    "or": lambda: b.op("BITWISE_OR", *pair(INT8)),
    "xor": lambda: b.op("BITWISE_XOR", *pair(INT16)),
    "not": lambda: b.op("BITWISE_NOT", tensor(INT32, 99)),
    "narrow left shift": lambda: shift("LOGICAL_LEFT_SHIFT", INT8),
    "narrow right shift": lambda: shift("ARITHMETIC_RIGHT_SHIFT", INT16, round=False),
    "division": lambda: b.concat(map(divided, (1, 2, 3, -7, 1000, 2**30 + 1, 2**31 - 1)), 0),
    "long transpose": lambda: b.transpose(tensor(INT8, 2, 65537), (1, 0)),
    "long int32 transpose": lambda: b.transpose(tensor(INT32, 2, 2, 16385), (1, 0, 2)),
    "long sum": lambda: b.reduce("SUM", b.cast(tensor(INT8, 65537, 2), INT32), 0),
    "depthwise stride of 4": lambda: convolved(b, tensor(INT8, 1, 19, 23, 4), 4, (3, 3), True, stride=(4, 5)),
    "greater": lambda: b.greater(*pair(INT32)),
    "greater or equal": lambda: b.greater_equal(*pair(INT16)),
    "equal": lambda: b.equal(tensor(INT32, 99), -1),
    "logic": lambda: b.op("LOGICAL_XOR", b.op("LOGICAL_AND", *pair(BOOL)), b.op("LOGICAL_OR", *pair(BOOL))),
    "negated truth": lambda: b.logical_not(b.cast(tensor(INT32, 99), BOOL)),
    "select": lambda: b.select(tensor(BOOL, 4, 1), *pair(INT16)),
    "select of int32": lambda: b.select(tensor(BOOL, 4, 1), *pair(INT32)),
    "select of constants": lambda: b.select(tensor(BOOL, 9), b.const(3, INT8), b.const(-9, INT8)),
    "mask": lambda: masked(INT8, 7),
    "mask to the top": lambda: masked(INT16, 32767, tensor(BOOL, 8)),
}


@pytest.mark.parametrize("case", U55_LACKS)
def test_what_the_u55_lacks_is_rewritten_exactly(case):
    graph = graph_of(U55_LACKS[case]())
    with pytest.raises(VelaError):
        through_vela(graph, U55)
    exactly_the_same(graph, U55)


@pytest.mark.parametrize("bits", [b.const([range(32)], INT32), b.clamp(tensor(INT32, 50, 32), 0, 31)], ids=str)
def test_the_u55_gets_only_shifts_that_round(bits):
    """Asked for one that rounds down, Vela silently sets this NPU to round to nearest."""
    x = b.concat([tensor(INT32, 48, 32), b.const(np.repeat(INT32.limits, 32).reshape(2, 32), INT32)], 0)
    graph = graph_of(b.op("ARITHMETIC_RIGHT_SHIFT", x, bits, round=False))
    exactly_the_same(graph, U55)
    assert all(node.attrs.get("round", True) for node in finish(graph, context(U55)).nodes())


@pytest.mark.parametrize("dtype", [INT8, INT16])
def test_a_tensor_that_is_read_in_two_shapes_does_not_crash_vela(dtype):
    x, y = tensor(dtype, 4, 2, 6, 7), tensor(dtype, 1, 2, 3, 4, 5)
    both_broadcast = b.add(b.rescale(b.reshape(y, (1, 120)), INT32), b.rescale(tensor(dtype, 2, 1), INT32))
    exactly_the_same(graph_of(b.reshape(x, (1, *x.shape)), b.reduce("MIN", x, 2), y, both_broadcast), U55)


def test_no_transpose_lies_between_two_activations_on_the_u85():
    """Vela would fuse both into one operation, which has room for one."""

    def table(x):
        entries = np.sort(RANDOM.integers(*x.dtype.limits, 256 if x.dtype is INT8 else 513))
        looked_up = b.op("TABLE", x, table=tuple(entries.tolist()))
        return looked_up if x.dtype is INT8 else b.rescale(looked_up, INT16, 1 / 128)

    def clamp(x):
        return b.op("CLAMP", x, low=int(RANDOM.integers(-99, 0)), high=99)

    pairs = [(table, table, INT8), (clamp, table, INT8), (clamp, clamp, INT8), (table, table, INT16)]
    graph = graph_of(*(g(b.transpose(f(tensor(dtype, 1, 2, 3, 9)), (0, 3, 1, 2))) for f, g, dtype in pairs))
    exactly_the_same(graph, U85)
    assert {node.op for node in finish(graph, context(U85)).outputs} == {"tosa.TRANSPOSE"}


U55_HAS = {
    "argmax of 127": lambda: b.op("ARGMAX", tensor(INT8, 5, 127), axis=1),
    "reversed rows": lambda: b.reverse(tensor(INT8, 1, 3, 4, 5), 1),
    "int16 maximum": lambda: b.reduce("MAX", tensor(INT16, 3, 11), 1),
    "int32 left shift": lambda: shift("LOGICAL_LEFT_SHIFT", INT32),
    "longest transpose": lambda: b.transpose(tensor(INT8, 2, 65536), (1, 0)),
    "longest int32 transpose": lambda: b.transpose(tensor(INT32, 2, 2, 16384), (1, 0, 2)),
    "depthwise stride of 3": lambda: convolved(b, tensor(INT8, 1, 18, 18, 4), 4, (3, 3), True, stride=(3, 3)),
    "padded average of 8": lambda: b.pool("AVG", tensor(INT8, 1, 9, 9, 4), (8, 8), (1, 1), [(3, 3)] * 2),
    "deepest convolution": lambda: convolved(b, tensor(INT8, 1, 1, 1, 65536), 1, (1, 1)),
}


@pytest.mark.parametrize("case", U55_HAS)
def test_what_the_u55_has_is_left_alone(case):
    graph = graph_of(U55_HAS[case]())
    assert [node.op for node in finish(graph, context(U55)).nodes()] == [node.op for node in graph.nodes()]
    through_vela(graph, U55)


ONLY_THE_U85_HAS = {
    "computed at run time": lambda: b.gather(tensor(INT8, 1, 1025, 4), tensor(INT32, 1, 3)),
    "look up an index": lambda: b.op("SCATTER", tensor(INT8, 1, 5, 3), tensor(INT32, 1, 2), tensor(INT8, 1, 2, 3)),
    "separate copies": lambda: gather(INT32, (1, 4097, 1), [range(4096, -1, -1)]),
    "one constant": lambda: b.op("INTDIV", *pair(INT32)),
    "logical right shift": lambda: shift("LOGICAL_RIGHT_SHIFT", INT32),
}


@pytest.mark.parametrize("reason", ONLY_THE_U85_HAS)
@pytest.mark.parametrize("target", [U55, U65])
def test_what_cannot_be_rewritten_is_declined_with_a_reason(reason, target):
    graph = graph_of(ONLY_THE_U85_HAS[reason]())
    with pytest.raises(VelaError):
        through_vela(graph, target)
    with pytest.raises(Rejected, match=reason):
        finish(graph, context(target))
    through_vela(finish(graph, context(U85)), U85)


@pytest.mark.parametrize("target", NPUS)
def test_tensors_stop_below_2_gib(target):
    inside, outside = (graph_of(b.pad(tensor(INT8, 32768, width), [(0, 0), (0, 1)])) for width in (16384, 65535))
    assert through_vela(finish(inside, context(target)), target).ram_bytes >= inside.outputs[0].size
    with pytest.raises(Rejected, match="2 GiB"):
        finish(outside, context(target))


def dilated(dtype, shape, kernel, gaps, depthwise=False):
    pad = [(gap * (size - 1), 1 * (size > 1)) for gap, size in zip(gaps, kernel, strict=True)]
    return convolved(b, tensor(dtype, *shape), shape[-1], kernel, depthwise, dilation=gaps, pad=pad)


SLOW_IN_VELA = {
    "dilated": lambda: dilated(INT8, (1, 17, 19, 8), (3, 3), (6, 6)),
    "dilated rows": lambda: dilated(INT16, (2, 37, 19, 8), (3, 2), (12, 2)),
    "dilated depthwise": lambda: dilated(INT8, (1, 37, 39, 8), (3, 3), (4, 5), True),
    "dilated in 1-D": lambda: dilated(INT8, (1, 1, 200, 8), (1, 3), (1, 16)),
    "tiled": lambda: b.tile(tensor(INT8, 3, 1, 8), (1, 203, 1)),
}


PRICED = [(case, U85) for case in ("dilated", "dilated depthwise")]


@pytest.mark.parametrize(("case", "target"), PRICED)
def test_a_dilation_is_regrouped_only_where_that_is_cheaper(case, target):
    graph = finish(graph_of(SLOW_IN_VELA[case]()), context(target))
    first, tuned = (search.tune(job(graph, target, effort=x, memory_mode="Dedicated_Sram_384KB")) for x in (0, 1))
    assert len(tuned.graph.nodes()) > len(first.graph.nodes()) and tuned.estimate.cycles < first.estimate.cycles
    assert search.tune(job(graph, target)).estimate.cycles <= through_vela(graph, target).cycles
    inputs = samples(graph)
    np.testing.assert_array_equal(*(reference.run(each.files["tosa"], inputs)[0] for each in (first, tuned)))
    assert stream_is_right(graph, target)


@pytest.mark.parametrize(("case", "target"), [(x, y) for x in SLOW_IN_VELA for y in NPUS if (x, y) not in PRICED])
def test_what_vela_would_shatter_is_rewritten_exactly_and_is_cheaper(case, target):
    graph = graph_of(SLOW_IN_VELA[case]())
    assert exactly_the_same(graph, target).cycles < through_vela(graph, target).cycles


@pytest.mark.parametrize("dtype", [INT8, INT16])
def test_a_constant_attention_mask_is_one_pass_on_the_u55(dtype):
    graph = graph_of(b.reshape(masked(dtype, dtype.limits[0]), (2, 8, 8)))
    assert len(exactly_the_same(graph, U55).operations) == 1


@pytest.mark.parametrize(("count", "cycles"), [(102400, 30000), (65537, 200000)])  # The second is a prime.
def test_a_long_sum_is_taken_in_rows(count, cycles):
    graph = graph_of(b.rescale(b.reduce("SUM", b.rescale(tensor(INT8, 1, count), INT32, input_zp=3), 1), INT16, 0.01))
    assert exactly_the_same(graph, U55).cycles < cycles


def test_padding_past_the_registers_is_made_explicit():
    graph = graph_of(convolved(b, tensor(INT8, 1, 1, 9, 2), 2, (1, 3), pad=[(0, 0), (128, 0)]))
    assert "tosa.PAD" in [node.op for node in finish(graph, context(U55)).nodes()]
    exactly_the_same(graph, U55)


@pytest.mark.parametrize("target", NPUS)
def test_resizes(target):
    def resizes(x):
        nearest = [F.interpolate(x, scale_factor=factor) for factor in (2, 3, 4, 0.5, 1.6, (2, 4))]
        bilinear = [F.interpolate(x, scale_factor=factor, mode="bilinear") for factor in (2, 3, 0.5, 1.5, 1.7)]
        return *nearest, *bilinear, F.interpolate(x, (13, 9), mode="bilinear", align_corners=True)

    check(resizes, normal(2, 3, 6, 10), target=target)


@pytest.mark.parametrize("target", NPUS)
def test_long_strides_and_wide_windows(target):
    def windows(few, many, x):
        maxima = [F.max_pool2d(x, *window) for window in ((4, 4), (3, 5), (5, 4, 2), ((1, 4), (1, 4)))]
        averages = [F.avg_pool2d(x, *window, count_include_pad=False) for window in ((4, 4), (6, 4, 1), (9, 1, 4))]
        return *maxima, *averages, few(x[:, :4]), many(x)

    layers = nn.Conv2d(4, 8, 5, 4, 2, groups=4), nn.Conv2d(40, 40, 4, 4, groups=40)
    check(Function(windows, *layers), torch.rand(8, 1, 40, 16, 20), target=target)


def test_kernels_past_velas_stated_limits_are_split_on_the_u55():
    def windows(tall, each, large, dilated, x, y):
        pools = F.max_pool2d(x, (257, 2), 1), F.avg_pool2d(x, (258, 3), (2, 1))
        return tall(x), each(x), large(y), dilated(y.flatten(2)), *pools

    tall, each = nn.Conv2d(2, 3, (65, 2), (2, 1), (3, 1)), nn.Conv2d(2, 2, (40, 1), dilation=2, groups=2)
    model = Function(windows, tall, each, nn.Conv2d(1, 2, (60, 70), padding=1), nn.Conv1d(1, 2, 65, dilation=3))
    check(model, torch.rand(8, 1, 2, 270, 4), torch.rand(8, 1, 1, 61, 72), target=U55, db=25, effort=0)


@pytest.mark.parametrize(("kernel", "depth", "reason"), [((65, 1), 1, "cells high"), ((3, 1), 65536, "accumulator")])
def test_a_kernel_that_vela_would_silently_take_is_declined(kernel, depth, reason):
    graph = graph_of(convolved(b, tensor(INT8, 1, *kernel, depth), 1, kernel))
    through_vela(graph, U55)
    with pytest.raises(Rejected, match=reason):
        finish(graph, context(U55))


@pytest.mark.parametrize("target", NPUS)
def test_volumes_and_deep_layers(target):
    def layers(volume, deep, x, y):
        return volume(x), deep(y)

    model = Function(layers, nn.Conv3d(2, 4, 3, (2, 1, 2), 1, (2, 1, 1)), nn.Linear(65537, 4))
    check(model, normal(2, 2, 7, 6, 6), normal(1, 65537), target=target, db=25)


@pytest.mark.parametrize("target", NPUS)
def test_tensors_of_more_axes_than_tosa_has(target):
    def shuffled(x):
        x = x.reshape((2,) * 8).permute(7, 5, 3, 1, 6, 4, 2, 0)
        return torch.cat([x, x[:, :, :1] * x], 4).sum(3, keepdim=True).flatten()

    check(shuffled, normal(256), target=target, db=25)

"""An index out of range, or int64 arithmetic that would leave int32, is an error in Python and in the C."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import armpipe
from helpers import MANY, U55, U85, Function, compiled, expected, normal
from piped import firmware

BAD_INDEX, BAD_INPUT = -3, -6


def lookup(index, rows=50):
    return Function(lambda table, *x: table(index(*x)), nn.Embedding(rows, 8))


def by_column():
    return Function(lambda a, b, x: a(x[:, 0]) + b(x[:, 1]), nn.Embedding(5, 8), nn.Embedding(40, 8))


def table_of(use):
    values = torch.randn(6, 7)
    return lambda *x: use(values, *x)


# A model; the shape of each integer input; values that PyTorch takes, to the edge; and some that it does not.
INDICES = {
    "embedding": (lambda: lookup(lambda x: x), [(3,)], [[0], [49]], [[50], [-1]]),
    "offset": (lambda: lookup(lambda x: 2 * x + torch.arange(3)), [(1,)], [[0], [23]], [[24], [-1]]),
    "columns": (by_column, [(2, 2)], [[[0, 0]], [[4, 39]]], [[[5, 0]], [[0, 40]]]),
    "two inputs": (lambda: lookup(lambda i, j: i * 10 - j), [(2,)] * 2, [[1, 10], [5, 1]], [[5, 0], [0, 1]]),
    "padding": (lambda: lookup(lambda x: torch.where(x == -100, 0, x)), [(3,)], [[-100], [49]], [[-99], [50]]),
    "running sum": (lambda: lookup(lambda x: torch.cat([x, x // 2]).cumsum(0)), [(2,)], [[0], [16]], [[17], [-1]]),
    "two axes": (lambda: table_of(lambda t, i, j: t[i, j]), [(2,)] * 2, [[-6, -7], [5, 6]], [[0, 7], [-7, 0]]),
    "one-hot": (lambda: lambda x: functional.one_hot(x, 6).float(), [(3,)], [[0], [5]], [[6], [-1]]),
}


def samples(shapes, rows):
    return [torch.stack([torch.tensor(row[at]).expand(shape) for row in rows]) for at, shape in enumerate(shapes)]


def assert_refused(build, c, columns, status):
    for sample in zip(*columns, strict=True):
        one = [x[None].numpy() for x in sample]
        with pytest.raises(armpipe.ArmpipeError, match="must be from"):
            build.run(one)
        jobs = c.jobs
        assert (c.run(one), c.jobs) == (status, jobs)


@pytest.mark.parametrize(("name", "target"), [*((name, U55) for name in INDICES), ("embedding", U85)])
def test_just_the_indices_that_pytorch_refuses_are_refused(name, target):
    make, shapes, good, bad = INDICES[name]
    model, good, bad = make(), samples(shapes, good), samples(shapes, bad)
    for sample in zip(*bad, strict=True):
        with pytest.raises((IndexError, RuntimeError)):
            model(*sample)
    build = compiled(model, *(x.repeat_interleave(4, 0).roll(2, 0) for x in good), target=target, effort=0, min_sqnr=0)
    with firmware(build) as c:
        for results in (build.run(good), c.run([x.numpy() for x in good])):
            np.testing.assert_allclose(results[0], expected(model, *good)[0], atol=0.1)
        assert_refused(build, c, bad, BAD_INDEX)
        assert c.selftest() == 0


class Cache(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how = how
        self.register_buffer("rows", torch.zeros(8, 4))
        self.register_buffer("at", torch.zeros(1).long())

    def forward(self, x, position):
        if self.how == "counter":
            self.rows.index_copy_(0, self.at + position * 0, x)
            self.at += 1
        elif self.how == "item":
            self.rows.narrow(0, position.item(), 1).copy_(x)
        else:
            self.rows[position] = x
        return self.rows.sum(0)


@pytest.mark.parametrize(
    ("how", "target"), [("input", U55), ("input", U85), ("input", "cortex-m55"), ("counter", U55), ("item", U55)]
)
def test_a_write_past_a_full_cache_is_refused(how, target):
    columns = normal(1, 4, samples=9), torch.arange(9)[:, None]
    build = compiled(Cache(how), *(x[:8] for x in columns), target=target, effort=0, min_sqnr=0)
    with pytest.raises(armpipe.ArmpipeError, match="to 7, not 8"):
        build.run(columns)
    with firmware(build) as c:
        (sums,) = c.run([x[:8].numpy() for x in columns])
        np.testing.assert_allclose(sums[-1], columns[0][:8].sum((0, 1)), atol=0.2)
        assert c.run([x[8:].numpy() for x in columns]) == BAD_INDEX


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda x: x * 1000, [[2_147_483], [-2_147_483]], [[2_147_484], [-3_000_000]]),
        (lambda x, y: x * y - 5, [[2**30, 1], [46340, 46340]], [[46341, 46341], [-(2**31) + 4, 1]]),
        (lambda x: x.sum(0, keepdim=True), [[2**29], [-(2**29)]], [[2**30], [-(2**30)]]),
        (lambda x: x.max(0, keepdim=True).values * 3 + (x & 7), [[700_000_000], [-9]], [[800_000_000]]),
        (lambda x: x**3 % 7, [[1290], [-1290]], [[1291], [-1291]]),
    ],
)
def test_int64_arithmetic_is_right_or_refused(function, good, bad):
    shapes = [(3,)] * len(good[0])
    build = compiled(function, *(torch.randint(10, (8, 3)) for _ in shapes), target=U85, effort=0)
    good, bad = samples(shapes, good), samples(shapes, bad)
    with firmware(build) as c:
        for results in (build.run(good), c.run([x.numpy() for x in good])):
            np.testing.assert_array_equal(results[0], expected(function, *good)[0])
        assert_refused(build, c, bad, BAD_INPUT)


def test_the_header_and_the_interpreters_give_an_inputs_range():
    build = compiled(lookup(lambda x: x - 1, MANY), torch.randint(1, MANY, (8, 3)), target=U55, emit="c,tflite")
    assert "_MIN (1)\n" in (header := build.files["model.h"].decode()) and f"_MAX ({MANY})\n" in header
    assert f"from 1 to {MANY}" in build.report["requirements"]["tflite"]

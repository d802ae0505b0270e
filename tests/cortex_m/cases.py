"""Seeded graphs, with inputs for which TOSA defines the result, that reach every kernel and every form of loop."""

import itertools

import numpy as np

from armpipe.ir.dtypes import DType
from armpipe.ir.graph import CONST, INPUT, Graph, Node
from armpipe.tosa.operators import infer

BOOL, I4, I8, I16, I32, I48, F32 = map(DType, ("bool", "int4", "int8", "int16", "int32", "int48", "float32"))
SUMS = {I8: I32, I16: I48, F32: F32}


def op(name, *operands, **attrs):
    return Node(f"tosa.{name}", operands, *infer(f"tosa.{name}", operands, attrs), attrs)


def constant(values, dtype):
    values = np.asarray(values, dtype.numpy)
    return Node(CONST, (), values.shape, dtype, {"value": values})


class Maker:
    """Makes one graph's nodes, and keeps its inputs' values."""

    def __init__(self, seed=0):
        self.random, self.inputs = np.random.default_rng(seed), {}

    def values(self, dtype, shape, low=None, high=None):
        if dtype.is_float:
            return self.random.uniform(-3 if low is None else low, high or 3, shape).astype(np.float32)
        low, high = dtype.limits if low is None else (low, high)
        values = self.random.integers(low, high, shape, endpoint=True)
        return np.where(self.random.random(shape) < 0.1, self.random.choice([low, high], shape), values).astype(
            dtype.numpy
        )

    def given(self, values, dtype):
        node = Node(INPUT, (), np.shape(values), dtype)
        self.inputs[node] = np.asarray(values, dtype.numpy)
        return node

    def input(self, dtype, *shape, low=None, high=None):
        return self.given(self.values(dtype, shape, low, high), dtype)

    def constant(self, dtype, *shape, low=None, high=None):
        return constant(self.values(dtype, shape, low, high), dtype)

    def rescale(self, x, dtype, shift, per_channel=False, **attrs):
        """`shift` is for a multiplier of 31 bits."""
        count, bits = x.shape[-1] if per_channel else 1, 15 if x.dtype is I48 else 31
        multiplier = tuple(self.random.integers(1 << (bits - 1), 1 << bits, count).tolist())
        shifts = tuple((shift - 31 + bits + self.random.integers(0, 3 if per_channel else 1, count)).tolist())
        return op("RESCALE", x, dtype=dtype, multiplier=multiplier, shift=shifts, **attrs)

    def narrowed(self, sums, per_channel=True):
        """Sums as a layer leaves them."""
        if sums.dtype is F32:
            return op("CLAMP", sums, low=-1.5, high=float("inf"))
        if sums.dtype is I48:
            return self.rescale(sums, I16, 47 if sums.op == "tosa.MATMUL" else 40, per_channel)
        return op("CLAMP", self.rescale(sums, I8, 40, per_channel, output_zp=-7), low=-100, high=127)

    def convolution(self, name, x, weights, *, kind=None, computed=False, **attrs):
        make, rank = self.input if computed else self.constant, len(weights) - 2
        outputs = weights[2] * weights[3] if name == "DEPTHWISE_CONV2D" else weights[0]
        kind = kind or (F32 if x.dtype is F32 else I8)
        steps = {} if "out_pad" in attrs else {"pad": (0,) * 2 * rank, "dilation": (1,) * rank}
        attrs = {"stride": (1,) * rank, **steps, **({"input_zp": -19} if x.dtype is I8 else {}), **attrs}
        limits = {"low": -7, "high": 7} if kind is I4 else {}
        bias = self.constant(SUMS[x.dtype], outputs, **({} if kind is F32 else {"low": -9999, "high": 9999}))
        return op(name, x, make(kind, *weights, **limits), bias, **attrs)

    def case(self, *outputs):
        return Graph(list(self.inputs), list(outputs)), list(self.inputs.values())


def integers(m):
    x, y = m.input(I32, 3, 23, low=-(1 << 29), high=1 << 29), m.input(I32, 1, 23, low=-9999, high=9999)
    whole = m.input(I32, 3, 23)
    yield from (op(name, x, y) for name in ("ADD", "SUB", "MAXIMUM", "MINIMUM", "GREATER", "GREATER_EQUAL"))
    yield from (op("ABS", x), op("NEGATE", x), op("CLZ", y), op("CLZ", m.input(I32, 9, low=0, high=3)))
    yield from (op(name, y, y) for name in ("EQUAL", "GREATER", "MINIMUM"))
    doubled = m.input(I32, 5, low=-1, high=0)
    for _ in range(30):
        doubled = op("ADD", doubled, doubled)
    yield doubled
    yield op("INTDIV", x, m.given([[-1], [7], [-300]], I32))
    yield op("EQUAL", m.input(I32, 3, 1, low=0, high=2), m.input(I32, 1, 23, low=0, high=2))
    yield from (op("MUL", x if shift > 15 else y, y, shift=shift) for shift in (0, 1, 9, 16))
    yield from (op("MUL", whole, x, shift=shift) for shift in (31, 32, 33, 50))
    p, q = m.input(BOOL, 3, 23), m.input(BOOL, 3, 1)
    yield from (op("LOGICAL_NOT", p), *(op(f"LOGICAL_{name}", p, q) for name in ("AND", "OR", "XOR")))


def every_width(m):
    for dtype in (I8, I16, I32):
        x, y, by = m.input(dtype, 2, 19), m.input(dtype, 2, 19), m.input(dtype, 2, 19, low=0, high=dtype.bits - 1)
        yield from (op("BITWISE_NOT", x), *(op(f"BITWISE_{name}", x, y) for name in ("AND", "OR", "XOR")))
        yield from (op("ARITHMETIC_RIGHT_SHIFT", x, by, round=rounds) for rounds in (False, True))
        yield op("LOGICAL_RIGHT_SHIFT", x, by)
        yield op("BITWISE_OR", op("ARITHMETIC_RIGHT_SHIFT", op("LOGICAL_LEFT_SHIFT", x, by), by, round=False), by)
        yield op("SELECT", m.input(BOOL, 1, 19), x, m.constant(dtype, 1, 1))
        yield from (op("CAST", x, dtype=other) for other in (BOOL, I8, I16, I32) if other is not dtype)
        yield op("CAST", m.input(BOOL, 9), dtype=dtype)
    for dtype in (I8, I16):
        x = m.input(dtype, 3, 37)
        yield from (op("NEGATE", x), op("MUL", x, x), op("CLAMP", op("CLAMP", x, low=-90, high=9), low=20, high=50))
        yield op("CLAMP", x, low=-90, high=9)
        steps = m.values(I8, 256) if dtype is I8 else m.values(I16, 513, -16000, 16000)
        yield op("TABLE", x, table=tuple(steps.tolist()))


def rescales(m):
    for source, result, per_channel in itertools.product((I8, I16, I32), (I8, I16, I32), (False, True)):
        points = {"input_zp": 5 * (source is I8), "output_zp": -3 * (result is I8)}
        for shift in (30, 31, 32, 33) if result is I32 else (31 + source.bits - result.bits,):
            x = m.input(source, 5, 11, **({"low": -(1 << 29), "high": (1 << 29) - 1} if source is I32 else {}))
            yield m.rescale(x, result, shift, per_channel, **points)
    yield m.rescale(m.input(I8, 50), I8, 31, input_unsigned=True, input_zp=-128 + 256, output_zp=1)
    yield m.rescale(m.input(I16, 50), I16, 31, input_unsigned=True)
    for dtype, shift in ((I8, 32), (I8, 54), (I8, 55), (I16, 46), (I16, 47)):
        yield m.rescale(m.input(I32, 40), dtype, shift, output_zp=127 * (dtype is I8))
    halves = m.given(np.arange(-32, 32), I8)  # Ties show how a rescale rounds.
    yield from (
        op("RESCALE", halves, dtype=I32, multiplier=(3 << 29,), shift=(shift,)) for shift in (9, 30, 32, 33, 62)
    )
    yield from (op("RESCALE", halves, dtype=I16, multiplier=(1 << 30,), shift=(shift,)) for shift in (16, 30, 31, 33))
    twice = {"dtype": I8, "multiplier": (3 << 29,) * 8, "shift": tuple(range(29, 37)), "double_round": True}
    yield op("RESCALE", m.given(np.arange(-64, 64).reshape(16, 8), I32), **twice)
    yield op("RESCALE", halves, **twice | {"multiplier": (1 << 30,), "shift": (33,), "output_zp": 3})


def reductions(m):
    kinds = {"SUM": (I32,), "MAX": (I8, I16, I32), "MIN": (I8, I32), "ALL": (BOOL,), "ANY": (BOOL,)}
    for name, dtypes in kinds.items():
        for dtype in dtypes:
            x = m.input(dtype, 2, 5, 37, **({"low": -9999, "high": 9999} if name == "SUM" else {}))
            yield from (op(f"REDUCE_{name}", x, axes=(axis,)) for axis in (1, 2))
    x = m.input(I8, 3, 1, 21)
    yield op("REDUCE_SUM", op("MUL", x, m.input(I8, 1, 6, 21)), axes=(2,))
    yield op("REDUCE_SUM", op("MUL", m.input(I8, 3, 1), m.input(I8, 1, 9)), axes=(0,))
    yield from (op("REDUCE_MAX", x, axes=(1,)), op("REDUCE_MIN", op("TRANSPOSE", x, perms=(2, 1, 0)), axes=(0,)))
    yield from (op("ARGMAX", m.input(dtype, 3, 40, 2), axis=axis) for dtype in (I8, I16) for axis in (0, 1, 2))


def movement(m):
    for dtype in (BOOL, I8, I16, I32):
        x = m.input(dtype, 3, 5, 18)
        yield from (op("TRANSPOSE", x, perms=perms) for perms in ((1, 0, 2), (2, 0, 1)))
        yield from (op("REVERSE", x, axis=2), op("TILE", x, multiples=(2, 1, 2)), op("IDENTITY", x))
        yield op("RESHAPE", op("SLICE", op("REVERSE", x, axis=0), start=(1, 2, 3), size=(2, 3, 10)), shape=(6, 2, 5))
        yield op("PAD", x, padding=((1, 0), (0, 2), (3, 4)), value=1)
        yield op("CONCAT", x, m.constant(dtype, 3, 1, 18), x, axis=1)
    for dtype in (I8, I32):
        table, indices = m.input(dtype, 2, 7, 19), m.given([[6, 0, 3], [1, 2, 0]], I32)
        yield from (op("GATHER", table, indices), op("SCATTER", table, indices, m.input(dtype, 2, 3, 19)))
    x = m.input(I8, 4, 9)
    yield op("CONCAT", op("NEGATE", x), op("PAD", op("BITWISE_NOT", x), padding=((0, 0), (2, 1)), value=-5), axis=1)


def products(m):
    for (rows, depth, columns), dtype in itertools.product(((5, 37, 7), (1, 16, 9), (35, 1, 2), (2, 70, 1)), (I8, I16)):
        points = {"a_zp": -128, "b_zp": 31} if dtype is I8 else {}
        a, b = m.input(dtype, 2, rows, depth), m.input(dtype, 2, columns, depth)
        yield m.narrowed(op("MATMUL", a, op("TRANSPOSE", b, perms=(0, 2, 1)), **points), per_channel=False)
        yield m.narrowed(op("MATMUL", a, m.input(dtype, 2, depth, columns), **points))
    for rows, depth, columns in (*((2, depth, 3) for depth in (15, 17, 48, 64, 65, 96)), (5, 97, 7), (4, 128, 4)):
        yield op("MATMUL", m.input(I8, 1, rows, depth), m.input(I8, 1, depth, columns))
    yield op("MATMUL", op("REVERSE", m.input(I8, 1, 3, 100), axis=1), m.input(I8, 1, 100, 5))
    heads = [op("TRANSPOSE", m.input(I8, 6, 3, 20), perms=perms) for perms in ((1, 0, 2), (1, 2, 0))]
    yield op("MATMUL", *heads, b_zp=4)
    yield op("MATMUL", heads[1], m.constant(I8, 3, 6, 5), a_zp=4)
    shared = op("MATMUL", m.input(I16, 1, 3, 9), m.input(I16, 1, 9, 5))
    yield from (m.rescale(shared, I32, 36), m.rescale(shared, I8, 55, output_zp=3))


def convolutions(m, dtype):
    x = m.input(dtype, 2, 7, 6, 5)
    made = [
        m.convolution("CONV2D", x, (9, 1, 1, 5)),
        m.convolution("CONV2D", x, (6, 3, 3, 5), pad=(1, 1, 2, 1), stride=(2, 2)),
        m.convolution("CONV2D", x, (3, 2, 3, 5), pad=(4, 0, 1, 2), dilation=(3, 2), computed=True),
        m.convolution("CONV2D", m.input(dtype, 1, 1, 1, 45), (11, 1, 1, 45)),
        m.convolution("CONV3D", m.input(dtype, 2, 3, 4, 3, 2), (5, 2, 3, 1, 2), pad=(1, 0, 0, 1, 0, 0)),
        m.convolution("TRANSPOSE_CONV2D", x, (4, 3, 2, 5), out_pad=(-1, 1, 0, -1), stride=(2, 3)),
        m.convolution("TRANSPOSE_CONV2D", x, (2, 1, 1, 5), out_pad=(0, 0, 0, 0)),
        m.convolution("DEPTHWISE_CONV2D", x, (3, 2, 5, 3), pad=(1, 1, 0, 0), stride=(2, 1)),
        m.convolution("DEPTHWISE_CONV2D", m.input(dtype, 2, 5, 4, 19), (3, 3, 19, 1), pad=(1, 1, 1, 1)),
        m.convolution("DEPTHWISE_CONV2D", m.input(dtype, 1, 3, 9, 8), (2, 5, 8, 1), pad=(4, 0, 9, 9), dilation=(2, 2)),
        m.convolution("DEPTHWISE_CONV2D", x, (2, 3, 5, 1), pad=(5, 5, 6, 6), dilation=(3, 2)),
    ]
    yield from map(m.narrowed, made)
    if dtype is I8:
        yield from (
            m.convolution("CONV2D", x, (4, 2, 2, 5), kind=I4),
            m.convolution("CONV2D", x, (4, 1, 1, 5), input_zp=0),
        )


def windows(m, dtype):
    x, points = m.input(dtype, 2, 6, 5, 21), {"input_zp": 9, "output_zp": -40} if dtype is I8 else {}
    for kernel, stride, pad in (
        ((3, 3), (2, 2), (1, 0, 1, 1)),
        ((6, 5), (1, 1), (0,) * 4),
        ((1, 2), (1, 1), (0, 0, 1, 0)),
    ):
        yield op("MAX_POOL2D", x, kernel=kernel, stride=stride, pad=pad)
        yield op("AVG_POOL2D", x, kernel=kernel, stride=stride, pad=pad, **points)
    for mode in ("NEAREST", "BILINEAR"):
        y = op("RESIZE", m.input(dtype, 2, 3, 5, 3), scale=(4, 2, 3, 2), offset=(-1, 0), border=(1, 0), mode=mode)
        yield m.rescale(y, I16, 35) if y.dtype is I48 else y


def floats(m):
    x, y, positive = m.input(F32, 3, 7), m.input(F32, 1, 7), m.input(F32, 3, 7, low=0.1)
    yield from (op(name, x) for name in "ABS CEIL COS ERF EXP FLOOR NEGATE SIGMOID SIN TANH".split())  # noqa: SIM905
    yield from (*(op(name, positive) for name in ("LOG", "RECIPROCAL", "RSQRT")), op("POW", positive, y))
    yield from (op(name, x, y) for name in ("ADD", "SUB", "MUL", "EQUAL", "GREATER", "GREATER_EQUAL"))
    yield op("SELECT", op("GREATER", x, y), op("SUB", x, constant([[-1e-7]], F32)), constant([[-np.inf]], F32))
    yield from (op(f"REDUCE_{name}", x, axes=(axis,)) for name in ("SUM", "PRODUCT") for axis in (0, 1))
    yield from (op(name, x, x) for name in ("EQUAL", "GREATER", "MAXIMUM"))
    odd = m.given([[1, np.nan, 3, np.nan], [-np.inf, 2, np.inf, 0]], F32)
    yield from (op(name, odd, op("REVERSE", odd, axis=0)) for name in ("MAXIMUM", "MINIMUM"))
    yield from (op("REDUCE_MAX", odd, axes=(1,)), op("REDUCE_MIN", odd, axes=(0,)), op("ARGMAX", odd, axis=1))
    yield op("CLAMP", odd, low=-1.0, high=2.5)
    ties = m.given([0.5, 1.5, -2.5, 127.5, -40000, 3e9, -3e9], F32)
    for dtype in (I8, I16, I32):
        yield from (op("CAST", ties, dtype=dtype), op("CAST", m.input(dtype, 5), dtype=F32))
    yield op("MATMUL", m.input(F32, 2, 3, 9), m.input(F32, 2, 9, 5))
    yield op("PAD", op("TRANSPOSE", x, perms=(1, 0)), padding=((1, 1), (0, 1)), value=-0.25)


def ports(m):
    """Outputs that no loop of their own would write, and an input that nothing reads."""
    x, _, table = m.input(I8, 4, 6), m.input(I16, 3), m.constant(I16, 5)
    y = op("NEGATE", x)
    flat = op("RESHAPE", y, shape=(24,))
    yield from (x, table, flat, y, y, op("RESHAPE", x, shape=(2, 12)), op("SLICE", flat, start=(0,), size=(3,)))
    yield op("ADD", m.input(I32, low=0, high=9), constant(-(1 << 31), I32))


def tangles(m):
    """Random graphs in which views, fused formulas and stored tensors have several readers."""
    for _ in range(8):
        pool = [m.input(I32, *m.random.permutation([2, 5, 12]).tolist(), low=-99, high=99)]
        for _ in range(14):
            pool.append(_successor(m, pool[-min(int(m.random.geometric(0.7)), len(pool))], pool))
        yield from (pool[-1], pool[int(m.random.integers(len(pool)))])


def _successor(m, x, pool):
    axis, order = int(m.random.integers(3)), tuple(m.random.permutation(3).tolist())
    peers = [each for each in pool if all(size in (1, own) for size, own in zip(each.shape, x.shape, strict=True))]
    peer, cut = peers[int(m.random.integers(len(peers)))], tuple(int(size > 2) for size in x.shape)
    choices = [
        lambda: op("TRANSPOSE", x, perms=order),
        lambda: op("RESHAPE", x, shape=tuple(x.shape[i] for i in order)),
        lambda: op("REVERSE", x, axis=axis),
        lambda: op("SLICE", x, start=cut, size=tuple(size - less for size, less in zip(x.shape, cut, strict=True))),
        lambda: op("CONCAT", x, op("ABS", x), axis=axis),
        lambda: op("SUB", x, peer),
        lambda: op("MAXIMUM", peer, op("NEGATE", x)),
        lambda: op("ADD", x, op("REDUCE_MIN", op("BITWISE_XOR", x, peer), axes=(axis,))),
        lambda: m.rescale(x, I32, 31, per_channel=True),
        lambda: op("MATMUL", y := op("CAST", x, dtype=I8), op("TRANSPOSE", y, perms=(0, 2, 1)), a_zp=3),
    ]
    return choices[int(m.random.integers(len(choices)))]()


def all_cases():
    """By name: a graph with many outputs, and its inputs."""
    plain = (integers, every_width, rescales, reductions, movement, products, floats, ports, tangles)
    families = [(family,) for family in plain] + list(itertools.product((convolutions, windows), (I8, I16, F32)))
    cases = {}
    for seed, (family, *arguments) in enumerate(families):
        maker = Maker(seed)
        cases["-".join([family.__name__, *map(str, arguments)])] = maker.case(*family(maker, *arguments))
    return cases

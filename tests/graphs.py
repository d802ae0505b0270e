"""Hand-made integer TOSA graphs, for tests of what lies below the operators' plugins."""

import numpy as np

from armpipe import registry, targets
from armpipe.backend import vela
from armpipe.backend.artefact import emit
from armpipe.backend.board import Board
from armpipe.ir.dtypes import DType
from armpipe.ir.graph import INPUT, Graph, Node, Origin, walk
from armpipe.lower.rules import Editor
from armpipe.options import Options

BOOL, INT8, INT16, INT32, INT48 = DType.BOOL, DType.INT8, DType.INT16, DType.INT32, DType.INT48


def editor(target):
    return Editor(targets.parse(target), registry.installed())


def builder(target="TOSA-1.0+INT+FP+int16+int4+bf16"):
    return editor(target).builder(Origin("layer", "aten.layer"))


def tensor(dtype, *shape):
    return Node(INPUT, (), shape, dtype)


def graph_of(*outputs):
    return Graph([node for node in walk(outputs) if node.op == INPUT], list(outputs))


def written(graph, target="TOSA-1.0+INT"):
    ports = [f"in{i}" for i in range(len(graph.inputs))], [f"out{i}" for i in range(len(graph.outputs))]
    return emit(graph, ports, targets.parse(target)).tosa


def through_vela(graph, target):
    return vela.compile_tosa(written(graph, target), Board.choose(targets.parse(target), Options()))


def samples(graph):
    """One value for each input. Integers span their type, with many near zero and near its ends."""
    random, values = np.random.default_rng(0), []
    for node in graph.inputs:
        if node.dtype.is_float:
            values.append(random.normal(size=node.shape).astype(node.dtype.numpy))
            continue
        low, high = node.dtype.limits
        special = random.choice(np.clip([low + 1, -2, -1, 0, 1, 2, high], low, high), node.shape)
        anywhere = random.integers(low, high, node.shape, endpoint=True)
        values.append(np.where(random.random(node.shape) < 0.3, special, anywhere).astype(node.dtype.numpy))
    return values


def convolved(b, x, outputs, kernel, depthwise=False, **window):
    """A quantised convolution with random weights."""
    shape = (*kernel, x.shape[-1], 1) if depthwise else (outputs, *kernel, x.shape[-1])
    random = np.random.default_rng(0)
    weight = b.const(random.integers(-127, 128, shape), INT8)
    bias = b.const(random.integers(-999, 999, outputs), INT32 if x.dtype is INT8 else INT48)
    conv = b.conv(x, weight, bias, depthwise=depthwise, **window)
    conv = b.like(conv, input_zp=5) if x.dtype is INT8 else conv
    return b.rescale(conv, x.dtype, np.linspace(1, 2, outputs) / 200 / (weight.size / outputs) ** 0.5)

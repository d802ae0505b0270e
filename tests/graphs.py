"""Hand-made integer TOSA graphs, for tests of what lies below the operators' plugins."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np

from armpipe import ArmpipeError
from armpipe.artifact.job import PartitionJob
from armpipe.config.options import Options
from armpipe.config.progress import Progress
from armpipe.extension import registry
from armpipe.ir.dtypes import DType
from armpipe.ir.graph import INPUT, Graph, Node, Origin, walk
from armpipe.passes.legalise.finishing import _int16_joined_as_int32
from armpipe.passes.lower.context import PassContext
from armpipe.tosa import reference
from armpipe_plugins.backends.ethos_u.board import VelaBoard
from armpipe_plugins.backends.ethos_u.executor import run_archive
from armpipe_plugins.backends.ethos_u.tune import search
from armpipe_plugins.backends.ethos_u.vela import compiler as vela
from armpipe_plugins.backends.ethos_u.vela.source import Source

BOOL, INT8, INT16, INT32, INT48 = DType.BOOL, DType.INT8, DType.INT16, DType.INT32, DType.INT48


def parse(target):
    return registry.installed().target(target)


def context(target):
    """It leaves the shapes of rows alone, so that a test sees only what the target demands."""
    target = parse(target)
    return PassContext(
        replace(target, capabilities=replace(target.capabilities, copies_to_reshape=False)), registry.installed()
    )


def builder(target="TOSA-1.0+INT+FP+int16+int4+bf16"):
    return context(target).builder(Origin("layer", "aten.layer"))


def tensor(dtype, *shape):
    return Node(INPUT, (), shape, dtype)


def graph_of(*outputs):
    return Graph([node for node in walk(outputs) if node.op == INPUT], list(outputs))


def job(graph, target, **options):
    return PartitionJob(graph, parse(target), Options(**options), ((), ()), context(target), Progress())


def written(graph, target="TOSA-1.0+INT"):
    if parse(target).is_npu:
        return Source.of(graph, job(graph, target)).tosa
    graph = graph if parse(target).capabilities.joins_int16 else graph.map(_int16_joined_as_int32)
    return registry.installed().backend(parse(target)).compile(job(graph, target)).files["tosa"]


def through_vela(graph, target):
    return vela.compile_tosa(written(graph, target), VelaBoard.choose(parse(target), Options()))


def stream_is_right(graph, target, inputs=None):
    inputs = inputs or samples(graph)
    try:
        with patch.object(search, "separated", lambda *_: None):  # It would hide that a rule is missing.
            files = search.tune(job(graph, target, effort=0)).files
        actual = run_archive(files["stream"], [x[None] for x in inputs])
    except ArmpipeError:
        return False
    return [x.tobytes() for x in actual] == [x.tobytes() for x in reference.run(files["tosa"], inputs)]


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

"""What the tests share: compile a function, run it, and compare with PyTorch."""

import subprocess
import sys

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import armpipe
from armpipe.artifact.firmware import reading
from armpipe.build import backend_of
from armpipe.runtime.accuracy.sqnr import sqnr
from armpipe.tosa import reference

U55, U65, U85 = "ethos-u55-128", "ethos-u65-256", "ethos-u85-256"
FP, INT = "TOSA-1.0+FP", "TOSA-1.0+INT"
NPUS = [U55, U85]
MANY = 1025  # Rows that a U55 leaves to the CPU to look up.


class Function(torch.nn.Module):
    """`function(*layers, *inputs)` as a model."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, torch.nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


def normal(*shape, samples=32):
    """Samples of one input, stacked on a new first axis."""
    return torch.randn(samples, *shape)


def as_array(tensor):
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).detach().numpy()


def as_module(model):
    return (model if isinstance(model, torch.nn.Module) else Function(model)).eval()


def compiled(model, *columns, target, **options):
    """The build of a module or function. Each column holds one input's samples.

    Without a goal it is the plain build, so that widening cannot hide a fault. `min_sqnr=None` gives the default.
    """
    if not options.keys() & {"min_sqnr", "max_top1_drop", "metric", "compress", "latency"}:
        options["min_sqnr"] = 0
    options = {key: value for key, value in options.items() if value is not None}
    example = tuple(column[0].clone() for column in columns)
    return armpipe.compile(as_module(model), example, target=target, calibration=columns, **options)


@torch.no_grad()
def expected(model, *columns):
    rows = [tree_leaves(as_module(model)(*(x.clone() for x in sample))) for sample in zip(*columns, strict=True)]
    return [as_array(torch.stack(column)) for column in zip(*rows, strict=True)]


def check(model, *columns, target, db=None, whole=True, unseen=None, **options):
    """Compile and validate a model, and hold its result against PyTorch's: for an NPU, that of the command stream.

    Integer and bool outputs must be equal. Float ones must reach `db`: by default 30 if quantised, else 80.
    """
    build = compiled(model, *columns, target=target, **options)
    report = build.report
    assert bool(report["cpu_ops"]) != whole, report["cpu_layers"]
    if not report["target"].startswith("TOSA-0.80"):
        for partition in report["partitions"]:
            reference.validate(build.files[partition["tosa"]], report["profiles"] + report["extensions"])
    few = unseen or tuple(column[:4] for column in columns)
    actual = build.run(few, stream=report["verification"] is not None)
    for want, got in zip(expected(model, *few), actual, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if want.dtype.kind == "f":
            assert sqnr(want, got) >= (db or (30 if report["quantised"] else 80))
        else:
            np.testing.assert_array_equal(got, want)
    return build


def cli(*arguments, **keywords):
    """Run the command in a process of its own."""
    command = [sys.executable, "-m", "armpipe", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **keywords)


def firmware_of(build):
    """The build as an output format sees it."""
    return reading.firmware_of(build.report, build.files, backend_of(build), build.report["name"])

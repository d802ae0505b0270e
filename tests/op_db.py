"""PyTorch's own operator samples, through armpipe and the reference model.

    python tests/op_db.py [--target T] [--dtype float32] [--samples 8] [OPERATOR ...]

Each sample must come out right, or be declined with a reason. The exit status is 1 if any is wrong or crashes.
"""

import argparse
import logging
import random
import sys
import traceback
import warnings
from collections import Counter

import numpy as np
import torch
from torch.utils import _pytree as pytree

import armpipe
from armpipe.errors import PluginError
from armpipe.runtime.accuracy.sqnr import sqnr
from helpers import FP, Function, as_array

VERDICTS = ("right", "declined", "wrong", "crashed", "skipped")
RIGHT, DECLINED, WRONG, CRASHED, SKIPPED = VERDICTS
LARGEST_SAMPLE = 20_000  # Elements.
QUANTISED_DB = 20
TOLERANCES = {torch.float16: (1e-2, 4e-3), torch.bfloat16: (5e-2, 3e-2)}
RANKINGS = {"topk", "sort", "argsort"}


def operators(dtype):
    """By name, those that take `dtype` on the CPU and whose results are defined."""
    from torch.testing._internal.common_methods_invocations import op_db

    return {op.full_name: op for op in op_db if op.supports_dtype(dtype, "cpu") and not op.has_nondeterministic_output}


def samples_of(op, dtype, most):
    torch.manual_seed(0)
    samples = list(op.sample_inputs("cpu", dtype))
    return random.Random(op.full_name).sample(samples, min(most, len(samples)))


def exported(op, sample):
    """The sample as a program whose inputs are all of its tensors, then those inputs and PyTorch's results."""
    leaves, spec = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    inputs = tuple(leaf.detach().clone().contiguous() for leaf in leaves if isinstance(leaf, torch.Tensor))

    def call(*tensors):
        given = iter(tensors)
        x, args, kwargs = spec.unflatten([next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves])
        return [result for result in pytree.tree_leaves(op(x, *args, **kwargs)) if isinstance(result, torch.Tensor)]

    results = call(*(x.clone() for x in inputs))
    if not results or sum(x.numel() for x in (*inputs, *results)) > LARGEST_SAMPLE:
        raise ValueError("no tensor results, or too large")
    if op.name in RANKINGS and inputs[0].unique().numel() < inputs[0].numel():
        raise ValueError("the order of equal elements is left open")
    program = torch.export.export(Function(call), inputs)
    if not all(map(agree, results, map(as_array, program.module()(*(x.clone() for x in inputs))))):
        raise ValueError("export changes the results")
    if any(is_random(node) for node in program.graph.nodes):
        raise ValueError("random")
    return program, inputs, results


def is_random(node):
    seeded = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return seeded and "attention" not in node.name


def agree(expected, got):
    want = as_array(expected)
    if want.dtype.kind != "f":
        return np.array_equal(want, got)
    largest = np.abs(want[np.isfinite(want)]).max(initial=1)
    relative, absolute = TOLERANCES.get(expected.dtype, (1e-3, 2e-5))
    return np.allclose(got, want, relative, absolute * largest, equal_nan=True)


def judge(op, sample, target):
    """A verdict and its grounds."""
    try:
        program, inputs, wanted = exported(op, sample)
    except Exception as error:
        return SKIPPED, str(error)
    columns = tuple(x[None] for x in inputs)
    build = None
    try:
        build = armpipe.compile(program, target=target, calibration=None if "FP" in target or not inputs else columns)
        results = [column[0] for column in build.run(columns, stream=build.report["verification"] is not None)]
    except Exception as error:
        on_purpose = isinstance(error, armpipe.ArmpipeError) and not isinstance(error, PluginError)
        if on_purpose and (build is None or "undefined" in str(error)):  # Such as a division by zero.
            return DECLINED, str(error)
        return CRASHED, "".join(traceback.format_exception(error.__cause__ or error, limit=-2))
    report = build.report
    for expected, got in zip(wanted, results, strict=True):
        want = as_array(expected)
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            return WRONG, f"{got.dtype}{got.shape} for {want.dtype}{want.shape}"
        if agree(expected, got):
            continue
        grounds = f"{got.ravel()[:6]} for {want.ravel()[:6]}, {sqnr(want, got):.0f} dB"
        if not report["quantised"] or (not any(x.is_floating_point() for x in inputs) and want.dtype.kind != "f"):
            return WRONG, grounds
        if sqnr(want, got) < QUANTISED_DB:
            return WRONG, grounds
    return (DECLINED, report["cpu_layers"][0]["reason"]) if report["cpu_ops"] else (RIGHT, "")


def verdicts(op, dtype, target, most):
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        return [(*judge(op, sample, target), sample) for sample in samples_of(op, dtype, most)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="OPERATOR", help="as op_db names it; by default all")
    parser.add_argument("--target", default=FP)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--samples", type=int, default=8, help="at most so many for each operator, drawn with a seed")
    parser.add_argument("--verbose", action="store_true", help="also say why samples are declined")
    options = parser.parse_args()
    logging.disable(logging.CRITICAL)
    dtype = getattr(torch, options.dtype)
    known, totals, judged, lowered = operators(dtype), Counter(), 0, 0
    for name in (name for name in options.names or known if name in known):
        found = verdicts(known[name], dtype, options.target, options.samples)
        counts = Counter(verdict for verdict, _, _ in found)
        totals += counts
        judged, lowered = judged + (counts[SKIPPED] < len(found)), lowered + bool(counts[RIGHT])
        print(name, dict(counts), flush=True)
        for verdict, grounds, sample in found:
            if verdict in (WRONG, CRASHED) or (options.verbose and verdict == DECLINED):
                print(f"    {verdict}: {name}: {grounds}\n        {sample.summary()}", flush=True)
    print(f"{judged} operators, {lowered} with a sample right:", ", ".join(f"{totals[v]} {v}" for v in VERDICTS))
    return bool(totals[WRONG] or totals[CRASHED])


if __name__ == "__main__":
    sys.exit(main())

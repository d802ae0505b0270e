"""Compile one script, and hold every stage against the one before."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch

import armpipe
import piped
from armpipe import delivery, pipeline
from armpipe.artifact.manifest import all_partitions
from armpipe.passes.interpret import interpret
from armpipe.quantise.convert import operators
from armpipe.report.warnings import POOR_ACCURACY
from armpipe.runtime import module, preparing, programs
from armpipe.tosa import reader, reference
from armpipe.tosa.evaluate import to_numpy, to_torch, torch_type
from helpers import firmware_of
from mixed import refusing

from .bounds import float_bounds, integer_bounds
from .scripts import in_pytorch, program_of, without_state

_TRIALS = (0, 4, 16, 96)  # Bounds only grow with more trials, so most results are cleared by a few.


class Fault(AssertionError):
    def __init__(self, kind, detail):
        super().__init__(f"{kind}: {detail}")
        self.kind = kind


@dataclass
class Stages:
    """What the last attempt of a compile went through."""

    graphs: dict = field(default_factory=dict)
    quantisers: list = field(default_factory=list)
    partitions: list = field(default_factory=list)


class Outcome(NamedTuple):
    build: armpipe.Build
    is_sharp: bool  # Whether the integer bound on most elements is under a tenth of their output's peak.
    ran_as_c: bool
    form: str = "as a script"


@contextmanager
def _watching(script, program):
    stages = Stages()

    def lowered(result, *_):
        stages.graphs = {"lowered": result[0]}

    def evaluated(*_):
        stages.quantisers = []

    def reported(_, module, solution, *rest):
        (assembly,) = solution.trial.assemblies.values()
        stages.partitions = assembly.parts + assembly.cpu_parts

    watchers = [
        (preparing, "lower_with_pins", lowered),
        (preparing, "optimise", lambda graph, *_: stages.graphs.update(optimised=graph)),
        (preparing, "calibrate_together", lambda result, *_: stages.graphs.update(calibrated=result[0].graph)),
        (pipeline, "prepare", evaluated),
        (operators._Quantiser, "run", lambda _, quantiser, *__: stages.quantisers.append(quantiser)),
        (delivery, "written", reported),
    ]

    def watched(function, watcher):
        def call(*args, **kwargs):
            watcher(result := function(*args, **kwargs), *args)
            return result

        return call

    with ExitStack() as stack:
        for owner, name, watcher in watchers:
            stack.enter_context(patch.object(owner, name, watched(getattr(owner, name), watcher)))
        stack.enter_context(patch.object(delivery, "exported_methods", lambda *_: {"model": None}))
        stack.enter_context(patch.object(programs, "import_program", lambda *_: program))
        stack.enter_context(patch.object(module, "started", lambda *_: partial(_in_pytorch, script)))
        # The bounds allow for no unseen range, and a script has results only for its own samples.
        stack.enter_context(patch.object(module, "hold_out", lambda *_: None))
        stack.enter_context(patch.object(module, "with_long_runs", lambda calls, *_: calls))
        yield stages


def _in_pytorch(script, sample, state=None):
    inputs, outputs = ([to_numpy(x) for x in without_state(script, columns)] for columns in in_pytorch(script))
    index = next(
        i for i in range(len(outputs[0])) if all(np.array_equal(x, xs[i]) for x, xs in zip(sample, inputs, strict=True))
    )
    return [column[index, ...] for column in outputs]


def build_of(script, target, refused=(), in_float=(), as_c=False, program=None, form=None, **options):
    """The NPU is made to leave the `refused` operators to the CPU, and a recipe keeps those `in_float` there."""
    program = program or program_of(script)
    used = {node.origin.op for node in program.graph.nodes()}
    options |= {"plugins": [refusing(*refused)]} if refused else {}
    options |= {"recipe": {"operators": {op: {"cpu": True} for op in in_float if op in used}}} if in_float else {}
    calibration = tuple(without_state(script, in_pytorch(script)[0]))
    with _watching(script, program) as stages:
        options |= {} if "board" in options else {"target": target}
        return armpipe.compile(None, calibration=calibration, **{"min_sqnr": 0, **options}), stages


def check(script, target, validate=True, as_c=False, **options):
    """Raises `Fault` for a wrong answer, invalid TOSA or a surprise from Vela."""
    inputs, exact = in_pytorch(script)
    build, stages = build_of(script, target, **options)
    report = build.report
    if "Vela refuses it" in str(report["cpu_layers"]):
        raise Fault("Vela", report["cpu_layers"])
    in_float = cache(partial(float_bounds, script, exact))
    for stage, graph in stages.graphs.items():
        if stage == "calibrated" and any(node.op == "prim.BELOW_PEAK" for node in stages.graphs["optimised"].nodes()):
            continue  # A softmax now drops what would round to zero, so only the integer bound holds.
        _require_within(f"the {stage} graph", exact, interpret(graph, inputs), in_float)
    for partition, entry in zip(stages.partitions, all_partitions(report), strict=True):
        if validate:
            reference.validate(build.files[entry["tosa"]], report["profiles"] + report["extensions"])
        if report["quantised"]:
            _require_same_bits(partition)
    given = tuple(without_state(script, inputs))
    results = build.run(given, stream=report["verification"] is not None)

    @cache
    def in_integers(trials):
        rounding = integer_bounds(stages.graphs["calibrated"], stages.quantisers, inputs, trials)
        return [a + b for a, b in zip(rounding, in_float(trials // 8), strict=True)]

    def require_right(kind, outputs):
        actual = [*map(to_torch, outputs), *exact[len(outputs) :]]
        is_warned = any(notice.startswith(POOR_ACCURACY) for notice in report["notices"])
        kind += ", with a warning" * is_warned
        return _require_within(kind, exact, actual, *((in_integers, _TRIALS[1:]) if stages.quantisers else (in_float,)))

    bounds = require_right("the integer TOSA" if stages.quantisers else "the float TOSA", results)
    ran_as_c = as_c and report["quantised"] and not any("there is no C" in notice for notice in report["notices"])
    if ran_as_c:
        require_right("the C", _as_c(build, given, results))
    return Outcome(build, bool(stages.quantisers) and _is_sharp(exact, bounds), ran_as_c)


def _as_c(build, inputs, results):
    """Its outputs, which must be `results` unless floats or ties leave them open."""
    with piped.firmware(build) as firmware:
        outputs, status = firmware.run(inputs), firmware.selftest()
    if status or isinstance(outputs, int):
        raise Fault("the C", f"the self-test gives {status}, and a call {outputs if isinstance(outputs, int) else 0}")
    routines = [task.routine for task in firmware_of(build).schedule().tasks if task.routine]
    if all(routine.exact for routine in routines) and "aten.topk" not in build.report["cpu_ops"]:
        for got, want, port in zip(outputs, results, build.report["outputs"], strict=True):
            slack = 1e-6 * np.abs(want).max() if port["dtype"] == "float32" else 0
            if not np.allclose(got, want, rtol=0, atol=slack):
                raise Fault("the C's bits", f"{port['name']} is not what `run` gives")
    return outputs


def _require_within(kind, exact, actual, bounds, counts=_TRIALS):
    if [x.shape for x in exact] != [x.shape for x in actual]:
        raise Fault(kind, "an output has another shape")
    errors = [(got.double() - want.double()).abs() for want, got in zip(exact, actual, strict=True)]
    for trials in counts:
        outside = [~(error <= bound) for error, bound in zip(errors, bounds(trials), strict=True)]
        if not any(map(torch.any, outside)):
            return bounds(trials)
    index, where = next((index, where) for index, where in enumerate(outside) if where.any())
    want, got, bound = (x[index][where].double() for x in (exact, actual, bounds(trials)))
    worst = ((got - want).abs() - bound).argmax()
    example = f"{got[worst]:.6g} for {want[worst]:.6g} +- {bound[worst]:.2g}"
    raise Fault(kind, f"{len(want)} of {where.numel()} elements of output {index} are off, as {example}")


def _is_sharp(exact, bounds):
    sharp = [(bound <= 0.1 * x.double().abs().max()).flatten() for x, bound in zip(exact, bounds, strict=True)]
    return bool(torch.cat(sharp).double().mean() >= 0.5)


def _require_same_bits(partition):
    """On any codes at all, the target's rewrites change nothing, and the evaluator agrees with the reference model."""
    quantised, random = partition.quantised, np.random.default_rng(0)
    inputs = []
    for node, grid in zip(quantised.graph.inputs, quantised.input_qparams, strict=True):
        low, high = node.dtype.limits if grid else (0, 0)  # Zero is an index into every axis.
        codes = random.integers(low, high, (1, *node.shape), endpoint=True)
        inputs.append(torch.as_tensor(codes).to(torch_type(node.dtype)))
    before, after = (interpret(graph, inputs) for graph in (quantised.graph, partition.compiled.graph))
    if not all(map(torch.equal, before, after)):
        raise Fault("the finished graph", "its codes differ from the quantised graph's")
    by_reference = reference.run(partition.compiled.files["tosa"], [to_numpy(x[0]) for x in inputs])
    read_back = interpret(reader.read(partition.compiled.files["tosa"]), inputs)
    for kind, outputs in (("the evaluator", after), ("the reader", read_back)):
        if not all(np.array_equal(to_numpy(x).ravel(), y.ravel()) for x, y in zip(outputs, by_reference, strict=True)):
            raise Fault(kind, "its codes differ from the reference model's")

"""The way of a model:

import - lower - optimise - calibrate - partition - quantise - finish - emit - Vela - assemble - check
ATen     TOSA over real numbers                     TOSA over integers
"""

from dataclasses import dataclass
from typing import Any

from . import registry, targets
from .backend.artefact import emit
from .backend.board import Board
from .backend.tuning import tune
from .build import selfcheck
from .build.assemble import Names, Partition, assemble
from .build.result import Build
from .errors import ArmpipeError, Rejected
from .frontend import samples
from .frontend.loading import exported_program
from .frontend.program import Program, import_program
from .frontend.samples import Samples
from .ir.graph import Graph, Node, Origin
from .lower.finishing import finish
from .lower.partition import partition
from .lower.rules import Editor
from .lower.visiting import lower
from .optimise.stage import optimise
from .options import Options
from .progress import Progress
from .quantise.integers import Quantised, quantise
from .quantise.plan import Plan, calibrate
from .quantise.scheme import Scheme

_POOR_DB = 15.0


def compile_model(
    model: Any, example_inputs: Any, target_name: str, calibration: Any, options: Options, progress: Progress
) -> Build:
    target = targets.parse(target_name, options.quantize)
    plugins = registry.installed()
    with progress.stage("loading the model"):
        plugins.register_custom_operators()
        exported = exported_program(model, example_inputs)
    progress.start_lowering()
    program = import_program(exported)
    program.notices += [f"the plugin {name} is broken and was left out: {why}" for name, why in plugins.broken.items()]
    data = _calibration_data(program, calibration, target, options)
    job = _Job(program, data, Editor(target, plugins), options, progress)

    on_cpu: dict[Origin, str] = {}
    while True:
        try:
            build = job.attempt(on_cpu)
        except Rejected as rejected:
            if not {origin for origin in rejected.reasons if origin.op} - on_cpu.keys():
                raise
            on_cpu |= rejected.reasons
        else:
            build.report["seconds"] = progress.seconds()
            return build


def _calibration_data(program: Program, calibration: Any, target: targets.Target, options: Options) -> Samples | None:
    if calibration is not None:
        return samples.read(calibration, program.signature)
    if options.random_calibration:
        program.notices.append("calibrated on random data: cycles and memory hold, but scales and accuracy do not")
        return samples.random(program.signature)
    if target.quantised and any(node.dtype.is_float for node in (*program.graph.inputs, *program.graph.nodes())):
        raise ArmpipeError(
            f"{target.name} needs calibration data to quantise with: give some real inputs with --calibration "
            "FILE.npz, or --random-calibration to see only cycles and memory"
        )
    return None


@dataclass
class _Job:
    program: Program
    data: Samples | None
    editor: Editor
    options: Options
    progress: Progress

    def attempt(self, on_cpu: dict[Origin, str]) -> Build:
        """One pass down the line. It ends in `Rejected` if further layers must stay on the CPU."""
        target = self.editor.target
        with self.progress.stage("lowering"):
            graph, reasons = lower(self.program.graph, target, self.editor.registry, on_cpu)
            if self.options.strict and reasons:
                layers = "".join(f"\n  {origin}: {reason}" for origin, reason in reasons.items())
                raise ArmpipeError(f"--strict: these layers cannot run on {target.name}:{layers}")
            graph = optimise(graph, self.editor)
        plan = self._plan(graph)
        graph = plan.graph if plan else graph
        names = Names(self.program, graph)
        steps = [step if isinstance(step, Node) else self._compile(step, plan, names) for step in partition(graph)]
        build = assemble(self.program, graph, names, steps, target, reasons)
        self._check(build, [step.artefact.graph for step in steps if isinstance(step, Partition)])
        return build

    def _plan(self, graph: Graph) -> Plan | None:
        if not self.editor.target.quantised or self.data is None:
            return None
        with self.progress.stage("calibrating"):
            states = selfcheck.run_float(self.program, self.data)[1] if self.program.state else []
            calibrated = calibrate(graph, [*self.data, *states], self.editor, lambda _: Scheme(), len(states))
            return Plan(calibrated, lambda _: Scheme(), self.editor.target)

    def _compile(self, part: Graph, plan: Plan | None, names: Names) -> Partition:
        target = self.editor.target
        with self.progress.stage("quantising"):
            as_it_is = Quantised(part, [None] * len(part.inputs), [None] * len(part.outputs), {})
            quantised = quantise(part, plan, self.editor) if plan else as_it_is
            finished = finish(quantised.graph, self.editor)
        if not target.is_npu:
            return Partition(part, quantised, emit(finished, names.of_ports(part), target))
        artefact = tune(finished, names.of_ports(part), self.editor, Board.choose(target, self.options), self.progress)
        return Partition(part, quantised, artefact)

    def _check(self, build: Build, graphs: list[Graph]) -> None:
        build.report["accuracy"] = None
        if self.data is None:
            return
        with self.progress.stage("checking against the float model", lowering=False):
            few = selfcheck.few_of(self.data, self.program)
            decibels = selfcheck.check(build, graphs, self.program, few)
        build.report["accuracy"] = {
            "sqnr_db": min(decibels),
            "by_output": decibels,
            "samples": len(few[0]) if few else 1,
            "random_data": self.options.random_calibration,
        }
        if min(decibels) < _POOR_DB:
            noisiest = sorted(build.report["layers"], key=lambda layer: -layer["noise"])[:3]
            build.report["notices"].append(
                f"accuracy is poor, at {min(decibels)} dB; most noise comes from "
                f"{', '.join(layer['layer'] for layer in noisiest)}"
            )

"""The way of a model. `Pipeline.run` is this line, and each stage takes a value and gives one.

import - lower - optimise - calibrate - place - quantise - legalise - compile - assemble - measure - verify
ATen     TOSA over real numbers                 TOSA over integers    the back end's files
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

from torch.export import ExportedProgram

from .artifact.assemble import Assembly, Names, Part, assemble
from .artifact.budget import require_fit
from .artifact.firmware.host import Host
from .artifact.job import PartitionJob, compile_with
from .artifact.repairs import MOST_REPAIRS, Repaired, entries, kept_for_a_report
from .artifact.resources import with_costs
from .artifact.schema import Accuracy, Search, Verification
from .build import Build, built_by
from .config import recipe as recipes
from .config.options import Options
from .config.progress import Progress
from .config.recipe import Recipe
from .config.targets import Target
from .data.samples import Samples
from .errors import ArmpipeError, Rejected
from .extension.records.backends import Compiled, Estimate
from .extension.request import Request
from .frontend.images import with_image_input
from .frontend.loading import exported_program
from .frontend.program import Program, import_program
from .ir.graph import Graph, Node, Origin, runs_on_cpu
from .ir.text import as_text
from .passes.legalise.finishing import finish
from .passes.lower.editor import Editor
from .passes.lower.pinning import lower_with_pins
from .passes.optimise.stage import optimise
from .passes.overflow import require_int32
from .passes.partition import CpuGraph, partition
from .quantise.calibrate.masks import with_masks_in_use
from .quantise.compress.fitting import Compressor
from .quantise.compress.settings import not_judged
from .quantise.config import Schemes
from .quantise.convert.operators import Quantised, quantise
from .quantise.edges import with_edges
from .quantise.plan import Plan
from .quantise.planner import make_plan
from .quantise.prepare import Calibrated, Subject, calibrate
from .quantise.prequantised import require_scales
from .quantise.qparams import QParams
from .report.writing import write_report
from .runtime.calibration import calibration_data, with_column_names
from .runtime.execution import has_stream
from .runtime.float_model import float_model
from .runtime.probes import probes_of
from .runtime.selfcheck import Seen, SelfCheck
from .runtime.verification import Difference, digest, first_difference
from .search import offload
from .search.compression import CompressionGoal, compressed_recipe
from .search.goal import Goal, Rescue, stored_search, with_search
from .search.port_forms import with_port_forms
from .search.widening import Widening

PortNames = tuple[list[str], list[str]]

_WAY_FORWARD = "`armpipe check` gives their limits; `armpipe new-plugin NAME --op OP` starts a plugin."


def compile_model(
    model: Any,
    example_inputs: Any,
    calibration: Any,
    request: Request,
    progress: Progress,
    *,
    labels: Any = None,
    hold_out: bool = True,
) -> Build:
    with progress.stage("loading the model"):
        request.plugins.register_custom_operators()
        exported = exported_program(model, example_inputs)
    progress.start_lowering()
    program = imported(exported, request.recipe.options)
    request = with_column_names(request, program, calibration)
    data = calibration_data(program, calibration, labels, request)
    if (given := data.samples if data and not data.is_random else program.examples) is not None:
        require_int32(program.graph, given, list(program.state.values()))
    editor = Editor(request.target, request.plugins)
    check = SelfCheck(program, float_model(exported, request.recipe.options), data, hold_out, editor) if data else None
    program = with_port_forms(program, check, request.recipe.options) if check else program
    schemes = Schemes(request.recipe, program)
    schemes.check(request.target)
    pipeline = Pipeline(request, program, schemes, check, editor, progress)
    while True:
        try:
            return pipeline.run()
        except ArmpipeError as error:
            pipeline.move_to_cpu(error)


def imported(exported: ExportedProgram, options: Options, shared: Collection[str] = ()) -> Program:
    program = import_program(exported, shared)
    if options.image_mean or options.image_std:
        return with_image_input(program, options.image_mean or [0.0], options.image_std or [1.0])
    return program


@dataclass(frozen=True)
class Found:
    """What the searches came to."""

    assembly: Assembly
    recipe: Recipe
    measured: tuple[Accuracy | None, Seen]
    search: Callable[[Assembly], Search | None]  # Their record, given the assembly that ships.


@dataclass
class Pipeline:
    """The stages, and what they all may read."""

    request: Request
    program: Program
    schemes: Schemes
    check: SelfCheck | None  # None without data.
    editor: Editor
    progress: Progress
    repairs: list[Repaired] = field(default_factory=list)  # Those that sent a layer to the CPU outlast a run.
    hosted: set[Origin] = field(default_factory=set)  # The layers that were lowered for the CPU.
    ports: dict[str, Any] = field(default_factory=dict)  # The model's, once work is moved, as that leaves them alone.
    on_cpu: dict[Origin, str] = field(init=False)
    in_float: set[Origin] = field(init=False)

    def __post_init__(self) -> None:
        self.on_cpu = self.schemes.kept_on_cpu()
        self.in_float = set(self.on_cpu)

    def run(self) -> Build:
        graph, reasons = self.graph()
        if self.request.recipe.options.compress:
            self.request = replace(self.request, recipe=self.search_compression(graph))
            self.schemes = Schemes(self.request.recipe, self.program)
        found = self.search(self.calibrate(graph) or graph)
        accuracy, seen = found.measured
        assembly, verification = self.verify(found.assembly, seen)
        return self.report(assembly, found.recipe, reasons, accuracy, found.search(assembly), verification)

    def move_to_cpu(self, error: ArmpipeError) -> None:
        """Any stage may find layers that must stay there, for the next run. One that is refused again stays in float.

        Any other error is raised again.
        """
        refused = {at: why for at, why in error.reasons.items() if at.op} if isinstance(error, Rejected) else {}
        if not refused.keys() - (self.on_cpu.keys() & self.in_float):
            if self.repairs:
                error.add_note(kept_for_a_report(self.repairs[-1].repair))
            raise error
        self.in_float |= refused.keys() & (self.on_cpu.keys() | self.hosted)
        self.on_cpu = {at: why for at, why in refused.items() if at not in self.hosted} | self.on_cpu

    def graph(self) -> tuple[Graph, dict[Origin, str]]:
        """The line up to calibration, and why each layer on the CPU is there."""
        self.repairs = [each for each in self.repairs if not each.repair.compiled]
        graph, reasons = self.lower(self.on_cpu, self.in_float)
        self.hosted = reasons.keys() - {node.origin for node in graph.nodes() if runs_on_cpu(node)}
        return self.optimise(graph), reasons

    def search(self, graph: Calibrated | Graph) -> Found:
        start, build = self.request.recipe, partial(self.build, graph)
        if isinstance(graph, Graph):
            assembly = build(start)
            return Found(assembly, start, self.measure(assembly, False), partial(stored_search, start))
        if self.may_move:
            self.move_calls(graph)
        widening = Widening(graph, self.schemes, self.request.target, self.progress, partial(self.draft, graph), build)
        goal = Goal.of(start.options, self.check)
        outcome, assembly = widening.to_goal(goal) if goal else (None, build(start))
        accuracy, seen = self.measure(assembly, True)
        unwidened = None if outcome and outcome.recipe is not start else assembly
        if not goal and (goal := Rescue.needed(self.check, self.schemes, accuracy)):
            outcome, assembly = widening.rescue(goal) or (None, assembly)
            accuracy, seen = self.measure(assembly, True) if outcome else (accuracy, seen)

        def record(shipped: Assembly) -> Search | None:
            if not (goal and outcome):
                return stored_search(start, shipped)
            return goal.record(start, outcome, shipped, unwidened or (build(start) if shipped.costs else shipped))

        return Found(assembly, outcome.recipe if outcome else start, (accuracy, seen), record)

    def build(self, graph: Calibrated | Graph, recipe: Recipe) -> Assembly:
        """The line from calibration on, and again where that can be faster, or must be smaller."""
        plan, options = self.plan(graph, recipe), self.request.recipe.options
        (ram, flash), assembly = options.budgets(), self.line(graph, plan, options)

        def excess(each: Assembly) -> float:
            return max(each.costs.get("ram_bytes", 0) - ram, 0)

        moved: set[Node] = set()
        if self.may_move and (options.cpu or excess(assembly)):
            moved = offload.cheaper_nodes(assembly, partial(self.price, assembly.graph, lambda: plan))
            with suppress(Rejected):
                other = self.line(graph, plan, options, moved) if moved else assembly
                assembly = min(assembly, other, key=lambda each: (excess(each), each.all_cycles))
            moved = moved if assembly.cpu_parts else set()
        largest = max((entry.get("ram_bytes", 0) for entry in assembly.manifest["partitions"]), default=0)
        if largest <= ram and 0 < excess(assembly) < largest:  # The partitions fit, but not with what lies around them.
            tighter = self.line(graph, plan, replace(options, ram=int(largest - excess(assembly))), moved)
            assembly = min(assembly, tighter, key=excess)
        require_fit(assembly, ram, flash)
        return assembly

    def line(
        self, graph: Calibrated | Graph, plan: Plan | None, options: Options, moved: Collection[Node] = ()
    ) -> Assembly:
        whole, steps = self.place(graph, moved)
        names = Names(self.program, whole)

        def compiled(part: Part) -> Part:
            finished = self.legalise(part)
            job = self._job(part.source, finished, options, names.of_ports(part.source))
            return replace(part, finished=finished, compiled=self.compile(job))

        parts = [x if isinstance(x, Node) else compiled(x) for x in self.quantise(steps, whole, plan)]
        return self.assemble(whole, names, parts)

    def move_calls(self, calibrated: Calibrated) -> None:
        """A call that its own kernel does better is moved by starting again. The model's ports stay as they are."""
        recipe, host = self.request.recipe, Host(self.request.host, self.request.plugins)
        plan = cache(partial(self.plan, calibrated, recipe))
        price = partial(self.price, calibrated.graph, plan)
        if calls := offload.cheaper_calls(self.program.graph, calibrated.graph, host, price, recipe.options):
            manifest = self.draft(calibrated, recipe).manifest
            self.ports = {"inputs": manifest["inputs"], "outputs": manifest["outputs"]}
            raise Rejected(calls)

    def price(self, whole: Graph, plan: Callable[[], Plan | None], source: Graph) -> Estimate:
        quick = self.request.recipe.options.quickest()
        (part,) = self.quantise([source], whole, plan())
        assert isinstance(part, Part)
        finished = self.legalise(part)
        job = self._job(source, finished, quick, ([], []))
        return offload.rough_estimate(finished, job.target) or self.compile(job).estimate or Estimate(0, 0, 0)

    def search_compression(self, graph: Graph) -> Recipe:
        options = self.request.recipe.options
        goal = CompressionGoal.needed(options, self.check, self.request.target)
        subject = Subject(graph, self.samples(graph, goal.whole, True), self.schemes, len(self.program.state))

        def build(calibrated: Calibrated, recipe: Recipe) -> Assembly:
            return self.line(calibrated, self.plan(calibrated, recipe), options.quickest())

        with self.progress.stage("choosing how to compress"):
            return compressed_recipe(subject, self.editor, goal, build)

    def draft(self, calibrated: Calibrated, recipe: Recipe) -> Assembly:
        """A build with the right bits and no files, for a search to measure."""
        whole, steps = self.place(calibrated)
        parts = list(self.quantise(steps, whole, self.plan(calibrated, recipe)))
        return assemble(self.program, whole, Names(self.program, whole), parts, self.request.target, {}, self.ports)

    # The stages

    def lower(self, on_cpu: dict[Origin, str], in_float: Collection[Origin] = ()) -> tuple[Graph, dict[Origin, str]]:
        target, host = self.request.target, self.fallback_target()

        def fallback(call: Node) -> Target | None:
            return None if not host or call.origin in in_float or self.request.plugins.kernels(call.op, host) else host

        with self.progress.stage("lowering"):
            pins = self.schemes.pins() if target.quantised else {}
            graph, reasons = lower_with_pins(
                self.shown("import", self.program.graph), self.editor, on_cpu, pins, fallback
            )
        if self.request.recipe.options.strict and reasons:
            layers = "".join(f"\n  {origin}: {reason}" for origin, reason in reasons.items())
            raise ArmpipeError(f"--strict: these layers cannot run on {target.name}:{layers}\n{_WAY_FORWARD}")
        return self.shown("lower", graph), reasons

    def fallback_target(self) -> Target | None:
        """The CPU beside the target, if there are data to quantise its layers on."""
        has_data = self.check and (not self.check.data.is_random or self.request.recipe.options.random_calibration)
        return self.request.host if has_data and self.request.host != self.request.target else None

    @property
    def may_move(self) -> bool:
        return bool(self.fallback_target()) and not self.request.recipe.options.strict

    def optimise(self, graph: Graph) -> Graph:
        return self.shown("optimise", optimise(graph, self.editor))

    def subject(self, graph: Graph) -> Subject | None:
        """What there is to calibrate."""
        if not self.request.target.quantised:
            return None
        if not self.check or (self.check.data.is_random and not self.request.recipe.options.random_calibration):
            require_scales(graph, self.request.target.name)
        if not self.check:
            return None
        with self.progress.stage("calibrating"):
            data = self.samples(graph, self.check, is_compressed := self.request.recipe.is_compressed)
            if is_compressed:
                compressor = Compressor(graph, data, self.editor)
                graph = compressor.compressed(compressor.choices(self.schemes))
        return Subject(graph, data, self.schemes, len(self.program.state))

    def calibrate(self, graph: Graph) -> Calibrated | None:
        if not (subject := self.subject(graph)):
            return None
        with self.progress.stage("calibrating"):
            calibrated = calibrate(subject.graph, subject.samples, self.editor, self.schemes, subject.state_count)
        self.shown("calibrate", calibrated.graph)
        return calibrated

    def samples(self, graph: Graph, check: SelfCheck, is_compressed: bool) -> Samples:
        data = check.calibration(self.program.channels)
        return with_masks_in_use(graph, not_judged(data) if is_compressed else data, self.program)

    def place(self, graph: Calibrated | Graph, moved: Collection[Node] = ()) -> tuple[Graph, list[Graph | Node]]:
        whole = graph if isinstance(graph, Graph) else graph.graph
        return whole, partition(whole, {*moved, *(node for node in whole.nodes() if node.origin in self.hosted)})

    def plan(self, graph: Calibrated | Graph, recipe: Recipe) -> Plan | None:
        if isinstance(graph, Graph):
            return None
        return make_plan(graph, Schemes(recipe, self.program), self.request.target)

    def quantise(self, steps: Sequence[Graph | Node], whole: Graph, plan: Plan | None) -> Iterator[Part | Node]:
        """A partition takes a tensor with the qparams that an earlier one gave it."""
        handed: dict[Node, QParams | None] = {}
        for step in steps:
            if isinstance(step, Node):
                yield step
                continue
            editor, layout = self._editor(step), self.request.recipe.options.io_layout
            with self.progress.stage("quantising"):
                quantised = quantise(step, plan, editor, handed) if plan else Quantised.not_at_all(step)
                quantised = with_edges(quantised, step, whole, self.program, editor, layout)
            handed |= zip(step.outputs, quantised.output_qparams, strict=True)
            yield Part(step, quantised, quantised.graph, Compiled(quantised.graph, {}))

    def legalise(self, part: Part) -> Graph:
        return finish(self.shown("quantise", part.quantised.graph), self._editor(part.source))

    def compile(self, job: PartitionJob) -> Compiled:
        compiled = compile_with(self.request.plugins.backend(job.target), job)
        self.shown("finish", compiled.graph)
        return compiled

    def assemble(self, whole: Graph, names: Names, parts: Sequence[Part | Node]) -> Assembly:
        request = self.request
        is_named = request.host and (request.recipe.options.cpu or request.backend.routine)
        given = self.ports | ({"cpu": request.host.name} if request.host and is_named else {})
        assembly = assemble(self.program, whole, names, parts, request.target, request.backend.suffixes, given)
        return with_costs(assembly, request)

    def measure(self, assembly: Assembly, is_calibrated: bool) -> tuple[Accuracy | None, Seen]:
        if not self.check:
            return None, {}
        with self.progress.stage("checking against the float model", lowering=False):
            return self.check.measure(assembly, is_calibrated)

    def verify(self, assembly: Assembly, seen: Seen) -> tuple[Assembly, Verification | None]:
        """Execute what ships, and repair it until it gives its TOSA's bits."""
        backend, wanted = self.request.backend, self.request.recipe.options.verify
        if not has_stream(assembly.manifest, backend):
            return assembly, None
        real, noise = [], []
        for index in range(len(assembly.parts) if wanted else 0):
            with self.progress.stage("verifying", lowering=False):
                probes = probes_of(assembly, index, seen.get(index, ()))
                earlier = len(self.repairs)
                while difference := first_difference(backend, assembly.partitions()[index], probes):
                    assembly = self.repair(assembly, index, difference, len(self.repairs) - earlier)
            noise.append(sum(probe.is_noise for probe in probes))
            real.append(len(probes) - noise[-1])
        return assembly, {
            "verified": wanted and all(map(max, real, noise)),
            "samples": min(real, default=0),
            "noise_samples": min(noise, default=0),
            "repairs": entries(self.repairs)[0],
            "digest": digest(assembly.partitions()),
        }

    def repair(self, assembly: Assembly, index: int, difference: Difference, tried: int) -> Assembly:
        part, mend = assembly.parts[index], self.request.backend.repair
        failure = f"the files for {self.request.target.name} are wrong, and no other form was found: {difference.text}"
        if not mend:
            raise ArmpipeError(failure)
        job = self._job(part.source, part.finished, self.request.recipe.options, assembly.names.of_ports(part.source))
        repair = mend(job, part.compiled, difference.probe.inputs)
        repair = repair if tried < MOST_REPAIRS else replace(repair, remedy="it was moved to the CPU", compiled=None)
        self.repairs.append(Repaired(difference.text, repair))
        if not repair.compiled:
            raise Rejected({repair.origin: f"its command stream is wrong in every form tried: {difference.text}"})
        steps = [replace(part, compiled=repair.compiled) if step is part else step for step in assembly.steps]
        assembly = self.assemble(assembly.graph, assembly.names, steps)
        require_fit(assembly, *self.request.recipe.options.budgets())
        return assembly

    def report(
        self,
        assembly: Assembly,
        recipe: Recipe,
        reasons: dict[Origin, str],
        accuracy: Accuracy | None,
        search: Search | None,
        verification: Verification | None,
    ) -> Build:
        files = (
            assembly.files() | entries(self.repairs)[1] | dict(self.request.board.files if self.request.board else {})
        )
        files[recipes.FILE] = with_search(recipe, search, assembly).to_toml()
        seconds = self.progress.seconds()
        report = write_report(self.request, self.program, assembly, reasons, accuracy, search, verification, seconds)
        return built_by(self.request.backend, report, files)

    def _editor(self, part: Graph) -> Editor:
        host = self.request.host
        return Editor(host, self.request.plugins) if host and isinstance(part, CpuGraph) else self.editor

    def _job(self, source: Graph, graph: Graph, options: Options, ports: PortNames) -> PartitionJob:
        editor = self._editor(source)
        return PartitionJob(graph, editor.target, options, ports, editor, self.progress)

    def shown(self, stage: str, graph: Graph) -> Graph:
        if stage in self.request.recipe.options.dump:
            print(f"# after {stage}\n{as_text(graph)}\n")
        return graph

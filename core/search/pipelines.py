"""A pipeline for each method. They meet to calibrate, to plan, to measure and to link."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ..artifact.assemble import Assembly, Names, Part
from ..artifact.linking import as_if_linked, is_linked, linked
from ..artifact.schema import Verification
from ..build import Build
from ..config.progress import Progress
from ..config.recipe import Recipe
from ..errors import ArmpipeError
from ..extension.request import Request
from ..frontend.loading import among
from ..frontend.program import Program
from ..frontend.sizes import Sized
from ..ir.graph import Graph, Node
from ..passes.lower.editor import Editor
from ..passes.overflow import require_int32
from ..pipeline import Found, Pipeline
from ..quantise.config import Schemes
from ..quantise.plan import Plan
from ..quantise.planner import make_plans
from ..quantise.prepare import Calibrated, calibrate_together
from ..quantise.twins import Twins
from ..report.methods import as_method, joined
from ..runtime.calibration import ON_NOISE
from ..runtime.methods import in_method
from ..runtime.programs import import_methods
from ..runtime.selfcheck import Seen
from ..runtime.sessions import JointCheck
from ..runtime.use import record
from ..runtime.verification import Difference
from .port_forms import with_port_forms

T = TypeVar("T")


def compile_methods(
    sized: Mapping[str, Sized], calibration: Any, request: Request, progress: Progress, hold_out: bool = True
) -> Build:
    progress.start_lowering()
    options = request.recipe.options
    if options.compress or request.recipe.is_compressed:
        raise ArmpipeError(
            "compression fits weights to the samples of one method, so it cannot be had with several, or with a "
            "calibration function; choose one with --method and give its samples, or try --weight-loss-db"
        )
    families = {name: each.family or name for name, each in sized.items()}
    wanted = among(list(dict.fromkeys(families.values())), options.method or ())
    all_methods = import_methods(sized, options)
    methods = {name: method for name, method in all_methods.items() if families[name] in wanted}
    several = len(methods) > 1
    with progress.stage("calling the float methods", lowering=False):
        use = record(all_methods, methods.keys(), calibration, request.preprocessing)
    check = JointCheck(all_methods, use, hold_out, Editor(request.target, request.plugins))
    has_state = any(method.program.state for method in methods.values())
    request = replace(request, target=replace(request.target, shares_state=several and has_state))
    programs = {}
    for name, method in methods.items():
        with in_method(name):
            if not use.is_random:
                require_int32(method.program.graph, use.samples[name], [])
            elif options.random_calibration:
                method.program.notices.append(ON_NOISE)
            programs[name] = with_port_forms(method.program, check.checks[name], options)
    builds, assemblies = Joint(request, programs, check, progress).run()
    builds = {name: as_method(build, methods[name].about) for name, build in builds.items()}
    return joined(builds, assemblies, request) if several else next(iter(builds.values()))


class WrongWhenLinked(ArmpipeError):
    """A linked stream does not give its TOSA's bits."""


@dataclass(kw_only=True)
class MethodPipeline(Pipeline):
    joint: "Joint"

    def plan(self, graph: Calibrated | Graph, recipe: Recipe) -> Plan | None:
        return self.joint.plan(graph, recipe) if isinstance(graph, Calibrated) else None

    def assemble(self, whole: Graph, names: Names, parts: Sequence[Part | Node]) -> Assembly:
        assembly = super().assemble(whole, names, parts)
        return as_if_linked(assembly, self.request) if self.request.target.shares_state else assembly

    def repair(self, assembly: Assembly, index: int, difference: Difference, tried: int) -> Assembly:
        if is_linked(assembly):
            raise WrongWhenLinked(
                f"its stream is right alone and wrong once linked: {difference.text}. Please report this. "
                "--method compiles each method by itself"
            )
        return super().repair(assembly, index, difference, tried)


class Joint:
    """The line of `Pipeline.run`, with each stage done for all methods."""

    def __init__(
        self, request: Request, programs: Mapping[str, Program], check: JointCheck, progress: Progress
    ) -> None:
        self.request, self.check, self.progress = request, check, progress
        editor, graphs = Editor(request.target, request.plugins), [program.graph for program in programs.values()]
        self.pipelines = {
            name: MethodPipeline(
                request, each, Schemes(request.recipe, each), check.checks[name], editor, progress, joint=self
            )
            for name, each in programs.items()
        }
        whole = Program(
            Graph([x for graph in graphs for x in graph.inputs], [y for graph in graphs for y in graph.outputs]),
            [name for program in programs.values() for name in program.input_names],
            [name for program in programs.values() for name in program.output_names],
        )
        Schemes(request.recipe, whole).check(request.target)  # A recipe's key need match in only one of them.
        self._calibrated: dict[str, Calibrated] = {}
        self._plans: tuple[Recipe | None, list[Plan]] = None, []

    def run(self) -> tuple[dict[str, Build], dict[str, Assembly]]:
        while True:
            with suppress(_Moved):
                return self._line()

    def _line(self) -> tuple[dict[str, Build], dict[str, Assembly]]:
        lowered = self._each(lambda _, pipeline: pipeline.graph())
        graphs = self._calibrate({name: graph for name, (graph, _) in lowered.items()})
        found = self._search(graphs)
        assemblies = {name: each.assembly for name, each in found.items()}
        with self.progress.stage("checking against the float model", lowering=False):
            measured = self.check.measure(assemblies, bool(self._calibrated))
        verified = self._verify(assemblies, {name: seen for name, (_, seen) in measured.items()})

        def report(name: str, pipeline: Pipeline) -> Build:
            (assembly, verification), reasons = verified[name], lowered[name][1]
            search = found[name].search(assembly)
            return pipeline.report(assembly, found[name].recipe, reasons, measured[name][0], search, verification)

        return self._each(report), {name: assembly for name, (assembly, _) in verified.items()}

    def _each(self, stage: Callable[[str, Pipeline], T]) -> dict[str, T]:
        results = {}
        for name, pipeline in self.pipelines.items():
            with in_method(name):
                try:
                    results[name] = stage(name, pipeline)
                except ArmpipeError as error:
                    pipeline.move_to_cpu(error)
                    raise _Moved from error
        return results

    def _calibrate(self, graphs: Mapping[str, Graph]) -> dict[str, Calibrated | Graph]:
        given = self._each(lambda name, pipeline: pipeline.subject(graphs[name]))
        subjects = {name: subject for name, subject in given.items() if subject}
        has_copies = bool(Twins([subject.graph for subject in subjects.values()]).copies)
        self.request = replace(self.request, target=replace(self.request.target, shares_weights=has_copies))
        editor = Editor(self.request.target, self.request.plugins)
        for pipeline in self.pipelines.values():
            pipeline.editor = editor
        with self.progress.stage("calibrating"):
            calibrated = calibrate_together(list(subjects.values()), editor) if subjects else []
        self._calibrated, self._plans = dict(zip(subjects, calibrated, strict=True)), (None, [])
        for name, each in self._calibrated.items():
            self.pipelines[name].shown("calibrate", each.graph)
        return {**graphs, **self._calibrated}

    def plan(self, calibrated: Calibrated, recipe: Recipe) -> Plan:
        if self._plans[0] is not recipe:
            methods = [(x, Schemes(recipe, self.pipelines[name].program)) for name, x in self._calibrated.items()]
            self._plans = recipe, make_plans(methods, self.request.target)
        return next(plan for plan in self._plans[1] if plan.graph is calibrated.graph)

    def _search(self, graphs: Mapping[str, Calibrated | Graph]) -> dict[str, Found]:
        """Each method searches on from the recipe that the one before found, and all are built with the last."""
        recipe = self.request.recipe

        def search(name: str, pipeline: Pipeline) -> Found:
            nonlocal recipe
            pipeline.request, pipeline.schemes = replace(self.request, recipe=recipe), Schemes(recipe, pipeline.program)
            recipe = (found := pipeline.search(graphs[name])).recipe
            return found

        def rebuilt(name: str, pipeline: Pipeline) -> Found:
            if (own := found[name]).recipe is recipe:
                return own
            return replace(own, assembly=pipeline.build(graphs[name], recipe), recipe=recipe)

        found = self._each(search)
        return self._each(rebuilt)

    def _verify(
        self, assemblies: Mapping[str, Assembly], seen: Mapping[str, Seen]
    ) -> dict[str, tuple[Assembly, Verification | None]]:
        """The linked streams ship, so those are executed. If one is wrong, Vela's own are repaired and linked anew."""

        def verified(given: Mapping[str, Assembly], links: bool) -> dict[str, tuple[Assembly, Verification | None]]:
            with self.progress.stage("linking the methods", lowering=False):
                ready = linked(given, self.request) if links else given
            return self._each(lambda name, pipeline: pipeline.verify(ready[name], seen[name]))

        try:
            return verified(assemblies, links=len(assemblies) > 1)
        except WrongWhenLinked:
            return verified({name: each for name, (each, _) in verified(assemblies, links=False).items()}, links=True)


class _Moved(Exception):
    """A method has layers that must stay on the CPU, so the line starts again."""

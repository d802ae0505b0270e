"""The line. Each stage takes a value and gives one, and `evaluate` runs them all for one plan.

import - lower - optimise - calibrate - place - quantise - legalise - compile - assemble - verify
ATen     TOSA over real numbers                 TOSA over integers    the back end's files

A `Module` is imported once, and only the trial that ships is verified.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto

from .artifact.assemble import Assembly, Names, Part, assemble
from .artifact.hops import StreamNames, with_hop
from .artifact.job import PartitionJob, compile_with
from .artifact.linking import linked
from .artifact.resident import with_resident_weights
from .artifact.resources import total_costs, with_costs
from .artifact.schema import Costs
from .config.options import Options
from .config.plan import Plan
from .extension.records.backends import Compiled
from .ir.graph import Graph, Node
from .passes.legalise.finishing import finish
from .passes.partition import partition
from .quantise.convert.operators import Quantised, quantise
from .quantise.edges import with_edges
from .quantise.qparams import QParams
from .runtime.module import Module
from .runtime.preparing import Prepared, calibrated, encoded, lowered, optimised


class Fidelity(Enum):
    DRAFT = auto()  # The right bits, and no back end.
    QUICK = auto()  # One run of the back end.
    TUNED = auto()  # What ships.


@dataclass(frozen=True, eq=False)
class Trial:
    """What a plan came to, by method."""

    plan: Plan
    methods: Mapping[str, Prepared]
    assemblies: Mapping[str, Assembly]
    linked: Mapping[str, Assembly]  # The same with their weights and state shared, as they ship.
    costs: Costs
    cycles_saved: int = 0  # By weights in SRAM.

    @property
    def cycles(self) -> int:
        return self.costs.get("cycles", 0) + self.costs.get("cpu_cycles", 0)

    @property
    def by_call(self) -> Counter[str]:
        """The back end's cycles."""
        rows = (row for each in self.assemblies.values() for row in each.operations(each.parts + each.cpu_parts))
        cycles: Counter[str] = Counter()
        for row in rows:
            cycles[row.origin.name] += row.cycles
        return cycles


def prepare(module: Module, plan: Plan) -> dict[str, Prepared]:
    """The line up to the choice of qparams. Each stage is cached, so a trial redoes only what its moves touch."""
    methods = lowered(module, plan)
    methods = optimised(module, methods)
    methods = calibrated(module, plan, methods)
    return encoded(plan, methods)


def evaluate(module: Module, plan: Plan, fidelity: Fidelity) -> Trial:
    """Raises `Rejected` if a stage cannot take a layer where the plan has it."""
    methods, options = prepare(module, plan), _options(plan, fidelity)

    def line(name: str) -> Assembly:
        method, whole = methods[name], methods[name].graph
        steps = partition(whole, plan.placement(name).nodes | method.cpu_nodes())
        parts: Iterable[Part | Node] = quantised(module, method, steps)
        names = Names(method.program, whole)
        if options and (hop := options.hop_along()):
            names, parts = with_hop(method.program, whole, list(parts), *hop, method.context)
        if options:
            parts = (x if isinstance(x, Node) else compiled(module, method, x, options, names) for x in parts)
        return assembled(module, plan, name, method, names, list(parts), is_draft=not options)

    return link(module, plan, methods, module.each(line))


def _options(plan: Plan, fidelity: Fidelity) -> Options | None:
    """For the back end."""
    options = plan.recipe.options
    if fidelity is Fidelity.TUNED:
        return replace(options, **plan.schedule)
    return options.quickest() if fidelity is Fidelity.QUICK else None


def quantised(module: Module, method: Prepared, steps: list[Graph | Node]) -> Iterator[Part | Node]:
    """A partition takes a tensor with the qparams that an earlier one gave it."""
    handed: dict[Node, QParams | None] = {}
    for step in steps:
        if isinstance(step, Node):
            yield step
            continue
        context, layout = method.context_for(step), module.request.recipe.options.io_layout
        with module.progress.stage("quantising"):
            result = (
                quantise(step, method.encodings, context, handed) if method.encodings else Quantised.not_at_all(step)
            )
            result = with_edges(result, step, method.graph, method.program, context, layout)
        handed |= zip(step.outputs, result.output_qparams, strict=True)
        yield Part(step, result, result.graph, Compiled(result.graph, {}))


def legalised(module: Module, method: Prepared, part: Part) -> Part:
    graph = module.shown("quantise", part.quantised.graph)
    return replace(part, finished=finish(graph, method.context_for(part.source)))


def job_of(module: Module, method: Prepared, part: Part, options: Options, names: Names | None) -> PartitionJob:
    context, ports = method.context_for(part.source), names.of_ports(part.source) if names else ([], [])
    return PartitionJob(part.finished, context.target, options, ports, context, module.progress)


def compiled(module: Module, method: Prepared, part: Part, options: Options, names: Names | None) -> Part:
    job = job_of(module, method, part := legalised(module, method, part), options, names)
    result = compile_with(module.request.plugins.backend(job.target), job)
    module.shown("finish", result.graph)
    return replace(part, compiled=result)


def assembled(
    module: Module,
    plan: Plan,
    name: str,
    method: Prepared,
    names: Names,
    parts: list[Part | Node],
    is_draft: bool = False,
) -> Assembly:
    request = module.request
    is_named = request.host and (plan.recipe.options.cpu or plan.recipe.options.board or request.backend.routine)
    program, graph, given = method.program, method.graph, plan.placement(name).ports
    if isinstance(names, StreamNames):
        program, graph, given = names.program, names.graph, {"hop": names.hop}
    given = {**given, **({"cpu": request.host.name} if request.host and is_named else {})}
    assembly = assemble(program, graph, names, parts, request.target, request.backend.suffixes, given)
    return assembly if is_draft else with_costs(assembly, request)


def with_weights_in_sram(module: Module, trial: Trial, ram: int | str | None) -> Trial:
    """The same bits in fewer cycles. Linked methods keep their shared weights in flash."""
    (name, assembly), *others = trial.assemblies.items()
    recipe = trial.plan.with_options(ram=ram).recipe
    placed = assembly if others else with_resident_weights(assembly, replace(module.request, recipe=recipe))
    if placed is assembly:
        return trial
    faster = link(module, trial.plan, trial.methods, {name: placed})
    return replace(faster, cycles_saved=trial.cycles - faster.cycles)


def link(module: Module, plan: Plan, methods: Mapping[str, Prepared], assemblies: Mapping[str, Assembly]) -> Trial:
    is_draft = any(not part.compiled.files for each in assemblies.values() for part in each.parts + each.cpu_parts)
    shipped = assemblies
    if len(assemblies) > 1 and not is_draft:
        with module.progress.stage("linking the methods", lowering=False):
            shipped = linked(assemblies, module.request)
    return Trial(plan, methods, assemblies, shipped, total_costs(list(shipped.values())))

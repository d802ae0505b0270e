"""The stages over real numbers. Each is cached by the part of the plan that it reads."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from ..config.plan import Plan
from ..config.targets import Target
from ..data.samples import Samples
from ..errors import ArmpipeError
from ..frontend.program import Program
from ..ir.graph import Graph, Node, Origin, runs_on_cpu
from ..passes.lower.context import PassContext
from ..passes.lower.pinning import lower_with_pins
from ..passes.optimise.stage import optimise
from ..passes.partition import CpuGraph
from ..quantise.calibrate.masks import with_masks_in_use
from ..quantise.choosing import choose_encodings
from ..quantise.compress.fitting import Compressor
from ..quantise.compress.settings import not_judged
from ..quantise.config import Schemes
from ..quantise.encodings import Encodings
from ..quantise.prepare import Calibrated, CalibrationInput, calibrate_together
from ..quantise.prequantised import require_scales
from ..quantise.tied import TiedLayers
from .module import Module
from .port_forms import with_port_forms

_WAY_FORWARD = "`armpipe check` gives their limits; `armpipe new-plugin NAME --op OP` starts a plugin."


@dataclass(frozen=True, eq=False)
class Prepared:
    """A method on its way to integers."""

    program: Program  # With its ports in their forms.
    graph: Graph
    context: PassContext
    cpu: Target | None
    reasons: Mapping[Origin, str] = field(default_factory=dict)  # Why each layer on the CPU is there.
    declined: frozenset[Origin] = frozenset()  # Those of them that nobody chose to put there.
    lowered_for_cpu: frozenset[Origin] = frozenset()
    calibrated: Calibrated | None = None
    encodings: Encodings | None = None

    def cpu_nodes(self) -> frozenset[Node]:
        return frozenset(node for node in self.graph.nodes() if node.origin in self.lowered_for_cpu)

    def context_for(self, part: Graph) -> PassContext:
        return PassContext(self.cpu, self.context.registry) if self.cpu and isinstance(part, CpuGraph) else self.context


Methods = dict[str, Prepared]


def lowered(module: Module, plan: Plan) -> Methods:
    return module.each(partial(lowered_method, module, plan))


def lowered_method(module: Module, plan: Plan, name: str) -> Prepared:
    placement, recipe = plan.placement(name), plan.recipe
    forms = recipe.options.io_scales, recipe.options.split_outputs
    program = module.cached(f"ports of {name}", forms, partial(with_port_forms, module, name, recipe.options))
    schemes = Schemes(recipe, program)
    pins, kept = schemes.pins() if module.request.target.quantised else {}, schemes.kept_on_cpu()
    chosen, in_float = {**placement.cheaper, **kept}, placement.in_float | kept.keys()
    on_cpu = {**placement.refused, **chosen}

    def lower() -> Prepared:
        request, cpu = module.request, module.cpu
        shares_state = len(module.programs) > 1 and any(each.state for each in module.programs.values())
        context = PassContext(request.target, request.plugins, shares_state)

        def fallback(call: Node) -> Target | None:
            return None if not cpu or call.origin in in_float or request.plugins.kernels(call.op, cpu) else cpu

        with module.progress.stage("lowering"):
            graph, reasons = lower_with_pins(module.shown("import", program.graph), context, on_cpu, pins, fallback)
        if recipe.options.strict and reasons:
            layers = "".join(f"\n  {origin}: {reason}" for origin, reason in reasons.items())
            raise ArmpipeError(f"--strict: these layers cannot run on {request.target.name}:{layers}\n{_WAY_FORWARD}")
        calls = {node.origin for node in graph.nodes() if runs_on_cpu(node)}
        places = frozenset(reasons.keys() - chosen.keys()), frozenset(reasons.keys() - calls)
        return Prepared(program, module.shown("lower", graph), context, request.host, reasons, *places)

    inputs = forms, tuple(on_cpu.items()), frozenset(in_float), tuple((x, repr(pin)) for x, pin in pins.items())
    return module.cached(f"lower {name}", inputs, lower)


def optimised(module: Module, methods: Methods) -> Methods:
    def run(method: Prepared) -> Prepared:
        return replace(method, graph=module.shown("optimise", optimise(method.graph, method.context)))

    return module.each(lambda name: module.cached(f"optimise {name}", methods[name], partial(run, methods[name])))


def compressors(module: Module, methods: Methods) -> dict[str, Compressor]:
    """Of optimised methods."""

    def of(name: str) -> Compressor:
        return Compressor(methods[name].graph, _samples(module, name, methods[name], True), methods[name].context)

    return module.each(lambda name: module.cached(f"compress {name}", methods[name], partial(of, name)))


def calibrated(module: Module, plan: Plan, methods: Methods) -> Methods:
    """Together, so that a layer which several methods have is quantised once."""
    recipe, target = plan.recipe, module.request.target
    if module.is_quantised_here and not module.has_data:
        module.each(lambda name: require_scales(methods[name].graph, target.name))
    if not module.is_quantised_here or not module.check:
        return methods
    schemes = {name: Schemes(recipe, method.program) for name, method in methods.items()}
    fits = compressors(module, methods) if recipe.is_compressed else {}
    choices = {name: compressor.choices(schemes[name]) for name, compressor in fits.items()}

    def subject(name: str) -> CalibrationInput:
        method = methods[name]
        graph = fits[name].compressed(choices[name]) if fits else method.graph
        fillers = {part.output: part.filler for part in module.parts[name] if part.filler and not method.program.pieces}
        return CalibrationInput(
            graph, _samples(module, name, method, bool(fits)), schemes[name], len(method.program.state), fillers
        )

    def calibrate() -> Methods:
        with module.progress.stage("calibrating"):
            subjects = list(module.each(subject).values())
            context = next(iter(methods.values())).context
            has_copies = bool(TiedLayers([each.graph for each in subjects]).copies)
            context = PassContext(context.target, context.registry, context.shares_state, has_copies)
            results = zip(methods.items(), calibrate_together(subjects, context), strict=True)
        return {
            name: replace(method, graph=module.shown("calibrate", each.graph), context=context, calibrated=each)
            for (name, method), each in results
        }

    # What is set for single calls and ports changes no graph.
    general = (
        recipe.options.activations,
        recipe.options.weights,
        recipe.sections["operators"],
        recipe.sections["modules"],
    )
    inputs: Hashable = *methods.values(), *choices.values(), repr(general)
    return module.cached("calibrate", inputs, calibrate)


def _samples(module: Module, name: str, method: Prepared, is_compressed: bool) -> Samples:
    assert module.check
    data = module.check.methods[name].calibration(method.program.channels)
    return with_masks_in_use(method.graph, not_judged(data) if is_compressed else data, method.program)


def encoded(plan: Plan, methods: Methods) -> Methods:
    """With the precision and the qparams of every tensor."""
    given = [(each.calibrated, Schemes(plan.recipe, each.program)) for each in methods.values() if each.calibrated]
    if not given:
        return methods
    encodings = choose_encodings(given, next(iter(methods.values())).context.target)
    return {
        name: replace(method, encodings=own) for (name, method), own in zip(methods.items(), encodings, strict=True)
    }

"""Candidates for mixed precision: what 16 bits would gain and cost at each place in a model, by estimate."""

from collections import defaultdict
from dataclasses import dataclass, replace

from ...config.recipe import Recipe
from ...ir.dtypes import DType
from ...ir.graph import Node
from ...tosa.operators import Kind, kind_of
from ..plan import Plan
from ..sharing import only_selects
from .attribution import Noises

Place = tuple[str, str]  # A section of the recipe, and a name in it.

# Costs are in multiply-accumulates. These are what an NPU could do in the time that it moves one element.
_PER_ACTIVATION, _PER_WEIGHT = 32, 64
_NEGLIGIBLE, _FEW = 0.02, 16  # A share of the model's cost, and a number of candidates.


@dataclass(frozen=True)
class Candidate:
    """Places that must be widened together for some tensors, or the weights of a layer, to keep 16 bits."""

    places: tuple[Place, ...]
    noise: float  # Removed from the outputs' noise-to-signal ratio.
    cost: float  # As a share of the whole model's.
    setting: str = "activations"


def ranked(plan: Plan, noises: Noises) -> list[Candidate]:
    """The most noise removed for its cost first."""
    program, graph = plan.schemes.program, plan.graph
    readers: dict[Node, set[Place]] = defaultdict(set)  # The layers and ports that a tensor ends in.
    costs: dict[Place, float] = defaultdict(float)
    for name, node in zip(program.output_names, graph.outputs, strict=False):
        readers[node].add(("outputs", name))
        costs["outputs", name] = node.size * _PER_ACTIVATION
    for node in reversed(plan.users):
        for user in (user for user in plan.users[node] if plan.precisions.reads[user] is DType.INT8 and user.origin.op):
            if not _passes_on(user):
                readers[node].add(("calls", user.origin.name))
            # What only passes codes on needs readers that take them too.
            if _passes_on(user) or (only_selects(user) and user.dtype.is_float):
                readers[node] |= readers[user]
        if node.inputs and plan.precisions.reads.get(node) is DType.INT8 and not _passes_on(node):
            costs["calls", node.origin.name] += _cost(node)
    for name, node in zip(program.input_names, graph.inputs, strict=False):
        readers[node].add(("inputs", name))
        costs["inputs", name] = node.size * _PER_ACTIVATION
    tensors: dict[tuple[Place, ...], dict[Node, float]] = defaultdict(dict)
    for node, noise in noises.activations.items():
        if node.op == "tosa.GATHER":
            readers[node].add(("calls", node.origin.name))
            costs["calls", node.origin.name] += node.inputs[0].size
        tensors[tuple(sorted(readers[node]))][node] = noise
    layers = [node for node in graph.nodes() if kind_of(node) is Kind.CONVOLUTION or _combines(node)]
    weights = sum(node.inputs[1].size for node in layers if kind_of(node) is Kind.CONVOLUTION)
    whole = sum(map(_cost, layers)) + _PER_WEIGHT * weights + 1
    candidates = [
        Candidate(places, sum(own.values()), (1 + sum(costs[place] for place in places)) / whole)
        for places, own in tensors.items()
        if places
    ]
    by_call: dict[str, list[Node]] = defaultdict(list)
    for conv in noises.weights:
        by_call[conv.origin.name].append(conv)
    for name, convs in by_call.items():
        # A second convolution, mostly of 16 bits by then, its weights, and the sum of the two.
        cost = sum(
            2 * _cost(conv) + _PER_WEIGHT * conv.inputs[1].size + 4 * _PER_ACTIVATION * conv.size for conv in convs
        )
        if convs[0].origin.op:
            candidates.append(
                Candidate((("calls", name),), sum(map(noises.weights.__getitem__, convs)), cost / whole, "weights")
            )
    return sorted(candidates, key=lambda candidate: -candidate.noise / candidate.cost)


def between(candidates: list[Candidate], too_few: int, enough: int) -> int | None:
    """How many to try next in a bisection. None once those in doubt cost too little to be worth a trial."""
    in_doubt = sum(candidate.cost for candidate in candidates[max(too_few, 0) : enough])
    return (too_few + enough) // 2 if enough - too_few > 1 and (in_doubt > _NEGLIGIBLE or enough < _FEW) else None


def widened(recipe: Recipe, candidates: list[Candidate]) -> Recipe:
    """No accuracy is then traded for smaller weights."""
    recipe = replace(recipe, options=replace(recipe.options, weight_loss_db=0.0))
    for candidate in candidates:
        for section, name in candidate.places:
            recipe = recipe.with_settings(section, [name], {candidate.setting: "int16"})
    return recipe


def _passes_on(node: Node) -> bool:
    """Whether an operator is as wide as its readers. A table can read 16 bits and still write 8."""
    is_light = kind_of(node) in (Kind.ELEMENTWISE, Kind.MOVEMENT) and node.op != "prim.LOOKUP"
    return is_light and node.dtype.is_float and not _combines(node)


def _combines(node: Node) -> bool:
    return len({operand for operand in node.inputs if not operand.is_constant}) > 1


def _cost(node: Node) -> float:
    """Roughly what a layer costs, and so what reading 16 bits adds: twice the products, and twice the bytes."""
    if kind_of(node) is Kind.CONVOLUTION:
        products = node.size * node.inputs[1].size / node.shape[-1]
    else:
        products = node.size * node.inputs[0].shape[-1] if node.op == "tosa.MATMUL" else 0
    return products + _PER_ACTIVATION * max((x.size for x in node.inputs if not x.is_constant), default=0)

"""Finding the cheapest layers to give 16 bits, so that a model reaches a wanted accuracy."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from ..ir.dtypes import Array, DType
from ..ir.graph import Graph, Node
from ..lower.partition import partition
from ..lower.rules import Editor
from ..recipe import Recipe
from ..tosa.evaluate import to_numpy, to_torch
from ..tosa.interpret import interpret
from ..tosa.operators import Kind, kind_of
from .calibration import Calibrated
from .integers import quantise
from .plan import Plan
from .scheme import Schemes
from .thrift import thrifty_plan

Place = tuple[str, str]  # A section of the recipe, and a name in it.
Score = Callable[[list[Array]], float]

_PRODUCTS_PER_ELEMENT = 32  # What moving one element costs an NPU, in multiply-accumulates.


@dataclass
class Finding:
    recipe: Recipe
    before: float
    after: float


def search(
    calibrated: Calibrated, schemes: Schemes, editor: Editor, samples: Sequence[Array], score: Score, goal: float
) -> Finding:
    """The recipe that reaches `goal`, or else the one that comes closest.

    Places are ranked by the noise that widening them removes for its cost. How many of them it takes is then
    measured, on the integer graph.
    """

    def measured(recipe: Recipe) -> tuple[float, Plan]:
        plan = thrifty_plan(calibrated, Schemes(recipe, schemes.program), editor.target)
        return score(_simulate(plan, editor, samples)), plan

    before, plan = measured(schemes.recipe)
    if before >= goal:
        return Finding(schemes.recipe, before, before)
    parts = [quantise(step, plan, editor) for step in partition(plan.graph) if isinstance(step, Graph)]
    ranked = _ranked(plan, {node: noise for part in parts for node, noise in part.narrow.items()}, schemes)

    def widened(count: int) -> Recipe:
        recipe = replace(schemes.recipe, options=replace(schemes.recipe.options, weight_loss_db=0.0))
        for section, name in (place for places in ranked[:count] for place in places):
            recipe = recipe.with_settings(section, [name], {"activations": "int16"})
        return recipe

    too_few, enough = -1, len(ranked)
    after = measured(widened(enough))[0]
    while after >= goal and enough - too_few > 1:
        middle = (too_few + enough) // 2
        if (result := measured(widened(middle))[0]) >= goal:
            enough, after = middle, result
        else:
            too_few = middle
    return Finding(widened(enough), before, after) if after > before else Finding(schemes.recipe, before, before)


def _ranked(plan: Plan, rounded: dict[Node, float], schemes: Schemes) -> list[list[Place]]:
    """Sets of places that must be widened together for a tensor to keep 16 bits, the best bargain first."""
    program, graph = schemes.program, plan.graph
    readers: dict[Node, dict[Place, float]] = {}  # The layers and ports that a tensor ends in, and their costs.
    outputs: dict[Node, dict[Place, float]] = defaultdict(dict)
    for name, node in zip(program.output_names, graph.outputs, strict=False):
        outputs[node]["outputs", name] = node.size * _PRODUCTS_PER_ELEMENT
    for node in reversed([*graph.inputs, *graph.nodes()]):
        readers[node] = dict(outputs.get(node, {}))
        for user in (user for user in plan.users[node] if plan.widths.reads[user] is DType.INT8 and user.origin.op):
            if kind_of(user) in (Kind.ELEMENTWISE, Kind.MOVEMENT) and user.dtype.is_float and not _combines(user):
                readers[node] |= readers[user]
            else:
                readers[node]["calls", user.origin.name] = _cost(user)
    for name, node in zip(program.input_names, graph.inputs, strict=False):
        readers[node]["inputs", name] = node.size * _PRODUCTS_PER_ELEMENT
    gains: dict[tuple[Place, ...], float] = defaultdict(float)
    costs: dict[Place, float] = defaultdict(float)
    for node, noise in rounded.items():
        own = {("calls", node.origin.name): node.size * 2.0} if node.op == "tosa.GATHER" else {}
        gains[tuple(sorted(readers[node] | own))] += noise
        for place, cost in (readers[node] | own).items():
            costs[place] = max(costs[place], cost)
    order = sorted(filter(None, gains), key=lambda places: -gains[places] / sum(costs[place] for place in places))
    return [list(places) for places in order]


def _combines(node: Node) -> bool:
    return len({operand for operand in node.inputs if not operand.is_constant}) > 1


def _cost(node: Node) -> float:
    """Roughly what reading 16 bits adds: the products are done twice, and twice the bytes move."""
    if kind_of(node) is Kind.CONVOLUTION:
        products = node.size * node.inputs[1].size / node.shape[-1]
    else:
        products = node.size * node.inputs[0].shape[-1] if node.op == "tosa.MATMUL" else 0
    return products + _PRODUCTS_PER_ELEMENT * math.prod(node.inputs[0].shape)


@torch.no_grad()
def _simulate(plan: Plan, editor: Editor, samples: Sequence[Array]) -> list[Array]:
    """The outputs of the integer graph, with its CPU work, as real values."""
    graph, parts = plan.graph, [step for step in partition(plan.graph) if isinstance(step, Graph)]
    quantised = [quantise(part, plan, editor) for part in parts]
    rows = []
    for index in range(len(samples[0])):
        values = {node: to_torch(column[index : index + 1]) for node, column in zip(graph.inputs, samples, strict=True)}
        for part, integer in zip(parts, quantised, strict=True):
            given = zip(_on_cpu(part.inputs, values), integer.input_grids, strict=True)
            results = interpret(integer.graph, [to_torch(grid.encode(x) if grid else x) for x, grid in given])
            for node, codes, grid in zip(part.outputs, results, integer.output_grids, strict=True):
                values[node] = (codes.float() - grid.zero_point) * grid.scale if grid else codes
        rows.append(_on_cpu(graph.outputs, values))
    return [np.concatenate(column) for column in zip(*rows, strict=True)]


def _on_cpu(nodes: list[Node], known: dict[Node, torch.Tensor]) -> list[Array]:
    return [to_numpy(value) for value in interpret(Graph(list(known), nodes), list(known.values()))]

"""Moves that give 16 bits to tensors, weights and ports, ranked by the noise removed for the cycles."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..config.plan import Plan
from ..ir.dtypes import DType
from ..ir.graph import Node
from ..quantise.encodings import Encodings
from ..quantise.precision.attribution import attribute
from ..quantise.sharing import only_selects
from ..runtime.accuracy.parts import OutputPart, Purpose
from ..runtime.module import Module
from ..runtime.preparing import Prepared
from ..tosa.operators import Kind, kind_of
from .moves import Move, Path, Place

Cycles = Mapping[str, int]  # By call.

WIDE = {"activations": "int16"}
EXACT_WEIGHTS = Move(options={"weight_loss_db": 0.0})  # No accuracy is traded for smaller weights.
_SECOND_PASS = 1.5  # int16 weights are a second run of the layer, and a sum.
_LEAST_COST = 1e-3


def moves(module: Module, methods: Mapping[str, Prepared], with_reductions: bool) -> list[Move]:
    """Not yet priced. A recipe names calls and ports alike in all methods, so those of one name add up."""
    noises: dict[tuple[tuple[Place, ...], str], float] = defaultdict(float)
    for name, method in methods.items():
        if encodings := method.encodings:
            views = partial(_views, module.parts[name], method, module.programs[name].output_names)
            found, readers = attribute(encodings, views, with_reductions), readers_of(encodings)
            for node, noise in found.activations.items():
                noises[tuple(sorted(readers[node])), "activations"] += noise
            for conv, noise in found.weights.items():
                noises[(("calls", conv.origin.name),) * bool(conv.origin.op), "weights"] += noise
    return [
        Move({place: {key: "int16"} for place in places}, noise=-noise)
        for (places, key), noise in noises.items()
        if places
    ]


def ranked(
    start: Plan, found: Sequence[Move], methods: Mapping[str, Prepared], cycles: Callable[[Plan], Cycles]
) -> Path:
    """The back end prices the model as it is, and with all activations widened."""
    activations = [move for move in found if WIDE in move.settings.values()]
    narrow, wide = cycles(start), cycles(Path(start, activations).end)
    sizes: Counter[Place] = Counter()
    for method in methods.values():
        graph, program = method.graph, method.program
        for node in graph.nodes():
            sizes["calls", node.origin.name] += 0 if node.is_constant else node.size
        for section, names, nodes in (
            ("inputs", program.input_names, graph.inputs),
            ("outputs", program.output_names, graph.outputs),
        ):
            sizes.update({(section, name): node.size for name, node in zip(names, nodes, strict=False)})
    whole = sum(narrow.values())

    def cost(place: Place, is_weights: bool) -> float:
        if place[0] != "calls" or not whole:  # Ports, and targets without an estimate, go by their share of the bytes.
            return (1 + is_weights) * sizes[place] / max(sizes.total(), 1)
        before, after = narrow.get(place[1], 0), wide.get(place[1], 0)
        return (_SECOND_PASS * max(before, after) if is_weights else max(after - before, 0.1 * before)) / whole

    priced = [
        replace(move, cost=_LEAST_COST + sum(cost(place, own != WIDE) for place, own in move.settings.items()))
        for move in found
    ]
    return Path(start, [EXACT_WEIGHTS, *sorted(priced, key=lambda move: move.noise / move.cost)])


def throughout(plan: Plan, methods: Mapping[str, Prepared]) -> Move:
    """Plain int16, behind the ports that a plan has."""
    ports = [("inputs", name) for method in methods.values() for name in method.program.input_names]
    ports += [("outputs", name) for method in methods.values() for name in method.program.output_names]
    kept = {at: {"activations": plan.recipe.sections[at[0]].get(at[1], {}).get("activations", "int8")} for at in ports}
    return Move(kept, WIDE, cost=1.0)


def readers_of(encodings: Encodings) -> dict[Node, set[Place]]:
    """For each tensor, the layers and ports that must be widened together for it to keep 16 bits."""
    program, graph, reads = encodings.schemes.program, encodings.graph, encodings.precisions.reads
    readers: dict[Node, set[Place]] = defaultdict(set)
    for name, node in zip(program.output_names, graph.outputs, strict=False):
        readers[node].add(("outputs", name))
    for node in reversed(encodings.users):
        for user in (user for user in encodings.users[node] if reads[user] is DType.INT8 and user.origin.op):
            if not _passes_on(user):
                readers[node].add(("calls", user.origin.name))
            # What only passes codes on needs readers that take them too.
            if _passes_on(user) or (only_selects(user) and user.dtype.is_float):
                readers[node] |= readers[user]
    for name, node in zip(program.input_names, graph.inputs, strict=False):
        readers[node].add(("inputs", name))
    for node in (node for node in encodings.users if node.op == "tosa.GATHER"):
        readers[node].add(("calls", node.origin.name))
    return readers


def _passes_on(node: Node) -> bool:
    """Whether an operator is as wide as its readers. A table can read 16 bits and still write 8."""
    is_light = kind_of(node) in (Kind.ELEMENTWISE, Kind.MOVEMENT) and node.op != "prim.LOOKUP"
    return is_light and node.dtype.is_float and len({x for x in node.inputs if not x.is_constant}) <= 1


def _views(
    parts: Sequence[OutputPart], method: Prepared, names: Sequence[str], index: int, output: Tensor
) -> list[Tensor]:
    """The parts of an output as they are judged, stacked over samples. Ports in other forms have evened them out."""
    program = method.program
    name = program.output_names[index] if index < len(program.output_names) else None
    if name not in names or name in program.channels:
        return []
    return [view for part in parts if names[part.output] == name for view in _view(part, output)]


def _view(part: OutputPart, output: Tensor) -> Iterator[Tensor]:
    rows = output[
        (
            torch.arange(len(output)).reshape(-1, *(1,) * (output.ndim - 1)),
            *map(torch.from_numpy, part.index(output.shape[1:])),
        )
    ]
    rows = rows[..., None] if part.axis is None else rows.movedim(part.axis + 1, -1)
    kept = torch.from_numpy(~part.is_masked(rows.detach().numpy()))
    if part.gate is not None:
        counted = torch.zeros(len(rows), rows[0].numel() // rows.shape[-1], dtype=torch.bool)
        for own, sample in zip(counted, output.detach().numpy(), strict=True):
            own[part.counted(sample)] = True
        kept &= counted.reshape(*rows.shape[:-1], 1)
    if part.purpose is Purpose.RELATIVE:
        yield rows / rows.detach().abs().clamp(min=1e-30)
    elif part.purpose is Purpose.LOGITS and rows.shape[-1] > 1:
        rows = rows.where(kept, 0)
        yield (rows - rows.sum(-1, keepdim=True) / kept.sum(-1, keepdim=True).clamp(min=1)).where(kept, 0)
    else:
        yield (rows - torch.tensor(part.centre)).where(kept, 0)

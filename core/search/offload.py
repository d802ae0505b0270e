"""Placement by cost: which work is cheaper on the CPU than on the NPU, with the hand-over counted."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from ..artifact.assemble import Assembly, Part, plain_port
from ..artifact.firmware.host import Host
from ..config.options import Options
from ..errors import Rejected
from ..extension.records.backends import Estimate
from ..extension.records.formats import CpuStep
from ..frontend.calls import Placeholder, convert
from ..ir.graph import PICK, Graph, Node, Origin, runs_on_cpu
from ..ir.ports import Port
from ..passes.optimise.algebra import has_fixed_weights
from ..passes.partition import CpuGraph, ends
from ..pipeline import Fidelity, Trial, compiled, legalised, quantised
from ..runtime.module import Module
from ..runtime.preparing import Prepared
from .moves import Move
from .trials import Trials

Price = Callable[[Graph], Estimate]  # Of a partition by itself, on the CPU if it is a `CpuGraph`.

REASON = "it is cheaper there, by estimate"
_ELEMENTS_A_CYCLE = 16  # No CPU is faster, so a layer that the NPU does at this rate need not be priced.
_FAR_FASTER, _FAR_FEWER = 4, 1_000_000  # Times, and cycles: what makes a mixed build worth having unasked.
_MANY_PASSES = 200  # Nodes of one call. So many also cost much flash, and a minute of compiling.
_VIEWS = ("tosa.RESHAPE", "tosa.TRANSPOSE")


def moved_calls(module: Module, trials: Trials) -> Move | None:
    """PyTorch calls whose own kernels do better. They are found before the back end spends minutes on them."""
    request, plugins = module.request, module.request.plugins
    host, found = Host(request.host, plugins), {}
    for name, program in module.programs.items():
        if request.host and any(plugins.kernels(node.op, request.host) for node in program.graph.nodes()):
            method = trials(trials.start, Fidelity.DRAFT).methods[name]
            price, options = partial(_price, module, method), request.recipe.options
            with suppress(Rejected):
                found[name] = _cheaper_calls(
                    method.program.graph,
                    method.graph,
                    host,
                    price,
                    options,
                    request.target.capabilities.hand_over_cycles,
                )
    return Move(placements={name: {"cheaper": own} for name, own in found.items()}) if any(found.values()) else None


def moved_nodes(module: Module, trial: Trial) -> Move | None:
    """Parts of the quantised graph that the CPU's back end does better."""
    found = {
        name: frozenset(
            _cheaper_nodes(
                assembly,
                partial(_price, module, trial.methods[name]),
                module.request.target.capabilities.hand_over_cycles,
            )
        )
        for name, assembly in trial.assemblies.items()
        if "hop" not in assembly.manifest  # Its layers would be priced for the whole window.
    }
    return Move(placements={name: {"nodes": own} for name, own in found.items()}) if any(found.values()) else None


def _price(module: Module, method: Prepared, source: Graph) -> Estimate:
    (part,) = quantised(module, method, [source])
    assert isinstance(part, Part)
    target, quick = method.context_for(source).target, module.request.recipe.options.quickest()
    guess = module.request.plugins.backend(target).rough_estimate
    rough = guess(legalised(module, method, part).finished, target) if guess else None
    return rough or compiled(module, method, part, quick, None).compiled.estimate or Estimate(0, 0, 0)


def _cheaper_calls(
    source: Graph, lowered: Graph, host: Host, price: Price, options: Options, hand_over: int
) -> dict[Origin, str]:
    """The PyTorch calls whose own kernels beat what they were lowered to, or that do not fit the RAM that way.

    Unless the user names the CPU, a call must be far slower on the NPU.
    """
    layers, readers, users, found = _by_layer(lowered.nodes()), source.users(), lowered.users(), {}
    for call in source.nodes():
        nodes = layers.get(call.origin, [])
        factor, least = (1, 0) if options.cpu else (_FAR_FASTER, _FAR_FEWER * (len(nodes) < _MANY_PASSES))
        if not (host.target and host.plugins.kernels(call.op, host.target)) or any(map(runs_on_cpu, nodes)):
            continue
        routine, work = host.work(_as_step(call, readers[call]), lambda _: None).routine, sum(map(_work, nodes))
        # An NPU does about an element a cycle.
        if not routine or work < max(routine.cycles, hand_over, 0 if options.ram else least):
            continue
        on_cpu, on_npu = (
            routine.cycles + hand_over + _copies(call.inputs),
            price(Graph(*ends(nodes, users, lowered.outputs))),
        )
        if on_npu.cycles > max(factor * on_cpu, on_cpu + least) or on_npu.ram_bytes > options.budgets()[0]:
            found[call.origin] = f"{REASON}: {on_cpu:,} cycles against {on_npu.cycles:,}. --strict keeps it on the NPU"
    return found


def _cheaper_nodes(assembly: Assembly, price: Price, hand_over: int) -> set[Node]:
    """Whole layers, the products in them, and partitions too small for their hand-over.

    Layers with weights stay: they wait on flash, which the CPU's estimate knows nothing of.
    """
    savings, moved = _Savings(assembly.graph, price), set[Node]()
    for part in assembly.parts:
        nodes = [node for node in part.source.nodes() if not node.is_constant]
        cycles = part.compiled.estimate.cycles if part.compiled.estimate else 0
        if len(assembly.steps) > 1 and savings.saving(nodes, cycles + hand_over) > 0:
            moved.update(nodes)
    layers = _by_layer(node for part in assembly.parts for node in part.source.nodes())
    for origin, cycles in _spent(assembly).items():
        if cycles > hand_over and (nodes := layers.get(origin, [])):
            products = [savings.with_views(node) for node in nodes if node.op == "tosa.MATMUL"]
            choices = [
                (savings.saving(nodes, cycles), nodes),
                (sum(map(savings.saving, products)), [node for product in products for node in product]),
            ]
            saving, best = max(choices, key=lambda choice: choice[0])
            inputs, outputs = ends(best, savings.users, assembly.graph.outputs)
            moved.update(best if saving > hand_over + _copies(inputs + outputs) else ())
    return moved


class _Savings:
    def __init__(self, graph: Graph, price: Price) -> None:
        self.users, self._results, self._price = graph.users(), set(graph.outputs), price
        self._known: dict[Any, float] = {}  # A model repeats its layers.

    def saving(self, nodes: Sequence[Node], on_npu: float | None = None) -> float:
        if any(map(has_fixed_weights, nodes)):
            return 0
        on_npu = self._cycles(Graph, nodes) if on_npu is None else on_npu
        if on_npu == float("inf") or on_npu * _ELEMENTS_A_CYCLE < sum(map(_work, nodes)):
            return 0
        return max(on_npu - self._cycles(CpuGraph, nodes), 0)

    def with_views(self, product: Node) -> list[Node]:
        """A product, with the transposes that only it reads. A CPU can read an operand either way round."""

        def views(node: Node) -> Iterator[Node]:
            for x in node.inputs:
                if x.op in _VIEWS and self.users[x] == [node] and x not in self._results and _keeps_matrices(x):
                    yield from (*views(x), x)

        return [*dict.fromkeys(views(product)), product]

    def _cycles(self, kind: type[Graph], nodes: Sequence[Node]) -> float:
        key = kind, *((node.op, node.shape, *(x.shape for x in node.inputs)) for node in nodes)
        if key not in self._known:
            self._known[key] = float("inf")
            with suppress(Rejected):
                self._known[key] = self._price(kind(*ends(nodes, self.users, self._results))).cycles
        return self._known[key]


def _by_layer(nodes: Iterable[Node]) -> dict[Origin, list[Node]]:
    layers: dict[Origin, list[Node]] = defaultdict(list)
    for node in nodes:
        if not node.is_constant:
            layers[node.origin].append(node)
    return layers


def _keeps_matrices(view: Node) -> bool:
    return view.op == "tosa.RESHAPE" or view.attrs["perms"][:-2] == tuple(range(view.rank - 2))


def _work(node: Node) -> int:
    if node.op == "tosa.MATMUL":
        return node.size * node.inputs[0].shape[-1]
    return 0 if node.op in _VIEWS or node.op.startswith("prim.") else node.size


def _copies(crossing: Sequence[Node]) -> int:
    return sum(node.size for node in crossing if not node.is_constant) // 2


def _spent(assembly: Assembly) -> Counter[Origin]:
    spent: Counter[Origin] = Counter()
    for operation in assembly.operations(assembly.parts):
        spent[operation.origin] += operation.cycles
    return spent


def _as_step(call: Node, users: Sequence[Node]) -> CpuStep:
    def port(node: Node) -> Port:
        return plain_port(node.origin.name, node.shape, node.dtype)

    inputs, picked = tuple(map(port, call.inputs)), {x.attrs["index"]: port(x) for x in users if x.op == PICK}
    outputs = tuple(map(picked.get, range(call.attrs["results"]))) if "results" in call.attrs else (port(call),)
    arguments = convert(call.attrs["arguments"], Placeholder, lambda slot: inputs[slot.index])
    return CpuStep(call.op, call.origin.layer, arguments, inputs, outputs)

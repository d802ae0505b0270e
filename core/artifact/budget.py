"""Refusing a model that does not fit its board, with the tensors to blame."""

from collections.abc import Iterable
from itertools import accumulate

from ..errors import ArmpipeError
from ..extension.records.backends import Estimate
from ..extension.records.formats import Schedule
from ..ir.dtypes import DType
from ..ir.graph import Graph, Node
from ..report.summary import size
from .assemble import Assembly
from .schema import Costs

_NAMED = 4


def require_fit(assembly: Assembly, ram: float, flash: float) -> None:
    for part in assembly.parts:
        if part.compiled.estimate:
            _require_partition_fit(part.compiled.graph, part.compiled.estimate, ram, flash)
    _require_flash_fit(assembly.costs, len(assembly.parts), flash)
    if assembly.schedule and (needed := assembly.costs["ram_bytes"]) > ram:
        raise ArmpipeError(
            f"the model needs {needed:,} bytes of RAM, over the budget of {int(ram):,}: "
            f"{_shares(assembly.schedule, needed)}. Use a smaller input, or fewer channels in those layers"
        )


def _shares(schedule: Schedule, needed: int) -> str:
    buffers = {
        x.port.name: x.port
        for task in schedule.tasks
        for x in (*task.inputs, *task.outputs)
        if x and x.offset is not None
    }
    largest = sorted(buffers.values(), key=lambda port: -port.nbytes)[:_NAMED]
    arena = min(schedule.arena_bytes, needed - schedule.cache_bytes)  # That of a method shrinks once it is linked.
    parts = {"cache": schedule.cache_bytes, "state": needed - arena - schedule.cache_bytes}
    return (
        "".join(f"{size(count)} of {name}, " for name, count in parts.items() if count)
        + f"an arena of {size(arena)}. The largest tensors between its steps are "
        + ", ".join(f"{port.name} ({port.dtype}{list(port.shape)}, {size(port.nbytes)})" for port in largest)
    )


def _require_partition_fit(graph: Graph, estimate: Estimate, ram: float, flash: float) -> None:
    if estimate.ram_bytes > ram:
        raise ArmpipeError(
            f"the model needs {size(estimate.ram_bytes)} of RAM in the smallest schedule found, over the budget of "
            f"{size(int(ram))}. At the peak it holds {_largest(_at_peak(graph))}. Use a smaller input, "
            "or fewer channels in those layers"
        )
    if estimate.flash_bytes > flash:
        constants = (node for node in graph.nodes() if node.is_constant)
        raise ArmpipeError(
            f"the model needs {size(estimate.flash_bytes)} of flash, over the budget of {size(int(flash))}. Before "
            f"compression its largest constants are {_largest(constants)}. Try a larger --weight-loss-db, "
            "or int4 weights for those layers"
        )


def _require_flash_fit(costs: Costs, partitions: int, flash: float) -> None:
    """Each partition fits, but they share the flash with each other and with the CPU's tables."""
    if costs.get("flash_bytes", 0) > flash:
        raise ArmpipeError(
            f"the model needs {size(costs['flash_bytes'])} of flash, over the budget of {size(int(flash))}, in "
            f"{partitions} partitions and {size(costs['cpu_flash_bytes'])} of tables for the CPU"
        )


def _bytes(node: Node) -> int:
    return node.size * node.dtype.bits // 8


def _largest(nodes: Iterable[Node]) -> str:
    chosen = sorted(nodes, key=_bytes, reverse=True)[:_NAMED]
    return ", ".join(f"{node.origin.layer} ({node.dtype}{list(node.shape)}, {size(_bytes(node))})" for node in chosen)


def _at_peak(graph: Graph) -> list[Node]:
    """The tensors alive when most bytes are. A back end may still compute a chain of them in strips."""
    users = graph.users()
    # Accumulators, and results that the next operator finishes in the same pass, never reach memory.
    stored_in: dict[Node, list[Node]] = {node: [node] for node in graph.inputs}
    born = dict.fromkeys(graph.inputs, 0)
    last_read: dict[Node, int] = {}
    nodes = graph.nodes()
    for step, node in enumerate(nodes, start=1):
        read = [tensor for operand in node.inputs for tensor in stored_in[operand]]
        last_read |= dict.fromkeys(read, step)
        is_fused = [user.op for user in users[node]] in (["tosa.CLAMP"], ["tosa.TABLE"])
        is_passing = (
            node.is_constant or node.op == "tosa.RESHAPE" or node.dtype in (DType.INT32, DType.INT48) or is_fused
        )
        stored_in[node] = list(dict.fromkeys(read)) if is_passing else [node]
        if not is_passing:
            born[node] = step
    last_read |= {tensor: len(nodes) for node in graph.outputs for tensor in stored_in[node]}
    change = [0] * (len(nodes) + 2)
    for node, step in born.items():
        change[step] += _bytes(node)
        change[last_read.get(node, step) + 1] -= _bytes(node)
    held = list(accumulate(change))
    peak = held.index(max(held))
    return [node for node, step in born.items() if step <= peak <= last_read.get(node, step)]

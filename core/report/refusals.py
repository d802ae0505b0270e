"""Why the best build that the search found cannot ship: the budget or the accuracy, the cause, and a way forward."""

import math
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate

from ..artifact.assemble import Assembly
from ..artifact.schema import Costs
from ..errors import ArmpipeError
from ..extension.records.backends import Estimate
from ..extension.records.formats import Schedule
from ..ir.dtypes import DType
from ..ir.graph import Graph, Node
from ..pipeline import Trial
from ..runtime.accuracy.parts import Purpose
from ..runtime.module import Module
from ..search.goal import RUINED_DB, RUINED_KEPT, Goal, Unit
from ..search.solve import Solution
from .summary import size
from .warnings import no_room

_NAMED = 4
_MEMORIES = {"ram": "RAM", "flash": "flash"}


def require_shippable(module: Module, solution: Solution) -> None:
    goal, trial = solution.goal, solution.trial
    if goal.over(trial) == {"latency"}:
        raise ArmpipeError(_too_slow(solution))
    if goal.excess(trial):
        (_, ram), (_, flash) = goal.needs(trial)["ram"], goal.needs(trial)["flash"]
        if len(trial.assemblies) == 1:
            _require_fit(next(iter(trial.assemblies.values())), ram, flash)
        raise ArmpipeError(
            f"the methods together need {_overrun(goal, trial)}; leave one out with --method, or make their layers or "
            "their state smaller"
        )
    if solution.rival:
        raise ArmpipeError(
            f"the accuracy and the budget conflict. The build that gives {_accuracy(goal, solution.rival)} needs "
            f"{_overrun(goal, solution.rival)}. Within the budget the best gives {_accuracy(goal, trial)}"
            f"{_fastest_usable(solution)}. Raise the budget, or accept less with a lower goal"
        )
    if goal.is_ruined(trial):
        raise ArmpipeError(_ruin(module, solution))


def _too_slow(solution: Solution) -> str:
    goal, trial = solution.goal, solution.trial
    accuracy = f", and gives {_accuracy(goal, trial)}" if goal.is_judged else ""
    lossy = "" if goal.may_compress else ". Only a float model with real samples can be compressed to go faster"
    return f"the fastest build found needs {_overrun(goal, trial)}{accuracy}{_fastest_usable(solution)}{lossy}"


def _fastest_usable(solution: Solution) -> str:
    if not (usable := solution.usable) or usable is solution.trial or usable is solution.rival:
        return ""
    milliseconds, _ = solution.goal.needs(usable)["latency"]
    return f". The fastest that is not ruined takes {_time(milliseconds)}, with {_accuracy(solution.goal, usable)}"


def _time(milliseconds: float) -> str:
    """Rounded up, so that it serves as a budget."""
    digits = 2 - math.floor(math.log10(milliseconds))
    return f"{math.ceil(milliseconds * 10**digits) / 10**digits:g} ms"


def _overrun(goal: Goal, trial: Trial) -> str:
    return " and ".join(
        f"{_time(needed)} by estimate, over the budget of {budget:g} ms"
        if name == "latency"
        else f"{int(needed):,} bytes of {_MEMORIES[name]}, over the budget of {size(int(budget))}"
        for name, (needed, budget) in goal.needs(trial).items()
        if needed > budget
    )


def _accuracy(goal: Goal, trial: Trial) -> str:
    judgement = goal.judge(trial)
    if goal.is_stated and not goal.is_low(trial):
        return f"{judgement.lowest:.{4 if goal.unit is Unit.METRIC else 1}f} {goal.unit}"
    name, errors = judgement.worst
    decisions = f"about {errors.expected_agreement:.0%} of the float model's decisions"
    if errors.part.purpose is Purpose.CLASSES:
        return f"{decisions} on {name}"
    return f"{errors.sqnr_db:.1f} dB on {name}" + f" and {decisions}" * errors.part.decides


def _ruin(module: Module, solution: Solution) -> str:
    goal, trial, noise = solution.goal, solution.trial, Counter[str]()
    for part in (part for each in trial.assemblies.values() for part in each.parts + each.cpu_parts):
        noise.update({origin.layer: share for origin, share in part.quantised.noise.items()})
    layers = ", ".join(layer for layer, _ in noise.most_common(3)) or "no layer in particular"
    cause = f"Most noise comes from {layers}{no_room(module.request.target)}"
    if unbounded := " and ".join(
        x.unbounded for x in (module.check.methods.values() if module.check else ()) if x.unbounded
    ):
        cause = (
            f"The state {unbounded} grows without end, and no scale can hold it for ever. Bound it in the model, as "
            "with a clamp or a decay; or, if the firmware resets it, calibrate on several sequences of full length"
        )
    elif solution.int16_helps:
        cause += ". With --activations int16 in place of the precision that was given, it is usable"
    elif goal.may_widen and "int16" in module.request.target.features:
        cause += ", and 16 bits do not mend it"
    hints = "".join(f" Note that {notice}." for program in module.programs.values() for notice in program.notices)
    return (
        f"the build would not do its task: it gives {_accuracy(goal, trial)}, and the least that ships is "
        f"{RUINED_DB:g} dB and {RUINED_KEPT:.0%} of decisions. {cause}.{hints} Nothing was written. If that output is "
        "read wrongly, say what it is for with --output-kind; --min-sqnr 0 accepts any accuracy"
    )


def _require_fit(assembly: Assembly, ram: float, flash: float) -> None:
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

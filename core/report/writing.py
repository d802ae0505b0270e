"""Writing a compile's report, from what its stages gave."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from importlib.metadata import version
from typing import cast

from ..artifact.assemble import Assembly
from ..artifact.firmware.names import identifier
from ..artifact.manifest import CONSTANTS
from ..artifact.repairs import entries
from ..artifact.schema import (
    FORMAT,
    Costs,
    CpuLayer,
    Delivered,
    Layer,
    OnBoard,
    RepairEntry,
    Report,
    SearchEntry,
    Turn,
    Verification,
)
from ..extension.records.formats import CpuStep, NpuStep, Task
from ..extension.request import Request
from ..ir.graph import PICK, Graph, Node, Origin, runs_on_cpu
from ..runtime.execution import has_stream
from ..runtime.module import Module
from ..runtime.preparing import Prepared
from ..runtime.verification import Probe, digest
from ..search import offload
from ..search.solve import Solution
from ..tosa.operators import features_needed
from .methods import joined
from .records import recipe_files, search_entry
from .warnings import accuracy_notices, search_notices

_DISTRIBUTIONS = ("armpipe", "torch", "tosa-tools", "ethos-u-vela")


def written(module: Module, solution: Solution, is_survey: bool = False) -> tuple[Report, dict[str, bytes]]:
    """The report and the other files. A survey's data is made up, so it says nothing of accuracy."""
    request, search = module.request, search_entry(solution)
    files, reports = recipe_files(solution, search) | dict(request.board.files if request.board else {}), {}
    for name, assembly in solution.trial.linked.items():
        prefix = f"{identifier(name)}." * (len(module.programs) > 1)
        repairs, faults = entries((solution.repairs or {}).get(name, ()), prefix)
        verification = _verification(module, assembly, (solution.executed or {})[name], repairs)
        reports[name] = _of_method(module, solution, name, search, verification, is_survey)
        own = assembly.files()
        if prefix and CONSTANTS in own:
            reports[name]["constants"], own[prefix + CONSTANTS] = prefix + CONSTANTS, own.pop(CONSTANTS)
        files |= own | faults
    report = joined(reports, solution.trial.costs, files) if len(reports) > 1 else next(iter(reports.values()))
    report["notices"] += _notices(request, solution.trial.costs)
    return report, files


def _verification(
    module: Module, assembly: Assembly, executed: Sequence[Sequence[Probe]], repairs: list[RepairEntry]
) -> Verification | None:
    if not has_stream(assembly.manifest, module.request.backend):
        return None
    noise = [sum(probe.is_noise for probe in probes) for probes in executed]
    return {
        "verified": module.request.recipe.options.verify and all(executed),
        "samples": min((len(probes) - count for probes, count in zip(executed, noise, strict=True)), default=0),
        "noise_samples": min(noise, default=0),
        "repairs": repairs,
        "digest": digest(assembly.partitions()),
    }


def _of_method(
    module: Module,
    solution: Solution,
    name: str,
    search: SearchEntry | None,
    verification: Verification | None,
    is_survey: bool,
) -> Report:
    request, method, assembly = module.request, solution.trial.methods[name], solution.trial.linked[name]
    program, accuracy = method.program, (solution.accuracy or {}).get(name)
    nodes = [node for part in (*assembly.parts, *assembly.cpu_parts) for node in part.compiled.graph.nodes()]
    needs = {feature for node in nodes for feature in features_needed(node)}
    needs |= {"doubleround" for node in nodes if node.attrs.get("double_round")}
    needs = needs if needs & {"INT", "FP"} else needs | {"INT" if request.target.quantised else "FP"}
    on_cpu, layers = _on_cpu(assembly), _layers(assembly, is_cpu=bool(request.backend.routine))
    board = cast(OnBoard, request.board_keys())
    return {
        "format": FORMAT if "cpu_partitions" in assembly.manifest else 1,
        "name": identifier(request.recipe.options.name or ""),
        **assembly.manifest,
        "versions": {name: version(name) for name in _DISTRIBUTIONS},
        "estimator": request.backend.estimator,
        "profiles": sorted(filter(str.isupper, needs)),
        "extensions": sorted(filter(str.islower, needs)),
        "operators": program.layer_count or len(_calls(program.graph)),
        "cpu_ops": dict(Counter(origin.op for origin in on_cpu)),
        "cpu_layers": [_cpu_layer(origin, method, request) for origin in on_cpu],
        "layers": layers,
        "schedule": [
            {"layer": each.origin.layer, "cycles": each.cycles, "sram_bytes": each.sram_bytes}
            for each in assembly.operations(assembly.parts)
        ],
        "timeline": _timeline(assembly),
        **assembly.costs,
        **board,
        **module.about[name],
        **Delivered(),
        "preprocessing": request.preprocessing.to_json(),
        "output_parts": [part.to_json() for part in module.parts[name]],
        "input_limits": _input_limits(method),
        "came_quantised": program.is_integer,
        "accuracy": accuracy,
        "evaluation": None,
        "search": search,
        "verification": verification,
        "notices": [
            *program.notices,
            *_hop_notices(assembly),
            *_requantised_notices(assembly),
            *(
                accuracy_notices(request.target, module.programs[name].output_names, layers, accuracy)
                if accuracy and not is_survey
                else ()
            ),
            *(search_notices(request.target, layers, accuracy, search) if search else ()),
            *_repair_notices(verification),
            *_missing_kernel_notices(assembly),
        ],
        "seconds": module.progress.seconds(),
        "emitted": {},
        "files": [],
    }


def _input_limits(method: Prepared) -> dict[str, list[float | None]]:
    ranges = method.encodings.clip_ranges if method.encodings else {}
    return {
        name: [float(end) if math.isfinite(end) else None for end in ranges[node]]
        for name, node in zip(method.program.input_names, method.graph.inputs, strict=False)
        if any(map(math.isfinite, ranges.get(node, ())))
    }


def _calls(graph: Graph) -> list[Origin]:
    return [node.origin for node in graph.nodes() if runs_on_cpu(node) and node.op != PICK]


def _on_cpu(assembly: Assembly) -> list[Origin]:
    """The calls that the CPU does all or some of."""
    cpu_nodes = {node for part in assembly.cpu_parts for node in part.source.nodes() if not node.is_constant}
    layers = dict.fromkeys(node.origin for node in assembly.graph.nodes() if node in cpu_nodes and node.origin.op)
    return [*_calls(assembly.graph), *layers]


def _call_tasks(assembly: Assembly) -> list[tuple[Node, Task]]:
    nodes = (step for step in assembly.steps if isinstance(step, Node) and step.op != PICK)
    tasks = assembly.schedule.tasks if assembly.schedule else ()
    return list(
        zip(nodes, (x for x in tasks if isinstance(x.step, CpuStep) and x.step.op != CpuStep.TOSA), strict=False)
    )


def _timeline(assembly: Assembly) -> list[Turn]:
    turns: list[Turn] = []
    partitions = iter(assembly.manifest["partitions"])
    for task in assembly.schedule.tasks if assembly.schedule else ():
        work = task.step.layer if isinstance(task.step, CpuStep) else "hand-over"
        if turns and (turns[-1]["processor"], turns[-1]["work"]) == ("cpu", work):
            turns[-1]["cycles"] += task.cycles
        elif task.cycles:
            turns.append({"processor": "cpu", "work": work, "cycles": task.cycles})
        if isinstance(task.step, NpuStep):
            entry = next(partitions)
            turns.append({"processor": "npu", "work": entry["tosa"], "cycles": entry.get("cycles", 0)})
    return turns


def _layers(assembly: Assembly, is_cpu: bool) -> list[Layer]:
    """A row for each layer that costs cycles or adds noise. What was folded into a layer counts with it."""
    cycles: Counter[Origin] = Counter()
    macs: Counter[Origin] = Counter()
    moving: Counter[Origin] = Counter()
    sparse = {each.origin for each in assembly.operations(assembly.parts) if each.sparse}
    noise: dict[Origin, float] = defaultdict(float)
    on_cpu: Counter[Origin] = Counter()
    for node, task in _call_tasks(assembly):
        on_cpu[node.origin] += task.cycles
    parts = [(part, on_cpu if is_cpu else cycles) for part in assembly.parts]
    for part, spent in [*parts, *((part, on_cpu) for part in assembly.cpu_parts)]:
        for operation in assembly.operations([part]):
            spent[operation.origin] += operation.cycles
            macs[operation.origin] += operation.macs
            moving[operation.origin] += operation.memory_cycles
            noise[operation.origin] += 0
        for origin, share in part.quantised.noise.items():
            noise[origin] += share
    return [
        Layer(
            name=at.name,
            op=at.op,
            module=at.module,
            source=at.source,
            layer=at.layer,
            cycles=cycles[at],
            macs=macs[at],
            noise=noise[at],
            cpu_cycles=on_cpu[at],
            memory_cycles=moving[at],
            sparse=at in sparse,
        )
        for at in dict.fromkeys([*noise, *on_cpu])
    ]


def _cpu_layer(origin: Origin, method: Prepared, request: Request) -> CpuLayer:
    """With the limits of a declined operator, and how to lower it after all."""
    advice, reason = "", method.reasons.get(origin, offload.REASON)
    if origin in method.declined and not origin.op.startswith("torch."):
        limits = " ".join(request.plugins.limits(origin.op, request.target))
        advice = f"Limits on {request.target.name}: {limits} " * bool(limits)
        is_own = limits and not origin.op.startswith("aten.")  # A custom operator's plugin has stated those.
        advice += (
            "Its plugin sets them." if is_own else f"To lower it yourself: armpipe new-plugin NAME --op {origin.op}"
        )
    return {"layer": origin.layer, "op": origin.op, "source": origin.source, "reason": reason, "advice": advice}


def _hop_notices(assembly: Assembly) -> list[str]:
    if not (hop := assembly.manifest.get("hop")) or hop["share"] < min(3 * hop["step"] / hop["window"], 0.9):
        return []
    cause = "its later layers read the whole window"
    if "padded" in hop:
        cause = f"{hop['padded']} pads along time, so the window's edges are computed again; train without that padding"
    return [f"with --hop each call still makes {hop['share']:.0%} of the window's multiplications, because {cause}"]


def _requantised_notices(assembly: Assembly) -> list[str]:
    layers = list(
        dict.fromkeys(
            origin.layer for part in (*assembly.parts, *assembly.cpu_parts) for origin in part.quantised.requantised
        )
    )
    named = ", ".join(layers[:3]) + f" and {len(layers) - 3} more layers" * (len(layers) > 3)
    notice = (
        f"the weights of {named} came quantised, and were quantised again. To keep their integers, give them one "
        "scale for each output channel, no zero point, and no more bits than --weights has"
    )
    return [notice] if layers else []


def _repair_notices(verification: Verification | None) -> list[str]:
    return [
        f"the command stream was wrong at {each['layer']} ({each['op']}): {each['fault']}. To put it right, "
        f"{each['remedy']}. Please send {each['tosa']} with a bug report"
        for each in (verification["repairs"] if verification else ())
    ]


def _missing_kernel_notices(assembly: Assembly) -> list[str]:
    layers = ", ".join(str(node.origin) for node, task in _call_tasks(assembly) if not task.routine)
    notice = f"there is no C for {layers}, which the CPU's cycles leave out. A plugin can bring a kernel for it"
    return [notice] if layers else []


def _notices(request: Request, costs: Costs) -> list[str]:
    broken = [f"the plugin {name} is broken and was left out: {why}" for name, why in request.plugins.broken.items()]
    if not (board := request.board):
        return broken
    of_size = board.review(costs.get("ram_bytes", 0), costs.get("flash_bytes", 0)) if board.review else ()
    return [*board.notices, *of_size, *broken]

"""Executing the trial that ships, and repairing it until it gives its TOSA's bits."""

from collections.abc import Mapping
from dataclasses import replace

from ..artifact.assemble import Assembly
from ..artifact.repairs import MOST_REPAIRS, Repaired
from ..errors import ArmpipeError, Rejected
from ..pipeline import Trial, assembled, job_of, link
from ..runtime.execution import has_stream
from ..runtime.module import Module
from ..runtime.probes import probes_of
from ..runtime.selfcheck import Probes
from ..runtime.verification import Difference, Probe, first_difference

Executed = dict[str, list[list[Probe]]]  # By method and partition.


def verified(
    module: Module, trial: Trial, seen: Mapping[str, Probes], repairs: Mapping[str, list[Repaired]]
) -> tuple[Trial, Executed]:
    """Linked streams ship, so those are executed. If one is wrong, the back end's own are repaired and linked anew."""
    backend = module.request.backend

    def probes(name: str) -> list[list[Probe]]:
        assembly = trial.assemblies[name]
        is_wanted = module.request.recipe.options.verify and has_stream(assembly.manifest, backend)
        return [probes_of(assembly, at, seen[name].get(at, ())) for at in range(len(assembly.parts) * is_wanted)]

    def fault(trial: Trial, name: str) -> Difference | None:
        pairs = zip(trial.linked[name].partitions(), executed[name], strict=False)
        return next(filter(None, (first_difference(backend, *pair) for pair in pairs)), None)

    def require_right(name: str) -> None:
        if difference := fault(trial, name):
            raise ArmpipeError(
                f"its stream is right alone and wrong once linked: {difference.text}. Please report this. "
                "--method compiles each method by itself"
            )

    with module.progress.stage("verifying", lowering=False):
        executed, is_linked = module.each(probes), len(trial.assemblies) > 1
        if is_linked and not any(module.each(lambda name: fault(trial, name)).values()):
            return trial, executed
        mended = module.each(lambda name: _repaired(module, trial, name, executed[name], repairs[name]))
        if any(mended[name] is not assembly for name, assembly in trial.assemblies.items()):
            trial = link(module, trial.plan, trial.methods, mended)
        if is_linked:
            module.each(require_right)
    return trial, executed


def _repaired(
    module: Module, trial: Trial, name: str, executed: list[list[Probe]], repairs: list[Repaired]
) -> Assembly:
    backend, method, assembly = module.request.backend, trial.methods[name], trial.assemblies[name]
    for index, probes in enumerate(executed):
        earlier = len(repairs)
        while difference := first_difference(backend, assembly.partitions()[index], probes):
            if not backend.repair:
                target = module.request.target.name
                raise ArmpipeError(f"the files for {target} are wrong, and no other form was found: {difference.text}")
            part = assembly.parts[index]
            job = job_of(module, method, part, trial.plan.recipe.options, assembly.names)
            repair = backend.repair(job, part.compiled, difference.probe.inputs)
            if len(repairs) - earlier >= MOST_REPAIRS:
                repair = replace(repair, remedy="it was moved to the CPU", compiled=None)
            repairs.append(Repaired(difference.text, repair))
            if not repair.compiled:
                raise Rejected({repair.origin: f"its command stream is wrong in every form tried: {difference.text}"})
            steps = [replace(part, compiled=repair.compiled) if step is part else step for step in assembly.steps]
            assembly = assembled(module, trial.plan, name, method, assembly.names, steps)
    return assembly

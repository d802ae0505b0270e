"""What a whole build costs: the target's estimates, and the plan of the firmware around them."""

from collections.abc import Sequence
from dataclasses import replace

from ..extension.records.formats import NpuStep, Schedule
from ..extension.request import Request
from ..ir import guards
from .assemble import Assembly
from .firmware.reading import steps_of
from .schema import Costs


def with_costs(assembly: Assembly, request: Request) -> Assembly:
    backend = request.backend
    estimates = [part.compiled.estimate for part in assembly.parts if part.compiled.estimate]
    if not estimates and (assembly.parts or not (request.target.is_npu or request.host)):
        return assembly
    estimates = [] if backend.routine else estimates  # A CPU's own partitions are in the plan.
    costs: Costs = {
        "cycles": sum(estimate.cycles for estimate in estimates),
        "cpu_cycles": 0,
        "ram_bytes": max((estimate.ram_bytes for estimate in estimates), default=0),
        "flash_bytes": sum(estimate.flash_bytes for estimate in estimates),
        "cpu_flash_bytes": 0,
    }
    if not (backend.step or backend.routine):
        return replace(assembly, costs=costs)
    firmware = steps_of(assembly.manifest, assembly.partition_files, assembly.constants, backend, request.plugins)
    schedule = firmware.schedule()
    costs["cpu_cycles"] = sum(task.cycles for task in schedule.tasks) + guards.cycles(firmware.guard)
    costs["ram_bytes"] = (
        schedule.arena_bytes + schedule.cache_bytes + sum(x.port.nbytes for x in firmware.state if x.offset is None)
    )
    if schedule.resident_bytes:
        costs["resident_bytes"] = schedule.resident_bytes
        costs["ram_bytes"] += schedule.resident_bytes
    costs["cpu_flash_bytes"] = table_bytes(schedule)
    costs["flash_bytes"] += costs["cpu_flash_bytes"]
    if (latency := request.milliseconds(costs["cycles"], costs["cpu_cycles"])) is not None:
        costs["latency_ms"] = latency
    return replace(assembly, costs=costs, schedule=schedule)


def total_costs(assemblies: Sequence[Assembly]) -> Costs:
    """Of linked methods. The cycles are those of one call of each."""
    each = [assembly.costs for assembly in assemblies]
    if len(each) == 1 or not all(each):
        return each[0] if all(each) else {}
    costs: Costs = {
        "cycles": sum(own["cycles"] for own in each),
        "cpu_cycles": sum(own["cpu_cycles"] for own in each),
        "ram_bytes": max(own["ram_bytes"] for own in each),
        "flash_bytes": sum(own["flash_bytes"] for own in each),
        "cpu_flash_bytes": 0,
    }
    if all("latency_ms" in own for own in each):
        costs["latency_ms"] = sum(own["latency_ms"] for own in each)
    if schedules := [assembly.schedule for assembly in assemblies if assembly.schedule]:
        jobs = [task.step for schedule in schedules for task in schedule.tasks if isinstance(task.step, NpuStep)]
        stored = {content for job in jobs for content in (job.commands, job.weights)}
        costs["ram_bytes"] = max(x.arena_bytes for x in schedules) + max(x.cache_bytes for x in schedules)
        costs["cpu_flash_bytes"] = table_bytes(*schedules)
        costs["flash_bytes"] = sum(map(len, stored)) + costs["cpu_flash_bytes"]
    return costs


def table_bytes(*schedules: Schedule) -> int:
    """Equal tables are stored once."""
    tasks = [task for schedule in schedules for task in schedule.tasks]
    tables = [x.constant for task in tasks for x in task.inputs if x and x.constant is not None]
    tables += [table for task in tasks if task.routine for table in task.routine.constants.values()]
    return sum(map(len, {table.tobytes() for table in tables}))

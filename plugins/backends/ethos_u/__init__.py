"""The Ethos-U NPUs: TOSA becomes a command stream, through Vela"""

from dataclasses import replace
from functools import partial

from armpipe import api

from . import archive, hardware
from .board import describe_board, driver_definitions
from .faults.repair import repair
from .link import link
from .link.uncached import uncached
from .simulator import simulate
from .tune.rough import rough_estimate
from .tune.search import tune
from .vela.process import start


def step(partition: api.Partition) -> api.NpuStep:
    job = archive.npu_step(partition)
    return replace(job, uncached=partial(uncached, job)) if job.cache_bytes else job


@api.hookimpl
def armpipe_backends() -> list[api.Backend]:
    backend = api.Backend(
        hardware.TARGETS,
        tune,
        archive.execute,
        output="TOSA 1.0 and a command stream",
        estimator="Vela",
        suffixes={"stream": "vela.npz", "linked": "linked.npz", "resident": "resident.npz"},
        start=start,
        rough_estimate=rough_estimate,
        repair=repair,
        board=describe_board,
        step=step,
        link=link,
        driver=driver_definitions,
        simulate=simulate,
        simulates=("cortex-m",),
    )
    return [backend]

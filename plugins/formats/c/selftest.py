"""How closely the self-test can hold each output to the reference, and what it stores."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from math import gcd
from typing import Any

import numpy as np

from armpipe import api

_MOST_STORED = 1024  # Elements of an output, for each call; and the longest period that an input is searched for.


def stored_input(golden: api.Array) -> dict[str, Any]:
    """Its shortest period."""
    flat = golden.ravel()
    starts = np.flatnonzero(flat[1 : _MOST_STORED + 1] == flat[:1]) + 1
    return {"stored": next((flat[:at] for at in starts if np.array_equal(flat[at:], flat[:-at])), flat)}


def stored_output(golden: api.Array) -> dict[str, Any]:
    """The step has no factor in common with the shape, so that it meets every channel."""
    rows = golden.reshape(len(golden), -1)
    step = next(
        step for step in count(max(-(-rows.shape[1] // _MOST_STORED), 1)) if step == 1 or gcd(step, rows.shape[1]) == 1
    )
    sums = [zlib.crc32(row.tobytes()) for row in rows]
    return {"stored": rows[:, ::step], "step": step, "count": len(rows[0, ::step]), "sums": sums}


def comparisons(methods: Sequence[api.Firmware]) -> list[list[str | None]]:
    """For each output "exact", or "close" if it follows from floats that differ in their last bits, or None."""
    return [
        [
            None
            if output.value in undefined or (output.value in rounded and not output.port.model_dtype.is_float)
            else "close"
            if output.value in rounded
            else "exact"
            for output in firmware.outputs
        ]
        for firmware, undefined, rounded in zip(
            methods, _downstream(methods, _left_open), _downstream(methods, _inexact), strict=True
        )
    ]


def _left_open(task: api.Task) -> Iterable[api.Port | None]:
    """The results that PyTorch does not define: which of equal values is among the top k, and an unsorted order."""
    if isinstance(step := task.step, api.CpuStep) and step.op.startswith("aten.topk."):
        return step.outputs[bool(step.arguments["sorted"]) :]
    return ()


def _inexact(task: api.Task) -> Iterable[api.Port | None]:
    return [buffer.port for buffer in task.outputs if buffer] if task.routine and not task.routine.exact else ()


def _downstream(
    methods: Sequence[api.Firmware], sources: Callable[[api.Task], Iterable[api.Port | None]]
) -> list[set[str]]:
    """The names of the values in each method. State carries them from one to another."""
    all_tasks = [[task for task in firmware.schedule().tasks if task.step] for firmware in methods]
    found = [{port.name for task in tasks for port in sources(task) if port} for tasks in all_tasks]
    reached: set[int | str] = set()  # State by its offset, or by its name where it has none.
    for _ in range(sum(len(firmware.state) for firmware in methods) + 1):
        for firmware, tasks, names in zip(methods, all_tasks, found, strict=True):
            keys = {
                state.port.name: state.port.name if state.offset is None else state.offset for state in firmware.state
            }
            names |= {name for name, key in keys.items() if key in reached}
            for task in tasks:
                if any(buffer and buffer.port.name in names for buffer in task.inputs):
                    names |= {buffer.port.name for buffer in task.outputs if buffer}
            reached |= {keys[state.port.name] for state in firmware.state if state.value in names}
    return found

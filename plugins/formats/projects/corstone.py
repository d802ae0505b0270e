"""Where a model lies in the memory of a Corstone-300."""

from armpipe import api

_TARGETS = (f"{api.U55}-", f"{api.U65}-")
_CORES = ("cortex-m", "cortex-m55")
_SRAM_BYTES = 2 << 20  # The AN552 image and the FVP. The AN547 has more.
_DTCM_BYTES = 384 << 10  # Of 512 KiB. The rest is for the stack, the heap and variables.
_ALIGNMENT = api.Schedule.ALIGNMENT


def placement(firmware: api.Firmware) -> dict[str, str]:
    """The regions of link.ld for the arena and for the NPU's constants. Raises if the board cannot run the model."""
    if not firmware.target.startswith(_TARGETS) and firmware.target not in _CORES:
        raise api.ArmpipeError(
            f"a Corstone-300 has a Cortex-M55 and an Ethos-U55 or U65, and no {firmware.target}. "
            "Compile for one of those, or emit c, zephyr or cmsis for your own board"
        )
    schedule, jobs = firmware.schedule(), [step for step in firmware.steps if isinstance(step, api.NpuStep)]
    arena = schedule.arena_bytes + sum(
        state.port.nbytes + _ALIGNMENT for state in firmware.state if state.offset is None
    )
    if not jobs:
        return {
            "arena": "DTCM" if arena <= _DTCM_BYTES else "SRAM" if arena <= _SRAM_BYTES else "DDR",
            "weights": "DDR",
        }
    # The driver's values 0 and 1 choose the port to SRAM. The NPU cannot reach the TCMs.
    weights_in_sram, arena_in_sram = (firmware.driver[f"NPU_REGIONCFG_{region}"] < 2 for region in (0, 1))
    weights = sum(len(stored) + _ALIGNMENT for stored in {part for job in jobs for part in (job.commands, job.weights)})
    needed = schedule.cache_bytes + schedule.resident_bytes + arena * arena_in_sram + weights * weights_in_sram
    if needed > _SRAM_BYTES:
        raise api.ArmpipeError(
            f"the model needs {needed:,} bytes of SRAM, and a Corstone-300 has {_SRAM_BYTES:,}. Compile with a "
            "smaller --ram, or for an Ethos-U65 with --memory-mode Dedicated_Sram_384KB, which has the arena in DDR"
        )
    return {"arena": "SRAM" if arena_in_sram else "DDR", "weights": "SRAM" if weights_in_sram else "DDR"}

"""C for Arm's Ethos-U core driver, with no interpreter"""

from armpipe import api


def emit(firmware: api.Firmware) -> dict[str, bytes]:
    from .rendering import render  # Commands that emit nothing need not wait for Jinja.

    return render(firmware)


def emit_weights(firmware: api.Firmware) -> dict[str, bytes]:
    from .program import CSource

    program = CSource(firmware)
    return {f"{firmware.name}.bin": program.constants.image(program.layout)}


def emit_runner(firmware: api.Firmware) -> dict[str, bytes]:
    from .rendering import render

    return render(firmware, {"measure.c": "_measure.c"})


def measure(firmware: api.Firmware, port: str, baud: int, seconds: float, calls: int) -> dict[str, dict[str, int]]:
    from . import measuring  # It imports pyserial.

    return measuring.measure(firmware, port, baud, seconds, calls)


def requirements(firmware: api.Firmware) -> str:
    if not (firmware.board and firmware.board.fragment):
        return ""
    name = firmware.c_name
    return (
        f"link with -T {name}.ld before the project's script, which puts the constants in SRAM; to keep them in "
        f"flash, emit weights and define {name.upper()}_EXTERNAL_WEIGHTS"
    )


@api.hookimpl
def armpipe_formats() -> list[api.Format]:
    return [
        api.Format("c", emit, requirements, takes_methods=True, copies_weights=True),
        api.Format("weights", emit_weights, needs=("c",), takes_methods=True),
        api.Format("measure", emit_runner, needs=("c",), takes_methods=True, measure=measure),
    ]

"""Files for the interpreters that firmware may already have: TensorFlow Lite Micro and ExecuTorch"""

from collections.abc import Callable
from functools import partial

from armpipe import api

from . import pte, tflite


def files(suffix: str, write: Callable[[api.Firmware], bytes], firmware: api.Firmware) -> dict[str, bytes]:
    """The model's file. State is further inputs and outputs, and its first values come in a file beside it."""
    name = firmware.name + suffix
    models = [firmware, *(method.firmware for method in firmware.methods)]
    ports = [port for own in models for port in (*own.inputs, *(output.port for output in own.outputs))]
    if (suffix == ".tflite" or "float" in suffix) and any(port.channels for port in ports):
        raise api.ArmpipeError(
            "it has one scale for each port. Emit c or pte, or compile with --split-outputs in place of --io-scales"
        )
    first = b"".join(state.first.tobytes() for state in firmware.state)
    return {name: write(firmware)} | ({f"{name}.state": first} if first else {})


def tflite_requirements(firmware: api.Firmware) -> str:
    """The kernel hands the driver `scratch_fast`, which is in the arena until the driver replaces it."""
    size, kernels = _cache_bytes(firmware), tflite.kernels(firmware)
    memory = f"for the report's speed, give ethosu_init {size:,} bytes of SRAM or more as fast memory"
    resolver = [f"call {', '.join(kernels)} on the resolver"] * (kernels != ["AddEthosU"])
    return "; ".join(resolver + [memory] * bool(size) + _ranges(firmware))


def pte_requirements(firmware: api.Firmware, floats: bool, cached: bool) -> str:
    """The delegate hands the driver `ethosu_fast_scratch`, a weak symbol that is null."""
    size, kernels = _cache_bytes(firmware), pte.kernels(firmware, floats)
    memory = (
        f"define ethosu_fast_scratch and ethosu_fast_scratch_size for {size:,} bytes of SRAM or more, or give "
        "ethosu_init as much fast memory. Without either the NPU writes to address 0"
        if cached
        else "it has its cache in the arena, so it needs no fast memory and is slower than the report says. If your "
        f"firmware has {size:,} bytes of fast memory, emit pte{'-float' * floats}-cached"
    )
    return "; ".join([f"link {', '.join(kernels)}"] * bool(kernels) + [memory] * bool(size) + _ranges(firmware))


def _ranges(firmware: api.Firmware) -> list[str]:
    """An interpreter has no way to refuse a call."""
    guards = [own.guard for own in (firmware, *(method.firmware for method in firmware.methods))]
    ranges = {f"{name} from {low} to {high}" for x in guards for name, (low, high) in api.input_ranges(x).items()}
    advice = "check the integer inputs yourself" + f" ({', '.join(sorted(ranges))})" * bool(ranges)
    return [f"{advice}, as this file gives no error for them; the C does"] * any(guards)


def _cache_bytes(firmware: api.Firmware) -> int:
    return max((step.cache_bytes for step in firmware.steps if isinstance(step, api.NpuStep)), default=0)


@api.hookimpl
def armpipe_formats() -> list[api.Format]:
    programs = [
        api.Format(
            f"pte{'-float' * floats}{'-cached' * cached}",
            partial(
                files, f"{'_float' * floats}{'_cached' * cached}.pte", partial(pte.write, floats=floats, cached=cached)
            ),
            partial(pte_requirements, floats=floats, cached=cached),
            takes_methods=True,
        )
        for cached in (False, True)
        for floats in (False, True)
    ]
    return [api.Format("tflite", partial(files, ".tflite", tflite.write), tflite_requirements), *programs]

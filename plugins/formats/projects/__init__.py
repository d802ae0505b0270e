"""The C as part of a firmware project: a Zephyr module, a CMSIS-Toolbox layer, or a Corstone-300 application"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from armpipe import api

from .corstone import placement

_HERE = Path(__file__).parent
# In the driver's ethosu_config_u55.h and _u85.h.
_DRIVER_DEFAULTS = {"NPU_QCONFIG": 2, "NPU_REGIONCFG_0": 3, "NPU_REGIONCFG_1": 0, "NPU_REGIONCFG_2": 1}


def zephyr(firmware: api.Firmware) -> dict[str, bytes]:
    return _folder("zephyr", firmware)


def cmsis(firmware: api.Firmware) -> dict[str, bytes]:
    defaults = _DRIVER_DEFAULTS | ({"NPU_REGIONCFG_1": 2} if firmware.target.startswith(api.U65) else {})
    ports = {macro: value for macro, value in firmware.driver.items() if defaults.get(macro) != value}
    return {f"{firmware.c_name}.clayer.yml": _renderer(firmware, ports=ports)("clayer.yml.jinja")}


def corstone(firmware: api.Firmware) -> dict[str, bytes]:
    files = _folder("corstone-300", firmware, **placement(firmware))
    npu_only = ("corstone-300/npu.c", "corstone-300/cmsis_compiler.h")
    return {name: content for name, content in files.items() if _uses_npu(firmware) or name not in npu_only}


def _uses_npu(firmware: api.Firmware) -> bool:
    return any(isinstance(step, api.NpuStep) for step in firmware.steps)


def _folder(name: str, firmware: api.Firmware, **more: Any) -> dict[str, bytes]:
    render, templates = _renderer(firmware, **more), sorted(path.name for path in (_HERE / name).iterdir())
    return {f"{name}/{file.removesuffix('.jinja')}": render(f"{name}/{file}") for file in templates}


def _renderer(firmware: api.Firmware, **more: Any) -> Callable[[str], bytes]:
    """Only identifiers, a target's name and numbers reach the templates."""
    import jinja2  # Commands that emit nothing need not wait for it.

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    context = {
        "name": firmware.c_name,
        "NAME": firmware.c_name.upper(),
        "target": firmware.target,
        "npu": _uses_npu(firmware),
        "driver": firmware.driver,
        "state": bool(firmware.state) and not firmware.methods,  # In a struct.
        "entries": [f"{firmware.c_name}_{method.label}" for method in firmware.methods] or [firmware.c_name],
    }
    return lambda template: environment.get_template(template).render(context | more).encode()


@api.hookimpl
def armpipe_formats() -> list[api.Format]:
    functions = {"zephyr": zephyr, "cmsis": cmsis, "corstone-300": corstone}
    return [
        api.Format(name, function, needs=("c", "measure")[: 1 + (function is corstone)], takes_methods=True)
        for name, function in functions.items()
    ]

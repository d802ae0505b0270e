"""Finding output formats by the names that a user types."""

import re
from collections.abc import Collection, Iterable

from ..errors import ArmpipeError, PluginError
from . import registry
from .records.backends import Backend
from .records.formats import Format
from .registry import Registry

Formats = str | Iterable[str]  # Names, each of which may be several with commas between.


def check_formats(formats: Formats, plugins: Registry | None = None) -> dict[str, tuple[str, Format]]:
    """Each format by name, with its plugin. Raises for a name that none has."""
    plugins = plugins or registry.installed()
    words = [formats] if isinstance(formats, str) else formats
    chosen = {}
    names = re.findall(r"[^\s,]+", ",".join(words).lower())
    for name in names:
        found = [entry for entry in plugins.formats if entry[1].name.lower() == name.removeprefix(".")]
        if not found:
            known = ", ".join(sorted({record.name for _, record in plugins.formats}))
            broken = "".join(f"; the plugin {plugin} is broken: {why}" for plugin, why in plugins.broken.items())
            raise ArmpipeError(f"unknown output format {name!r}; the formats are {known}{broken}")
        if len(found) > 1:
            raise PluginError(f"the plugins {' and '.join(owner for owner, _ in found)} both have the format {name}")
        chosen[found[0][1].name] = found[0]
        names += [needed for needed in found[0][1].needs if needed not in names]
    return chosen


def require_steps(chosen: Collection[str], target: str, backend: Backend) -> None:
    if chosen and not (backend.step or backend.routine):
        raise ArmpipeError(f"{', '.join(chosen)}: output formats need an Ethos-U target or a Cortex-M, not {target}")

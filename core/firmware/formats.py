"""Adding the files of output formats to a build."""

import re
from collections.abc import Iterable

from .. import registry
from ..build.folder import is_plain_name
from ..build.result import Build
from ..errors import ArmpipeError, PluginError
from ..records import Format
from ..registry import Registry
from ..targets import Target, parse
from .reading import firmware_of

Formats = str | Iterable[str]  # Names, each of which may be several with commas between.


def check_formats(
    formats: Formats, target: Target | None = None, plugins: Registry | None = None
) -> dict[str, tuple[str, Format]]:
    """Each format by name, with its plugin. Raises for a name that none has, or a target that is no NPU."""
    plugins = plugins or registry.installed()
    words = [formats] if isinstance(formats, str) else formats
    chosen = {}
    for name in re.findall(r"[^\s,]+", ",".join(words).lower()):
        found = [entry for entry in plugins.formats if entry[1].name.lower() == name.removeprefix(".")]
        if not found:
            known = ", ".join(sorted({record.name for _, record in plugins.formats}))
            broken = "".join(f"; the plugin {plugin} is broken: {why}" for plugin, why in plugins.broken.items())
            raise ArmpipeError(f"unknown output format {name!r}; the formats are {known}{broken}")
        if len(found) > 1:
            raise PluginError(f"the plugins {' and '.join(owner for owner, _ in found)} both have the format {name}")
        chosen[found[0][1].name] = found[0]
    if chosen and target and not target.is_npu:
        raise ArmpipeError(f"{', '.join(chosen)}: output formats need an Ethos-U target, not {target.name}")
    return chosen


def with_formats(build: Build, formats: Formats, name: str | None = None, plugins: Registry | None = None) -> Build:
    """The build with these formats' files, in place of any that they gave before. It remembers its name."""
    chosen = check_formats(formats, parse(build.report["target"]), plugins)
    report = build.report | {"name": identifier(name or build.report.get("name", ""))}
    earlier = build.report.get("emitted", {})
    emitted = {key: names for key, names in earlier.items() if key not in chosen}
    stale = {file for key in chosen for file in earlier.get(key, ())}
    files = {file: content for file, content in build.files.items() if file not in stale}
    for key, (plugin, record) in chosen.items():
        firmware = firmware_of(report, build.files)
        try:
            made = dict(record.function(firmware))
        except ArmpipeError as error:
            raise ArmpipeError(f"cannot emit {key}: {error}") from None
        except Exception as error:
            raise PluginError(f"the plugin {plugin} failed to emit {key}: {type(error).__name__}: {error}") from error
        for file, content in made.items():
            if not is_plain_name(file) or file in files or not isinstance(content, bytes):
                raise PluginError(f"the plugin {plugin} gave {file!r}; each file must be bytes under a new, plain name")
        files |= made
        emitted[key] = sorted(made)
    return Build(report | {"emitted": emitted, "files": sorted(files)}, files)


def identifier(name: str) -> str:
    """A name that serves in C and for a file, whatever the user typed."""
    word = "_".join(re.findall("[A-Za-z0-9]+", name))[:64].rstrip("_")
    return word if word[:1].isalpha() else f"model_{word}".rstrip("_")

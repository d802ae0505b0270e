"""Adding the files of output formats to a build."""

from collections.abc import Collection, Mapping

from ...errors import ArmpipeError, PluginError
from ...extension.format_names import Formats, check_formats, require_steps
from ...extension.records.backends import Backend
from ...extension.registry import Registry
from ..manifest import Manifest, is_plain_name
from .reading import firmware_of

_NOT_COPIED = (
    "it cannot copy weights into SRAM, so it is slower than the report says; compile with --sram-weights 0 for a "
    "stream and figures that suit it"
)

Emitted = dict[str, list[str]]  # The names of each format's files.


def with_formats(
    manifest: Manifest,
    files: Mapping[str, bytes],
    backend: Backend,
    earlier: Emitted,
    formats: Formats,
    name: str,
    plugins: Registry,
) -> tuple[dict[str, bytes], Emitted, dict[str, str]]:
    """A build's files with those of these formats, in place of any that they gave before, and their requirements."""
    chosen = check_formats(formats, plugins)
    require_steps(chosen, manifest["target"], backend)
    emitted = {key: names for key, names in earlier.items() if key not in chosen}
    stale = {file for key in chosen for file in earlier.get(key, ())}
    files = {file: content for file, content in files.items() if file not in stale}
    requirements = {}
    for key, (plugin, record) in chosen.items():
        firmware = firmware_of(manifest, files, backend, name, plugins)
        try:
            models = [x.firmware for x in firmware.methods if not record.takes_methods] or [firmware]
            made = [entry for model in models for entry in dict(record.function(model)).items()]
            needs = (str(record.requirements(model)) for model in models if record.requirements)
            is_slower = not (record.copies_weights or record.needs) and any(
                getattr(x, "resident", None) for x in firmware.steps
            )
            requirements[key] = "; ".join(dict.fromkeys(filter(None, (*needs, _NOT_COPIED * is_slower))))
        except ArmpipeError as error:
            raise ArmpipeError(f"cannot emit {key}: {error}") from None
        except Exception as error:
            raise PluginError(f"the plugin {plugin} failed to emit {key}: {type(error).__name__}: {error}") from error
        for file, content in made:
            if not is_plain_name(file) or not _is_new(file, files) or not isinstance(content, bytes):
                raise PluginError(f"the plugin {plugin} gave {file!r}; each file must be bytes under a new, plain name")
            files[file] = content
        emitted[key] = sorted(dict(made))
    # A project names the files that it needs, so it must follow them to a new name.
    renamed = {key for key in chosen if earlier.get(key, emitted[key]) != emitted[key]}
    kept = earlier.keys() - chosen.keys()
    if behind := [each.name for _, each in plugins.formats if each.name in kept and renamed & set(each.needs)]:
        files, emitted, more = with_formats(manifest, files, backend, emitted, behind, name, plugins)
        requirements |= more
    return files, emitted, requirements


def _is_new(name: str, files: Collection[str]) -> bool:
    """A file and a folder cannot have one name either."""
    return name not in files and not any(
        other.startswith(f"{name}/") or name.startswith(f"{other}/") for other in files
    )

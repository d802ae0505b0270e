"""Getting exported programs from a file or from modules."""

import os
import warnings
import zipfile
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from ..config.options import require_known
from ..errors import ArmpipeError
from . import HOW_TO_EXPORT, ONLY_METHOD, among, attributes
from .files import Imported, Reading, imported_methods, importer_of
from .sharing import with_one_name

Loaded = ExportedProgram | Imported

_NO_DATA = "\nIf the model changes a tensor through .data, use .detach() in its place."


def exported_methods(
    model: Any, example_inputs: Any = None, chosen: Collection[str] = (), reading: Reading | None = None
) -> dict[str, Loaded]:
    """Those `chosen`, or all. `model` is what `loaded_model` takes, a file with several, or a dict."""
    if isinstance(model, str | os.PathLike):
        return _load(Path(model), chosen, reading)
    if not isinstance(model, Mapping) or any(map(torch.is_tensor, model.values())):  # Such as a state dict.
        model, example_inputs = {ONLY_METHOD: model}, {ONLY_METHOD: example_inputs}
    if not model or not all(isinstance(name, str) and name for name in model):
        raise ArmpipeError("give the methods as a dict from each one's name to its program")
    if not isinstance(example_inputs, Mapping | None):
        raise ArmpipeError("example_inputs for several methods are a dict from each one's name to its own")
    require_known(example_inputs or (), model, "there are example_inputs for no method")
    names, examples = among(model, chosen), example_inputs or {}
    modules = _exports({name: _call(model[name], examples.get(name)) for name in names if _is_module(model[name])})
    loaded = {name: modules.get(name) or loaded_model(model[name], None, reading, name) for name in names}
    programs = {name: each for name, each in loaded.items() if isinstance(each, ExportedProgram)}
    return loaded | (with_one_name(programs, modules) if len(programs) > 1 else {})


def loaded_model(
    model: Any, example_inputs: Any = None, reading: Reading | None = None, name: str = ONLY_METHOD
) -> Loaded:
    """`model` is what `exported_program` takes, or the path of a file with one method."""
    if not isinstance(model, str | os.PathLike):
        return model if isinstance(model, Imported) else exported_program(model, example_inputs)
    if reading and isinstance(reading.samples, Mapping) and name in reading.samples:
        reading = replace(reading, samples=reading.samples[name])
    if len(methods := _load(Path(model), (), reading)) > 1:
        raise ArmpipeError(f"{model} holds the methods {', '.join(methods)}, where one program is wanted")
    return next(iter(methods.values()))


def exported_program(model: Any, example_inputs: Any = None) -> ExportedProgram:
    """`model` is a module or an exported program."""
    if isinstance(model, ExportedProgram):
        return model
    return _exports({ONLY_METHOD: _call(model, example_inputs)})[ONLY_METHOD]


def _is_module(model: Any) -> bool:
    return isinstance(model, torch.nn.Module)


def _call(model: Any, example_inputs: Any) -> attributes.ModuleCall:
    if isinstance(model, torch.jit.ScriptModule):
        raise ArmpipeError("torch.export cannot take a TorchScript model; give the module that it was made from")
    if not _is_module(model):
        raise ArmpipeError(f"expected a torch.nn.Module, an exported program or a path, not {type(model).__name__}")
    if example_inputs is None:
        raise ArmpipeError("a module needs example_inputs, to be exported with")
    if isinstance(example_inputs, dict):
        args, kwargs = (), example_inputs
    else:
        args, kwargs = tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,), {}
    return attributes.ModuleCall(model, *_apart((args, kwargs), model))


def _exports(calls: Mapping[str, attributes.ModuleCall]) -> dict[str, ExportedProgram]:
    """The modules are exported again if some plain attributes turn out to be state."""
    programs, changed = {}, list[str]()
    try:
        for name, call in calls.items():
            programs[name] = _export(call, changed)
    except ArmpipeError:
        if not changed:
            raise
    if changed:
        with attributes.as_buffers(list(calls.values())) as has_new:
            programs = {name: (not has_new and programs.get(name)) or _export(call, []) for name, call in calls.items()}
    return programs


def _export(call: attributes.ModuleCall, changed: list[str]) -> ExportedProgram:
    try:
        with warnings.catch_warnings(), attributes.watched(call.module, changed):
            warnings.filterwarnings("ignore", "The tensor attributes? .* assigned during export")  # That is seen to.
            return torch.export.export(*call)
    except Exception as error:
        advice = _NO_DATA if "fake tensor in the exported program constant" in str(error) else ""
        raise ArmpipeError(f"torch.export cannot export the model: {error}{advice}") from error


def example_tensors(exported: ExportedProgram) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(exported.example_inputs) if isinstance(leaf, torch.Tensor)]


def _apart(examples: Any, model: torch.nn.Module) -> Any:
    """The examples, each in memory of its own. Export takes tensors that share theirs to do so always."""
    owned = (*model.parameters(), *model.buffers())
    seen = {x.untyped_storage()._cdata for x in owned if x.layout is torch.strided}

    def own(x: torch.Tensor) -> torch.Tensor:
        is_shared = x.untyped_storage()._cdata in seen
        seen.add(x.untyped_storage()._cdata)
        return x.detach().clone() if is_shared else x

    return pytree.tree_map_only(torch.Tensor, own, examples)


def _load(path: Path, chosen: Collection[str], reading: Reading | None) -> dict[str, Loaded]:
    if not path.is_file():
        raise ArmpipeError(f"{path} is a folder, not a .pt2 file" if path.is_dir() else f"{path}: no such file")
    reading = reading or Reading()
    if importer := importer_of(path, reading.plugins):
        methods = imported_methods(path, importer, reading)
        return {name: methods[name] for name in among(methods, chosen)}
    known = [suffix for each in reading.plugins.importers for suffix in each.suffixes]
    if path.suffix.lower() in known and not zipfile.is_zipfile(path):
        raise ArmpipeError(f"{path} holds no model: it is {_kind_of(path)}")
    if not zipfile.is_zipfile(path):
        others = f", or give a file that ends in {' or '.join(known)}" * bool(known)
        raise ArmpipeError(f"{path} is no .pt2 file: it is {_kind_of(path)}; {HOW_TO_EXPORT}{others}")
    from .pt2 import programs_in  # Torch's reader takes a second to import, which other kinds of file are spared.

    return dict(programs_in(path, chosen))


def _kind_of(path: Path) -> str:
    """What a file that is no zip seems to be."""
    with path.open("rb") as file:
        start = file.read(32)
    signs = {
        b"PK": "cut short",
        b"version https://git-lfs": "a Git LFS pointer (run git lfs pull)",
        b"\x80": "a pickle, as from an old torch.save",
    }
    known = (kind for sign, kind in signs.items() if start.startswith(sign))
    return next(known, "of another format" if start else "empty")

"""Naming the tensors of several methods so that one tensor has one name, since state is shared by name."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from . import aliasing

_WRITTEN = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


def with_one_name(methods: Mapping[str, ExportedProgram], modules: Collection[str]) -> dict[str, ExportedProgram]:
    """The methods named in `modules` were given as such, so two of their tensors are also two under one name."""
    tensors = {method: _tensors(exported) for method, exported in methods.items()}
    holders: dict[Hashable, dict[str, str]] = defaultdict(dict)  # Of each tensor: its name in each method.
    for method, own in tensors.items():
        for name, tensor in own.items():
            holders[_identity(tensor)].setdefault(method, name)
    _require_no_views(methods, tensors)
    new: dict[str, dict[str, str]] = {method: {} for method in methods}
    every_name, of_modules = {name for own in tensors.values() for name in own}, set[str]()
    for names in holders.values():
        (first, wanted), is_of_module = next(iter(names.items())), any(method in modules for method in names)
        clashes = any(wanted in tensors[method] and name != wanted for method, name in names.items())
        if len(names) == 1 and not _is_buffer(methods[first], wanted):
            continue  # Equal weights are found by their values.
        if clashes or (is_of_module and wanted in of_modules):
            wanted = next(name for count in itertools.count(2) if (name := f"{wanted}_{count}") not in every_name)
        every_name.add(wanted)
        of_modules |= {wanted} if is_of_module else set()
        for method, name in names.items():
            new[method] |= {name: wanted} if name != wanted else {}
    return {method: _renamed(each, new[method]) if new[method] else each for method, each in methods.items()}


def _tensors(exported: ExportedProgram) -> dict[str, Tensor]:
    """Those that it uses. Tied weights have several names, of which export uses one."""
    stored = {**exported.state_dict, **exported.constants}
    pairs = zip(exported.graph_signature.input_specs, exported.graph.find_nodes(op="placeholder"), strict=True)
    used: dict[Any, Any] = {spec.target or "": stored.get(spec.target or "") for spec, node in pairs if node.users}
    used |= {
        spec.target: stored[spec.target] for spec in exported.graph_signature.output_specs if spec.kind in _WRITTEN
    }
    return {name: x for name, x in used.items() if type(x) in (Tensor, torch.nn.Parameter) and x.numel()}


def _is_buffer(exported: ExportedProgram, name: str) -> bool:
    return any(spec.target == name and spec.kind is InputKind.BUFFER for spec in exported.graph_signature.input_specs)


def _identity(tensor: Tensor) -> Hashable:
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _require_no_views(methods: Mapping[str, ExportedProgram], tensors: Mapping[str, Mapping[str, Tensor]]) -> None:
    forms: dict[int, set[Hashable]] = defaultdict(set)
    for tensor in (x for own in tensors.values() for x in own.values()):
        forms[tensor.untyped_storage()._cdata].add(_identity(tensor))
    for method, own in tensors.items():
        if any(len(forms[x.untyped_storage()._cdata]) > 1 for x in own.values()):
            specs = aliasing.functional(methods[method]).graph_signature.output_specs
            for name in (spec.target or "" for spec in specs if spec.kind in _WRITTEN and spec.target in own):
                others = {f"{key} of {each}": x for each, theirs in tensors.items() for key, x in theirs.items()}
                views = {key: x for key, x in others.items() if _identity(x) != _identity(own[name])}
                aliasing.require_own_memory([f"{name} of {method}"], views | {f"{name} of {method}": own[name]})


def _renamed(exported: ExportedProgram, names: Mapping[str, str]) -> ExportedProgram:
    def specs(side: list[Any]) -> list[Any]:
        return [replace(spec, target=names[spec.target]) if spec.target in names else spec for spec in side]

    exported = aliasing.functional(exported)  # Tracing again would look for the old names.
    result, signature = copy.copy(exported), exported.graph_signature
    result._graph_signature = type(signature)(specs(signature.input_specs), specs(signature.output_specs))
    result._state_dict = {names.get(name, name): x for name, x in exported.state_dict.items()}
    result._constants = {names.get(name, name): x for name, x in exported.constants.items()}
    return result

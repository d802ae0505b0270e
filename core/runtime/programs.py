"""Importing each method, and finding the state that they share."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from ..artifact.assemble import plain_port
from ..artifact.firmware.names import identifier
from ..artifact.schema import AsMethod
from ..config.options import Options
from ..errors import ArmpipeError
from ..frontend import ONLY_METHOD
from ..frontend.images import with_image_input
from ..frontend.loading import Loaded
from ..frontend.program import Program, import_program
from ..frontend.sizes import Sized
from .methods import in_method


@dataclass(frozen=True)
class ImportedMethod:
    program: Program
    exported: Loaded
    about: AsMethod  # For its report.

    @property
    def manifest(self) -> dict[str, Any]:
        """As much of a build's as it takes to call the float model alike."""
        program, graph = self.program, self.program.graph
        sides = {"inputs": (program.input_names, graph.inputs), "outputs": (program.output_names, graph.outputs)}
        sides["state"] = list(program.state), graph.inputs[len(program.input_names) :]
        return dict(self.about) | {
            side: [
                plain_port(name, node.shape, node.dtype).to_json() | {"model_name": name}
                for name, node in zip(names, nodes, strict=False)
            ]
            for side, (names, nodes) in sides.items()
        }


def import_methods(sized: Mapping[str, Sized], options: Options) -> dict[str, ImportedMethod]:
    """A buffer that one method writes is state for all that have one of its name."""
    _require_unlike(list(sized))
    programs = {}
    for name, each in sized.items():
        with in_method(name, len(sized) > 1):
            programs[name] = _imported(each.exported, options)
    state = dict.fromkeys(buffer for program in programs.values() for buffer in program.state)
    for buffer in state if len(sized) > 1 else ():
        _require_agreement(buffer, {name: _stored(each.exported).get(buffer) for name, each in sized.items()})
    methods = {}
    for name, (exported, _, _) in sized.items():
        others = state.keys() - programs[name].state.keys()
        only_reads = others and not others.isdisjoint(_stored(exported))
        program = _imported(exported, options, state) if only_reads else programs[name]
        methods[name] = ImportedMethod(program, exported, _about(name, sized[name]))
    return methods


def _imported(exported: Loaded, options: Options, shared: Collection[str] = ()) -> Program:
    program = import_program(exported, shared)
    if options.image_mean or options.image_std:
        return with_image_input(program, options.image_mean or [0.0], options.image_std or [1.0])
    return program


def _about(name: str, sized: Sized) -> AsMethod:
    if sized.size:
        return {"method": name, "family": sized.family, "size": list(sized.size)}
    return {} if name == ONLY_METHOD else {"method": name}


def _stored(exported: Loaded) -> dict[str, Any]:
    if isinstance(exported, ExportedProgram):
        return {**exported.state_dict, **exported.constants}
    return {name: torch.tensor(variable.first) for name, variable in exported.state.items()}


def _require_unlike(names: list[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if (other := seen.setdefault(identifier(name).lower(), name)) != name:
            raise ArmpipeError(f"the methods {other!r} and {name!r} would have one name in files and in C; rename one")


def _require_agreement(buffer: str, tensors: Mapping[str, Tensor | None]) -> None:
    def form(tensor: Tensor) -> str:
        return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"

    (first, wanted), *others = ((name, x) for name, x in tensors.items() if x is not None)
    for other, tensor in others:
        if form(tensor) != form(wanted):
            raise ArmpipeError(
                f"the buffer {buffer} is {form(wanted)} in the method {first} and {form(tensor)} in {other}, and "
                "buffers of one name are one state; make them alike, or rename one"
            )
        if not torch.isclose(tensor, wanted, 0, 0, equal_nan=True).all():
            raise ArmpipeError(
                f"the buffer {buffer} starts with other values in the method {first} than in {other}, and buffers of "
                "one name are one state; clear it before each export, or rename one"
            )

"""The float model that a user gives beside a finished build."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.export.graph_signature import InputKind

from ..artifact.schema import Report
from ..config import recipe
from ..config.options import Options, require_known
from ..errors import ArmpipeError
from ..extension import registry
from ..frontend import ONLY_METHOD
from ..frontend.files import Imported, Reading
from ..frontend.loading import Loaded, exported_methods
from ..frontend.sizes import has_dynamic_axes, specialised
from . import calling
from .float_model import FloatModel, float_model


def _program_of(model: Any, report: Report, examples: tuple[torch.Tensor, ...], options: Options) -> Loaded:
    """Of several, the method of the same name; at the same size, if it has one."""
    name = report.get("family", report.get("method", ONLY_METHOD))
    reading = Reading(options=options, samples={name: tuple(x[None] for x in examples)})
    methods = exported_methods(model, {name: examples} if isinstance(model, Mapping) else examples, (), reading)
    require_known([name] * (len(methods) > 1), methods, "the model has no method")
    exported = methods.get(name) or next(iter(methods.values()))
    is_sized = "size" in report and has_dynamic_axes(exported)
    return specialised(exported, tuple(report["size"])) if is_sized else exported


def _input_shapes(exported: Loaded) -> list[list[int]]:
    if isinstance(exported, Imported):
        return [list(node.shape) for node in exported.inputs.values()]
    pairs = zip(exported.graph_signature.input_specs, exported.graph.find_nodes(op="placeholder"), strict=True)
    given = [node.meta.get("val") for spec, node in pairs if spec.kind is InputKind.USER_INPUT]
    return [
        [size if isinstance(size, int) else size.node.hint for size in x.shape] for x in given if torch.is_tensor(x)
    ]


def model_beside(model: Any, report: Report, files: Mapping[str, bytes]) -> FloatModel:
    """A module is exported for the build's inputs, in their order."""
    registry.installed().register_custom_operators()
    options, signature = recipe.stored_options(files.get(recipe.FILE, b"")), calling.model_signature(report)
    examples = [torch.zeros(shape, dtype=getattr(torch, str(dtype))) for shape, dtype in signature.values()]
    if options.image_mean or options.image_std:
        examples[0] = examples[0].float()
    exported = _program_of(model, report, tuple(examples), options)
    if (theirs := _input_shapes(exported)) != (ours := [list(x.shape) for x in examples]):
        raise ArmpipeError(
            f"the model takes inputs of shapes {theirs} and the build {ours}; give the one that it was made of"
        )
    return float_model(exported, options)

"""A compile as the user gets it: the pipeline's build with its name, its advice and its page."""

import os
from collections.abc import Mapping
from typing import Any

from .build.result import Build
from .errors import ArmpipeError
from .firmware.formats import identifier, with_formats
from .frontend.unknown import unknown_operators
from .pipeline import compile_model
from .progress import Progress
from .request import Request
from .views import page


def deliver(model: Any, example_inputs: Any, calibration: Any, request: Request, progress: Progress) -> Build:
    options = request.recipe.options
    try:
        build = compile_model(model, example_inputs, calibration, request, progress)
    except ArmpipeError as error:
        if isinstance(model, str | os.PathLike) and (unknown := unknown_operators(model)):
            error.args = (
                f"{model} uses {', '.join(unknown)}, which neither this torch nor a plugin defines. Install its plugin, "
                f"or start one: armpipe new-plugin NAME --op {unknown[0]} --imports MODULE_THAT_DEFINES_IT",
            )
        for name, cause in request.plugins.broken.items():  # That may be why the model does not load.
            error.add_note(f"the plugin {name} is broken and was left out: {cause}")
        raise
    report = build.report | {
        "name": identifier(options.name or ""),
        "cpu_layers": [layer | {"advice": _advice(layer, request)} for layer in build.report["cpu_layers"]],
    }
    try:
        return with_formats(
            Build(report, build.files | {page.FILE: page.page(report)}), options.emit, None, request.plugins
        )
    except ArmpipeError as error:
        error.add_note(
            "Nothing was saved. Leave that format out of --emit to get the build; `armpipe emit` adds it later."
        )
        raise


def _advice(layer: Mapping[str, str], request: Request) -> str:
    """The limits of a declined operator, and how to lower it after all."""
    if layer["reason"].startswith("the recipe") or layer["op"].startswith("torch."):
        return ""
    limits = " ".join(request.plugins.limits(layer["op"], request.target))
    command = f"To lower it yourself: armpipe new-plugin NAME --op {layer['op']}"
    return f"Limits on {request.target.name}: {limits} {command}" if limits else command

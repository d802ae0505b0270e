"""A compile as the user gets it: the pipeline's build with its name, its advice and its page."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from .build.result import Build
from .errors import ArmpipeError
from .firmware.formats import identifier, with_formats
from .frontend import samples
from .frontend.loading import exported_program
from .frontend.program import import_program
from .pipeline import compile_model
from .progress import Progress
from .request import Request
from .views import page

_SURVEY_SAMPLES = 2


def deliver(model: Any, example_inputs: Any, calibration: Any, request: Request, progress: Progress) -> Build:
    with _naming_broken_plugins(request):
        build = compile_model(model, example_inputs, calibration, request, progress)
    options = request.recipe.options
    report = build.report | {
        "name": identifier(options.name or ""),
        "cpu_layers": _with_advice(build, request),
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


def survey(model: Any, request: Request, progress: Progress) -> dict[str, Any]:
    """Where each layer would run, from a compile on a little noise."""
    with _naming_broken_plugins(request):
        with progress.stage("loading the model"):
            request.plugins.register_custom_operators()
            exported = exported_program(model)
        noise = [column[:_SURVEY_SAMPLES] for column in samples.random(import_program(exported).signature)]
        build = compile_model(exported, None, [tuple(noise)], request, progress)
    notices = [notice for notice in build.report["notices"] if not notice.startswith("accuracy is poor")]
    return build.report | {"cpu_layers": _with_advice(build, request), "notices": notices}


@contextmanager
def _naming_broken_plugins(request: Request) -> Iterator[None]:
    """One of them may be why a model does not load."""
    try:
        yield
    except ArmpipeError as error:
        for name, cause in request.plugins.broken.items():
            error.add_note(f"the plugin {name} is broken and was left out: {cause}")
        raise


def _with_advice(build: Build, request: Request) -> list[dict[str, str]]:
    return [layer | {"advice": _advice(layer, request)} for layer in build.report["cpu_layers"]]


def _advice(layer: Mapping[str, str], request: Request) -> str:
    """The limits of a declined operator, and how to lower it after all."""
    if layer["reason"].startswith("the recipe") or layer["op"].startswith("torch."):
        return ""
    limits = " ".join(request.plugins.limits(layer["op"], request.target))
    command = f"To lower it yourself: armpipe new-plugin NAME --op {layer['op']}"
    return f"Limits on {request.target.name}: {limits} {command}" if limits else command

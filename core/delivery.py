"""A compile as the user gets it: the search's build with its page and its firmware."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .build import Build, built_by, with_formats_of
from .config.progress import Progress
from .data import samples
from .errors import ArmpipeError
from .extension.request import Request
from .frontend.files import Reading
from .frontend.loading import exported_methods
from .frontend.program import import_program
from .frontend.sizes import Sized, at_sizes
from .report import page
from .report.refusals import require_shippable
from .report.writing import written
from .runtime.module import Module, import_module
from .search.solve import solve

_SURVEY_SAMPLES = 2


def deliver(
    model: Any, example_inputs: Any, calibration: Any, labels: Any, request: Request, progress: Progress
) -> Build:
    with _naming_broken_plugins(request):
        methods = _loaded(model, example_inputs, calibration, request, progress)
        build = built(import_module(methods, calibration, labels, request, progress))
    try:
        build.files.update(page.pages(build.report))
        return with_formats_of(request.plugins, build, request.recipe.options.emit)
    except ArmpipeError as error:
        error.add_note(
            "Nothing was saved. Leave that format out of --emit to get the build; `armpipe emit` adds it later."
        )
        raise


def built(module: Module, is_survey: bool = False) -> Build:
    require_shippable(module, solution := solve(module))
    return built_by(module.request.backend, *written(module, solution, is_survey))


def survey(model: Any, request: Request, progress: Progress) -> dict[str, Any]:
    """Where each layer would run, from a compile on a little noise."""
    with _naming_broken_plugins(request):
        methods = _loaded(model, None, None, request, progress)
        signatures = {name: import_program(each.exported).signature for name, each in methods.items()}
        noise = {name: [tuple(x[:_SURVEY_SAMPLES] for x in samples.random(own))] for name, own in signatures.items()}
        module = import_module(methods, noise, None, request, progress, holds_out=False)
        return dict(built(module, is_survey=True).report)


def _loaded(
    model: Any, example_inputs: Any, calibration: Any, request: Request, progress: Progress
) -> dict[str, Sized]:
    """A calibration function may call methods that are not to be compiled."""
    options = request.recipe.options
    with progress.stage("loading the model"):
        request.plugins.register_custom_operators()
        chosen, reading = (
            () if callable(calibration) else options.method or (),
            Reading(request.plugins, options, calibration),
        )
        return at_sizes(exported_methods(model, example_inputs, chosen, reading), options.lengths())


@contextmanager
def _naming_broken_plugins(request: Request) -> Iterator[None]:
    """One of them may be why a model does not load."""
    try:
        yield
    except ArmpipeError as error:
        request.plugins.name_broken(error)
        raise

"""A compile as the user gets it: the pipeline's build with its page and its firmware."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from .build import Build, built_by, with_formats_of
from .config.progress import Progress
from .data import samples
from .data.sources import is_path
from .errors import ArmpipeError
from .extension.request import Request
from .frontend.loading import exported_methods
from .frontend.program import import_program
from .frontend.sizes import Sized, at_sizes
from .pipeline import compile_model
from .report import page
from .report.methods import as_method
from .report.warnings import ABOUT_ACCURACY
from .runtime.programs import about_method
from .search.pipelines import compile_methods

_SURVEY_SAMPLES = 2


def deliver(
    model: Any, example_inputs: Any, calibration: Any, labels: Any, request: Request, progress: Progress
) -> Build:
    with _naming_broken_plugins(request):
        options = request.recipe.options
        if isinstance(model, Mapping | str | os.PathLike) or options.method or options.sizes or callable(calibration):
            methods = _loaded(model, example_inputs, request, progress, keeps_all=callable(calibration))
            build = _compiled(methods, calibration, labels, request, progress)
        else:
            build = compile_model(model, example_inputs, calibration, request, progress, labels=labels)
    try:
        build = built_by(request.backend, build.report, build.files | page.pages(build.report))
        return with_formats_of(request.plugins, build, request.recipe.options.emit)
    except ArmpipeError as error:
        error.add_note(
            "Nothing was saved. Leave that format out of --emit to get the build; `armpipe emit` adds it later."
        )
        raise


def survey(model: Any, request: Request, progress: Progress) -> dict[str, Any]:
    """Where each layer would run, from a compile on a little noise."""
    with _naming_broken_plugins(request):
        methods = _loaded(model, None, request, progress)
        noise = {
            name: [
                tuple(column[:_SURVEY_SAMPLES] for column in samples.random(import_program(each.exported).signature))
            ]
            for name, each in methods.items()
        }
        build = _compiled(methods, noise, None, request, progress, hold_out=False)
    notices = [notice for notice in build.report["notices"] if not notice.startswith(ABOUT_ACCURACY)]
    return {**build.report, "notices": notices}


def _loaded(
    model: Any, example_inputs: Any, request: Request, progress: Progress, keeps_all: bool = False
) -> dict[str, Sized]:
    """A calibration function may call methods that are not to be compiled."""
    options = request.recipe.options
    with progress.stage("loading the model"):
        request.plugins.register_custom_operators()
        return at_sizes(
            exported_methods(model, example_inputs, () if keeps_all else options.method or ()), options.lengths()
        )


def _compiled(
    methods: Mapping[str, Sized],
    calibration: Any,
    labels: Any,
    request: Request,
    progress: Progress,
    hold_out: bool = True,
) -> Build:
    (name, first), *others = methods.items()
    if others or callable(calibration):
        if labels is not None or request.recipe.options.max_top1_drop is not None:
            raise ArmpipeError(
                "--labels go with the samples of one method, and so does --max-top1-drop; choose it with --method and "
                "give those, or ask for --min-sqnr"
            )
        return compile_methods(methods, calibration, request, progress, hold_out)
    calibration = _samples_of(name, first, calibration)
    build = compile_model(first.exported, None, calibration, request, progress, labels=labels, hold_out=hold_out)
    return as_method(build, about_method(name, first))


def _samples_of(name: str, method: Sized, source: Any) -> Any:
    """A dict is by input or by method. One by method may have others that are not to be compiled."""
    if not isinstance(source, Mapping):
        return source
    has_paths = any(map(is_path, source.values()))
    own = next((key for key in (name, method.family) if key in source), None)
    if own and (has_paths or name not in method.exported.graph_signature.user_inputs):
        return source[own]
    if has_paths:
        raise ArmpipeError(
            f"there are samples for {', '.join(map(str, source))}, but the method is {name}; "
            "give --calibration one path, which holds all its inputs"
        )
    return source


@contextmanager
def _naming_broken_plugins(request: Request) -> Iterator[None]:
    """One of them may be why a model does not load."""
    try:
        yield
    except ArmpipeError as error:
        request.plugins.name_broken(error)
        raise

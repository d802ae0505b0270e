"""A finished build."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from .artifact import folder
from .artifact.firmware.driver import driver_of
from .artifact.firmware.formats import with_formats
from .artifact.firmware.names import identifier
from .artifact.manifest import REPORT
from .artifact.schema import Evaluation, Report, with_evaluation, with_firmware
from .data import samples
from .data.classes import class_count
from .errors import ArmpipeError
from .extension import registry
from .extension.format_names import check_formats
from .extension.records.backends import Backend
from .extension.registry import Registry
from .ir.dtypes import Array
from .ir.ports import Port
from .report import page
from .report.costs import by_module
from .report.summary import summary
from .runtime import calling, runner
from .runtime.clipping import Clipping, ClippingWarning, clipping_notices
from .runtime.evaluation import Metric, evaluate
from .runtime.execution import Engine, executor, has_stream
from .runtime.methods import Methods, carried, chosen, files_of, methods_of
from .runtime.stored import is_as_verified, require_right, require_stream, verify_build


@dataclass(frozen=True, repr=False)
class Build:
    """What `armpipe.compile` gives: `report` as in report.json, and the other `files` of the folder by name."""

    report: Report
    files: dict[str, bytes]
    _state: dict[str, Array] = field(default_factory=dict, init=False, compare=False)
    _backend: Backend | None = field(default=None, init=False, compare=False)

    def __repr__(self) -> str:
        return f"<armpipe.Build {summary(self.report)}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run one sample as the model does: tensors give tensors, arrays give arrays, and state is carried on.

        Of several methods, the one that takes inputs of these shapes is called.
        """
        return self.methods.call_among(list(self.methods), *args, **kwargs)

    @property
    def methods(self) -> Methods:
        """Each method by name, to be called as the build is. They share their state."""
        return Methods(methods_of(self.report), self._call)

    def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        report, fixed, execute = self._runnable(method)
        with carried(report, self._state) as state:
            return calling.call(report, args, kwargs, lambda x: next(runner.calls(report, fixed, [x], execute, state)))

    def reset(self) -> None:
        """Put the state that calls have carried back to its first value."""
        self._state.clear()

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Build":
        return cls(*folder.read(Path(path), _shown))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the build as a folder, in place of an earlier one."""
        folder.write(Path(path), self.report, self.files)

    def run(
        self,
        inputs: Any,
        *,
        method: str | None = None,
        stream: bool = False,
        reference: bool = False,
        **preprocessing: Any,
    ) -> list[Array]:
        """Run the emitted files on samples, in any form that calibration takes. Each output is stacked over them.

        With `stream`, the command stream is executed in place of its TOSA. With `reference`, Arm's slower reference
        model runs that TOSA. Other keywords, such as `resize`, say how files become inputs, in place of what the
        build recorded.
        """
        report, fixed, execute = self._runnable(method, stream, reference)
        given, clipping = samples_for(report, inputs, samples.Preprocessing.of(preprocessing)), Clipping(report)
        outputs = runner.run(report, fixed, given, execute)
        for index in range(len(outputs[0])):
            clipping.add(*([column[index, ...] for column in side] for side in (given, outputs)))
        for notice in clipping_notices(clipping.shares()):
            warnings.warn(notice, ClippingWarning, stacklevel=2)
        return outputs

    def evaluate(
        self,
        inputs: Any,
        *,
        method: str | None = None,
        labels: Any = None,
        model: Any = None,
        metric: Metric | None = None,
        stream: bool = False,
        reference: bool = False,
        **preprocessing: Any,
    ) -> Evaluation:
        """Top-1 by `labels`, and the error against `model`: a module, an exported program or a .pt2 file.

        The result also goes into this build's report and page, which `save` writes.
        """
        data = dataset_for(chosen(self.report, method), inputs, labels, samples.Preprocessing.of(preprocessing))
        return evaluated(self, method, data, model, metric, stream, reference)

    def emit(self, formats: str | Iterable[str], *, name: str | None = None) -> "Build":
        """This build with the files of output formats, such as "c,tflite". `name` is what firmware calls the model."""
        backend, names = backend_of(self), list(check_formats(formats))
        if has_stream(self.report, backend) and not is_as_verified(self.report, self.files):
            require_right(verify_build(self.report, self.files, backend, {}))
        return with_formats_of(registry.installed(), self, names, name)

    def _runnable(
        self, method: str | None, stream: bool = False, reference: bool = False
    ) -> tuple[Report, dict[str, Array], runner.Executor]:
        """A method's report, its constants, and what runs its partitions."""
        report = chosen(self.report, method)
        return report, runner.constants(files_of(report, self.files)), self._executor(stream, reference, method)

    def _executor(self, stream: bool = False, reference: bool = False, method: str | None = None) -> runner.Executor:
        if stream and reference:
            raise ArmpipeError("--stream runs the command stream and --reference the TOSA; give one of them")
        if stream:
            require_stream(self.report, backend_of(self))
        engine: Engine = "stream" if stream else "reference" if reference else "fast"
        return executor(chosen(self.report, method), self.files, backend_of(self), engine)


def _shown(report: Report) -> object:
    return summary(report), [(summary(own), by_module(own)) for own in methods_of(report).values()]


def evaluated(
    build: Build,
    method: str | None,
    data: Iterable[samples.Sample],
    model: Any,
    metric: Metric | None,
    stream: bool,
    reference: bool,
) -> Evaluation:
    from .runtime.comparison import model_beside  # It imports torch.

    report, fixed, execute = build._runnable(method, stream, reference)
    compiled = partial(runner.windows, report, fixed, execute=execute)
    beside = None if model is None else model_beside(model, report, build.files)
    result = evaluate(data, compiled, beside, report, metric)
    result["stream"] = stream
    report.update(with_evaluation(report, result))
    try:
        build.files.update(page.pages(build.report))
    except page.UNRENDERABLE as error:  # The compile rendered the same report.
        raise ArmpipeError(f"the build's {REPORT} is damaged ({error}); compile it again") from error
    return result


def built_by(backend: Backend, report: Report, files: dict[str, bytes]) -> Build:
    """A build that keeps its back end, which need not be installed."""
    build = Build(report, files)
    object.__setattr__(build, "_backend", backend)
    return build


def samples_for(method: Report, inputs: Any, preprocessing: samples.Preprocessing | None = None) -> samples.Samples:
    how, finite = _preprocessing(method, preprocessing), calling.quantised_inputs(method)
    return samples.read(inputs, calling.signature(method), finite=finite, preprocessing=how)


def dataset_for(
    method: Report, source: Any, labels: Any = None, preprocessing: samples.Preprocessing | None = None
) -> samples.Dataset:
    first = Port.from_json(method["outputs"][0])
    return samples.open_data(
        source,
        calling.model_signature(method),
        labels=labels,
        finite=calling.quantised_inputs(method),
        preprocessing=replace(
            _preprocessing(method, preprocessing), has_state=bool(method["state"]) and "hop" not in method
        ),
        class_count=None if "part_along" in method["outputs"][0] else class_count(first.model_shape, first.model_dtype),
    )


def _preprocessing(method: Report, stated: samples.Preprocessing | None) -> samples.Preprocessing:
    """What the build recorded, but for what is stated now. A header is one file's own."""
    recorded = method["preprocessing"] | {"header": None}
    how = samples.Preprocessing.of(recorded | (stated.to_json() if stated else {}))
    coding = Port.from_json(method["inputs"][0]).coding if method["inputs"] else None
    return replace(how, has_state=bool(method["state"]), coding=coding)


def backend_of(build: Build) -> Backend:
    plugins = registry.installed()
    return build._backend or plugins.backend(plugins.target(build.report["target"]))


def with_formats_of(plugins: Registry, build: Build, formats: str | Iterable[str], name: str | None = None) -> Build:
    report, backend = build.report, backend_of(build)
    name, earlier = identifier(name or report["name"]), report["emitted"]
    files, emitted, requirements = with_formats(report, build.files, backend, earlier, formats, name, plugins)
    report = with_firmware(report, name, emitted, files, requirements, driver_of(report, files, backend))
    return built_by(backend, report, files)

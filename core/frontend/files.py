"""Model files that an importer reads. Such a model goes wherever an exported program does."""

import errno
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from ..config import limits
from ..config.options import Options
from ..errors import ArmpipeError
from ..extension import registry
from ..extension.records.importers import FileMethod, Importer, Runner, Translated, Variable
from ..extension.registry import Registry
from ..ir.dtypes import Array
from ..ir.graph import Node, Shape, graph_input
from . import file_ports
from .aten import AtenWriter

_OTHER_FILES = (b"PK\x03\x04", b"version https://git-lfs")  # Whatever they are called, `loading` says what they are.


@dataclass(frozen=True)
class Reading:
    """What decides how a file is read."""

    plugins: Registry = field(default_factory=registry.installed)
    options: Options = field(default_factory=Options)
    samples: Any = None  # Dynamic axes take their sizes from these.


@dataclass(frozen=True)
class Imported:
    """One method of a file. Its ports are the file's, less the inputs that are fixed and the pairs that are state."""

    path: Path
    method: FileMethod
    table: Mapping[str, Callable[..., Any]]
    options: Options
    shapes: Mapping[str, Shape]  # Those that are known, of the inputs with dynamic axes.
    fixed: Mapping[str, Array]

    @property
    def dynamic_axes(self) -> list[str]:
        """The names of those that --sizes sets. A batch counts only if no other axis is dynamic."""
        ports = [port for port in self.method.inputs if port.name not in self.fixed]
        sizes = [(axis, size) for port in ports for axis, size in enumerate(port.shape or ()) if isinstance(size, str)]
        batches = {size for axis, size in sizes if axis == 0}
        return list(dict.fromkeys([size for _, size in sizes if size not in batches] or [size for _, size in sizes]))

    def at_size(self, size: Sequence[int]) -> "Imported":
        lengths: dict[int | str, int] = dict(zip(self.dynamic_axes, size, strict=True))
        shapes = {
            port.name: tuple(own if isinstance(own, int) else lengths.get(own, 1) for own in port.shape)
            for port in self.method.inputs
            if port.shape is not None
        }
        return replace(self, shapes=shapes)

    @cached_property
    def _translation(self) -> tuple[dict[str, Node], Translated]:
        g, inputs = AtenWriter(), {}
        paired = file_ports.paired_inputs(self.options.state or (), self.method.inputs)
        for port in self.method.inputs:
            if port.name in self.fixed:
                inputs[port.name] = g.const(self.fixed[port.name], port.dtype)
                continue
            shape = file_ports.shape_of(port, self.method.inputs, self.shapes, port.name in paired)
            limits.TENSOR.check(f"the input {port.name}", math.prod(shape))
            inputs[port.name] = graph_input(port.name, shape, port.dtype)
        with _failing(lambda: f"{self.path}: cannot import {g.origin}"):
            translated = self.method.translate(g, list(inputs.values()), self.table)
        return {name: node for name, node in inputs.items() if name not in self.fixed}, translated

    @cached_property
    def pairs(self) -> dict[str, str]:
        """For each output that is state, the input that takes it at the next call."""
        inputs, translated = self._translation
        return file_ports.state_pairs(self.options.state or (), inputs, translated.outputs)

    @property
    def inputs(self) -> dict[str, Node]:
        return {name: node for name, node in self._translation[0].items() if name not in self.pairs.values()}

    @property
    def outputs(self) -> dict[str, Node]:
        return {name: node for name, node in self._translation[1].outputs.items() if name not in self.pairs}

    @property
    def state(self) -> dict[str, Variable]:
        inputs, translated = self._translation
        return translated.variables | {
            name: Variable(
                inputs[name], translated.outputs[output], np.zeros(inputs[name].shape, inputs[name].dtype.numpy)
            )
            for output, name in self.pairs.items()
        }

    @property
    def codings(self) -> dict[str, tuple[float, int]]:
        return self._translation[1].codings

    @property
    def notices(self) -> list[str]:
        inputs, translated = self._translation
        notices = [
            f"input {port.name} has a dynamic shape, fixed here at {list(inputs[port.name].shape)}"
            for port in self.method.inputs
            if port.name in inputs and any(inputs[name].shape[axis] > 1 for name, axis in file_ports.open_axes([port]))
        ]
        if evident := file_ports.evident_pairs(self.inputs, self.outputs):
            flags = " ".join(f"--state {output}={name}" for output, name in evident.items())
            notices.append(f"some ports look like state; to have the build keep it between calls, give {flags}")
        return [*notices, *translated.notices]

    def start(self) -> Runner:
        """The file in its own runtime, behind this method's ports."""
        _, translated = self._translation
        with _failing(lambda: f"the runtime of {self.path} cannot load it"):
            run = self.method.start()

        def call(sample: Sequence[Array], state: dict[str, Array]) -> list[Array]:
            given = {**self.fixed, **state, **dict(zip(self.inputs, sample, strict=True))}
            with _failing(lambda: f"the runtime of {self.path} cannot run it on a sample"):
                results = run([np.array(given[x.name], x.dtype.numpy, order="C") for x in self.method.inputs], state)
                named = dict(zip(translated.outputs, results, strict=True))
                for name, node in translated.outputs.items():
                    if named[name].shape != node.shape:
                        raise ArmpipeError(f"it gives {name} the shape {named[name].shape}, and armpipe {node.shape}")
            state |= {name: named[output] for output, name in self.pairs.items()}
            return [named[name] for name in self.outputs]

        return call


def importer_of(path: Path, plugins: Registry) -> Importer | None:
    """By the file's content if that tells, and otherwise by its name."""
    with path.open("rb") as file:
        start = file.read(64)
    if not start or start.startswith(_OTHER_FILES):
        return None
    marked = [each for each in plugins.importers if each.signature and re.match(each.signature, start, re.DOTALL)]
    return next(iter(marked or [each for each in plugins.importers if path.suffix.lower() in each.suffixes]), None)


def imported_methods(path: Path, importer: Importer, reading: Reading) -> dict[str, Imported]:
    if not all(map(find_spec, importer.libraries)):
        raise ArmpipeError(f"to read {path}, install its importer's libraries: pip install '{importer.requirement}'")
    limits.MODEL_FILE.check(path, path.stat().st_size)
    table = reading.plugins.translations(importer.name)
    with _failing(lambda: f"{path} is no {importer.name} model that armpipe can take"):
        methods = importer.read(path)
        needed = {op for method in methods.values() for op in method.operators()}
        ports = [port for method in methods.values() for port in method.inputs]
    if unknown := sorted(needed - table.keys()):
        raise ArmpipeError(
            f"{path} has operators that no plugin imports: {', '.join(unknown)}. Export the model without them, or "
            "add each with an api.Translation, as docs/api.md shows"
        )
    options = reading.options
    if options.io_layout == "nhwc" and importer.channels_last:
        raise ArmpipeError(f"the ports of {path} have their channels last already; leave out --io-layout")
    fixed, stated = file_ports.fixed_inputs(options.fix_input or (), ports), options.input_shape or ()
    shapes, found = file_ports.stated_shapes(stated, ports), {}
    for name, method in methods.items():
        is_by_method = isinstance(reading.samples, Mapping) and not methods.keys().isdisjoint(reading.samples)
        samples = reading.samples.get(name) if is_by_method else reading.samples
        paired = file_ports.paired_inputs(options.state or (), method.inputs)
        free = [port for port in method.inputs if port.name not in fixed and port.name not in paired]
        found[name] = Imported(path, method, table, options, file_ports.sample_shapes(samples, free) | shapes, fixed)
    return found


@contextmanager
def _failing(what: Callable[[], str]) -> Iterator[None]:
    """A damaged file can make a parser, a translation or a runtime raise anything."""
    try:
        with np.errstate(all="ignore"):
            yield
    except MemoryError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            raise
        cause = " ".join(str(error).split())
        if not isinstance(error, ArmpipeError):
            cause = f"{type(error).__name__}: {cause[:300]}"
        raise ArmpipeError(f"{what()}: {cause}") from error

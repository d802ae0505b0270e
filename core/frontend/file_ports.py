"""What a model file leaves open about its ports: dynamic axes, inputs that never change, and state."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..config.options import require_known
from ..data import folders, sources, tensors
from ..data.arrays import is_array
from ..data.matching import by_input
from ..errors import ArmpipeError
from ..extension.records.importers import FileInput
from ..ir.dtypes import Array
from ..ir.graph import Node, Shape, walk

_EVIDENT = "auto"


def _settings(flag: str, given: Iterable[str], form: str) -> dict[str, str]:
    settings = {}
    for text in given:
        name, sign, value = (part.strip() for part in text.rpartition("="))
        if not (name and sign and value):
            raise ArmpipeError(f"{flag} takes {form}, not {text!r}")
        settings[name] = value
    return settings


def _numbers(text: str) -> list[str]:
    return text.strip("[]()").replace(",", " ").split()


def fixed_inputs(given: Iterable[str], ports: Sequence[FileInput]) -> dict[str, Array]:
    by_name, fixed = {port.name: port for port in ports}, {}
    for name, text in _settings("--fix-input", given, "NAME=VALUE, such as sr=16000").items():
        require_known([name], by_name, "--fix-input: the model has no input")
        port = by_name[name]
        shape = [size if isinstance(size, int) else 1 for size in port.shape or ()]
        try:
            values = np.array([float({"true": "1", "false": "0"}.get(x, x)) for x in _numbers(text.lower())])
            values = np.broadcast_to(values[0], shape) if values.size == 1 else values.reshape(shape)
        except ValueError:
            raise ArmpipeError(f"--fix-input: {name} takes one number, or {shape} of them, not {text!r}") from None
        with np.errstate(invalid="ignore"):
            fixed[name] = values.astype(port.dtype.numpy)
        if not port.dtype.is_float and (fixed[name] != values).any():
            raise ArmpipeError(f"--fix-input: {name} is {port.dtype}, which cannot hold {text}")
    return fixed


def stated_shapes(given: Iterable[str], ports: Sequence[FileInput]) -> dict[str, Shape]:
    by_name, shapes = {port.name: port for port in ports}, {}
    given = [text if "=" in text or not ports else f"{ports[0].name}={text}" for text in given]
    for name, text in _settings("--input-shape", given, "NAME=SHAPE, such as audio=1x512").items():
        require_known([name], by_name, "--input-shape: the model has no input")
        sizes = _numbers(text.lower().replace("x", " "))
        if not all(size.isdecimal() and int(size) for size in sizes):
            raise ArmpipeError(f"--input-shape takes NAME=SHAPE, such as audio=1x512, not {text!r}")
        shapes[name] = tuple(map(int, sizes))
        if not _fits(shapes[name], by_name[name]):
            raise ArmpipeError(f"--input-shape: the input {name} is {_text(by_name[name])}, and cannot be {text}")
    return shapes


def _fits(shape: Shape, port: FileInput) -> bool:
    if port.shape is None:
        return True
    pairs = zip(shape, port.shape, strict=False)
    return len(shape) == len(port.shape) and all(isinstance(own, str) or own == size for size, own in pairs)


def _text(port: FileInput) -> str:
    return " x ".join(map(str, port.shape)) if port.shape is not None else "of any shape"


def open_axes(ports: Sequence[FileInput]) -> list[tuple[str, int]]:
    return [(x.name, axis) for x in ports for axis, size in enumerate(x.shape or ()) if isinstance(size, str)]


def sample_shapes(source: Any, ports: Sequence[FileInput]) -> dict[str, Shape]:
    """The shapes that arrays of samples have. Pictures, sounds and tables are made to fit, so they say nothing."""
    if not open_axes(ports) and all(port.shape is not None for port in ports):
        return {}
    signature = {x.name: (tuple(n if isinstance(n, int) else 1 for n in x.shape or ()), x.dtype) for x in ports}
    is_stacked = True
    if sources.is_path(source):
        is_stacked = not Path(source).is_dir()
        file = Path(source) if is_stacked else folders.listed(Path(source))[0][0]
        source = None if sources.is_recording(file) or sources.is_table(file) else tensors.load(file)
    if isinstance(source, list | tuple) and source and not sources.is_whole(source, signature):
        source, is_stacked = source[0], False
    if source is None or not (is_array(source) or isinstance(source, Mapping | list | tuple)):
        return {}
    shapes = {}
    for port, values in zip(ports, by_input(source, signature, "the data")[0], strict=True):
        shape = tuple(np.shape(values))
        candidates = [shape[1:], (1, *shape[1:]), shape] if is_stacked else [shape, shape[1:]]
        if (fitting := next((each for each in candidates if _fits(each, port)), None)) is not None:
            shapes[port.name] = fitting
    return shapes


def shape_of(port: FileInput, ports: Sequence[FileInput], known: Mapping[str, Shape], is_state: bool) -> Shape:
    """Axes of one name have one size, and a batch that nothing gives is 1. State may have its batch on any axis."""
    if port.name in known:
        return known[port.name]
    sizes: dict[int | str, int] = {x.shape[0]: 1 for x in ports if x.shape and len(x.shape) > 1}
    for other in ports:
        sizes |= dict(zip(other.shape or (), known.get(other.name, ()), strict=False))
    shape = [
        size if isinstance(size, int) else sizes.get(size, int(is_state or axis == 0 or "batch" in size.lower()))
        for axis, size in enumerate(port.shape or ())
    ]
    if port.shape is None or any(not shape[axis] for _, axis in open_axes([port])):
        raise ArmpipeError(
            f"the input {port.name} is {_text(port)}, and TOSA needs static shapes; give arrays of samples with "
            f"--calibration, or the shape with --input-shape {port.name}=SHAPE, such as 1x512"
        )
    return tuple(shape)


def paired_inputs(given: Sequence[str], ports: Sequence[FileInput]) -> set[str]:
    """Those that may turn out to be state, for which the samples have no array."""
    if list(given) == [_EVIDENT]:
        return {port.name for port in ports[1:]}
    return {name.strip() for text in given for name in text.rpartition("=")[::2]}


def state_pairs(given: Sequence[str], inputs: Mapping[str, Node], outputs: Mapping[str, Node]) -> dict[str, str]:
    """From outputs to inputs. A user may name the two in either order."""
    if list(given) == [_EVIDENT]:
        if not (evident := evident_pairs(inputs, outputs)):
            raise ArmpipeError("--state auto: no output evidently feeds an input; name each as --state OUTPUT=INPUT")
        return evident
    pairs: dict[str, str] = {}
    for output, name in _settings("--state", given, f"OUTPUT=INPUT, or {_EVIDENT}").items():
        output, name = (name, output) if output not in outputs and name in outputs else (output, name)
        require_known([output], outputs, "--state: the model has no output")
        require_known([name], inputs, "--state: the model has no input")
        if _form(inputs[name]) != _form(outputs[output]):
            forms = f"{output} is {_form(outputs[output])} and {name} is {_form(inputs[name])}"
            raise ArmpipeError(f"--state: {forms}; state needs one shape and type at both ends")
        if name in pairs.values():
            raise ArmpipeError(f"--state: two outputs are paired with the input {name}")
        pairs[output] = name
    return pairs


def _form(node: Node) -> str:
    return f"{node.dtype}{list(node.shape)}"


def evident_pairs(inputs: Mapping[str, Node], outputs: Mapping[str, Node]) -> dict[str, str]:
    """Later inputs and outputs, where each form is as frequent on both sides and each output reads its input."""
    names, results = list(inputs)[1:], list(outputs)[1:]
    pairs: dict[str, str] = {}
    for form in dict.fromkeys(_form(inputs[name]) for name in names):
        takers = [name for name in names if _form(inputs[name]) == form]
        givers = [name for name in results if _form(outputs[name]) == form]
        alike = dict(zip(givers, takers, strict=False))
        if len(takers) == len(givers) and all(inputs[x] in walk([outputs[y]]) for y, x in alike.items()):
            pairs |= alike
    return pairs

"""Calling a build as its model is called."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..artifact.manifest import model_outputs
from ..data import samples
from ..data.matching import by_input, leaves, words
from ..errors import ArmpipeError
from ..ir.dtypes import Array, DType
from ..ir.ports import Port


def signature(report: Mapping[str, Any]) -> samples.Signature:
    ports = {entry["model_name"]: Port.from_json(entry) for entry in report["inputs"]}
    return {name: (port.model_shape, port.model_dtype) for name, port in ports.items()}


def model_signature(report: Mapping[str, Any]) -> samples.Signature:
    """The same, but that with a hop the first input is a whole window."""
    inputs = signature(report)
    if hop := report.get("hop"):
        name, (shape, dtype) = next(iter(inputs.items()))
        inputs[name] = (*shape[: hop["axis"]], hop["window"], *shape[hop["axis"] + 1 :]), dtype
    return inputs


def quantised_inputs(report: Mapping[str, Any]) -> list[str]:
    return [entry["model_name"] for entry in report["inputs"] if entry.get("scale")]


def call(
    report: Mapping[str, Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    run: Callable[[list[Array]], Sequence[Array]],
    finite: bool = False,
) -> Any:
    """What `run` makes of one sample. Tensors give tensors, and arrays give arrays."""
    given = bound(report, args, kwargs)
    columns = samples.read(given, signature(report), finite=finite or quantised_inputs(report))
    outputs = run([column[0] for column in columns])
    return returned(report, outputs, any(hasattr(value, "detach") for value in given.values()))


def bound(report: Mapping[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """One sample, by the names of the model's inputs."""
    wanted = signature(report)
    count = len(leaves((*args, kwargs)))
    try:
        values = by_input((*args, kwargs), wanted, "the call")[0] if count == len(wanted) else None
    except ArmpipeError:
        values = None
    if values is None or not all(
        any(words(key) == words(name)[: len(words(key))] for name in wanted) for key in kwargs
    ):
        raise ArmpipeError(f"the build takes the tensors {', '.join(wanted)}; other arguments were fixed at export")
    given = dict(zip(wanted, values, strict=True))
    for name, (shape, _) in wanted.items():
        if tuple(np.shape(given[name])) != shape:
            raise ArmpipeError(
                f"input {name} has shape {list(np.shape(given[name]))}, but the build takes {list(shape)}; "
                "its method `run` takes many samples"
            )
    return given


def returned(report: Mapping[str, Any], outputs: Sequence[Array], as_tensors: bool) -> Any:
    """One output as it is, several as a tuple, and named ones as a dict."""
    results = {}
    # An output that shares its name with an input or a buffer has a suffix in the report.
    renamed = {f"{port['model_name']}_out": port["model_name"] for port in (*report["inputs"], *report["state"])}
    for port, values in zip(model_outputs(report), outputs, strict=True):
        dtype = DType(port["model_dtype"])
        result: Any = np.array(values, samples.stored_as(dtype))
        if as_tensors:
            import torch

            result = torch.from_numpy(result).to(getattr(torch, str(dtype)))
        results[renamed.get(port["model_name"], port["model_name"])] = result
    if list(results) == ["output"]:
        return results["output"]
    return tuple(results.values()) if list(results) == [f"output_{i}" for i in range(len(results))] else results

"""CPU work as it is stored in a build, and running it in torch."""

from collections.abc import Sequence
from typing import Any

from ..artifact.manifest import restored
from ..extension import registry
from ..frontend import calls
from ..ir.dtypes import Array, DType
from ..ir.graph import Node, Origin
from ..tosa.evaluate import to_numpy, to_torch


def describe(node: Node) -> dict[str, Any]:
    """A call's operator and arguments as JSON."""
    arguments = calls.convert(
        node.attrs["arguments"], calls.Placeholder, lambda slot: {"input": slot.index, "dtype": str(slot.dtype)}
    )
    arguments = calls.convert(arguments, DType, lambda dtype: {"dtype": str(dtype)})
    arguments = calls.convert(arguments, float, lambda number: {"float": repr(number)})  # JSON has no infinity.
    return {"op": node.op, "layer": node.origin.layer, "arguments": arguments}


def run(step: dict[str, Any], inputs: Sequence[Array]) -> list[Array | None]:
    """The results of a stored call, in order."""
    registry.installed().register_custom_operators()
    arguments = {name: restored(value, calls.Placeholder) for name, value in step["arguments"].items()}
    results = calls.run_call(step["op"], arguments, [to_torch(values) for values in inputs], Origin(step["layer"]))
    return [
        None if result is None else to_numpy(result)
        for result in (results if isinstance(results, tuple | list) else [results])
    ]

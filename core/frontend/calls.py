"""Calls of PyTorch operators: their arguments in one normal form, and running them in torch."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..errors import ArmpipeError
from ..ir.dtypes import DType
from ..ir.graph import PICK, Node, Origin
from ..tosa.evaluate import torch_type

Arguments = dict[str, Any]

# Where and how a tensor is stored does not change its values.
_STORAGE = {"device", "layout", "memory_format", "pin_memory"}
_NUMBERED = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.half, torch.float, torch.double)
# Operators that reach files or the network. A model or a build from elsewhere must not get to run them.
_REACHING_OUT = re.compile(r"aten\.(from_file|save)\.|\w*(c10d|dtensor|symm_mem|debugprims)\w*\.")


@dataclass(frozen=True)
class Placeholder:
    """Stands in a node's arguments for one of its operands, whose type in PyTorch is `dtype`."""

    index: int
    dtype: DType


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str
    keyword_only: bool
    has_default: bool
    default: Any


def dtype_of(dtype: torch.dtype, origin: Origin | None = None) -> DType:
    try:
        return DType(str(dtype).removeprefix("torch."))
    except ValueError:
        where = origin or "the model"
        if dtype.is_complex:
            raise ArmpipeError(
                f"{where} has a tensor of {dtype}, which can only lie inside a model. Give inputs and state as pairs "
                "of reals to torch.view_as_complex, and return torch.view_as_real of outputs"
            ) from None
        raise ArmpipeError(f"{where} has a tensor of {dtype}; use a real float, integer or bool type") from None


def overloads(packet: str) -> list[str]:
    namespace, name = packet.split(".")
    return [f"{packet}.{overload}" for overload in getattr(getattr(torch.ops, namespace), name).overloads()]


@cache
def overload(op: str) -> Any:
    """The torch object for "aten.add.Tensor"."""
    namespace, name, variant = op.split(".")
    if _REACHING_OUT.match(op):
        raise ArmpipeError(f"{op} uses files or the network, which firmware cannot; export the model without it")
    try:
        return getattr(getattr(getattr(torch.ops, namespace), name), variant)
    except AttributeError:
        raise ArmpipeError(f"torch does not know the operator {op}; install the plugin that defines it") from None


@cache
def parameters(op: str) -> tuple[Parameter, ...]:
    arguments = overload(op)._schema.arguments
    taken = any(argument.name == "x" for argument in arguments)
    return tuple(
        Parameter(
            "x" if not taken and (argument.name == "self" or (argument.name, index) == ("input", 0)) else argument.name,
            str(argument.real_type),
            argument.kwarg_only,
            argument.has_default_value(),
            argument.default_value,
        )
        for index, argument in enumerate(arguments)
    )


def normalise(op: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
    """Every argument by its name, with defaults filled in and those about storage left out."""
    arguments = {}
    for index, parameter in enumerate(parameters(op)):
        value = args[index] if index < len(args) else kwargs.get(parameter.name, parameter.default)
        if parameter.name not in _STORAGE:
            if "ScalarType" in parameter.type and isinstance(value, int):
                value = _NUMBERED[value]  # Schemas spell their default types as numbers.
            arguments[parameter.name] = convert(value, torch.dtype, dtype_of)
    return arguments


def convert(value: Any, kind: Any, function: Callable[[Any], Any]) -> Any:
    """`value` with `function` applied to all that is of `kind`, however deep in lists and dicts."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, list | tuple):
        return [convert(item, kind, function) for item in value]
    if isinstance(value, dict):
        return {key: convert(item, kind, function) for key, item in value.items()}
    return value


def with_slots(arguments: Arguments) -> tuple[tuple[Node, ...], Arguments]:
    """The nodes among the arguments, and the arguments with a slot for each."""
    operands: list[Node] = []

    def slot(node: Node) -> Placeholder:
        operands.append(node)
        return Placeholder(len(operands) - 1, node.dtype)

    template = convert(arguments, Node, slot)
    return tuple(operands), template


def execute(op: str, arguments: Arguments, operands: Sequence[Tensor]) -> Any:
    """Run an operator in torch, on operands that are put back into PyTorch's types."""
    values = convert(arguments, Placeholder, lambda slot: operands[slot.index].to(torch_type(slot.dtype)).contiguous())
    values = convert(values, DType, torch_type)
    storage = {"device": "cpu", "memory_format": torch.contiguous_format}
    positional = [values.get(p.name, storage.get(p.name)) for p in parameters(op) if not p.keyword_only]
    keywords = {p.name: values[p.name] for p in parameters(op) if p.keyword_only and p.name in values}
    return overload(op)(*positional, **keywords)


def run_call(op: str, arguments: Arguments, operands: Sequence[Tensor], origin: Origin) -> Any:
    """`execute` on the user's data, which PyTorch may refuse."""
    try:
        return execute(op, arguments, operands)
    except (RuntimeError, IndexError, ValueError) as error:
        raise ArmpipeError(f"PyTorch cannot run {origin} on this data: {str(error).splitlines()[0]}") from None


def run(node: Node, operands: Sequence[Any]) -> Any:
    """One sample's value of a node that is still a PyTorch operator."""
    if node.op == PICK:
        result = operands[0][node.attrs["index"]]
    else:
        result = run_call(node.op, node.attrs["arguments"], operands, node.origin)
    return result.to(torch_type(node.dtype)) if isinstance(result, Tensor) else result


def choose_overload(name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str:
    def fits(op: str) -> bool:
        known = {parameter.name: parameter for parameter in parameters(op)}
        positional = [key for key, parameter in known.items() if not parameter.keyword_only]
        given = dict(zip(positional, args, strict=False)) | dict(kwargs)
        required = {key for key, parameter in known.items() if not parameter.has_default}
        if len(args) > len(positional) or not required <= given.keys() <= known.keys():
            return False
        return all(_is_of_type(value, known[key].type) for key, value in given.items())

    if chosen := next(filter(fits, overloads(name)), None):
        return chosen
    raise TypeError(f"no overload of {name} takes these arguments")


def _is_of_type(value: Any, schema_type: str) -> bool:
    if value is None:
        return "Optional" in schema_type
    if isinstance(value, list | tuple):
        return "List" in schema_type
    return isinstance(value, Node) == ("Tensor" in schema_type) and isinstance(value, str) == ("str" in schema_type)

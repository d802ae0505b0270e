"""A program with dynamic axes, as a method for each of some sizes."""

import keyword
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from ..errors import ArmpipeError
from . import ONLY_METHOD
from .files import Imported
from .loading import Loaded


class Sized(NamedTuple):
    exported: Loaded
    family: str = ""  # The method that it is one size of, if it is.
    size: tuple[int, ...] = ()


def at_sizes(methods: Mapping[str, Loaded], sizes: Sequence[tuple[int, ...]]) -> dict[str, Sized]:
    """A method without dynamic axes stays as it is."""
    if sizes and not any(map(has_dynamic_axes, methods.values())):
        raise ArmpipeError("--sizes needs a dynamic axis; give torch.export.export its dynamic_shapes")
    found: dict[str, Sized] = {}
    for family, exported in methods.items():
        own = {family: Sized(exported)}
        if sizes and has_dynamic_axes(exported):
            stem = "size" if family == ONLY_METHOD else family
            each = {_for_each_axis(exported, size): f"{stem}_{_text(size)}" for size in sizes}
            own = {name: Sized(specialised(exported, size), family, size) for size, name in each.items()}
        if taken := own.keys() & found.keys():
            raise ArmpipeError(f"with these sizes two methods would be called {min(taken)}; rename one")
        found |= own
    return found


def has_dynamic_axes(exported: Loaded) -> bool:
    return bool(_dynamic_axes(exported))


def _text(size: Sequence[int]) -> str:
    return "x".join(map(str, size))


def _examples(exported: ExportedProgram) -> list[Any]:
    pairs = zip(exported.graph_signature.input_specs, exported.graph.find_nodes(op="placeholder"), strict=True)
    return [getattr(spec.arg, "value", x.meta.get("val")) for spec, x in pairs if spec.kind is InputKind.USER_INPUT]


def _dynamic_axes(exported: Loaded) -> dict[Any, Any]:
    """For each symbol, the size of the first axis that has it."""
    if isinstance(exported, Imported):
        return dict.fromkeys(exported.dynamic_axes)
    axes: dict[Any, Any] = {}
    sizes: list[Any] = [size for x in _examples(exported) if torch.is_tensor(x) for size in x.shape]
    for expression in (size.node.expr for size in sizes if isinstance(size, torch.SymInt)):
        for symbol in expression.free_symbols:
            axes.setdefault(symbol, expression)
    return axes


def _for_each_axis(exported: Loaded, size: tuple[int, ...]) -> tuple[int, ...]:
    if len(size) not in (1, count := len(_dynamic_axes(exported))):
        raise ArmpipeError(f"the size {_text(size)} has {len(size)} numbers, and the model {count} dynamic axes")
    return (size * count)[:count]


def _named(exported: ExportedProgram, args: Sequence[Any], kwargs: Mapping[str, Any]) -> ExportedProgram:
    """A program from a file has lost its arguments' names. Where each is one tensor, its placeholder still has it."""
    signature, names = exported.module_call_graph[0].signature, exported.graph_signature.user_inputs[: len(args)]
    are_plain = all(isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name) for name in names)
    if signature and not signature.forward_arg_names and are_plain and all(map(torch.is_tensor, args)):
        signature.forward_arg_names = [*map(str, names), *kwargs]
    return exported


def specialised(exported: Loaded, size: tuple[int, ...]) -> Loaded:
    if isinstance(exported, Imported):
        return exported.at_size(_for_each_axis(exported, size))
    values = {}
    for (symbol, axis), length in zip(_dynamic_axes(exported).items(), _for_each_axis(exported, size), strict=True):
        allowed = exported.range_constraints[symbol]
        lowest = 1 if allowed.lower == 2 else allowed.lower  # Export's own bound, which it does not hold a call to.
        fitting = [x for x in sympy.solve(axis - length, symbol) if x.is_Integer and lowest <= x <= allowed.upper]
        if not fitting:
            bounds = f"from {lowest}" + f" to {allowed.upper}" * bool(allowed.upper.is_Integer)
            shown = str(axis).replace(str(symbol), "n")
            raise ArmpipeError(f"the model was exported for sizes {shown}, with n {bounds}, and {length} is none")
        values[symbol] = fitting[0]

    def fixed(x: Any) -> Any:
        if isinstance(x, torch.SymInt):
            return int(x.node.expr.subs(values)) if x.node.expr.free_symbols <= values.keys() else x.node.hint
        return torch.zeros(list(map(fixed, x.shape)), dtype=x.dtype) if torch.is_tensor(x) else x

    args, kwargs = pytree.tree_unflatten(list(map(fixed, _examples(exported))), exported.call_spec.in_spec)
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.export.export(_named(exported, args, kwargs).module(), args, kwargs)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ArmpipeError(f"the model cannot take the size {_text(size)}: {cause}") from error

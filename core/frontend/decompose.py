"""Torch's own decompositions, for one call that no plugin claims."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..errors import ArmpipeError, Declined
from ..ir.graph import INPUT, Node, Origin
from ..tosa.evaluate import torch_type
from . import calls
from .emitting import found_in
from .importer import import_graph


@cache
def _decompositions() -> dict[Any, Any]:
    from torch._decomp import _core_aten_decompositions_post_autograd

    return dict(_core_aten_decompositions_post_autograd())


def decompose(
    op: str, arguments: calls.Arguments, operands: tuple[Node, ...], is_claimed: Callable[[str], bool], origin: Origin
) -> tuple[list[Node], list[Any]]:
    """The inputs and results of a graph of simpler operators that does the same. It is `op` again if none does."""
    from torch._decomp import decomposition_table
    from torch.fx.experimental.proxy_tensor import make_fx

    types = {slot.index: slot.dtype for slot in found_in(arguments, calls.Placeholder)}
    inputs = [Node(INPUT, (), node.shape, types[index], origin=origin) for index, node in enumerate(operands)]

    def call(*tensors: Tensor) -> Any:
        return calls.execute(op, arguments, tensors)

    table = {key: rule for key, rule in _decompositions().items() if not is_claimed(str(key))}
    if rule := decomposition_table.get(calls.overload(op)):  # Torch has rules even for some of its core operators.
        table.setdefault(calls.overload(op), rule)
    examples = [torch.empty(node.shape, dtype=torch_type(node.dtype)) for node in inputs]
    try:
        with warnings.catch_warnings(action="ignore"):
            traced = make_fx(call, table, "fake")(*examples)
            if any(getattr(getattr(node.target, "_schema", None), "is_mutable", False) for node in traced.graph.nodes):
                traced = make_fx(torch.func.functionalize(traced), table, "fake")(*examples)
        return inputs, import_graph(traced, inputs)
    except ArmpipeError as error:
        raise Declined(f"no plugin lowers it, and its decomposition fails: {error}") from error
    except Exception as error:
        raise Declined("no plugin lowers it, and torch cannot decompose it") from error

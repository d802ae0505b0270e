"""A torch.fx graph as armpipe nodes."""

import math
import operator
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor

from ..config import limits
from ..errors import ArmpipeError
from ..ir.dtypes import Array, DType
from ..ir.graph import CONST, PICK, Node, Origin, Shape
from ..tosa.evaluate import to_numpy
from . import calls, checkpoints, complex_numbers, fourier, numbers
from .complex_numbers import Complex
from .emitting import Emitter, found_in
from .loops import LOOPS

# Wrappers that only switch a mode around a sub-graph, and the position of that among their arguments.
_WRAPPERS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')


def constant(tensor: Tensor, origin: Origin) -> Node:
    shape, dtype = static_shape(tensor, origin), calls.dtype_of(tensor.dtype, origin)
    if tensor.is_meta or isinstance(tensor, FakeTensor):
        raise ArmpipeError(f"{origin} has a shape but no values; export the model with its real weights loaded")
    return Node(CONST, (), shape, dtype, {"value": to_numpy(tensor.detach().cpu())}, origin)


def stored_value(tensor: Tensor, origin: Origin) -> Node | Complex | checkpoints.Subclass:
    if hasattr(tensor, "__tensor_flatten__"):
        names = tensor.__tensor_flatten__()[0]
        return checkpoints.Subclass({name: stored_value(getattr(tensor, name), origin) for name in names})
    if tensor.is_complex():
        return Complex(*(constant(part, origin) for part in torch.view_as_real(tensor.resolve_conj()).unbind(-1)))
    return constant(tensor, origin)


def static(size: Any, origin: Origin) -> Any:
    """A size as the example input had it."""
    if not isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
        return size
    if size.node.expr.is_Integer:  # As when a check has fixed the length of a slice.
        return int(size.node.expr)
    if size.node.hint is None:
        raise ArmpipeError(
            f"{origin} gives a size or number that depends on the data, and TOSA needs static shapes. "
            "Export the model up to that point, and do the rest in firmware. For a slice of one length from a "
            "position that varies, use narrow, or torch._check that it lies inside its axis"
        )
    return size.node.hint


def static_shape(tensor: Tensor, origin: Origin) -> Shape:
    shape = tuple(int(static(size, origin)) for size in tensor.shape)
    limits.TENSOR.check(origin, math.prod(shape))
    return shape


def origin_of(node: fx.Node, prefix: str = "") -> Origin:
    modules = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    frames = [frame for frame in _FRAME.findall(node.meta.get("stack_trace") or "") if "/torch/" not in frame[0]]
    source = f"{PurePath(frames[-1][0]).name}:{frames[-1][1]}" if frames else ""
    op = ".".join(str(node.target).split(".")[:2]) if isinstance(node.target, torch._ops.OpOverload) else ""
    return Origin(prefix + node.name, op, modules[-1] if modules else "", source)


def import_graph(module: fx.GraphModule, inputs: Sequence[Any], prefix: str = "") -> list[Any]:
    """The outputs of a graph, given a node or a plain value for each placeholder."""
    values: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    needed = _needed(module.graph)
    for node in module.graph.nodes:
        if node.op == "placeholder" or node not in needed:
            continue
        args, kwargs = (calls.convert(part, fx.Node, values.__getitem__) for part in (node.args, node.kwargs))
        if node.op == "output":
            if not prefix:
                _require_tensors(args)
            return args[0] if isinstance(args[0], list) else [args[0]]
        if node.op == "get_attr":
            value = operator.attrgetter(str(node.target))(module)
            values[node] = stored_value(value, origin_of(node, prefix)) if isinstance(value, Tensor) else value
        else:
            values[node] = _import_call(node, args, kwargs, origin_of(node, prefix))
    raise AssertionError("every fx graph ends in its output")


def _require_tensors(outputs: Any) -> None:
    if found_in(outputs, Complex):
        raise ArmpipeError("the model returns a complex tensor, and a port is real; return torch.view_as_real of it")
    if found_in(outputs, numbers.Number):
        raise ArmpipeError("the model returns a number that depends on the data; return its tensor, without .item()")


def _needed(graph: fx.Graph) -> set[fx.Node]:
    """What the outputs depend on, which leaves out export's assertions."""
    needed: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node.op == "output" or node in needed:
            needed |= {node, *node.all_input_nodes}
    return needed


def _import_call(node: fx.Node, args: list[Any], kwargs: dict[str, Any], origin: Origin) -> Any:
    example = node.meta.get("val")
    name = getattr(node.target, "__name__", str(node.target))
    if node.target is operator.getitem:
        return args[0][args[1]]
    if name == "out_dtype":
        raise ArmpipeError(
            f"{origin} is integer arithmetic from PT2E's reference representation, which hides the model's layers; "
            "leave use_reference_representation out of convert_pt2e"
        )
    if name in _WRAPPERS:
        return import_graph(args[_WRAPPERS[name]], args[_WRAPPERS[name] + 1 :], f"{origin.name}.")
    if name in LOOPS and not isinstance(node.target, torch._ops.OpOverload):
        return LOOPS[name](import_graph, replace(origin, op=f"torch.{name}"), *args)
    if name == "cond":
        return _both_branches(*args, origin=origin)
    if not isinstance(example, Tensor | list | tuple):
        return _number(node, args, origin)
    if not isinstance(node.target, torch._ops.OpOverload):
        raise ArmpipeError(
            f"{origin} uses {name}, which cannot be lowered. Of control flow only cond, scan, map and while_loop can; "
            "write a loop in Python, with a fixed count, or run it in firmware"
        )
    op = functional_form(node.target) or str(node.target)
    if expanded := checkpoints.expand(Emitter(origin), op, node, args, kwargs):
        return expanded
    if expanded := _expanded(op, args, kwargs, example, replace(origin, op=op.rpartition(".")[0])):
        return expanded
    named = calls.normalise(op, args, kwargs)
    if "storage_offset" in named:
        op, named = _without_storage(op, named, node.all_input_nodes[0].meta["val"], origin)
    operands, arguments = calls.with_slots(named)
    origin = Origin(origin.name, op.rpartition(".")[0], origin.module, origin.source)
    if isinstance(example, Tensor):
        shape, dtype = static_shape(example, origin), calls.dtype_of(example.dtype, origin)
        return Node(op, operands, shape, dtype, {"arguments": arguments}, origin)
    call = Node(op, operands, (), DType.BOOL, {"arguments": arguments, "results": len(example)}, origin)
    if any(isinstance(result, list | tuple) for result in example):
        raise ArmpipeError(f"{origin} gives nested lists, which cannot be lowered; export the model without it")
    return [
        Node(PICK, (call,), static_shape(x, origin), calls.dtype_of(x.dtype, origin), {"index": index}, origin)
        if isinstance(x, Tensor)
        else None
        for index, x in enumerate(example)
    ]


def _expanded(op: str, args: list[Any], kwargs: dict[str, Any], example: Any, origin: Origin) -> Any:
    """A call on what no node can hold, as calls on real tensors. None for any other."""
    has_number = bool(found_in([args, kwargs], numbers.Number))
    if not (has_number or fourier.is_transform(op) or complex_numbers.is_involved([args, kwargs], example)):
        return None
    emit, named = Emitter(origin), calls.normalise(op, *complex_numbers.real_types([args, kwargs]))
    example = calls.convert(
        example, Tensor, lambda x: torch.empty(static_shape(x, origin), dtype=x.dtype, device="meta")
    )
    if has_number and isinstance(example, Tensor):
        expand = partial(numbers.expand, emit, op, shape=tuple(example.shape))
        result = complex_numbers.part_by_part(emit, named, expand) if example.is_complex() else expand(named)
    else:
        result = (fourier if fourier.is_transform(op) else complex_numbers).expand(emit, op, named)
    return complex_numbers.conformed(emit, result, example)


def _number(node: fx.Node, args: list[Any], origin: Origin) -> Any:
    """A size or another Python number. Export knows most; the rest may follow from a buffer's `.item()`."""
    if callable(node.target) and all(isinstance(arg, int | float) for arg in args):
        return node.target(*args)
    emit = Emitter(origin if origin.op else replace(origin, op="aten.item"))
    if str(node.target).startswith(("aten.item.", "aten._local_scalar_dense.")) and isinstance(args[0], Node):
        return args[0].value.item() if args[0].is_constant else numbers.item(emit, args[0])
    if found_in(args, numbers.Number) and (number := numbers.computed(emit, node.target, args)):
        return number
    return static(node.meta.get("val"), origin)


def _both_branches(condition: Any, *rest: Any, origin: Origin) -> list[Any]:
    """torch.cond. An NPU cannot jump, so both branches are computed and the condition picks the results."""
    *branches, operands = rest
    if not isinstance(condition, Node):
        return import_graph(branches[not condition], operands, f"{origin.name}.")
    results = [import_graph(branch, operands, f"{origin.name}.{index}.") for index, branch in enumerate(branches)]
    origin = replace(origin, op="torch.cond")

    def call(op: str, like: Node, *args: Any) -> Node:
        inputs, arguments = calls.with_slots(calls.normalise(op, args, {}))
        return Node(op, inputs, like.shape, like.dtype, {"arguments": arguments}, origin)

    if any(not isinstance(x, Node) or x.shape != y.shape for x, y in zip(*results, strict=True)):
        raise ArmpipeError(f"the branches of {origin} must give tensors of the same shapes")
    truth = call("aten.any.default", replace(condition, shape=(), dtype=DType.BOOL), condition)
    return [call("aten.where.self", x, truth, x, y) for x, y in zip(*results, strict=True)]


def _without_storage(op: str, named: calls.Arguments, x: Tensor, origin: Origin) -> tuple[str, calls.Arguments]:
    """as_strided addresses memory, and nodes have none. Where x does not lie in order, its elements are looked up."""

    def addresses(size: Sequence[Any], stride: Sequence[Any], offset: Any) -> Array:
        steps = np.array([static(step, origin) for step in stride], int)
        return np.asarray(np.tensordot(steps, np.indices([static(count, origin) for count in size]), 1) + offset)

    start = static(x.storage_offset(), origin)
    if x.is_contiguous() and not start:
        return op, named
    own = addresses(x.shape, x.stride(), start).ravel()
    offset = start if named["storage_offset"] is None else named["storage_offset"]
    wanted = addresses(named["size"], named["stride"], offset)
    if "src" in named or not np.isin(wanted, own).all():
        raise ArmpipeError(f"{origin} addresses the memory behind a view; call .contiguous() on its input first")
    order = own.argsort()
    index = torch.as_tensor(order[own.searchsorted(wanted, sorter=order)])
    return "aten.take.default", {"x": named["x"], "index": constant(index, origin)}


def functional_form(target: Any) -> str | None:
    """The operator that gives what an in-place one writes: "aten.add.Tensor" for "aten.add_.Tensor"."""
    namespace, name, _ = str(target).split(".")
    plain = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    if not target._schema.is_mutable or plain == name or not hasattr(getattr(torch.ops, namespace), plain):
        return None
    signature = [(p.name, p.type) for p in calls.parameters(str(target))]
    matches = (op for op in calls.overloads(f"{namespace}.{plain}"))
    return next((op for op in matches if [(p.name, p.type) for p in calls.parameters(op)] == signature), None)

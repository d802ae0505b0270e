"""In-place operators, and the tensors that share the memory they write.

A schema does not always say that a result is a view: einsum, type_as and dropout may return their argument. So torch
is asked, by running the operator on meta tensors and comparing storage.
"""

import copy
import warnings
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import no_python_dispatcher
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from ..errors import ArmpipeError
from . import calls
from .importer import functional_form, origin_of

INPUT_NAME = "armpipe_name"  # In a placeholder's `meta`: what the user called it, if it has another name now.

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_TRACE_OF_SETTING_DATA = "aten._has_compatible_shallow_copy_type.default"  # All that export keeps of `x.data = y`.


class _Result(Enum):
    """What an operator gives that its schema does not declare."""

    AS_DECLARED = auto()
    ITS_ARGUMENT = auto()
    VIEW = auto()
    UNTRACKED = auto()  # Shared memory that torch itself does not count as a view, as from unsafe_split.


def functional(exported: ExportedProgram) -> ExportedProgram:
    """The program without any write that another tensor sees.

    Most in-place operators only give a new value to the tensor that they are called on. Those are left for the
    importer to rename, which saves the seconds that torch takes to trace the program again.
    """
    graphs = [module.graph for module in exported.graph_module.modules() if isinstance(module, fx.GraphModule)]
    nodes = [node for graph in graphs for node in graph.nodes if isinstance(node.target, OpOverload)]
    if lost := next((node for node in nodes if str(node.target) == _TRACE_OF_SETTING_DATA), None):
        raise ArmpipeError(
            f"{origin_of(lost).source or 'the model'} assigns to a tensor's .data, which torch.export does not "
            "record; write tensor.copy_(value) under torch.no_grad() in its place"
        )
    if all(_is_private(write) for graph in graphs for write in _writes(graph)):
        return exported
    for node in nodes:
        if _result_of(node) is _Result.UNTRACKED and not all(map(_is_private, _writes_to(node))):
            raise ArmpipeError(
                f"{origin_of(node)} shares memory with its input, which torch.export cannot follow, and one of "
                "the two is changed in place; use the operator's plain form, or .clone() its result"
            )
    # Functionalisation goes by schemas, so an operator that hides a view is replaced with what it is made of.
    hiding: set[Any] = {node.target for node in nodes if _result_of(node) is _Result.VIEW}
    table = {op: partial(_decomposed_if_view, op) for op in hiding}
    try:
        with warnings.catch_warnings(action="ignore"):
            traced: ExportedProgram = _with_aliases(exported).run_decompositions(table)
    except (RuntimeError, AssertionError) as error:
        require_own_memory(list(exported.state_dict), exported.state_dict)
        raise ArmpipeError(
            f"torch cannot follow what the model changes in place ({str(error).strip().splitlines()[0]}); "
            "write that step out of place, as in y = y * 2"
        ) from error
    return _with_input_names(traced, exported)


def _with_input_names(traced: ExportedProgram, original: ExportedProgram) -> ExportedProgram:
    """Tracing names the inputs by the arguments of `forward`, which a program from a file no longer knows."""

    def inputs(exported: ExportedProgram) -> list[fx.Node]:
        pairs = zip(exported.graph_signature.input_specs, exported.graph.find_nodes(op="placeholder"), strict=True)
        return [node for spec, node in pairs if spec.kind is InputKind.USER_INPUT]

    for node, before in zip(inputs(traced), inputs(original), strict=True):
        node.meta[INPUT_NAME] = before.meta.get(INPUT_NAME, before.name)
    return traced


def _with_aliases(exported: ExportedProgram) -> ExportedProgram:
    """A copy with `alias` for each operator that returns its argument. Traced as it is, dropout would copy."""
    result = copy.copy(exported)
    result._graph_module = copy.deepcopy(exported.graph_module)
    for module in result.graph_module.modules():
        if isinstance(module, fx.GraphModule):
            for node in module.graph.nodes:
                if isinstance(node.target, OpOverload) and _result_of(node) is _Result.ITS_ARGUMENT:
                    node.target, node.args, node.kwargs = torch.ops.aten.alias.default, node.args[:1], {}
            module.recompile()
    return result


def require_own_memory(state: Sequence[str], stored: Mapping[str, Tensor]) -> None:
    """Export takes each parameter and buffer for a tensor apart, so a write to one would not reach its views."""
    for name in state:
        for other, tensor in stored.items():
            if other != name and _overlap(stored[name], tensor):
                raise ArmpipeError(
                    f"{name} and {other} share their memory, and torch.export cannot follow a write to either; "
                    "keep one of them, and take the view of it in forward"
                )


def _overlap(x: Tensor, y: Tensor) -> bool:
    if _storage(x) != _storage(y):
        return False
    spans = [(t.data_ptr(), sum((n - 1) * step for n, step in zip(t.shape, t.stride(), strict=True))) for t in (x, y)]
    (first, reach), (second, _) = sorted(spans)
    return bool(second <= first + reach * x.element_size())


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _writes(graph: fx.Graph) -> Iterator[fx.Node]:
    return (node for node in graph.nodes if isinstance(node.target, OpOverload) and node.target._schema.is_mutable)


def _is_private(write: fx.Node) -> bool:
    """Whether the memory that `write` changes is no input, and is read later only through its result."""
    if not functional_form(write.target) or not isinstance(written := write.args[0], fx.Node):
        return False
    sharing = _sharing(written, write)
    return all(_is_computed(node) and all(user <= write for user in node.users) for node in sharing)


def _writes_to(node: fx.Node) -> set[fx.Node]:
    return _sharing(node, None).intersection(_writes(node.graph))


def _is_computed(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) or _is_pick(node)


def _is_pick(node: fx.Node) -> bool:
    return getattr(node.target, "__name__", "") == "getitem"


def _sharing(start: fx.Node, stop: fx.Node | None) -> set[fx.Node]:
    """The nodes before `stop` that may share memory with `start`."""
    found, waiting = {start}, [start]
    while waiting:
        node = waiting.pop()
        users = [user for user in node.users if (stop is None or user < stop) and node in _viewed(user)]
        waiting += (fresh := [other for other in (*_viewed(node), *users) if other not in found])
        found.update(fresh)
    return found


def _viewed(node: fx.Node) -> list[fx.Node]:
    """The arguments whose memory a node's result may share."""
    if not isinstance(node.target, OpOverload):
        return node.all_input_nodes
    if any(result.alias_info for result in node.target._schema.returns):
        return node.all_input_nodes[:1]
    return node.all_input_nodes if _result_of(node) is not _Result.AS_DECLARED else []


def _result_of(node: fx.Node) -> _Result:
    if "armpipe_result" not in node.meta:
        op = calls.overload(str(node.target))
        examples = fx.node.map_arg((node.args, node.kwargs), lambda operand: operand.meta.get("val"))
        is_declared = any(result.alias_info for result in op._schema.returns)
        node.meta["armpipe_result"] = (_Result.AS_DECLARED if is_declared else _tried(op, *examples)).name
    return _Result[node.meta["armpipe_result"]]


def _tried(op: Any, args: Any, kwargs: Any) -> _Result:
    try:
        # The Python dispatcher's operators may copy where the real ones do not, and inference mode tracks no views.
        with _disable_current_modes(), no_python_dispatcher(), torch.inference_mode(False):
            args, kwargs = pytree.tree_map(_on_meta, (args, dict(kwargs)))
            with warnings.catch_warnings(action="ignore"):
                results = op(*args, **kwargs)
    except Exception:  # It needs values, so it computes.
        return _Result.AS_DECLARED
    given = {_storage(x): x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)}
    shared = [x for x in pytree.tree_leaves(results) if isinstance(x, Tensor) and _storage(x) in given]
    if not shared:
        return _Result.AS_DECLARED
    if args and results is args[0]:
        return _Result.ITS_ARGUMENT
    are_views = all(x._is_view() or x is given[_storage(x)] for x in shared)
    return _Result.VIEW if are_views and op.has_kernel_for_dispatch_key(_COMPOSITE) else _Result.UNTRACKED


def _on_meta(value: Any) -> Any:
    if isinstance(value, Tensor):
        shape, strides = (list(map(_on_meta, sizes)) for sizes in (value.shape, value.stride()))
        return torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value.node.hint
    return torch.device("meta") if isinstance(value, torch.device) else value


def _decomposed_if_view(op: Any, *args: Any, **kwargs: Any) -> Any:
    is_view = _tried(op, args, kwargs) is not _Result.AS_DECLARED
    return op._op_dk(_COMPOSITE, *args, **kwargs) if is_view else NotImplemented

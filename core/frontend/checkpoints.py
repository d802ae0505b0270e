"""Checkpoints from torchao's `quantize_`: weights that are tensor subclasses, and activations quantised dynamically."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from ..errors import ArmpipeError
from ..ir.graph import Node
from . import calls
from .emitting import Emitter, found_in

_CHOOSES = "torchao.choose_qparams_affine.default"
_DYNAMIC = (
    "the model quantises activations dynamically, and TOSA's scales are fixed: those roundings are left out, "
    "and a quantised target takes its scales from calibration"
)


@dataclass(frozen=True)
class Subclass:
    """The plain tensors inside one, by name."""

    inner: dict[str, Any]


@dataclass(frozen=True)
class DeferredCodes:
    """An activation's codes, kept as reals until the model dequantises them, so that layers stay layers."""

    values: Node


def notices(graph: fx.Graph) -> list[str]:
    return [_DYNAMIC] if any(str(node.target) == _CHOOSES and node.users for node in graph.nodes) else []


def expand(emit: Emitter, op: str, node: fx.Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """The value of a call that is torchao's own way of computing a layer. None for any other."""
    example = node.meta["val"]
    if op == "export.access_subclass_inner_tensor.default":
        return args[0].inner[args[1]]
    if found_in([args, kwargs], Subclass):
        raise ArmpipeError(
            f"{emit.origin} reads a tensor subclass as a whole; export the model again, and take "
            "exported.run_decompositions({}), which has only plain tensors"
        )
    if op == _CHOOSES:
        return [
            emit.constant(torch.full(tuple(x.shape), n, dtype=x.dtype)) for x, n in zip(example, (1, 0), strict=True)
        ]
    if op == "torchao.quantize_affine.default":
        is_dynamic = str(getattr(next(iter(node.all_input_nodes[1].args), None), "target", "")) == _CHOOSES
        return DeferredCodes(args[0]) if is_dynamic else _static_codes(emit, calls.normalise(op, args, kwargs))
    if not found_in([args, kwargs], DeferredCodes):
        return None
    named = calls.convert(calls.normalise(op, args, kwargs), DeferredCodes, lambda codes: codes.values)
    if op == "torchao.dequantize_affine.default":
        scale, zero_point = (_first(emit, named[key]) for key in ("scale", "zero_point"))
        result = emit.mul(emit.sub(named["x"], zero_point), scale)
    elif op == "aten._int_mm.default":
        result = emit("mm", *(emit("to.dtype", x, torch.float32) for x in named.values()))
    else:
        result = emit.call(op, named | {"dtype": named["x"].dtype} if named.get("dtype") else named)
    if isinstance(example, Tensor) and example.is_floating_point():
        return emit("to.dtype", result, example.dtype)
    return calls.convert(result, Node, DeferredCodes)


def _static_codes(emit: Emitter, named: calls.Arguments) -> DeferredCodes | None:
    given = [named["scale"], *filter(None, [named["zero_point"]])]
    if not all(x.is_constant and x.size == 1 for x in given):
        return None
    scale, zero_point = _first(emit, named["scale"]), int(_first(emit, named["zero_point"]))
    low, high = (
        limit if named[key] is None else named[key]
        for key, limit in zip(("quant_min", "quant_max"), named["output_dtype"].limits, strict=True)
    )
    rounded = emit("fake_quantize_per_tensor_affine", named["x"], scale, zero_point, low, high)
    return DeferredCodes(emit.add(emit.mul(rounded, 1 / scale), zero_point))


def _first(emit: Emitter, qparam: Node | None) -> float:
    if qparam and qparam.scalar is None:
        raise ArmpipeError(f"{emit.origin} dequantises an activation by scales of its own; quantise only the weights")
    return qparam.scalar or 0 if qparam else 0

"""Ports for tensors whose channels are unlike in size: a scale for each channel, or an output in parts.

Both change the program at its edges, so the stages that follow see ordinary ports.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ..config.options import Options
from ..data.holdout import spread
from ..frontend.importer import import_graph
from ..frontend.program import Program
from ..ir.dtypes import Array, DType
from ..ir.graph import Graph, Node, rewired, walk
from ..ir.ports import Channels
from .accuracy.parts import OutputPart
from .evaluation import stacked
from .module import Module
from .selfcheck import Calls

_WORTH_A_SCALE = 4.0  # The ratio of the widest channel's range to the narrowest's.
_MOST_CHANNELS, _MOST_PARTS = 4096, 16
_LEAST_VALUES = 6  # Of a channel, to tell its range from.
_MOST_SAMPLES = 256
_DEVIATIONS = 3.0


def with_port_forms(module: Module, name: str, options: Options) -> Program:
    program = module.programs[name]
    if program.is_integer:
        return program
    if options.io_scales == "channel" and module.check:
        return _with_channel_scales(program, module.check.methods[name])
    return _with_split_outputs(program, module.parts[name]) if options.split_outputs else program


def _with_channel_scales(program: Program, check: Calls) -> Program:
    indices = spread(check.fitted, min(4 * check.affordable, _MOST_SAMPLES))
    graph, count = program.graph, len(program.input_names)
    columns = [*(column[indices] for column in check.data.samples[:count]), *stacked(check.expected(indices))]
    ends = (*graph.inputs[:count], *graph.outputs[: len(program.output_names)])
    found = [_channels(x) if node.dtype is DType.FP32 else None for x, node in zip(columns, ends, strict=True)]
    inputs, new = list(graph.inputs), {}
    for index, channels in enumerate(found[:count]):
        if channels:
            inputs[index] = replace(inputs[index])
            (new[graph.inputs[index]],) = _applied(partial(_restored, channels), inputs[index], f"input{index}.")
    outputs = rewired(graph, new)
    for index, channels in enumerate(found[count:]):
        if channels:
            own = [part for part in check.parts if part.output == index]
            cuts = _edges(own, channels.axis)[1:-1] if _is_joined(outputs[index]) else []
            normalise = partial(_normalised, channels, cuts)
            (outputs[index],) = _applied(normalise, outputs[index], f"output{index}.")
    named = zip((*program.input_names, *program.output_names), found, strict=True)
    return replace(program, graph=Graph(inputs, outputs), channels={name: each for name, each in named if each})


def _channels(column: Array) -> Channels | None:
    """Along the axis on which ranges differ most."""
    best, widest = None, _WORTH_A_SCALE
    for axis, size in enumerate(column.shape[1:]):
        if 1 < size <= _MOST_CHANNELS and column.size >= size * _LEAST_VALUES and np.isfinite(column).all():
            lines = np.moveaxis(column, axis + 1, 0).reshape(size, -1).astype(np.float64)
            low, high = lines.min(1), lines.max(1)
            whole = max(high.max(), 0) - min(low.min(), 0)
            spans = np.where(high > low, high - low, whole)
            if whole and (ratio := whole / np.quantile(spans, 0.1)) > widest:
                # Were each channel's own extremes to end its range, no sample would show a tail to leave room for.
                middle, reach = lines.mean(1), _DEVIATIONS * lines.std(1)
                low, high = np.minimum(low, middle - reach), np.maximum(high, middle + reach)
                gains = np.where(high > low, high - low, whole) / 2
                best, widest = Channels(axis, tuple(gains.tolist()), tuple(((low + high) / 2).tolist())), ratio
    return best


def _is_joined(output: Node) -> bool:
    """Whether the model puts a tensor of this size together. If not, cuts would only keep the scales from folding."""
    sizes = ([x.size for x in node.inputs] for node in walk([output]) if node.size == output.size)
    return any(len(own) > 1 and sum(own) == output.size for own in sizes)


def _constants(channels: Channels, x: Tensor) -> list[Tensor]:
    return [torch.tensor(each, dtype=x.dtype) for each in channels.broadcast(x.ndim)]


def _restored(channels: Channels, x: Tensor) -> list[Tensor]:
    gains, centres = _constants(channels, x)
    return [x * gains + centres]


def _normalised(channels: Channels, cuts: list[int], x: Tensor) -> list[Tensor]:
    """Part by part, so that parts which the model joins never share a scale."""
    axis = channels.axis - x.ndim
    parts = zip(*(each.tensor_split(cuts, axis) for each in (x, *_constants(channels, x))), strict=True)
    return [torch.cat([(part - centres) * (1 / gains) for part, gains, centres in parts], axis)]


def _with_split_outputs(program: Program, parts: Sequence[OutputPart]) -> Program:
    names, outputs = [], []
    pieces: dict[str, tuple[str, int]] = {}
    for index, (name, node) in enumerate(zip(program.output_names, program.graph.outputs, strict=False)):
        axis, edges = _cuts([part for part in parts if part.output == index], node.rank)
        own = [f"{name}_{start}_{stop}" for start, stop in pairwise(edges)] if edges else [name]
        names += own
        if edges:
            outputs += _applied(
                partial(torch.split, split_size_or_sections=np.diff(edges).tolist(), dim=axis), node, f"output{index}."
            )
            pieces |= dict.fromkeys(own, (name, axis))
        else:
            outputs.append(node)
    graph = Graph(program.graph.inputs, [*outputs, *program.graph.outputs[len(program.output_names) :]])
    return replace(program, graph=graph, output_names=names, pieces=pieces)


def _cuts(parts: Sequence[OutputPart], rank: int) -> tuple[int, list[int]]:
    """The axis along which parts of unlike purposes or sizes lie in a few runs, and their edges."""
    found = [(axis, edges) for axis in range(rank) if 2 < len(edges := _edges(parts, axis)) <= _MOST_PARTS + 1]
    by_channel = [each for each in found if any(part.axis == each[0] for part in parts)]
    return next(iter(by_channel or found), (0, []))


def _edges(parts: Sequence[OutputPart], axis: int) -> list[int]:
    return sorted({edge for part in parts for run in part.runs[axis] or () for edge in run})


def _applied(function: Callable[[Tensor], Sequence[Tensor]], x: Node, prefix: str) -> list[Node]:
    from torch.fx.experimental.proxy_tensor import make_fx

    example = torch.zeros(x.shape, dtype=getattr(torch, str(x.dtype)))
    return import_graph(make_fx(lambda value: list(function(value)))(example), [x], prefix)

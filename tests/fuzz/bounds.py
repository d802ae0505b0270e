"""How far a result may lie from the exact one, found by disturbing each tensor by as much as it may be rounded."""

import math

import numpy as np
import torch

from armpipe.frontend import calls
from armpipe.ir.dtypes import DType
from armpipe.ir.graph import runs_on_cpu
from armpipe.passes.interpret import _on_cpu, interpret
from armpipe.passes.optimise.algebra import has_fixed_weights
from armpipe.quantise.sharing import only_selects
from armpipe.tosa.evaluate import evaluate, torch_type

from .scripts import in_eager, in_pytorch
from .vocabulary import MASK

_FLOAT_ERROR = 1e-5  # Of a tensor's largest value.
_TINY = 1e-6  # Formulas such as exp(x) - 1 err by this much however small their result.
_MARGIN = 3
_KNOT = 128  # Codes between the knots of an int16 table.


def float_bounds(script, exact, trials):
    """For each element of each output, what float32 in another order of operations may change."""
    random = torch.Generator().manual_seed(0)

    def disturb(x):
        ordinary = torch.where(x.abs() == MASK, 0, x.abs()).nan_to_num(0, 0).max()  # A mask is no measure of the rest.
        return (x + _FLOAT_ERROR * ordinary * torch.randn(x.shape, generator=random)).float()

    def disturbed(op, *args, **kwargs):
        """In float64, so that PyTorch's own rounding is among the deviations."""
        return _on_floats(in_eager(op, *_on_floats(args, torch.Tensor.double), **kwargs), disturb)

    def coarse(op, *args, **kwargs):
        """Values that are nearly equal become equal."""
        return in_eager(op, *_on_floats(args, lambda x: ((x.view(torch.int32) + 64) & -128).view(x.dtype)), **kwargs)

    runs = (in_pytorch(script, coarse if trial == 1 else disturbed)[1] for trial in range(trials))
    deviations = _deviations(exact, runs)
    floors = [_FLOAT_ERROR * x.abs().max() + _TINY if x.is_floating_point() else 0 for x in exact]
    return [bound + floor for bound, floor in zip(deviations, floors, strict=True)]


def _on_floats(values, function):
    return calls.convert(values, torch.Tensor, lambda x: function(x) if x.is_floating_point() and x.numel() else x)


def integer_bounds(graph, quantisers, inputs, trials):
    """For each element of each output, what rounding every tensor and weight to its step may change."""
    grids, steps = _grids_and_steps(graph, quantisers)
    tables = [node for node in grids if node.op == "prim.LOOKUP" and grids[node][0].dtype is DType.INT16]
    knots = {node: _KNOT * grid.scale for node in tables for grid in grids[node.inputs[0]] if grid.dtype is DType.INT16}
    random = torch.Generator().manual_seed(0)

    def noise(shape, trial):
        """In steps. Equal values round alike, so in some trials a whole tensor errs one way."""
        return (
            torch.rand(shape, generator=random) - 0.5 if trial % 2 else torch.rand((), generator=random).round() - 0.5
        )

    def outputs(trial):
        values = {node: x.to(torch_type(node.dtype)) for node, x in zip(graph.inputs, inputs, strict=True)}
        for node in (*graph.inputs, *graph.nodes()):
            if node not in values:
                operands = [values[operand] for operand in node.inputs]
                if runs_on_cpu(node):
                    values[node] = _on_cpu(node, operands, len(inputs[0]))
                elif node in knots and trial % 4 != 3:
                    values[node] = _interpolated(node, *operands, knots[node])
                elif node.op == "tosa.EQUAL" and trial % 4 == 3:  # What lies within a step may get one code.
                    step = max((grid.scale for x in node.inputs for grid in grids.get(x, ())), default=0)
                    values[node] = (operands[0].double() - operands[1].double()).abs() <= step
                else:
                    values[node] = evaluate(node, *operands)
            if node in steps:
                x = values[node] + steps[node] * noise(values[node].shape, trial)
                x = (x / steps[node]).round() * steps[node] if trial % 2 and node in grids else x
                for grid in grids.get(node, ()):
                    x = x.nan_to_num(np.nan, grid.span[1], grid.span[0])  # A pole saturates.
                    # Clipping is chosen where it costs less than rounding. It excuses no more than that.
                    most = grid.scale * (1 + math.sqrt(x.numel()) / 4)
                    x = x + (x.clamp(*grid.span) - x).nan_to_num(0).clamp(-most, most) * (trial % 4 < 2)
                values[node] = x
        return [values[node] for node in graph.outputs]

    deviations = _deviations(interpret(graph, inputs), map(outputs, range(trials)))
    last_steps = [max((grid.scale for grid in grids.get(node, ())), default=0) for node in graph.outputs]
    return [bound + step for bound, step in zip(deviations, last_steps, strict=True)]


def _interpolated(table, x, knot):
    below = (x / knot).floor()
    return torch.lerp(evaluate(table, below * knot), evaluate(table, (below + 1) * knot), x / knot - below)


def _grids_and_steps(graph, quantisers):
    grids, steps = {}, {}
    for quantiser in quantisers:
        encodings = quantiser.encodings
        for node, value in (*quantiser.results.items(), *((node, x) for (node, _), x in quantiser.held.items())):
            is_stored = value.node.dtype in (DType.INT8, DType.INT16)
            grids.setdefault(node, []).append(value.qparams if is_stored else encodings.qparams(node, DType.INT16))
        for conv in filter(has_fixed_weights, quantiser.results):
            weight, scales = conv.inputs[1], torch.as_tensor(encodings.weight_scales(conv), dtype=torch.float32)
            is_depthwise = conv.op == "tosa.DEPTHWISE_CONV2D"
            steps[weight] = scales.reshape(weight.shape[2:] if is_depthwise else (-1, *(1,) * (weight.rank - 1)))
            if (
                hessian := encodings.weights[weight].hessian
            ) is not None:  # The bias makes up for the weights' mean error.
                means = np.linalg.norm(hessian.mean.reshape(weight.shape[2] if is_depthwise else 1, -1), axis=1)
                steps[conv.inputs[2]] = (
                    scales.reshape(len(means), -1) * torch.tensor(means).float()[:, None]
                ).flatten()
    for pair in (node.inputs for node in graph.nodes() if node.op == "tosa.EQUAL"):
        for constant, other in (pair, pair[::-1]):
            if constant.is_constant and other in grids:
                grids[constant] = grids[other]
    for node, own in grids.items():
        sources = [grids.get(operand, ()) for operand in node.inputs]
        is_moved = only_selects(node) and len(sources) == 1 and node.op not in ("tosa.PAD", "tosa.CLAMP")
        if not (is_moved and set(own) <= set(sources[0])):
            steps[node] = max(grid.scale for grid in own)
        if node.op == "prim.LOOKUP" and own[0].dtype is DType.INT16:
            steps[node] *= 2  # It is the sum of up to three tables.
    return grids, steps


def _deviations(exact, trials):
    worst = [torch.zeros(x.shape, dtype=torch.float64) for x in exact]
    for outputs in trials:
        for most, want, got in zip(worst, exact, outputs, strict=True):
            # A run that a disturbance has pushed out of a function's domain excuses nothing.
            torch.maximum(most, (got.double() - want.double()).abs().nan_to_num(0, 0), out=most)
    return [_MARGIN * most for most in worst]

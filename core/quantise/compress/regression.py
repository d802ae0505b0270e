"""Least-squares refits of one layer, so that on its new inputs it gives what the float model's layer gave."""

import math

import torch
from torch import Tensor

from ...ir.graph import Node
from ..calibrate.hessian import windows_of

GROUP, KEPT = 4, 2  # 2:4 sparsity: of every four input channels, two have weights.

_ROWS = 8192  # Windows to sample over all the data.
_BLOCK = 576  # Weights of a channel that are solved for together. Blocks take turns on what the others leave.
_DAMPING, _DAMPING_IF_SQUARE = 1e-3, 0.05  # Of the inputs' variance; the second with as few rows as unknowns.
# ADMM's penalty rises until the pattern is settled, as in ALPS. The last steps only refit what is kept.
_SETTLING, _REFITTING = [0.03 * 1.3**step for step in range(16)], [0.3] * 6


def _places(conv: Node, samples: int) -> Tensor:
    count = samples * math.prod(conv.shape[:3])
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))[:_ROWS].sort().values


def output_rows(conv: Node, y: Tensor) -> Tensor:
    """[rows, channels], at places that are the same for any layer of this height and width."""
    return y.flatten(0, 3)[_places(conv, len(y))].nan_to_num(0, 0, 0)


def input_rows(conv: Node, x: Tensor) -> Tensor:
    """[rows, taps, channels]: the windows that give `output_rows`."""
    at, (height, width) = _places(conv, len(x)), conv.shape[1:3]
    windows = windows_of(conv, x)[at // (height * width), at // width % height, at % width]
    return windows.flatten(2).mT.nan_to_num(0, 0, 0)


def can_be_sparse(conv: Node) -> bool:
    return conv.op == "tosa.CONV2D" and conv.inputs[1].shape[-1] % GROUP == 0


def refit(x: Tensor, y: Tensor, weight: Tensor, *, sparse: bool) -> tuple[Tensor, Tensor]:
    """A weight near the given one, and a bias. Zeros stay zeros, and if `sparse`, half of each group becomes so."""
    (rows, taps, channels), mean = x.shape, x.mean(0)
    fitted, x = weight.flatten(1, 2).clone(), x - mean
    residual = y - y.mean(0) - x.flatten(1) @ fitted.flatten(1).T
    damping = (_DAMPING + _DAMPING_IF_SQUARE * taps * channels / rows) * float(x.square().mean()) + 1e-20
    step = max(_BLOCK // taps // GROUP, 1) * GROUP
    for start in range(0, channels, step):
        inputs, before = (each[:, :, start : start + step].flatten(1) for each in (x, fitted))
        hessian = inputs.T @ inputs / rows + damping * torch.eye(inputs.shape[1])
        gradient = residual.T @ inputs / rows
        if sparse or not before.all():
            after = _constrained(hessian, gradient, before, sparse)
        else:
            after = before + torch.linalg.solve(hessian.double(), gradient.T.double()).T.float()
        residual -= inputs @ (after - before).T
        fitted[:, :, start : start + step] = after.unflatten(1, (taps, -1))
    return fitted.reshape(weight.shape), y.mean(0) - fitted.flatten(1) @ mean.flatten()


def _constrained(hessian: Tensor, gradient: Tensor, start: Tensor, sparse: bool) -> Tensor:
    """ADMM, on inputs scaled to one variance: a free solution and a pruned one are drawn together."""
    sizes = hessian.diagonal().sqrt()
    values, vectors = torch.linalg.eigh(hessian / sizes / sizes[:, None])
    pruned, mask, last = start * sizes, start != 0, 1.0
    wanted = pruned @ vectors * values + gradient / sizes @ vectors
    dual = torch.zeros_like(pruned)
    for step, penalty in enumerate([*_SETTLING, *_REFITTING] if sparse else _REFITTING * 2):
        dual, last = dual * (last / penalty), penalty
        free = (wanted + penalty * (pruned - dual) @ vectors) / (values + penalty) @ vectors.T + dual
        if sparse and step < len(_SETTLING):
            groups = (free.abs() * (start != 0)).unflatten(1, (-1, GROUP))
            largest = torch.zeros_like(groups, dtype=torch.bool).scatter_(2, groups.topk(KEPT).indices, value=True)
            mask = largest.flatten(1) & (start != 0)
        pruned = free * mask
        dual = free - pruned
    result: Tensor = pruned / sizes
    return result


def principal_axes(y: Tensor, gains: Tensor) -> tuple[Tensor, Tensor]:
    """Reduced-rank regression: y @ into[:, :rank] @ back[:rank] loses least of what the model's outputs feel."""
    weights = (gains + 0.01 * gains.mean() + 1e-30).sqrt()
    weights = weights / weights.mean()
    centred = (y - y.mean(0)) * weights
    vectors = torch.linalg.eigh((centred.T @ centred).double())[1].flip(1).float()
    return vectors * weights[:, None], vectors.T / weights

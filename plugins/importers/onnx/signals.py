"""Fourier transforms, as products with their bases. A complex number is a last axis of two."""

import numpy as np

from armpipe import api
from armpipe.api import Aten, Node

from .shared import Table, numbers


def _basis(cells: int, length: int, bins: int, parts: int, sign: int) -> api.Array:
    """[bins, 2, cells, parts]: what each real or imaginary part of the input adds to each of the output."""
    api.limits.TENSOR.check("it", 4 * cells * bins)
    turns = np.exp(sign * 2j * np.pi * (np.outer(np.arange(bins), np.arange(cells)) % length) / length)
    terms = (turns * (np.arange(cells) < length))[..., None] * np.array([1, 1j])[:parts]
    return np.stack([terms.real, terms.imag], 1)


def dft(
    g: Aten,
    x: Node,
    given: Node | None = None,
    along: Node | None = None,
    *,
    opset: int,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Node:
    (axis,) = numbers(g, along, [-2 if opset >= 20 else axis])
    cells, is_real = x.shape[axis], inverse and onesided
    (length,) = numbers(g, given, [2 * (cells - 1) if is_real else cells])
    basis = _basis(
        cells, length, length // 2 + 1 if onesided and not inverse else length, x.shape[-1], 1 if inverse else -1
    )
    if is_real:  # Each bin stands for its mirror image too.
        twice = 2 * np.arange(cells)
        basis = basis[:, :1] * (np.where(twice % length, 2, 1) * (twice <= length))[:, None]
    rows = g.flatten(g.movedim(x, axis, -2), -2)
    y = g.linear(rows, g.const(basis.reshape(-1, rows.shape[-1]) / (length if inverse else 1), x.dtype))
    return g.movedim(g.reshape(y, [*rows.shape[:-1], *basis.shape[:2]]), -2, axis)


def stft(
    g: Aten, x: Node, step: Node, window: Node | None = None, given: Node | None = None, *, onesided: int = 1
) -> Node:
    x = g.unsqueeze(x, -1) if x.rank == 2 else x
    (length,) = numbers(g, given, window.shape if window else x.shape[1:2])
    basis = _basis(length, length, length // 2 + 1 if onesided else length, x.shape[2], -1)
    weight = g.const(basis.reshape(-1, length, x.shape[2]).transpose(0, 2, 1), x.dtype)
    y = g.transpose(
        g.conv1d(g.transpose(x, 1, 2), g.mul(weight, window) if window else weight, None, numbers(g, step)), 1, 2
    )
    return g.reshape(y, [*y.shape[:2], -1, 2])


TABLE: Table = {"DFT": dft, "STFT": stft}

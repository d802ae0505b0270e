"""Fourier transforms as products with constant matrices, which is what an NPU is fast at."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..config import limits
from ..ir.graph import Node
from ..tosa.evaluate import torch_type
from . import calls
from .complex_numbers import Complex, parts
from .emitting import Emitter

Signal = Node | Complex
Transform = Callable[[Tensor], Tensor]  # Of the last axis.

_FFT = re.compile(r"fft_(i?[rh]?fft)([2n]?)")
_PRIMITIVES = {"_fft_r2c": "rfft", "_fft_c2r": "irfft", "_fft_c2c": "fft"}


def is_transform(op: str) -> bool:
    name = op.split(".")[1]
    return name in ("stft", "istft", *_PRIMITIVES) or bool(_FFT.fullmatch(name))


def expand(emit: Emitter, op: str, named: calls.Arguments) -> Signal:
    name = op.split(".")[1]
    if name in ("stft", "istft"):
        return (_stft if name == "stft" else _istft)(emit, **named)
    if match := _FFT.fullmatch(name):
        kind, norm = match[1], named["norm"]
        sizes, axes = (named["s"], named["dim"]) if match[2] else ([named["n"]], [named["dim"]])
    else:
        kind, axes = _PRIMITIVES[name], named["dim"]
        kind = "fft" if not named.get("onesided", True) else "ifft" if not named.get("forward", True) else kind
        norm = ("backward", "ortho", "forward")[:: -1 if kind.startswith("i") else 1][named["normalization"]]
        sizes = [*[None] * (len(axes) - 1), named.get("last_dim_size")]
    x: Signal = named["x"]
    axes = axes or range(-len(sizes) if sizes else -parts(x).real.rank, 0)
    # Only the last axis is halved: first if the input is real, and last if the output is.
    kinds = [*["ifft" if kind.startswith("i") else "fft"] * (len(axes) - 1), kind]
    steps = list(zip(kinds, axes, sizes or [None] * len(axes), strict=True))
    for each, axis, size in steps if kind in ("irfft", "hfft") else steps[::-1]:
        x = _along(emit, x, axis, partial(getattr(torch.fft, each), n=None if size == -1 else size, norm=norm))
    return x


def _matrix(emit: Emitter, transform: Transform, size: int, is_complex: bool) -> tuple[Tensor, bool]:
    """[outputs, inputs], each with real parts before imaginary ones, and whether the outputs have those."""
    limits.TENSOR.check(emit.origin, 4 * size * size)
    identity = torch.eye(size, dtype=torch.float64)
    columns = transform(torch.cat([identity, identity * 1j]) if is_complex else identity).resolve_conj()
    matrix = (torch.cat([columns.real, columns.imag], 1) if columns.is_complex() else columns).T
    return matrix * (matrix.abs() > 1e-12 * matrix.abs().max()), columns.is_complex()  # Or sin(pi) would get a scale.


def _joined(emit: Emitter, x: Signal, axis: int) -> Node:
    joined: Node = emit("cat", [x.real, x.imag], axis) if isinstance(x, Complex) else x
    return joined if joined.dtype.is_float else emit("to.dtype", joined, torch.float32)


def _along(emit: Emitter, x: Signal, axis: int, transform: Transform) -> Signal:
    matrix, gives_complex = _matrix(emit, transform, parts(x).real.shape[axis], isinstance(x, Complex))
    lines = emit("movedim.int", _joined(emit, x, axis), axis, -1)
    y: Node = emit("movedim.int", emit("linear", lines, emit.constant(matrix.to(torch_type(lines.dtype)))), -1, axis)
    return Complex(*emit("chunk", y, 2, axis)) if gives_complex else y


def _window(emit: Emitter, window: Node | None, length: int | None, size: int) -> Node:
    window = window or emit.constant(torch.ones(length or size))
    spare = size - window.size
    padded: Node = emit("pad", window, [spare // 2, spare - spare // 2])
    return padded


def _stft(emit: Emitter, x: Signal, n_fft: int, hop_length: int | None, **named: Any) -> Signal:
    """One strided convolution, with the window in its weights."""
    is_complex, batch = isinstance(x, Complex), parts(x).real.shape[:-1]
    is_halved = not is_complex if named["onesided"] is None else named["onesided"]
    transform = partial(torch.fft.rfft if is_halved else torch.fft.fft, norm="ortho" if named["normalized"] else None)
    lines = emit("stack", [x.real, x.imag] if isinstance(x, Complex) else [x], -2)
    lines = emit("reshape", lines, [-1, *lines.shape[-2:]])
    if named.get("center"):
        lines = emit("pad", lines, [n_fft // 2] * 2, named["pad_mode"])
    elif named.get("align_to_window"):
        lines = emit("pad", lines, [(n_fft - (named["win_length"] or n_fft)) // 2] * 2)
    basis = _matrix(emit, transform, n_fft, is_complex)[0].unflatten(1, (-1, n_fft)).to(torch_type(lines.dtype))
    weight = emit.mul(emit.constant(basis), _window(emit, named["window"], named["win_length"], n_fft))
    spectra = emit("conv1d", lines, weight, None, [hop_length or n_fft // 4])
    halves = emit("chunk", emit("reshape", spectra, [*batch, *spectra.shape[1:]]), 2, -2)
    return emit("stack", halves, -1) if named["return_complex"] is False else Complex(*halves)


def _istft(emit: Emitter, x: Complex, n_fft: int, hop_length: int | None, **named: Any) -> Signal:
    """Each frame's inverse transform times the window, overlap-added, over the sum of the window's squares."""
    (bins, count), hop = x.real.shape[-2:], hop_length or n_fft // 4
    is_halved = bins != n_fft if named["onesided"] is None else named["onesided"]
    if not is_halved and not named["return_complex"]:
        bins, is_halved = n_fft // 2 + 1, True
        x = Complex(*(emit("narrow", part, -2, 0, bins) for part in (x.real, x.imag)))
    inverse = torch.fft.irfft if is_halved else torch.fft.ifft
    matrix, _ = _matrix(emit, partial(inverse, n=n_fft, norm="ortho" if named["normalized"] else None), bins, True)
    window = emit("reshape", _window(emit, named["window"], named["win_length"], n_fft), [-1, 1])
    whole, start = n_fft + hop * (count - 1), n_fft // 2 * named["center"]
    length = named["length"] or whole - 2 * start

    def overlap_add(frames: Node) -> Any:
        sums = emit("col2im", frames, [1, whole], [1, n_fft], [1, 1], [0, 0], [1, hop])
        return emit("slice.Tensor", emit("reshape", sums, [*frames.shape[:-2], whole]), -1, start, start + length)

    gain = emit("reciprocal", overlap_add(emit("expand", emit.mul(window, window), [n_fft, count])))
    spectra, signals = _joined(emit, x, -2), []
    for rows in matrix.to(torch_type(spectra.dtype)).split(n_fft):
        signal = emit.mul(overlap_add(emit("matmul", emit.mul(emit.constant(rows), window), spectra)), gain)
        signals.append(emit("pad", signal, [0, length - signal.shape[-1]]))
    return signals[0] if is_halved else Complex(*signals)

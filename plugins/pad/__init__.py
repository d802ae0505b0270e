"""torch.nn.functional.pad, in all its modes"""

import numpy as np

from armpipe import api

NUMPY_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def by_axis(pad: list[int], rank: int) -> list[tuple[int, int]]:
    """PyTorch lists the last axis first, and may leave out the leading ones."""
    return [(0, 0)] * (rank - len(pad) // 2) + api.pairs(pad)[::-1]


def lower_pad(b: api.Builder, x: api.Node, pad: list[int], mode: str = "constant", value: float | None = 0) -> api.Node:
    if mode == "constant":
        return b.pad(x, by_axis(pad, x.rank), value or 0)
    for axis, (before, after) in enumerate(by_axis(pad, x.rank)):
        if mode == "circular":  # It wraps what is left after cropping; the other modes crop last.
            x = b.slice(x, axis, max(-before, 0), x.shape[axis] + min(after, 0))
            before, after = max(before, 0), max(after, 0)
        cells = np.pad(np.arange(x.shape[axis]), (max(before, 0), max(after, 0)), NUMPY_MODES[mode])  # type: ignore[call-overload]
        cells = cells[max(-before, 0) : len(cells) + min(after, 0)]
        runs = np.split(cells, np.flatnonzero(np.diff(cells) != 1) + 1)
        x = b.concat([b.slice(x, axis, run[0], run[-1] + 1) for run in runs], axis)
    return x


def fold_into_convolution(b: api.Builder, conv: api.Node) -> api.Node | None:
    """conv(pad(x, zeros)) -> conv(x) with more padding of its own"""
    padded, *parameters = conv.inputs
    if padded.op != "tosa.PAD" or padded.attrs["value"] != 0:
        return None
    batch, *spatial, channels = padded.attrs["padding"]
    if any(batch + channels):
        return None
    pad = np.add(conv.attrs["pad"], np.ravel(spatial))
    return b.like(conv, padded.inputs[0], *parameters, pad=tuple(pad.tolist()))


@api.hookimpl
def armpipe_visitors() -> list[api.Visitor]:
    return [api.Visitor(api.aten("pad constant_pad_nd"), lower_pad)]


@api.hookimpl
def armpipe_rewrites() -> list[api.Rewrite]:
    return [api.Rewrite(("tosa.CONV2D", "tosa.CONV3D", "tosa.DEPTHWISE_CONV2D"), fold_into_convolution)]

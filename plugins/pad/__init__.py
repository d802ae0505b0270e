"""torch.nn.functional.pad, in all its modes"""

import math

import numpy as np

from armpipe import api

PAD = api.aten("pad constant_pad_nd")
LONGEST_FOLDED = 127  # Cells that a convolution on an NPU can add by itself: IFM_PAD_TOP has 7 bits.
LIMIT = "At most 6 axes, and under 2 GiB once padded."
COST = (
    f"Up to {LONGEST_FOLDED} zeros a side are free before a convolution. Any other constant border is copied from a "
    "constant of its size in flash, and a reflected or replicated one takes a command for each cell of its width."
)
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
            if not x.size:
                raise api.Declined("it crops away all that it would wrap around, so PyTorch's result is undefined")
        cells = np.pad(np.arange(x.shape[axis]), (max(before, 0), max(after, 0)), NUMPY_MODES[mode])  # type: ignore[call-overload]
        cells = cells[max(-before, 0) : len(cells) + min(after, 0)]
        runs = np.split(cells, np.flatnonzero(np.diff(cells) != 1) + 1)
        x = b.concat([b.slice(x, axis, run[0], run[-1] + 1) for run in runs], axis)
    return x


def fold_into_convolution(b: api.Builder, conv: api.Node) -> api.Node | None:
    """conv(pad(x, zeros)) -> conv(x) with more padding of its own"""
    padded, *parameters = conv.inputs
    if padded.op != "tosa.PAD" or padded.attrs["value"] != conv.attrs.get("input_zp", 0):
        return None
    batch, *spatial, channels = padded.attrs["padding"]
    pad = np.add(conv.attrs["pad"], np.ravel(spatial))
    if any(batch + channels) or pad.max() > LONGEST_FOLDED:
        return None
    return b.like(conv, padded.inputs[0], *parameters, pad=tuple(pad.tolist()))


def too_large(x: api.Node, pad: list[int]) -> str | None:
    shape = [size + sum(pair) for size, pair in zip(x.shape, by_axis(pad, x.rank), strict=True)]
    fits = x.rank <= 6 and math.prod(shape) * x.dtype.bits // 8 < 2**31
    return None if fits else f"{shape} is too large for an NPU. {LIMIT}"


@api.hookimpl
def armpipe_visitors() -> list[api.Visitor]:
    return [api.Visitor(PAD, lower_pad)]


@api.hookimpl
def armpipe_rewrites() -> list[api.Rewrite]:
    convolutions = "tosa.CONV2D", "tosa.CONV3D", "tosa.DEPTHWISE_CONV2D"
    return [api.Rewrite(convolutions, fold_into_convolution, priority=100)]


@api.hookimpl
def armpipe_support_checks() -> list[api.SupportCheck]:
    return [api.SupportCheck(PAD, too_large, targets=(api.ETHOS_U,), limit=f"{LIMIT} {COST}")]

"""A transposed convolution as a plain one for each place within a stride, so that no inserted zero is multiplied."""

import math
from collections.abc import Callable

from armpipe import api

Pad = list[tuple[int, int]]
Convolve = Callable[[api.Node, api.Node | None, Pad], api.Node]  # With weights, a bias and padding.

MOST_JOINED = 32  # Channels. Phases share a convolution, at the price of one more tap, until it fills an NPU.


def by_phases(
    b: api.Builder,
    convolve: Convolve,
    sizes: tuple[int, ...],
    weight: api.Node,
    bias: api.Node | None,
    stride: list[int],
    grown: Pad,
    *,
    may_join: bool,
) -> api.Node:
    """`sizes` are the input's, the weights are [O,*kernel,I], and `grown` is what padding adds to the output."""
    lengths = [(n - 1) * s + k + sum(g) for n, s, k, g in zip(sizes, stride, weight.shape[1:], grown, strict=False)]

    def phases(kernel: api.Node, offsets: api.Node | None, pad: Pad) -> api.Node:
        """`pad` is that of the last axes, whose kernels are plain already."""
        if not (axis := len(stride) - len(pad)):
            return convolve(kernel, offsets, pad)
        step, shift, size = stride[axis - 1], -grown[axis - 1][0], kernel.shape[axis]
        spare = -(-lengths[axis - 1] // step) - sizes[axis - 1]
        # Output q * step + p reads input q + d with the tap p + shift - d * step.
        reach = [((p + shift - size) // step + 1, (p + shift) // step) for p in range(step)]

        def taps(p: int, first: int, last: int) -> api.Node:
            low, high = p + shift - last * step, p + shift - first * step
            wide = b.pad(kernel, [(-low, high + 1 - size) if at == axis else (0, 0) for at in range(kernel.rank)])
            return b.reverse(b.slice(wide, axis, 0, None, step), axis)

        if may_join and kernel.shape[0] * step <= MOST_JOINED:
            first, last = reach[0][0], reach[-1][1]
            joined = b.concat([taps(p, first, last) for p in range(step)], 0)
            y = phases(joined, offsets and b.tile(offsets, [step]), [(-first, last + spare), *pad])
            cells = b.reshape(y, (math.prod(y.shape[: axis + 1]), -1, step, kernel.shape[0]))
            whole = b.transpose(cells, (0, 2, 1, 3))
        else:
            spans = [(min(first, last), last) for first, last in reach]
            parts = [phases(taps(p, lo, hi), offsets, [(-lo, hi + spare), *pad]) for p, (lo, hi) in enumerate(spans)]
            y, whole = parts[0], b.concat(parts, axis + 1)
        whole = b.reshape(whole, (*y.shape[:axis], -1, *y.shape[axis + 1 : -1], kernel.shape[0]))
        return b.slice(whole, axis, 0, lengths[axis - 1])

    return phases(weight, bias, [])

"""The kernel of a convolution or a pool, and the input under it."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from . import feature_maps
from .errors import StreamError, known
from .machine import Machine
from .memory import Integers
from .registers import bits

_UPSCALING = {0: None, 1: "nearest", 2: "zeros"}
_MAX_PADDING = 255  # The widest of its fields has 8 bits.
# Padding and upscaling make an input larger than its memory. No more than this is taken for real.
_MAX_GROWTH, _MIN_LIMIT = 8, 1 << 24


class Axis(NamedTuple):
    outputs: int
    span: int  # The kernel's size with its dilation.
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def cells(self) -> int:
        return (self.span - 1) // self.dilation + 1

    @property
    def padded(self) -> int:
        return (self.outputs - 1) * self.stride + self.span

    @property
    def inputs(self) -> int:
        """No register holds the input's height or width."""
        return max(self.padded - self.before - self.after, 0)

    def real_cells(self) -> Integers:
        """For each output, how many cells of an undilated kernel are not on padding."""
        start = np.arange(self.outputs) * self.stride - self.before
        count: Integers = (start + self.span).clip(0, self.inputs) - start.clip(0, self.inputs)
        return count


class KernelAxes(NamedTuple):
    y: Axis
    x: Axis

    @classmethod
    def of(cls, machine: Machine) -> "KernelAxes":
        registers = machine.registers
        height, width, _ = feature_maps.output_shape(machine)
        word = registers["KERNEL_STRIDE"]
        if bits(word, 5):
            raise StreamError("unknown kernel decomposition 1")
        if max(registers[f"IFM_PAD_{side}"] for side in ("TOP", "LEFT", "BOTTOM", "RIGHT")) > _MAX_PADDING:
            raise StreamError(f"its padding is beyond {_MAX_PADDING}")
        y = (1 + bits(word, 1) + 2 * bits(word, 9), 1 + bits(word, 4))
        x = (1 + bits(word, 0) + 2 * bits(word, 6), 1 + bits(word, 3))
        return cls(
            Axis(height, registers["KERNEL_HEIGHT_M1"] + 1, *y, registers["IFM_PAD_TOP"], registers["IFM_PAD_BOTTOM"]),
            Axis(width, registers["KERNEL_WIDTH_M1"] + 1, *x, registers["IFM_PAD_LEFT"], registers["IFM_PAD_RIGHT"]),
        )

    @property
    def is_padded(self) -> bool:
        return bool(self.y.before or self.y.after or self.x.before or self.x.after)

    def windows(self, padded: Integers) -> Integers:
        """A view of [samples, output rows, output columns, kernel rows, kernel columns, depth]."""
        y, x = self
        sample, row, column, channel = padded.strides
        shape = len(padded), y.outputs, x.outputs, y.cells, x.cells, padded.shape[-1]
        strides = sample, row * y.stride, column * x.stride, row * y.dilation, column * x.dilation, channel
        return as_strided(padded, shape, strides, writeable=False)


def padded_input(machine: Machine, kernel: KernelAxes, depth: int, padding: int = 0) -> Integers:
    """The IFM less its zero point, upscaled and padded."""
    y, x = kernel
    upscaling = known(_UPSCALING, machine.registers["IFM_UPSCALE"], "upscaling mode")
    if y.padded * x.padded * depth > max(_MAX_GROWTH * machine.memory.largest, _MIN_LIMIT):
        raise StreamError(f"its input of {y.padded}x{x.padded}x{depth} is out of bounds: no region is so large")
    if not y.inputs or not x.inputs:
        return np.full((1, y.padded, x.padded, depth), padding, np.int32)
    step = 2 if upscaling else 1
    codes = feature_maps.read(machine, "IFM", (-(-y.inputs // step), -(-x.inputs // step), depth))
    values = feature_maps.centred(machine, "IFM", codes)
    if upscaling:
        values = values.repeat(2, 1).repeat(2, 2)[:, : y.inputs, : x.inputs]
        if upscaling == "zeros":
            values[:, 1::2] = values[:, :, 1::2] = 0
    if not kernel.is_padded:
        return values
    padded = np.full((len(values), y.padded, x.padded, depth), padding, values.dtype)
    padded[:, y.before : y.before + y.inputs, x.before : x.before + x.inputs] = values
    return padded

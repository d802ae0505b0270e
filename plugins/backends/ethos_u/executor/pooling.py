"""Pools and reductions."""

from collections.abc import Callable

import numpy as np

from . import feature_maps, output
from .errors import StreamError, known
from .machine import Machine
from .memory import Integers
from .windows import KernelAxes, padded_input

_U55_MODES = {0: "max", 1: "average", 2: "reduce_sum"}
_U85_MODES = {**_U55_MODES, 3: "sum", 4: "none", 5: "min", 6: "argmax_x", 7: "argmax_y"}
_LOWEST, _HIGHEST = -(1 << 31), (1 << 31) - 1  # Padding that never wins.


def pool(machine: Machine, parameter: int) -> None:
    is_u85 = machine.accelerator.is_u85
    mode = known(_U85_MODES if is_u85 else _U55_MODES, parameter, "pooling mode")
    kernel, shape = KernelAxes.of(machine), feature_maps.output_shape(machine)
    depth = shape[2]
    if feature_maps.element_type(machine, "IFM").itemsize > 4:
        raise StreamError("it cannot take 64 bits")
    # Without a global scale, a U55 leaves maxima and means alone. Only sums use the records of each channel.
    is_unscaled = not is_u85 and not output.has_global_scale(machine)
    match mode:
        case "max" if is_unscaled:
            output.store(machine, _reduced(kernel, padded_input(machine, kernel, depth, _LOWEST), np.maximum))
        case "average" if is_unscaled and kernel.is_padded:
            output.store(machine, _mean(kernel, padded_input(machine, kernel, depth)))
        case "none":  # It passes on the accumulators that it starts from.
            output.accumulate(machine, np.zeros((1, *shape), np.int64))
        case "max":
            values = padded_input(machine, kernel, depth, _LOWEST)
            output.accumulate(machine, _reduced(kernel, values, np.maximum), np.maximum)
        case "min":
            values = padded_input(machine, kernel, depth, _HIGHEST)
            output.accumulate(machine, _reduced(kernel, values, np.minimum), np.minimum)
        case "reduce_sum":
            output.accumulate(machine, _sum_of_channels(machine, kernel, depth))
        case "argmax_x" | "argmax_y":
            output.accumulate(machine, _argmax(machine, kernel, depth, mode[-1]), None)
        case "average" if is_u85 or kernel.is_padded:
            output.accumulate(machine, _mean(kernel, padded_input(machine, kernel, depth)), None)
        case _:  # An unpadded average on the U55 is a sum, which OFM_SCALE divides.
            output.accumulate(machine, _sum(kernel, padded_input(machine, kernel, depth)))


def _reduced(kernel: KernelAxes, values: Integers, combine: Callable[..., Integers]) -> Integers:
    """Reduce each window: first its rows, then its columns."""
    for axis in kernel:
        last = (axis.outputs - 1) * axis.stride
        result = values[:, : last + 1 : axis.stride]
        for cell in range(axis.dilation, axis.span, axis.dilation):
            result = combine(result, values[:, cell : cell + last + 1 : axis.stride])
        values = result.swapaxes(1, 2)
    return values


def _sum(kernel: KernelAxes, values: Integers) -> Integers:
    is_copy = kernel.y.span == kernel.x.span == 1
    return _reduced(kernel, values if is_copy else values.astype(np.int64, copy=False), np.add)


def _mean(kernel: KernelAxes, values: Integers) -> Integers:
    """Over the cells that are not padding, with halves rounded away from zero."""
    sums = _sum(kernel, values)
    counts = np.maximum(np.outer(kernel.y.real_cells(), kernel.x.real_cells()), 1)[..., None]
    means: Integers = np.sign(sums) * ((np.abs(sums) + counts // 2) // counts)
    return means


def _sum_of_channels(machine: Machine, kernel: KernelAxes, outputs: int) -> Integers:
    if outputs != 1:
        raise StreamError(f"a sum over channels has one output channel, not {outputs}")
    depth = machine.registers["IFM_DEPTH_M1"] + 1
    if kernel.is_padded or machine.registers["IFM_UPSCALE"]:
        return _sum(kernel, padded_input(machine, kernel, depth).sum(-1, np.int64, keepdims=True))
    # The U55 spends most of a matrix product here, so the codes are summed where they lie.
    codes = feature_maps.read(machine, "IFM", (kernel.y.inputs, kernel.x.inputs, depth))
    sums = (codes.astype(np.float64) @ np.ones((depth, 1))).astype(np.int64)  # Exact: 32 bits, 2^16 times at most.
    return _sum(kernel, sums - depth * feature_maps.zero_point(machine, "IFM"))


def _argmax(machine: Machine, kernel: KernelAxes, depth: int, axis: str) -> Integers:
    """The first maximum's index, in the accumulator's upper half."""
    if (kernel.y if axis == "x" else kernel.x).span > 1:
        raise StreamError(f"an argmax along {axis} has a kernel that also spans the other axis")
    windows = kernel.windows(padded_input(machine, kernel, depth, _LOWEST))
    if windows[0].size > max(machine.memory.largest, 1 << 24):
        raise StreamError("the windows of an argmax overlap beyond any region's size")
    indices: Integers = (windows[:, :, :, 0] if axis == "x" else windows[:, :, :, :, 0]).argmax(3)
    return indices << 16

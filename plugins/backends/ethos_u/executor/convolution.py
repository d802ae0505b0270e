"""Convolutions, depthwise convolutions and the U85's matrix product."""

from typing import Any

import numpy as np

from . import feature_maps, output
from .errors import StreamError, known
from .machine import Machine
from .memory import Integers
from .registers import WEIGHT_STREAMS, bits
from .weight_order import Order, u55_order, u85_order
from .weights import Weights
from .windows import KernelAxes, padded_input

_PATCH_ELEMENTS = 1 << 20  # How much of an unrolled input (im2col) is held at once.
_MICROBLOCK_AREAS = {0: 1, 1: 2, 2: 4, 3: 4, 4: 8, 5: 16}


def convolve(machine: Machine, parameter: int) -> None:
    has_computed_weights = known({0: False, 1: True} if machine.accelerator.is_u85 else {0: False}, parameter, "mode")
    kernel, depth = KernelAxes.of(machine), machine.registers["IFM_DEPTH_M1"] + 1
    values = _input(machine, kernel, depth)
    if has_computed_weights:
        output.accumulate(machine, _matrix_product(machine, kernel, values))
        return
    weights = stored_weights(machine, is_depthwise=False)
    dtype = _exact_float(_peak(values) * weights.gain)
    matrix = weights.values.reshape(len(weights.values), -1).astype(dtype).T
    windows = kernel.windows(values.astype(dtype))
    sums = np.empty((*windows.shape[:3], matrix.shape[1]), np.int64)
    rows = max(_PATCH_ELEMENTS // windows[0, 0].size, 1)
    samples = max(rows // kernel.y.outputs, 1)
    for sample in range(0, len(windows), samples):
        for row in range(0, kernel.y.outputs, rows):
            band = np.s_[sample : sample + samples, row : row + rows]
            sums[band] = (windows[band].reshape(-1, len(matrix)) @ matrix).reshape(sums[band].shape)
    output.accumulate(machine, sums)


def convolve_depthwise(machine: Machine, parameter: int) -> None:
    known({0: None}, parameter, "mode")
    kernel = KernelAxes.of(machine)
    values = _input(machine, kernel, feature_maps.output_shape(machine)[2])
    weights = stored_weights(machine, is_depthwise=True)
    dtype = _exact_float(_peak(values) * weights.gain)
    cells = np.ascontiguousarray(weights.values[..., 0].transpose(1, 2, 0), dtype)
    sums = np.einsum("shwyxc,yxc->shwc", kernel.windows(values.astype(dtype)), cells)
    output.accumulate(machine, sums.astype(np.int64))


def _input(machine: Machine, kernel: KernelAxes, depth: int) -> Integers:
    if (dtype := feature_maps.element_type(machine, "IFM")).itemsize > 2:
        raise StreamError(f"it cannot take {dtype}")
    return padded_input(machine, kernel, depth)


def _matrix_product(machine: Machine, kernel: KernelAxes, values: Integers) -> Integers:
    """IFM2 holds the weights, as one row of outputs by inputs."""
    if kernel.y.span > 1 or kernel.x.span > 1:
        raise StreamError("weights from IFM2 need a kernel of 1x1")
    depth = values.shape[-1]
    codes = feature_maps.read(machine, "IFM2", (1, feature_maps.output_shape(machine)[2], depth))
    weights = feature_maps.centred(machine, "IFM2", codes)
    dtype = _exact_float(_peak(values) * _peak(weights) * depth)
    rows = values[:, :: kernel.y.stride, :: kernel.x.stride].astype(dtype)
    sums: Integers = (rows @ weights.astype(dtype).swapaxes(2, 3)).astype(np.int64)
    return sums


def _peak(values: Integers) -> int:
    return max(int(values.max()), -int(values.min()))


def _exact_float(bound: int) -> np.dtype[Any]:
    """Floating point has BLAS, and is exact while every partial sum fits its significand."""
    if bound > 1 << 53:
        raise StreamError("its sums overflow any accumulator")
    return np.dtype(np.float32 if bound <= 1 << 24 else np.float64)


def stored_weights(machine: Machine, is_depthwise: bool) -> Weights:
    registers, accelerator = machine.registers, machine.accelerator
    order = weight_order(machine, is_depthwise)
    outputs = feature_maps.output_shape(machine)[2]
    if accelerator.is_u85:
        count = 1 if order.is_fast else accelerator.weight_streams
    else:
        count = min(outputs, accelerator.weight_streams)
    streams = []
    for name in WEIGHT_STREAMS[:count]:
        place = registers["WEIGHT_REGION"], registers.address(f"{name}_BASE"), bits(registers[f"{name}_LENGTH"], 0, 32)
        streams.append(machine.memory.constant(*place, "weights").tobytes())
    return machine.weights.decoded(tuple(streams), order, outputs, registers["OFM_BLK_DEPTH_M1"] + 1)


def weight_order(machine: Machine, is_depthwise: bool) -> Order:
    registers, accelerator = machine.registers, machine.accelerator
    kernel, inputs = KernelAxes.of(machine), 1 if is_depthwise else registers["IFM_DEPTH_M1"] + 1
    is_kernel_first = bits(registers["KERNEL_STRIDE"], 2)
    traversal = "depthwise" if is_depthwise else "kernel-first" if is_kernel_first else "depth-first"
    is_wide = feature_maps.element_type(machine, "IFM").itemsize == 2
    size, dilation = (kernel.y.cells, kernel.x.cells), (kernel.y.dilation, kernel.x.dilation)
    if not accelerator.is_u85:
        return u55_order(accelerator, traversal, is_wide, inputs, size, dilation)
    area = known(_MICROBLOCK_AREAS, bits(registers["ACC_FORMAT"], 8, 3), "microblock")
    stride, word = (kernel.y.stride, kernel.x.stride), registers["WEIGHT_FORMAT"]
    is_fast, is_sparse = bool(bits(word, 0)), bool(bits(word, 4))
    return u85_order(accelerator, traversal, is_wide, inputs, size, dilation, stride, area, is_sparse, is_fast)

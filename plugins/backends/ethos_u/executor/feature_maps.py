"""Reads and writes IFM, IFM2 and OFM: their types, tiles and bricks. Arrays are [samples, height, width, depth]."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .errors import StreamError, known
from .machine import Machine
from .memory import Integers
from .registers import bits, signed

Shape = tuple[int, int, int]

_BRICK = 16  # Channels, in the format NHCWB16.
_IS_BRICKED = {0: False, 1: True}
_STORAGE = {0: "tiles", 2: "chained"}
_TYPES = [[np.dtype(f"<{kind}{size}") for size in (1, 2, 4, 8)] for kind in "ui"]


def element_type(machine: Machine, name: str) -> np.dtype[Any]:
    precision = machine.registers[f"{name}_PRECISION"]
    return _TYPES[precision & 1][bits(precision, 1 if name == "OFM" else 2, 2)]


def as_typed(register: int, dtype: np.dtype[Any]) -> int:
    """A 16-bit register that has the signedness of the values that it meets."""
    return signed(register, 16) if dtype.kind == "i" else register


def zero_point(machine: Machine, name: str) -> int:
    return as_typed(machine.registers[f"{name}_ZERO_POINT"], element_type(machine, name))


def output_shape(machine: Machine) -> Shape:
    """The OFM's shape before any transposition."""
    registers = machine.registers
    height, width, depth = registers["OFM_HEIGHT_M1"] + 1, registers["OFM_WIDTH_M1"] + 1, registers["OFM_DEPTH_M1"] + 1
    if height * width * depth > machine.memory.largest:
        raise StreamError(f"its output of {height}x{width}x{depth} is out of bounds: no region is so large")
    return height, width, depth


def centred(machine: Machine, name: str, codes: Integers) -> Integers:
    """Codes less their zero point, in a new array that has room to compute."""
    values: Integers = codes.astype(np.int32 if codes.itemsize < 4 else np.int64)
    if offset := zero_point(machine, name):
        values -= offset
    return values


def read(machine: Machine, name: str, shape: Shape) -> Integers:
    """An input's codes. The array may be a view of memory."""
    dtype = element_type(machine, name)
    if _is_chained(machine, name):
        buffer = machine.registers[f"{name}_REGION"]
        codes = machine.chain_buffers.get(buffer)
        if codes is None or codes.shape[1:] != shape or codes.itemsize != dtype.itemsize:
            raise StreamError(f"chaining buffer {buffer} does not hold its {name}, a {dtype} tensor of {shape}")
        return codes.view(dtype)
    parts = list(_parts(machine, name, shape))
    if len(parts) == 1 and parts[0][1].ndim == 4:
        return parts[0][1]
    codes = np.empty((len(parts[0][1]), *shape), dtype)
    for place, view in parts:
        codes[place].reshape(view.shape)[...] = view  # Splitting the last axis never copies.
    return codes


def write(machine: Machine, values: Integers) -> None:
    """Store the OFM, truncated to its type."""
    dtype = element_type(machine, "OFM")
    if _is_chained(machine, "OFM"):
        machine.chain_buffers[machine.registers["OFM_REGION"]] = values.astype(dtype)
        return
    _, height, width, depth = values.shape
    for place, view in list(_parts(machine, "OFM", (height, width, depth))):
        view[...] = values[place].reshape(-1, *view.shape[1:])


def _is_chained(machine: Machine, name: str) -> bool:
    storage = bits(machine.registers[f"{name}_PRECISION"], 14, 2)
    return machine.accelerator.is_u85 and known(_STORAGE, storage, f"{name} storage") == "chained"


def _parts(machine: Machine, name: str, shape: Shape) -> Iterator[tuple[tuple[slice, ...], Integers]]:
    """Each evenly strided part of a feature map: its place, and a view of it. Whole bricks have an axis more."""
    registers, dtype = machine.registers, element_type(machine, name)
    is_bricked = known(_IS_BRICKED, bits(registers[f"{name}_PRECISION"], 6, 2), f"{name} format")
    region, writing, depth = registers[f"{name}_REGION"], name == "OFM", shape[2]
    strides = registers.stride(f"{name}_STRIDE_Y"), registers.stride(f"{name}_STRIDE_X")
    bricks = depth // _BRICK if is_bricked and depth > _BRICK else 0
    for tile, rows, columns in _tiles(machine, name, shape):
        address = registers.address(f"{name}_BASE{tile}")
        area = rows.stop - rows.start, columns.stop - columns.start
        if bricks:
            step = registers.stride(f"{name}_STRIDE_C")
            layout = (*area, bricks, _BRICK), (*strides, step, dtype.itemsize)
            view = machine.memory.view(region, address, *layout, dtype, writing)
            yield np.s_[:, rows, columns, : bricks * _BRICK], view
            address += bricks * step
        if rest := depth - bricks * _BRICK:
            view = machine.memory.view(region, address, (*area, rest), (*strides, dtype.itemsize), dtype, writing)
            yield np.s_[:, rows, columns, depth - rest :], view


def _tiles(machine: Machine, name: str, shape: Shape) -> Iterator[tuple[int, slice, slice]]:
    """Tiles 0 and 2 are on the left, 0 above 2. Tiles 1 and 3 are on the right."""
    height, width, _ = shape
    left = min(width, machine.registers[f"{name}_WIDTH0_M1"] + 1)
    for side, columns in enumerate([slice(0, left), slice(left, width)] if left < width else [slice(0, width)]):
        top = min(height, machine.registers[f"{name}_HEIGHT{side}_M1"] + 1)
        yield side, slice(0, top), columns
        if top < height:
            yield side + 2, slice(top, height), columns

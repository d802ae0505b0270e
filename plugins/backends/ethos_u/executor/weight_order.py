"""Where each weight lies in a decoded stream. The facts are from Vela's `*_weight_encoder.cpp`.

Every accelerator nests the same loops, outermost first:

    output block, input block, sub-kernel, group of inputs, output microblock, slot, step of inputs, output, input

A slot is a cell of the sub-kernel, or filler. Outputs are padded to whole microblocks, and inputs to whole groups.
"""

from typing import NamedTuple

import numpy as np

from .accelerators import Configuration
from .errors import StreamError
from .memory import Integers

Pair = tuple[int, int]  # Rows, then columns.

_SUB_KERNEL = 8  # A side, with its dilation.
_RUN = 4  # The U85's streams take outputs in turn, this many at a time.


class Order(NamedTuple):
    inputs: int
    kernel: Pair
    sub_kernel: Pair
    input_block: int
    group: int
    step: int
    microblock: int
    round_to: int  # Cells come in rounds of this many slots.
    is_u85: bool = False
    gap: int = 0  # Filler slots after each round.
    phases: Pair = (1, 1)
    streams: int = 1  # That share each microblock.
    is_fast: bool = False

    @property
    def slot_size(self) -> int:
        """The weights of one slot in one stream."""
        return self.group * self.microblock // self.streams

    def length(self, outputs: int) -> int:
        """The weights, filler included, that each stream has for one output block."""
        (height, width), (rows, columns) = self.kernel, self.sub_kernel
        heights = ((rows, height // rows), (height % rows, 1))
        widths = ((columns, width // columns), (width % columns, 1))
        slots = sum(self._slots(y * x) * down * across for y, down in heights for x, across in widths)
        return _ceil(self.inputs, self.group) * _ceil(outputs, self.microblock) * slots * self.slot_size

    def positions(self, outputs: int, is_backwards: bool, stream_length: int) -> Integers:
        """For [output, cell, input] of one output block, the index into the streams laid end to end."""
        earlier, slots, slot, total = self._cells()
        microblocks = _ceil(outputs, self.microblock)

        channel = np.arange(self.inputs)
        group, all_groups = channel // self.group, _ceil(self.inputs, self.group)
        per_block = self.input_block // self.group
        first = group - group % per_block
        groups = np.minimum(per_block, all_groups - first)  # The last input block may have fewer.
        before = all_groups - first - groups if is_backwards else first
        slot_index = (before * total + earlier * groups + (group - first) * slots) * microblocks + slot
        step, within = np.divmod(channel % self.group, self.step)
        by_input = slot_index * self.slot_size + step * (self.microblock // self.streams) * self.step + within

        microblock, lane = np.divmod(np.arange(outputs)[:, None, None], self.microblock)
        turn, stream = np.divmod(lane // _RUN, self.streams)
        by_output = (turn * _RUN + lane % _RUN) * self.step + stream * stream_length
        positions: Integers = by_input + (by_output + microblock * slots * self.slot_size)
        return positions

    def _slots(self, cells: int) -> int:
        return _ceil(cells, self.round_to) * (self.round_to + self.gap)

    def _cells(self) -> tuple[Integers, Integers, Integers, int]:
        """For each cell, the slots of earlier sub-kernels, the slots of its own, and its slot. Then all slots."""
        (height, width), (rows, columns) = self.kernel, self.sub_kernel
        corners = [(top, left) for top in range(0, height, rows) for left in range(0, width, columns)]
        if self.is_u85:
            corners.sort(key=lambda corner: corner[::-1])
        numbers = np.arange(height * width).reshape(height, width)
        earlier, slots, slot = np.empty((3, height * width, 1), np.int64)
        total = 0
        for top, left in corners:
            cells = self._visited(numbers[top : top + rows, left : left + columns])
            turn = np.arange(len(cells))
            earlier[cells], slots[cells] = total, self._slots(len(cells))
            slot[cells, 0] = turn + turn // self.round_to * self.gap
            total += self._slots(len(cells))
        return earlier, slots, slot, total

    def _visited(self, cells: Integers) -> Integers:
        """The U55 goes row by row. The U85 takes one phase of the stride at a time, and snakes through its rows."""
        if not self.is_u85:
            return cells.ravel()
        down, across = self.phases
        phases = [cells[y::down, x::across] for y in range(down) for x in range(across)]
        return np.concatenate([row[::-1] if index % 2 else row for phase in phases for index, row in enumerate(phase)])


def u55_order(
    accelerator: Configuration, traversal: str, is_wide: bool, inputs: int, kernel: Pair, dilation: Pair
) -> Order:
    if traversal == "depthwise":
        block, group, step, round_to = 1, 1, 1, 4
    elif traversal == "kernel-first":
        block, group, step, round_to = 16, 8, 8, 2 if is_wide else 4
    else:
        block = group = 16 if is_wide else 32
        step, round_to = 8, 1
    return Order(
        inputs, kernel, _sub_kernel(dilation), block, group, step, 4 if accelerator.macs == 32 else 8, round_to
    )


def u85_order(
    accelerator: Configuration,
    traversal: str,
    is_wide: bool,
    inputs: int,
    kernel: Pair,
    dilation: Pair,
    stride: Pair,
    microblock_area: int,
    is_sparse: bool,
    is_fast: bool,
) -> Order:
    macs, streams = accelerator.macs, accelerator.weight_streams
    microblock, step, gap = macs // (8 * microblock_area), 16 if is_sparse else 8, 0
    if microblock < _RUN * streams:
        raise StreamError(f"the {accelerator.name} has no microblock of {microblock_area} positions")
    if traversal == "depthwise":
        block, group, step, round_to = 1, 1, 1, 10
        gap = 0 if macs <= 256 and not is_wide else 2 if macs <= 512 else 6
    elif traversal == "kernel-first":
        block, group, round_to = 16, 8 if is_wide and not is_sparse else 16, 10 if is_wide or is_sparse else 5
    else:  # No register holds the input block's depth. This is how `FindBlockConfig` fixes it.
        if is_sparse:
            block = group = 64 if is_wide else 128
        else:
            block = group = 32 if macs <= 256 and microblock == 16 else 64
        round_to, stride = 1, (1, 1)
    loops = inputs, kernel, _sub_kernel(dilation), block, group, step, microblock, round_to
    return Order(*loops, is_u85=True, gap=gap, phases=stride, streams=streams, is_fast=is_fast)


def _sub_kernel(dilation: Pair) -> Pair:
    return _SUB_KERNEL // dilation[0], _SUB_KERNEL // dilation[1]


def _ceil(count: int, size: int) -> int:
    return -(-count // size)

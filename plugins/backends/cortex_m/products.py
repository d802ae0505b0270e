"""Convolutions and matrix products.

Each works on a few rows of its result at a time. A kernel leaves their sums in a small buffer, and a loop adds the
bias and applies the elementwise operators that follow. Zero points are taken out of the inner loop:
sum((a - p)(b - q)) = sum(ab) - q sum(a) - p sum(b) + depth p q.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from armpipe import api

from .cost import GATHER, Work, compiled_loop, scalar, vector_loop
from .formulas import INT8, INT16, INT32, Term, apply
from .loops import copying, store
from .program import Code, RoutineWriter
from .views import View
from .windows import SUFFIXES, cells_of, window

_SUMS_BYTES, _MAX_ROWS = 2048, 16  # More rows at a time spread the cost of a call, and take more scratch.


@dataclass(frozen=True)
class Product:
    """A node, where its result goes, and what is applied to each sum on the way."""

    program: RoutineWriter
    node: api.Node
    target: View
    finish: Callable[[Term], Term]

    def matmul(self, a: View, b: View) -> Code:
        """The last axis of `a` has no gaps. `b` is read as it lies if its middle axis has none."""
        batches, rows, depth = a.shape
        a_zp, b_zp = self.node.attrs.get("a_zp", 0), self.node.attrs.get("b_zp", 0)
        columns, code = b.transposed((0, 2, 1)).at("batch"), Code()
        if columns.strides[1] != 1 and depth > 1:
            packed = self.program.buffer(b.dtype, columns.shape)
            code, columns = store(packed, columns, self.program.helium), packed
        addends = []
        if a_zp:
            addends.append(self.program.buffer(INT32, columns.shape[:1]))
            code += self._row_sums(columns, columns.shape[0], -a_zp, depth * a_zp * b_zp, addends[0])
        tile, left = self._tile(rows), a.at("batch")
        block = View(left.at("first").array, a.dtype, (tile, depth), left.strides, a.offset)
        sums = self.program.buffer(self.node.dtype, (tile, columns.shape[0]))
        kernel = self._dots(block, columns, sums, rows)
        if b_zp:
            by_row = self.program.buffer(INT32, (tile, 1))
            kernel += self._row_sums(block, "rows", -b_zp, 0, by_row)
            addends.append(by_row.at("row"))
        code += self._tiles(kernel, sums, addends, rows, f"batch * {rows} + ")
        return code.inside(f"for (int batch = 0; batch < {batches}; batch++)", batches)

    def convolution(self, x: View, weights: View, bias: View) -> Code:
        """As a product of the weights with patches of the input (im2col). All three are dense."""
        node, helium = self.node, self.program.helium
        outputs, depth = weights.shape[0], math.prod(weights.shape[1:])
        columns = View(weights.array, weights.dtype, (outputs, depth), (depth, 1), weights.offset)
        rows, zero_point = node.size // outputs, node.attrs.get("input_zp", 0)
        code, addends = Code(), [bias]
        if zero_point and node.inputs[1].is_constant and node.inputs[2].is_constant:
            totals = node.inputs[1].value.reshape(outputs, -1).sum(1, np.int64)
            addends = [self.program.constant(node.inputs[2].value - zero_point * totals, INT32)]
        elif zero_point:
            addends.append(self.program.buffer(INT32, (outputs,)))
            code = self._row_sums(columns, outputs, -zero_point, 0, addends[1])
        if depth == x.shape[-1] and x.shape[:-1] == node.shape[:-1] and not any(node.attrs.get("pad", (1,))):
            tile, gather = self._tile(rows), Code()
            patches = View(f"({x} + first * {depth})", x.dtype, (tile, depth), (depth, 1))
        else:
            tile = self._tile(rows, depth * x.dtype.numpy.itemsize)
            patches = self.program.buffer(x.dtype, (tile, depth))
            code += window(node, weights.shape[1:-1])
            runs = math.prod(weights.shape[1:-2] if node.attrs.get("dilation", (0,))[-1] == 1 else weights.shape[1:-1])
            work = scalar(60) + (scalar(30) + copying(depth // runs * x.dtype.numpy.itemsize, helium)) * runs
            gather = Code(f"armpipe_patches(&window, {x}, first, rows, {zero_point}, {patches});", work)
        sums = self.program.buffer(node.dtype, (tile, outputs))
        return code + self._tiles(gather + self._dots(patches, columns, sums, rows), sums, addends, rows)

    def depthwise(self, x: View, weights: View, bias: View) -> Code:
        node, (*kernel, _, multiplier) = self.node, weights.shape
        outputs = node.shape[-1]
        rows, cells = node.size // outputs, cells_of(node, tuple(kernel))
        sums = self.program.buffer(node.dtype, (self._tile(rows), outputs))
        name = f"armpipe_{'depthwise' if multiplier == 1 else 'multiplied'}_{SUFFIXES[x.dtype]}"
        if self.program.helium and x.dtype is INT8 and multiplier == 1 and outputs >= 8:
            work = ((compiled_loop(2, 5) + scalar(1)) * cells + scalar(34) + GATHER * 2) * -(-outputs // 8)
        elif self.program.helium and x.dtype is INT16 and multiplier == 1 and outputs >= 4:
            work = (compiled_loop(2, 2, 2) * cells + scalar(14 + 4 * kernel[0])) * -(-outputs // 4)
        else:
            work = (scalar(7) * cells + scalar(10 + 6 * kernel[0])) * outputs
        arguments = f"&window, {x}, {node.attrs.get('input_zp', 0)}, {weights}, first, rows, {sums}"
        arguments += f", {multiplier}" if multiplier > 1 else ""
        call = Code(f"{name}({arguments});", work + scalar(60))
        return window(node, tuple(kernel)) + self._tiles(call, sums, [bias], rows)

    def _tile(self, rows: int, other_bytes: int = 0) -> int:
        """How many rows to take at a time. Kernels like pairs."""
        row_bytes = self.node.shape[-1] * self.node.dtype.numpy.itemsize + other_bytes
        return min(rows, _MAX_ROWS, max(2, _SUMS_BYTES // row_bytes // 2 * 2))

    def _tiles(self, kernel: Code, sums: View, addends: list[View], rows: int, before: str = "") -> Code:
        """The loop over tiles. The kernel's work is for one row."""
        tile, outputs = sums.shape
        term: Term = sums.at("row")
        for addend in addends:
            term = apply("ADD", term, addend)
        flat = View(self.target.array, self.target.dtype, (rows, outputs), (outputs, 1))
        row = store(flat.at(f"{before}first + row"), self.finish(term), self.program.helium)
        count = Code(f"const int rows = {rows} - first < {tile} ? {rows} - first : {tile};", scalar(50 / tile))
        body = count + kernel + row.inside("for (int row = 0; row < rows; row++)")
        return body.inside(f"for (int first = 0; first < {rows}; first += {tile})", rows)

    def _dots(self, a: View, b: View, sums: View, rows: int) -> Code:
        """Rows of `a` times rows of `b`. The work is for one row of `a`, of so many in all."""
        outputs, depth = b.shape
        suffix = "s16s16" if b.dtype is INT16 else SUFFIXES[a.dtype]
        call = f"armpipe_dots_{suffix}({a}, {a.strides[0]}, rows, {b}, {b.strides[0]}, {outputs}, {depth}, {sums});"
        return Code(call, _dots_work(a.dtype, rows, outputs, depth, self.program.helium) * (1 / rows))

    def _row_sums(self, x: View, count: int | str, factor: int, addend: int, sums: View) -> Code:
        """factor * sum(row) + addend. The work is for one row if they are counted at run time."""
        depth, addend = x.shape[1], (addend + (1 << 31)) % (1 << 32) - (1 << 31)
        work = scalar(8) + (vector_loop(1, 1) * -(-depth // 16) if self.program.helium else scalar(3 * depth))
        call = f"armpipe_row_sums({x}, {x.strides[0]}, {count}, {depth}, {factor}, {addend}, {sums});"
        return Code(call, work * (count if isinstance(count, int) else 1))


def _dots_work(dtype: api.DType, rows: int, outputs: int, depth: int, helium: bool) -> Work:
    pairs, quads = -(-outputs // 2), -(-outputs // 4)
    if helium and dtype is INT8:
        turns = -(-depth // 16)
        if depth <= 96:
            return (vector_loop(turns, turns, 2 if depth == 16 else 3) * outputs + scalar(25)) * rows
        block, last = vector_loop(4, 4) * turns + scalar(21), vector_loop(5, 4) * turns + scalar(20)
        return block * (rows // 2 * pairs) + last * (rows % 2 * quads)
    if helium and dtype is INT16:
        return (compiled_loop(3, 2) * -(-depth // 8) + scalar(16)) * (rows * pairs)
    return scalar(6 * depth + 14) * (rows * pairs)

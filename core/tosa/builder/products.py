"""Convolutions, pools and matrix products. All take channels last."""

import math
from collections.abc import Sequence

import numpy as np

from ...errors import Declined
from ...ir.dtypes import DType
from ...ir.graph import Node, Shape
from .. import operators
from ..operators import INT8
from .movement import Movement
from .nodes import Pairs


class Products(Movement):
    def _fit_windows(
        self, x: Node, spans: Sequence[int], stride: Sequence[int], pad: Pairs
    ) -> tuple[Node, Shape, Shape]:
        """x, its stride and its flat padding, less the trailing cells that no window reaches, as TOSA demands."""
        flat: list[int] = []
        steps = []
        for axis, (span, step, (before, after)) in enumerate(zip(spans, stride, pad, strict=True), start=1):
            after -= (x.shape[axis] + before + after - span) % step
            if x.shape[axis] + after <= 0:  # The windows see padding alone.
                x = self.pad(x, [(before, after) if i == axis else (0, 0) for i in range(x.rank)])
                before = after = 0
            x = self.slice(x, axis, 0, x.shape[axis] + min(after, 0))
            flat += [int(before), int(max(after, 0))]
            steps.append(step if x.shape[axis] + sum(flat[-2:]) > span else 1)
        return x, tuple(steps), tuple(flat)

    def conv(
        self,
        x: Node,
        weight: Node,
        bias: Node | None = None,
        *,
        stride: Sequence[int] | None = None,
        pad: Pairs | None = None,
        dilation: Sequence[int] | None = None,
        depthwise: bool = False,
    ) -> Node:
        """A 2-D or 3-D convolution. Weights are [O,*kernel,I], or [H,W,C,multiplier] if depthwise."""
        axes = x.rank - 2
        kernel = weight.shape[:2] if depthwise else weight.shape[1:-1]
        stride, dilation = tuple(stride or (1,) * axes), tuple(dilation or (1,) * axes)
        dilation = tuple(gap if size > 1 else 1 for size, gap in zip(kernel, dilation, strict=True))
        spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilation, strict=True)]
        x, stride, flat = self._fit_windows(x, spans, stride, pad or [(0, 0)] * axes)
        outputs = weight.shape[2] * weight.shape[3] if depthwise else weight.shape[0]
        bias = bias or self.const(np.zeros(outputs), x.dtype)
        if self.target.quantised and not weight.is_constant:
            raise Declined("its weights are computed at run time, and a quantised convolution needs constant ones")
        name = "DEPTHWISE_CONV2D" if depthwise else f"CONV{axes}D"
        if not bias.is_constant:
            zeros = self.const(np.zeros(outputs), x.dtype)
            return self.add(self.op(name, x, weight, zeros, pad=flat, stride=stride, dilation=dilation), bias)
        return self.op(name, x, weight, bias, pad=flat, stride=stride, dilation=dilation)

    def pool(self, how: str, x: Node, kernel: Sequence[int], stride: Sequence[int], pad: Pairs | None = None) -> Node:
        """The MAX or AVG of 2-D windows. Padding never counts."""
        x, steps, flat = self._fit_windows(x, kernel, stride, pad or [(0, 0)] * 2)
        return self.op(f"{how}_POOL2D", x, kernel=tuple(kernel), stride=steps, pad=flat)

    def linear(self, x: Node, weight: Node, bias: Node | None = None) -> Node:
        """x [...,K] times the transpose of weight [O,K], plus bias [O]."""
        shape = (*x.shape[:-1], weight.shape[0])
        if weight.is_constant and x.dtype.is_float:
            rows = self.reshape(x, (1, 1, -1, x.shape[-1]))
            return self.reshape(self.conv(rows, self.reshape(weight, (shape[-1], 1, 1, -1)), bias), shape)
        product = self.matmul(self.reshape(x, (-1, x.shape[-1])), self.transpose(weight, (1, 0)))
        return self.reshape(self.add(product, bias) if bias else product, shape)

    def matmul(self, x: Node, y: Node) -> Node:
        """x [...,M,K] times y [...,K,N], with the leading axes broadcast."""
        x, y = self._equal_ranks(*self.promote(x, y))
        batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
        (rows, depth), columns = x.shape[-2:], y.shape[-1]
        shape = (*batch, rows, columns)
        if not depth or not math.prod(shape):
            return self.const(np.zeros(shape), x.dtype)
        if x.dtype not in (INT8, *operators.FLOATS):
            pairs_ = self.mul(self.reshape(x, (*x.shape, 1)), self.reshape(y, (*y.shape[:-2], 1, depth, columns)))
            return self.reduce("SUM", pairs_, -2, keepdim=False)
        if x.dtype.is_float and y.is_constant and y.size == depth * columns:
            return self.linear(x, self.transpose(self.reshape(y, (depth, columns)), (1, 0)))
        if x.dtype.is_float and x.is_constant and x.size == rows * depth:
            return self.move_axis(self.linear(self.move_axis(y, -1, -2), self.reshape(x, (rows, depth))), -1, -2)
        # Trailing batch axes that y lacks are more rows of x, so y need not be repeated for them.
        own = max((axis + 1 for axis, size in enumerate(y.shape[:-2]) if size > 1), default=0)
        count = math.prod(batch[:own])
        x = self.reshape(self.expand(x, (*batch, rows, depth)), (count, -1, depth))
        y = self.reshape(self.expand(y, (*batch[:own], *y.shape[own:])), (count, depth, columns))
        if x.dtype is DType.BF16:  # TOSA has no product that gives bfloat16.
            return self.cast(self.reshape(self.matmul(*(self.cast(z, DType.FP32) for z in (x, y))), shape), x.dtype)
        return self.reshape(self.op("MATMUL", x, y), shape)

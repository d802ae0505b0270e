"""From a finished TOSA graph to a program.

Nothing is stored until it must be. Data movement gives a view, and an elementwise operator with one reader gives a
formula, which that reader's loop evaluates.
"""

import math
from dataclasses import replace

import numpy as np

from armpipe import api

from . import loops, windows
from .cost import scalar
from .formulas import ELEMENTWISE, Formula, Term, formula, literal
from .products import Product
from .program import Code, RoutineWriter
from .views import C_TYPES, View

_VIEWS = frozenset({"IDENTITY", "RESHAPE", "REVERSE", "SLICE", "TRANSPOSE"})
_PRODUCTS = frozenset({"CONV2D", "CONV3D", "DEPTHWISE_CONV2D", "MATMUL", "TRANSPOSE_CONV2D"})
_OTHERS = frozenset({"ARGMAX", "AVG_POOL2D", "CONCAT", "GATHER", "MAX_POOL2D", "PAD", "RESIZE", "SCATTER", "TILE"})
_EVALUATORS = ELEMENTWISE | {*loops.REDUCTIONS, "CONCAT", "PAD"}  # These take formulas.
_KNOWN = _VIEWS | _PRODUCTS | _OTHERS | _EVALUATORS | {"CONST"}
_MAX_TERMS, _MAX_EPILOGUE = 32, 5  # A longer formula would not fit in the registers.


def lower(graph: api.Graph, helium: bool) -> RoutineWriter:
    graph, reasons = graph.map(), {}  # In the copy, no input is a constant.
    for node in graph.nodes():
        if _op(node) not in _KNOWN:
            reasons[node.origin] = f"there is no C kernel for {node.op}"
        for each in (node, *node.inputs):
            if each.dtype not in C_TYPES or not each.size:
                reasons[node.origin] = f"there are no C kernels for {each.dtype if each.size else 'empty'} tensors"
    if reasons:
        raise api.Rejected(reasons)
    return _Lowering(graph, helium).run()


def _op(node: api.Node) -> str:
    return node.op.removeprefix("tosa.")


class _Lowering:
    def __init__(self, graph: api.Graph, helium: bool) -> None:
        self.graph, self.helium, self.users = graph, helium, graph.users()
        self.program = RoutineWriter(helium, len(graph.inputs))
        self.terms: dict[api.Node, Term] = {
            node: View.of(f"in{index}", node.dtype, node.shape) for index, node in enumerate(graph.inputs)
        }
        self.homes: dict[api.Node, str] = {}  # Nodes that are computed straight into an output.
        for index, node in enumerate(graph.outputs):
            while node not in self.terms and _op(node) in ("IDENTITY", "RESHAPE"):
                node = node.inputs[0]
            self.homes.setdefault(node, f"out{index}")

    def run(self) -> RoutineWriter:
        for node in self.graph.nodes():
            if node not in self.terms:
                self._lower(node)
        for index, node in enumerate(self.graph.outputs):
            if (view := self._view(node)).array != f"out{index}":
                self._store(node, View.of(f"out{index}", node.dtype, node.shape), view)
        return self.program

    def _lower(self, node: api.Node) -> None:
        op = _op(node)
        if node.is_constant:
            self.terms[node] = self.program.constant(node.value, node.dtype)
        elif op in _VIEWS:
            self.terms[node] = self._moved(node)
        elif op in _PRODUCTS:
            self._product(node)
        elif op in ELEMENTWISE:
            self.terms[node] = term = formula(self.program, node, *map(self._term, node.inputs))
            if not self._is_fused(node) or len(loops.terms_of(term)) > _MAX_TERMS:
                self.terms[node] = self._store(node, self._place(node), term)
        else:
            target = self._place(node)
            self.program.add(node.origin, self._other(node, target))
            self.terms[node] = target

    def _only_reader(self, node: api.Node) -> api.Node | None:
        return self.users[node][0] if len(self.users[node]) == 1 and node not in self.homes else None

    def _is_fused(self, node: api.Node) -> bool:
        """Not into a reader that broadcasts it, which would compute each element many times."""
        reader = self._only_reader(node)
        return (
            reader is not None
            and _op(reader) in _EVALUATORS
            and (reader.size == node.size or _op(reader) not in ELEMENTWISE)
        )

    def _term(self, node: api.Node) -> Term:
        is_number = node.is_constant and node.size == 1
        return literal(node.value.item(), node.dtype) if is_number else self.terms[node]

    def _view(self, node: api.Node) -> View:
        view = self.terms[node]
        assert not isinstance(view, Formula)
        return view

    def _dense(self, node: api.Node) -> View:
        view = self._view(node)
        if not view.is_dense:
            self.terms[node] = view = self._store(node, self._place(node), view)
        return view

    def _place(self, node: api.Node) -> View:
        if node in self.homes:
            return View.of(self.homes[node], node.dtype, node.shape)
        return self.program.buffer(node.dtype, node.shape)

    def _store(self, node: api.Node, target: View, term: Term) -> View:
        self.program.add(node.origin, loops.store(target, term, self.helium))
        return target

    def _moved(self, node: api.Node) -> View:
        x, attrs = self._view(node.inputs[0]), node.attrs
        match _op(node):
            case "TRANSPOSE":
                view = x.transposed(attrs["perms"])
            case "SLICE":
                view = x
                for axis, (start, size) in enumerate(zip(attrs["start"], attrs["size"], strict=True)):
                    view = view.narrowed(axis, start, size)
            case "REVERSE":
                view = x.reversed(attrs["axis"])
            case _:
                reshaped = x.reshaped(node.shape) or self._dense(node.inputs[0]).reshaped(node.shape)
                assert reshaped
                return reshaped
        return self._store(node, self._place(node), view) if node in self.homes else view

    def _epilogue(self, node: api.Node) -> list[api.Node]:
        """A product and the operators that its loop applies too. They end where the tensor to store is smallest."""
        chain = [node]
        while (reader := self._only_reader(chain[-1])) and _op(reader) in ELEMENTWISE and len(reader.inputs) == 1:
            chain.append(reader)
        last = min(reversed(chain[:_MAX_EPILOGUE]), key=lambda each: each.dtype.bits)
        return chain[: chain.index(last) + 1]

    def _product(self, node: api.Node) -> None:
        chain = self._epilogue(node)

        def finish(term: Term) -> Term:
            for each in chain[1:]:
                term = formula(self.program, each, term)
            return term

        x, weights = node.inputs[:2]
        product = Product(self.program, node, self._place(chain[-1]), finish)
        if _op(node) == "MATMUL":
            a = self._view(x) if self._view(x).strides[2] == 1 else self._dense(x)
            b = self._view(weights)
            if weights.is_constant:
                b = self.program.constant(np.swapaxes(weights.value, 1, 2), b.dtype).transposed((0, 2, 1))
            code, depth = product.matmul(a, b), x.shape[2]
        else:
            convolve = product.depthwise if _op(node) == "DEPTHWISE_CONV2D" else product.convolution
            code, depth = convolve(*map(self._dense, node.inputs)), weights.size // node.shape[-1]
        self.program.add(node.origin, code, node.size * depth)
        self.terms |= dict.fromkeys(chain, product.target)

    def _other(self, node: api.Node, target: View) -> Code:
        op, x, attrs, helium = _op(node), node.inputs[0], node.attrs, self.helium
        match op:
            case "CONCAT":
                code, start, axis = Code(), 0, attrs["axis"]
                for part in node.inputs:
                    code += loops.store(target.narrowed(axis, start, part.shape[axis]), self._term(part), helium)
                    start += part.shape[axis]
                return code
            case "PAD":
                return self._pad(node, target)
            case "TILE":
                view = self._view(x)
                shape = tuple(size for pair in zip(attrs["multiples"], x.shape, strict=True) for size in pair)
                repeated = replace(view, shape=shape, strides=tuple(s for stride in view.strides for s in (0, stride)))
                return loops.store(View.of(target.array, node.dtype, shape), repeated, helium)
            case "AVG_POOL2D" | "MAX_POOL2D":
                return windows.pool(node, self._dense(x), target, helium)
            case "RESIZE":
                return windows.resize(node, self._dense(x), target, helium)
            case "ARGMAX":
                axis = attrs["axis"]
                sizes = f"{math.prod(x.shape[:axis])}, {x.shape[axis]}, {math.prod(x.shape[axis + 1 :])}"
                call = f"armpipe_argmax_{windows.SUFFIXES[x.dtype]}({self._dense(x)}, {sizes}, {target});"
                return Code(call, scalar(7 * x.size + 12 * node.size))
            case "GATHER" | "SCATTER":
                return self._lookup(node, target)
        return self._reduction(node, target)

    def _pad(self, node: api.Node, target: View) -> Code:
        code, value = Code(), literal(node.attrs["value"], node.dtype)
        for axis, (before, after) in enumerate(node.attrs["padding"]):
            kept = node.inputs[0].shape[axis]
            sides = target.narrowed(axis, 0, before), target.narrowed(axis, before + kept, after)
            code = sum((loops.store(side, value, self.helium) for side in sides if side.shape[axis]), code)
            target = target.narrowed(axis, before, kept)
        return code + loops.store(target, self._term(node.inputs[0]), self.helium)

    def _lookup(self, node: api.Node, target: View) -> Code:
        values, indices, *updates = map(self._dense, node.inputs)
        (batches, rows, width), count = values.shape, indices.shape[1]
        size = width * node.dtype.numpy.itemsize
        code = loops.store(target, values, self.helium) if updates else Code()
        arrays = f"{updates[0] if updates else values}, {indices}, {target}"
        call = f"armpipe_{_op(node).lower()}({arrays}, {batches}, {rows}, {count}, {size})"
        work = (scalar(8) + loops.copying(size, self.helium)) * (batches * count)
        return code + Code(f"if (!{call}) return BAD_INDEX;", work)

    def _reduction(self, node: api.Node, target: View) -> Code:
        code, term, shape, axes = Code(), self._term(node.inputs[0]), node.inputs[0].shape, node.attrs["axes"]
        for axis in axes:
            smaller = (*shape[:axis], 1, *shape[axis + 1 :])
            result = target if axis == axes[-1] else self.program.buffer(node.dtype, smaller)
            code += loops.reduce(_op(node), result, term, shape, axis, self.helium)
            term, shape = result, smaller
        return code

"""Working out a model's guard from its PyTorch graph."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import product
from typing import Any

import numpy as np
import torch

from ..ir.dtypes import Array, DType
from ..ir.graph import PICK, Graph, Node, Shape, computed_from, runs_on_cpu, walk
from ..ir.guards import CHECKS, Term, strided
from ..tosa.evaluate import to_numpy, to_torch
from . import calls

WITHIN = "within"  # An attribute of a call: the range that its first operand, an index, must lie in.

_MOST_WORK = 1 << 16  # For one element. Beyond it, arithmetic is followed no further.
_MOVES = """
    alias as_strided broadcast_to cat chunk clone concat contiguous copy detach diagonal expand expand_as flatten flip
    gather index index_select lift_fresh movedim narrow permute repeat repeat_interleave reshape reshape_as roll select
    select_scatter slice slice_scatter split split_with_sizes squeeze stack t tile transpose unbind unflatten unfold
    unsqueeze view view_as _unsafe_view hstack vstack mT numpy_T ravel swapaxes swapdims tensor_split
""".split()  # noqa: SIM905
_MOVED = ("x", "tensors", "src")  # The arguments whose elements they move.
_ALONG_AN_AXIS = ("gather", "index_add", "index_copy", "index_reduce", "index_select", "scatter", "scatter_add")
Bounds = tuple[int, int]


class _Unknown(Exception):
    """A value depends on real numbers, or on an operator that a guard cannot repeat."""


def guard_of(graph: Graph, names: Sequence[str]) -> list[Term]:
    """`names` are those of the graph's inputs."""
    sources = {node: name for node, name in zip(graph.inputs, names, strict=True) if not node.dtype.is_float}
    if not sources:
        return []
    nodes = graph.nodes()
    reached, terms = computed_from(sources, nodes), _Terms(sources, computed_from(graph.inputs, nodes))
    for node in (node for node in nodes if node in reached and runs_on_cpu(node) and node.op != PICK):
        for index, low, high in _indices(node):
            if index in reached and (term := terms.known(index)) is not None:
                terms.require("index", term, (low, high), f"for the index of {node.origin}")
        if node.dtype is DType.INT64 and _name(node) not in _MOVES:
            terms.known(node)  # Which checks it.
    return terms.needed()


def _name(node: Node) -> str:
    return node.op.split(".")[1].removesuffix("_copy") if node.op != "aten.index_copy.default" else "index_copy"


def _arguments(node: Node) -> calls.Arguments:
    arguments: calls.Arguments = calls.convert(
        node.attrs["arguments"], calls.Placeholder, lambda at: node.inputs[at.index]
    )
    return arguments


def _indices(node: Node) -> Iterator[tuple[Node, int, int]]:
    """Each tensor of indices that a call takes, with the least and the greatest that PyTorch accepts."""
    name, given = _name(node), _arguments(node)
    if WITHIN in node.attrs:
        yield node.inputs[0], node.attrs[WITHIN][0], node.attrs[WITHIN][1]
    elif name.lstrip("_") in ("embedding", "embedding_bag", "embedding_bag_forward_only"):
        yield given["indices"], 0, given["weight"].shape[0] - 1
    elif name == "one_hot":
        yield given["x"], 0, node.shape[-1] - 1
    elif name in ("max_unpool2d", "max_unpool3d"):
        yield given["indices"], 0, math.prod(given["output_size"]) - 1
    elif name in (*_ALONG_AN_AXIS, "scatter_reduce", "index_fill", "take", "put", "take_along_dim"):
        size = given["x"].size if given.get("dim") is None else (given["x"].shape or (1,))[given["dim"]]
        wraps = name not in (*_ALONG_AN_AXIS, "scatter_reduce")
        yield given.get("index") or given["indices"], -size * wraps, size - 1
    elif name.removeprefix("_unsafe_") in ("index", "index_put"):
        axis = 0
        for index in given["indices"]:
            is_mask = bool(index) and index.dtype in (DType.BOOL, DType.UINT8)
            if index and not is_mask:
                yield index, -given["x"].shape[axis], given["x"].shape[axis] - 1
            axis += index.rank if is_mask else 1


def _limits(dtype: DType) -> Bounds:
    low, high = (0, 1) if dtype is DType.BOOL else (DType.INT32 if dtype is DType.INT64 else dtype).limits
    return int(low), int(high)


class _Terms:
    """Terms by their places, each with bounds on its values. A check that the bounds settle is left out."""

    def __init__(self, sources: dict[Node, str], computed: set[Node]) -> None:
        self._sources, self._computed = sources, computed
        self._terms: list[Term] = []
        self._places: dict[Term, int] = {}
        self._bounds: list[Bounds] = []
        self._work: list[int] = []
        self._of: dict[Node, int | None] = {}
        self._constants: dict[Node, Any] = {}

    def needed(self) -> list[Term]:
        """The checks, and what they read."""
        kept = {at for at, term in enumerate(self._terms) if term.op in CHECKS}
        for at in reversed(range(len(self._terms))):
            kept.update(self._terms[at].operands if at in kept else ())
        places = {old: new for new, old in enumerate(sorted(kept))}
        return [replace(self._terms[at], operands=tuple(places[x] for x in self._terms[at].operands)) for at in places]

    def known(self, node: Node) -> int | None:
        try:
            return self._term(node)
        except _Unknown:
            return None

    def require(self, kind: str, at: int, ends: Bounds, why: str) -> None:
        """A sum or a product with a number is checked through its other operand, and so at best as an input's range."""
        (low, high), term = ends, self._terms[at]
        if low <= self._bounds[at][0] and self._bounds[at][1] <= high:
            return None
        low, high = self._bounds[at] = max(low, self._bounds[at][0]), min(high, self._bounds[at][1])
        if term.op in ("add", "mul") and (other := self._terms[term.operands[1]]).op == "const":
            x, least, most = term.operands[0], min(other.data), max(other.data)
            if term.op == "add" and (least == most or self._terms[x].size == 1):
                return self.require(kind, x, (low - least, high - most), why)
            if term.op == "mul" and least == most != 0:
                low, high = (low, high) if least > 0 else (-high, -low)
                return self.require(kind, x, (-(-low // abs(least)), high // abs(least)), why)
        what = term.text if term.op == "input" else "a value that follows from the integer inputs or the state"
        self._add(Term(kind, term.size, (at,), (low, high), f"{why}, {what}"), (0, 0))
        return None

    def _add(self, term: Term, bounds: Bounds) -> int:
        if term not in self._places:
            if (work := term.work(self._work)) > _MOST_WORK:
                raise _Unknown
            self._places[term] = len(self._terms)
            self._terms.append(term)
            self._bounds.append(bounds)
            self._work.append(work)
        return self._places[term]

    def _term(self, node: Node) -> int:
        for each in walk([node], self._of.keys() | self._sources.keys()) if node not in self._of else ():
            self._of[each] = None
            if each in self._computed and not each.dtype.is_float and each.size and "results" not in each.attrs:
                try:
                    self._of[each] = self._call(each)
                except _Unknown:
                    continue
        if node in self._sources:
            return self._add(Term("input", node.size, text=self._sources[node]), _limits(node.dtype))
        if node not in self._computed and not node.dtype.is_float and node.size:
            return self._const(to_numpy(self._constant(node)))
        if (at := self._of[node]) is None:
            raise _Unknown
        return at

    def _constant(self, node: Node) -> Any:
        if node in self._computed:
            raise _Unknown
        for each in walk([node], self._constants):
            operands = [self._constants[x] for x in each.inputs]
            self._constants[each] = to_torch(each.value) if each.is_constant else calls.run(each, operands)
        return self._constants[node]

    def _const(self, values: Any) -> int:
        row = np.asarray(values, np.int64).ravel()
        low, high = int(row.min()), int(row.max())
        if max(-low, high) > 1 << 32:  # A product could pass 64 bits. Lowering refuses such a number.
            raise _Unknown
        return self._add(Term("const", row.size, data=tuple(row.tolist())), (low, high))

    def _moved(self, operands: Sequence[int], places: Array) -> int:
        """The elements at these places, of the operands in a row."""
        terms, flat = [self._terms[at] for at in operands], places.ravel()
        if all(term.op == "const" for term in terms):
            return self._const(np.concatenate([term.data for term in terms])[flat])
        bounds = min(self._bounds[at][0] for at in operands), max(self._bounds[at][1] for at in operands)
        if len(terms) == 1 and np.array_equal(flat, np.arange(terms[0].size)):
            return operands[0]
        view = [int(flat[0])]
        for axis, length in enumerate(places.shape):
            view += [length, int(places.take(1, axis).flat[0] - flat[0])] if length > 1 else []
        if len(terms) == 1 and np.array_equal(strided(view), flat):
            return self._add(Term("stride", flat.size, tuple(operands), tuple(view)), bounds)
        return self._add(Term("pick", flat.size, tuple(operands), tuple(flat.tolist())), bounds)

    def _operand(self, value: Any, shape: Shape, layout: Shape | None = None) -> int:
        """An argument, broadcast to a shape from its own or from `layout`."""
        if not isinstance(value, Node):
            if value != int(value):
                raise _Unknown
            return self._const(value)
        at, places = self._term(value), np.arange(value.size).reshape(layout or value.shape)
        return at if value.size == 1 else self._moved([at], np.broadcast_to(places, shape))

    def _each(self, op: str, *operands: int) -> int:
        if op in ("add", "mul") and self._terms[operands[0]].op == "const":
            operands = operands[::-1]
        if op == "sub" and self._terms[operands[1]].op == "const":
            return self._each("add", operands[0], self._const(np.negative(self._terms[operands[1]].data)))
        if op == "floordiv" and self._bounds[operands[1]][0] <= 0 <= self._bounds[operands[1]][1]:
            zeros = self._each("equal", operands[1], self._const(0))
            self.require("overflow", zeros, (0, 0), "for an integer division, the count of divisors that are zero")
        bounds = _bounds(op, *(self._bounds[at] for at in operands))
        return self._add(Term(op, max(self._terms[at].size for at in operands), operands), bounds)

    def _over(self, op: str, at: int, count: int) -> int:
        low, high = self._bounds[at]
        bounds = (low, high) if op == "amax" else (min(low, low * count), max(high, high * count))
        return self._add(Term(op, self._terms[at].size // (1 if op == "cumsum" else count), (at,), (count,)), bounds)

    def _held(self, at: int, node: Node) -> int:
        """As a tensor of the node's type has it. Only int64 must not wrap, since PyTorch's would not."""
        (low, high), (least, most) = _limits(node.dtype), self._bounds[at]
        if node.dtype is DType.INT64:
            self.require("overflow", at, (low, high), f"for {node.origin} to stay within int32")
        elif node.dtype is DType.BOOL and not low <= least <= most <= high:
            at = self._not(self._each("equal", at, self._const(0)))
        elif not low <= least <= most <= high:
            wrapped = self._remainder(self._each("sub", at, self._const(low)), self._const(high - low + 1))
            at = self._each("add", wrapped, self._const(low))
        return at

    def _not(self, at: int) -> int:
        return self._each("equal", at, self._const(0))

    def _remainder(self, x: int, y: int) -> int:
        at = self._each("sub", x, self._each("mul", self._each("floordiv", x, y), y))
        self._bounds[at] = min(self._bounds[y][0] + 1, 0), max(self._bounds[y][1] - 1, 0)
        return at

    def _truncated(self, x: int, y: int) -> int:
        down, minus = self._each("floordiv", x, y), self._const(-1)
        up = self._each("mul", self._each("floordiv", self._each("mul", x, minus), y), minus)
        return self._each("select", self._each("less", down, self._const(0)), up, down)

    def _call(self, node: Node) -> int:
        call = node.inputs[0] if node.op == PICK else node
        if not runs_on_cpu(call):
            raise _Unknown
        if _name(call) in _MOVES:
            return self._move(call, node)
        if node.op == PICK and (node.attrs["index"] or _name(call) not in ("max", "min")):
            raise _Unknown
        at = self._arithmetic(node, _name(call).strip("_"), _arguments(call))
        at = at if self._terms[at].size == node.size else self._moved([at], np.zeros(node.shape, np.int64))
        return self._held(at, node)

    def _move(self, call: Node, node: Node) -> int:
        """The operator itself shows where elements go, when it is given their numbers."""
        slots: list[calls.Placeholder] = []
        moved = [key for key in _MOVED if key in call.attrs["arguments"]]
        arguments = dict(call.attrs["arguments"])
        for key in moved:
            arguments[key] = calls.convert(
                arguments[key],
                calls.Placeholder,
                lambda slot: slots.append(slot) or replace(slot, dtype=DType.INT64),  # type: ignore[func-returns-value]
            )
        sources, count, operands = [], 0, []
        for index, x in enumerate(call.inputs):
            if x.size and any(slot.index == index for slot in slots):
                sources.append(self._term(x))
                operands.append(torch.arange(count, count := count + x.size).reshape(x.shape))
            else:
                operands.append(
                    torch.empty(x.shape) if _name(call).endswith("_as") or not x.size else self._constant(x)
                )
        result = calls.run_call(call.op, arguments, operands, call.origin)
        return self._held(
            self._moved(sources, (result[node.attrs["index"]] if node is not call else result).numpy()), node
        )

    def _arithmetic(self, node: Node, name: str, given: calls.Arguments) -> int:
        each, const = self._each, self._const

        def get(key: str) -> int:
            return self._operand(given[key], node.shape)

        def scaled(key: str) -> int:
            return get(key) if given["alpha"] == 1 else each("mul", get(key), get("alpha"))

        match name if name != "div" else given.get("rounding_mode"):
            case "to" | "type_as":
                return get("x")
            case "add" | "sub":
                return each(name, get("x"), scaled("other"))
            case "rsub":
                return each("add", each("mul", scaled("x"), const(-1)), get("other"))
            case "mul":
                return each("mul", get("x"), get("other"))
            case "logical_and" | "bitwise_and" | "and" | "logical_or" | "bitwise_or" | "or" if node.dtype is DType.BOOL:
                return self._not(
                    each("max" if name.endswith("and") else "min", *map(self._not, map(get, ("x", "other"))))
                )
            case "logical_not" | "bitwise_not" if node.dtype is DType.BOOL:
                return self._not(get("x"))
            case "bitwise_and" | "and" if isinstance(mask := given["other"], int) and mask >= 0 == mask & mask + 1:
                return self._remainder(get("x"), const(mask + 1))
            case "neg":
                return each("mul", get("x"), const(-1))
            case "abs":
                return each("max", get("x"), each("mul", get("x"), const(-1)))
            case "square" | "pow" if isinstance(power := given.get("exponent", 2), int) and 0 < power < 32:
                return reduce(lambda at, x: self._held(each("mul", at, x), node), [get("x")] * power)
            case "lshift" | "bitwise_left_shift" | "rshift" | "bitwise_right_shift" if given["other"] in range(32):
                return each(
                    "mul" if name.startswith(("l", "bitwise_l")) else "floordiv", get("x"), const(1 << given["other"])
                )
            case "floor" | "floor_divide" | "floordiv" if "other" in given:
                return each("floordiv", get("x"), get("other"))
            case "trunc" if "other" in given:
                return self._truncated(get("x"), get("other"))
            case "remainder":
                return self._remainder(get("x"), get("other"))
            case "fmod":
                return each("sub", get("x"), each("mul", self._truncated(get("x"), get("other")), get("other")))
            case "minimum" | "maximum" | "min" | "max" if "other" in given:
                return each(name[:3], get("x"), get("other"))
            case "clamp" | "clamp_min" | "clamp_max" | "clip" | "relu":
                at = each("max", get("x"), const(0)) if name == "relu" else get("x")
                at = at if given.get("min") is None else each("max", at, get("min"))
                return at if given.get("max") is None else each("min", at, get("max"))
            case "lt" | "gt" | "ge" | "le" | "eq" | "ne":
                pair = [get("x"), get("other")][:: -1 if name in ("gt", "le") else 1]
                at = each("equal" if name in ("eq", "ne") else "less", *pair)
                return self._not(at) if name in ("ge", "le", "ne") else at
            case "where" if "other" in given:
                return each("select", get("condition"), get("x"), get("other"))
            case "masked_fill":
                return each("select", get("mask"), get("value"), get("x"))
            case "sum" | "prod" | "cumsum" | "amax" | "amin" | "max" | "min":
                return self._reduction(name, given["x"], given.get("dim"), node)
            case "matmul" | "mm" | "bmm" | "mv" | "dot":
                return self._product(*node.inputs)
        raise _Unknown

    def _reduction(self, name: str, x: Node, dim: Any, node: Node) -> int:
        places = np.arange(x.size).reshape(x.shape or 1)
        axes = list(range(places.ndim)) if dim in (None, []) else np.atleast_1d(dim).tolist()
        places = np.moveaxis(places, axes, range(-len(axes), 0))
        at, count = self._moved([self._term(x)], places), math.prod(places.shape[-len(axes) :])
        if name == "prod":
            factors = (self._moved([at], np.arange(first, x.size, count)) for first in range(count))
            return reduce(lambda total, factor: self._held(self._each("mul", total, factor), node), factors)
        if name == "cumsum":
            return self._moved([self._over(name, at, count)], np.argsort(places.ravel()).reshape(x.shape))
        if name.endswith("min"):
            return self._each("mul", self._over("amax", self._each("mul", at, self._const(-1)), count), self._const(-1))
        return self._over("sum" if name == "sum" else "amax", at, count)

    def _product(self, x: Node, y: Node) -> int:
        left = np.atleast_2d(np.arange(x.size).reshape(x.shape))[..., None, :]
        right = np.arange(y.size).reshape(y.shape if y.rank > 1 else (-1, 1)).swapaxes(-1, -2)[..., None, :, :]
        rows = [
            self._moved([self._term(z)], at) for z, at in zip((x, y), np.broadcast_arrays(left, right), strict=True)
        ]
        products = self._each("mul", *rows)
        self.require("overflow", products, _limits(DType.INT32), "for a product of matrices to stay within int32")
        return self._over("sum", products, left.shape[-1])


def _bounds(op: str, *operands: Bounds) -> Bounds:
    x, y = operands[-2:]
    match op:
        case "less" | "equal":
            return 0, 1
        case "select":
            return min(x[0], y[0]), max(x[1], y[1])
        case "floordiv" if y[0] <= 0 <= y[1]:
            return -max(map(abs, x)), max(map(abs, x))
    function: Any = {"min": min, "max": max}.get(op) or getattr(int, f"__{op}__")
    corners = [function(*pair) for pair in product(x, y)]
    return min(corners), max(corners)

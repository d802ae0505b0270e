"""The forms that Vela 5.2.0 compiles to a wrong stream, and where a fence keeps it from each.

A rule looks at one node, and gives the edges to fence. Names in comments are functions in Vela's source.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from armpipe import api

from ..hardware import EVERY_NPU, LONGEST_AXIS, LONGEST_CHAIN, LONGEST_DILATION, LONGEST_STRIDE, SMALL_NPUS
from .biases import with_own_biases
from .fences import Edge, can_fence, fence, with_fences

RESHAPE, RESCALE, SLICE = "tosa.RESHAPE", "tosa.RESCALE", "tosa.SLICE"
CONVOLUTIONS = ("tosa.CONV2D", "tosa.DEPTHWISE_CONV2D")
POOLS = ("tosa.AVG_POOL2D", "tosa.MAX_POOL2D")
EXTREMES = ("tosa.REDUCE_MAX", "tosa.REDUCE_MIN", "tosa.REDUCE_ALL", "tosa.REDUCE_ANY")
JOINS = ("tosa.CONCAT", "tosa.PAD")  # Vela has their operands' producers write straight into the result.

Users = dict[api.Node, list[api.Node]]
OUTPUT = api.Node("prim.OUTPUTS", (), (), api.DType.BOOL)  # Among the users of each of the graph's outputs.
_UNCHAINED = (
    OUTPUT.op,
    *CONVOLUTIONS,
    *POOLS,
    *EXTREMES,
    *JOINS,
    SLICE,
    "tosa.MATMUL",
    "tosa.REDUCE_SUM",
    "tosa.GATHER",
)


def _sliced(x: api.Node, reader: api.Node) -> Iterator[Edge]:
    """The edge after a slice, if Vela would have the reader take its part of the whole tensor."""
    while x.op == RESHAPE or (x.op == RESCALE and x.dtype.bits > x.inputs[0].dtype.bits):
        if x.op == RESHAPE and _without_leading_ones(x) != _without_leading_ones(x.inputs[0]):
            return
        x, reader = x.inputs[0], x
    if x.op == SLICE:
        yield x, reader


def _without_leading_ones(x: api.Node) -> tuple[int, ...]:
    return x.shape[next((axis for axis, size in enumerate(x.shape) if size > 1), x.rank) :]


def _joined(x: api.Node, users: Users) -> Iterator[Edge]:
    """The edge before a join, if Vela would have x's operation write its part of the result."""
    while len(users[x]) == 1:
        (reader,) = users[x]
        if reader.op in JOINS:
            yield x, reader
        if reader.op not in (RESHAPE, RESCALE):
            return
        x = reader


def _unshaped(x: api.Node, reader: api.Node) -> Edge:
    """The edge behind any reshapes, which Vela removes."""
    return _unshaped(x.inputs[0], x) if x.op == RESHAPE else (x, reader)


def sliced_product(matmul: api.Node, users: Users) -> Iterator[Edge]:
    """InsertMatMulCommand reads the whole of the first operand."""
    return _sliced(matmul.inputs[0], matmul)


def joined_product(matmul: api.Node, users: Users) -> Iterator[Edge]:
    """InsertMatMulCommand writes from the start of the whole result."""
    return ((x, join) for x, join in _joined(matmul, users) if x.dtype is not api.DType.INT16)


def sliced_copy(matmul: api.Node, users: Users) -> Iterator[Edge]:
    """A transpose of the second operand cancels against Vela's own, and the copy that is left ignores a slice."""
    y, _ = _unshaped(matmul.inputs[1], matmul)
    return _sliced(y.inputs[0], y) if y.op == "tosa.TRANSPOSE" else iter(())


def sliced_window(node: api.Node, users: Users) -> Iterator[Edge]:
    """Where Vela splits an operation it keeps the padding as a negative offset, unless a slice has set one."""
    x, (top, _, left, _) = node.inputs[0], node.attrs["pad"]
    is_split = (
        x.shape[0] > 1
        or max(node.attrs["stride"]) > LONGEST_STRIDE
        or max(node.attrs.get("dilation", (1,))) > LONGEST_DILATION
        or max(*x.shape, *node.shape) > LONGEST_AXIS
        or (node.op == "tosa.DEPTHWISE_CONV2D" and node.shape[3] > x.shape[3])
    )
    return _sliced(x, node) if is_split and (top or left) else iter(())


def reshaped_reduction(node: api.Node, users: Users) -> Iterator[Edge]:
    """Vela reads a reduction's input as three axes. If the tensor's other users have as many channels as that,
    UpdateSchedulerTensor chooses bricks, but allocates them for the shape that RemoveReshape has stored."""
    x = node.inputs[0]
    channels, (source, reader) = math.prod(x.shape[_axis(node) + 1 :]), _unshaped(x, node)
    shapes = [source, *(user for user in users[source] if user.op == RESHAPE)]
    if channels != x.shape[-1] and any(each.shape[-1:] == (channels,) for each in shapes):
        yield from ((source, reader), (x, node))


def _axis(reduction: api.Node) -> int:
    return int(reduction.attrs["axes"][0] if "axes" in reduction.attrs else reduction.attrs["axis"])


def slice_in_another_rank(reshape: api.Node, users: Users) -> Iterator[Edge]:
    """MoveSplitSliceToConsumer keeps the slice's rank, so a reader that Vela splits by batch finds the wrong axis."""
    (x,) = reshape.inputs
    if (math.prod(reshape.shape[:-3]) > 1 or reshape.rank > 4) and reshape.rank != x.rank:
        yield from _sliced(reshape, reshape)


def broadcast_slice(node: api.Node, users: Users) -> Iterator[Edge]:
    """A slice that is broadcast is read wrongly by an operator that is chained to the one before it."""
    for x, other in (node.inputs, node.inputs[::-1]):
        if (x.size < node.size or x.size == 1) and not other.is_constant:
            yield from _sliced(x, node)


def reshaped_port(reshape: api.Node, users: Users) -> Iterator[Edge]:
    """CanonicaliseReshapeTransposePattern moves a reshape past its transpose, and drops it though it is an output."""

    def is_transposed(user: api.Node) -> bool:
        return user.op == "tosa.TRANSPOSE" or (user.op == RESHAPE and any(map(is_transposed, users[user])))

    if OUTPUT in users[reshape]:
        yield from ((reshape, user) for user in filter(is_transposed, users[reshape]))
        (x,) = reshape.inputs  # Its other readers are given the output in its place.
        yield from ((x, reshape) for user in users[x] if user is not reshape and is_transposed(user))


def padding_with_code_zero(conv: api.Node, users: Users) -> Iterator[Edge]:
    """ReplacePadByExplicitPadding takes code 0 for a real zero, and drops the convolution's zero point."""
    x, reader = _unshaped(conv.inputs[0], conv)
    if x.op == "tosa.PAD" and x.attrs["value"] == 0 and conv.attrs.get("input_zp") and not any(conv.attrs["pad"]):
        yield x, reader


def widened_extreme(rescale: api.Node, users: Users) -> Iterator[Edge]:
    """FuseRescale clips a widened result to the range that it had before, though it has been scaled."""
    x, _ = _unshaped(rescale.inputs[0], rescale)
    is_merged_onwards = rescale.dtype.bits == 32 and all(len(user.inputs) == 2 for user in users[rescale])
    if x.dtype.bits >= rescale.dtype.bits or len(users[x]) > 1 or rescale.attrs.get("input_zp") or is_merged_onwards:
        return
    maker = x.inputs[0] if x.op == RESCALE else x
    if maker.op in ("tosa.MAX_POOL2D", "tosa.MAXIMUM", "tosa.MINIMUM", *EXTREMES):
        yield rescale.inputs[0], rescale


def reshaped_choice(select: api.Node, users: Users) -> Iterator[Edge]:
    """RewriteSelect reads an operand in its stored shape, which any other reshape of that tensor replaces."""
    sources = [_unshaped(x, select)[0] for x in set(select.inputs)]
    for x in select.inputs:
        if x.op == RESHAPE and sources.count(_unshaped(x, select)[0]) > 1:
            yield x, select
        reader = select
        while True:
            yield from ((x, user) for user in users[x] if user.op == RESHAPE and user is not reader)
            if x.op != RESHAPE:
                break
            x, reader = x.inputs[0], x


def partial_rescale(rescale: api.Node, users: Users) -> Iterator[Edge]:
    """RewriteRescale makes a product of a rescale from or to 32 bits, and gives it its own slices for any others."""
    (x,) = rescale.inputs
    is_merged = x.op in CONVOLUTIONS or (
        x.op == "tosa.MATMUL" and rescale.dtype is api.DType.INT8 and len(users[x]) == 1
    )
    if x.dtype is api.DType.INT32 and not is_merged:
        yield from _sliced(x, rescale) if x.op != RESCALE else ()
        if (before := _unshaped(x, rescale))[0].op in (*JOINS, "tosa.TILE", "tosa.ARGMAX"):
            yield before
        yield from _joined(rescale, users)
        yield from ((rescale, user) for user in users[rescale] if user.op == SLICE)


def widened_copy(rescale: api.Node, users: Users) -> Iterator[Edge]:
    """A rescale to 32 bits goes wrong after a copy, unless Vela merges it into a reader of two like operands."""
    x, reader = _unshaped(rescale.inputs[0], rescale)
    if rescale.dtype is not api.DType.INT32 or x.op not in (*JOINS, SLICE, "tosa.TILE", "tosa.RESIZE"):
        return
    operands = [user.inputs for user in users[rescale]]
    if not all(
        len(two) == 2 and all(y.op == RESCALE and y.inputs[0].dtype is x.dtype for y in two) for two in operands
    ):
        yield x, reader


def rescale_in_parts(reshape: api.Node, users: Users) -> Iterator[Edge]:
    """A rescale that is an operation of its own goes wrong if it is reshaped and then read in several slices."""
    (x,), readers = reshape.inputs, users[reshape]
    is_own = x.op == RESCALE and x.inputs[0].dtype.bits <= 16
    is_cut = any(reader.op == SLICE and len(readers) + len(users[reader]) > 2 for reader in readers)
    if is_own and is_cut and _without_leading_ones(x) != _without_leading_ones(reshape):
        yield x, reshape


def rescale_between_joins(rescale: api.Node, users: Users) -> Iterator[Edge]:
    """A rescale is merged into the copies that make a join, and they then miss their place in the next one."""
    x, reader = _unshaped(rescale.inputs[0], rescale)
    if x.op in (*JOINS, "tosa.TILE") and any(_joined(rescale, users)):
        yield x, reader


def transposed_table(table: api.Node, users: Users) -> Iterator[Edge]:
    """A table that is merged into a transpose is loaded past the end of the smallest NPUs' memory."""
    x, reader = _unshaped(table.inputs[0], table)
    if x.op == "tosa.TRANSPOSE":
        yield x, reader


def rescale_in_two_shapes(x: api.Node, users: Users) -> Iterator[Edge]:
    """MakeSinglePathRescale copies a rescale for each reader, and writes each copy in the shape that is read."""
    reshapes = [user for wide in users[x] if wide.op == RESCALE for user in users[wide] if user.op == RESHAPE]
    is_shared = x.inputs[0].dtype.bits <= 16 and len(users[x]) > 1
    if is_shared and any(_without_leading_ones(each) != _without_leading_ones(x) for each in reshapes):
        yield from ((x, user) for user in users[x])


def partial_reduction(node: api.Node, users: Users) -> Iterator[Edge]:
    """DecomposeReduce clears the slices at both ends when it reshapes. The rewrites of sums, extremes and
    ARGMAX set slices of their own."""
    x, axis = node.inputs[0], _axis(node)
    native_axes = {"tosa.REDUCE_SUM": (x.rank - 1,), "tosa.ARGMAX": ()}.get(node.op, (x.rank - 3, x.rank - 2))
    yield from _sliced(x, node)
    if axis not in native_axes or node.op in EXTREMES or math.prod(x.shape[:-3]) > 1:
        yield from _joined(node, users)


@dataclass(frozen=True)
class FaultRule:
    ops: tuple[str, ...]
    edges: Callable[[api.Node, Users], Iterator[Edge]]
    targets: tuple[str, ...]
    most_macs: float = math.inf


RULES = [
    FaultRule(("tosa.MATMUL",), sliced_product, SMALL_NPUS),
    FaultRule(("tosa.MATMUL",), joined_product, SMALL_NPUS),
    FaultRule(("tosa.MATMUL",), sliced_copy, SMALL_NPUS),
    FaultRule((*CONVOLUTIONS, *POOLS), sliced_window, EVERY_NPU),
    FaultRule((*EXTREMES, "tosa.ARGMAX"), reshaped_reduction, EVERY_NPU),
    FaultRule(CONVOLUTIONS, padding_with_code_zero, EVERY_NPU),
    FaultRule((RESCALE,), widened_extreme, (api.U85,)),
    FaultRule(("tosa.SELECT",), reshaped_choice, (api.U85,)),
    FaultRule((RESCALE,), partial_rescale, SMALL_NPUS),
    FaultRule((RESCALE,), widened_copy, SMALL_NPUS),
    FaultRule((*EXTREMES, "tosa.REDUCE_SUM", "tosa.ARGMAX"), partial_reduction, EVERY_NPU),
    FaultRule((RESHAPE,), slice_in_another_rank, EVERY_NPU),
    FaultRule(("tosa.MUL", "tosa.ADD", "tosa.SUB", "tosa.MAXIMUM", "tosa.MINIMUM"), broadcast_slice, (api.U85,)),
    FaultRule((RESHAPE,), rescale_in_parts, EVERY_NPU),
    FaultRule((RESCALE,), rescale_in_two_shapes, EVERY_NPU),
    FaultRule((RESHAPE,), reshaped_port, EVERY_NPU),
    FaultRule((RESCALE,), rescale_between_joins, EVERY_NPU),
    FaultRule(("tosa.TABLE",), transposed_table, (api.U55,), most_macs=64),
]


def chained_tables(graph: api.Graph, users: Users) -> bool:
    """InsertLUTDMACommands loads all tables of a chain before it starts, and an int16 table fills the table memory."""
    for table in (node for node in graph.nodes() if node.op == "tosa.TABLE"):
        node, operations = table, 0
        while len(users[node]) == 1 and operations < LONGEST_CHAIN and (node := users[node][0]).op not in _UNCHAINED:
            is_wide = api.DType.INT32 in (table.dtype, node.dtype)
            if node.op == "tosa.TABLE" and operations and is_wide and node.attrs["table"] != table.attrs["table"]:
                return True
            operations += node.op not in (RESCALE, RESHAPE, "tosa.CLAMP", "tosa.TABLE")
    return False


def with_own_truths(graph: api.Graph) -> api.Graph:
    """A U85 holds truth as -1. An output is turned into 1, and if it is a reshape, its other readers get that too."""
    truths = [x for x in graph.outputs if x.dtype is api.DType.BOOL and x.op == RESHAPE]
    if not truths:
        return graph
    users = graph.users()
    shared = {x for x in truths if users[x]}
    return api.Graph(graph.inputs, [fence(x) if x in shared else x for x in graph.outputs]) if shared else graph


def with_own_transposes(graph: api.Graph) -> api.Graph:
    """Where ports have regions of their own, a U85 gives the second output of one transpose no address."""

    def copy(x: api.Node) -> api.Node:
        return replace(x, inputs=(copy(x.inputs[0]),)) if x.op == RESHAPE else replace(x)

    sources = [_unshaped(x, OUTPUT)[0] for x in graph.outputs]
    is_second = [x.op == "tosa.TRANSPOSE" and x in sources[:at] for at, x in enumerate(sources)]
    return api.Graph(graph.inputs, [copy(x) if again else x for x, again in zip(graph.outputs, is_second, strict=True)])


def without_faults(graph: api.Graph, target: api.Target) -> tuple[api.Graph, tuple[str, ...]]:
    """The graph with its fences, and the flags that Vela needs for it. No rewrite may follow."""
    graph = with_own_biases(with_own_transposes(with_own_truths(graph)))
    users, rules = (
        graph.users(),
        [rule for rule in RULES if target.matches(rule.targets) and target.macs <= rule.most_macs],
    )
    for node in graph.outputs:
        users[node].append(OUTPUT)
    edges = {
        edge for node in graph.nodes() for rule in rules if node.op in rule.ops for edge in rule.edges(node, users)
    }
    edges = {edge for edge in edges if can_fence(edge[0])}
    flags = ("--disable-chaining",) if target.matches((api.U85,)) and chained_tables(graph, users) else ()
    return with_fences(graph, edges.__contains__) if edges else graph, flags

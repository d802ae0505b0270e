"""Assigning precisions: which tensors get 16 bits.

A layer's scheme decides for convolutions and products. Elementwise work is wide where 8 bits are known to fail:
around a function of a sum, as in a norm or a softmax, and where a plugin asks with `precise`. Width then spreads
back through the elementwise operators that feed it, up to the layers that can write 16 bits at no cost.
"""

from collections.abc import Container
from dataclasses import dataclass

from ...config.targets import Target
from ...ir.dtypes import DType
from ...ir.graph import Graph, Node, runs_on_cpu
from ...tosa.operators import Kind, kind_of
from ..config import Schemes
from .wide import WideRange, find_wide_range

INT8, INT16 = DType.INT8, DType.INT16

_TAKES_ANY_WIDTH = {"tosa.AVG_POOL2D", "tosa.REDUCE_SUM", "tosa.ARGMAX", "tosa.CAST"}


@dataclass
class Precisions:
    reads: dict[Node, DType]  # The type that a node wants its real operands in.
    holds: dict[Node, DType]  # The type that its own result is kept in.
    ports: dict[Node, DType]  # The type of each of the model's inputs and outputs.
    wide_range: WideRange


def real_operands(node: Node) -> list[Node]:
    return [operand for operand in node.inputs if operand.dtype.is_float and not operand.is_constant]


def assign_precisions(graph: Graph, schemes: Schemes, target: Target, slow: Container[Node] = ()) -> Precisions:
    nodes, users = graph.nodes(), graph.users()
    given_wide, wide_range = _pinned_to_16_bits(graph), find_wide_range(graph)

    def asked(node: Node) -> DType:
        if node.op == "prim.PIN":
            return INT8 if node.attrs["high"] - node.attrs["low"] < 256 else INT16
        if node.op == "tosa.MATMUL" and target.capabilities.matmul_bits == 8:
            return INT8
        if node in wide_range.filter_banks and "int16" in target.features:
            return INT16
        if node in slow and "int16" in target.features and not schemes.sets("activations", node.origin):
            return INT16
        return schemes(node.origin).activations if given_wide.isdisjoint(node.inputs) else INT16

    wide = _needing_precision(nodes, users, wide_range)
    ports: dict[Node, DType] = {}
    for section, ends in (("outputs", graph.outputs), ("inputs", graph.inputs)):
        for index, node in enumerate(ends):
            pins = [pin for pin in (node, *users[node]) if pin.op == "prim.PIN"]
            as_state = INT16 if node in wide else asked(node)  # State is as wide as the work that updates it.
            ports[node] = asked(pins[0]) if pins else schemes.port(section, index) or as_state
            if node in given_wide:
                ports[node] = INT16
    while True:
        precisions = Precisions({}, {}, ports, wide_range)
        for node in reversed(nodes):
            holds = _widest(*(precisions.reads[user] for user in users[node]), ports.get(node, INT8))
            if node.op == "prim.PIN":
                holds = reads = asked(node)
            elif node.op == "prim.PRECISE":
                holds = reads = INT16
            elif node.op == "tosa.AVG_POOL2D" and _unmoved(node.inputs[0]).op == "prim.PRECISE":
                reads = INT16
            elif _is_set_by_scheme(node):
                reads = asked(node)
            else:
                reads = _widest(asked(node), holds, INT16 if node in wide else INT8)
            precisions.reads[node], precisions.holds[node] = reads, holds
        precisions.holds |= {node: ports[node] for node in graph.inputs}
        # An operator that would have to narrow one operand does better to have the other written wide.
        mixed = {
            node
            for node in nodes
            if precisions.reads[node] is INT8 and kind_of(node) is Kind.ELEMENTWISE and not _is_set_by_scheme(node)
            if node.op != "prim.PIN" and any(precisions.holds[operand] is INT16 for operand in real_operands(node))
        }
        if mixed <= wide:
            return precisions
        wide |= mixed


def _pinned_to_16_bits(graph: Graph) -> set[Node]:
    """The tensors whose given scale is one of 16 bits, and those that differ from them only in arrangement."""
    nodes = graph.nodes()
    found = {node for node in nodes if node.op == "prim.PIN" and node.attrs["high"] - node.attrs["low"] >= 256}
    for node in reversed(nodes):
        if node in found and (node.op == "prim.PIN" or kind_of(node) is Kind.MOVEMENT):
            found.update(x for x in real_operands(node) if x in graph.inputs or kind_of(x) is Kind.MOVEMENT)
    for node in nodes:
        if (kind_of(node) is Kind.MOVEMENT or node.op == "tosa.PAD") and not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def _unmoved(node: Node) -> Node:
    while kind_of(node) is Kind.MOVEMENT:
        node = node.inputs[0]
    return node


def _widest(*types: DType) -> DType:
    return INT16 if INT16 in types else INT8


def _is_set_by_scheme(node: Node) -> bool:
    is_lookup = node.op == "tosa.GATHER" and node.inputs[0].is_constant
    is_layer = kind_of(node) is Kind.CONVOLUTION or node.op == "tosa.MATMUL" or node.op in _TAKES_ANY_WIDTH
    return is_layer or is_lookup or runs_on_cpu(node)


def _needing_precision(nodes: list[Node], users: dict[Node, list[Node]], wide_range: WideRange) -> set[Node]:
    sums: set[Node] = set()  # Sums, and what is computed from sums alone.
    delicate: set[Node] = set()  # Tensors that lose too much in 8 bits.
    wide = wide_range.tensors | wide_range.functions
    for node in nodes:
        operands = real_operands(node)
        if node.op == "tosa.REDUCE_SUM":
            sums.add(node)
        if _is_set_by_scheme(node) or node.op == "prim.PIN":
            continue
        if any(x in sums and x.size >= node.size for x in operands) or (operands and sums.issuperset(operands)):
            sums.add(node)
        is_unary = len(set(operands)) == 1
        if node.op == "prim.PRECISE" or (node.op == "prim.LOOKUP" and node in sums):
            delicate.add(node)
        elif not delicate.isdisjoint(operands):
            wide.add(node)
            if is_unary or node in sums:
                delicate.add(node)
        elif is_unary and node.op in ("tosa.ADD", "tosa.MUL") and operands[0] in wide and len(users[operands[0]]) == 1:
            wide.add(node)  # A norm's weight and bias: only the last result need be rounded to 8 bits.
    return wide | delicate

"""Whether an output holds a classifier's scores. Its last calls are told apart by the TOSA that they lower to."""

from enum import Enum, auto

from ...errors import ArmpipeError
from ...ir.graph import PICK, Graph, Node, runs_on_cpu
from ...passes.lower.editor import Editor
from ...passes.lower.visiting import lower
from ...passes.optimise.movement import is_pointwise

_KEEP_ROWS = ("tosa.RESHAPE", "tosa.SLICE", "tosa.CAST", "tosa.IDENTITY", "prim.PRECISE", "prim.BELOW_PEAK")
_SUMS = ("tosa.ADD", "tosa.SUB")


class Head(Enum):
    LOGITS = auto()  # From a linear layer, in the order that it gave them.
    PROBABILITIES = auto()  # From a softmax. Only a quantised target can tell.
    OTHER = auto()


def head_of(output: Node, editor: Editor) -> Head:
    """Of an output of the user's program."""
    call = output
    while output.dtype.is_float and (alone := _lowered(call, editor)):
        (last,), nodes = alone.outputs, alone.nodes()
        source, products = _source(last), list(filter(_is_product, nodes))
        if source in alone.inputs[:1]:
            call = next(x for x in call.inputs if not x.is_constant)
        elif products:
            biased = source.inputs if source.op in _SUMS else ()
            return Head.LOGITS if products[0] in (source, *map(_source, biased)) else Head.OTHER
        else:
            return Head.PROBABILITIES if any(node.op == "prim.BELOW_PEAK" for node in nodes) else Head.OTHER
    return Head.OTHER


def _lowered(call: Node, editor: Editor) -> Graph | None:
    if not runs_on_cpu(call) or call.op == PICK:
        return None
    operands = list(dict.fromkeys(x for x in call.inputs if not x.is_constant))
    try:
        graph, reasons = lower(Graph(operands, [call]), editor.target, editor.registry, {})
    except ArmpipeError:  # The compile will meet that too.
        return None
    return None if reasons else graph


def _source(node: Node) -> Node:
    while _keeps_order(node):
        node = node.inputs[0]
    return node


def _keeps_order(node: Node) -> bool:
    """Whether rows are only cut, scaled by a constant, or have one number added to each."""
    if node.op == "tosa.MUL":
        return (node.inputs[1].scalar or 0) > 0
    return node.op in _KEEP_ROWS or (node.op in _SUMS and node.inputs[1].shape[-1:] == (1,) != node.shape[-1:])


def _is_product(node: Node) -> bool:
    return node.op == "tosa.MATMUL" or is_pointwise(node)

"""Masks that hide nothing in the calibration data.

Unpadded samples give no range to what a mask adds to attention's logits, or to a sum over fewer positions, so a real
mask would be clipped away. Such a mask is therefore padded in every other sample.
"""

import re
from collections.abc import Sequence

import numpy as np

from ...frontend.guarding import guard_of
from ...frontend.program import Program
from ...ir.dtypes import Array, DType
from ...ir.graph import Graph, Node, runs_on_cpu
from ...ir.guards import first_violation
from ...passes.interpret import evaluate_arrays
from ...tosa.operators import Kind, kind_of
from ..sharing import only_selects
from .channels import MASKED

_FEWEST_SAMPLES = 8  # Fewer are repeated, so that each is seen whole as well.
_HIDDEN = 10 * MASKED  # What a mask that is added to logits holds for padding.
_NAME = re.compile(r"(^|_)(mask|padding)", re.IGNORECASE)


def with_masks_in_use(graph: Graph, samples: Sequence[Array], program: Program) -> list[Array]:
    """The samples to calibrate on. Each input that was changed is named among the program's notices."""
    hidden = {
        index: value
        for index, (node, column) in enumerate(zip(graph.inputs[: len(program.input_names)], samples, strict=False))
        if (value := _unseen_value(graph, node, column)) is not None and _is_allowed(program, samples, index, value)
    }
    columns = list(samples)
    if hidden and len(columns[0]) < _FEWEST_SAMPLES:
        columns = [np.repeat(column, _FEWEST_SAMPLES, 0) for column in columns]
    for index, value in hidden.items():
        columns[index] = _padded(columns[index], value)
        notice = (
            f"input {program.input_names[index]} is {samples[index].flat[0]} throughout the calibration data; it "
            "was taken for a mask, and calibrated with made-up padding too. Samples with real masks are better"
        )
        if graph.inputs[index].size > 1 and notice not in program.notices:  # One element is a switch, not padding.
            program.notices.append(notice)
    return columns


def _is_allowed(program: Program, samples: Sequence[Array], index: int, value: float) -> bool:
    """Ones that lead to an index are no mask if a zero puts that out of range."""
    names = [*program.input_names, *program.state]
    given = [*(column[0] for column in samples), *program.state.values()][: len(names)]
    given[index] = _padded(np.repeat(samples[index][:1], 2, 0), value)[1]
    return not first_violation(guard_of(program.graph, names), dict(zip(names, given, strict=True)))


def _unseen_value(graph: Graph, node: Node, column: Array) -> float | None:
    """What stands for padding, if the input is a mask that has one value throughout."""
    seen = column.flat[0]
    if seen not in (0, 1) or not all((sample == seen).all() for sample in column):
        return None
    own, nodes = {node}, graph.nodes()  # What is computed from this input alone, without weights.
    for other in nodes:
        is_plain = kind_of(other) is not Kind.CONVOLUTION and other.op not in ("tosa.GATHER", "tosa.MATMUL")
        is_plain = is_plain and not runs_on_cpu(other) and not other.is_constant
        if is_plain and all(x in own or x.is_constant for x in other.inputs):
            own.add(other)
    users = graph.users()
    if not any(x.dtype.is_float for x in nodes) or not users[node]:
        return None
    is_switch = any(x.dtype is DType.BOOL for x in own)
    is_scaled = any(c.is_constant and c.size and np.abs(c.value).max() >= -MASKED / 10 for x in own for c in x.inputs)
    meets_logits = _reaches_softmax(own, users)
    is_added = meets_logits and node.dtype.is_float and not seen and not is_switch and not is_scaled
    is_mask = node.dtype is DType.BOOL or meets_logits or _NAME.search(node.origin.name)
    if not is_mask and not (seen and node.dtype.is_integer and node.size > 1):
        return None
    value = _HIDDEN if is_added else 1 - float(seen)
    ends = [x for x in own if x in graph.outputs or not own.issuperset(users[x])]
    results = evaluate_arrays(Graph([node], ends), [_padded(np.repeat(column[:1], 2, 0), value)])
    # Joined with a causal mask, it hides something already.
    return None if all(x[0].min() <= x[1].min() and x[1].max() <= x[0].max() for x in results) else value


def _reaches_softmax(sources: set[Node], users: dict[Node, list[Node]]) -> bool:
    """Whether one of the sources is added to a softmax's logits, or chooses among them."""
    found, waiting = set(sources), list(sources)
    while waiting:
        for user in users[waiting.pop()]:
            if user.op == "prim.BELOW_PEAK":
                return True
            passes = user.op in ("tosa.ADD", "tosa.SUB") or (only_selects(user) and user.op != "tosa.GATHER")
            if passes and user not in found:
                found.add(user)
                waiting.append(user)
    return False


def _padded(column: Array, value: float) -> Array:
    """Every other sample ends in padding, from one position to all but one."""
    padded = np.array(column)
    length = next((size for size in column.shape[:0:-1] if size > 1), 1)
    rows = padded.reshape(len(column), -1, length)[1::2]
    for sample, kept in zip(rows, np.linspace(min(length - 1, 1), length - 1, len(rows)).astype(int), strict=True):
        sample[:, kept:] = value
    return padded

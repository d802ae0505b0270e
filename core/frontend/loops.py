"""PyTorch's loops, unrolled. An NPU cannot jump, so each needs a count that is known."""

from collections.abc import Callable, Sequence
from typing import Any

from ..config import limits
from ..errors import ArmpipeError
from ..ir.graph import CONST, PICK, Node, Origin, walk
from ..tosa.evaluate import to_numpy, to_torch
from . import calls
from .emitting import Emitter

Step = Callable[[Any, Sequence[Any], str], list[Any]]  # Imports a graph on some values, with a prefix for its names.


def scan(step: Step, origin: Origin, body: Any, first: list[Node], xs: list[Node], others: list[Any]) -> list[Node]:
    """The last carried values, and then each step's other results, stacked."""
    emit, carried, rows = Emitter(origin), list(first), []
    limits.CALLS.check(origin, xs[0].shape[0] * len(body.graph.nodes))
    for index in range(xs[0].shape[0]):
        given = [emit("select.int", x, 0, index) for x in xs]
        results = step(body, [*carried, *given, *others], f"{origin.name}.{index}.")
        carried = results[: len(first)]
        rows.append(results[len(first) :])
    return [*carried, *(emit("stack", list(column), 0) for column in zip(*rows, strict=True))]


def mapped(step: Step, origin: Origin, body: Any, xs: list[Node], others: list[Any]) -> list[Node]:
    return scan(step, origin, body, [], xs, others)


def while_loop(step: Step, origin: Origin, condition: Any, body: Any, first: list[Any], others: list[Any]) -> list[Any]:
    known: dict[Node, Any] = {}
    carried, count = list(first), 0
    while _is_true(step(condition, [*carried, *others], f"{origin.name}.{count}.while.")[0], known, origin):
        carried, count = step(body, [*carried, *others], f"{origin.name}.{count}."), count + 1
        limits.CALLS.check(origin, count * len(body.graph.nodes))
    return carried


def _is_true(condition: Any, known: dict[Node, Any], origin: Origin) -> bool:
    if not isinstance(condition, Node):
        return bool(condition)
    for node in walk([condition], known):
        operands = [known[x] for x in node.inputs]
        if node.op == CONST:
            known[node] = to_torch(node.value)
        elif not operands and "arguments" not in node.attrs:
            raise ArmpipeError(
                f"{origin} is a while_loop that ends when its data say so, and an NPU cannot jump. Loop for a fixed "
                "count, and keep the result with torch.where once it is done; or run the loop in firmware"
            )
        else:
            known[node] = operands[0][node.attrs["index"]] if node.op == PICK else calls.run(node, operands)
    return bool(to_numpy(known[condition]))


LOOPS: dict[str, Callable[..., list[Any]]] = {"scan": scan, "map_impl": mapped, "while_loop": while_loop}

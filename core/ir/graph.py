"""Nodes and graphs."""

import math
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .dtypes import Array, DType

Shape = tuple[int, ...]

CONST = "tosa.CONST"
INPUT = "prim.INPUT"
PICK = "prim.PICK"  # One result of an ATen operator that has several.
QUANTISE, DEQUANTISE = "prim.QUANTISE", "prim.DEQUANTISE"  # Where a quantised file's integers meet real numbers.


@dataclass(frozen=True)
class Origin:
    """The PyTorch operator call that a node came from, to which errors, cycles and noise are charged."""

    name: str  # Unique within a program.
    op: str = ""
    module: str = ""
    source: str = ""

    @property
    def layer(self) -> str:
        return self.module or self.name

    def __str__(self) -> str:
        return f"{self.layer} ({', '.join(filter(None, (self.op, self.source)))})" if self.op else self.layer


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One operator call and the tensor that it gives. Plugins read nodes; only a builder makes them."""

    op: str
    inputs: tuple["Node", ...]
    shape: Shape
    dtype: DType
    attrs: dict[str, Any] = field(default_factory=dict)
    origin: Origin = Origin("")

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.op == CONST

    @property
    def value(self) -> Array:
        """A constant's elements."""
        value: Array = self.attrs["value"]
        return value

    @property
    def scalar(self) -> float | None:
        """The one value of a constant whose elements are all equal; None for any other node."""
        if not self.is_constant or not self.size:
            return None
        first = self.value.flat[0]
        uniform = self.value.flat[-1] == first and (self.value == first).all()
        return float(first) if uniform else None

    def __repr__(self) -> str:
        return f"{self.op}:{self.dtype}{list(self.shape)}"


def graph_input(name: str, shape: Shape, dtype: DType) -> Node:
    return Node(INPUT, (), shape, dtype, origin=Origin(name))


def runs_on_cpu(node: Node) -> bool:
    """Whether the node is still a PyTorch operator."""
    return node.op == PICK or not node.op.startswith(("tosa.", "prim."))


def walk(outputs: Iterable[Node], stop: Container[Node] = ()) -> list[Node]:
    """Every node that `outputs` depend on, producers first, leaving out `stop` and what lies behind it."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(node, False) for node in reversed(list(outputs))]
    while stack:
        node, ready = stack.pop()
        if ready:
            order.append(node)
        elif node not in seen and node not in stop:
            seen.add(node)
            stack.append((node, True))
            stack.extend((operand, False) for operand in reversed(node.inputs))
    return order


def computed_from(sources: Iterable[Node], nodes: Iterable[Node]) -> set[Node]:
    """The sources, and those of the nodes that depend on any. Producers must come first."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def rewired(graph: "Graph", replacements: Mapping[Node, Node]) -> list[Node]:
    """The outputs of a copy of the graph that reads other nodes in place of some inputs."""
    new = dict(replacements)
    for node in graph.nodes():
        new[node] = replace(node, inputs=tuple(new.get(operand, operand) for operand in node.inputs))
    return [new.get(node, node) for node in graph.outputs]


@dataclass
class Graph:
    """The nodes between some inputs and some outputs. Any node can be an input, so a part of a graph is a graph."""

    inputs: list[Node]
    outputs: list[Node]

    def nodes(self) -> list[Node]:
        """All nodes but the inputs, producers first."""
        return walk(self.outputs, set(self.inputs))

    def users(self) -> dict[Node, list[Node]]:
        """The nodes that read each node, once each. Being an output does not count."""
        nodes = self.nodes()
        users: dict[Node, list[Node]] = {node: [] for node in (*self.inputs, *nodes)}
        for node in nodes:
            for operand in dict.fromkeys(node.inputs):
                users[operand].append(node)
        return users

    @property
    def is_integer(self) -> bool:
        """For a model as imported: whether it is fully quantised, with real numbers at its ports at most."""
        users = self.users()
        return any(node.inputs and not runs_on_cpu(node) for node in users) and all(
            (not readers and node.op == DEQUANTISE)
            or (node in self.inputs and node not in self.outputs and [x.op for x in readers] == [QUANTISE])
            for node, readers in users.items()
            if node.dtype.is_float
        )

    def map(self, convert: Callable[[Node, tuple[Node, ...]], Node | None] = lambda *_: None) -> "Graph":
        """A new graph in which each node is `convert(node, new_operands)`, or a copy where that gives None."""
        new = {node: Node(INPUT, (), node.shape, node.dtype, origin=node.origin) for node in self.inputs}
        for node in self.nodes():
            operands = tuple(new[operand] for operand in node.inputs)
            new[node] = convert(node, operands) or replace(node, inputs=operands)
        return Graph([new[node] for node in self.inputs], [new[node] for node in self.outputs])

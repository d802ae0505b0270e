"""A graph as text, a node on each line."""

from typing import Any

from .graph import Graph, Node

_LONGEST = 48


def as_text(graph: Graph) -> str:
    names = {node: f"%{index}" for index, node in enumerate((*graph.inputs, *graph.nodes()))}
    lines = [f"{names[node]}: {_type(node)} = input  # {node.origin.layer}" for node in graph.inputs]
    for node in graph.nodes():
        if node.is_constant:
            call = f"const({'' if node.scalar is None else f'{node.scalar:g}'})"
        else:
            attrs = node.attrs.get("arguments", node.attrs)
            settings = [f"{key}={_short(value)}" for key, value in attrs.items() if "Slot(" not in str(value)]
            call = f"{node.op}({', '.join([*(names[operand] for operand in node.inputs), *settings])})"
        lines.append(f"{names[node]}: {_type(node)} = {call}  # {node.origin.layer}")
    return "\n".join([*lines, f"return {', '.join(names[node] for node in graph.outputs)}"])


def _type(node: Node) -> str:
    return f"{node.dtype}[{','.join(map(str, node.shape))}]"


def _short(value: Any) -> str:
    text = "..." if callable(value) else str(value)
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."

"""Ports in the layout and type that firmware has, where those differ from the model's."""

from dataclasses import replace

from ..frontend.program import Program
from ..ir.dtypes import DType
from ..ir.graph import INPUT, Graph, Node, rewired
from ..passes.lower.context import PassContext
from ..tosa.builder import Builder
from .convert.operators import Quantised

_CHANNELS_LAST, _CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def with_edges(
    quantised: Quantised, part: Graph, whole: Graph, program: Program, context: PassContext, layout: str
) -> Quantised:
    """The partition with channels last on the model's own ports if that is asked for, and uint8 ports in bytes."""
    given, returned = whole.inputs[: len(program.input_names)], whole.outputs[: len(program.output_names)]
    nhwc = {node for node in (*given, *returned) if node.rank == 4 and layout == "nhwc"}
    old = quantised.graph
    input_axes = [_CHANNELS_LAST if node in nhwc else None for node in part.inputs]
    output_axes = [_CHANNELS_LAST if node in nhwc else None for node in part.outputs]
    has_bytes = "INT" in context.target.features
    takes_bytes = [has_bytes and each for each in _are_uint8(part.inputs, whole.inputs, program.graph.inputs)]
    gives_bytes = [has_bytes and each for each in _are_uint8(part.outputs, whole.outputs, program.graph.outputs)]
    if not any((*input_axes, *output_axes, *takes_bytes, *gives_bytes)):
        return quantised
    inputs: list[Node] = []
    new: dict[Node, Node] = {}
    for node, axes, is_bytes in zip(old.inputs, input_axes, takes_bytes, strict=True):
        b = context.builder(node.origin)
        shape = tuple(node.shape[axis] for axis in axes) if axes else node.shape
        x = Node(INPUT, (), shape, DType.INT8 if is_bytes else node.dtype, origin=node.origin)
        inputs.append(x)
        x = b.like(b.rescale(x, DType.INT16), input_unsigned=True) if is_bytes else x
        new[node] = b.transpose(x, _CHANNELS_FIRST) if axes else x
    outputs = []
    for node, x, axes, is_bytes in zip(old.outputs, rewired(old, new), output_axes, gives_bytes, strict=True):
        b = context.builder(node.origin)
        x = _low_byte(b, x) if is_bytes else x
        outputs.append(b.transpose(x, axes) if axes else x)
    return replace(
        quantised,
        graph=Graph(inputs, outputs),
        input_axes=input_axes,
        output_axes=output_axes,
        input_unsigned=takes_bytes,
        output_unsigned=gives_bytes,
    )


def _low_byte(b: Builder, x: Node) -> Node:
    """It is read as unsigned. An int8 tensor that was only cast to uint8 has those bytes already."""
    source = x
    while source.op == "tosa.CAST" or (source.op == "tosa.BITWISE_AND" and source.inputs[1].scalar == 0xFF):
        source = source.inputs[0]
    return source if source.dtype is DType.INT8 else b.cast(x, DType.INT8)


def _are_uint8(ports: list[Node], ends: list[Node], sources: list[Node]) -> list[bool]:
    """For each of a partition's ports, whether it is one of the model's `ends`, and uint8 in PyTorch."""
    are_bytes = [source.dtype is DType.UINT8 for source in sources]
    if ports == ends:
        return are_bytes
    return [{each for end, each in zip(ends, are_bytes, strict=True) if end is port} == {True} for port in ports]

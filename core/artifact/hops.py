"""--hop: the steps of a quantised model, made to take a few new steps of its first input in each call."""

from collections.abc import Sequence
from dataclasses import replace

from ..errors import ArmpipeError
from ..frontend.guarding import guard_of
from ..frontend.program import Program
from ..ir.graph import INPUT, Graph, Node, Origin
from ..passes.lower.context import PassContext
from ..passes.streaming import as_stream
from .assemble import Names, Part
from .manifest import Hop


class StreamNames(Names):
    """With the program and the graph that have the histories as their state."""

    def __init__(self, program: Program, graph: Graph, hop: Hop) -> None:
        super().__init__(program, graph)
        self.program, self.graph, self.hop = program, graph, hop


def require_window(programs: Sequence[Program], axis: int, hop: int) -> None:
    (program, *others), flag = programs, f"--hop {axis}:{hop}"
    if others or program.state or not program.input_names:
        raise ArmpipeError(f"{flag} is for one method that takes a window and has no state of its own")
    name, shape = program.input_names[0], program.graph.inputs[0].shape
    if not -len(shape) <= axis < len(shape) or hop >= shape[axis]:
        raise ArmpipeError(
            f"{flag}: the input {name} has the shape {list(shape)}; give its axis of time, counted from 0, "
            "and fewer steps than that has"
        )
    if guard_of(program.graph, program.input_names):
        raise ArmpipeError(f"{flag}: the model's integer inputs must be checked as a whole window; leave out --hop")


def with_hop(
    program: Program, whole: Graph, steps: Sequence[Part | Node], axis: int, hop: int, context: PassContext
) -> tuple[Names, list[Part | Node]]:
    window = whole.inputs[0]
    readers = [step for step in steps if window in (step.source.inputs if isinstance(step, Part) else step.inputs)]
    if len(readers) != 1 or not isinstance(part := readers[0], Part) or window in whole.outputs:
        raise ArmpipeError(
            f"--hop needs {program.input_names[0]} to be read only by layers that run together on the target; "
            "`armpipe check` lists those that do not"
        )
    quantised, at, axis = part.quantised, part.source.inputs.index(window), axis % window.rank
    order, qparams = (quantised.input_axes[at] if quantised.input_axes else None), quantised.input_qparams[at]
    if (channels := program.channels.get(program.input_names[0])) and channels.axis == axis:
        raise ArmpipeError("--hop cannot have a scale for each step of time; give --io-scales tensor")
    own_axis, silence = order.index(axis) if order else axis, qparams.zero_point if qparams else 0
    stream = as_stream(quantised.graph, quantised.graph.inputs[at], own_axis, hop, silence, context)
    # The model's own graph has no such tensors, so these only stand for them.
    before, after = (
        [Node(INPUT, (), x.shape, x.dtype, origin=Origin(f"history_{index}{suffix}")) for index, x in enumerate(states)]
        for states in [stream.graph.inputs[len(part.source.inputs) :]]
        for suffix in ("", "_next")
    )
    entry = Hop(axis=axis, step=hop, window=window.shape[axis], share=round(stream.share, 3))
    if stream.padded:
        entry["padded"] = stream.padded.layer
    program = replace(
        program,
        graph=Graph([*program.graph.inputs, *before], [*program.graph.outputs, *before]),
        state={node.origin.name: first for node, first in zip(before, stream.histories, strict=True)},
    )
    source = type(part.source)([*part.source.inputs, *before], [*part.source.outputs, *after])
    graph = source if part.source is whole else Graph([*whole.inputs, *before], [*whole.outputs, *after])
    unscaled = [None] * len(before)
    quantised = replace(
        quantised,
        graph=stream.graph,
        input_qparams=[*quantised.input_qparams, *unscaled],
        output_qparams=[*quantised.output_qparams, *unscaled],
    )
    streamed = replace(part, source=source, quantised=quantised)
    return StreamNames(program, graph, entry), [streamed if step is part else step for step in steps]

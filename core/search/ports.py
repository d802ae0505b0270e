"""Moves that change the form of ports, or that no calibration sample would show the need for."""

from collections.abc import Iterator, Mapping

from ..config.plan import Plan
from ..data.signals import is_waveform
from ..runtime.module import Module
from ..runtime.port_forms import with_port_forms
from ..runtime.preparing import Prepared
from .moves import Move
from .widening import WIDE, readers_of

FEWEST_SAMPLES = 4  # Fewer say too little of the ranges for 8 bits, and leave none to measure on.


def precautions(module: Module, methods: Mapping[str, Prepared]) -> Iterator[Move]:
    """16 bits for sound, whose level the samples do not bound, and for tensors that rounding would make equal."""
    assert module.check
    if min(len(calls.distinct) for calls in module.check.methods.values()) < FEWEST_SAMPLES:
        yield Move(options=WIDE)
        return
    for name, method in methods.items():
        if not (encodings := method.encodings):
            continue
        inputs = zip(method.graph.inputs, module.check.methods[name].data.samples, strict=False)
        tensors = [node for node, column in inputs if is_waveform(column)]
        for node in (node for node in method.graph.nodes() if node.op == "tosa.EQUAL"):
            tensors += node.inputs if all(x.dtype.is_float and not x.is_constant for x in node.inputs) else ()
        readers = readers_of(encodings) if tensors else {}
        for node in tensors:
            while node.inputs and not readers[node] >= readers[node.inputs[0]] and node.op == "tosa.TRANSPOSE":
                (node,) = node.inputs
            yield Move(dict.fromkeys(sorted(readers[node]), WIDE))


def channel_scales(module: Module, plan: Plan) -> Iterator[Move]:
    """A scale and an offset for each channel, where a port has channels that are unlike or far from zero."""
    move, options = Move(options={"io_scales": "channel"}), plan.recipe.options
    is_open = options.io_scales == "tensor" and not options.split_outputs
    is_open &= not any("scale" in own for key in ("inputs", "outputs") for own in plan.recipe.sections[key].values())
    if is_open and any(
        with_port_forms(module, name, move.applied(plan).recipe.options).channels for name in module.programs
    ):
        yield move

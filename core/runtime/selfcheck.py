"""Measuring a build against the user's own program."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import cast

import numpy as np
import torch

from ..artifact.assemble import Assembly
from ..artifact.schema import Accuracy
from ..data.holdout import Data, held_out, spread, taken
from ..data.samples import Samples
from ..frontend.program import Program
from ..ir.dtypes import Array
from ..ir.ports import Channels
from ..passes.interpret import interpret
from ..passes.lower.editor import Editor
from ..tosa.evaluate import to_numpy, to_torch
from . import runner
from .accuracy.errors import Errors
from .accuracy.heads import Head, head_of
from .accuracy.order import FEWEST_CLASSES
from .accuracy.parts import Part, find_parts
from .float_model import FloatModel
from .verification import Probe

Seen = dict[int, list[Probe]]  # What each partition, by its index, was given and gave.
Rows = list[list[Array]]  # The outputs of each sample.

_ELEMENTS = 1 << 25  # Of all tensors over all checked samples, which keeps the check to a second or two.
_MOST_SAMPLES = 32
_FOR_PARTS = 4  # Samples, at least.


class SelfCheck:
    """A model with state is always run from its first sample to the last that counts, with its own state carried."""

    def __init__(self, program: Program, model: FloatModel, data: Data, hold_out: bool, editor: Editor) -> None:
        self.program, self.model, self.data, self._editor = program, model, data, editor
        work = sum(node.size for node in program.graph.nodes() if not node.is_constant)
        self.within_reach = max(_ELEMENTS // max(work, 1), 2)
        self.affordable = min(self.within_reach, _MOST_SAMPLES)
        self.held = held_out(data, self.affordable) if hold_out else []
        self.fitted = sorted(set(range(len(data))) - set(self.held))

    def head(self, output: int) -> Head:
        return head_of(self.program.graph.outputs[output], self._editor)

    @cached_property
    def logits(self) -> list[int]:
        """The outputs that are many scores from a linear layer."""
        outputs = enumerate(self.program.graph.outputs[: len(self.program.output_names)])
        return [at for at, node in outputs if node.shape[-1:] >= (FEWEST_CLASSES,) and self.head(at) is Head.LOGITS]

    def calibration(self, channels: Mapping[str, Channels]) -> Samples:
        """The samples that are not held out, each with the state that the float model has before it."""
        columns = [taken(column, self.fitted) for column in (*self.data.samples, *self._states())]
        for name, column in zip(self.program.input_names, columns, strict=False):
            for sample in column if name in channels else ():
                sample[...] = channels[name].normalised(sample)
        return columns

    @cached_property
    def parts(self) -> list[Part]:
        rows = self.expected(spread(range(len(self.data)), max(self.affordable // 2, _FOR_PARTS)))
        return find_parts([np.stack(column) for column in zip(*rows, strict=True)])

    def expected(self, indices: Sequence[int]) -> Rows:
        return self._picked(self.model(self._samples(indices)), indices)

    def actual(self, assembly: Assembly, indices: Sequence[int], seen: Seen | None = None) -> Rows:
        return self._picked(self.outputs_of(assembly, self._samples(indices), seen), indices)

    @staticmethod
    @torch.no_grad()
    def outputs_of(assembly: Assembly, samples: Iterable[Sequence[Array]], seen: Seen | None) -> Iterator[list[Array]]:
        """With the partitions evaluated in torch: on integers the reference model's bits, and far sooner."""

        def execute(index: int, inputs: list[Array]) -> list[Array]:
            graph = (assembly.parts + assembly.cpu_parts)[index].compiled.graph
            outputs = [to_numpy(value[0]) for value in interpret(graph, [to_torch(x)[None] for x in inputs])]
            if seen is not None:
                seen[index] = [*seen.get(index, ())[-_MOST_SAMPLES // 2 + 1 :], Probe(inputs, outputs)]
            return outputs

        yield from runner.calls(assembly.manifest, assembly.constants, samples, execute)

    def errors(self, expected: Rows, actual: Rows) -> Errors:
        errors = Errors(self.program.output_names, self.parts, self.logits)
        for want, got in zip(expected, actual, strict=True):
            errors.add(want, got)
        return errors

    def measure(self, assembly: Assembly, is_calibrated: bool) -> tuple[Accuracy, Seen]:
        seen: Seen = {}
        indices = self.held if self.held and is_calibrated else spread(range(len(self.data)), self.affordable)
        return self.accuracy(indices, self.actual(assembly, indices, seen), bool(self.held) or not is_calibrated), seen

    def accuracy(self, indices: Sequence[int], actual: Rows, held: bool) -> Accuracy:
        errors = self.errors(self.expected(indices), actual)
        figures = errors.figures(list(map(str, indices)))
        figures["worst_sample"]["name"] = self.data.name(int(figures["worst_sample"]["name"]))
        about = {"samples": len(indices), "held_out": held, "random_data": self.data.is_random}
        accuracy = cast(Accuracy, {**figures, **about})
        if (order := errors.order()) is not None:
            accuracy["order_db"] = round(order, 1)
        return accuracy

    def _samples(self, indices: Sequence[int]) -> Iterator[list[Array]]:
        steps = range(max(indices) + 1) if self.program.state else indices
        return ([column[index, ...] for column in self.data.samples] for index in steps)

    def _picked(self, rows: Iterable[list[Array]], indices: Sequence[int]) -> Rows:
        wanted = set(indices)
        return [row for step, row in enumerate(rows) if step in wanted or not self.program.state]

    @torch.no_grad()
    def _states(self) -> Samples:
        state, rows = [to_torch(first)[None] for first in self.program.state.values()], []
        for sample in self._samples([len(self.data) - 1]) if state else ():
            rows.append(state)
            state = interpret(self.program.graph, [*(to_torch(x)[None] for x in sample), *state])[-len(state) :]
        return [to_numpy(torch.cat(column)) for column in zip(*rows, strict=True)]

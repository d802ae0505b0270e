"""What a back end is handed."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from ..config.progress import Progress
from ..config.targets import Target
from ..errors import PluginError, blamed_on
from ..extension.records.backends import Backend, Compiled, Form, Options
from ..ir.dtypes import Array
from ..ir.graph import Graph, Node, Origin
from ..passes.interpret import evaluate_arrays
from ..passes.legalise import finishing, forms
from ..passes.lower.context import PassContext
from ..passes.optimise import tiling
from ..tosa.writer import tensor_names
from .manifest import PartitionEntry


@dataclass
class PartitionJob:
    """The core's side of `api.Job`."""

    graph: Graph
    target: Target
    options: Options
    _ports: tuple[Sequence[str], Sequence[str]]
    _context: PassContext
    _progress: Progress

    @property
    def shares_state(self) -> bool:
        return self._context.shares_state

    @property
    def shares_weights(self) -> bool:
        return self._context.shares_weights

    def named(self, graph: Graph) -> tuple[Graph, dict[Node, str]]:
        graph, (inputs, outputs) = finishing.with_distinct_outputs(graph), self._ports
        if (len(graph.inputs), len(graph.outputs)) != (len(inputs), len(outputs)):
            inputs, outputs = (
                [f"in{i}" for i in range(len(graph.inputs))],
                [f"out{i}" for i in range(len(graph.outputs))],
            )
        return graph, tensor_names(graph, inputs, outputs)

    def forms(self) -> list[list[Form]]:
        return forms.groups(self._context)

    def tiled(self, graph: Graph, large: int, block: int) -> Graph:
        return tiling.tiled(graph, self._context, large, block)

    def check(self, graph: Graph) -> None:
        finishing.check(graph, self._context)

    def evaluate(self, graph: Graph, inputs: Sequence[Array]) -> list[Array]:
        return evaluate_arrays(graph, inputs)

    def stage(self, doing: str) -> AbstractContextManager[None]:
        return self._progress.stage(doing, lowering=False)


def compile_with(backend: Backend, job: PartitionJob) -> Compiled:
    """What the back end makes of a job. Its mistakes are errors that name it."""
    owner = job._context.registry.owner(backend)
    with blamed_on(owner, Origin("the model")):
        compiled = backend.compile(job)
    files = compiled.files if isinstance(compiled, Compiled) else {}
    if "tosa" not in files or not all(_is_file(*each) for each in files.items()):
        raise PluginError(f'the plugin {owner} must give a Compiled whose files are bytes by kind, "tosa" among them')
    return compiled


def _is_file(kind: object, content: object) -> bool:
    is_free = kind == "tosa" or kind not in PartitionEntry.__annotations__
    return isinstance(kind, str) and kind.isidentifier() and is_free and isinstance(content, bytes)

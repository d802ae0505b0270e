"""All that a plugin may import."""

from collections.abc import Sequence
from typing import Any

from .config import limits
from .config.boards import BoardSpec
from .config.processes import Process, WorkerEnded, Workers
from .config.targets import (
    ETHOS_U,
    FLOAT,
    NO_GATHER,
    QUANTISED,
    TOSA_0_80,
    TOSA_1_0,
    U55,
    U65,
    U85,
    VGF,
    Capabilities,
    Target,
)
from .errors import ArmpipeError, Declined, Rejected
from .extension.records.backends import (
    Backend,
    Board,
    Compiled,
    Estimate,
    Form,
    Job,
    Operation,
    Options,
    Partition,
    Repair,
)
from .extension.records.formats import (
    Buffer,
    CpuStep,
    Firmware,
    Format,
    Method,
    NpuStep,
    Output,
    Resident,
    Routine,
    Schedule,
    Slot,
    State,
    Task,
)
from .extension.records.importers import (
    Aten,
    FileInput,
    FileMethod,
    Importer,
    Runner,
    Translated,
    Translation,
    Variable,
)
from .extension.records.operators import ANY_TYPE, FLOATS, INTEGERS, Kernel, Rewrite, SupportCheck, Visitor
from .hookspecs import hookimpl
from .ir.allocation import Lifetime, allocate
from .ir.dtypes import Array, DType
from .ir.graph import DEQUANTISE, QUANTISE, Graph, Node, Origin, graph_input
from .ir.guards import Term, input_ranges
from .ir.ports import Port
from .tosa.builder import Builder, Operand, pairs
from .tosa.flatbuffer import write_flatbuffer
from .tosa.reference import run_samples as run_tosa
from .tosa.writer import write as write_tosa

__all__ = [
    "ANY_TYPE",
    "DEQUANTISE",
    "ETHOS_U",
    "FLOAT",
    "FLOATS",
    "INTEGERS",
    "NO_GATHER",
    "QUANTISE",
    "QUANTISED",
    "TOSA_0_80",
    "TOSA_1_0",
    "U55",
    "U65",
    "U85",
    "VGF",
    "ArmpipeError",
    "Array",
    "Aten",
    "Backend",
    "Board",
    "BoardSpec",
    "Buffer",
    "Builder",
    "Capabilities",
    "Compiled",
    "CpuStep",
    "DType",
    "Declined",
    "Estimate",
    "FileInput",
    "FileMethod",
    "Firmware",
    "Form",
    "Format",
    "Graph",
    "Importer",
    "Job",
    "Kernel",
    "Lifetime",
    "Method",
    "Node",
    "NpuStep",
    "Operand",
    "Operation",
    "Options",
    "Origin",
    "Output",
    "Partition",
    "Port",
    "Process",
    "Rejected",
    "Repair",
    "Resident",
    "Rewrite",
    "Routine",
    "Runner",
    "Schedule",
    "Slot",
    "State",
    "SupportCheck",
    "Target",
    "Task",
    "Term",
    "Translated",
    "Translation",
    "Variable",
    "Visitor",
    "WorkerEnded",
    "Workers",
    "allocate",
    "aten",
    "constant_indices",
    "graph_input",
    "hookimpl",
    "input_ranges",
    "limits",
    "pairs",
    "per_axis",
    "run_tosa",
    "write_flatbuffer",
    "write_tosa",
]


def aten(names: str) -> list[str]:
    """aten("view reshape") is ["aten.view", "aten.reshape"]."""
    return [f"aten.{name}" for name in names.split()]


def per_axis(sizes: int | list[int], axes: int) -> list[int]:
    """A kernel, stride or padding with one entry an axis. PyTorch lets one number stand for all."""
    listed = [sizes] if isinstance(sizes, int) else list(sizes)
    return listed * axes if len(listed) == 1 else listed


def constant_indices(op: str | Sequence[str], argument: str) -> SupportCheck:
    """A limit for a lookup on targets that cannot gather: `argument`, a tensor or a list of them, must be constant."""

    def index_is_computed(**arguments: Any) -> str | None:
        given = arguments[argument]
        if all(index is None or index.is_constant for index in (given if isinstance(given, list) else [given])):
            return None
        return "this target cannot look up an index that is computed at run time"

    return SupportCheck(op, index_is_computed, targets=(NO_GATHER,), limit="The indices must be constants.")

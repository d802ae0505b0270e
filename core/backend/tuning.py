"""Asking Vela which form of a partition, and which schedule, is cheapest."""

from ..errors import Rejected
from ..ir.graph import Graph
from ..lower.rules import Editor
from ..progress import Progress
from .artefact import Artefact, PortNames, emit
from .blame import blame
from .board import Board
from .vela import CacheOverflow, Stream, VelaError, compile_tosa


def tune(graph: Graph, ports: PortNames, editor: Editor, board: Board, progress: Progress) -> Artefact:
    artefact = emit(graph, ports, editor.target)
    with progress.stage("scheduling with Vela", lowering=False):
        try:
            return artefact.with_stream(_fitted(artefact.tosa, board))
        except VelaError as error:
            if reasons := blame(artefact.graph, editor.target, board):
                raise Rejected(reasons) from error
            raise VelaError(f"Vela cannot compile the model, though it takes each layer alone: {error}") from error


def _fitted(tosa: bytes, board: Board) -> Stream:
    """Vela can overshoot the cache that it is given. Then it is told of smaller ones."""
    try:
        return compile_tosa(tosa, board)
    except CacheOverflow as overflow:
        for sixteenths in (15, 14, 12, 8, 4):
            try:
                return compile_tosa(tosa, board, [f"--arena-cache-size={board.cache_bytes * sixteenths // 16}"])
            except CacheOverflow:
                continue
        raise overflow

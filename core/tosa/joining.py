"""One TOSA file from several. The serialiser searches all tensors to add one, so a long graph is written in pieces.

A flatbuffer's offsets are relative. So each piece is copied as it is, and a new block points at what they hold.
"""

import struct
from collections.abc import Sequence

import flatbuffers
from flatbuffers.table import Table

from .flatbuffer import ALIGNMENT, write_flatbuffer

_BLOCK_FIELDS = 6  # Its name, then vectors: operators, tensors, inputs, outputs and shapes.


def joined(pieces: Sequence[bytes]) -> bytes:
    """Each piece has one region of one block."""
    builder = flatbuffers.Builder(sum(map(len, pieces)) * 2)
    vectors: list[list[int]] = [[] for _ in range(1, _BLOCK_FIELDS)]
    for piece in pieces:
        builder.Prep(ALIGNMENT, len(piece))
        start = builder.CreateByteVector(piece) - 4  # A builder counts from the end.
        graph = Table(piece, struct.unpack_from("<I", piece)[0])
        region = Table(piece, _items(graph, 1)[0])
        block = Table(piece, _items(region, 1)[0])
        for field, vector in enumerate(vectors, 1):
            vector += [start - at for at in _items(block, field)]
        version, region_name, block_name = (start - _first(table) for table in (graph, region, block))

    block_table = dict(enumerate([block_name, *vectors]))
    return write_flatbuffer({0: version, 1: [{0: region_name, 1: [block_table]}]}, b"TOSA", builder)


def _first(table: Table) -> int:
    return int(table.Indirect(table.Pos + table.Offset(4)))


def _items(table: Table, field: int) -> list[int]:
    """Where the tables or strings of a vector are."""
    if not (slot := table.Offset(4 + 2 * field)):
        return []
    first = table.Vector(slot)
    return [table.Indirect(first + 4 * index) for index in range(table.VectorLen(slot))]

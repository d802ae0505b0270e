"""Choosing the form of each function of one element: one table or two, or a table of a reduced range."""

import math

from ...ir.dtypes import Array, DType
from ...ir.graph import Node
from ...passes.optimise.tables import turn
from ..precision.wide import is_compressive
from ..qparams import QParams
from . import tables
from .operands import Operands
from .requantise import QTensor
from .wide import Wide
from .wide_operators import as_wide, quieter

INT8, INT16 = DType.INT8, DType.INT16

_COARSE_TABLE = 0.5  # A mean square error in codes, against 1 / 12 from rounding.
_NOTICEABLE = 0.01  # A table's errors have one sign, and count for several times their estimate.
_FEWEST_TURNS, _MOST_TURNS = 4, 1 << 13  # On each side of zero. With fewer, one table has 64 knots to a turn.


def lookup(q: Operands, node: Node) -> QTensor:
    (source,), function = node.inputs, node.attrs["function"]
    dtype = q.encodings.precisions.reads[node]
    qparams = q.encodings.qparams(node, dtype)
    if dtype is INT8:
        q.charge(node, qparams)
        x = q.operand(source, INT8)
        return QTensor.on(tables.table_8(q.b, x.node, function, x.qparams, qparams), qparams)
    seen, is_steep = q.encodings.statistics[source], is_compressive(node)
    if is_steep and node not in q.encodings.forced:
        qparams = tables.with_room_for_quiet_inputs(function, seen, q.encodings.statistics[node], qparams)
    q.charge(node, qparams)
    # A sum or a product still has the low bits that its 16 bits would lack.
    result = q.results[source]
    has_low_bits = source in q.wide or (q.encodings.is_private(source) and result.node.dtype.bits > 16)
    scale = q.encodings.qparams(source, INT16).scale if has_low_bits else q.operand(source, INT16).qparams.scale
    entries = tables.entries_16(function, scale, seen, qparams)
    table = entries, function, scale, seen, qparams
    if (
        (is_steep or seen.low > 0)
        and tables.is_too_coarse(*table, quieter(q, node) if is_steep else 1)
        and tables.suits_octaves(*table)
    ):
        value = Wide.of(q.b, result) if has_low_bits and source not in q.wide else as_wide(q, source)
        return QTensor.on(tables.normalised_table(q.b, value, function, seen, qparams), qparams)
    x = q.to(result, QParams(INT16, scale)) if has_low_bits else q.operand(source, INT16)
    return _table_or_two(q, node, x, entries, qparams)


def _table_or_two(q: Operands, node: Node, x: QTensor, entries: Array, qparams: QParams) -> QTensor:
    function, seen, scale = node.attrs["function"], q.encodings.statistics[node.inputs[0]], x.qparams.scale
    plain = tables.error([(scale, entries)], function, seen, qparams)
    if plain > _COARSE_TABLE and _is_noticeable(q, node, plain * qparams.scale**2):
        period = turn(function) or math.inf
        is_wound = _FEWEST_TURNS < 32768 * scale / period < _MOST_TURNS
        if is_wound and (one := tables.turn_entries(function, period, seen, qparams)) is not None:
            return QTensor.on(tables.of_one_turn(q.b, x.node, scale / period, one), qparams)
        pairs = [tables.zoomed(entries, function, scale, qparams, zoom) for zoom in (4, 8, 16, 32, 64)]
        pair = min(pairs, key=lambda pair: tables.error(pair, function, seen, qparams))
        if 4 * tables.error(pair, function, seen, qparams) < plain:
            terms = (tables.table_16(q.b, q.to(x, QParams(INT16, own)).node, codes) for own, codes in pair)
            total = q.b.add(*(q.widened(QTensor(term, 1)) for term in terms))
            return q.to(QTensor(total, qparams.scale), qparams)
    return QTensor.on(tables.table_16(q.b, x.node, entries), qparams)


def _is_noticeable(q: Operands, node: Node, variance: float) -> bool:
    """Whether an error in a tensor would be more than a small share of all the model's noise."""
    return variance * float(q.encodings.gains[node].sum()) > _NOTICEABLE * q.all_noise

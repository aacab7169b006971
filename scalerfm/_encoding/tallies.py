"""Tables with a row for each outcome of a case, and the outcome's count as its weight.

Such rows are not independent: if a case's successes are held out, only its failures are left to
predict them. What mends that depends on the rows to come. Where they will be new cases, a case's
rows are held out together, as a group's are. Where there are few possible cases, as in a table of
contingencies, they will be the same ones again, and each count is divided into its observations.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from scalerfm._encoding.copies import is_lookup
from scalerfm._encoding.encoder import Encoder
from scalerfm._encoding.sketch import Sketch, case_keys, chance_of_equal_targets
from scalerfm._encoding.table import TrainingTable
from scalerfm._runtime import Context
from scalerfm._tables import Batch
from scalerfm_solvers._machine import Array

# Rows with equal features agree on their target at least as often as any two rows do. In a tally
# they never agree, and in three tallies that were joined they do so 0.8 times as often.
_MOST_AGREEMENT = 0.85
_STANDARD_ERRORS = 2.0  # by which the pairs that agree must fall short as well
_MOST_PIECES = 1 << 16  # arbitrary. Beyond this many observations, each piece stands for several
_PIECE_STRIDE = 1 << 40  # between the positions of a row's pieces: more than any table's rows


def without_tallies(
    table: TrainingTable, encoder: Encoder, sketch: Sketch, context: Context
) -> TrainingTable | None:
    """Rows that can be held out, or None if the table is no tally or is held out otherwise."""
    roles = table.roles
    if (
        roles.sample_weight is None
        or table.grouped
        or roles.order_by
        or not _is_tally(sketch, table)
    ):
        return None
    if table.mean_weight > 1 and is_lookup(sketch, table, encoder):
        piece_weight = max(table.splitter.census.weight / _MOST_PIECES, 1)
        pieces = table.batches.map(partial(_in_pieces, piece_weight))
        return table.with_rows(pieces, pieces, context)

    def with_cases(batch: Batch) -> Batch:
        return replace(batch, group=case_keys(encoder, batch).view(np.int64))

    batches = table.batches.map(with_cases)
    return replace(table, grouped=True).with_rows(batches, batches, context)


def source_rows(positions: Array) -> Array:
    """The place in its table of each row, which may be a piece of one."""
    return positions % _PIECE_STRIDE


def _in_pieces(piece_weight: float, batch: Batch) -> Batch:
    """Each row's first piece keeps its position, and comes first. The others get negative ones."""
    counts = np.ceil(batch.weight / piece_weight).astype(np.int64)
    rows = np.arange(len(batch)).repeat(counts)
    numbers = np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
    order = numbers.argsort(kind="stable")
    rows, numbers = rows[order], numbers[order]
    position = batch.position[rows] - _PIECE_STRIDE * numbers
    weight = (batch.weight / counts)[rows]
    pieces = Batch(
        batch.columns.take(rows), position, batch.y[rows], weight, position, batch.time[rows], None
    )
    return pieces if batch.exposure is None else replace(pieces, exposure=batch.exposure[rows])


def _is_tally(sketch: Sketch, table: TrainingTable) -> bool:
    # Unequal features share half a hash this often, and would pass for a case.
    collisions = sketch.counts.sum() * table.n_rows / 2**32
    pairs = max(sketch.pairs_with_equal_features - 2 * collisions, 0)
    expected = pairs * chance_of_equal_targets(table.targets)
    standard_error = math.sqrt(2 * expected)  # each pair is counted in both orders
    most = min(_MOST_AGREEMENT * expected, expected - _STANDARD_ERRORS * standard_error)
    return bool(sketch.pairs_of_copies < most)

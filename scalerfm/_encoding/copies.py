"""Tables whose rows are mostly copies, as after a join or an oversampling.

A held-out row would then have its twin among the training rows, and every choice would favour the
model that memorises. So each set of copies becomes one row, with their total weight.
"""

import math
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from scalerfm._encoding.columns import Category
from scalerfm._encoding.encoder import Encoder
from scalerfm._encoding.sketch import Sketch, chance_of_equal_targets, row_keys
from scalerfm._encoding.table import TrainingTable
from scalerfm._runtime import Context
from scalerfm._tables import Batch, content
from scalerfm_solvers._machine import Array, warn
from scalerfm_solvers._shards import scramble

# Of the rows, those with a copy. That is at most a third in the benchmark tables, whose new rows
# will have copies too, and it is 63% in a bootstrap sample.
_LEAST_COPIED_SHARE = 0.8
_MOST_DIFFERING = 1 / 8  # arbitrary: targets of equal features, as a share of those of any two rows
_DISCRETE_VALUES = 20  # arbitrary: a number or a time with more of them could take any
_FILLED_SHARE = (
    0.05  # arbitrary: of the combinations of discrete values, in a table that looks them up
)


def without_copies(
    table: TrainingTable, encoder: Encoder, sketch: Sketch, context: Context
) -> TrainingTable | None:
    """The distinct rows, or None if the table is not mostly copies. Takes 24 bytes a distinct row."""
    if table.roles.noise_variance is not None:  # whose weights are taken
        return None
    if not _is_mostly_copies(sketch, table) or is_lookup(sketch, table, encoder):
        return None
    grouped = table.grouped

    def distinct_rows(batch: Batch) -> _Distinct:
        keys = scramble(row_keys(encoder, batch) ^ batch.time.view(np.uint64))
        if batch.exposure is not None:
            keys = scramble(keys ^ batch.exposure.view(np.uint64))
        if grouped:
            keys = scramble(keys ^ batch.group.view(np.uint64))
        return _Distinct.of(keys, batch.position, batch.weight)

    distinct = table.batches.reduce(distinct_rows, _Distinct.then)
    if (
        len(distinct.keys) > (1 - _LEAST_COPIED_SHARE / 2) * table.n_rows
    ):  # their times, groups or exposures differ
        return None
    warn(
        f"Most rows are exact copies of others, so the {table.n_rows:,} rows were merged into "
        f"{len(distinct.keys):,}, each with the weight of its copies. Intervals are calibrated for "
        "new rows, and are wider than they need be for further copies."
    )
    order = distinct.positions.argsort()
    positions = distinct.positions[order]
    weights = distinct.weights[order]

    def firsts(batch: Batch) -> Batch:
        places = positions.searchsorted(batch.position).clip(max=len(positions) - 1)
        return replace(batch, weight=weights[places]).where(positions[places] == batch.position)

    return table.with_rows(table.batches.map(firsts), table.targets.map(firsts), context)


def _is_mostly_copies(sketch: Sketch, table: TrainingTable) -> bool:
    """Rows also repeat by chance. Then rows with equal features often differ in their target."""
    if sketch.copied_share < _LEAST_COPIED_SHARE:
        return False
    # A target that is nearly always the same, such as a rare count, seldom differs in any case.
    differ = 1 - sketch.pairs_of_copies / sketch.pairs_with_equal_features
    differ_by_chance = 1 - chance_of_equal_targets(table.targets)
    return differ < differ_by_chance * _MOST_DIFFERING


def is_lookup(sketch: Sketch, table: TrainingTable, encoder: Encoder) -> bool:
    """Whether the features have so few combinations that new rows will be copies too."""
    counts = np.max(list(table.batches.map(lambda batch: _value_counts(batch, encoder))), axis=0)
    return len(sketch.keys) >= _FILLED_SHARE * math.prod(counts.tolist())


def _value_counts(batch: Batch, encoder: Encoder) -> Array:
    counts: list[float] = []
    for column in encoder.columns:
        if isinstance(column, Category):
            counts.append(max(len(column.levels), 1))
        elif column.outputs:
            count = len(np.unique(content(batch.columns[column.name], column.name)))
            counts.append(count if count <= _DISCRETE_VALUES else math.inf)
    return np.array(counts, np.float64)


class _Distinct(NamedTuple):
    keys: Array
    positions: Array  # of each one's first copy
    weights: Array

    @classmethod
    def of(cls, keys: Array, positions: Array, weights: Array) -> Self:
        distinct, first, index = np.unique(keys, return_index=True, return_inverse=True)
        return cls(distinct, positions[first], np.bincount(index, weights, len(distinct)))

    def then(self, later: "_Distinct") -> "_Distinct":
        return self.of(*map(np.concatenate, zip(self, later, strict=True)))

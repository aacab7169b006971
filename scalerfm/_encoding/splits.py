"""Which rows train, which tune and which calibrate.

Every row has a key: a hash of its group (or position), or under ``order_by`` minus its time. The rows with
the smallest keys are held out. So a row's part depends on that row alone, and a group is never divided.
"""

import math
from dataclasses import dataclass

import numpy as np

from scalerfm._tables import Batch
from scalerfm_solvers._machine import Array, warn
from scalerfm_solvers._shards import Shards, uniform


@dataclass(frozen=True)
class Split:
    seed: int
    by_time: bool
    calibration: tuple[float, float] = (math.inf, math.inf)  # a closed range of keys
    tuning_up_to: float = -math.inf

    def keys(self, group: Array, time: Array) -> Array:
        return -time if self.by_time else uniform(group, self.seed)

    def calibrates(self, batch: Batch) -> Array:
        return _within(self.keys(batch.group, batch.time), self.calibration)

    def tunes(self, batch: Batch) -> Array:
        return (self.keys(batch.group, batch.time) <= self.tuning_up_to) & ~self.calibrates(batch)


@dataclass(frozen=True)
class Census:
    """What one pass over the targets tells."""

    rows: int  # the usable ones
    unlabelled: int
    weight: float
    keys: Array  # the smallest distinct keys, sorted
    counts: Array  # the rows that have each

    @classmethod
    def take(cls, batches: Shards[Batch], split: Split, keys_to_keep: int) -> "Census":
        def tally(keys: Array, counts: Array) -> tuple[Array, Array]:
            distinct, index = np.unique(keys, return_inverse=True)
            return distinct[:keys_to_keep], np.bincount(index, counts)[:keys_to_keep]

        def count(batch: Batch) -> Census:
            used = batch.usable()
            keys = tally(split.keys(used.group, used.time), np.ones(len(used)))
            return cls(len(used), int(np.isnan(batch.y).sum()), float(used.weight.sum()), *keys)

        def add(a: Census, b: Census) -> Census:
            keys = tally(np.concatenate([a.keys, b.keys]), np.concatenate([a.counts, b.counts]))
            return cls(a.rows + b.rows, a.unlabelled + b.unlabelled, a.weight + b.weight, *keys)

        return batches.reduce_on_threads(count, add)

    def key_at(self, row: int) -> float:
        """The key of the row with this rank, from 0."""
        return float(self.keys[self.counts.cumsum().searchsorted(row, "right")])

    def calibration_rows(self, split: Split) -> int:
        return int(self.counts[_within(self.keys, split.calibration)].sum())

    def hold_out(self, base: Split, calibration_rows: int, tuning_rows: int) -> Split:
        """About this many rows for each part. Whole groups go together, and one at least trains."""
        if calibration_rows == 0:
            return self._with_tuning(base, base.calibration, tuning_rows)
        self._require_two_keys(base)
        return self._with_tuning(base, (-math.inf, _reach(self.keys, self.counts, calibration_rows)), tuning_rows)

    def folds(self, base: Split, count: int, tuning_rows: int) -> list[Split]:
        """Splits in which every row calibrates once. The census must have kept every key."""
        self._require_two_keys(base)
        folds = np.array_split(self.keys, min(count, len(self.keys)))
        return [self._with_tuning(base, (float(fold[0]), float(fold[-1])), tuning_rows) for fold in folds]

    def _require_two_keys(self, base: Split) -> None:
        if len(self.keys) < 2:
            unit = "time" if base.by_time else "sample" if self.rows == 1 else "group"
            raise ValueError(
                f"The data has only 1 {unit}, so nothing can be held out to calibrate on. "
                "Give more, or set calibration=None."
            )

    def _with_tuning(self, base: Split, calibration: tuple[float, float], rows: int) -> Split:
        free = ~_within(self.keys, calibration)
        return Split(base.seed, base.by_time, calibration, _reach(self.keys[free], self.counts[free], rows))


def _reach(keys: Array, counts: Array, rows: int) -> float:
    """The key up to which there are this many rows, stopping short of the last key."""
    if rows == 0 or len(keys) < 2:
        return -math.inf
    return float(keys[min(int(counts.cumsum().searchsorted(rows)), len(keys) - 2)])


def _within(keys: Array, bounds: tuple[float, float]) -> Array:
    return (bounds[0] <= keys) & (keys <= bounds[1])


def check_labelled(usable: int, unlabelled: int) -> None:
    """Refuse a table with nothing to learn from, and count the rows that lack a target."""
    if usable == 0:
        cause = f"all {unlabelled:,} lack a target" if unlabelled else "it is empty, or every weight is zero"
        raise ValueError(f"The data has no rows to use: {cause}. Check the table, and any filter on it.")
    if unlabelled:
        warn(f"Dropped {unlabelled:,} of {usable + unlabelled:,} rows that have no target.")

"""Which rows train, which tune and which calibrate.

Every row has a key: a hash of its group (or position), or under ``order_by`` minus its time. The rows with
the smallest keys are held out. So a row's part depends on that row alone, and a group is never divided.
"""

import math
from dataclasses import dataclass

import numpy as np

from scalerfm._data.batches import Batch
from scalerfm._warnings import warn
from scalerfm_solvers._rows import uniform
from scalerfm_solvers._shards import Shards
from scalerfm_solvers._simd import Array


@dataclass(frozen=True)
class Split:
    seed: int
    by_time: bool
    calibration: tuple[float, float] = (math.inf, math.inf)  # a closed range of keys
    tuning_up_to: float = -math.inf

    def keys(self, group: Array, time: Array) -> Array:
        return -time if self.by_time else uniform(group, self.seed)

    def calibrates(self, batch: Batch) -> Array:
        keys = self.keys(batch.group, batch.time)
        return (self.calibration[0] <= keys) & (keys <= self.calibration[1])

    def tunes(self, batch: Batch) -> Array:
        return (self.keys(batch.group, batch.time) <= self.tuning_up_to) & ~self.calibrates(batch)


@dataclass(frozen=True)
class Census:
    """What one pass over the targets tells."""

    rows: int  # the usable ones
    unlabelled: int
    weight: float
    lowest_keys: Array  # sorted
    highest_key: float

    @classmethod
    def take(cls, batches: Shards[Batch], split: Split, keys_to_keep: int) -> "Census":
        def count(batch: Batch) -> Census:
            used = batch.usable()
            keys = np.sort(split.keys(used.group, used.time))
            unlabelled, highest = int(np.isnan(batch.y).sum()), float(keys.max(initial=-math.inf))
            return cls(len(used), unlabelled, float(used.weight.sum()), keys[:keys_to_keep], highest)

        def add(a: Census, b: Census) -> Census:
            keys = np.sort(np.concatenate([a.lowest_keys, b.lowest_keys]), kind="stable")[:keys_to_keep]
            highest = max(a.highest_key, b.highest_key)
            return cls(a.rows + b.rows, a.unlabelled + b.unlabelled, a.weight + b.weight, keys, highest)

        return batches.reduce(count, add)

    def hold_out(self, base: Split, calibration_rows: int, tuning_rows: int) -> Split:
        """About this many rows for each part. Whole groups go together, and the last always trains."""
        if calibration_rows == 0:
            return self._with_tuning(base, base.calibration, tuning_rows)
        spare = self._spare_keys(base)
        return self._with_tuning(base, (-math.inf, float(spare[:calibration_rows][-1])), tuning_rows)

    def folds(self, base: Split, count: int, tuning_rows: int) -> list[Split]:
        """Splits in which every row calibrates once. The census must have kept every key."""
        self._spare_keys(base)
        distinct = np.unique(self.lowest_keys)
        ranges = [(float(fold[0]), float(fold[-1])) for fold in np.array_split(distinct, min(count, len(distinct)))]
        return [self._with_tuning(base, keys, tuning_rows) for keys in ranges]

    def _spare_keys(self, base: Split) -> Array:
        spare = self.lowest_keys[self.lowest_keys < self.highest_key]
        if len(spare) == 0:
            unit = "time" if base.by_time else "sample" if self.rows == 1 else "group"
            raise ValueError(
                f"The data has only 1 {unit}, so nothing can be held out to calibrate on. "
                "Give more, or set calibration=None."
            )
        return np.asarray(spare)

    def _with_tuning(self, base: Split, calibration: tuple[float, float], rows: int) -> Split:
        keys = self.lowest_keys[(self.lowest_keys < calibration[0]) | (self.lowest_keys > calibration[1])]
        last = keys[-1] if len(self.lowest_keys) == self.rows else self.highest_key
        keys = keys[keys < last][:rows]
        return Split(base.seed, base.by_time, calibration, float(keys[-1]) if len(keys) else -math.inf)


def check_labelled(usable: int, unlabelled: int) -> None:
    """Refuse a table with nothing to learn from, and count the rows that lack a target."""
    if usable == 0:
        cause = f"all {unlabelled:,} lack a target" if unlabelled else "it is empty, or every weight is zero"
        raise ValueError(f"The data has no rows to use: {cause}. Check the table, and any filter on it.")
    if unlabelled:
        warn(f"Dropped {unlabelled:,} of {usable + unlabelled:,} rows that have no target.")

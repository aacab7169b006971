"""Which rows train, which tune and which calibrate.

Every row has a key: a hash of its group (or position), or under ``order_by`` minus its time. The
rows with the smallest keys are held out. So a row's part depends on that row alone, and a group is
never divided.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from torch import Tensor

from scalerfm._runtime import Context
from scalerfm._tables import Batch
from scalerfm_solvers._machine import Array, warn
from scalerfm_solvers._shards import BLOCK_ROWS, Rows, Shards, uniform

_NEVER = 1e300  # a key that is not held out


@dataclass(frozen=True)
class SplitOptions:
    order_by: tuple[str, ...]
    horizon: float | None  # in the time's own units, which for timestamps are seconds
    horizon_is_duration: bool  # so that the time must be a timestamp
    max_tuning_rows: int | None
    max_calibration_rows: int | None
    spares_classes: bool = False  # whether y is a class, of which each must train
    # A tenth each is the usual trade: four fifths of the rows train, and the caps soon apply.
    tuning_share: float = 0.1
    calibration_share: float = 0.1  # unless the user gives one
    least_rows_to_tune: int = 100  # whose tenth is `LEAST_TUNING_ROWS`
    cross_fitted_rows: int = 2_000  # up to here, exact fits are quick, and no row can be spared
    folds: int = 4  # intervals score about 1% worse than with five, and with three 3%


@dataclass(frozen=True)
class Horizon:
    """How far ahead of its data a model is asked to predict."""

    span: float
    seed: int

    def cutoffs(self, rows: Rows) -> Tensor:
        """For each row, a moment up to one span before it. It is predicted from what was known then."""
        return rows.time - self.span * rows.draws(self.seed)


@dataclass(frozen=True)
class Split:
    seed: int
    by_time: bool
    calibration: tuple[float, float] = (math.inf, math.inf)  # a closed range of keys
    tuning_up_to: float = -math.inf
    spared: tuple[int, ...] = ()  # groups that train whatever their keys

    def keys(self, batch: Batch) -> Array:
        keys = -batch.time if self.by_time else uniform(batch.group, self.seed)
        return np.where(np.isin(batch.group, self.spared), _NEVER, keys) if self.spared else keys

    def calibrates(self, batch: Batch) -> Array:
        return _within(self.keys(batch), self.calibration)

    def tunes(self, batch: Batch) -> Array:
        return (self.keys(batch) <= self.tuning_up_to) & ~self.calibrates(batch)

    def without_calibration_rows(self, batch: Batch) -> Batch:
        return batch.where(~self.calibrates(batch))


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
            usable = batch.usable()
            unlabelled = int(batch.unlabelled.sum())
            keys, counts = tally(split.keys(usable), np.ones(len(usable)))
            return cls(len(usable), unlabelled, float(usable.weight.sum()), keys, counts)

        def add(a: Census, b: Census) -> Census:
            keys, counts = tally(np.r_[a.keys, b.keys], np.r_[a.counts, b.counts])
            unlabelled = a.unlabelled + b.unlabelled
            return cls(a.rows + b.rows, unlabelled, a.weight + b.weight, keys, counts)

        return batches.reduce_on_threads(count, add)

    def key_at(self, rank: int) -> float:
        """The key of the row with this rank, from 0."""
        return float(self.keys[self.counts.cumsum().searchsorted(rank, "right")])


@dataclass(frozen=True)
class Splitter:
    """Draws the splits of one table. Whole groups go together, and one at least trains."""

    options: SplitOptions
    census: Census
    unsplit: Split  # in which every row trains
    horizon: Horizon | None
    last_of_classes: tuple[tuple[float, int], ...]  # the largest key in each, and its group

    @classmethod
    def of(
        cls, targets: Shards[Batch], n_rows: int, options: SplitOptions, context: Context
    ) -> Self:
        """One pass. Only the keys that may be held out are kept, with a block's worth to spare."""
        unsplit = Split(context.seed("split"), by_time=bool(options.order_by))
        most_held_out = (options.max_tuning_rows or n_rows) + (
            options.max_calibration_rows or n_rows
        )
        census = Census.take(
            targets, unsplit, n_rows if unsplit.by_time else most_held_out + BLOCK_ROWS
        )
        check_labelled(census.rows, census.unlabelled)
        last = _last_of_classes(targets, unsplit) if options.spares_classes else ()
        if not unsplit.by_time:
            return cls(options, census, unsplit, None, last)
        latest_tenth = census.key_at(census.rows // 10) - census.key_at(0)
        horizon = Horizon(float(options.horizon or latest_tenth), context.seed("horizon"))
        return cls(options, census, unsplit, horizon, last)

    def hold_out(self, calibration_share: float, tune: bool) -> Split:
        rows = self._rows(calibration_share, self.options.max_calibration_rows)
        calibration = self.unsplit.calibration
        if rows:
            self._require_two_keys()
            calibration = -math.inf, _reach(self.census.keys, self.census.counts, rows)
        split = self._split(calibration, tune)
        reach = max(split.tuning_up_to, calibration[1] if rows else -math.inf)
        return replace(
            split, spared=tuple(group for key, group in self.last_of_classes if key <= reach)
        )

    def folds(self, count: int, tune: bool) -> list[Split]:
        """Splits in which every row calibrates once. The census must have kept every key."""
        self._require_two_keys()
        keys = self.census.keys
        folds = np.array_split(keys, min(count, len(keys)))
        return [self._split((float(fold[0]), float(fold[-1])), tune) for fold in folds]

    def calibration_rows(self, split: Split) -> int:
        return int(self.census.counts[_within(self.census.keys, split.calibration)].sum())

    def _split(self, calibration: tuple[float, float], tune: bool) -> Split:
        split = replace(self.unsplit, calibration=calibration)
        if not tune or self.census.rows < self.options.least_rows_to_tune:
            return split
        rows = self._rows(self.options.tuning_share, self.options.max_tuning_rows)
        free = ~_within(self.census.keys, calibration)
        return replace(
            split, tuning_up_to=_reach(self.census.keys[free], self.census.counts[free], rows)
        )

    def _rows(self, share: float, cap: int | None) -> int:
        """A window in time is never cut short, but sampled later."""
        rows = math.ceil(share * self.census.rows)
        return rows if cap is None or self.unsplit.by_time else min(rows, cap)

    def _require_two_keys(self) -> None:
        if len(self.census.keys) >= 2:
            return
        unit = "time" if self.unsplit.by_time else "sample" if self.census.rows == 1 else "group"
        raise ValueError(
            f"The data has only 1 {unit}, so nothing can be held out to calibrate on. "
            "Give more, or set calibration=None."
        )


def _last_of_classes(targets: Shards[Batch], split: Split) -> tuple[tuple[float, int], ...]:
    """If that row is held out, so is its whole class."""

    def last(batch: Batch) -> dict[float, tuple[float, int]]:
        batch = batch.usable()
        keys = split.keys(batch)
        order = keys.argsort()[::-1]
        codes, firsts = np.unique(batch.y[order], return_index=True)
        rows = order[firsts]
        return {code: (keys[row], batch.group[row]) for code, row in zip(codes, rows, strict=True)}

    found = targets.reduce(last, lambda a, b: a | {c: max(b[c], a.get(c, b[c])) for c in b})
    return tuple((float(key), int(group)) for key, group in found.values())


def _reach(keys: Array, counts: Array, rows: int) -> float:
    """The key up to which there are this many rows, stopping short of the last key."""
    if len(keys) < 2:
        return -math.inf
    place = int(counts.cumsum().searchsorted(rows))
    return float(keys[min(place, len(keys) - 2)])


def _within(keys: Array, bounds: tuple[float, float]) -> Array:
    return (bounds[0] <= keys) & (keys <= bounds[1])


def check_labelled(usable: int, unlabelled: int) -> None:
    """Refuse a table with nothing to learn from, and count the rows that lack a target."""
    if usable == 0:
        cause = "it is empty, or every weight is zero"
        if unlabelled:
            cause = f"all {unlabelled:,} lack a target"
        raise ValueError(
            f"The data has no rows to use: {cause}. Check the table, and any filter on it."
        )
    if unlabelled:
        warn(f"Dropped {unlabelled:,} of {usable + unlabelled:,} rows that have no target.")

"""Split conformal calibration: for each level, an order statistic of the scores of unseen rows.

With N scores, level δ takes rank ⌈(N + 1) δ⌉ from the median up and ⌊(N + 1) δ⌋ below it. If a new
row is exchangeable with those N, each tail is then missed with probability at most its nominal one
(Vovk, Gammerman and Shafer, 2005). Calibration by group does the same within each group.

Rows count by their weights. Rank r is then the score that a share r / (N + 1) of the weight stays
within, counting the new row's weight as beyond every score (Tibshirani, Barber, Candès and Ramdas,
2019). That weight is not known, so the mean weight of an observation's row stands in for it.

A fit costs N log N, in memory that does not grow with N. A query is a binary search.
"""

import math
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from scalerfm._conformal.errors import Errors
from scalerfm._conformal.selection import SortedRuns
from scalerfm._io import is_url
from scalerfm_solvers._machine import Array

LEAST_GROUP_ROWS = 100  # a round number above the 39 that a 95% interval needs
MOST_GROUPS = 10_000  # arbitrary: it stops a column of identifiers from filling memory
_SPOOLED_BYTES = 1 << 22  # stay in memory, so that a default fit needs no writable folder

# These three bound the size of a saved model. Their values are arbitrary.
_ALL_KEPT = 1 << 16  # up to this many scores, every one is kept
_ALL_KEPT_IN_GROUP = 1 << 12  # the same for each group
_LEVELS_KEPT = 2_000  # beyond: the ranks of every multiple of 1 / this, and finer tails

# All three are far above float64's rounding, and otherwise arbitrary.
_RANK_SLACK = 1e-7  # (1 - 0.95) / 2 is not exactly 0.025
_WEIGHT_SLACK = 0.01  # of a row's weight, for the rounding of a long running sum
_TIE_SLACK = 1e-9  # rounding must not push a row whose score ties with the quantile outside it

# One sort orders several series of values, which are numbered like this.
_NOVELTY, _POOLED, _FIRST_GROUP = range(3)

Labels = tuple[list[str | None], Array]  # the distinct labels, and each row's place among them


@dataclass(frozen=True)
class Scored:
    """A block of calibration rows."""

    score: Array
    z: Array  # the residual over the uncalibrated std
    novelty: Array
    labels: Labels | None = None
    errors: Errors | None = None
    weight: Array | float = 1.0


@dataclass(frozen=True)
class Scores:
    """Some or all order statistics of `count` scores. A rank that was not kept rounds outwards."""

    count: int
    ranks: Array  # from 1, increasing, with the first and the last
    values: Array
    std_scale: float  # the root mean square of the rows' z

    def supports(self, levels: Array) -> Array:
        """Whether there are enough scores to guarantee each level."""
        rank = _rank(self.count, levels)
        return np.asarray((rank >= 1) & (rank <= self.count))

    def at(self, levels: Array) -> Array:
        """The score of each level. One that is not supported gets the most extreme score."""
        rank = _rank(self.count, levels).clip(1, self.count)
        kept_below = self.ranks.searchsorted(rank, "right") - 1
        kept_above = self.ranks.searchsorted(rank)
        lower_tail = levels < 0.5
        value = self.values[np.where(lower_tail, kept_below, kept_above)]
        outwards = np.where(lower_tail, -_TIE_SLACK, _TIE_SLACK)
        return np.asarray(value + outwards * (1 + np.abs(value)))

    def threshold(self, coverage: float) -> float:
        """The score that a new row stays within so often. Infinite if there are too few to say."""
        rank = math.ceil((self.count + 1) * coverage - _RANK_SLACK)
        if rank > self.count:
            return math.inf
        value = float(self.values[self.ranks.searchsorted(rank)])
        return value + _TIE_SLACK * (1 + abs(value))

    def level(self, scores: Array) -> Array:
        """The inverse of `at`: the largest level whose score is at most each of these."""
        lowered = self.values - 2 * _TIE_SLACK * (1 + np.abs(self.values))
        reached = lowered.searchsorted(scores, "right")
        levels = np.concatenate([[0], self.ranks, [self.count + 1]]) / (self.count + 1)
        # Below the median ranks round down, so a score serves every level short of the next one's.
        below_next = np.minimum(levels[reached + 1], 0.5) - 10 * _RANK_SLACK / (self.count + 1)
        in_lower_tail = np.where(reached > 0, below_next, 0.0)
        return np.where(levels[reached] >= 0.5, levels[reached], in_lower_tail)


@dataclass(frozen=True)
class Calibration:
    """The map from levels to scores, for all the rows together and for each large group."""

    pooled: Scores
    novelty_threshold: float  # the novelty that 99% of the calibration rows stay within
    by: str | None = None  # the column that holds the groups
    labels: tuple[str | None, ...] = ()  # the groups that were large enough to stand alone
    groups: tuple[Scores, ...] = ()
    errors: Errors | None = None  # for totals. None before format 4

    @classmethod
    def fit_each(
        cls, blocks: Iterable[list[Scored]], by: str | None = None, scratch_dir: Any = None
    ) -> list[Self | None]:
        """A calibration for each kind of score that the blocks have, or None for one that no row has.

        It takes one pass. Scratch disk takes 48 bytes a row, or 72 with groups.
        """
        is_local = scratch_dir is not None and not is_url(scratch_dir)
        folder = str(Path(scratch_dir).expanduser()) if is_local else None
        with ExitStack() as stack:
            kinds: list[_Series] = []
            for block in blocks:
                for _ in block[len(kinds) :]:
                    scratch = stack.enter_context(
                        tempfile.SpooledTemporaryFile(_SPOOLED_BYTES, dir=folder)
                    )
                    kinds.append(_Series(SortedRuns(scratch), by))
                for series, scored in zip(kinds, block, strict=True):
                    series.add(scored)
            return [cls._of(series) if series.sums else None for series in kinds]

    @classmethod
    def _of(cls, series: "_Series") -> Self:
        """Groups that no column names are classes, each of which stands alone however small it is."""
        least_rows = 1 if series.by is None else LEAST_GROUP_ROWS
        n_series = _FIRST_GROUP + len(series.numbers)
        sums = [_Sums(*series.sums[number].tolist()) for number in range(n_series)]
        novelty, pooled, *groups = _order_statistics(series.runs, sums)
        by_label = zip(series.numbers, groups, strict=True)
        large = {label: group for label, group in by_label if group.count >= least_rows}
        return cls(
            pooled,
            float(novelty.values[0]),
            series.by,
            tuple(large),
            tuple(large.values()),
            series.errors,
        )

    def with_sharing_of(self, earlier: "Calibration | None") -> Self:
        """Rows without their groups or times cannot show what those share, so totals keep the errors that did."""

        def shows_them(errors: Errors | None) -> bool:
            return errors is not None and (errors.grouped or errors.timed)

        if earlier is None or shows_them(self.errors) or not shows_them(earlier.errors):
            return self
        return replace(self, errors=earlier.errors)

    def require(self, levels: Array, asked: str) -> None:
        """Refuse levels that need more rows than there were. ``asked`` names the user's request."""
        unsupported = levels[~self.pooled.supports(levels)]
        if len(unsupported):
            thinnest_tail = np.minimum(unsupported, 1 - unsupported).min()
            needed = math.ceil(1 / thinnest_tail - 1 - _RANK_SLACK)
            raise ValueError(
                f"{asked} needs at least {needed:,} calibration rows, "
                f"but the model has {self.pooled.count:,}. "
                "Ask for a less extreme level, call calibrate() on more rows, or raise calibration_fraction."
            )

    def place(self, labels: Labels) -> Array:
        """Each row's place in `groups`, with -1 for a small or unseen group."""
        distinct, index = labels
        places = {label: place for place, label in enumerate(self.labels)}
        return np.array([places.get(label, -1) for label in distinct], np.int64)[index]

    def thresholds(self, coverage: float) -> Array:
        """Of each group. Place -1 finds the pooled one."""
        return np.array([scores.threshold(coverage) for scores in (*self.groups, self.pooled)])

    def missed(self, scores: Array, place: Array, miss_rates: Array, two_sided: bool) -> Array:
        """(n, rates) whether each score lies outside the interval, or the set, that aims at each rate."""
        if not two_sided:
            thresholds = np.stack([self.thresholds(1 - rate) for rate in miss_rates], 1)
            return np.asarray(scores[:, None] > thresholds[place])
        tails = np.r_[miss_rates / 2, 1 - miss_rates / 2]
        lower, upper = np.split(self.scores(tails, place), 2, axis=1)
        return np.asarray((scores[:, None] < lower) | (scores[:, None] > upper))

    def std_scale(self, place: Array) -> Array:
        """(n,) the factor on each row's std. Place -1 finds the pooled one."""
        scales = np.array([scores.std_scale for scores in (*self.groups, self.pooled)])
        return np.asarray(scales[place])

    def scores(self, levels: Array, place: Array) -> Array:
        """(n, levels). Past its own extreme, a group takes the pooled score if that is further."""
        pooled = self.pooled.at(levels)
        out: Array = np.tile(pooled, (len(place), 1))
        for each in np.unique(place[place >= 0]):
            group = self.groups[each]
            own = group.at(levels)
            further = np.where(levels < 0.5, np.minimum(own, pooled), np.maximum(own, pooled))
            out[place == each] = np.where(group.supports(levels), own, further)
        return out

    def levels(self, scores: Array, place: Array) -> Array:
        """The inverse of `scores`, for one score a row."""
        out: Array = self.pooled.level(scores)
        for each in np.unique(place[place >= 0]):
            group = self.groups[each]
            rows = place == each
            own = group.level(scores[rows])
            pooled = out[rows]

            one_rank = 1 / (group.count + 1)
            above_all = own > 1 - 1.5 * one_rank  # halfway between the levels of the last two ranks
            below_all = own == 0
            own = np.where(above_all, np.maximum(own, pooled), own)
            short_of_first = one_rank * (1 - 10 * _RANK_SLACK)
            out[rows] = np.where(below_all, np.minimum(pooled, short_of_first), own)
        return out


def _rank(count: int, levels: Array) -> Array:
    """The conformal rank of each level, from 1. It lies outside 1..count if there are too few."""
    place = (count + 1) * levels
    rounded_down = np.floor(place + _RANK_SLACK)
    rounded_up = np.ceil(place - _RANK_SLACK)
    return np.asarray(np.where(levels < 0.5, rounded_down, rounded_up), np.int64)


def ranks_to_keep(count: int, all_up_to: int) -> Array:
    if count <= all_up_to:
        return np.arange(1, count + 1)
    # The tails have the levels 0.0004, 0.0003, 0.0002, 0.0001, 0.00009 and so on.
    tails = np.outer(10.0 ** -np.arange(4, 13), np.arange(1, 10)).ravel()
    levels = np.concatenate([np.arange(1, _LEVELS_KEPT) / _LEVELS_KEPT, tails, 1 - tails])
    return np.unique(_rank(count, levels).clip(1, count))


class _Sums(NamedTuple):
    """Over the rows of one series."""

    rows: float
    weight: float
    squared_weight: float
    squared_z: float  # weighted

    def places(self, ranks: Array) -> Array:
        """The running weight at which each rank's score is reached. Equal weights give the rank itself."""
        new_weight = self.squared_weight / self.weight
        reached = ranks / (self.rows + 1) * (self.weight + new_weight)
        slack = _WEIGHT_SLACK * new_weight
        in_lower_tail = 2 * ranks < self.rows + 1
        return np.where(in_lower_tail, reached - new_weight + slack, reached - slack)

    @property
    def std_scale(self) -> float:
        return math.sqrt(self.squared_z / self.weight) or 1.0


class _Series:
    """Blocks of scores as sorted runs, with each series' `_Sums`, and a sample of the errors."""

    def __init__(self, runs: SortedRuns, by: str | None) -> None:
        self.runs = runs
        self.by = by
        self.numbers: dict[str | None, int] = {}  # of the groups' series
        self.sums: defaultdict[int, Array] = defaultdict(lambda: np.zeros(len(_Sums._fields)))
        self.errors: Errors | None = None

    def add(self, block: Scored) -> None:
        if not (n := len(block.score)):
            return
        series = [np.full(n, _NOVELTY), np.full(n, _POOLED)]
        values = [block.novelty, block.score]
        if block.labels is not None:
            distinct, index = block.labels
            present, index = np.unique(index, return_inverse=True)
            own = [
                self.numbers.setdefault(distinct[code], _FIRST_GROUP + len(self.numbers))
                for code in present
            ]
            series.append(np.array(own)[index])
            values.append(block.score)
        if len(self.numbers) > MOST_GROUPS:
            raise ValueError(
                f"by={self.by!r} has more than {MOST_GROUPS:,} groups. Use a coarser column."
            )

        if block.errors is not None:
            self.errors = block.errors.sampled_with(self.errors)
        weight = np.broadcast_to(block.weight, n)
        self.runs.add(np.concatenate(series), np.concatenate(values), np.tile(weight, len(series)))
        terms = np.ones(n), weight, weight**2, weight * block.z**2
        for each in series:
            sums = np.stack([np.bincount(each, term) for term in terms], 1)
            for number in np.unique(each).tolist():
                self.sums[number] += sums[number]


def _order_statistics(runs: SortedRuns, sums: list[_Sums]) -> list[Scores]:
    """Those of each series, in one merge. Of the novelty, only the 99th percentile is kept."""
    counts = [int(each.rows) for each in sums]
    n_rows = counts[_POOLED]
    ranks = [np.array([n_rows - n_rows // 100]), ranks_to_keep(n_rows, _ALL_KEPT)]
    ranks += [ranks_to_keep(count, _ALL_KEPT_IN_GROUP) for count in counts[_FIRST_GROUP:]]

    values = runs.select(list(map(_Sums.places, sums, ranks)))
    return list(map(Scores, counts, ranks, values, [each.std_scale for each in sums]))

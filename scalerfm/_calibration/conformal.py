"""The conformal step: for each level, an order statistic of the scores of rows that nothing else has seen.

With N scores, level δ takes rank ⌈(N + 1) δ⌉ from the median up and ⌊(N + 1) δ⌋ below it. If a new row is
exchangeable with those N, each tail is then missed with probability at most its nominal one (Vovk, Gammerman
and Shafer, 2005).
"""

import math
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from scalerfm._calibration.selection import SortedRuns
from scalerfm_solvers._machine import Array

LEAST_GROUP_ROWS = 100
MOST_GROUPS = 10_000
_LEVELS_KEPT = 2_000  # beyond `_ALL_KEPT` scores: the ranks of every multiple of 1 / this, and finer tails
_ALL_KEPT, _ALL_KEPT_IN_GROUP = 1 << 16, 1 << 12
_RANK_SLACK = 1e-7  # (1 - 0.95) / 2 is not exactly 0.025
_TIE_SLACK = 1e-9  # rounding must not push a row whose score ties with the quantile outside it

Labels = tuple[list[str | None], Array]  # the distinct labels, and each row's place among them


@dataclass(frozen=True)
class Scored:
    """A block of calibration rows."""

    score: Array
    z: Array  # the residual over the uncalibrated std
    novelty: Array
    labels: Labels | None = None


@dataclass(frozen=True)
class Scores:
    """Some or all of the order statistics of `count` scores. A rank that was not kept rounds outwards."""

    count: int
    ranks: Array  # from 1, increasing, with the first and the last
    values: Array
    std_scale: float

    def supports(self, levels: Array) -> Array:
        rank = _rank(self.count, levels)
        return np.asarray((rank >= 1) & (rank <= self.count))

    def at(self, levels: Array) -> Array:
        """A level that the scores cannot support gets the most extreme of them."""
        rank, lower = _rank(self.count, levels).clip(1, self.count), levels < 0.5
        value = self.values[np.where(lower, self.ranks.searchsorted(rank, "right") - 1, self.ranks.searchsorted(rank))]
        return np.asarray(value + np.where(lower, -_TIE_SLACK, _TIE_SLACK) * (1 + np.abs(value)))

    def level(self, scores: Array) -> Array:
        """The largest level whose score is at most each of these."""
        reached = (self.values - 2 * _TIE_SLACK * (1 + np.abs(self.values))).searchsorted(scores, "right")
        ranks = np.concatenate([[0], self.ranks, [self.count + 1]]) / (self.count + 1)
        below_next = np.minimum(ranks[reached + 1], 0.5) - 10 * _RANK_SLACK / (self.count + 1)
        return np.where(ranks[reached] >= 0.5, ranks[reached], np.where(reached > 0, below_next, 0.0))


@dataclass(frozen=True)
class Calibration:
    pooled: Scores
    novelty_threshold: float
    by: str | None = None
    labels: tuple[str | None, ...] = ()  # the groups that were large enough to stand alone
    groups: tuple[Scores, ...] = ()

    @classmethod
    def fit(cls, blocks: Iterable[Scored], by: str | None = None, scratch_dir: Any = None) -> Self:
        """One pass over the rows, in memory that does not grow with them. Scratch disk takes 48 bytes a row."""
        # Series 0 is the novelty, 1 the pooled scores, and the groups follow.
        series: dict[str | None, int] = {}
        sums: defaultdict[int, Array] = defaultdict(lambda: np.zeros(2))  # rows, and Σ z²
        with tempfile.TemporaryFile(dir=scratch_dir and Path(scratch_dir).expanduser()) as scratch:
            runs = SortedRuns(scratch)
            for block in blocks:
                n = len(block.score)
                ids, values = [np.zeros(n, np.int64), np.ones(n, np.int64)], [block.novelty, block.score]
                if block.labels is not None:
                    numbers = [series.setdefault(label, len(series) + 2) for label in block.labels[0]]
                    ids, values = [*ids, np.array(numbers)[block.labels[1]]], [*values, block.score]
                if len(series) > MOST_GROUPS:
                    raise ValueError(f"by={by!r} has more than {MOST_GROUPS:,} groups. Use a coarser column.")
                runs.add(np.concatenate(ids), np.concatenate(values))
                for each in ids:
                    counts, squares = np.bincount(each), np.bincount(each, block.z**2)
                    for number in np.flatnonzero(counts).tolist():
                        sums[number] += counts[number], squares[number]
            _, pooled, *groups = scores = _select(runs, [sums[number] for number in range(len(series) + 2)])

        novelty = scores[0].values[0]
        large = [(label, group) for label, group in zip(series, groups, strict=True) if group.count >= LEAST_GROUP_ROWS]
        return cls(pooled, float(novelty), by, tuple(label for label, _ in large), tuple(group for _, group in large))

    def require(self, levels: Array, asked: str) -> None:
        if len(unsupported := levels[~self.pooled.supports(levels)]):
            needed = math.ceil(1 / np.minimum(unsupported, 1 - unsupported).min() - 1 - _RANK_SLACK)
            raise ValueError(
                f"{asked} needs at least {needed:,} calibration rows, but the model has {self.pooled.count:,}. "
                "Ask for less, call calibrate() on more rows, or raise calibration_fraction."
            )

    def place(self, labels: Labels) -> Array:
        """Each row's place in `groups`, with -1 for a small or unseen group."""
        places = {label: place for place, label in enumerate(self.labels)}
        return np.array([places.get(label, -1) for label in labels[0]], np.int64)[labels[1]]

    def std_scale(self, place: Array) -> Array:
        return np.asarray(np.array([scores.std_scale for scores in (*self.groups, self.pooled)])[place])

    def scores(self, levels: Array, place: Array) -> Array:
        """(n, levels). Past its own extreme score, a group takes the pooled one if that is further out."""
        pooled = self.pooled.at(levels)
        out: Array = np.tile(pooled, (len(place), 1))
        for each in np.unique(place[place >= 0]):
            own = self.groups[each].at(levels)
            further = np.where(levels < 0.5, np.minimum(own, pooled), np.maximum(own, pooled))
            out[place == each] = np.where(self.groups[each].supports(levels), own, further)
        return out

    def levels(self, scores: Array, place: Array) -> Array:
        """The inverse of `scores`, for one score a row."""
        out: Array = self.pooled.level(scores)
        for each in np.unique(place[place >= 0]):
            group, rows = self.groups[each], place == each
            own, edge = group.level(scores[rows]), 1 / (group.count + 1)
            high = np.where(own > 1 - 1.5 * edge, np.maximum(own, out[rows]), own)
            out[rows] = np.where(own == 0, np.minimum(out[rows], edge * (1 - 10 * _RANK_SLACK)), high)
        return out


def _rank(count: int, levels: Array) -> Array:
    place = (count + 1) * levels
    return np.asarray(np.where(levels < 0.5, np.floor(place + _RANK_SLACK), np.ceil(place - _RANK_SLACK)), np.int64)


def _ranks_to_keep(count: int, all_up_to: int) -> Array:
    if count <= all_up_to:
        return np.arange(1, count + 1)
    # The tails have the levels 0.0004, 0.0003, 0.0002, 0.0001, 0.00009 and so on.
    tails = np.outer(10.0 ** -np.arange(4, 13), np.arange(1, 10)).ravel()
    levels = np.concatenate([np.arange(1, _LEVELS_KEPT) / _LEVELS_KEPT, tails, 1 - tails])
    return np.unique(_rank(count, levels).clip(1, count))


def _select(runs: SortedRuns, sums: list[Array]) -> list[Scores]:
    counts = [int(count) for count, _ in sums]
    ranks = [np.array([counts[0] - counts[0] // 100]), _ranks_to_keep(counts[1], _ALL_KEPT)]
    ranks += [_ranks_to_keep(count, _ALL_KEPT_IN_GROUP) for count in counts[2:]]
    starts = np.cumsum([0, *counts[:-1]])
    selected = runs.select(np.concatenate([start + each - 1 for start, each in zip(starts, ranks, strict=True)]))
    values = np.split(selected, np.cumsum([len(each) for each in ranks[:-1]]))
    scales = [math.sqrt(squares / max(count, 1)) or 1.0 for count, squares in sums]
    return list(map(Scores, counts, ranks, values, scales))

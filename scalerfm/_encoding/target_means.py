"""Target means of many-level categories, and of their pairs.

A training row never meets its own target: it reads the table that was computed without its fold.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from scalerfm_solvers._machine import Array

FOLDS = 5  # arbitrary. This is also the "fold" of a row that took no part
_CODE_BITS = 24  # more than any category's codes need
_LEAST_RATIO = 1e-3  # of either variance to the other; arbitrary
_LEAST_SPREAD = 0.2  # of the target's: means that explain less are not scaled up further; arbitrary


class Tally(NamedTuple):
    """Sums of weight, weight · y, weight · y² and rows, for each distinct key · FOLDS + fold."""

    slots: Array
    sums: Array

    @classmethod
    def of(cls, keys: Array, fold: Array, y: Array, weight: Array) -> "Tally":
        known = ~np.isnan(y)
        sums = np.stack([weight, weight * y, weight * y * y, np.ones(len(y))])
        return cls._merge((keys * FOLDS + fold)[known], sums[:, known])

    def plus(self, other: "Tally") -> "Tally":
        slots = np.concatenate([self.slots, other.slots])
        return self._merge(slots, np.hstack([self.sums, other.sums]))

    def of_common_keys(self, least_rows: int, most: int | None) -> "Tally":
        """At ``most`` so many of the commonest, each with ``least_rows``."""
        keys, index = np.unique(self.slots // FOLDS, return_inverse=True)
        rows = np.bincount(index, self.sums[-1], len(keys))
        is_common = rows >= least_rows
        is_common[np.argsort(-rows, kind="stable")[most or len(keys) :]] = False
        return Tally(self.slots[is_common[index]], self.sums[:, is_common[index]])

    @classmethod
    def _merge(cls, slots: Array, sums: Array) -> "Tally":
        distinct, index = np.unique(slots, return_inverse=True)
        return cls(distinct, np.stack([np.bincount(index, each, len(distinct)) for each in sums]))


def joint_keys(codes: Array, members: Sequence[int]) -> Array:
    """One key a row, from one or two columns of codes."""
    keys = codes[:, members[0]].astype(np.int64)
    return keys if len(members) == 1 else keys << _CODE_BITS | codes[:, members[1]]


@dataclass(frozen=True)
class TargetMeans:
    members: tuple[int, ...]  # one or two of the many-level categories
    keys: Array  # sorted
    means: (
        Array  # (FOLDS + 1, keys + 1), or only the last row. The last column is for an unseen key
    )

    @classmethod
    def fit(cls, members: tuple[int, ...], tally: Tally) -> Self:
        """Shrink each level's mean to the average ȳ by empirical Bayes, then scale to unit spread.

            mean = Σ w (y - ȳ) / (Σ w + within / between)

        The variances within and between levels are moment estimates of a one-way random-effects
        model. Row f of the table sums over all folds but f. The cost is O(keys · FOLDS).
        """
        keys, index = np.unique(tally.slots // FOLDS, return_inverse=True)
        if not len(keys):
            return cls(members, np.array([-1]), np.zeros((FOLDS + 1, 2), np.float32))
        sums = np.zeros((3, FOLDS + 1, len(keys) + 1))
        sums[:, tally.slots % FOLDS, index] = tally.sums[:3]
        weight, first, second = sums.sum(1, keepdims=True) - sums
        total = weight[-1].sum()
        average = first[-1].sum() / total
        first -= average * weight
        explained = (first[-1, :-1] ** 2 / weight[-1, :-1]).sum()
        unexplained = second[-1].sum() - total * average**2 - explained
        within = max(unexplained, 0) / max(total - len(keys), 1)
        between = max((explained - within * len(keys)) / total, _LEAST_RATIO * within, 1e-12)
        means = first / (weight + max(within / between, _LEAST_RATIO))
        spread = np.sqrt(weight[-1] @ means[-1] ** 2 / total)
        return cls(members, keys, (means / max(spread, _LEAST_SPREAD)).astype(np.float32))

    def encode(self, codes: Array, fold: Array | int = FOLDS) -> Array:
        """A new row reads the last row of the table, which a model without rows keeps alone."""
        keys = joint_keys(codes, self.members)
        place = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        column = np.where(self.keys[place] == keys, place, len(self.keys))
        return np.asarray(self.means[fold - FOLDS - 1, column])

"""Target means of many-level categories, and of their pairs.

A training row never meets its own target: it reads the table that was computed without its fold.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from scalerfm_solvers._machine import Array

FOLDS = 5  # this is also the "fold" of a row that took no part


class Tally(NamedTuple):
    """Sums of weight, weight · y and weight · y², for each distinct key · FOLDS + fold."""

    slots: Array
    sums: Array

    @classmethod
    def of(cls, keys: Array, fold: Array, y: Array, weight: Array) -> "Tally":
        return cls._merge(keys * FOLDS + fold, np.stack([weight, weight * y, weight * y * y]))

    def plus(self, other: "Tally") -> "Tally":
        return self._merge(np.concatenate([self.slots, other.slots]), np.hstack([self.sums, other.sums]))

    @classmethod
    def _merge(cls, slots: Array, sums: Array) -> "Tally":
        distinct, index = np.unique(slots, return_inverse=True)
        return cls(distinct, np.stack([np.bincount(index, each, len(distinct)) for each in sums]))


def joint_keys(codes: Array, members: Sequence[int]) -> Array:
    """One key a row, from one or two columns of codes."""
    keys = codes[:, members[0]].astype(np.int64)
    return keys if len(members) == 1 else keys << 24 | codes[:, members[1]]


@dataclass(frozen=True)
class TargetMeans:
    members: tuple[int, ...]  # one or two of the many-level categories
    keys: Array  # sorted
    means: Array  # (FOLDS + 1, keys + 1), and the last column is for an unseen key

    @classmethod
    def fit(cls, members: tuple[int, ...], tally: Tally) -> Self:
        """Shrink each mean by empirical Bayes: as if the level had within / between more rows, all average."""
        keys, index = np.unique(tally.slots // FOLDS, return_inverse=True)
        sums = np.zeros((3, FOLDS + 1, len(keys) + 1))
        sums[:, tally.slots % FOLDS, index] = tally.sums
        weight, first, second = sums.sum(1, keepdims=True) - sums
        total = weight[-1].sum()
        average = first[-1].sum() / total
        first -= average * weight
        explained = (first[-1, :-1] ** 2 / weight[-1, :-1]).sum()
        within = max(second[-1].sum() - total * average**2 - explained, 0) / max(total - len(keys), 1)
        between = max((explained - within * len(keys)) / total, 1e-3 * within, 1e-12)
        means = first / (weight + max(within / between, 1e-3))
        spread = np.sqrt(weight[-1] @ means[-1] ** 2 / total)
        # A category that explains almost nothing is not blown up to unit spread.
        return cls(members, keys, (means / max(spread, 0.2)).astype(np.float32))

    def encode(self, codes: Array, fold: Array) -> Array:
        keys = joint_keys(codes, self.members)
        place = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        return np.asarray(self.means[fold, np.where(self.keys[place] == keys, place, len(self.keys))])

"""The rows that trees train on, a sample at a time, and their folds."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from scalerfm._runtime import Context
from scalerfm._trees.boosting import features_of
from scalerfm._trees.options import TreeOptions
from scalerfm._trees.redundant import redundant_indicators
from scalerfm_solvers._machine import HOST, Array, moved, over_chunks
from scalerfm_solvers._shards import Rows, Shards, gather, sample, uniform

_THREAD_ROWS = 8_192  # arbitrary


@dataclass(frozen=True)
class Samples:
    """Disjoint samples that together hold every row. They lie on the host, with the trees' features for x."""

    first: Rows  # in random order
    shards: Shards[Rows]
    redundant: list[int]  # features that are zeroed on a long table, and then cost nothing
    seed: int

    @classmethod
    def of(cls, shards: Shards[Rows], width: int, options: TreeOptions, context: Context) -> Self:
        seed = context.seed("trees")
        rows = moved(sample(shards, most_tree_rows(width, options), seed), HOST)
        redundant = []
        if len(rows) > options.long_rows:
            redundant = redundant_indicators(rows.x.numpy(), rows.levels.numpy())
        return cls(_with_features(rows, redundant), shards, redundant, seed)

    def rows_left(self) -> int:
        """After the first sample."""
        return self.shards.reduce(len) - len(self.first)

    def later(self) -> Iterator[Rows]:
        """Of equal sizes, and none larger than the first. Each takes a pass over the table."""
        count = math.ceil(self.rows_left() / len(self.first))
        edges = np.linspace(float(self.first.draws(self.seed).max()), 1, count + 1)
        return map(self._drawn_between, edges[:-1].tolist(), edges[1:].tolist())

    def _drawn_between(self, low: float, high: float) -> Rows:
        seed, redundant = self.seed, self.redundant

        def pick(rows: Rows) -> Rows:
            draws = rows.draws(seed)
            return _with_features(rows[(low < draws) & (draws <= high)], redundant)

        return gather(self.shards.on_host().map_on_threads(pick))


def _with_features(rows: Rows, redundant: list[int]) -> Rows:
    features = torch.empty(len(rows), features_of(rows[:0]).shape[1])

    def fill(part: slice) -> None:
        features[part] = features_of(rows[part])
        features[part, redundant] = 0

    over_chunks(fill, len(rows), _THREAD_ROWS)
    return rows.at(features)


def most_tree_rows(width: int, options: TreeOptions) -> int:
    count = min(options.most_rows, options.most_values // max(width, 1))
    return 3 * count if options.thorough else count


def folds_of(rows: Rows, window: float | None, options: TreeOptions, seed: int) -> Array:
    count = options.n_folds(len(rows))
    if not window:
        return (uniform(rows.group.numpy(), seed + 1) * count).astype(np.int64)
    age = (rows.time.max() - rows.time).numpy()
    return np.asarray(age // min(window, age.max() / (2 * count) or 1) % count, np.int64)

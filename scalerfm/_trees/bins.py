"""Thresholds that tell nothing of any one row.

LightGBM puts a threshold halfway between two rows' values. So it is given only each row's bin, and
the bins' edges lie halfway between the means of two runs of rows.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from scalerfm._encoding import microaggregated
from scalerfm._trees.forest import Forest
from scalerfm_solvers._machine import Array

_MOST_BINS = 254  # which LightGBM's 255 keep apart


@dataclass(frozen=True)
class Bins:
    edges: tuple[Array, ...]  # of each feature, increasing

    @classmethod
    def of(cls, x: Array, least_rows: int) -> Self:
        """For (n, d) features. One with few values gets an edge beside each that a whole run has."""

        def edges(values: Array) -> Array:
            means = np.unique(microaggregated(values, least_rows))
            if len(means) > _MOST_BINS:
                means = np.unique(microaggregated(values, least_rows, _MOST_BINS))
            return np.asarray((means[:-1].astype(np.float64) + means[1:]) / 2)

        return cls(tuple(map(edges, x.T)))

    def __call__(self, x: Array) -> Array:
        """(n, d) the number of edges below each value."""
        binned = np.empty(x.shape, np.float32)
        for place, edges in enumerate(self.edges):
            binned[:, place] = edges.searchsorted(x[:, place])
        return binned

    def restored(self, forest: Forest) -> Forest:
        """From a forest on the bins to the same on the features."""
        starts = np.cumsum([0, *map(len, self.edges)])
        splits = forest.children[:, 0] != forest.children[:, 1]
        places = starts[forest.features[splits]] + forest.thresholds[splits].astype(np.int64)
        thresholds = np.zeros_like(forest.thresholds)
        thresholds[splits] = np.concatenate(self.edges)[places]
        return replace(forest, thresholds=thresholds)

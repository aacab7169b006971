"""Recognising rows: a hash of each, and a sample of a table's hashes that is chosen by value.

The smallest k distinct hashes (a bottom-k sketch) hold every copy of the rows that they sample. So
they show how often rows repeat, and whether another table holds the same rows.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from scalerfm._encoding.columns import Category
from scalerfm._encoding.encoder import Encoder
from scalerfm._tables import Batch, content
from scalerfm_solvers._machine import Array
from scalerfm_solvers._shards import Shards, scramble

_KEYS = 1 << 16  # arbitrary: 1 MB, which samples one in 16 of a million rows
_LOW_HALF = np.uint64(2**32 - 1)


def case_keys(encoder: Encoder, batch: Batch) -> Array:
    """uint64 hashes of the features."""
    features = np.zeros(len(batch), np.uint64)
    for column in encoder.columns:
        values = batch.columns[column.name]
        if isinstance(column, Category):
            features = scramble(features ^ _bits(column.codes(values)))
        elif column.outputs:
            features = scramble(features ^ _bits(content(values, f"column {column.name!r}")))
    return features


def row_keys(encoder: Encoder, batch: Batch) -> Array:
    """uint64. The high half hashes the features, and the low half the target too."""
    features = case_keys(encoder, batch)
    whole = features
    for y in batch.y.T if batch.y.ndim == 2 else [batch.y]:
        whole = scramble(whole ^ _bits(np.where(np.isnan(y), np.inf, y)))
    return np.asarray((features & ~_LOW_HALF) | (whole & _LOW_HALF))


def _feature_keys(keys: Array) -> Array:
    return np.asarray(keys & ~_LOW_HALF)


def _bits(values: Array) -> Array:
    return np.add(values, 0.0, dtype=np.float64).view(np.uint64)  # adding makes -0 into 0


@dataclass(frozen=True)
class Sketch:
    keys: Array  # the smallest distinct ones, sorted
    counts: Array  # the rows that have each

    @classmethod
    def of(cls, keys: Array) -> Self:
        distinct, counts = np.unique(keys, return_counts=True)
        return cls(distinct[:_KEYS], counts[:_KEYS])

    def __add__(self, other: "Sketch") -> "Sketch":
        distinct, index = np.unique(np.concatenate([self.keys, other.keys]), return_inverse=True)
        counts = np.bincount(index, np.concatenate([self.counts, other.counts]), len(distinct))
        return Sketch(distinct[:_KEYS], counts[:_KEYS].astype(np.int64))

    @property
    def copied_share(self) -> float:
        """Of the rows, those that have a copy. It is also the chance that a new row has one."""
        return float(self.counts[self.counts > 1].sum() / self.counts.sum())

    @property
    def pairs_of_copies(self) -> float:
        """Ordered pairs of sampled rows that are equal in features and target."""
        return _pairs(self.counts)

    @property
    def pairs_with_equal_features(self) -> float:
        _, same_features = np.unique(_feature_keys(self.keys), return_inverse=True)
        return _pairs(np.bincount(same_features, self.counts))

    def matches(self, keys: Array) -> tuple[int, int]:
        """How many of these rows the sketch can judge, and how many of those its table holds."""
        if len(self.keys) == _KEYS:
            keys = keys[keys <= self.keys[-1]]
        return len(keys), int(np.isin(keys, self.keys).sum())


def chance_of_equal_targets(targets: Shards[Batch]) -> float:
    """For two different rows, and of several outputs the first."""
    counts = targets.reduce(lambda batch: Sketch.of(scramble(batch.output(0).y + 0.0))).counts
    return _pairs(counts) / max(_pairs(counts.sum(keepdims=True)), 1)


def _pairs(counts: Array) -> float:
    return float((counts * (counts - 1.0)).sum())

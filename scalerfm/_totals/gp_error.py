"""The variance that the GP's covariances add to a total, without their matrix.

With a = weight × the function's std, and draws e of each row's error over its sd, it is

    Σ_{i ≠ j} aᵢ aⱼ corr(i, j) = E[(Σ a e)² - Σ (a e)²].

The mean is taken over a fixed set of draws. Those are functions of the row alone, so blocks add up,
in memory that grows only with the keys.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from scalerfm_solvers._machine import Array

DRAWS = 128  # which give the sd of a total's shared error to about 8%


@dataclass(frozen=True)
class DrawnSums:
    """For each key."""

    sums: Array  # (keys, draws) Σ a e
    squares: Array  # (keys,) the mean of Σ (a e)²

    @classmethod
    def of(cls, scores: Array, keys: Array, a: Array) -> Self:
        """From (n, draws) e, in order of the distinct keys."""
        distinct, index = np.unique(keys, return_inverse=True)
        shape = len(distinct), len(keys)
        summing = csr_array((a, (index, np.arange(len(keys)))), shape)
        mean_squares = np.einsum("ij,ij->i", scores, scores, dtype=np.float64) / scores.shape[1]
        return cls(summing @ scores, np.bincount(index, a**2 * mean_squares, len(distinct)))

    @classmethod
    def joined(cls, parts: list[Self], index: Array, n_keys: int) -> Self:
        """``index`` has the place, among all the keys, of each part's keys in turn."""
        sums = np.zeros((n_keys, parts[0].sums.shape[1]))
        squares = np.zeros(n_keys)
        ends = np.cumsum([len(part.squares) for part in parts])
        for part, places in zip(parts, np.split(index, ends[:-1]), strict=True):
            sums[places] += part.sums
            squares[places] += part.squares
        return cls(sums, squares)

    @property
    def shared_variance(self) -> Array:
        return np.asarray(np.square(self.sums).mean(1) - self.squares)

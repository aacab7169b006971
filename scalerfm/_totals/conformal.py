"""The conformal step for totals.

The held-out rows are added up into totals of about the size that is asked for: windows of the same
width, or as many groups or rows. Each one's error is divided by the sd that `Sharing` gives it, and
an interval's half-width is its own sd times the conformal quantile of those ratios' sizes.

Where too few such totals fit among the held-out rows, the quantile is that of the largest size
that has enough, and no less than a normal's. The part of the variance that rests on only a few
groups or windows then takes Student's quantile.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from scalerfm._conformal import Errors
from scalerfm._totals.sharing import Sharing, cell_sums, width_above, windows
from scalerfm_solvers._machine import Array

# Times the least number of totals that a level needs. With fewer sums of many independent units,
# a normal's quantile is the better estimate. Arbitrary.
_PLENTY = 5


class Multipliers(NamedTuple):
    """Of the sd, for totals of one size."""

    usual: float
    scarce: float  # for the part of the variance that rests on few cells
    lacking: int | None  # the held-out groups or windows, if they are too few


@dataclass(frozen=True)
class TotalsCalibration:
    errors: Errors
    sharing: Sharing
    coverage: float

    @property
    def needed(self) -> int:
        """The least N with ⌈(N + 1) coverage⌉ ≤ N."""
        return math.ceil(1 / (1 - self.coverage) - 1 - 1e-7)

    @property
    def unit(self) -> str:
        return "windows" if self.errors.timed else "groups" if self.errors.grouped else "rows"

    def sizes(self, units: Array, spans: Array) -> Array:
        """Of totals that have these numbers of groups or rows, and last so long."""
        return width_above(spans) if self.errors.timed else 2 ** np.floor(np.log2(units))

    def half_widths(self, variance: Array, parts: Array, multipliers: Multipliers) -> Array:
        n_cells = np.array(list(map(len, self.sharing.cells)))
        few = np.flatnonzero(n_cells[: self.sharing.partitions.first_column] < self.needed)
        scarce = parts[few].sum(0).clip(0, variance)
        squared = multipliers.usual**2 * (variance - scarce) + multipliers.scarce**2 * scarce
        return np.asarray(np.sqrt(squared))

    def multipliers(self, size: float) -> Multipliers:
        if (quantile := self._quantile(size)) is not None:
            return Multipliers(quantile, quantile, None)
        level = (1 + self.coverage) / 2
        smaller = (self._quantile(each) for each in self._sizes if each < size)
        usual = max(next(filter(None, smaller), 0.0), float(ndtri(level)))
        count = len(np.unique(self._keys(size if self.errors.timed else 1)))
        scarce = max(usual, float(stdtrit(max(count - 1, 1), level)))
        return Multipliers(usual, scarce, count if count < self.needed else None)

    @cached_property
    def _sizes(self) -> list[float]:
        """Largest first."""
        if self.errors.timed:
            return list(self.sharing.partitions.widths)
        return [2.0**power for power in reversed(range(len(self.errors.z).bit_length()))]

    def _keys(self, size: float) -> Array:
        """The held-out total of this size that each row is in. Groups' hashes are in no order."""
        traits = self.errors.traits
        if self.errors.timed:
            return windows(traits.time, size)
        if self.errors.grouped:
            return np.asarray(np.unique(traits.group, return_inverse=True)[1] // int(size))
        return np.arange(len(traits.group)) // int(size)

    def _quantile(self, size: float) -> float | None:
        if size not in self._quantiles:
            self._quantiles[size] = self._conformal_quantile(size)
        return self._quantiles[size]

    def _conformal_quantile(self, size: float) -> float | None:
        errors = self.errors
        keys = self._keys(size)
        distinct, index = np.unique(keys, return_inverse=True)
        is_one_unit = errors.timed or size == 1
        if len(distinct) < self.needed * (1 if is_one_unit else _PLENTY):
            return None
        std = errors.std * (errors.std_scale or 1)  # as calibrated
        sums = cell_sums(keys, self.sharing.partitions.cells(errors.traits), std)
        variance, _ = self.sharing.variances(sums, distinct)
        ratios = np.abs(np.bincount(index, errors.z * errors.std)) / np.sqrt(variance + 1e-300)
        rank = math.ceil((len(ratios) + 1) * self.coverage - 1e-7)
        return float(np.sort(ratios)[max(rank, 1) - 1])

    @cached_property
    def _quantiles(self) -> dict[float, float | None]:
        return {}

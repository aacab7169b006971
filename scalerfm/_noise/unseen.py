"""The uncertainty of a row that lacks a value: a null, or a level that the model does not know.

Such a row is encoded as if its value were typical, so it looks ordinary to the posterior. To learn
what that costs, each column is hidden in some held-out rows. The variance v is then added that
makes those rows covered again. With errors e, the model's sd s, and the c for which c s covers a
share δ of complete rows,

    v = max over δ of the δ-quantile of (e² - c² s²) / z²,

where z is the normal's half-width for δ. The shifts that hiding causes give the correlations
between columns, for rows that lack several.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtri

from scalerfm._encoding import microaggregated
from scalerfm_solvers._machine import Array

_COVERAGES = np.array([0.5, 0.8, 0.95])  # arbitrary
_NORMAL_MULTIPLES = ndtri((1 + _COVERAGES) / 2)
_NEGLIGIBLE = 0.1  # arbitrary: a rise in variance that widens an interval by 5%


class Trial(NamedTuple):
    """m held-out rows, first whole and then with each of k columns hidden. Standardised."""

    errors: Array  # (m, 1 + k)
    sd: Array


class Doubt(NamedTuple):
    """Of n rows."""

    variance: Array  # to add, in standardised units
    causes: Array  # (n, columns) what each row lacks that matters


@dataclass(frozen=True)
class UnseenValues:
    columns: tuple[str, ...]  # first the k that were tried, and then lesser ones
    covariance: Array  # (k, k)
    lesser_variances: Array
    matters: Array  # (columns,) whether lacking that one alone deserves a flag
    least_variance: float  # that is worth adding

    @classmethod
    def fit(
        cls,
        columns: tuple[str, ...],
        importances: Array,
        familiar: Array,
        trial: Trial,
        held_out: bool,
        least_rows: int = 1,
    ) -> Self:
        """Lacking a ``familiar`` column is common in training, so is flagged only if it widens.

        Unless the rows were ``held_out``, their errors are too small, and the model's sd stands in.
        """
        whole, hidden = np.split(trial.errors, [1], axis=1)
        shifts = hidden - whole
        squared_shifts = np.square(shifts).mean(0)
        if held_out:
            expected = np.square(whole).mean(0)
            multiples = np.quantile(np.abs(whole[:, 0]) / trial.sd[:, 0], _COVERAGES)
        else:
            expected = np.square(trial.sd[:, 1:]).mean(0)
            multiples = _NORMAL_MULTIPLES

        rise = np.square(hidden).mean(0) - expected
        least = _NEGLIGIBLE * float(expected.min())
        hurts = rise > least
        variances = np.where(
            hurts, _needed_variances(trial, multiples, least_rows), rise.clip(min=0)
        )
        # A column that hardly moves the mean needs little, whatever the sampling error says.
        variances = np.minimum(variances, np.where(hurts, 4, 1) * squared_shifts)

        sizes = np.sqrt(variances / (squared_shifts + 1e-300))
        covariance = (shifts * sizes).T @ (shifts * sizes) / len(shifts)
        k = len(variances)
        lesser = importances[k:] * variances.sum() / (importances[:k].sum() or 1)
        matters = np.r_[hurts & ~familiar[:k], np.zeros(len(lesser), bool)]
        return cls(columns, covariance, lesser, matters, least)

    def doubt(self, lacking: Array, variance: Array) -> Doubt:
        """For (n, columns) marks of what each row lacks, and the variance that it has without them."""
        tried, lesser = np.split(lacking, [len(self.covariance)], axis=1)
        added = ((tried @ self.covariance) * tried).sum(1) + lesser @ self.lesser_variances
        widened = added > np.maximum(_NEGLIGIBLE * variance, self.least_variance)
        causes = lacking & self.matters
        together = widened & ~causes.any(1)
        causes[together] = lacking[together]
        return Doubt(np.where(widened, added, 0.0), causes)


def _needed_variances(trial: Trial, multiples: Array, least_rows: int) -> Array:
    """(k,) the formula above."""
    needed = np.zeros(trial.errors.shape[1] - 1)
    for coverage, c, z in zip(_COVERAGES, multiples, _NORMAL_MULTIPLES, strict=True):
        excess = np.square(trial.errors[:, 1:]) - np.square(c * trial.sd[:, 1:])
        excess = microaggregated(excess, least_rows)
        needed = np.maximum(needed, np.quantile(excess, coverage, axis=0) / z**2)
    return needed

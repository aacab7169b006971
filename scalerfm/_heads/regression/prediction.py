"""The predictive distributions of a batch of rows."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from scipy.special import ndtr, ndtri

from scalerfm._conformal import Calibration
from scalerfm._encoding import Target
from scalerfm._heads.base import Predicted
from scalerfm._heads.regression.draws import LEVELS, function_draws, observation_draws
from scalerfm._quantiles import Curves
from scalerfm._tables import Batch
from scalerfm_solvers._machine import Array

# Arbitrary. A widened row's quantiles are tabulated at these normal scores.
_WIDENING_GRID = np.linspace(-4, 4, 65)


def gaussian_nll(y: Array, mean: Array, std: Array) -> Array:
    """(n,) -log N(y; mean, std²)."""
    return np.asarray(np.log(std * np.sqrt(2 * np.pi)) + ((y - mean) / std) ** 2 / 2)


@dataclass(frozen=True)
class Prediction(Predicted):
    """For n rows, in the target's units."""

    power = None  # of a count's deviance

    std: Array
    function_std: Array
    curves: Curves
    added_variance: Array  # for what they lack, in standardised units
    target: Target
    calibration: Calibration | None
    place: Array  # each row's calibration group

    def at(self, rows: Array) -> "Prediction":
        by_row = "far_out", "mean", "std", "function_std", "added_variance", "place"
        return replace(
            self,
            lacking={name: marks[rows] for name, marks in self.lacking.items()},
            curves=self.curves[rows],
            **{name: getattr(self, name)[rows] for name in by_row},
        )

    def quantiles(self, levels: Array) -> Array:
        """(n, levels)."""
        quantiles = self._calibrated(levels, slice(None))
        if len(rows := self._widened_rows):
            scores = np.tile(ndtri(levels), (len(rows), 1))
            quantiles[rows] = self._widened_curves.at(torch.from_numpy(scores)).numpy()
        return self.target.restore(quantiles)

    def joint_intervals(self, tails: Array) -> Array:
        """(n, 2). One output's own interval covers all the outputs."""
        return self.quantiles(tails)

    def function_draws(self, scores: Array) -> Array:
        """(n, s) values of the function, from standard normal scores. Each rests on its own row alone."""
        return function_draws(self.mean, self.function_std, self.target, scores)

    def observation_draws(self, scores: Array) -> Array:
        """(n, s) new observations, from standard normal scores."""
        return observation_draws(self.mean, self.std, self.quantiles(LEVELS), scores)

    def cdf(self, y: Array) -> Array:
        """The largest level whose quantile is at most each row's y."""
        standardised = torch.from_numpy(self.target.standardise(y))
        scores = self.curves.score(standardised).numpy()
        if self.calibration is None:
            levels = ndtr(scores)
        else:
            levels = self.calibration.levels(scores, self.place)
        if len(rows := self._widened_rows):
            levels[rows] = ndtr(self._widened_curves.score(standardised[rows]).numpy())
        low, high = self.target.limits
        return np.where(y >= high, 1.0, np.where(y < low, 0.0, levels))

    def are_below(self, batch: Batch, levels: Array) -> Array:
        """(n, levels) whether each target is at or under each quantile."""
        return np.asarray(batch.y[:, None] <= self.quantiles(levels))

    def nll(self, y: Array) -> Array:
        return gaussian_nll(y, self.mean, self.std)

    def deviance(self, batch: Batch) -> Array:
        """(n,) a normal's."""
        return np.asarray((batch.y - self.mean) ** 2)

    def _calibrated(self, levels: Array, rows: Array | slice) -> Array:
        place = self.place[rows]
        if self.calibration is None:
            scores = np.tile(ndtri(levels), (len(place), 1))
        else:
            scores = self.calibration.scores(levels, place)
        return self.curves[rows].at(torch.from_numpy(scores)).numpy()

    @cached_property
    def _widened_rows(self) -> Array:
        return np.flatnonzero(self.added_variance)

    @cached_property
    def _widened_curves(self) -> Curves:
        """Over normal scores. A quantile's distance from the median adds to a normal's in squares."""
        rows = self._widened_rows
        quantiles = self._calibrated(ndtr(_WIDENING_GRID), rows)
        median = quantiles[:, [len(_WIDENING_GRID) // 2]]
        added = _WIDENING_GRID * np.sqrt(self.added_variance[rows, None])
        knots = median + np.sign(_WIDENING_GRID) * np.hypot(quantiles - median, added)
        return Curves(torch.tensor(_WIDENING_GRID), torch.from_numpy(knots))

"""The predictive distributions of a batch of counts or amounts."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr, ndtri, xlogy

from scalerfm._conformal import Calibration
from scalerfm._encoding import CountTarget
from scalerfm._heads.base import Predicted
from scalerfm._heads.counts.laws import Law
from scalerfm._tables import Batch
from scalerfm_solvers._machine import Array
from scalerfm_solvers._shards import uniform

_TIES_SEED = 0x71E5
_GRID = np.linspace(-6, 6, 241)  # the normal scores at which a calibration is tabulated for draws
_STANDARD_ERRORS = 3.0  # of a calibrated level, within which draws keep to the law


@dataclass(frozen=True)
class CountPrediction(Predicted):
    """For n rows, each over its own exposure. The calibration maps a level to a normal score of the law."""

    std: Array
    function_std: Array
    law: Law
    power: float  # of the deviance
    counts: CountTarget
    calibration: Calibration | None
    place: Array  # each row's calibration group

    def at(self, rows: Array) -> "CountPrediction":
        law = self.law
        by_row = "far_out", "mean", "std", "function_std", "place"
        return replace(
            self,
            lacking={name: marks[rows] for name, marks in self.lacking.items()},
            law=replace(law, mean=law.mean[rows], own=law.own[rows], excess=law.excess[rows]),
            **{name: getattr(self, name)[rows] for name in by_row},
        )

    def quantiles(self, levels: Array) -> Array:
        """(n, levels). A mass makes an interval cover more than it was asked to."""
        return self.law.quantiles(self._scores(levels))

    def joint_intervals(self, tails: Array) -> Array:
        return self.quantiles(tails)

    def cdf(self, y: Array) -> Array:
        """The largest level whose quantile is at most each row's y."""
        scores = self.law.score(y)
        levels = (
            ndtr(scores)
            if self.calibration is None
            else self.calibration.levels(scores, self.place)
        )
        return np.where(y < 0, 0.0, np.where(self.mean == 0, 1.0, levels))

    def untied_scores(self, batch: Batch) -> Array:
        """What the conformal step ranks. A row on a mass gets a level at random within it, by its position."""
        return self.law.score(batch.y, uniform(batch.position, _TIES_SEED))

    def are_below(self, batch: Batch, levels: Array) -> Array:
        """(n, levels) whether each target is under each quantile, with ties broken at random."""
        return np.asarray(self.untied_scores(batch)[:, None] <= self._scores(levels))

    def nll(self, y: Array) -> Array:
        return np.asarray(-self.law.log_density(y))

    def deviance(self, batch: Batch) -> Array:
        """(n,) that of the rate, times the exposure. For counts, that is the count's own."""
        exposure, power = batch.exposures, self.power
        y, mean = self.counts.check(batch).y / exposure, self.mean / exposure
        if power == 1:
            return np.asarray(2 * exposure * (xlogy(y, y / mean) - y + mean))
        saturated = y ** (2 - power) / ((1 - power) * (2 - power))
        own = mean ** (2 - power) / (2 - power) - y * mean ** (1 - power) / (1 - power)
        return np.asarray(2 * exposure * (saturated + own))

    def function_draws(self, normal: Array) -> Array:
        """From (n, s) standard normal draws: log-normal, with the mean and the function's std."""
        sd = np.sqrt(np.log1p((self.function_std / self.mean.clip(min=1e-300)) ** 2))[:, None]
        return np.asarray(self.mean[:, None] * np.exp(sd * normal - sd**2 / 2))

    def observation_draws(self, normal: Array) -> Array:
        """From (n, s) standard normal draws: the law's, wherever the calibration cannot tell it is wrong.

        A calibrated level has a sampling error, which among rare events would be much of the mean.
        """
        if (calibration := self.calibration) is None:
            return self.law.quantiles(normal)
        scores = np.empty(normal.shape)
        for place in np.unique(self.place):
            own = self.place == place
            scores[own] = np.interp(normal[own], _GRID, _clearly_calibrated(calibration, place))
        return self.law.quantiles(scores)

    def _scores(self, levels: Array) -> Array:
        if self.calibration is None:
            return np.tile(ndtri(levels), (len(self.mean), 1))
        return self.calibration.scores(levels, self.place)


def _clearly_calibrated(calibration: Calibration, place: int) -> Array:
    """The scores nearest to `_GRID` that lie in a confidence band of the calibrated ones, by Wilson's formula."""
    ranked = calibration.pooled if place < 0 else calibration.groups[place]
    levels, slack = ndtr(_GRID), _STANDARD_ERRORS**2 / ranked.count
    reach = np.sqrt(slack * levels * (1 - levels) + slack**2 / 4)
    low, high = ((levels + slack / 2 + side * reach) / (1 + slack) for side in (-1, 1))
    least = np.where(low * (ranked.count + 1) >= 1, ranked.at(low), -np.inf)
    most = np.where((1 - high) * (ranked.count + 1) >= 1, ranked.at(high), np.inf)
    return np.asarray(_GRID.clip(least, most))

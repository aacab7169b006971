"""The predictive distributions of a batch of rows."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import ndtr, ndtri

from scalerfm._calibration import Calibration, Curves, Scored
from scalerfm._encoding import Target
from scalerfm._tables import Batch, labels
from scalerfm_solvers._machine import Array


@dataclass(frozen=True)
class Prediction:
    """For n rows, in the target's units."""

    mean: Array
    std: Array
    function_std: Array
    novelty: Array  # in units of the model's threshold, so that cross-fitted models can be pooled
    extrapolating: Array
    curves: Curves
    target: Target
    calibration: Calibration | None
    place: Array  # each row's calibration group

    def quantiles(self, levels: Array) -> Array:
        """(n, levels)."""
        if self.calibration is None:
            scores = np.tile(ndtri(levels), (len(self.mean), 1))
        else:
            scores = self.calibration.scores(levels, self.place)
        return self.target.restore(self.curves.at(torch.from_numpy(scores)).numpy())

    def cdf(self, y: Array) -> Array:
        """The largest level whose quantile is at most each row's y."""
        scores = self._scores(y)
        if self.calibration is None:
            levels = ndtr(scores)
        else:
            levels = self.calibration.levels(scores, self.place)
        low, high = self.target.limits
        return np.where(y >= high, 1.0, np.where(y < low, 0.0, levels))

    def scored(self, batch: Batch) -> Scored:
        """What calibration needs of an uncalibrated prediction."""
        groups = None if batch.by is None else labels(batch.by, "by")
        # An absurd target keeps its rank, on which the guarantee rests, but would rule the std.
        z = np.where(self.target.absurd(batch.y), 1.0, (batch.y - self.mean) / self.std)
        return Scored(self._scores(batch.y), z, self.novelty, groups)

    def _scores(self, y: Array) -> Array:
        return self.curves.score(torch.from_numpy(self.target.standardise(y))).numpy()

"""A regression's forecasts in standardised units, before the calibration."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from scalerfm._encoding import Target
from scalerfm._heads.new_levels import Departure
from scalerfm._heads.regression.hurdle import Hurdle
from scalerfm._quantiles import Curves, Stretch, spread_of
from scalerfm_solvers._machine import Array

_LEAST_SLOPE = 1e-12  # keeps knots apart in float64 where a model has no error at all


class Standardised(NamedTuple):
    """The uncalibrated forecasts of n rows, on the host."""

    mean: Array
    novelty: Array
    sd: Array
    function_share: Array  # of the variance
    curves: Curves
    trend: Array  # which the mean and the curves include
    hurdle: Hurdle | None = None  # if the target has masses

    @classmethod
    def of(cls, grid: Tensor, table: Array, trend: Array) -> Self:
        """From one table, which comes back from a card in one copy."""
        mean, novelty, sd, function_share = table[:, :4].T.copy()
        knots = torch.from_numpy(table[:, 4:] + trend[:, None]) + _LEAST_SLOPE * grid
        return cls(mean + trend, novelty, sd, function_share, Curves(grid, knots), trend)

    def stretched(self, stretches: tuple[Stretch, ...], trusted: Array) -> "Standardised":
        of_sd, of_quantiles = stretches
        factors = of_quantiles.factors(spread_of(self.curves), trusted)
        sd = self.sd * of_sd.factors(self.sd, trusted)
        return self._replace(sd=sd, curves=self.curves.stretched(factors))

    def departing(self, departure: Departure) -> "Standardised":
        """With the spread of rows of new levels. That of a target with masses follows from its mean."""
        forecast = self._replace(novelty=self.novelty * departure.novelty_factor)
        if self.hurdle is not None:
            return forecast
        factor = np.sqrt(departure.variance_factor)
        added_share = (1 - self.function_share) * departure.function_share
        return forecast._replace(
            sd=self.sd * factor,
            function_share=self.function_share + added_share,
            curves=self.curves.stretched(factor),
        )

    def with_masses(self, hurdle: Hurdle, target: Target) -> "Standardised":
        """With the curves of the masses and the interior together, and their sd about this mean."""
        values = target.standardised_masses
        mixture_mean, mixture_sd = hurdle.moments(
            values[np.isfinite(values)], hurdle.mean, hurdle.sd
        )
        sd = np.hypot(mixture_sd, mixture_mean - self.mean)
        return self._replace(sd=sd, curves=hurdle.whole_curves(target), hurdle=hurdle)

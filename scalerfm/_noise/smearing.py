"""The mean of a target that is modelled by its logarithm.

If the residual is normal with variance v, the mean is exp(μ + v / 2). A target that is often zero,
or is skewed even in logarithms, has another. So a gamma regression of held-out rows' ratios to that
formula, on a quadratic in μ and √v, gives each row a factor. With a constant alone, this would be
the smearing estimate of Duan (1983).
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import minimize

from scalerfm._encoding import Target, microaggregated
from scalerfm._noise.forecast import Forecast
from scalerfm_solvers._machine import Array

_PRIOR_SD = 0.3  # arbitrary: of each slope, in the logarithm of the factor for a standardised term
_MOST_SHARE = (
    0.05  # arbitrary: of a long table's mean that one row may make, since it may be a typo
)
_LARGEST_LOG = 30.0  # arbitrary, and far from overflow


@dataclass(frozen=True)
class Smearing:
    low: Array  # (2,) the range of μ and √v in training, beyond which the factor is flat
    high: Array
    slopes: Array  # (5,) of `_terms`
    intercept: float

    @classmethod
    def fit(cls, held_out: Forecast, target: Target, least_rows: int = 1) -> Self:
        mean, sd, y = (
            each.cpu().numpy() for each in (held_out.moments.mean, held_out.sd, held_out.rows.y)
        )
        log_ratios = target.spread * (y - target.log_normal_centre(mean, sd**2))
        ratios = _capped(np.exp(log_ratios.clip(-_LARGEST_LOG, _LARGEST_LOG)))

        low, high = np.quantile(
            microaggregated(np.c_[mean, sd], least_rows), [0.005, 0.995], axis=0
        )
        terms = _terms(mean, sd, low, high)
        centre = terms.mean(0)
        scale = terms.std(0) + 1e-6
        intercept, slopes = _gamma_regression((terms - centre) / scale, ratios)
        slopes = slopes / scale
        return cls(low, high, slopes, intercept - float(slopes @ centre))

    def log_factor(self, mean: Array, sd: Array) -> Array:
        return np.asarray(self.intercept + _terms(mean, sd, self.low, self.high) @ self.slopes)


def _terms(mean: Array, sd: Array, low: Array, high: Array) -> Array:
    a, b = (np.c_[mean, sd].clip(low, high) - (low + high) / 2).T
    return np.stack([a, b, a * a, a * b, b * b], 1)


def _capped(ratios: Array) -> Array:
    most = max(math.sqrt(len(ratios)), _MOST_SHARE * len(ratios))
    for _ in range(10):
        ratios = ratios.clip(max=most * ratios.mean())
    return ratios


def _gamma_regression(terms: Array, ratios: Array) -> tuple[float, Array]:
    """The intercept is profiled out, so that the ratios average exactly one after the fit."""
    dispersion = ratios.var() / ratios.mean() ** 2
    penalty = dispersion / (len(ratios) * _PRIOR_SD**2)

    def remaining(slopes: Array) -> Array:
        return np.asarray(ratios * np.exp(-(terms @ slopes).clip(-_LARGEST_LOG, _LARGEST_LOG)))

    def loss(slopes: Array) -> tuple[float, Array]:
        left = remaining(slopes)
        value = math.log(left.mean()) + penalty * float(slopes @ slopes) / 2
        return value, penalty * slopes - left @ terms / left.sum()

    slopes = minimize(loss, np.zeros(terms.shape[1]), jac=True, method="L-BFGS-B").x
    return math.log(remaining(slopes).mean()), slopes

"""Draws of new observations, which follow the calibrated quantiles and agree with the mean.

The two are fitted apart, and the furthest quantiles rest on one or two calibration rows, so the
quantiles alone imply another mean. Each row's law is therefore tilted, p(y) ∝ q(y) exp(λ y), which
is the least change in relative entropy that moves its mean. Under a heavy tail, that touches little
but the tail. The tilt stops where it would move a quantile's level by more than `_MOST_SHIFT`.

What that leaves in each row is small, but is much the same in all of them, and would add up in their
sum. So one more tilt, which all the rows share, gives the sum its mean.
"""

import numpy as np
from scipy.special import ndtr, softmax

from scalerfm._heads.regression.prediction import Prediction
from scalerfm_solvers._machine import Array

_SCORES = np.linspace(-4.5, 4.5, 361)  # arbitrary: the normal scores at which a law is tabulated
_LOG_CHANCES = -(_SCORES**2) / 2  # of each, up to a constant
# Half the median's own standard error with 625 calibration rows. The shared tilt may take the rest.
_MOST_SHIFT = 0.01
_FURTHEST = 50  # in std. By Chebyshev, only a typo among the calibration rows is often beyond
_LOG_TILTS = (-12.0, 4.0)  # the range of log(|λ| std) that is searched, in
_BISECTIONS = 14  # steps
# Of the shared λ std. The quantiles' sampling error asks for less: beyond, it is the mean that is
# wrong, as when `calibrate` has been given shifted rows.
_MOST_SHARED_TILT = 1.0


def observation_draws(prediction: Prediction, normal: Array) -> Array:
    """Turn (n, s) standard normal draws into each row's own."""
    mean = prediction.mean[:, None]
    std = prediction.std[:, None]
    quantiles = prediction.quantiles(ndtr(_SCORES))
    quantiles = quantiles.clip(mean - _FURTHEST * std, mean + _FURTHEST * std)
    deviations = (quantiles - mean) / std
    chances = _tilted_together(_tilted(deviations), deviations, prediction.std)
    levels = chances.cumsum(1) - chances / 2
    return np.reshape(list(map(np.interp, ndtr(normal), levels, quantiles)), normal.shape)


def _tilted_together(chances: Array, deviations: Array, std: Array) -> Array:
    """The (n, g) chances after one tilt, under which the rows' deviations sum to zero on average."""
    log_chances = np.log(chances + 1e-300)

    def tilted(tilt: float) -> Array:
        return np.asarray(softmax(log_chances + tilt * deviations, axis=1))

    tilt = 0.0
    for step in _MOST_SHARED_TILT * 0.5 ** np.arange(1, 1 + _BISECTIONS):
        tilt -= step * np.sign(std @ (tilted(tilt) * deviations).sum(1))
    return tilted(tilt)


def _tilted(deviations: Array) -> Array:
    """(n, g) the chance of each deviation from the mean."""
    untilted = softmax(_LOG_CHANCES)
    towards_mean = deviations * -np.sign(deviations @ untilted)[:, None]

    def chances(log_tilt: Array) -> Array:
        return np.asarray(softmax(_LOG_CHANCES + np.exp(log_tilt)[:, None] * towards_mean, axis=1))

    low, high = (np.full(len(deviations), end) for end in _LOG_TILTS)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        tried = chances(middle)
        past_the_mean = (tried * towards_mean).sum(1) > 0
        shift = np.abs((tried - untilted).cumsum(1)).max(1)
        too_far = past_the_mean | (shift > _MOST_SHIFT)
        low = np.where(too_far, low, middle)
        high = np.where(too_far, middle, high)
    return chances(low)

"""Draws of new observations, which follow the calibrated quantiles and agree with the mean.

The two are fitted apart, and the furthest quantiles rest on one or two calibration rows, so the
quantiles alone imply another mean. Each row's law is therefore tilted, p(y) ∝ q(y) exp(λ y), which
is the least change in relative entropy that moves its mean. Under a heavy tail, that touches little
but the tail. The tilt stops where it would move a quantile's level by more than `_MOST_SHIFT`.
"""

import numpy as np
from scipy.special import ndtr, softmax

from scalerfm._predict.prediction import Prediction
from scalerfm_solvers._machine import Array

_SCORES = np.linspace(-4.5, 4.5, 361)  # arbitrary: the normal scores at which a law is tabulated
_LOG_CHANCES = -(_SCORES**2) / 2  # of each, up to a constant
_MOST_SHIFT = 0.02  # arbitrary: the median's own standard error with 625 calibration rows
_FURTHEST = 50  # in std. By Chebyshev, only a typo among the calibration rows is often beyond
_LOG_TILTS = (-12.0, 4.0)  # the range of log(|λ| std) that is searched, in
_BISECTIONS = 14  # steps


def observation_draws(prediction: Prediction, normal: Array) -> Array:
    """Turn (n, s) standard normal draws into each row's own."""
    mean = prediction.mean[:, None]
    std = prediction.std[:, None]
    quantiles = prediction.quantiles(ndtr(_SCORES))
    quantiles = quantiles.clip(mean - _FURTHEST * std, mean + _FURTHEST * std)
    chances = _tilted((quantiles - mean) / std)
    levels = chances.cumsum(1) - chances / 2
    return np.reshape(list(map(np.interp, ndtr(normal), levels, quantiles)), normal.shape)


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

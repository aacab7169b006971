"""From normal scores to draws of the function, or of new observations, that agree with the mean.

An observation follows its row's calibrated quantiles. Those are fitted apart from the mean, and the
furthest rest on one or two calibration rows, so they imply another mean. Each row's law is therefore
tilted, p(y) ∝ q(y) exp(λ y), which is the least change in relative entropy that moves its mean. Under
a heavy tail, that touches little but the tail. The tilt stops where it would move a quantile's level by
more than `_MOST_SHIFT`.

What that leaves in each row is small, but is much the same in all of them, and would add up in their
sum. So one more tilt, which all the rows share, gives the sum its mean.
"""

from collections.abc import Callable

import numpy as np
import torch
from scipy.special import ndtr
from torch import Tensor

from scalerfm._encoding import Target
from scalerfm_solvers._machine import Array

# The normal scores at which a law is tabulated: out to 4.5, and closest where it has most weight.
_SCORES = 4.5 * np.sinh(np.linspace(-2, 2, 129)) / np.sinh(2)
LEVELS = ndtr(_SCORES)
_CHANCES = torch.from_numpy(np.diff(ndtr(np.r_[-np.inf, (_SCORES[1:] + _SCORES[:-1]) / 2, np.inf])))
# Half the median's own standard error with 625 calibration rows. The shared tilt may take the rest.
_MOST_SHIFT = 0.01
_FURTHEST = 50  # in std. By Chebyshev, only a typo among the calibration rows is often beyond
# Of the shared λ std. The quantiles' sampling error asks for less: beyond, it is the mean that is
# wrong, as when `calibrate` has been given shifted rows.
_MOST_SHARED_TILT = 1.0
_NEGLIGIBLE = 1e-4  # a gap in the mean, in std: a million draws would not show it
_MOST_STEPS = 20  # of each search
_ROOT_TAU = np.sqrt(2 * np.pi)


def observation_draws(mean: Array, std: Array, quantiles: Array, scores: Array) -> Array:
    """(n, s) from standard normal scores, for rows with these (n, g) quantiles at `LEVELS`."""
    mean = mean[:, None]
    std = std[:, None]
    quantiles = quantiles.clip(mean - _FURTHEST * std, mean + _FURTHEST * std)
    deviations = torch.from_numpy((quantiles - mean) / std)
    chances = _tilted_together(_tilted(deviations), deviations, torch.from_numpy(std[:, 0]))
    # Each score's level moves by as much as the tilt has moved the chance below it.
    moved = chances - _CHANCES
    levels = LEVELS + (moved.cumsum(1) - moved / 2).numpy()
    levels = np.maximum.accumulate(levels, 1)
    own_levels = torch.special.ndtr(torch.from_numpy(scores)).numpy()
    return np.reshape(list(map(np.interp, own_levels, levels, quantiles)), scores.shape)


def _tilted(deviations: Tensor) -> Tensor:
    """(n, g) the chance of each deviation from the mean, after two of Newton's steps on each row's λ."""
    tilt = deviations.new_zeros(len(deviations))
    chances = _CHANCES.expand_as(deviations)
    reach = deviations.abs().amax(1)
    for _ in range(2):
        gap, variance = _moments(chances, deviations)
        # A step may multiply a tail's chance by e⁴ at most. Newton's would overshoot a heavy one.
        tilt -= (gap / variance).clamp(-4 / reach, 4 / reach)
        chances = _with_tilt(_CHANCES, deviations, tilt[:, None])
    shift = (chances - _CHANCES).cumsum(1).abs().amax(1, keepdim=True)
    return _CHANCES.lerp(chances, _MOST_SHIFT / shift.clamp_min(_MOST_SHIFT))


def _tilted_together(chances: Tensor, deviations: Tensor, std: Tensor) -> Tensor:
    """The (n, g) chances after one tilt, under which the rows' deviations sum to zero on average.

    The search takes Newton's step, or else bisects.
    """
    shares = std / std.sum()
    low, high = -_MOST_SHARED_TILT, _MOST_SHARED_TILT
    tilt = 0.0
    tilted = chances
    for _ in range(_MOST_STEPS):
        gap, variance = (float(shares @ each) for each in _moments(tilted, deviations))
        if abs(gap) < _NEGLIGIBLE:
            break
        low, high = (low, tilt) if gap > 0 else (tilt, high)
        tilt -= gap / variance
        if not low < tilt < high:
            tilt = (low + high) / 2
        tilted = _with_tilt(chances, deviations, tilt)
    return tilted


def _with_tilt(chances: Tensor, deviations: Tensor, tilt: Tensor | float) -> Tensor:
    tilted = (tilt * deviations).exp_().mul_(chances)
    return tilted.div_(tilted.sum(1, keepdim=True))


def _moments(chances: Tensor, deviations: Tensor) -> tuple[Tensor, Tensor]:
    weighted = chances * deviations
    mean = weighted.sum(1)
    variance = weighted.mul_(deviations).sum(1) - mean.square()
    return mean, variance.clamp_min(1e-12)


def function_draws(mean: Array, std: Array, target: Target, scores: Array) -> Array:
    """(n, s) from standard normal scores. No observation shows the function's quantiles.

    So it is normal, or log-normal under a transform. It is clipped to the target's bounds, and
    shifted first so that it keeps its mean.
    """
    low, high = target.limits
    if target.transform is None:
        sd = std.clip(min=1e-150)

        def excess(shift: Array, over: float) -> Array:
            d = (mean - over) / sd + shift
            return np.asarray(sd * (d * ndtr(d) + np.exp(-(d.clip(-40, 40) ** 2) / 2) / _ROOT_TAU))

        shift = _shift(lambda shift: mean + sd * shift, excess, mean, low, high)
        values = mean[:, None] + sd[:, None] * (scores + shift[:, None])
        return np.asarray(values.clip(low, high))

    positive = (mean + target.shift).clip(min=1e-150)
    sd = np.sqrt(np.log1p((std / positive) ** 2)).clip(min=1e-150)

    def log_normal_excess(shift: Array, over: float) -> Array:
        bound = max(over + target.shift, 1e-300)
        d = (np.log(positive) - np.log(bound)) / sd + shift + sd / 2
        below = max(-(over + target.shift), 0)  # a bound that the transform never reaches
        return np.asarray(positive * np.exp(sd * shift) * ndtr(d) - bound * ndtr(d - sd) + below)

    def unclipped(shift: Array) -> Array:
        return np.asarray(positive * np.exp(sd * shift) - target.shift)

    shift = _shift(unclipped, log_normal_excess, mean, low, high)
    exponents = sd[:, None] * (scores + (shift - sd / 2)[:, None])
    return np.asarray((positive[:, None] * np.exp(exponents) - target.shift).clip(low, high))


def _shift(
    unclipped: Callable[[Array], Array],
    excess: Callable[[Array, float], Array],
    mean: Array,
    low: float,
    high: float,
) -> Array:
    """(n,) what to add to each row's normal scores, for its clipped values to have this mean.

    Both functions take the shifts: one gives the values' mean, and the other E max(value - bound, 0).
    The clipped mean is low + excess(low) - excess(high), and the search is a bisection.
    """
    shift = np.zeros(len(mean))
    if np.isinf(low) and np.isinf(high):
        return shift
    for step in 4 * 0.5 ** np.arange(1, _MOST_STEPS):
        from_below = unclipped(shift) if np.isinf(low) else low + excess(shift, low)
        clipped = from_below if np.isinf(high) else from_below - excess(shift, high)
        shift += step * np.sign(mean - clipped)
    return shift

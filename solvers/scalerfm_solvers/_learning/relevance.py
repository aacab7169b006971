"""A lengthscale for each column, by maximum a posteriori (automatic relevance determination).

With z = x / lengthscales, the loss is that of `likelihood` plus that of `RelevancePrior`. With
S = A⁻¹ - α α' / scale, the likelihood's part has

    d loss / d log lengthscaleⱼ = -Σᵢₖ Sᵢₖ slope(rᵢₖ) (zᵢⱼ - zₖⱼ)² / n.

An evaluation costs n³ + n² d. This is for a few hundred rows, so it stays on the host.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from scalerfm_solvers._kernels import distances, slope, value
from scalerfm_solvers._learning.likelihood import RIDGES, Hyperparameters, profiled, rms_distance
from scalerfm_solvers._machine import HOST, Array, moved
from scalerfm_solvers._shards import Rows

_LENGTHSCALES = (1e-2, 1e5)  # arbitrary bounds, as multiples of the prior's centre
_SMOOTH_RIDGE = 1e-3  # of the second start, whose lengthscales are the RMS distance. Arbitrary
_STOPPING = {"ftol": 1e-5, "gtol": 1e-3, "maxfun": 60}  # arbitrary
# A simulator has no noise. This is well above n ε, the rounding of a factorisation.
_LEAST_RIDGE = 1e-11


@dataclass(frozen=True)
class RelevancePrior:
    """A Cauchy density on the logarithm of each lengthscale, and of the ridge.

    On a dozen rows, the likelihood alone explains the target by one column and no noise, and is then
    sure of points that it knows nothing about. As in BoTorch's default prior, the lengthscales grow
    as √d, so that the distance between rows does not. The tails are heavy, so that more rows can
    still switch a column off, or find that a simulator has no noise.
    """

    lengthscale: float = 0.3  # times √d and the column's range: uniform rows then correlate by 0.3
    lengthscale_spread: float = 1.0
    ridge: float = 0.007  # the mode of BoTorch's prior
    ridge_spread: float = 2.0

    def loss(self, logarithms: Array) -> tuple[float, Array]:
        """Minus twice the log density, and its gradient. Values are over their centres, the ridge last."""
        spreads = np.full(len(logarithms), self.lengthscale_spread)
        spreads[-1] = self.ridge_spread
        t = logarithms / spreads
        return 2 * np.log1p(t**2).sum(), 4 * t / (1 + t**2) / spreads


def fit_relevance(kernel: str, rows: Rows, prior: RelevancePrior) -> tuple[Tensor, Hyperparameters]:
    """(d,) the columns' lengthscales, and the other hyperparameters for x over those."""
    rows = moved(rows, HOST)
    n, d = rows.x.shape
    x = rows.x.double()
    x = x - x.mean(0)
    ranges = x.amax(0) - x.amin(0)
    centres = prior.lengthscale * math.sqrt(d) * ranges.where(ranges > 0, 1)
    trials: list[tuple[float, Tensor, Hyperparameters]] = []

    def objective(logarithms: Array) -> tuple[float, Array]:
        lengthscales = centres * torch.from_numpy(np.exp(logarithms[:-1]))
        ridge = prior.ridge * math.exp(logarithms[-1])
        loss, gradient, fitted = _profile(kernel, rows, x / lengthscales, ridge)
        prior_loss, prior_gradient = prior.loss(logarithms)
        loss += prior_loss / n
        trials.append((loss, lengthscales, fitted))
        return loss, gradient + prior_gradient / n

    ridges = np.array([_LEAST_RIDGE * float(rows.weight.max()), RIDGES[1]]) / prior.ridge
    bounds = np.log([*[_LENGTHSCALES] * d, ridges])
    # There are often several peaks, which differ in the columns that they switch off.
    smooth = np.append(
        np.log(rms_distance(x) / centres.numpy()), math.log(_SMOOTH_RIDGE / prior.ridge)
    )
    for start in np.zeros(d + 1), smooth.clip(*bounds.T):
        minimize(objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options=_STOPPING)
    _, lengthscales, best = min(trials, key=lambda trial: trial[0])
    return lengthscales, best


def _profile(
    kernel: str, rows: Rows, z: Tensor, ridge: float
) -> tuple[float, Array, Hyperparameters]:
    """The loss, its gradient in the logarithms of the lengthscales and ridge, and the values."""
    n = len(rows)
    r = distances(z, z)
    noise = ridge / rows.weight
    matrix = value(kernel, r)
    matrix.diagonal().add_(noise)
    fit = profiled(matrix, rows.y)

    sensitivity = fit.sensitivity()
    d_ridge = sensitivity.diagonal() @ noise / n
    forces = sensitivity.mul_(slope(kernel, r))
    d_lengthscales = 2 / n * (z * (forces @ z - forces.sum(1, keepdim=True) * z)).sum(0)
    gradient = np.append(d_lengthscales.numpy(), float(d_ridge))
    return float(fit.loss), gradient, Hyperparameters(float(fit.mean), float(fit.scale), 1.0, ridge)

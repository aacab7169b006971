"""A lengthscale for each column, by marginal likelihood (automatic relevance determination).

With z = x / lengthscales, the loss is that of `likelihood`, plus a weak normal prior that draws the
logarithms of the lengthscales towards their mean. With S = A⁻¹ - α α' / scale,

    d loss / d log lengthscaleⱼ = -Σᵢₖ Sᵢₖ slope(rᵢₖ) (zᵢⱼ - zₖⱼ)² / n.

An evaluation costs n³ + n² d. This is for a few hundred rows, so it stays on the host.
"""

import math

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from scalerfm_solvers._kernels import distances, slope, value
from scalerfm_solvers._learning.likelihood import RIDGES, Hyperparameters, profiled, rms_distance
from scalerfm_solvers._machine import HOST, Array, moved
from scalerfm_solvers._shards import Rows

# All arbitrary. Lengthscales are in units of the rows' RMS distance.
_LENGTHSCALES = (1e-2, 1e5)
_START = (1.0, 1e-3)  # every lengthscale, and the ridge
_PRIOR_SD = 3.0  # of a lengthscale's logarithm about their mean
_STOPPING = {"ftol": 1e-5, "gtol": 1e-3, "maxfun": 60}
# A simulator has no noise. This is well above n ε, the rounding of a factorisation.
_LEAST_RIDGE = 1e-11


def fit_relevance(kernel: str, rows: Rows) -> tuple[Tensor, Hyperparameters]:
    """(d,) the columns' lengthscales, and the other hyperparameters for x over those."""
    rows = moved(rows, HOST)
    n, d = rows.x.shape
    unit = rms_distance(rows.x)
    x = rows.x.double() / unit
    x = x - x.mean(0)
    trials: list[tuple[float, Tensor, Hyperparameters]] = []

    def objective(logarithms: Array) -> tuple[float, Array]:
        lengthscales = torch.from_numpy(np.exp(logarithms[:-1]))
        loss, gradient, fitted = _profile(kernel, rows, x / lengthscales, math.exp(logarithms[-1]))
        deviations = (logarithms[:-1] - logarithms[:-1].mean()) / _PRIOR_SD
        loss += deviations @ deviations / n
        gradient[:-1] += 2 * deviations / (_PRIOR_SD * n)
        trials.append((loss, unit * lengthscales, fitted))
        return loss, gradient

    lengthscale, ridge = _START
    start = np.log([*[lengthscale] * d, ridge])
    least_ridge = _LEAST_RIDGE * float(rows.weight.max())
    bounds = np.log([*[_LENGTHSCALES] * d, (least_ridge, RIDGES[1])])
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

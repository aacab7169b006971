"""A GP's hyperparameters by maximum marginal likelihood.

The model is y ~ N(mean, scale · (K(z / lengthscale) + ridge · W⁻¹)). The mean and the scale have closed
forms, which leaves a search in two variables with an analytic gradient. Each evaluation costs n³.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from scalerfm_solvers._direct import cholesky
from scalerfm_solvers._kernels import distances, slope, value
from scalerfm_solvers._rows import Rows
from scalerfm_solvers._simd import Array

RIDGES = (1e-7, 1e3)
# In units of the rows' RMS distance. The Laplace likelihood often rises without end towards long
# lengthscales, where predictions stop changing and only the conditioning gets worse.
_LENGTHSCALES = (1e-2, 20.0)


@dataclass(frozen=True)
class Hyperparameters:
    mean: float
    scale: float  # the function's prior variance
    lengthscale: float
    ridge: float  # the noise variance over the scale


def rms_distance(z: Tensor) -> float:
    """The root mean square distance between rows, or 1 when they all coincide."""
    return math.sqrt(2 * float(z.double().var(0, correction=0).sum())) or 1.0


def fit_likelihood(kernel: str, rows: Rows) -> Hyperparameters:
    unit = rms_distance(rows.x)
    r = distances(rows.x.double(), rows.x.double()) / unit

    def objective(point: Array) -> tuple[float, Array]:
        loss, gradient, _, _ = _profile(kernel, r, rows, *np.exp(point))
        return loss, gradient

    start, bounds = np.log([1.0, 0.05]), np.log([_LENGTHSCALES, RIDGES])
    options = {"ftol": 1e-4, "gtol": 1e-3, "maxfun": 40}
    best = minimize(objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    lengthscale, ridge = np.exp(best.x).tolist()
    _, _, mean, scale = _profile(kernel, r, rows, lengthscale, ridge)
    return Hyperparameters(mean, scale, lengthscale * unit, ridge)


def _profile(
    kernel: str, r: Tensor, rows: Rows, lengthscale: float, ridge: float
) -> tuple[float, Array, float, float]:
    """Minus twice the log likelihood a row, its gradient in the two logarithms, and the mean and scale."""
    n, r, noise = len(rows), r / lengthscale, ridge / rows.weight
    matrix = value(kernel, r)
    matrix.diagonal().add_(noise)
    factor = cholesky(matrix)
    inverse = torch.cholesky_inverse(factor)
    mean = float(inverse.sum(0) @ rows.y / inverse.sum())
    alpha = inverse @ (rows.y - mean)
    scale = max(float(alpha @ (rows.y - mean)) / n, 1e-12)
    loss = math.log(scale) + 2 * float(factor.diagonal().log().mean())
    sensitivity = inverse.addr_(alpha, alpha, alpha=-1 / scale)
    gradient = [-(slope(kernel, r) * r * r * sensitivity).sum(), sensitivity.diagonal() @ noise]
    return loss, np.array([float(each) / n for each in gradient]), mean, scale

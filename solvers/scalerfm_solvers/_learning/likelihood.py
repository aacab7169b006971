"""A GP's hyperparameters by maximum marginal likelihood.

The model is y ~ N(mean, scale · (K(z / lengthscale) + ridge · W⁻¹)). The mean and the scale have closed
forms, which leaves a search in two variables by L-BFGS. Each evaluation costs n³.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from scalerfm_solvers._kernels import Products
from scalerfm_solvers._linear import cholesky, noisy_kernel
from scalerfm_solvers._machine import Array, cholesky_inverse, moved
from scalerfm_solvers._shards import Rows

RIDGES = (1e-7, 1e3)
# In units of the rows' RMS distance. The Laplace likelihood often rises without end towards long
# lengthscales, where predictions stop changing and only the conditioning gets worse.
_LENGTHSCALES = (1e-2, 20.0)
_STEP = 1e-3


@dataclass(frozen=True)
class Hyperparameters:
    mean: float
    scale: float  # the function's prior variance
    lengthscale: float
    ridge: float  # the noise variance over the scale


def rms_distance(z: Tensor) -> float:
    """The root mean square distance between rows, or 1 when they all coincide."""
    return math.sqrt(2 * float(z.double().var(0, correction=0).sum())) or 1.0


def fit_likelihood(products: Products, rows: Rows) -> Hyperparameters:
    unit, seen, rows = rms_distance(rows.x), [], moved(rows, products.device)

    def objective(point: Array) -> tuple[float, Array]:
        lengthscale, ridge = np.exp(point).tolist()
        loss, gradient, fitted = _profile(products, rows, lengthscale * unit, ridge)
        seen.append((loss, fitted))
        return loss, gradient

    start, bounds = np.log([2.0, 0.01]), np.log([_LENGTHSCALES, RIDGES])
    minimize(
        objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-4, "gtol": 2e-3, "maxfun": 40}
    )
    return min(seen, key=lambda trial: trial[0])[1]


def _profile(products: Products, rows: Rows, lengthscale: float, ridge: float) -> tuple[float, Array, Hyperparameters]:
    """Minus twice the log likelihood a row, and its gradient in the logarithms of lengthscale and ridge."""
    n, z, noise = len(rows), rows.x.double() / lengthscale, ridge / rows.weight
    factor = cholesky(noisy_kernel(products, z, noise))
    inverse = cholesky_inverse(factor)
    mean = inverse.sum(0) @ rows.y / inverse.sum()
    alpha = inverse @ (rows.y - mean)
    scale = (alpha @ (rows.y - mean) / n).clamp_min(1e-12)
    loss = scale.log() + 2 * factor.diagonal().log().mean()

    # The loss is linear in K to first order, so a central difference of K alone is accurate, and cheap.
    sensitivity = inverse.addr_(alpha / scale, alpha, alpha=-1)
    longer, shorter = z * math.exp(-_STEP), z * math.exp(_STEP)
    change = products.matrix(longer, longer).sub_(products.matrix(shorter, shorter))
    by_lengthscale = change.mul_(sensitivity).sum() / (2 * _STEP)
    by_ridge = sensitivity.diagonal() @ noise
    numbers = torch.stack([loss, by_lengthscale / n, by_ridge / n, mean, scale]).tolist()  # in one read
    return numbers[0], np.array(numbers[1:3]), Hyperparameters(numbers[3], numbers[4], lengthscale, ridge)

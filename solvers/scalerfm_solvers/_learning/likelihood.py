"""A GP's hyperparameters by maximum marginal likelihood.

The model is y ~ N(mean, scale · A), with A = K(z / lengthscale) + ridge · W⁻¹. The mean and the
scale have closed forms,

    mean = 1'A⁻¹y / 1'A⁻¹1,    scale = (y - mean)'α / n,    where α = A⁻¹(y - mean).

That leaves log(scale) + log|A| / n to minimise in two variables, by L-BFGS. Its derivative is
tr((A⁻¹ - α α' / scale) dA) / n (Rasmussen and Williams, 2006, chapter 5). An evaluation costs n³.

Several outputs, which must be centred, share A. Each has its own scale, and the loss is their mean.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from scalerfm_solvers._kernels import Products
from scalerfm_solvers._linear import cholesky, noisy_kernel
from scalerfm_solvers._machine import Array, cholesky_inverse, moved
from scalerfm_solvers._shards import Rows

RIDGES = (1e-7, 1e3)  # arbitrary bounds: from nearly no noise to nearly nothing else
# In units of the rows' RMS distance, and arbitrary. The Laplace likelihood often rises without end
# towards long lengthscales, where predictions stop changing and only the conditioning gets worse.
_LENGTHSCALES = (1e-2, 20.0)
_SCALES = (1e-6, 1e2)  # arbitrary, for a target of unit variance
_START = (2.0, 0.01)  # a lengthscale and a ridge. Arbitrary
_SHORT_START = (0.2, 0.1)  # for a function that looks like noise from the first. Arbitrary
_STOPPING = {"ftol": 1e-4, "gtol": 2e-3, "maxfun": 40}  # arbitrary, and loose since a trial is dear
_PILOT_ROWS = 500  # show a longer sample where to start, for an eighth of the cost or less
_STEP = 1e-3  # in the log lengthscale. A central difference errs by about its square


@dataclass(frozen=True)
class Hyperparameters:
    mean: float
    scale: float  # the function's prior variance
    lengthscale: float
    ridge: float  # the noise variance over the scale


class LengthAndRidge(NamedTuple):
    """The hyperparameters that have no closed form, in units that carry over to another embedding."""

    length: float  # the lengthscale over the rows' RMS distance
    ridge: float


class Profiled(NamedTuple):
    """The likelihood of y under A, at the best mean and scale."""

    loss: Tensor  # minus twice the log likelihood a row, less a constant
    mean: Tensor
    scale: Tensor
    precision: Tensor  # (n, n) A⁻¹
    alpha: Tensor  # (n,)

    def sensitivity(self) -> Tensor:
        """(n, n) n times the loss's gradient in A. It overwrites the precision."""
        if self.alpha.ndim == 2:
            return self.precision.addmm_(
                self.alpha / self.scale, self.alpha.T, alpha=-1 / len(self.scale)
            )
        return self.precision.addr_(self.alpha / self.scale, self.alpha, alpha=-1)


def profiled(matrix: Tensor, y: Tensor) -> Profiled:
    factor = cholesky(matrix)
    del matrix  # before the inverse needs the memory
    precision = cholesky_inverse(factor)
    if y.ndim == 2:
        alpha = precision @ y
        scales = (alpha * y).mean(0).clamp_min(1e-12)
        loss = scales.log().mean() + 2 * factor.diagonal().log().mean()
        return Profiled(loss, y.new_zeros(()), scales, precision, alpha)
    mean = precision.sum(0) @ y / precision.sum()
    alpha = precision @ (y - mean)
    scale = (alpha @ (y - mean) / len(y)).clamp_min(1e-12)  # a constant target would give zero
    loss = scale.log() + 2 * factor.diagonal().log().mean()
    return Profiled(loss, mean, scale, precision, alpha)


def rms_distance(z: Tensor) -> float:
    """The root mean square distance between rows, or 1 when they all coincide."""
    return math.sqrt(2 * float(z.double().var(0, correction=0).sum())) or 1.0


def fit_likelihood(
    products: Products, rows: Rows, known: LengthAndRidge | None = None
) -> Hyperparameters:
    """The best of all the trials, for rows whose x is already embedded.

    The likelihood may have two peaks: a slow function with much noise, and a quick one with little.
    So the search begins again at a short lengthscale, if one trial there beats the first peak.
    With a ``known`` length and ridge, there is no search.
    """
    unit = rms_distance(rows.x)
    rows = moved(rows, products.device)
    if known is not None:
        return _profile(products, rows, known.length * unit, known.ridge)[2]
    trials: list[tuple[float, Hyperparameters]] = []

    def objective(logarithms: Array) -> tuple[float, Array]:
        lengthscale, ridge = np.exp(logarithms).tolist()
        loss, gradient, fitted = _profile(products, rows, lengthscale * unit, ridge)
        trials.append((loss, fitted))
        return loss, gradient

    def search(start: Array) -> None:
        bounds = np.log([_LENGTHSCALES, RIDGES])
        minimize(objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options=_STOPPING)

    start = _START
    if len(rows) > 2 * _PILOT_ROWS:
        pilot = fit_likelihood(products, rows[:: len(rows) // _PILOT_ROWS][:_PILOT_ROWS])
        start = pilot.lengthscale / unit, pilot.ridge
    search(np.log(start).clip(*np.log([_LENGTHSCALES, RIDGES]).T))
    first_peak = min(loss for loss, _ in trials)
    short_loss, _ = objective(np.log(_SHORT_START))
    if short_loss < first_peak:
        search(np.log(_SHORT_START))
    _, best = min(trials, key=lambda trial: trial[0])
    return best


def _profile(
    products: Products,
    rows: Rows,
    lengthscale: float,
    ridge: float,
) -> tuple[float, Array, Hyperparameters]:
    """The loss, its gradient in the logarithms of lengthscale and ridge, and all four values."""
    n = len(rows)
    z = rows.x.double() / lengthscale
    noise = ridge / rows.weight
    fit = profiled(noisy_kernel(products, z, noise), rows.y)

    sensitivity = fit.sensitivity()
    d_lengthscale = _lengthscale_slope(products, z, sensitivity)
    d_ridge = sensitivity.diagonal() @ noise / n

    results = torch.stack([fit.loss, d_lengthscale, d_ridge, fit.mean, fit.scale.mean()])
    value, *gradient, best_mean, best_scale = results.tolist()  # one read from a card
    return value, np.array(gradient), Hyperparameters(best_mean, best_scale, lengthscale, ridge)


def _lengthscale_slope(products: Products, z: Tensor, sensitivity: Tensor) -> Tensor:
    """dA is a central difference of K alone, which needs no further factorisation."""
    longer = z * math.exp(-_STEP)
    shorter = z * math.exp(_STEP)
    change = products.matrix(longer, longer).sub_(products.matrix(shorter, shorter))
    return change.mul_(sensitivity).sum() / (2 * _STEP) / len(z)


def fit_known_noise(
    products: Products,
    rows: Rows,
    stated: Tensor,
    unexplained: tuple[float, float],
    free: Hyperparameters,
) -> tuple[Hyperparameters, float]:
    """For noise of stated + τ², with τ² within these bounds. The ridge is that of a variance of 1.

    Now A = K + (stated + τ²) / scale, so the scale has no closed form, and L-BFGS finds it too.
    It starts from ``free``, a fit with a noise of its own. From a poor start the slope is so steep
    that one step lands where the kernel is white noise, and the loss is flat there.
    """
    unit = rms_distance(rows.x)
    rows, stated = moved((rows, stated), products.device)
    n = len(rows)
    trials: list[tuple[float, Hyperparameters, float]] = []

    def objective(logarithms: Array) -> tuple[float, Array]:
        length, scale, extra = np.exp(logarithms).tolist()
        z = rows.x.double() / (length * unit)
        noise = (stated + extra) / scale
        fit = profiled(noisy_kernel(products, z, noise), rows.y)
        misfit = fit.scale / scale
        sensitivity = fit._replace(scale=torch.full_like(misfit, scale)).sensitivity()
        results = [
            fit.loss - misfit.log() + misfit,
            fit.mean,
            _lengthscale_slope(products, z, sensitivity),
            1 - misfit - sensitivity.diagonal() @ noise / n,
            sensitivity.diagonal().mean() * (extra / scale),
        ]
        loss, mean, *gradient = torch.stack(results).tolist()
        trials.append((loss, Hyperparameters(mean, scale, length * unit, 1 / scale), extra))
        return loss, np.array(gradient)

    bounds = np.log([_LENGTHSCALES, _SCALES, unexplained])
    start = np.log([free.lengthscale / unit, free.scale, _START[1]]).clip(*bounds.T)
    minimize(objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options=_STOPPING)
    return min(trials, key=lambda trial: trial[0])[1:]

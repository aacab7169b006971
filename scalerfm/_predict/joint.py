"""The joint distribution of a few rows: their covariance, and draws from it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtri

from scalerfm._predict.draws import observation_draws
from scalerfm._predict.model import Model
from scalerfm._predict.prediction import Prediction
from scalerfm._runtime import LIBRARY_BYTES, Workspace
from scalerfm._tables import Batch
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import Array, moved

_MOST_ROWS = 4_096  # arbitrary. Drawing costs their cube
_EVEN_SCORES = ndtri((np.arange(200) + 0.5) / 200)  # arbitrary: a mean over them is an expectation


def check_joint(model: Model, n_rows: int, n_draws: int, workspace: Workspace) -> None:
    """Refuse, before any work, what would not fit."""
    if n_rows > _MOST_ROWS:
        raise ValueError(
            f"A joint prediction takes at most {_MOST_ROWS:,} rows, and got {n_rows:,}. "
            "Use fewer rows, or return_std=True."
        )
    # Five matrices at a time: rows by rows, by the points that they project on, or by draws.
    needed = 5 * 8 * n_rows * (n_rows + model.posterior.rank + n_draws)
    room = max(workspace.budget - LIBRARY_BYTES, 1e8)
    if needed > room:
        limit = workspace.memory_limit
        raise MemoryError(
            f"A joint prediction of {n_rows:,} rows needs about {needed / 1e9:,.2f} GB, but "
            f"{room / 1e9:,.2f} GB is available{f' under memory_limit={limit!r}' if limit else ''}. "
            "Use fewer rows or draws, return_std=True, or more memory."
        )


@dataclass(frozen=True)
class Joint:
    prediction: Prediction
    covariance: Array
    with_noise: bool

    @classmethod
    def of(cls, model: Model, batch: Batch, products: Products, with_noise: bool) -> Self:
        """The posterior gives the correlations. The sizes are the calibrated ones of `predict`."""
        prediction = model.predict(batch, products)
        if not len(batch):
            return cls(prediction, np.empty((0, 0)), with_noise)
        rows = moved(model.schema.encoder.encode(batch), products.device)
        standardised = model.posterior.covariance(products, rows).cpu().numpy()
        covariance = _correlation(standardised, least_variance=1e-12)  # below which it is rounding
        covariance *= np.outer(prediction.function_std, prediction.function_std)
        std = prediction.std if with_noise else prediction.function_std
        np.fill_diagonal(covariance, std**2)
        return cls(prediction, covariance, with_noise)

    def sample(self, count: int, rng: np.random.RandomState) -> Array:
        """(n, count). Observations follow each row's calibrated quantiles, by a Gaussian copula."""
        if self.with_noise:
            normal = _normal(_correlation(self.covariance), count, rng)
            return observation_draws(self.prediction, normal)
        return self._function_draws(count, rng)

    def _function_draws(self, count: int, rng: np.random.RandomState) -> Array:
        """No observation shows the function's quantiles. So it is normal, or log-normal."""
        mean = self.prediction.mean
        target = self.prediction.target
        if target.transform is None:
            centre = _centre_before_clipping(mean, self.prediction.function_std, *target.limits)
            draws = centre[:, None] + _normal(self.covariance, count, rng)
        else:
            positive = (mean + target.shift).clip(min=1e-150)
            relative = (self.covariance / np.outer(positive, positive)).clip(min=-1 + 1e-12)
            of_logs = np.log1p(relative, out=relative)
            factors = np.exp(_normal(of_logs, count, rng) - of_logs.diagonal()[:, None] / 2)
            draws = positive[:, None] * factors - target.shift
        return np.asarray(draws.clip(*target.limits))


def _correlation(covariance: Array, least_variance: float = 1e-300) -> Array:
    sd = np.sqrt(covariance.diagonal().clip(min=least_variance))
    correlation = covariance + covariance.T
    correlation /= np.outer(2 * sd, sd)
    return np.asarray(correlation.clip(-1, 1, out=correlation))


def _normal(covariance: Array, count: int, rng: np.random.RandomState) -> Array:
    """By eigenvectors, since the covariance of repeated rows is singular."""
    values, vectors = np.linalg.eigh(covariance)
    vectors *= np.sqrt(values.clip(min=0))
    return np.asarray(vectors @ rng.standard_normal((len(values), count)))


def _centre_before_clipping(mean: Array, sd: Array, low: float, high: float) -> Array:
    """Of the normal that has this mean once it is clipped to the bounds. By bisection."""
    if np.isinf(low) and np.isinf(high):
        return mean
    deviations = sd[:, None] * _EVEN_SCORES
    centre = mean
    for step in 4 * 0.5 ** np.arange(1, 20):
        clipped_mean = (centre[:, None] + deviations).clip(low, high).mean(1)
        centre = centre + step * sd * np.sign(mean - clipped_mean)
    return centre

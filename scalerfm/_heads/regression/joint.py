"""The joint distribution of a few rows: their covariance, and draws from it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import softmax

from scalerfm._heads.regression.draws import observation_draws
from scalerfm._heads.regression.head import RegressionHead
from scalerfm._heads.regression.prediction import Prediction
from scalerfm._runtime import LIBRARY_BYTES, Workspace
from scalerfm._tables import Batch
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import Array, moved

_MOST_ROWS = 4_096  # arbitrary. Drawing costs their cube
_SCORES = np.linspace(-7, 7, 281)  # arbitrary: normal scores, over which expectations are taken
_CHANCES = softmax(-(_SCORES**2) / 2)


def check_joint(model: RegressionHead, n_rows: int, n_draws: int, workspace: Workspace) -> None:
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
    def of(cls, model: RegressionHead, batch: Batch, products: Products, with_noise: bool) -> Self:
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
        positive = (mean + target.shift).clip(min=1e-150)
        covariance = self.covariance
        if target.transform is not None:
            relative = (covariance / np.outer(positive, positive)).clip(min=-1 + 1e-12)
            covariance = np.log1p(relative, out=relative)
        sd = np.sqrt(covariance.diagonal().clip(min=1e-300))[:, None]

        def values(scores: Array) -> Array:
            if target.transform is None:
                return np.asarray(mean[:, None] + sd * scores)
            return np.asarray(positive[:, None] * np.exp(sd * scores - sd**2 / 2) - target.shift)

        scores = _normal(covariance, count, rng) / sd
        scores += _shift_before_clipping(values, mean, *target.limits)
        return np.asarray(values(scores).clip(*target.limits))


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


def _shift_before_clipping(
    values: Callable[[Array], Array], mean: Array, low: float, high: float
) -> Array:
    """(n, 1) what to add to each row's normal scores, for its clipped ``values`` to have this mean.

    ``values`` is increasing, and takes (n, s) scores. The search is a bisection.
    """
    shift = np.zeros((len(mean), 1))
    if np.isinf(low) and np.isinf(high):
        return shift
    for step in 4 * 0.5 ** np.arange(1, 20):
        clipped_mean = values(shift + _SCORES).clip(low, high) @ _CHANCES
        shift += step * np.sign(mean - clipped_mean)[:, None]
    return shift

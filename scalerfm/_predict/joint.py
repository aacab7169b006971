"""The joint distribution of a few rows: their covariance, and draws from it."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from scalerfm._encoding import Target
from scalerfm._predict.model import Model
from scalerfm._tables import Batch
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import Array, moved

MOST_JOINT_ROWS = 4_096


@dataclass(frozen=True)
class Joint:
    mean: Array
    covariance: Array

    @classmethod
    def of(cls, model: Model, batch: Batch, products: Products, include_noise: bool) -> Self:
        """The posterior gives the correlations, and the sizes are the calibrated ones that `predict` returns."""
        prediction = model.predict(batch, products)
        rows = moved(model.schema.encoder.encode(batch), products.device)
        raw = model.posterior.covariance(products, rows).cpu().numpy()
        sd = np.sqrt(raw.diagonal().clip(min=1e-12))
        correlation = ((raw + raw.T) / 2 / np.outer(sd, sd)).clip(-1, 1)
        covariance = correlation * np.outer(prediction.function_std, prediction.function_std)
        np.fill_diagonal(covariance, (prediction.std if include_noise else prediction.function_std) ** 2)
        return cls(prediction.mean, covariance)

    def sample(self, target: Target, count: int, rng: np.random.RandomState) -> Array:
        """(n, count). Normal, or under a transform the log-normal with the same moments; then within the bounds."""
        if target.transform is None:
            return target.clipped(self.mean[:, None] + _normal(self.covariance, count, rng))
        shift = float(target.transform == "log1p")
        positive = (self.mean + shift).clip(min=1e-150)
        logs = np.log1p((self.covariance / np.outer(positive, positive)).clip(min=-1 + 1e-12))
        return target.clipped(
            positive[:, None] * np.exp(_normal(logs, count, rng) - logs.diagonal()[:, None] / 2) - shift
        )


def _normal(covariance: Array, count: int, rng: np.random.RandomState) -> Array:
    """By eigenvectors, since the covariance of repeated rows is singular."""
    values, vectors = np.linalg.eigh(covariance)
    return np.asarray(vectors * np.sqrt(values.clip(min=0)) @ rng.standard_normal((len(values), count)))

"""The covariance between a few rows."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from scalerfm._heads.regression.head import RegressionHead
from scalerfm._heads.regression.prediction import Prediction
from scalerfm._runtime import LIBRARY_BYTES, Workspace
from scalerfm._tables import Batch
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import Array, moved

_MOST_ROWS = 4_096  # arbitrary. The local GP's costs their square, times that of its neighbours


def check_joint(model: RegressionHead, n_rows: int, workspace: Workspace) -> None:
    """Refuse, before any work, what would not fit."""
    if n_rows > _MOST_ROWS:
        raise ValueError(
            f"A joint prediction takes at most {_MOST_ROWS:,} rows, and got {n_rows:,}. "
            "Use fewer rows, return_std=True, or draws from sample_y."
        )
    # Five matrices at a time: rows by rows, or by the points that they project on.
    needed = 5 * 8 * n_rows * (n_rows + model.posterior.rank)
    room = max(workspace.budget - LIBRARY_BYTES, 1e8)
    if needed > room:
        limit = workspace.memory_limit
        raise MemoryError(
            f"A joint prediction of {n_rows:,} rows needs about {needed / 1e9:,.2f} GB, but "
            f"{room / 1e9:,.2f} GB is available{f' under memory_limit={limit!r}' if limit else ''}. "
            "Use fewer rows, return_std=True, or more memory."
        )


@dataclass(frozen=True)
class Joint:
    prediction: Prediction
    covariance: Array

    @classmethod
    def of(cls, model: RegressionHead, batch: Batch, products: Products, with_noise: bool) -> Self:
        """The posterior gives the correlations. The sizes are the calibrated ones of `predict`."""
        prediction = model.predict(batch, products)
        if not len(batch):
            return cls(prediction, np.empty((0, 0)))
        rows = moved(model.schema.encoder.encode(batch), products.device)
        standardised = model.posterior.covariance(products, rows).cpu().numpy()
        covariance = _correlation(standardised)
        covariance *= np.outer(prediction.function_std, prediction.function_std)
        std = prediction.std if with_noise else prediction.function_std
        np.fill_diagonal(covariance, std**2)
        return cls(prediction, covariance)


def _correlation(covariance: Array) -> Array:
    sd = np.sqrt(covariance.diagonal().clip(min=1e-12))  # below which it is rounding
    correlation = covariance + covariance.T
    correlation /= np.outer(2 * sd, sd)
    return np.asarray(correlation.clip(-1, 1, out=correlation))

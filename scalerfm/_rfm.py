"""The recursive feature machine: stage 1 alone."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from scalerfm._base import Estimator
from scalerfm._data.batches import Annotations, read_batches
from scalerfm._fitting import fit_point_model
from scalerfm._job import Job
from scalerfm._model import PointModel
from scalerfm_solvers._simd import Array


class RFMRegressor(Estimator[PointModel]):
    """Kernel ridge regression in a metric learned from the average gradient outer product.

    It gives point predictions only. Its parameters mean what they do in `RFMGPRegressor`. Once the metric is
    learned, the function is fitted to every row.
    """

    def __init__(
        self,
        *,
        features: Sequence[str | int] | None = None,
        categorical_features: str | Sequence[str | int] = "auto",
        tame_outliers: bool = True,
        kernel: str = "laplace",
        feature_matrix: str | Array = "full",
        solver: str = "auto",
        n_rounds: int = 5,
        select_round: bool = True,
        lengthscale: float | str = "auto",
        ridge: float | str = "auto",
        metric_ridge: float = 0.01,
        centre_gradients: bool = False,
        n_centres: int = 2_000,
        tolerance: float = 0.003,
        max_steps: int = 200,
        max_round_rows: int | None = 20_000,
        max_tuning_rows: int | None = 20_000,
        backend: str = "auto",
        memory_limit: str | int | None = None,
        n_jobs: int | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: int | None = None,
    ) -> None:
        self.__dict__.update({name: value for name, value in locals().items() if name != "self"})

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit to an array, a frame, an Arrow table or dataset, or a Parquet path.

        ``y``, ``sample_weight`` and ``groups`` are each a column's name, or one value a row.
        """
        with self._running():
            self._model = fit_point_model(Job.open(X, y, sample_weight, groups, self._settings()))
        return self

    def predict(self, X: Any) -> Array:
        model, source = self._fitted(), self._open(X)
        batches = read_batches(source, model.schema.encoder.inputs, Annotations())
        with self._running():
            tracked = self._tracked(batches, source.n_rows, "Predicting")
            return np.concatenate([model.predict(batch, self._products) for batch in tracked])

"""The recursive feature machine: stage 1 alone."""

import datetime
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from scalerfm._estimators.outputs import Regressor
from scalerfm._heads import PointHead
from scalerfm._models import Model, Query
from scalerfm._tables import Roles
from scalerfm_solvers._machine import Array


class RFMRegressor(Regressor[PointHead]):
    """Kernel ridge regression in a metric learned from the average gradient outer product.

    It gives point predictions only. Its parameters mean what they do in `RFMGPRegressor`. Once the metric is
    learned, the function is fitted to every row.
    """

    __module__ = "scalerfm"  # which is what a pickle names
    _kind = PointHead

    def __init__(
        self,
        *,
        features: Sequence[str | int] | None = None,
        categorical_features: str | Sequence[str | int] = "auto",
        tame_outliers: bool = True,
        kernel: str = "auto",
        feature_matrix: str | Array = "full",
        solver: str = "auto",
        preconditioner: str = "auto",
        n_rounds: int | str = "auto",
        select_round: bool = True,
        lengthscale: float | str = "auto",
        ridge: float | str = "auto",
        metric_ridge: float = 0.01,
        centre_gradients: bool = False,
        n_centres: int | str = "auto",
        tolerance: float = 0.003,
        max_steps: int = 200,
        max_round_rows: int | str | None = "auto",
        max_tuning_rows: int | str | None = "auto",
        backend: str = "auto",
        device: Any = "auto",
        memory_limit: str | int | None = None,
        client: Any = None,
        scratch_dir: str | os.PathLike[str] | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        n_jobs: int | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: int | None = None,
        encoding: str | None = None,
        effort: str = "balanced",
        storage_options: dict[str, Any] | None = None,
        worker_timeout: float | str | datetime.timedelta | None = "10m",
    ) -> None:
        self.__dict__.update({name: value for name, value in locals().items() if name != "self"})

    def predict(self, X: Any) -> Array:
        """(n,) predictions, or (n, t) for several outputs."""

        def means(model: Model[PointHead], query: Query) -> Iterator[Array]:
            return query.predict(model, lambda _, prediction: prediction.mean, Roles())

        return self._collect(X, means, self._output_shape)

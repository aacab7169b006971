"""The full method as a scikit-learn estimator."""

import datetime
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self, overload

import numpy as np
import pyarrow as pa

from scalerfm._estimators.explaining import NeighboursMixin
from scalerfm._estimators.exports import ExportMixin
from scalerfm._estimators.joint import JointMixin
from scalerfm._estimators.outcomes import OutcomesMixin
from scalerfm._estimators.outputs import Regressor
from scalerfm._fit import Estimate, estimate
from scalerfm._heads import CountHead, Prediction, RegressionHead
from scalerfm._models import Model, Query, SeveralPredictions
from scalerfm._outputs import (
    check_output,
    prediction_columns,
    prediction_table,
    write_tables,
)
from scalerfm._tables import Batch, Outputs, Roles, attach_lazy_values, is_dask
from scalerfm_solvers._machine import Array


class RFMGPRegressor(
    Regressor[RegressionHead],
    NeighboursMixin[RegressionHead],
    OutcomesMixin,
    JointMixin,
    ExportMixin,
):
    """A Gaussian process in a learned metric, with calibrated quantiles.

    Args:
        features: The input columns. By default, all but the target, the weights and the groups.
        categorical_features: Numeric columns that hold codes. Text and dictionary columns are always categories.
        tame_outliers: Compress standardised numbers by 3 asinh(x / 3), and leave out absurd targets and placeholders.
        kernel: "laplace", "matern32", "matern52" or "rbf". "auto" chooses on held-out rows.
        feature_matrix: "full", "diagonal", "identity", or an earlier `feature_matrix_` to keep fixed.
        solver: "auto", "direct", "nystrom", "cg", "eigenpro" or "falkon", for the AGOP rounds. "direct", "cg" and
            "eigenpro" serve the exact posterior too.
        preconditioner: Of "cg": "auto", "combined", "nystrom" or "vecchia".
        posterior: "auto", "exact", "nystrom" or "vecchia".
        variance: Of an iterative exact posterior: "solve" for each query, a cheap upper "bound", or "auto" by size.
        refine: Train the metric further on each row's likelihood given its neighbours.
        noise: "varying" or "constant".
        calibration: "sharp", "sharp-gp", "scaled", "residual", or None for the GP's own normal quantiles.
        calibration_fraction: The share of rows held out to calibrate. "auto" is a tenth, or cross-fitting on
            small tables. With 0, call `calibrate` afterwards.
        order_by: The time column, or (year, month, ...) columns, of a table whose future is to be predicted.
        horizon: How far ahead that is: a timedelta, text such as "7d", or a number in the time column's units.
        target_transform: None, "log" or "log1p".
        target_bounds: (low, high), either of which may be None.
        n_rounds: The number of AGOP updates.
        select_round: Keep the round with the least held-out error, not the last.
        lengthscale: Of the rounds' kernel. "auto" normalises M and follows the data; a number does neither.
        ridge: Of the rounds' solves, not scaled by the number of rows.
        metric_ridge: Added to the diagonal of M.
        centre_gradients: Use the gradients' covariance for M.
        n_centres: Of the Nyström model. The rounds use half as many.
        n_neighbours: Of the local GP.
        tolerance: The relative residual at which an iterative solve stops. Rounds on centres stop at five times this.
        max_steps: Of an iterative solve.
        max_round_rows: Rows in each AGOP round. This and the other caps are lifted by None.
        max_global_rows: Rows behind the smooth global fit in the prior mean of "vecchia".
        max_refine_rows: Rows that serve as neighbours during refinement.
        max_tuning_rows: Rows held out to choose between models.
        max_calibration_rows: Rows held out to calibrate.
        backend: "auto", "cpu", "triton", "keops" or "torch".
        device: "auto" (a GPU if there is one), a torch device, or a list of them.
        memory_limit: Of each process, such as "2GB". Rows that do not fit go to disk. By default, most of what is free.
        client: A `distributed.Client`, whose workers then read and process the table.
        scratch_dir: Where rows go on disk. By default, the system's temporary folder.
        checkpoint_dir: Where each finished stage is saved, and from which a fit resumes.
        n_jobs: Threads. By default torch's setting, which is all the cores.
        random_state: As in scikit-learn.
        verbose: Show progress bars. By default, only in a terminal or a notebook.
        encoding: Of CSV files, such as "shift_jis". By default, UTF-8, UTF-16 or Windows-1252.
        effort: "fast", "balanced" or "best". It sets the counts and the caps that are left at "auto".
        trees: Whether boosted trees work beside the GP. "auto" keeps them where held-out rows show that they help.
            False gives the pure GP-RFM, as does naming the "exact" or the "nystrom" posterior.
        storage_options: For fsspec, such as credentials, wherever a path is a URL. They are never saved or shown.
        worker_timeout: How long to wait while the cluster has no workers: seconds, text such as "2h", or None for ever.
        likelihood: "gaussian", "poisson" for counts, or "tweedie" for amounts that are zero or more. The last two
            fit a rate with a log link, over each row's ``exposure``.
        keep_rows: False gives a small model that holds no training row, but only averages over ten or more.
            That is not differential privacy. It cannot `update` or `observe`, or give neighbours or totals.
    """

    __module__ = "scalerfm"  # which is what a pickle names
    _kind = RegressionHead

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
        posterior: str = "auto",
        variance: str = "auto",
        refine: bool = True,
        noise: str = "varying",
        calibration: str | None = "sharp",
        calibration_fraction: float | str = "auto",
        order_by: str | Sequence[str] | None = None,
        horizon: float | str | datetime.timedelta | None = None,
        target_transform: str | None = None,
        target_bounds: tuple[float | None, float | None] | None = None,
        n_rounds: int | str = "auto",
        select_round: bool = True,
        lengthscale: float | str = "auto",
        ridge: float | str = "auto",
        metric_ridge: float = 0.01,
        centre_gradients: bool = False,
        n_centres: int | str = "auto",
        n_neighbours: int | str = "auto",
        tolerance: float = 0.003,
        max_steps: int = 200,
        max_round_rows: int | str | None = "auto",
        max_global_rows: int | str | None = "auto",
        max_refine_rows: int | str | None = "auto",
        max_tuning_rows: int | str | None = "auto",
        max_calibration_rows: int | str | None = "auto",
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
        trees: bool | str = "auto",
        storage_options: dict[str, Any] | None = None,
        worker_timeout: float | str | datetime.timedelta | None = "10m",
        likelihood: str = "gaussian",
        keep_rows: bool = True,
    ) -> None:
        self.__dict__.update({name: value for name, value in locals().items() if name != "self"})

    @property
    def posterior_(self) -> str:
        """The posterior in use, with "auto" resolved."""
        return self._head.posterior_name

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        groups: Any = None,
        *,
        noise_variance: Any = None,
        exposure: Any = None,
    ) -> Self:
        """Fit to an array, a frame, an Arrow table or dataset, or files.

        Args:
            X: The table.
            y: The target. This and the rest are each a column's name, or one value a row. For several
                outputs, it is a list of names or has shape (n, t).
            sample_weight: A weight of w stands for w observations of the row, and divides its noise.
            groups: Rows of one group stay on one side of every split, and never vouch for each other.
            noise_variance: Each target's own error bar, squared. Any further noise is learned.
            exposure: Over which each count or amount arose, such as years insured. It needs a ``likelihood``.
        """
        return self._fit_table(
            X,
            y=y,
            sample_weight=sample_weight,
            groups=groups,
            noise_variance=noise_variance,
            exposure=exposure,
        )

    def plan(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        groups: Any = None,
        *,
        noise_variance: Any = None,
        exposure: Any = None,
    ) -> Estimate:
        """What `fit` would do, and its memory, disk and time. This reads and checks the table, but fits nothing."""
        with self._training(
            X,
            y=y,
            sample_weight=sample_weight,
            groups=groups,
            noise_variance=noise_variance,
            exposure=exposure,
        ) as training:
            return estimate(*training)

    @overload
    def predict(
        self,
        X: Any,
        *,
        include_noise: bool = True,
        noise_variance: Any = None,
        exposure: Any = None,
    ) -> Array: ...

    @overload
    def predict(
        self,
        X: Any,
        return_std: bool = False,
        return_cov: bool = False,
        *,
        include_noise: bool = True,
        noise_variance: Any = None,
        exposure: Any = None,
    ) -> Any: ...

    def predict(
        self,
        X: Any,
        return_std: bool = False,
        return_cov: bool = False,
        *,
        include_noise: bool = True,
        noise_variance: Any = None,
        exposure: Any = None,
    ) -> Any:
        """The predictive mean, and if asked the std or the covariance: of new observations, or of the function.

        After a fit with ``noise_variance``, that of the new observations is a column's name, one value a
        row, or one for all. By default it is in the fit's column. ``exposure`` is read likewise, and
        the mean is then the expected amount over it. Several outputs give shape (n, t).
        """
        if return_std and return_cov:
            raise ValueError(
                "Ask for return_std or for return_cov, not both. The covariance's diagonal is std²."
            )
        if return_cov:
            joint = self._joint(X, include_noise, noise_variance, exposure)
            return joint.prediction.mean, joint.covariance
        if return_std:

            def mean_and_std(_: Batch, prediction: Prediction) -> Array:
                std = prediction.std if include_noise else prediction.function_std
                return np.stack([prediction.mean, std], -1)

            noise_variance = self._noise(noise_variance, include_noise)
            both = self._each(X, mean_and_std, (2,), noise_variance, exposure)
            return both[..., 0].copy(), both[..., 1].copy()

        unstated = self._noise(None, needed=False)
        X, given = attach_lazy_values(X, noise_variance=unstated, exposure=exposure)

        def means(model: Model[RegressionHead], query: Query) -> Iterator[Array]:
            roles = Roles.resolve(query.source, **given)
            return query.predict(model.for_means, lambda _, p: p.mean, roles)

        return self._collect(X, means, self._output_shape)

    def predict_interval(
        self,
        X: Any,
        coverage: float = 0.95,
        *,
        joint: bool = False,
        noise_variance: Any = None,
        exposure: Any = None,
    ) -> Array:
        """(n, 2) equal-tailed intervals, or (n, t, 2). With ``joint``, they cover all of a row's outputs at once."""
        levels = self._tails(coverage, joint)

        def intervals(_: Batch, prediction: Prediction | SeveralPredictions) -> Array:
            return prediction.joint_intervals(levels) if joint else prediction.quantiles(levels)

        return self._each(X, intervals, (2,), noise_variance, exposure)

    def predict_quantiles(
        self,
        X: Any,
        quantiles: Sequence[float],
        *,
        noise_variance: Any = None,
        exposure: Any = None,
    ) -> Array:
        """(n, len(quantiles)). A higher level never gives a lower value."""
        levels = self._levels(quantiles)
        return self._each(
            X,
            lambda _, prediction: prediction.quantiles(levels),
            levels.shape,
            noise_variance,
            exposure,
        )

    def predict_cdf(
        self, X: Any, y: Any, *, noise_variance: Any = None, exposure: Any = None
    ) -> Array:
        """For each row, the largest level whose quantile is at most its y. NaN where y is missing."""
        if y is None:
            raise ValueError("y is None. Give a column name, or one value a row.")
        X, roles = attach_lazy_values(X, y=self._targets(y))
        columns = roles["y"].columns if isinstance(roles["y"], Outputs) else [roles["y"]]
        if is_dask(X) and not all(isinstance(each, str) for each in columns):
            raise TypeError("With a Dask DataFrame, y must be a column's name or a Dask Series.")
        self._supported(np.empty(0), "")

        def levels(batch: Batch, prediction: Prediction) -> Array:
            return np.where(np.isnan(batch.y), np.nan, prediction.cdf(np.nan_to_num(batch.y)))

        return self._each(X, levels, (), noise_variance, exposure, roles["y"])

    def predict_table(
        self,
        data: Any,
        coverage: float = 0.95,
        quantiles: Sequence[float] = (),
        keep: Sequence[str] = (),
        *,
        joint: bool = False,
        noise_variance: Any = None,
        exposure: Any = None,
    ) -> pa.Table:
        """All that `predict_parquet` writes, from one pass, as an Arrow table."""
        with self._tables(data, coverage, quantiles, keep, joint, noise_variance, exposure) as (
            tables,
            _,
        ):
            return pa.concat_tables(tables)

    def predict_parquet(
        self,
        data: Any,
        out: str | os.PathLike[str],
        coverage: float = 0.95,
        quantiles: Sequence[float] = (),
        keep: Sequence[str] = (),
        overwrite: bool = False,
        *,
        joint: bool = False,
        noise_variance: Any = None,
        exposure: Any = None,
    ) -> None:
        """Stream predictions to a folder of Parquet files, or to a file in its suffix's format, in the input's order.

        The columns are those in ``keep``, then mean, std, lower, upper, one such as "q0.9" for each quantile,
        and extrapolating. Several outputs each have theirs, such as "mean of co". A failure leaves ``out`` as it was.
        """
        check_output(out, overwrite, data)
        with self._tables(data, coverage, quantiles, keep, joint, noise_variance, exposure) as (
            tables,
            query,
        ):
            write_tables(tables, out, overwrite, query.source.files, query.workspace)

    @property
    def _kind_to_fit(self) -> type[Any]:
        return RegressionHead if self.likelihood == "gaussian" else CountHead

    def _each(
        self,
        data: Any,
        extract: Callable[[Batch, Any], Array],
        shape: tuple[int, ...],
        noise_variance: Any,
        exposure: Any,
        y: Any = None,
    ) -> Array:
        data, given = attach_lazy_values(
            data, y=y, noise_variance=noise_variance, exposure=exposure
        )

        def blocks(model: Model[RegressionHead], query: Query) -> Iterator[Array]:
            return query.predict(model, extract, Roles.resolve(query.source, **given))

        return self._collect(data, blocks, self._output_shape + shape)

    @contextmanager
    def _tables(
        self,
        data: Any,
        coverage: float,
        quantiles: Sequence[float],
        keep: Sequence[str],
        joint: bool,
        noise_variance: Any,
        exposure: Any,
    ) -> Iterator[tuple[Iterator[pa.Table], Query]]:
        """Each block's predictions, and the query that they answer."""
        kept = [keep] if isinstance(keep, str) else list(keep)
        extra = self._levels(quantiles)
        levels = np.concatenate([self._tails(coverage, joint), extra])
        names = prediction_columns(kept, extra, self._output_names)

        def table(batch: Batch, prediction: Prediction) -> pa.Table:
            return prediction_table(batch.columns.select(kept), prediction, levels, joint, names)

        data, given = attach_lazy_values(data, noise_variance=noise_variance, exposure=exposure)
        with self._querying(data) as query:
            query.source.require(kept, "keep")
            roles = Roles.resolve(query.source, **given)
            yield query.predict(self._fitted(), table, roles, kept), query

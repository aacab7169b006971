"""The full method as a scikit-learn estimator."""

import datetime
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar, overload

import numpy as np
import pyarrow as pa
from sklearn.utils import check_random_state

from scalerfm._calibration import Calibration, Scored
from scalerfm._encoding import TrainingTable
from scalerfm._estimators.explaining import ExplainMixin, NeighboursMixin
from scalerfm._fit import FitOptions, fit_model, update_model
from scalerfm._predict import (
    Doubts,
    Joint,
    Model,
    Overlap,
    Prediction,
    Query,
    Report,
    RunningCoverage,
    Totals,
    adapted,
    check_joint,
    check_output,
    evaluate,
    prediction_columns,
    prediction_table,
    totals_table,
    with_groups_and_times,
    write_tables,
)
from scalerfm._runtime import Context, Workspace
from scalerfm._tables import Batch, Roles, attach_lazy_values, is_dask
from scalerfm_solvers._machine import Array, warn

T = TypeVar("T")


class RFMGPRegressor(ExplainMixin[Model], NeighboursMixin):
    """A Gaussian process in a learned metric, with calibrated quantiles.

    Args:
        features: The input columns. By default, all but the target, the weights and the groups.
        categorical_features: Numeric columns that hold codes. Text and dictionary columns are always categories.
        tame_outliers: Compress standardised numbers by 3 asinh(x / 3), and do not learn from absurd targets.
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
        max_global_rows: Rows behind the global model on which "vecchia" falls back.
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
    """

    __module__ = "scalerfm"  # which is what a pickle names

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
    ) -> None:
        self.__dict__.update({name: value for name, value in locals().items() if name != "self"})

    @property
    def posterior_(self) -> str:
        """The posterior in use, with "auto" resolved."""
        return self._fitted().posterior_name

    @property
    def has_trees_(self) -> bool:
        """Whether the fit kept boosted trees beside the GP."""
        return self._fitted().posterior.has_trees

    @property
    def n_calibration_rows_(self) -> int:
        calibration = self._fitted().calibration
        return 0 if calibration is None else calibration.pooled.count

    @property
    def running_coverage_(self) -> RunningCoverage | None:
        """Of the 95% intervals, over the rows that `observe` was given: rows, overall and recent."""
        return self._fitted().running_coverage

    @overload
    def predict(self, X: Any, *, include_noise: bool = True) -> Array: ...

    @overload
    def predict(
        self,
        X: Any,
        return_std: bool = False,
        return_cov: bool = False,
        *,
        include_noise: bool = True,
    ) -> Any: ...

    def predict(
        self,
        X: Any,
        return_std: bool = False,
        return_cov: bool = False,
        *,
        include_noise: bool = True,
    ) -> Any:
        """The predictive mean, and if asked the std or the covariance: of new observations, or of the function."""
        if return_std and return_cov:
            raise ValueError(
                "Ask for return_std or for return_cov, not both. The covariance's diagonal is std²."
            )
        if return_cov:
            joint = self._joint(X, include_noise)
            return joint.prediction.mean, joint.covariance
        if return_std:

            def mean_and_std(_: Batch, prediction: Prediction) -> Array:
                std = prediction.std if include_noise else prediction.function_std
                return np.stack([prediction.mean, std], 1)

            both = self._each(X, mean_and_std, (2,))
            return both[:, 0].copy(), both[:, 1].copy()

        def means(model: Model, query: Query) -> Iterator[Array]:
            return query.predict(model.for_means, lambda _, p: p.mean, Roles())

        return self._collect(X, means, ())

    def sample_y(
        self,
        X: Any,
        n_samples: int = 1,
        random_state: int | np.random.RandomState | None = 0,
        *,
        include_noise: bool = True,
    ) -> Array:
        """(n, n_samples) joint draws, with the correlations of ``return_cov``.

        Each row's draws follow its calibrated quantiles. Without the noise, they have the mean and
        the std of `predict`.
        """
        if not isinstance(n_samples, int | np.integer) or n_samples < 1:
            raise ValueError(
                f"n_samples={n_samples!r} is not valid. It must be a whole number, 1 or more."
            )
        rng = check_random_state(random_state)
        return self._joint(X, include_noise, int(n_samples)).sample(n_samples, rng)

    def predict_interval(self, X: Any, coverage: float = 0.95) -> Array:
        """(n, 2) equal-tailed intervals."""
        levels = self._tails(coverage)
        return self._each(X, lambda _, prediction: prediction.quantiles(levels), (2,))

    def predict_quantiles(self, X: Any, quantiles: Sequence[float]) -> Array:
        """(n, len(quantiles)). A higher level never gives a lower value."""
        levels = self._levels(quantiles)
        return self._each(X, lambda _, prediction: prediction.quantiles(levels), levels.shape)

    def predict_cdf(self, X: Any, y: Any) -> Array:
        """For each row, the largest level whose quantile is at most its y. NaN where y is missing."""
        if y is None:
            raise ValueError("y is None. Give a column name, or one value a row.")
        X, roles = attach_lazy_values(X, y=y)
        if is_dask(X) and not isinstance(roles["y"], str):
            raise TypeError("With a Dask DataFrame, y must be a column's name or a Dask Series.")
        self._supported(np.empty(0), "")

        def levels(batch: Batch, prediction: Prediction) -> Array:
            return np.where(np.isnan(batch.y), np.nan, prediction.cdf(np.nan_to_num(batch.y)))

        return self._each(X, levels, (), roles["y"])

    def predict_table(
        self,
        data: Any,
        coverage: float = 0.95,
        quantiles: Sequence[float] = (),
        keep: Sequence[str] = (),
    ) -> pa.Table:
        """All that `predict_parquet` writes, from one pass, as an Arrow table."""
        with self._tables(data, coverage, quantiles, keep) as (tables, _):
            return pa.concat_tables(tables)

    def predict_parquet(
        self,
        data: Any,
        out: str | os.PathLike[str],
        coverage: float = 0.95,
        quantiles: Sequence[float] = (),
        keep: Sequence[str] = (),
        overwrite: bool = False,
    ) -> None:
        """Stream predictions to a Parquet file, a folder of them, or a .csv or .tsv file, in the order of the input.

        The columns are those in ``keep``, then mean, std, lower, upper, one such as "q0.9" for each quantile,
        and extrapolating. A failure leaves ``out`` as it was.
        """
        check_output(out, overwrite, data)
        with self._tables(data, coverage, quantiles, keep) as (tables, query):
            write_tables(tables, out, overwrite, query.source.files, query.workspace)

    def predict_total(
        self, X: Any, by: Any = None, weights: Any = None, coverage: float = 0.95
    ) -> pa.Table:
        """The sum of the rows' targets, with an interval that allows for the errors that they share.

        The columns are the key, rows, total, lower and upper. Coverage is measured, not guaranteed.

        Args:
            X: Any number of rows: they are streamed.
            by: A column's name, a list of names, or one value a row. By default, there is one total.
            weights: What multiplies each row's target: a column's name, or one value a row.
            coverage: Of each total's interval.
        """
        _check_coverage(coverage)
        X, given = attach_lazy_values(X, by=by, weights=weights)
        with self._querying(X) as query:
            return totals_table(self._fitted(), query, given["by"], given["weights"], coverage)

    def calibrate(self, data: Any, y: Any = None, by: str | None = None) -> Self:
        """Replace the calibration with one from rows that the model has not seen. The mean stays as it is.

        Args:
            data: Any number of rows: they are streamed.
            y: The target. By default, the column that the model was fitted to.
            by: A column whose groups are calibrated separately. Predictions then need that column too.
                Groups of under 100 rows, and unseen ones, use the calibration of all the rows together.
        """
        if not isinstance(by, str | None):
            raise TypeError(
                f"by must be a column's name, so that predictions can find it. Got a {type(by).__name__}."
            )
        model = replace(self._fitted(), calibration=None, adaptation=None, running_coverage=None)
        products = self._products

        def score(batch: Batch) -> Scored:
            return model.score(model.schema.target.check(batch), products)

        with self._labelled(data, y, by=by) as (query, roles):
            roles = with_groups_and_times(roles, query, model.schema)
            consequence = "the intervals will be too narrow, and carry no guarantee"
            scores = _held_out(query, model, roles, score, "Calibrating", consequence)
            calibration = Calibration.fit(scores, by, self.scratch_dir)
        self._model = replace(model, calibration=calibration)
        return self

    def update(self, data: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Condition on more rows, with the encoding, the metric and the hyperparameters fixed.

        The calibration is kept. It then describes a model with fewer rows, and carries no guarantee until
        `calibrate` is called again, on rows that the model has not seen.
        """
        with self._adding(data, y, sample_weight) as (_, _, add):
            self._model = add(self._fitted())
        return self

    def observe(self, data: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Take outcomes as they arrive: score the rows, adapt the calibration, and then `update`.

        Every level of the calibration follows the recent scores. `running_coverage_` keeps count,
        and a warning says when it falls. The rows of one call are taken to arrive together.
        """
        before = self.running_coverage_
        self._observe(data, y, sample_weight)
        if (running := self.running_coverage_) is not None:
            running.warn(before)
        return self

    def evaluate(self, data: Any, y: Any = None, by: Any = None, coverage: float = 0.95) -> Report:
        """Score the model on held-out rows, and with ``by`` (a column's name, or values) on each group of them."""
        self._tails(coverage)
        model = self._fitted()
        products = self._products

        def total(batch: Batch) -> Totals:
            return Totals.of(batch, model.predict(batch, products), coverage)

        with self._labelled(data, y, by=by) as (query, roles):
            totals = _held_out(
                query, model, roles, total, "Evaluating", "the scores will flatter it"
            )
            return evaluate(totals, coverage)

    def to_gpytorch(self) -> Any:
        """The exact posterior as a GPyTorch `ExactGP`: call it on ``gp.inputs(X)``.

        It is the GP itself, in the units of the (transformed) target, without varying noise or calibration.
        """
        from scalerfm.gpytorch import _export

        return _export(self._fitted())

    def to_botorch(self) -> Any:
        """The exact posterior as a BoTorch model, whose inputs are the raw numeric columns in order.

        It is the GP itself, in the units of the (transformed) target, without varying noise or calibration.
        """
        from scalerfm.botorch import _export

        return _export(self._fitted())

    def _fit(
        self, table: TrainingTable, options: FitOptions, context: Context, workspace: Workspace
    ) -> Model:
        return fit_model(table, options, context, workspace)

    def _observe(self, data: Any, y: Any, sample_weight: Any) -> None:
        with self._adding(data, y, sample_weight) as (query, roles, add):
            self._model = add(adapted(self._fitted(), query, roles))

    @contextmanager
    def _adding(
        self, data: Any, y: Any, sample_weight: Any
    ) -> Iterator[tuple[Query, Roles, Callable[[Model], Model]]]:
        """With a function that conditions a model on the rows."""
        options, context = self._configuration()
        # A row's time is what gives back the trend that its target loses.
        order_by = () if self._fitted().schema.encoder.trend is None else options.split.order_by
        given = {"sample_weight": sample_weight, "order_by": order_by}
        with self._labelled(data, y, **given) as (query, roles):
            context = replace(context, products=query.products)  # with the kernel of the fit
            yield query, roles, lambda model: update_model(model, query, roles, options, context)

    def _each(
        self,
        data: Any,
        extract: Callable[[Batch, Prediction], Array],
        shape: tuple[int, ...],
        y: Any = None,
    ) -> Array:
        def blocks(model: Model, query: Query) -> Iterator[Array]:
            return query.predict(model, extract, Roles.resolve(query.source, y=y))

        return self._collect(data, blocks, shape)

    @contextmanager
    def _tables(
        self, data: Any, coverage: float, quantiles: Sequence[float], keep: Sequence[str]
    ) -> Iterator[tuple[Iterator[pa.Table], Query]]:
        """Each block's predictions, and the query that they answer."""
        kept = [keep] if isinstance(keep, str) else list(keep)
        extra = self._levels(quantiles)
        levels = np.concatenate([self._tails(coverage), extra])
        names = prediction_columns(kept, extra)

        def table(batch: Batch, prediction: Prediction) -> pa.Table:
            return prediction_table(batch.columns.select(kept), prediction, levels, names)

        with self._querying(data) as query:
            query.source.require(kept, "keep")
            yield query.predict(self._fitted(), table, Roles(), kept), query

    def _against_truth(
        self, data: Any, y: Any, extract: Callable[[Array, Prediction], Array]
    ) -> Array:
        model = self._fitted()
        products = self._products

        def work(batch: Batch) -> Array:
            return extract(batch.y, model.predict(batch, products))

        with self._labelled(data, y) as (query, roles):
            return np.concatenate(list(query.labelled("Predicting", model.columns, roles, work)))

    def _joint(self, data: Any, include_noise: bool, n_draws: int = 0) -> Joint:
        model = self._fitted()
        products = self._products
        with self._querying(data) as query:
            check_joint(model, query.source.n_rows, n_draws, query.workspace)
            work = partial(Joint.of, model, products=products, with_noise=include_noise)
            (joint,) = query.map("Predicting", model.columns, Roles(), work)
        Doubts.of(joint.prediction).warn()
        return joint

    @contextmanager
    def _labelled(self, data: Any, y: Any, **roles: Any) -> Iterator[tuple[Query, Roles]]:
        if y is None and (y := self._fitted().schema.target_name) is None:
            raise ValueError(
                "y is needed, since the model was not fitted to a named column. Give a name or values."
            )
        data, given = attach_lazy_values(data, y=y, **roles)
        with self._querying(data) as query:
            yield query, Roles.resolve(query.source, **given)

    def _tails(self, coverage: float) -> Array:
        _check_coverage(coverage)
        return self._supported(np.array([1 - coverage, 1 + coverage]) / 2, f"coverage={coverage}")

    def _levels(self, quantiles: Sequence[float]) -> Array:
        levels = np.array(quantiles, np.float64, ndmin=1)
        if levels.ndim != 1 or not ((levels > 0) & (levels < 1)).all():
            raise ValueError(
                f"quantiles={quantiles!r} is not valid. Each must lie strictly between 0 and 1."
            )
        return self._supported(levels, f"quantiles={levels.tolist()}")

    def _supported(self, levels: Array, asked: str) -> Array:
        model = self._fitted()
        if model.calibration is not None:
            model.calibration.require(levels, asked)
        elif self.calibration is not None and "uncalibrated" not in model.notices:
            model.notices.add("uncalibrated")
            warn(
                "This model is not calibrated yet, so its intervals and quantiles carry no guarantee. "
                "Call calibrate() on rows that it has not seen."
            )
        return levels


def _check_coverage(coverage: float) -> None:
    if not 0 < coverage < 1:
        raise ValueError(
            f"coverage={coverage!r} is not valid. It must lie between 0 and 1, such as 0.95."
        )


def _held_out(
    query: Query,
    model: Model,
    roles: Roles,
    work: Callable[[Batch], T],
    stage: str,
    consequence: str,
) -> Iterator[T]:
    """``work`` on rows that the model should not have seen, with a warning if it has."""

    def watched(batch: Batch) -> tuple[T, Overlap]:
        return work(batch), Overlap.of(model, batch)

    total = Overlap()
    for result, overlap in query.labelled(stage, model.columns, roles, watched):
        total += overlap
        yield result
    total.warn(model, consequence)

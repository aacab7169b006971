"""The full method as a scikit-learn estimator."""

import datetime
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, Self, overload

import numpy as np

from scalerfm._base import Estimator
from scalerfm._calibration.conformal import Calibration
from scalerfm._data.batches import Annotations, Batch, read_batches
from scalerfm._data.source import Source
from scalerfm._data.splits import check_labelled
from scalerfm._fitting import fit_model
from scalerfm._job import Job
from scalerfm._model import Model, Prediction, scored
from scalerfm._output import prediction_columns, prediction_table, write_parquet
from scalerfm._report import Report, evaluate
from scalerfm._warnings import ExtrapolationWarning, warn
from scalerfm_solvers._simd import Array


class RFMGPRegressor(Estimator[Model]):
    """A Gaussian process in a learned metric, with calibrated quantiles.

    Args:
        features: The input columns. By default, all but the target, the weights and the groups.
        categorical_features: Numeric columns that hold codes. Text and dictionary columns are always categories.
        tame_outliers: Compress standardised numbers by 3 asinh(x / 3).
        kernel: "laplace", "matern32", "matern52" or "rbf".
        feature_matrix: "full", "diagonal", "identity", or an earlier `feature_matrix_` to keep fixed.
        solver: For the AGOP rounds: "auto", "direct" or "nystrom".
        posterior: "auto", "exact", "nystrom" or "vecchia".
        refine: Train the metric further on each row's likelihood given its neighbours.
        noise: "varying" or "constant".
        calibration: "sharp", "sharp-gp", "scaled", "residual", or None for the GP's own normal quantiles.
        calibration_fraction: The share of rows held out to calibrate. "auto" is a tenth, or cross-fitting on
            small tables. With 0, call `calibrate` afterwards.
        order_by: The time column, or (year, month, ...) columns, of a table whose future is to be predicted.
        horizon: How far ahead that is: a timedelta, or a number in the time column's units.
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
        tolerance: The relative residual at which an iterative solve stops. The rounds stop at five times this.
        max_steps: Of an iterative solve.
        max_round_rows: Rows in each AGOP round. This and the other caps are lifted by None.
        max_global_rows: Rows behind the global model on which "vecchia" falls back.
        max_refine_rows: Rows that serve as neighbours during refinement.
        max_tuning_rows: Rows held out to choose between models.
        max_calibration_rows: Rows held out to calibrate.
        backend: "auto", "cpu" or "torch".
        memory_limit: Such as "2GB". A fit that is estimated to need more is refused. By default, what is free.
        n_jobs: Threads. By default torch's setting, which is all the cores.
        random_state: As in scikit-learn.
        verbose: Show progress bars. By default, only in a terminal or a notebook.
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
        posterior: str = "auto",
        refine: bool = True,
        noise: str = "varying",
        calibration: str | None = "sharp",
        calibration_fraction: float | str = "auto",
        order_by: str | Sequence[str] | None = None,
        horizon: float | datetime.timedelta | None = None,
        target_transform: str | None = None,
        target_bounds: tuple[float | None, float | None] | None = None,
        n_rounds: int = 5,
        select_round: bool = True,
        lengthscale: float | str = "auto",
        ridge: float | str = "auto",
        metric_ridge: float = 0.01,
        centre_gradients: bool = False,
        n_centres: int = 2_000,
        n_neighbours: int = 64,
        tolerance: float = 0.003,
        max_steps: int = 200,
        max_round_rows: int | None = 20_000,
        max_global_rows: int | None = 100_000,
        max_refine_rows: int | None = 2_000_000,
        max_tuning_rows: int | None = 20_000,
        max_calibration_rows: int | None = 50_000,
        backend: str = "auto",
        memory_limit: str | int | None = None,
        n_jobs: int | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: int | None = None,
    ) -> None:
        self.__dict__.update({name: value for name, value in locals().items() if name != "self"})

    @property
    def posterior_(self) -> str:
        """The posterior in use, with "auto" resolved."""
        return self._fitted().posterior_name

    @property
    def n_calibration_rows_(self) -> int:
        calibration = self._fitted().calibration
        return 0 if calibration is None else calibration.pooled.count

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit to an array, a frame, an Arrow table or dataset, or a Parquet path.

        Args:
            X: The table.
            y: The target. This and the next two are each a column's name, or one value a row.
            sample_weight: A weight of w stands for w observations of the row, and divides its noise.
            groups: Rows of one group stay on one side of every split, and never vouch for each other.
        """
        with self._running():
            self._model = fit_model(Job.open(X, y, sample_weight, groups, self._settings()))
        return self

    @overload
    def predict(self, X: Any, return_std: Literal[False] = False, *, include_noise: bool = True) -> Array: ...

    @overload
    def predict(self, X: Any, return_std: Literal[True], *, include_noise: bool = True) -> tuple[Array, Array]: ...

    def predict(self, X: Any, return_std: bool = False, *, include_noise: bool = True) -> Array | tuple[Array, Array]:
        """The predictive mean, and if asked the std of a new observation or, without the noise, of the function."""
        both = self._collect(X, lambda _, p: np.stack([p.mean, p.std if include_noise else p.function_std], 1))
        mean, std = both.T.copy()
        return (mean, std) if return_std else mean

    def predict_interval(self, X: Any, coverage: float = 0.95) -> Array:
        """(n, 2) equal-tailed intervals."""
        levels = self._tails(coverage)
        return self._collect(X, lambda _, prediction: prediction.quantiles(levels))

    def predict_quantiles(self, X: Any, quantiles: Sequence[float]) -> Array:
        """(n, len(quantiles)). A higher level never gives a lower value."""
        levels = self._levels(quantiles)
        return self._collect(X, lambda _, prediction: prediction.quantiles(levels))

    def predict_cdf(self, X: Any, y: Any) -> Array:
        """For each row, the largest level whose quantile is at most its y. NaN where y is missing."""
        if y is None:
            raise ValueError("y is None. Give a column name, or one value a row.")
        return self._collect(X, lambda batch, p: np.where(np.isnan(batch.y), np.nan, p.cdf(np.nan_to_num(batch.y))), y)

    def predict_parquet(
        self,
        data: Any,
        out: str | os.PathLike[str],
        coverage: float = 0.95,
        quantiles: Sequence[float] = (),
        keep: Sequence[str] = (),
        overwrite: bool = False,
    ) -> None:
        """Stream predictions to a Parquet file, or to a folder of them, in the order of the input.

        The columns are those in ``keep``, then mean, std, lower, upper, one such as "q0.9" for each quantile,
        and extrapolating. A failure leaves ``out`` as it was.
        """
        tails, extra, source = self._tails(coverage), self._levels(quantiles), self._open(data)
        keep = [keep] if isinstance(keep, str) else list(keep)
        source.require(keep, "keep")
        levels, names = np.concatenate([tails, extra]), prediction_columns(keep, extra)
        blocks = self._predictions(source, Annotations(), keep)
        with self._running():
            tables = (prediction_table(batch.columns.select(keep), each, levels, names) for batch, each in blocks)
            write_parquet(tables, out, overwrite, source.files)

    def calibrate(self, data: Any, y: Any = None, by: str | None = None) -> Self:
        """Replace the calibration with one from rows that the model has not seen. The mean stays as it is.

        Args:
            data: Any number of rows: they are streamed.
            y: The target. By default, the column that the model was fitted to.
            by: A column whose groups are calibrated separately. Predictions then need that column too.
                Groups of under 100 rows, and unseen ones, use the calibration of all the rows together.
        """
        if not isinstance(by, str | None):
            raise TypeError(f"by must be a column's name, so that predictions can find it. Got a {type(by).__name__}.")
        bare, source = replace(self._fitted(), calibration=None), self._open(data)
        batches = self._labelled(source, self._annotations(source, y, by), bare.schema.encoder.inputs, "Calibrating")
        with self._running():
            checked = map(bare.schema.target.check, batches)
            calibration = Calibration.fit((scored(bare.predict(batch, self._products), batch) for batch in checked), by)
        self._model = replace(bare, calibration=calibration)
        return self

    def evaluate(self, data: Any, y: Any = None, by: Any = None, coverage: float = 0.95) -> Report:
        """Score the model on held-out rows, and with ``by`` (a column's name, or values) on each group of them."""
        self._tails(coverage)
        model, source = self._fitted(), self._open(data)
        batches = self._labelled(source, self._annotations(source, y, by), self._columns(source), "Evaluating")
        with self._running():
            return evaluate(((batch, model.predict(batch, self._products)) for batch in batches), coverage)

    def _collect(self, data: Any, extract: Callable[[Batch, Prediction], Array], y: Any = None) -> Array:
        source = self._open(data)
        with self._running():
            return np.concatenate(
                [extract(*each) for each in self._predictions(source, Annotations.resolve(source, y=y))]
            )

    def _predictions(
        self, source: Source, notes: Annotations, keep: Sequence[str] = ()
    ) -> Iterator[tuple[Batch, Prediction]]:
        model, beyond = self._fitted(), 0
        for batch in self._tracked(
            read_batches(source, [*self._columns(source), *keep], notes), source.n_rows, "Predicting"
        ):
            prediction = model.predict(batch, self._products)
            beyond += int(prediction.extrapolating.sum())
            yield batch, prediction
        if beyond >= max(20, source.n_rows / 5):
            # The text is constant so that Python shows it once.
            warn(
                "Over a fifth of these rows lie further out than the calibration rows did, so their coverage is not "
                "guaranteed. Call calibrate() on rows like them or, if they come later in time, fit with order_by.",
                ExtrapolationWarning,
            )

    def _labelled(self, source: Source, notes: Annotations, columns: Sequence[str], stage: str) -> Iterator[Batch]:
        usable = 0
        for batch in self._tracked(read_batches(source, columns, notes), source.n_rows, stage):
            if len(labelled := batch.usable()):
                usable += len(labelled)
                yield labelled
        check_labelled(usable, source.n_rows - usable)

    def _annotations(self, source: Source, y: Any, by: Any) -> Annotations:
        if y is None and (y := self._fitted().schema.target_name) is None:
            raise ValueError("y is needed, since the model was not fitted to a named column. Give a name or values.")
        return Annotations.resolve(source, y=y, by=by)

    def _columns(self, source: Source) -> list[str]:
        model = self._fitted()
        by = [] if model.calibration is None or model.calibration.by is None else [model.calibration.by]
        source.require(by, "the calibration by group")
        return [*model.schema.encoder.inputs, *by]

    def _tails(self, coverage: float) -> Array:
        if not 0 < coverage < 1:
            raise ValueError(f"coverage={coverage!r} is not valid. It must lie between 0 and 1, such as 0.95.")
        return self._supported(np.array([1 - coverage, 1 + coverage]) / 2, f"coverage={coverage}")

    def _levels(self, quantiles: Sequence[float]) -> Array:
        levels = np.array(quantiles, np.float64, ndmin=1)
        if levels.ndim != 1 or not ((levels > 0) & (levels < 1)).all():
            raise ValueError(f"quantiles={quantiles!r} is not valid. Each must lie strictly between 0 and 1.")
        return self._supported(levels, f"quantiles={levels.tolist()}")

    def _supported(self, levels: Array, asked: str) -> Array:
        if (calibration := self._fitted().calibration) is not None:
            calibration.require(levels, asked)
        return levels

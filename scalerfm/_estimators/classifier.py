"""The method for classes, as a scikit-learn estimator."""

import datetime
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
from sklearn.base import ClassifierMixin

from scalerfm._conformal import LEAST_GROUP_ROWS
from scalerfm._estimators.class_weights import log_class_weights
from scalerfm._estimators.explaining import ExplainMixin, NeighboursMixin
from scalerfm._estimators.labelled import LabelledMixin, check_coverage
from scalerfm._heads import ClassHead, ClassPrediction, SetRule
from scalerfm._models import Model, Query
from scalerfm._outputs import check_output, class_columns, class_table, write_tables
from scalerfm._reports import ClassReport, ClassTotals
from scalerfm._runtime import Context, Workspace
from scalerfm._setup import Setup
from scalerfm._tables import Batch, Roles, is_dask, listed
from scalerfm_solvers._machine import Array, warn

_BY_CLASS = "class"
_FIRST_WARNING = 0.9  # a fit names the classes that are too rare for this coverage


class RFMGPClassifier(
    ClassifierMixin,  # type: ignore[misc]
    ExplainMixin[ClassHead],
    NeighboursMixin[ClassHead],
    LabelledMixin[ClassHead],
):
    """A Gaussian process in a learned metric, with calibrated probabilities and conformal sets.

    Args:
        class_weight: None, "balanced", or a dict from labels to weights. A class's odds are multiplied by its weight.
        calibration_fraction: The share of rows held out for the sets. "auto" is a tenth, or cross-fitting on
            small tables. With 0, call `calibrate` before `predict_set`.

    The other parameters mean what they do in `RFMGPRegressor`. The posterior is the local GP, if it may keep rows.
    """

    __module__ = "scalerfm"  # which is what a pickle names
    _kind = ClassHead

    def __init__(
        self,
        *,
        features: Sequence[str | int] | None = None,
        categorical_features: str | Sequence[str | int] = "auto",
        class_weight: str | Mapping[Any, float] | None = None,
        effort: str = "balanced",
        trees: bool | str = "auto",
        order_by: str | Sequence[str] | None = None,
        calibration_fraction: float | str = "auto",
        tame_outliers: bool = True,
        kernel: str = "auto",
        feature_matrix: str | Array = "full",
        refine: bool = True,
        n_rounds: int | str = "auto",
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
        storage_options: dict[str, Any] | None = None,
        worker_timeout: float | str | datetime.timedelta | None = "10m",
        horizon: float | str | datetime.timedelta | None = None,
        keep_rows: bool = True,
    ) -> None:
        self.__dict__.update({name: value for name, value in locals().items() if name != "self"})

    @property
    def classes_(self) -> Array:
        """The labels, sorted. They are the columns of `predict_proba` and `predict_set`."""
        return self._head.classes.values

    def predict(self, X: Any) -> Array:
        """The likeliest label of each row."""
        places = self._each(X, lambda prediction: prediction.log_probabilities.argmax(1), ())
        classes = self.classes_
        if is_dask(places):
            return places.map_blocks(classes.take, dtype=classes.dtype)  # type: ignore[attr-defined,no-any-return]
        return np.asarray(classes[places])

    def predict_proba(self, X: Any) -> Array:
        """(n, classes). Far from the data, they fade to the classes' shares of the training rows."""
        return self._each(X, lambda prediction: prediction.mean, self.classes_.shape)

    def predict_set(self, X: Any, coverage: float = 0.95, *, by: str | None = None) -> Array:
        """(n, classes) booleans. A row's set holds its true class at least this often.

        Args:
            X: The rows.
            coverage: A set always holds the likeliest label, so a model that is right more often covers more.
            by: "class" for that coverage within each class. By default, as `calibrate` was last told.
        """
        sets: Array = self._each(X, self._rule(coverage, by), self.classes_.shape).astype(bool)
        return sets

    def predict_table(
        self, data: Any, coverage: float = 0.95, keep: Sequence[str] = ()
    ) -> pa.Table:
        """All that `predict_parquet` writes, from one pass, as an Arrow table."""
        with self._tables(data, coverage, keep) as (tables, _):
            return pa.concat_tables(tables)

    def predict_parquet(
        self,
        data: Any,
        out: str | os.PathLike[str],
        coverage: float = 0.95,
        keep: Sequence[str] = (),
        overwrite: bool = False,
    ) -> None:
        """Stream predictions to a folder of Parquet files, or to a file in its suffix's format, in the input's order.

        The columns are those in ``keep``, then prediction, "probability of ..." and "set has ..." for each
        class, and extrapolating. A model without a calibration has no sets.
        """
        check_output(out, overwrite, data)
        with self._tables(data, coverage, keep) as (tables, query):
            write_tables(tables, out, overwrite, query.source.files, query.workspace)

    def calibrate(
        self, data: Any, y: Any = None, by: str | None = None, *, sample_weight: Any = None
    ) -> Self:
        """Replace the sets' calibration with one from rows that the model has not seen. Probabilities stay.

        Args:
            data: Any number of rows: they are streamed.
            y: The labels. By default, the column that the model was fitted to.
            by: "class" for coverage within each class, or a column for coverage within each of its groups.
                Groups of under 100 rows, and unseen ones, use the calibration of all the rows together.
            sample_weight: A column's name, or one value a row. By default, the column of the fit.
        """
        within_classes = isinstance(by, str) and by == _BY_CLASS
        model = self._fitted().with_heads([replace(self._head, within_classes=within_classes)])
        self._calibrate(model, data, y, None if within_classes else by, sample_weight=sample_weight)
        if within_classes:
            _warn_of_rare_classes(self._head, _FIRST_WARNING)
        return self

    def update(self, data: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Condition on more rows of the known classes, with the encoding and the metric fixed.

        The rows are scored first. If the sets no longer cover them, they are widened, and a warning says so.
        They carry no guarantee until `calibrate` is called again.
        """
        self._add(data, y, sample_weight=sample_weight)
        return self

    def observe(self, data: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Take labels as they arrive: score the rows, adapt the sets to them, and then add them.

        The sets follow the recent scores. `running_coverage_` keeps count, and a warning says when it
        falls. The rows of one call are taken to arrive together.
        """
        self._observe(data, y, sample_weight=sample_weight)
        return self

    def evaluate(
        self,
        data: Any,
        y: Any = None,
        by: Any = None,
        coverage: float = 0.95,
        *,
        sample_weight: Any = None,
    ) -> ClassReport:
        """Score the model on held-out rows: overall, on each class, and on each group of ``by``."""
        by = None if isinstance(by, str) and by == _BY_CLASS else by
        report: ClassReport = self._evaluate(data, y, coverage, by=by, sample_weight=sample_weight)
        return report

    def _check_coverage(self, coverage: float) -> None:
        self._rule_if_calibrated(coverage)

    @staticmethod
    def _totals_of(
        model: Model[ClassHead], coverage: float, batch: Batch, prediction: ClassPrediction
    ) -> ClassTotals:
        (head,) = model.heads
        has_sets = head.calibration is not None
        sets = head.rule(coverage, head.within_classes)(prediction) if has_sets else None
        return ClassTotals.of(head.classes, batch, prediction, sets)

    def _fit(self, setup: Setup, context: Context, workspace: Workspace) -> Model[ClassHead]:
        shifts = log_class_weights(self.class_weight, setup.table)
        setup = replace(setup, options=replace(setup.options, log_class_weights=shifts))
        model = super()._fit(setup, context, workspace)
        (head,) = model.heads
        if head.calibration is not None and head.calibration.pooled.count >= LEAST_GROUP_ROWS:
            _warn_of_rare_classes(head, _FIRST_WARNING)
        return model

    def _each(
        self, data: Any, extract: Callable[[ClassPrediction], Array], shape: tuple[int, ...]
    ) -> Array:
        def blocks(model: Model[ClassHead], query: Query) -> Iterator[Array]:
            return query.predict(model, lambda _, prediction: extract(prediction), Roles())

        return self._collect(data, blocks, shape)

    @contextmanager
    def _tables(
        self, data: Any, coverage: float, keep: Sequence[str]
    ) -> Iterator[tuple[Iterator[pa.Table], Query]]:
        model = self._fitted()
        kept = [keep] if isinstance(keep, str) else list(keep)
        rule = self._rule_if_calibrated(coverage)
        classes = self._head.classes
        names = class_columns(kept, classes, with_sets=rule is not None)

        def table(batch: Batch, prediction: ClassPrediction) -> pa.Table:
            return class_table(batch.columns.select(kept), prediction, classes, rule, names)

        with self._querying(data) as query:
            query.source.require(kept, "keep")
            yield query.predict(model, table, Roles(), kept), query

    def _rule_if_calibrated(self, coverage: float) -> SetRule | None:
        check_coverage(coverage)
        return None if self._head.calibration is None else self._rule(coverage, None)

    def _rule(self, coverage: float, by: str | None) -> SetRule:
        check_coverage(coverage)
        head = self._head
        calibration = head.calibration
        if calibration is None:
            raise ValueError(
                "Sets need a calibration, and this model has none. Call calibrate() on rows that it has not seen."
            )
        within_classes = head.within_classes or by == _BY_CLASS
        if by not in (None, calibration.by or _BY_CLASS):
            raise ValueError(
                f"The model is not calibrated by {by!r}. Call calibrate(data, by={by!r}) first."
            )
        if math.isinf(calibration.pooled.threshold(coverage)):
            raise ValueError(
                f"coverage={coverage} needs at least {math.ceil(coverage / (1 - coverage) - 1e-7):,} calibration rows, "
                f"but the model has {calibration.pooled.count:,}. "
                "Ask for a lower coverage, or call calibrate() on more rows."
            )
        if within_classes:
            _warn_of_rare_classes(head, coverage)
        return head.rule(coverage, within_classes)


def _warn_of_rare_classes(head: ClassHead, coverage: float) -> None:
    thresholds = head.rule(coverage, within_classes=True).thresholds
    rare = np.array(head.labels, object)[np.isinf(thresholds)]
    if len(rare):
        warn(
            f"Too few calibration rows have the class {listed(list(rare))} to cover it {coverage:.0%} of the "
            "time. With by='class' it is in every set, and otherwise it may seldom be. Calibrate on more rows."
        )

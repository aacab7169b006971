"""What a regressor does with rows whose outcomes are known: calibrate, update, observe and evaluate."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from scalerfm._estimators.levels import LevelsMixin
from scalerfm._heads import Prediction
from scalerfm._models import Model
from scalerfm._reports import OutputTotals, Totals
from scalerfm._tables import Batch
from scalerfm_solvers._machine import Array


class OutcomesMixin(LevelsMixin):
    def calibrate(
        self,
        data: Any,
        y: Any = None,
        by: str | None = None,
        *,
        sample_weight: Any = None,
        noise_variance: Any = None,
        exposure: Any = None,
    ) -> Self:
        """Replace the calibration with one from rows that the model has not seen. The mean stays as it is.

        Args:
            data: Any number of rows: they are streamed.
            y: The target. By default, the column that the model was fitted to.
            by: A column whose groups are calibrated separately. Predictions then need that column too.
                Groups of under 100 rows, and unseen ones, use the calibration of all the rows together.
            sample_weight: A column's name, or one value a row. By default, the column of the fit.
            noise_variance: This and ``exposure`` are as in `predict`.
        """
        self._calibrate(
            self._fitted(),
            data,
            y,
            by,
            sample_weight=sample_weight,
            noise_variance=noise_variance,
            exposure=exposure,
        )
        return self

    def update(
        self,
        data: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        noise_variance: Any = None,
        exposure: Any = None,
    ) -> Self:
        """Condition on more rows, with the encoding, the metric and the hyperparameters fixed.

        The rows are scored first. If they show that the target has jumped, the mean follows, and if the
        calibration no longer holds, it is widened. A warning says so. It carries no guarantee until
        `calibrate` is called again, on rows that the model has not seen.
        """
        self._add(
            data, y, sample_weight=sample_weight, noise_variance=noise_variance, exposure=exposure
        )
        return self

    def observe(
        self,
        data: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        noise_variance: Any = None,
        exposure: Any = None,
    ) -> Self:
        """Take outcomes as they arrive: score the rows, adapt to them, and then add them.

        The mean follows a jump, and every level of the calibration follows the recent scores.
        `running_coverage_` keeps count, and a warning says when it falls. The rows of one call are taken
        to arrive together.
        """
        self._observe(
            data, y, sample_weight=sample_weight, noise_variance=noise_variance, exposure=exposure
        )
        return self

    def evaluate(
        self,
        data: Any,
        y: Any = None,
        by: Any = None,
        coverage: float = 0.95,
        *,
        sample_weight: Any = None,
        noise_variance: Any = None,
        exposure: Any = None,
    ) -> Any:
        """Score the model on held-out rows, and with ``by`` (a column's name, or values) on each group of them.

        That gives a `Report` or, for several outputs, an `OutputsReport` with one for each. Its means
        are weighted, by default by the column of the fit.
        """
        return self._evaluate(
            data,
            y,
            coverage,
            by=by,
            sample_weight=sample_weight,
            noise_variance=noise_variance,
            exposure=exposure,
        )

    def _check_coverage(self, coverage: float) -> None:
        self._tails(coverage)

    @staticmethod
    def _totals_of(
        model: Model[Any], coverage: float, batch: Batch, prediction: Any
    ) -> Totals | OutputTotals:
        if model.names:
            return OutputTotals.of(model.names, batch, prediction, coverage)
        return Totals.of(batch, prediction, coverage)

    def _against_truth(
        self, data: Any, y: Any, extract: Callable[[Batch, Prediction], Array]
    ) -> Array:
        model = self._one_output("This plot")
        products = self._products

        def work(batch: Batch) -> Array:
            return extract(batch, model.predict(batch, products))

        with self._labelled(data, y) as (query, roles):
            return np.concatenate(list(query.labelled("Predicting", model.columns, roles, work)))

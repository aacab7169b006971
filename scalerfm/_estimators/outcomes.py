"""What a regressor does with rows whose outcomes are known: calibrate, update, observe and evaluate."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import numpy as np

from scalerfm._calibration import Calibration, Errors, Scored
from scalerfm._estimators.labelled import FLATTERED, TOO_NARROW, check_by, held_out
from scalerfm._estimators.levels import LevelsMixin
from scalerfm._model import Model, Prediction, RunningCoverage
from scalerfm._reports import OutputTotals, Totals, evaluate, evaluate_outputs
from scalerfm._tables import Batch
from scalerfm._totals import with_groups_and_times
from scalerfm_solvers._machine import Array


class OutcomesMixin(LevelsMixin):
    @property
    def running_coverage_(self) -> RunningCoverage | None:
        """Of the 95% intervals, over the rows that `observe` was given: rows, overall and recent.

        Of several outputs, it is that of the one with the lowest recent coverage.
        """
        running = filter(None, (model.running_coverage for model in self._outputs()))
        return min(running, key=lambda each: each.recent, default=None)

    def calibrate(
        self,
        data: Any,
        y: Any = None,
        by: str | None = None,
        *,
        sample_weight: Any = None,
        noise_variance: Any = None,
    ) -> Self:
        """Replace the calibration with one from rows that the model has not seen. The mean stays as it is.

        Args:
            data: Any number of rows: they are streamed.
            y: The target. By default, the column that the model was fitted to.
            by: A column whose groups are calibrated separately. Predictions then need that column too.
                Groups of under 100 rows, and unseen ones, use the calibration of all the rows together.
            sample_weight: A column's name, or one value a row. By default, the column of the fit.
            noise_variance: As in `predict`.
        """
        check_by(by)
        fresh: dict[str, Any] = {
            "calibration": None,
            "adaptation": None,
            "running_coverage": None,
            "recent": None,
            "unwidened": (),
        }
        fitted = self._fitted()
        model = (
            replace(fitted, **fresh)
            if isinstance(fitted, Model)
            else fitted.changed([fresh] * len(fitted.names))
        )
        products = self._products

        def score(batch: Batch) -> list[Scored]:
            scored = model.score(model.target.check(batch), products)
            return scored if isinstance(scored, list) else [scored]

        with self._labelled(
            data, y, by=by, sample_weight=sample_weight, noise_variance=noise_variance
        ) as (query, roles):
            roles = with_groups_and_times(roles, query, model.schema)
            scores = held_out(query, model, roles, score, "Calibrating", TOO_NARROW)
            calibrations = Calibration.fit_each(scores, by, self.scratch_dir)
        for place, (earlier, own) in enumerate(zip(self._outputs(), calibrations, strict=False)):
            calibrations[place] = own and _with_sharing_of(earlier.calibration, own)
        if isinstance(model, Model):
            self._model = replace(model, calibration=calibrations[0])
        else:
            self._model = model.calibrated(calibrations)
        return self

    def update(
        self, data: Any, y: Any = None, sample_weight: Any = None, *, noise_variance: Any = None
    ) -> Self:
        """Condition on more rows, with the encoding, the metric and the hyperparameters fixed.

        The rows are scored first. If they show that the target has jumped, the mean follows, and if the
        calibration no longer holds, it is widened. A warning says so. It carries no guarantee until
        `calibrate` is called again, on rows that the model has not seen.
        """
        self._add(data, y, sample_weight=sample_weight, noise_variance=noise_variance)
        return self

    def observe(
        self, data: Any, y: Any = None, sample_weight: Any = None, *, noise_variance: Any = None
    ) -> Self:
        """Take outcomes as they arrive: score the rows, adapt to them, and then add them.

        The mean follows a jump, and every level of the calibration follows the recent scores.
        `running_coverage_` keeps count, and a warning says when it falls. The rows of one call are taken
        to arrive together.
        """
        before = self.running_coverage_
        self._add(
            data, y, observes=True, sample_weight=sample_weight, noise_variance=noise_variance
        )
        if (running := self.running_coverage_) is not None:
            running.warn(before)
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
    ) -> Any:
        """Score the model on held-out rows, and with ``by`` (a column's name, or values) on each group of them.

        That gives a `Report` or, for several outputs, an `OutputsReport` with one for each. Its means
        are weighted, by default by the column of the fit.
        """
        tails = self._tails(coverage)
        model = self._fitted()
        products = self._products

        def total(batch: Batch) -> Any:
            if isinstance(model, Model):
                return Totals.of(batch, model.predict(batch, products), coverage)
            return OutputTotals.of(batch, model.predict(batch, products), coverage, tails)

        with self._labelled(
            data, y, by=by, sample_weight=sample_weight, noise_variance=noise_variance
        ) as (query, roles):
            totals = held_out(query, model, roles, total, "Evaluating", FLATTERED)
            if isinstance(model, Model):
                return evaluate(totals, coverage)
            return evaluate_outputs(totals, model.names, coverage)

    def _against_truth(
        self, data: Any, y: Any, extract: Callable[[Array, Prediction], Array]
    ) -> Array:
        model = self._one_output("This plot")
        products = self._products

        def work(batch: Batch) -> Array:
            return extract(batch.y, model.predict(batch, products))

        with self._labelled(data, y) as (query, roles):
            return np.concatenate(list(query.labelled("Predicting", model.columns, roles, work)))


def _with_sharing_of(earlier: Calibration | None, later: Calibration) -> Calibration:
    """Rows without their groups or times cannot show what those share, so totals keep the errors that did."""

    def shows_them(errors: Errors | None) -> bool:
        return errors is not None and (errors.grouped or errors.timed)

    if earlier is None or shows_them(later.errors) or not shows_them(earlier.errors):
        return later
    return replace(later, errors=earlier.errors)

"""What an estimator that holds rows does with later rows that have targets."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce
from operator import add
from typing import Any, TypeVar

from scalerfm._conformal import Calibration, RunningCoverage, Scored
from scalerfm._encoding import ClassTarget
from scalerfm._estimators.base import Estimator
from scalerfm._fit import update_model
from scalerfm._heads import GPHead
from scalerfm._models import Model, Overlap, Query
from scalerfm._tables import Batch, Outputs, Roles, as_outputs, attach_lazy_values, listed
from scalerfm._totals import with_groups_and_times
from scalerfm_solvers._machine import warn

G = TypeVar("G", bound=GPHead)
T = TypeVar("T")


class LabelledMixin(Estimator[G]):
    @property
    def has_trees_(self) -> bool:
        """Whether the fit kept boosted trees beside the GP, for any output."""
        return any(head.has_trees for head in self._fitted().heads)

    @property
    def n_calibration_rows_(self) -> int:
        """The rows behind the guarantee. Of several outputs, those of the one with the fewest."""
        calibrations = (head.calibration for head in self._fitted().heads)
        return min(0 if each is None else each.pooled.count for each in calibrations)

    @property
    def report_(self) -> Any:
        """What `evaluate` would say of the fit's held-out rows, or of 5,000 of them. None if it held none out.

        Those rows also calibrated the model, and ``not_independent`` names the figures that rest on that.
        Later calls, such as `calibrate`, leave it as it is.
        """
        return self._fitted().report

    @property
    def running_coverage_(self) -> RunningCoverage | None:
        """Of the 95% intervals or sets, over the rows that `observe` was given: rows, overall and recent.

        Of several outputs, it is that of the one with the lowest recent coverage.
        """
        running = filter(None, (head.running_coverage for head in self._fitted().heads))
        return min(running, key=lambda each: each.recent, default=None)

    def _totals(self, coverage: float) -> Callable[[Batch], Any]:
        """What scores a block of rows. Its results add up, and their sum has a ``report``."""
        self._check_coverage(coverage)
        model, products, totals_of = self._fitted(), self._products, self._totals_of
        assert totals_of is not None
        return lambda batch: totals_of(model, coverage, batch, model.predict(batch, products))

    def _check_coverage(self, coverage: float) -> None:
        """Refuse one that the calibration cannot support."""
        raise NotImplementedError

    def _calibrate(self, model: Model[G], data: Any, y: Any, by: str | None, **given: Any) -> None:
        """Make this model the estimator's own, with a calibration from these rows."""
        if not isinstance(by, str | None):
            raise TypeError(
                f"by must be a column's name, so that predictions can find it. Got a {type(by).__name__}."
            )
        scorer = model.with_heads([head.calibrated(None) for head in model.heads])
        products = self._products

        def score(batch: Batch) -> list[Scored]:
            return scorer.score(scorer.target.check(batch), products)

        too_small = (
            "intervals will be too narrow" if self._kind.two_sided else "sets will be too small"
        )
        with self._labelled(data, y, by=by, **given) as (query, roles):
            roles = with_groups_and_times(roles, query, model.schema)
            consequence = f"the {too_small}, and carry no guarantee"
            scores = _held_out(query, scorer, roles, score, "Calibrating", consequence)
            self._model = model.calibrated(Calibration.fit_each(scores, by, self.scratch_dir))

    def _evaluate(self, data: Any, y: Any, coverage: float, **given: Any) -> Any:
        totals_of = self._totals(coverage)
        with self._labelled(data, y, **given) as (query, roles):
            consequence = "the scores will flatter it"
            blocks = _held_out(query, self._fitted(), roles, totals_of, "Evaluating", consequence)
            return reduce(add, blocks).report(coverage)

    def _observe(self, data: Any, y: Any, **given: Any) -> None:
        before = self.running_coverage_
        self._add(data, y, observes=True, **given)
        if (running := self.running_coverage_) is not None:
            running.warn(before, self._kind.two_sided)

    @contextmanager
    def _labelled(self, data: Any, y: Any, **given: Any) -> Iterator[tuple[Query, Roles]]:
        """Rows to judge or to calibrate the model on, which leaves out placeholders as the fit did."""
        with self._with_roles(data, y, **given) as (query, roles):
            if self.tame_outliers:
                query = query.without_placeholders(self._fitted(), roles)
            yield query, roles

    @contextmanager
    def _with_roles(self, data: Any, y: Any, **roles: Any) -> Iterator[tuple[Query, Roles]]:
        """The target, the weights, the noise and the exposure are by default in the columns that the fit named."""
        model = self._fitted()
        data, given = attach_lazy_values(data, y=self._targets(y), **roles)
        if isinstance(target := model.target, ClassTarget):
            given["classes"] = target.classes
        with self._querying(data) as query:
            resolved = Roles.resolve(query.source, **given)
            resolved = model.schema.with_weights(resolved, query.source)
            yield query, model.with_stated(resolved, query.source)

    def _add(self, data: Any, y: Any, observes: bool = False, **given: Any) -> None:
        """What `update` does, or `observe`."""
        instead = ", or call calibrate() on these rows to renew the calibration alone"
        self._require_rows("observe" if observes else "update", "to store the new rows", instead)
        options, context = self._configuration()
        # A row's time is what gives back the trend that its target loses.
        order_by = () if self._fitted().encoder.trend is None else options.split.order_by
        with self._with_roles(data, y, order_by=order_by, **given) as (query, roles):
            _require_stated(self._fitted(), roles)
            schema = self._fitted().schema
            if schema.weight_name is not None and roles.sample_weight is None:
                warn(
                    f"The fit took its weights from the column {schema.weight_name!r}, which these rows "
                    f"lack. Each got a weight of 1, where the fit's mean was {schema.mean_weight:.4g}. "
                    "Add the column, or give sample_weight."
                )
            roles = with_groups_and_times(roles, query, schema)
            context = replace(context, products=query.products)  # with the kernel of the fit
            update = partial(update_model, self._fitted(), query, roles, options, observes=observes)
            self._model = context.with_fallback(update)

    def _targets(self, y: Any) -> Any:
        """By default, the columns that the model was fitted to."""
        model = self._fitted()
        parts = model.parts
        if y is None:
            y = [part.schema.target_name for part in parts]
            if None in y:
                raise ValueError(
                    "y is needed, since the model was not fitted to a named column. Give a name or values."
                )
            y = y if len(y) > 1 else y[0]
        if self._head.labels is not None:  # a list of labels is no list of columns
            return y
        y = as_outputs(y)
        if (count := len(y.names) if isinstance(y, Outputs) else 1) != len(parts):
            raise ValueError(f"y has {count} output(s), but the model was fitted to {len(parts)}.")
        if not model.names:
            return y
        if set(y.names) == set(model.names):
            return Outputs(
                model.names, tuple(y.columns[y.names.index(name)] for name in model.names)
            )
        if any(
            own != name and own in model.names
            for own, name in zip(y.names, model.names, strict=True)
        ):
            raise ValueError(
                f"y has the outputs {listed(y.names)}. Give {listed(model.names)}, in that order."
            )
        return y


def _require_stated(model: Model[GPHead], roles: Roles) -> None:
    if model.encoder.known_noise is not None and roles.noise_variance is None:
        raise ValueError(
            "The model was fitted with noise_variance, so these rows need theirs too. "
            "Give a column name, one value a row, or one for all."
        )
    if model.schema.exposure and roles.exposure is None:
        raise ValueError(
            "The model was fitted with exposure, so these rows need theirs too. "
            "Give a column name, one value a row, or one for all."
        )


def _held_out(
    query: Query,
    model: Model[GPHead],
    roles: Roles,
    work: Callable[[Batch], T],
    stage: str,
    consequence: str,
) -> Iterator[T]:
    """``work`` on rows that the model should not have seen, with a warning if it has."""
    _require_stated(model, roles)

    def watched(batch: Batch) -> tuple[T, Overlap]:
        return work(batch), Overlap.of(model.sketch, model.schema.encoder, batch)

    total = Overlap()
    for result, overlap in query.labelled(stage, model.columns, roles, watched):
        total += overlap
        yield result
    total.warn(model.sketch, consequence)


def check_coverage(coverage: float) -> None:
    if not 0 < coverage < 1:
        raise ValueError(
            f"coverage={coverage!r} is not valid. It must lie between 0 and 1, such as 0.95."
        )

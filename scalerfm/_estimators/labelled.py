"""What an estimator that holds rows does with later rows that have targets."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from scalerfm._estimators.base import Estimator
from scalerfm._fit import update_model
from scalerfm._model import ClassModel, Overlap, Query, SeveralOutputs, Sketched
from scalerfm._tables import Batch, Outputs, Roles, as_outputs, attach_lazy_values, listed
from scalerfm._totals import with_groups_and_times
from scalerfm_solvers._machine import warn

M = TypeVar("M", bound=Sketched)
T = TypeVar("T")

TOO_NARROW = "the intervals will be too narrow, and carry no guarantee"
FLATTERED = "the scores will flatter it"


class LabelledMixin(Estimator[M]):
    @contextmanager
    def _labelled(self, data: Any, y: Any, **given: Any) -> Iterator[tuple[Query, Roles]]:
        """Rows to judge or to calibrate the model on, which leaves out placeholders as the fit did."""
        with self._with_roles(data, y, **given) as (query, roles):
            if self.tame_outliers:
                query = query.without_placeholders(self._fitted(), roles)
            yield query, roles

    @contextmanager
    def _with_roles(self, data: Any, y: Any, **roles: Any) -> Iterator[tuple[Query, Roles]]:
        """The target, the weights and the noise are by default in the columns that the fit named."""
        model = self._fitted()
        data, given = attach_lazy_values(data, y=self._targets(y), **roles)
        if isinstance(model, ClassModel):
            given["classes"] = model.classes
        with self._querying(data) as query:
            resolved = Roles.resolve(query.source, **given)
            resolved = model.schema.with_weights(resolved, query.source)
            yield query, model.schema.with_noise(resolved, query.source)

    def _add(self, data: Any, y: Any, observes: bool = False, **given: Any) -> None:
        """What `update` does, or `observe`."""
        options, context = self._configuration()
        # A row's time is what gives back the trend that its target loses.
        order_by = () if self._fitted().encoder.trend is None else options.split.order_by
        with self._with_roles(data, y, order_by=order_by, **given) as (query, roles):
            require_noise(self._fitted(), roles)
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
        parts = model.parts if isinstance(model, SeveralOutputs) else (model,)
        if y is None:
            y = [part.schema.target_name for part in parts]
            if None in y:
                raise ValueError(
                    "y is needed, since the model was not fitted to a named column. Give a name or values."
                )
            y = y if len(y) > 1 else y[0]
        if isinstance(model, ClassModel):
            return y
        y = as_outputs(y)
        if (count := len(y.names) if isinstance(y, Outputs) else 1) != len(parts):
            raise ValueError(f"y has {count} output(s), but the model was fitted to {len(parts)}.")
        if not isinstance(model, SeveralOutputs):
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


def require_noise(model: Sketched, roles: Roles) -> None:
    if model.encoder.known_noise is not None and roles.noise_variance is None:
        raise ValueError(
            "The model was fitted with noise_variance, so these rows need theirs too. "
            "Give a column name, one value a row, or one for all."
        )


def held_out(
    query: Query,
    model: Sketched,
    roles: Roles,
    work: Callable[[Batch], T],
    stage: str,
    consequence: str,
) -> Iterator[T]:
    """``work`` on rows that the model should not have seen, with a warning if it has."""
    require_noise(model, roles)

    def watched(batch: Batch) -> tuple[T, Overlap]:
        return work(batch), Overlap.of(model, batch)

    total = Overlap()
    for result, overlap in query.labelled(stage, model.columns, roles, watched):
        total += overlap
        yield result
    total.warn(model, consequence)


def check_coverage(coverage: float) -> None:
    if not 0 < coverage < 1:
        raise ValueError(
            f"coverage={coverage!r} is not valid. It must lie between 0 and 1, such as 0.95."
        )


def check_by(by: object) -> None:
    if not isinstance(by, str | None):
        raise TypeError(
            f"by must be a column's name, so that predictions can find it. Got a {type(by).__name__}."
        )

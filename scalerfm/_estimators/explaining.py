"""The methods that say why a prediction is what it is."""

import numbers
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import torch

from scalerfm._estimators.base import Estimator
from scalerfm._explain import (
    Explanation,
    Walks,
    comparables_table,
    default_step,
    numeric_columns,
    slope_tables,
)
from scalerfm._heads import GPHead, Head
from scalerfm._models import Query
from scalerfm._outputs import by_output
from scalerfm._tables import Batch, Roles, attach_lazy_values
from scalerfm_solvers._machine import Array
from scalerfm_solvers._shards import Rows, uniform

H = TypeVar("H", bound=Head)
G = TypeVar("G", bound=GPHead)

# Arbitrary. The rows of a given background that are predicted, unless they have more coordinates in all.
_BACKGROUND_ROWS = 1 << 15
_BACKGROUND_VALUES = 1 << 24


class ExplainMixin(Estimator[H]):
    def explain(
        self, X: Any, *, background: Any = None, n_background: int = 32, exposure: Any = None
    ) -> Explanation:
        """Each input column's interventional Shapley value, in the target's units.

        A row's values and its base value sum to `predict`, under a target transform too. For a classifier
        they sum to `predict_proba`. Classes, or several outputs, add a last axis.

        Args:
            X: The rows to explain. Each costs up to 2 × n_background predictions for every column.
            background: The rows to compare with, in any form. By default, the training rows.
            n_background: How many rows stand for the background.
            exposure: For counts, as in `predict`. It multiplies a row's values and its base value.
        """
        check_count("n_background", n_background)
        if names := self._output_names:
            each: list[Explanation] = [
                self.output(name).explain(
                    X, background=background, n_background=n_background, exposure=exposure
                )
                for name in names
            ]
            values = np.stack([own.values for own in each], 2)
            base_values = np.stack([own.base_values for own in each], 1)
            return replace(
                each[0], values=values, base_values=base_values, output_names=list(names)
            )
        head = self._head
        inputs = head.schema.encoder.inputs
        products = self._products
        sample = self._background(background)
        X, given = attach_lazy_values(X, exposure=exposure)

        with self._querying(X, predictions_a_row=2 * int(n_background) * len(inputs)) as query:
            walks_of = partial(Walks.of, head, sample, int(n_background))
            walks = products.with_fallback(walks_of)(products)

            def work(batch: Batch) -> tuple[Array, Array, pa.Table]:
                values = walks.attribute(head, batch, products)
                return values, batch.exposures, batch.columns.select(inputs)

            roles = self._with_exposure(query, given["exposure"])
            effects, exposures, tables = zip(
                *query.map("Explaining", head.columns, roles, work), strict=True
            )
        over = np.concatenate(exposures)
        values = np.einsum("n,n...->n...", over, np.concatenate(effects))
        base_values = np.multiply.outer(over, walks.base_value)
        data = pa.concat_tables(tables, promote_options="permissive")
        return Explanation(values, base_values, inputs, data, head.labels)

    def _with_exposure(self, query: Query, exposure: Any) -> Roles:
        """For what rests on the mean alone, which needs no row to state its noise."""
        model = self._fitted()
        known = model.encoder.known_noise
        stated = {"noise_variance": None if known is None else known.mean, "exposure": exposure}
        return query.with_noise(model, Roles.resolve(query.source, (), **stated))

    def _background(self, data: Any) -> Rows:
        schema = self._fitted().schema
        if data is None:
            if schema.sample is None:
                raise ValueError(
                    "This model was saved by an earlier release, and has no sample of its training "
                    "rows. Give some as background=, or fit it again."
                )
            return schema.sample

        with self._querying(data) as query:
            most = min(_BACKGROUND_ROWS, _BACKGROUND_VALUES // len(schema.encoder.outputs))
            share = most / max(query.source.n_rows, 1)

            def sampled(batch: Batch) -> Rows:
                batch = batch.where(uniform(batch.position, 0) < share).usable()
                return replace(schema.encoder.encode(batch), weight=torch.tensor(batch.weight))

            roles = schema.with_weights(Roles(), query.source)
            blocks = query.map("Sampling", schema.encoder.inputs, roles, sampled)
            rows = Rows.concatenate(list(blocks))
        if not len(rows):
            raise ValueError("background has no rows of any weight. Give one or more, or None.")
        return rows[rows.draws(0).argsort()]

    def predict_gradient(
        self, X: Any, *, step: float | None = None, exposure: Any = None
    ) -> pa.Table:
        """The slope of `predict` in each numeric column, in target units for each unit of the column.

        For a classifier it is that of `predict_proba`. Classes, or several outputs, follow one another,
        and a first column names them.

        Args:
            X: The rows. A null value has a null slope.
            step: The slope is taken over this many of the column's standard deviations each way. By
                default 0.01, or 0.2 for a mean with kinks or jumps: that of the Laplace kernel,
                the local GP or trees.
            exposure: For counts, as in `predict`.
        """
        if names := self._output_names:
            return by_output(
                [
                    self.output(name).predict_gradient(X, step=step, exposure=exposure)
                    for name in names
                ],
                names,
            )
        head = self._head
        if step is not None and not (isinstance(step, numbers.Real) and 1e-4 <= step < np.inf):
            raise ValueError(f"step={step!r} is not valid. It must be None, or 0.0001 or more.")
        if not numeric_columns(head):
            raise ValueError(
                "The model has no numeric column, so it has no slope. Use explain for categories and dates."
            )
        work = partial(slope_tables, head, step=step or default_step(head), products=self._products)
        X, given = attach_lazy_values(X, exposure=exposure)
        with self._querying(X) as query:
            roles = self._with_exposure(query, given["exposure"])
            blocks = query.map("Differentiating", head.columns, roles, work)
            tables = list(map(pa.concat_tables, zip(*blocks, strict=True)))
        return tables[0] if head.labels is None else by_output(tables, head.labels)


class NeighboursMixin(Estimator[G]):
    def neighbours(self, X: Any, k: int = 10) -> pa.Table:
        """The k training rows nearest to each row in the learned metric, nearest first.

        The columns are query (the position in X), row (the position in the training table, which
        `update` continues), weight (in the GP's mean), distance (in lengthscales) and target.
        """
        self._require_rows("neighbours", "the training rows")
        check_count("k", k)
        if names := self._output_names:
            return by_output([self.output(name).neighbours(X, k) for name in names], names)
        head = self._head
        head.check_neighbours(k)
        work = partial(comparables_table, head, k=int(k), products=self._products)
        with self._querying(X) as query:
            inputs = head.schema.encoder.inputs
            return pa.concat_tables(query.map("Searching", inputs, Roles(), work))


def check_count(name: str, value: Any) -> None:
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or value < 1:
        raise ValueError(f"{name}={value!r} is not valid. It must be a whole number, 1 or more.")

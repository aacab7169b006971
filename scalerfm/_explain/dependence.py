"""Partial dependence: the mean prediction over some rows, as one column is set to each of its values."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from scalerfm._encoding import Category, Timestamp
from scalerfm._heads import Head
from scalerfm._models import Query
from scalerfm._setup import stratified
from scalerfm._tables import Batch, Column, Roles, content, labels, listed, numbers
from scalerfm_solvers._machine import Array
from scalerfm_solvers._shards import uniform

# All arbitrary.
_SURVEYED_ROWS = 10_000  # that are predicted as they are, to choose
_SAMPLED_ROWS = 500  # those that are predicted at each value
_TAIL = 0.02  # the share of the values at each end that the curve leaves out


@dataclass(frozen=True)
class Dependence:
    values: Array  # numbers, datetime64 in UTC, or labels
    mean: Array
    quantiles: Array  # (values, levels) each averaged over the rows

    @classmethod
    def of(cls, head: Head, query: Query, name: str, points: int, levels: Array) -> Self:
        """At values that the rows have: evenly spaced ranks, or the commonest labels."""
        columns = {column.name: column for column in head.schema.encoder.columns}
        if name not in columns:
            raise ValueError(f"The model has no column {name!r}. It has {listed(list(columns))}.")
        rows, weights, means = _survey(head, query)
        given = rows[name]
        if isinstance(columns[name], Category):
            values, places = _commonest(given, points)
        else:
            values, places = _spaced(given, isinstance(columns[name], Timestamp), points)
        if not len(places):
            raise ValueError(
                f"Column {name!r} has no value in these rows. Give rows that have some."
            )

        chosen, weights = stratified(weights, means, _SAMPLED_ROWS)
        n = len(chosen)
        crossed = rows.take(np.tile(chosen, len(places)))
        crossed = crossed.set_column(
            rows.column_names.index(name), name, given.take(places.repeat(n))
        )
        position = np.arange(len(crossed))
        zeros = np.zeros(len(crossed))
        batch = Batch(crossed, position, zeros, zeros + 1, position, zeros, None)
        prediction: Any = head.predict(batch, query.products)
        each = (
            np.c_[prediction.mean, prediction.quantiles(levels)] if len(levels) else prediction.mean
        )
        averages = np.average(each.reshape(len(places), n, -1), 1, weights)
        return cls(values, averages[:, 0], averages[:, 1:])


def _survey(head: Head, query: Query) -> tuple[pa.Table, Array, Array]:
    """A sample of the rows, with their weights and their predictions."""
    share = _SURVEYED_ROWS / max(query.source.n_rows, 1)
    products = query.products

    def sampled(batch: Batch) -> tuple[pa.Table, Array, Array]:
        batch = batch.where(uniform(batch.position, 0) < share).usable()
        means = head.means(head.schema.encoder.encode(batch), products)
        return batch.columns, batch.weight, means

    roles = head.schema.with_weights(Roles(), query.source)
    tables, weights, means = zip(*query.map("Sampling", head.columns, roles, sampled), strict=True)
    rows = pa.concat_tables(tables, promote_options="permissive")
    return rows, np.concatenate(weights), np.concatenate(means)


def _commonest(column: Column, count: int) -> tuple[Array, Array]:
    """Labels, and a row that has each."""
    distinct, index = labels(column, "the column")
    codes, places, counts = np.unique(index, return_index=True, return_counts=True)
    kept = np.argsort(-counts, kind="stable")[:count]
    names = ["null" if distinct[code] is None else distinct[code] for code in codes[kept]]
    return np.array(names, object), places[kept]


def _spaced(column: Column, is_time: bool, count: int) -> tuple[Array, Array]:
    """Increasing values, and a row that has each."""
    values = content(column, "the column") if is_time else numbers(column, "the column")
    known = values[~np.isnan(values)]
    if not len(known):
        return known, np.empty(0, np.int64)
    grid = np.unique(np.quantile(known, np.linspace(_TAIL, 1 - _TAIL, count), method="nearest"))
    places = (values == grid[:, None]).argmax(1)
    return (1e6 * grid).astype("datetime64[us]") if is_time else grid, places
